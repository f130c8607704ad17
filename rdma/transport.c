#include "rdma/engine/transport.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/settings.h"
#include "rdma/engine/services.h"
#include "rdma/engine/transport_op.h"
#include "rdma/gpu/memory.h"
#include "rdma/link/backends.h"
#include "rdma/memory/export.h"
#include "rdma/peer/dial.h"
#include "rdma/peer/peer_record.h"
#include "rdma/transfer/tags.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>

/* How long a transport that is being destroyed waits for its peers to let go of its memory. */
#define FAREWELL COVEY_SECONDS(2)

covey_transport *transport_retain(covey_transport *transport)
{
    atomic_fetch_add_explicit(&transport->references, 1, memory_order_relaxed);
    return transport;
}

void transport_release(covey_transport *transport)
{
    if (atomic_fetch_sub_explicit(&transport->references, 1, memory_order_acq_rel) != 1)
        return;
    loop_release(transport->loop);
    free(transport->only_backend);
    free(transport);
}

covey_peer covey_transport_id(const covey_transport *transport)
{
    return transport ? transport->id : 0;
}

event_loop *transport_loop(covey_transport *transport)
{
    return transport->loop;
}

static unsigned long namespace_number(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 ? about.st_ino : 0;
}

static covey_status machine_describe(char text[MACHINE_TEXT_BYTES])
{
    char boot[40] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file && (errno == ENOMEM || errno == EMFILE || errno == ENFILE))
        return fail_errno(errno, "cannot tell which host this is");
    if (file) {
        boot[fread(boot, 1, 36, file)] = 0;
        (void)fclose(file);
    }
    (void)snprintf(text, MACHINE_TEXT_BYTES, "%s %lu %lu", boot,
                   namespace_number("/proc/self/ns/net"), namespace_number("/proc/self/ns/pid"));
    return COVEY_OK;
}

static covey_status identity_make(covey_transport *transport,
                                  const covey_transport_options *options)
{
    COVEY_TRY(random_id(&transport->id));
    COVEY_TRY(machine_describe(transport->machine));
    transport->secret_given = options->secret != NULL;
    if (!options->secret)
        return secret_generate(&transport->secret);
    memcpy(transport->secret.bytes, options->secret, COVEY_SECRET_BYTES);
    return COVEY_OK;
}

static covey_status listening_start(covey_transport *transport,
                                    const covey_transport_options *options)
{
    net_address bound = address_loopback();
    if (options->bind && *options->bind)
        COVEY_TRY(address_parse(options->bind, 0, &bound));
    net_address advertised = bound;
    advertised.port = 0;
    if (options->advertise && *options->advertise)
        COVEY_TRY(address_parse(options->advertise, 0, &advertised));
    else if (address_is_any(&bound))
        COVEY_TRY(address_of_this_host(&advertised));
    COVEY_TRY(listeners_start(transport, &bound));
    if (!advertised.port)
        advertised.port = bound.port;
    transport->address = advertised;
    return COVEY_OK;
}

static covey_status transport_start(covey_transport *transport,
                                    const covey_transport_options *options)
{
    COVEY_TRY(identity_make(transport, options));
    if (options->backend && *options->backend &&
        !(transport->only_backend = strdup(options->backend)))
        return fail_no_memory();
    COVEY_TRY(backends_start(transport));
    int required;
    COVEY_TRY(backend_require(transport, NULL, &required));
    /* This fails where there is no Yama, and is then not needed. */
    if (options->ptracer > 0)
        (void)prctl(PR_SET_PTRACER, (unsigned long)options->ptracer, 0, 0, 0);
    COVEY_TRY(gpu_queue_create(&transport->gpu));
    COVEY_TRY(loop_create("covey-transport", &transport->loop));
    return listening_start(transport, options);
}

covey_status covey_transport_create(const covey_transport_options *given,
                                    covey_transport **transport)
{
    covey_transport_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(settings_check());
    if (!transport)
        return fail(COVEY_INVALID, "the place for the transport is NULL");
    covey_transport *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (covey_transport){.lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .references = 1,
                              .serial = BUFFER_GENERATION,
                              .lease = setting_number(SETTING_LEASE),
                              .spin = setting_number(SETTING_SPIN),
                              .transfer_timeout = setting_number(SETTING_TRANSFER_TIMEOUT),
                              .note_window = (uint32_t)setting_number(SETTING_NOTIFICATIONS),
                              .staging_bytes = (uint64_t)setting_number(SETTING_STAGING_BYTES)};
    list_init(&made->steps);
    list_init(&made->deferred);
    list_init(&made->lost_records);
    list_init(&made->pending_conns);
    list_init(&made->operations);
    list_init(&made->abandoned_tags);
    work_init(&made->setup, "covey-setup", 1);
    work_init(&made->cleanup, "covey-cleanup", 1);
    work_init(&made->copiers, "covey-copy", copy_thread_count());
    work_init(&made->callbacks, "covey-notify", 1);
    kept_error refusal = {0};
    kept_catch(&refusal, transport_start(made, &options));
    if (refusal.status == COVEY_OK)
        *transport = made;
    else
        covey_transport_destroy(made);
    return kept_hand_over(&refusal);
}

static void closing_begin(covey_transport *transport)
{
    transport->closing = true;
    LIST_FOR_EACH (node, &transport->operations) {
        transport_op *op = CONTAINER_OF(node, transport_op, node);
        transport_op_kind_of(op)->abort(op, COVEY_STOPPED);
    }
    MAP_FOR_EACH (entry, &transport->connections) {
        peer_lose(entry->value, fail(COVEY_STOPPED, "the transport was destroyed"));
    }
    exportables_close(transport);
}

static bool all_gone(const covey_transport *transport)
{
    return !transport->connections.count && !transport->exportable_count &&
           list_empty(&transport->operations);
}

static void closing_await(covey_transport *transport)
{
    struct timespec until = clock_timespec(clock_after(FAREWELL));
    transport_lock(transport);
    while (!all_gone(transport) && pthread_cond_clockwait(&transport->changed, &transport->lock,
                                                          CLOCK_MONOTONIC, &until) != ETIMEDOUT)
        continue;
    MAP_FOR_EACH (entry, &transport->connections) {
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
    if (!transport)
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
    work_stop(&transport->setup);
    work_stop(&transport->cleanup);
    backends_stop(transport);
    gpu_queue_destroy(transport->gpu);
    liveness_holder_stop(&transport->liveness);

    transport_lock(transport);
    tags_clear(transport);
    peer_records_clear(transport);
    map_clear(&transport->peers);
    map_clear(&transport->connections);
    map_clear(&transport->data_sockets);
    map_clear(&transport->exportables);
    map_clear(&transport->tensors);
    transport_unlock(transport);
    transport_release(transport);
}
