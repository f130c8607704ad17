#include "net/peer.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/connection.h"
#include "net/remote.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    list_node node;
    stored_frame stored;
    uint64_t order;
    uint64_t after_cast;
    bool ordered;
} held_frame;

typedef struct {
    list_node node;
    uint64_t process;
    char cause[];
} departure;

net_peer *net_peer_retain(net_peer *other)
{
    if (other)
        atomic_fetch_add_explicit(&other->references, 1, memory_order_relaxed);
    return other;
}

void net_peer_release(net_peer *other)
{
    if (!other || atomic_fetch_sub_explicit(&other->references, 1, memory_order_acq_rel) != 1)
        return;
    free(other->cause);
    free(other);
}

static void on_doom(loop_task *task)
{
    net_peer *other = CONTAINER_OF(task, net_peer, doom);
    net_peer_lose(other, "there was no memory to send to it");
    net_peer_release(other);
}

/* Under the network's lock. */
static covey_status peer_add(network *net, const covey_ref *ref, net_peer **added)
{
    const departure *gone = map_get(&net->departed, ref->process);
    if (gone || net->closed)
        return fail(COVEY_NOT_DELIVERED, "%s", gone ? gone->cause : "the runtime is stopping");
    net_peer *made = calloc(1, sizeof *made);
    if (!made || map_put(&net->peers, ref->process, made) != COVEY_OK) {
        free(made);
        return fail_no_memory();
    }
    made->references = 1; /* the table's */
    made->net = net;
    made->root = *ref;
    made->root.actor = 0;
    made->doom.run = on_doom;
    list_init(&made->barrier.held);
    list_init(&made->flow.rooms);
    connection_start(made);
    *added = made;
    return COVEY_OK;
}

covey_status net_peer_get(network *net, const covey_ref *ref, net_peer **found)
{
    lock_take(&net->lock);
    net_peer *other = map_get(&net->peers, ref->process);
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

/* ---- Sending ---- */

static bool cast_blocks(net_peer *to, uint64_t sequence)
{
    network *net = to->net;
    return net->barrier.casts_open &&
           net->events.cast_blocks(net->events.arg, to->root.process, sequence);
}

covey_status net_peer_send_locked(net_peer *to, const frame *content, uint64_t order, bool ordered)
{
    network *net = to->net;
    if (to->lost)
        return fail(COVEY_NOT_DELIVERED, "%s", to->cause ? to->cause : "the peer is lost");
    if (LIKELY(to->connection.link &&
               (!ordered || (list_empty(&to->barrier.held) && !net->barrier.casts_open))))
        return link_send(to->connection.link, content, order);

    /* Counted first: a cast that arrives after the look below then finds something to release. */
    net->barrier.holding++;
    uint64_t after_cast = net->barrier.casts_issued;
    if (to->connection.link && list_empty(&to->barrier.held) && !cast_blocks(to, after_cast)) {
        net->barrier.holding--;
        return link_send(to->connection.link, content, order);
    }
    held_frame *held = pool_alloc(sizeof *held);
    if (!held || frame_store(content, &held->stored) != COVEY_OK) {
        if (held)
            pool_free(held, sizeof *held);
        net->barrier.holding--;
        return fail_no_memory();
    }
    held->order = order;
    held->after_cast = after_cast;
    held->ordered = ordered;
    list_append(&to->barrier.held, &held->node);
    return COVEY_OK;
}

static void doom_locked(net_peer *other)
{
    if (other->lost || other->dooming)
        return;
    other->dooming = true;
    loop_post(other->net->loop, &net_peer_retain(other)->doom);
}

void net_peer_send(net_peer *to, const frame *content, uint64_t order, bool ordered)
{
    lock_take(&to->lock);
    if (!to->lost && net_peer_send_locked(to, content, order, ordered) != COVEY_OK)
        doom_locked(to);
    lock_drop(&to->lock);
}

static void held_free(network *net, held_frame *held)
{
    frame_discard(&held->stored);
    pool_free(held, sizeof *held);
    net->barrier.holding--;
}

/* Under the lock. Unordered frames are held only until the link is up, and then pass the rest. */
static void held_send(net_peer *to, bool link_is_new)
{
    bool blocked = false;
    LIST_FOR_EACH (node, &to->barrier.held) {
        held_frame *held = CONTAINER_OF(node, held_frame, node);
        blocked = blocked || (held->ordered && cast_blocks(to, held->after_cast));
        if (blocked && !link_is_new)
            return;
        if (blocked && held->ordered)
            continue;
        frame content = frame_view(&held->stored);
        if (link_send(to->connection.link, &content, held->order) != COVEY_OK) {
            doom_locked(to);
            return;
        }
        list_remove(node);
        held_free(to->net, held);
    }
}

static void held_release(net_peer *to, void *unused)
{
    (void)unused;
    lock_take(&to->lock);
    if (to->connection.link)
        held_send(to, false);
    lock_drop(&to->lock);
}

void net_peers_release_held(network *net)
{
    if (net->barrier.holding)
        net_peers_visit(net, held_release, NULL);
}

void net_peer_flush_locked(net_peer *to)
{
    held_send(to, true);
}

/* ---- Loss ---- */

/* Under the network's lock. A proc that is left out is waited for, like one that has yet to start.
 */
static void departure_note(network *net, uint64_t process, const char *cause)
{
    departure *latest = malloc(sizeof *latest + strlen(cause) + 1);
    if (!latest || map_put(&net->departed, process, latest) != COVEY_OK) {
        free(latest);
        return;
    }
    latest->process = process;
    memcpy(latest->cause, cause, strlen(cause) + 1);
    list_append(&net->departures, &latest->node);
    if (net->departed.count > ENDINGS_KEPT)
        free(map_remove(&net->departed, ((departure *)list_shift(&net->departures))->process));
}

void net_peer_lose(net_peer *gone, const char *cause)
{
    if (gone->lost)
        return;
    network *net = gone->net;
    char text[ERROR_MESSAGE_BYTES];
    (void)snprintf(text, sizeof text, "%s", cause);
    lock_take(&net->lock);
    (void)map_remove(&net->peers, gone->root.process);
    if (gone->connection.is_child)
        departure_note(net, gone->root.process, text);
    lock_drop(&net->lock);

    net_peer_unlink(gone);
    list_node unsent;
    list_init(&unsent);
    lock_take(&gone->lock);
    gone->cause = strdup(text);
    gone->lost = true;
    list_splice(&unsent, &gone->barrier.held);
    lock_drop(&gone->lock);

    net->events.lost(net->events.arg, gone);
    LIST_FOR_EACH (node, &unsent) {
        held_frame *held = CONTAINER_OF(node, held_frame, node);
        frame content = frame_view(&held->stored);
        remote_unsent(gone, &content, text);
        held_free(net, held);
    }
    remote_lost(gone, text);
    net_peer_release(gone);
}

/* ---- The network's life ---- */

covey_status network_create(covey_runtime *runtime, const shared_secret *secret,
                            const net_address *advertise, const network_events *events)
{
    network *net = calloc(1, sizeof *net);
    if (!net)
        return fail_no_memory();
    net->runtime = runtime;
    net->loop = runtime->loop;
    net->secret = *secret;
    net->events = *events;
    net->window = (size_t)setting_number(SETTING_WINDOW_BYTES);
    list_init(&net->connections.strangers);
    list_init(&net->departures);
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
    covey_future *arrived = remote_sync(net, NULL, NULL);
    if (arrived && covey_wait_for(arrived, setting_number(SETTING_STOP_TIMEOUT)) == COVEY_PENDING)
        log_write(
            COVEY_LOG_WARNING,
            "some messages were still on their way after COVEY_STOP_TIMEOUT, and may be lost");
    covey_future_release(arrived);
    loop_call(net->loop, network_end, net);
}

void network_free(network *net)
{
    if (!net)
        return;
    MAP_FOR_EACH (entry, &net->departed)
        free(entry->value);
    map_clear(&net->departed);
    map_clear(&net->peers);
    free(net);
}
