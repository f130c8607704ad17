/*
 * Back-pressure has two parts. A *window* bounds the bytes on their way to a process; the receiver
 * gives credit as they arrive, whatever its actors are doing. A message that finds a mailbox full
 * brings back FULL, ahead of any later credit, and the sender then refuses that one actor until it
 * has room. So for each sender a mailbox passes its limit by little more than a window,
 * and it holds no other actor up. Credit goes ahead of the reply, so a caller that waits for each
 * reply is never refused.
 */
#include "net/remote.h"

#include "actor/call.h"
#include "actor/dispatch.h"

#define CREDIT_BYTES ((uint64_t)256 << 10)
#define MESSAGE_OVERHEAD 192

/* Ties a call to its twin in the other process. While it is in the peer's table, the twin is open.
 */
typedef struct {
    future_watcher watcher;
    net_peer *other;
    covey_token *call;
    uint64_t id;
    uint64_t actor; /* the callee, or the port that a stream's reply follows */
} twin;

typedef struct {
    list_node node;
    covey_token *call;
    uint64_t actor;
} room_waiter;

static bool is_large(const frame *content)
{
    return content->payload.length > SMALL_MESSAGE_BYTES;
}

static uint64_t charge_of(const frame *content)
{
    return content->meta.length + content->payload.length + MESSAGE_OVERHEAD;
}

static twin *twin_create(net_peer *other, covey_token *call,
                         void (*ended)(future_watcher *, covey_future *))
{
    twin *made = pool_alloc(sizeof *made);
    if (made)
        *made = (twin){
            .watcher.fire = ended, .other = net_peer_retain(other), .call = call_retain(call)};
    return made;
}

static void twin_free(twin *pair)
{
    net_peer_release(pair->other);
    call_release(pair->call);
    pool_free(pair, sizeof *pair);
}

/* Takes a twin out of a table, and gives a reference to its call; NULL if it is not there. */
static covey_token *twin_take(net_peer *other, id_map *table, uint64_t id)
{
    lock_take(&other->lock);
    twin *pair = map_remove(table, id);
    covey_token *call = pair ? call_retain(pair->call) : NULL;
    lock_drop(&other->lock);
    return call;
}

static bool twin_withdraw(twin *pair, id_map *table)
{
    lock_take(&pair->other->lock);
    bool open = map_remove(table, pair->id);
    lock_drop(&pair->other->lock);
    return open;
}

/* ---- Sending ---- */

static void on_call_end(future_watcher *watcher, covey_future *future)
{
    twin *pair = (twin *)watcher;
    if (future_status(future) != COVEY_OK && twin_withdraw(pair, &pair->other->calls.outgoing))
        net_peer_send(pair->other, &(frame){.header = {.kind = FRAME_CANCEL, .call = pair->id}},
                      pair->actor, true);
    twin_free(pair);
}

/* Under the lock, as are the next two. */
static bool has_room(const net_peer *to, uint64_t actor, bool large)
{
    return to->flow.unacknowledged[large] < to->net->window && !map_get(&to->flow.full, actor);
}

static void senders_prune(net_peer *to)
{
    id_map alive = {0};
    MAP_FOR_EACH (entry, &to->calls.senders) {
        covey_ctx *actor = slot_of(&to->net->runtime->slots, entry->key);
        if (entry->key & MESH_ACTOR_BIT || (actor && slot_present_id(actor) == entry->key))
            (void)map_put(&alive, entry->key, entry->value);
    }
    map_clear(&to->calls.senders);
    to->calls.senders = alive;
    to->calls.senders_pruned = alive.count;
}

static covey_status request_queue(net_peer *to, const request *asked, frame *content, twin *pair)
{
    bool message = asked->operation == OPERATION_MESSAGE;
    bool sync = asked->operation == OPERATION_SYNC;
    if (message && !to->lost && !has_room(to, asked->to.actor, is_large(content)))
        return fail(COVEY_FULL, "the receiver is behind: wait for covey_room()");
    if (!pair && asked->sender_type && !to->lost && handles_bounces(asked->sender_type)) {
        if (to->calls.senders.count > 2 * to->calls.senders_pruned + 1024)
            senders_prune(to);
        COVEY_TRY(
            map_put(&to->calls.senders, asked->from.actor, (void *)~(uintptr_t)asked->to.actor));
    }
    if (pair && !to->lost) {
        pair->id = content->header.call = ++to->calls.last_id;
        COVEY_TRY(map_put(&to->calls.outgoing, pair->id, pair));
    }
    /* A request to the process as a whole follows everything else. */
    uint64_t order = asked->to.actor ? asked->to.actor : ORDER_ALL;
    bool ordered = asked->operation != OPERATION_ROOM && asked->operation != OPERATION_INSPECT;
    covey_status status = net_peer_send_locked(to, content, ordered ? order : ORDER_NONE, ordered);
    if (status != COVEY_OK && pair)
        (void)map_remove(&to->calls.outgoing, pair->id);
    if (status == COVEY_OK && message)
        to->flow.unacknowledged[is_large(content)] += charge_of(content);
    if (status == COVEY_OK && ordered && !sync) {
        atomic_store_explicit(&to->barrier.unsynced, true, memory_order_relaxed);
        to->barrier.sync_is_stale = true;
    }
    return status;
}

static covey_status request_transmit(net_peer *to, const request *asked)
{
    frame content = {.header = {.kind = FRAME_REQUEST,
                                .operation = (uint8_t)asked->operation,
                                .flags = asked->stream ? FRAME_FOR_STREAM : 0,
                                .target = asked->to.actor,
                                .sender = asked->from.actor},
                     .meta = frame_meta_of(asked->content.type),
                     .payload = asked->content};
    bool large = is_large(&content);
    if (large) { /* encoded outside the lock, and only if there is a chance */
        lock_take(&to->lock);
        bool room = asked->operation != OPERATION_MESSAGE || to->lost ||
                    has_room(to, asked->to.actor, true);
        lock_drop(&to->lock);
        if (!room)
            return fail(COVEY_FULL, "the receiver is behind: wait for covey_room()");
        COVEY_TRY(message_view_share(&asked->content, &content.payload));
    }
    twin *pair = asked->call ? twin_create(to, asked->call, on_call_end) : NULL;
    covey_status status = asked->call && !pair ? fail_no_memory() : COVEY_OK;
    if (status == COVEY_OK) {
        lock_take(&to->lock);
        status = request_queue(to, asked, &content, pair);
        lock_drop(&to->lock);
    }
    if (pair && status == COVEY_OK) {
        pair->actor = asked->to.actor;
        future_watch(&asked->call->future, &pair->watcher);
    } else if (pair) {
        twin_free(pair);
    }
    if (large)
        blob_release(content.payload.shared);
    return status;
}

static void rooms_offer(net_peer *other)
{
    list_node ready;
    list_init(&ready);
    lock_take(&other->lock);
    LIST_FOR_EACH (node, &other->flow.rooms) {
        room_waiter *waiter = CONTAINER_OF(node, room_waiter, node);
        if (other->lost || waiter->call->claimed ||
            (has_room(other, waiter->actor, false) && has_room(other, waiter->actor, true))) {
            list_remove(node);
            list_append(&ready, node);
        }
    }
    lock_drop(&other->lock);
    LIST_FOR_EACH (node, &ready) {
        room_waiter *waiter = CONTAINER_OF(node, room_waiter, node);
        call_settle(waiter->call, COVEY_OK, NULL);
        pool_free(waiter, sizeof *waiter);
    }
}

static covey_status room_await(net_peer *to, const request *asked)
{
    room_waiter *waiter = pool_alloc(sizeof *waiter);
    if (!waiter)
        return fail_no_memory();
    *waiter = (room_waiter){.call = call_retain(asked->call), .actor = asked->to.actor};
    lock_take(&to->lock);
    list_append(&to->flow.rooms, &waiter->node);
    lock_drop(&to->lock);
    rooms_offer(to);
    return COVEY_OK;
}

covey_status remote_send(covey_runtime *runtime, request *asked)
{
    net_peer *to;
    bool for_room = asked->operation == OPERATION_ROOM;
    covey_status status = net_peer_get(runtime->network, &asked->to, &to);
    if (status == COVEY_NOT_DELIVERED && for_room) { /* the send itself will say what is wrong */
        (void)call_end(asked->call, COVEY_OK, NULL, NULL);
        return COVEY_OK;
    }
    COVEY_TRY(status);
    status = for_room ? room_await(to, asked) : request_transmit(to, asked);
    net_peer_release(to);
    return status;
}

/* ---- Knowing that it has arrived ---- */

typedef struct {
    bool (*wanted)(const void *arg, uint64_t process);
    const void *arg;
    covey_future **futures;
    twin **made;
    size_t count;
    bool short_of_memory;
} sync_round;

/* The future is NULL if nothing is on its way. A new twin is left for the caller to watch. */
static covey_status sync_locked(net_peer *to, bool always, covey_future **future, twin **made)
{
    if (to->barrier.sync_is_stale || always) {
        request asked = {.operation = OPERATION_SYNC,
                         .call = call_create(to->net->runtime, COVEY_FOREVER)};
        twin *pair = asked.call ? twin_create(to, asked.call, on_call_end) : NULL;
        frame content = {.header = {.kind = FRAME_REQUEST, .operation = OPERATION_SYNC}};
        if (!pair || request_queue(to, &asked, &content, pair) != COVEY_OK) {
            if (pair)
                twin_free(pair);
            call_release(asked.call);
            return COVEY_NO_MEMORY;
        }
        asked.call->shared = true;
        call_release(to->barrier.sync);
        to->barrier.sync = asked.call;
        to->barrier.sync_is_stale = false;
        *made = pair;
    }
    if (to->barrier.sync && future_status(&to->barrier.sync->future) == COVEY_PENDING)
        *future = covey_future_retain(&to->barrier.sync->future);
    else
        atomic_store_explicit(&to->barrier.unsynced, false, memory_order_relaxed);
    return COVEY_OK;
}

static void sync_visit(net_peer *to, void *arg)
{
    sync_round *round = arg;
    if (round->wanted && (!atomic_load_explicit(&to->barrier.unsynced, memory_order_relaxed) ||
                          !round->wanted(round->arg, to->root.process)))
        return;
    if (!round->futures) {
        round->futures = calloc(to->net->peers.count, sizeof *round->futures);
        round->made = calloc(to->net->peers.count, sizeof *round->made);
    }
    round->short_of_memory |= !round->futures || !round->made;
    lock_take(&to->lock);
    if (!round->short_of_memory && (round->wanted || to->connection.link || to->barrier.unsynced)) {
        round->short_of_memory = sync_locked(to, !round->wanted, &round->futures[round->count],
                                             &round->made[round->count]) != COVEY_OK;
        round->count += !!round->futures[round->count];
    }
    lock_drop(&to->lock);
}

covey_future *remote_sync(network *net, bool (*wanted)(const void *arg, uint64_t process),
                          const void *arg)
{
    sync_round round = {.wanted = wanted, .arg = arg};
    net_peers_visit(net, sync_visit, &round);
    covey_future *arrived = NULL;
    if (round.short_of_memory)
        arrived = future_ended(fail_no_memory());
    else if (round.count)
        arrived = covey_future_join(round.futures, round.count);
    for (size_t i = 0; i < round.count; i++) {
        if (round.made[i])
            future_watch(round.futures[i], &round.made[i]->watcher);
        covey_future_release(round.futures[i]);
    }
    free(round.futures);
    free(round.made);
    return arrived;
}

/* ---- Receiving ---- */

static void reply_send(net_peer *to, uint64_t id, uint64_t port, covey_status status,
                       const char *cause, const envelope *reply)
{
    frame content = {.header = {.kind = FRAME_REPLY, .status = status, .call = id},
                     .payload = envelope_message_view(reply)};
    content.meta = frame_meta_of(status == COVEY_OK ? content.payload.type : cause);
    net_peer_send(to, &content, port, port != ORDER_NONE);
}

static void on_request_end(future_watcher *watcher, covey_future *future)
{
    twin *pair = (twin *)watcher;
    if (twin_withdraw(pair, &pair->other->calls.incoming))
        reply_send(pair->other, pair->id, pair->actor, future_status(future),
                   future_message(future), pair->call->reply.mail);
    twin_free(pair);
}

/* Gives the call that stands here for the caller's, or answers why there can be none. */
static covey_token *request_adopt(net_peer *from, const frame_header *header)
{
    covey_token *call = call_create(from->net->runtime, COVEY_FOREVER);
    twin *pair = call ? twin_create(from, call, on_request_end) : NULL;
    lock_take(&from->lock);
    bool repeated = map_get(&from->calls.incoming, header->call);
    bool listed =
        pair && !repeated && map_put(&from->calls.incoming, header->call, pair) == COVEY_OK;
    lock_drop(&from->lock);
    if (!listed) {
        if (pair)
            twin_free(pair);
        call_release(call);
        reply_send(from, header->call, ORDER_NONE, repeated ? COVEY_CORRUPT : COVEY_NO_MEMORY,
                   repeated ? "a call with that number is open" : "the callee is out of memory",
                   NULL);
        return NULL;
    }
    pair->id = header->call;
    pair->actor = header->flags & FRAME_FOR_STREAM ? header->sender : ORDER_NONE;
    future_watch(&call->future, &pair->watcher);
    return call;
}

static void full_say(net_peer *from, uint64_t actor)
{
    if (from->flow.last_full == actor)
        return;
    from->flow.last_full = actor;
    net_peer_send(from, &(frame){.header = {.kind = FRAME_FULL, .target = actor}}, ORDER_NONE,
                  false);
}

static void credit_give(net_peer *from, const frame *content)
{
    uint64_t *owed = from->flow.uncredited;
    owed[is_large(content)] += charge_of(content);
    if (owed[0] + owed[1] < CREDIT_BYTES)
        return;
    net_peer_send(from,
                  &(frame){.header = {.kind = FRAME_CREDIT, .target = owed[0], .call = owed[1]}},
                  ORDER_NONE, false);
    owed[0] = owed[1] = from->flow.last_full = 0;
}

static void request_receive(net_peer *from, const frame *content)
{
    const frame_header *header = &content->header;
    covey_runtime *runtime = from->net->runtime;
    request asked = {.operation = header->operation,
                     .to = runtime_ref(runtime, header->target),
                     .from = from->root,
                     .content = content->payload,
                     .call = header->call ? request_adopt(from, header) : NULL,
                     .arrived = true};
    asked.from.actor = header->sender;
    asked.content.type = frame_text(content);
    if (asked.operation == OPERATION_MESSAGE)
        credit_give(from, content);
    covey_status status = header->call && !asked.call ? COVEY_OK : request_deliver(runtime, &asked);
    if (status != COVEY_OK && asked.call)
        (void)call_end(asked.call, status, covey_error(), NULL);
    else if (status != COVEY_OK && asked.operation == OPERATION_MESSAGE)
        request_bounce(runtime, asked.from, asked.to, COVEY_NOT_DELIVERED, covey_error(),
                       &asked.content);
    call_release(asked.call);
    if (asked.operation == OPERATION_MESSAGE && asked.filled)
        full_say(from, header->target);
}

static void reply_receive(net_peer *from, const frame *content)
{
    covey_token *call = twin_take(from, &from->calls.outgoing, content->header.call);
    if (!call)
        return;
    message_view reply = content->payload;
    reply.type = frame_text(content);
    if (content->header.status == COVEY_OK)
        call_answer(call, &reply);
    else
        (void)call_end(call, content->header.status, reply.type, NULL);
    call_release(call);
}

static void on_room(future_watcher *watcher, covey_future *future)
{
    (void)future;
    twin *pair = (twin *)watcher;
    lock_take(&pair->other->lock);
    (void)map_remove(&pair->other->flow.full, pair->actor);
    lock_drop(&pair->other->lock);
    rooms_offer(pair->other);
    twin_free(pair);
}

static void full_receive(net_peer *from, uint64_t actor)
{
    lock_take(&from->lock);
    bool known =
        map_get(&from->flow.full, actor) || map_put(&from->flow.full, actor, from) != COVEY_OK;
    lock_drop(&from->lock);
    if (known)
        return;
    request asked = {.operation = OPERATION_ROOM,
                     .to.actor = actor,
                     .call = call_create(from->net->runtime, COVEY_FOREVER)};
    twin *pair = asked.call ? twin_create(from, asked.call, on_room) : NULL;
    covey_future *room =
        call_started(asked.call, pair ? request_transmit(from, &asked) : COVEY_NO_MEMORY);
    if (pair) {
        pair->actor = actor;
        future_watch(room, &pair->watcher);
    } else {
        net_peer_lose(from, "there was no memory to wait for it");
    }
    covey_future_release(room);
}

static void credit_receive(net_peer *from, const frame_header *header)
{
    uint64_t credit[2] = {header->target, header->call};
    lock_take(&from->lock);
    for (size_t i = 0; i < 2; i++)
        from->flow.unacknowledged[i] -=
            credit[i] < from->flow.unacknowledged[i] ? credit[i] : from->flow.unacknowledged[i];
    lock_drop(&from->lock);
    rooms_offer(from);
}

void remote_received(net_peer *from, const frame *content)
{
    covey_token *call;
    switch (content->header.kind) {
    case FRAME_REQUEST:
        request_receive(from, content);
        break;
    case FRAME_REPLY:
        reply_receive(from, content);
        break;
    case FRAME_CANCEL:
        if ((call = twin_take(from, &from->calls.incoming, content->header.call)))
            call_settle(call, COVEY_CANCELLED, "the caller has stopped waiting");
        break;
    case FRAME_CREDIT:
        credit_receive(from, &content->header);
        break;
    case FRAME_FULL:
        full_receive(from, content->header.target);
        break;
    case FRAME_HEARTBEAT:
        break;
    default:
        net_peer_lose(from, "it sent a corrupt frame, of an unknown kind");
    }
}

/* ---- Loss ---- */

static void bounce(net_peer *to, uint64_t sender, uint64_t target, covey_status status,
                   const char *cause, const message_view *content)
{
    covey_ref ref = to->root;
    ref.actor = target;
    request_bounce(to->net->runtime, runtime_ref(to->net->runtime, sender), ref, status, cause,
                   content);
}

void remote_unsent(net_peer *to, const frame *content, const char *cause)
{
    const frame_header *header = &content->header;
    if (header->kind != FRAME_REQUEST)
        return;
    covey_token *call = header->call ? twin_take(to, &to->calls.outgoing, header->call) : NULL;
    message_view message = content->payload;
    message.type = frame_text(content);
    if (call)
        call_settle(call, COVEY_NOT_DELIVERED, cause);
    else if (!header->call && header->operation == OPERATION_MESSAGE)
        bounce(to, header->sender, header->target, COVEY_NOT_DELIVERED, cause, &message);
}

static void twins_end(net_peer *gone, id_map *table, covey_status status, const char *cause)
{
    lock_take(&gone->lock);
    id_map open = *table;
    *table = (id_map){0};
    MAP_FOR_EACH (entry, &open)
        entry->value = call_retain(((twin *)entry->value)->call);
    lock_drop(&gone->lock);
    MAP_FOR_EACH (entry, &open)
        call_settle(entry->value, status, cause);
    map_clear(&open);
}

void remote_lost(net_peer *gone, const char *cause)
{
    twins_end(gone, &gone->calls.outgoing, COVEY_PEER_LOST, cause);
    twins_end(gone, &gone->calls.incoming, COVEY_CANCELLED, cause);
    rooms_offer(gone);
    lock_take(&gone->lock);
    id_map senders = gone->calls.senders;
    covey_token *sync = gone->barrier.sync;
    gone->calls.senders = (id_map){0};
    gone->barrier.sync = NULL;
    map_clear(&gone->flow.full);
    lock_drop(&gone->lock);
    call_release(sync);
    if (gone->connection.was_linked) {
        MAP_FOR_EACH (entry, &senders)
            bounce(gone, entry->key, ~(uintptr_t)entry->value, COVEY_PEER_LOST, cause, NULL);
    }
    map_clear(&senders);
}
