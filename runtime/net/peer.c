#include "net/peer.h"

#include "base/log.h"
#include "base/settings.h"
#include "net/connection.h"
#include "net/greeting.h"
#include "net/remote.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    bounded_entry entry;
    char cause[];
} departure;

static void on_send_failed(loop_task *task)
{
    net_peer *other = CONTAINER_OF(task, net_peer, lose);
    net_peer_lose(other, "there was no memory to send to it");
    net_peer_release(other);
}

static covey_status peer_add(network *net, const covey_ref *ref, net_peer **added)
{
    assert_locked(&net->lock);
    const departure *gone = bounded_get(&net->departed, ref->process);
    if (gone || net->closed)
        return fail(COVEY_NOT_DELIVERED, "%s", gone ? gone->cause : "the runtime is stopping");
    net_peer *made = calloc(1, sizeof *made);
    if (!made)
        return fail_no_memory();
    made->references = 1; /* the table's */
    made->net = net;
    made->root = *ref;
    made->root.actor = 0;
    made->lose.run = on_send_failed;
    list_init(&made->flow.room_waiters);
    write_lock_take(&net->peers_lock);
    covey_status status = map_put(&net->peers, ref->process, made);
    if (status == COVEY_OK) {
        barrier_peer_enter(made);
        connection_start(made);
        *added = made;
    }
    write_lock_drop(&net->peers_lock);
    if (status != COVEY_OK)
        free(made);
    return status;
}

covey_status net_peer_get(network *net, const covey_ref *ref, net_peer **found)
{
    read_lock_take(&net->peers_lock);
    net_peer *other = net_peer_retain(map_get(&net->peers, ref->process));
    read_lock_drop(&net->peers_lock);
    if (LIKELY(other)) {
        *found = other;
        return COVEY_OK;
    }
    lock_take(&net->lock);
    other = map_get(&net->peers, ref->process);
    covey_status status = other ? COVEY_OK : peer_add(net, ref, &other);
    if (status == COVEY_OK)
        *found = net_peer_retain(other);
    lock_drop(&net->lock);
    return status;
}

void net_peers_visit(network *net, void (*visit)(net_peer *each, void *arg), void *arg)
{
    lock_take(&net->lock);
    MAP_FOR_EACH (entry, &net->peers)
        visit(entry->value, arg);
    lock_drop(&net->lock);
}

/* ---- Loss ---- */

/*
 * Under the network's lock. A child is not dialed, so without this note a later send to it would
 * wait for it to start, and fail only after some leases.
 */
static void departure_note(network *net, uint64_t process, const char *cause)
{
    departure *latest = malloc(sizeof *latest + strlen(cause) + 1);
    if (!latest || bounded_put(&net->departed, process, &latest->entry) != COVEY_OK) {
        free(latest);
        return;
    }
    memcpy(latest->cause, cause, strlen(cause) + 1);
    free(bounded_retire(&net->departed, &latest->entry));
}

void net_peer_lose(net_peer *gone, const char *cause)
{
    network *net = gone->net;
    assert_on_loop(net->loop);
    if (gone->lost)
        return;
    char text[ERROR_MESSAGE_BYTES]; /* `cause` may be covey_error(), which the steps below change */
    (void)snprintf(text, sizeof text, "%s", cause);

    /* First, so that no request with the next epoch is written to this link. */
    net_peer_unlink(gone);
    lock_take(&net->lock);
    write_lock_take(&net->peers_lock);
    (void)map_remove(&net->peers, gone->root.process);
    barrier_peer_leave(gone);
    write_lock_drop(&net->peers_lock);
    if (gone->connection.is_child)
        departure_note(net, gone->root.process, text);
    lock_drop(&net->lock);

    lock_take(&gone->lock);
    gone->cause = strdup(text);
    gone->lost = true;
    lock_drop(&gone->lock);

    net->events.lost(net->events.arg, gone);
    barrier_lost(gone, remote_unsent);
    remote_lost(gone);
    flow_lost(gone);
    answers_lost(gone);
    net_peer_release(gone);
}

/* ---- The network's life ---- */

covey_status network_create(covey_runtime *runtime, const shared_secret *secret,
                            const net_address *advertise, const network_events *events)
{
    COVEY_TRY(liveness_init());
    network *net = sharded_calloc(sizeof *net);
    if (!net)
        return fail_no_memory();
    net->runtime = runtime;
    net->loop = runtime->loop;
    net->secret = *secret;
    net->events = *events;
    net->window = (size_t)setting_number(SETTING_WINDOW_BYTES);
    greetings_init(net);
    list_init(&net->barriers.groups);
    bounded_init(&net->departed, ENDINGS_KEPT);
    memcpy(net->address.host, advertise->host, sizeof net->address.host);
    memcpy(runtime->self.host, advertise->host, sizeof runtime->self.host);
    runtime->network = net;
    runtime->remote = remote_send;
    return COVEY_OK;
}

static void network_end(void *arg)
{
    network *net = arg;
    lock_take(&net->lock);
    net->closed = true;
    lock_drop(&net->lock);
    connections_close(net);
    for (;;) {
        lock_take(&net->lock);
        map_entry *entry = map_next(&net->peers, NULL);
        net_peer *other = entry ? entry->value : NULL;
        lock_drop(&net->lock);
        if (!other)
            return;
        net_peer_lose(other, "this process's runtime was destroyed");
    }
}

void network_close(network *net)
{
    if (!barriers_sync_all(net, setting_number(SETTING_STOP_TIMEOUT)))
        log_write(
            COVEY_LOG_WARNING,
            "some messages were still on their way after COVEY_STOP_TIMEOUT, and may be lost");
    loop_call(net->loop, network_end, net);
}

void network_free(network *net)
{
    if (!net)
        return;
    bounded_clear(&net->departed, free);
    map_clear(&net->peers);
    free(net);
}
