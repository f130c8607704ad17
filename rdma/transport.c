/*
 * Puts the layers of a transport together: their state, the handler of each control message, what
 * a connection's events do, the built-in backends, and the order of start and teardown.
 */
#include "base/clock.h"
#include "base/old_libc.h"
#include "base/settings.h"
#include "conn/libssl.h"
#include "rdma/engine/backend_support.h"
#include "rdma/peer/dial.h"
#include "rdma/transfer/batch.h"
#include "rdma/transfer/notify.h"
#include "rdma/transfer/request.h"
#include "rdma/transfer/shortcut.h"
#include "rdma/transfer/staging.h"
#include "rdma/transfer/tags.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/prctl.h>
#include <unistd.h>

/* How long a transport that is being destroyed waits for its peers to let go of its memory. */
#define DRAIN_TIMEOUT COVEY_SECONDS(2)

/* The most threads, which start only as they are needed. Connectors mostly wait for the network. */
#define REGISTRARS 4
#define CONNECTORS 16

/* One allocation each. The first member is at the address that is freed, and points to the rest. */
typedef struct {
    covey_transport engine;
    peer_table peers;
    backend_registry backends;
    exportable_table exportables;
    tag_table tags;
    transfer_observer observer;
} whole_transport;

typedef struct {
    peer connection;
    peer_link *links[MOST_BACKENDS];
    peer_memory memory;
    peer_requests requests;
    peer_notes notes;
} whole_peer;

/* ---- A connection's messages and events ---- */

#define BODY(name) [WIRE__TRANSPORT_MESSAGE__BODY_##name]

static const message_handler handlers[] = {
    BODY(GREETING) = {link_on_greeting, .on_setup = true},
    BODY(LANE) = {link_on_lane, .on_setup = true},
    BODY(ATTACH) = {export_on_attach, .on_setup = true},
    BODY(KEYS) = {import_on_keys, .on_setup = true},
    BODY(DECLINED) = {export_on_declined, .on_setup = true},
    BODY(ASK_GRANT) = {export_on_ask_grant},
    BODY(GRANT) = {import_on_grant},
    BODY(INVALIDATE) = {import_on_invalidate},
    BODY(INVALIDATE_ACK) = {export_on_invalidate_ack, .on_setup = true, .after_loss = true},
    BODY(NOTE) = {notify_on_note},
    BODY(ACK) = {notify_on_ack},
    BODY(REQUEST) = {request_on_request, .on_setup = true},
    BODY(REPLY) = {request_on_reply},
};

static message_handler handler_for(const wire_message *message)
{
    if (message->body_case >= sizeof handlers / sizeof *handlers)
        return (message_handler){0};
    message_handler handler = handlers[message->body_case];
    handler.on_setup &= !request_is_brief(message);
    return handler;
}

static void on_peer_created(peer *remote)
{
    whole_peer *whole = CONTAINER_OF(remote, whole_peer, connection);
    remote->links = whole->links;
    remote->memory = &whole->memory;
    remote->requests = &whole->requests;
    remote->notes = &whole->notes;
    notes_init(remote->notes, remote);
}

static void on_peer_established(peer *remote, const Wire__TransportHello *hello)
{
    remote->notes->credit = hello->notifications;
}

static void on_peer_flushed(peer *remote)
{
    if (!peer_is_lost(remote))
        step_schedule(remote->transport, &remote->notes->acks);
}

static void on_peer_lost(peer *remote)
{
    notes_peer_lost(remote);
    imports_close(remote);
    requests_fail(remote);
    staging_close(remote);
}

/* Lanes first: exports_reclaim() relies on the peer having none left through which to write. */
static void on_peer_cut(peer *remote)
{
    links_cut(remote);
    exports_reclaim(remote);
}

static void on_peer_closed(peer *remote)
{
    links_free(remote);
    staging_free(remote->staging);
    transport_lock(remote->transport);
    map_clear(&remote->memory->remote_buffers);
    map_clear(&remote->memory->remote_grants);
    map_clear(&remote->memory->exports);
    transport_unlock(remote->transport);
}

static const peer_events events = {.peer_bytes = sizeof(whole_peer),
                                   .created = on_peer_created,
                                   .established = on_peer_established,
                                   .flushed = on_peer_flushed,
                                   .lost = on_peer_lost,
                                   .cut = on_peer_cut,
                                   .closed = on_peer_closed,
                                   .handler_for = handler_for};

/* ---- Starting ---- */

covey_peer covey_transport_id(const covey_transport *transport)
{
    return transport ? transport->id : 0;
}

/*
 * Yama keeps one ptracer for a process. A runtime that stands alone names its own process, which
 * must not replace an ancestor that another transport has named: that one allows more.
 */
static void ptracer_allow(pid_t ptracer)
{
    static _Atomic pid_t has_ancestor; /* holds our pid, so that it is void after a fork */
    pid_t self = getpid();
    if (ptracer <= 0 || (ptracer == self && has_ancestor == self))
        return;
    if (ptracer != self)
        has_ancestor = self;
    /* This fails where there is no Yama, and is then not needed. */
    (void)prctl(PR_SET_PTRACER, (unsigned long)ptracer, 0, 0, 0);
}

static covey_status transport_start(covey_transport *transport,
                                    const covey_transport_options *options)
{
    if (options->backend && *options->backend &&
        !(transport->only_backend = strdup(options->backend)))
        return fail_no_memory();
    const covey_backend *built_in[] = {&cuda_backend, &shm_backend, &verbs_backend, &tcp_backend};
    for (size_t i = 0; i < sizeof built_in / sizeof built_in[0]; i++)
        COVEY_TRY(covey_backend_add(transport, built_in[i]));
    COVEY_TRY(backends_load(transport));
    int required;
    COVEY_TRY(backend_require(transport, NULL, &required));
    ptracer_allow(options->ptracer);
    COVEY_TRY(gpu_queue_create(&transport->gpu));
    COVEY_TRY(loop_create("covey-transport", &transport->loop));
    return peers_start(transport, options);
}

covey_status covey_transport_create(const covey_transport_options *given,
                                    covey_transport **transport)
{
    covey_transport_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(settings_check());
    if (!transport)
        return fail(COVEY_INVALID, "the place for the transport is NULL");
    COVEY_TRY(libssl_load()); /* or its loop would, and might wait long for another dlopen() */
    whole_transport *whole = sharded_calloc(sizeof *whole);
    if (!whole)
        return fail_no_memory();
    covey_transport *made = &whole->engine;
    *made = (covey_transport){.lock = PTHREAD_MUTEX_INITIALIZER,
                              .serial = BUFFER_GENERATION,
                              .lease = setting_number(SETTING_LEASE),
                              .spin = setting_number(SETTING_SPIN),
                              .transfer_timeout = setting_number(SETTING_TRANSFER_TIMEOUT),
                              .note_window = (uint32_t)setting_number(SETTING_NOTIFICATIONS),
                              .staging_bytes = (uint64_t)setting_number(SETTING_STAGING_BYTES),
                              .peers = &whole->peers,
                              .backends = &whole->backends,
                              .exportables = &whole->exportables,
                              .tags = &whole->tags,
                              .observer = &whole->observer};
    made->direct_only = strcasecmp(setting_text(SETTING_DIRECT), "required") == 0;
    monotonic_cond_init(&made->changed);
    peers_init(made->peers, &events);
    made->backends->link_pump = link_pump;
    made->backends->link_recall = fast_transfers_adopt_link;
    for (unsigned i = 0; i < SHARDS; i++)
        list_init(&made->shards[i].fast_transfers);
    list_init(&made->shortcuts);
    list_init(&made->steps);
    list_init(&made->deferred);
    list_init(&made->operations);
    list_init(&made->tags->abandoned);
    work_init(&made->setup, "covey-setup", 1);
    work_init(&made->registrars, "covey-register", REGISTRARS);
    work_init(&made->connectors, "covey-connect", CONNECTORS);
    work_init_for_callbacks(&made->cleanup, "covey-cleanup");
    work_init(&made->copiers, "covey-copy", copy_thread_count());
    work_init_for_callbacks(&made->callbacks, "covey-notify");
    kept_error refusal = {0};
    kept_catch(&refusal, transport_start(made, &options));
    if (refusal.status == COVEY_OK)
        *transport = made;
    else
        covey_transport_destroy(made);
    return kept_hand_over(&refusal);
}

/* ---- Ending ---- */

static void closing_begin(covey_transport *transport)
{
    transport->closing = true;
    fast_transfers_adopt_all(transport);
    LIST_FOR_EACH (node, &transport->operations) {
        transport_op *op = CONTAINER_OF(node, transport_op, node);
        transport_op_kind_of(op)->abort(op, COVEY_STOPPED);
    }
    MAP_FOR_EACH (entry, &transport->peers->by_serial) {
        peer_lose(entry->value, fail(COVEY_STOPPED, "the transport was destroyed"));
    }
    exportables_close(transport);
}

static bool all_gone(const covey_transport *transport)
{
    return !transport->peers->by_serial.count && !transport->exportables->count &&
           list_empty(&transport->operations);
}

static void closing_await(covey_transport *transport)
{
    struct timespec until = clock_timespec(clock_after(DRAIN_TIMEOUT));
    transport_lock(transport);
    while (!all_gone(transport) &&
           pthread_cond_timedwait(&transport->changed, &transport->lock, &until) != ETIMEDOUT)
        continue;
    MAP_FOR_EACH (entry, &transport->peers->by_serial) {
        exports_abandon(entry->value);
        peer_stop_sending(entry->value);
    }
    transport_unlock(transport);
    transport_lock(transport);
    while (!all_gone(transport))
        pthread_cond_wait(&transport->changed, &transport->lock);
    transport_unlock(transport);
}

void covey_transport_destroy(covey_transport *transport)
{
    if (!transport || loop_is_inherited(transport->loop))
        return;
    transport_lock(transport);
    closing_begin(transport);
    transport_unlock(transport);
    closing_await(transport);

    if (transport->loop)
        loop_stop(transport->loop);
    listeners_stop(transport);
    work_stop(&transport->callbacks);
    work_stop(&transport->copiers);
    work_stop(&transport->registrars);
    work_stop(&transport->connectors);
    work_stop(&transport->setup);
    work_stop(&transport->cleanup);
    backends_stop(transport);
    gpu_queue_destroy(transport->gpu);

    transport_lock(transport);
    tags_clear(transport);
    peers_clear(transport);
    map_clear(&transport->exportables->by_key);
    map_clear(&transport->exportables->tensors);
    transport_unlock(transport);
    transport_release_creator(transport);
}
