#include "net/remote.h"

#include "actor/call.h"
#include "actor/dispatch.h"

/*
 * A call between processes has a token in each. This watches the one here, and tells the peer when
 * it ends. It is in one of the peer's tables for as long as the peer's token is open.
 */
typedef struct {
    future_watcher watcher;
    net_peer *other;
    covey_token *call;
    uint64_t id;
    uint64_t actor; /* the callee, or the port that a stream's reply follows */
} remote_call;

static remote_call *remote_call_create(net_peer *other, covey_token *call,
                                       void (*ended)(future_watcher *, covey_future *))
{
    remote_call *made = pool_alloc(sizeof *made);
    if (made)
        *made = (remote_call){
            .watcher.fire = ended, .other = net_peer_retain(other), .call = call_retain(call)};
    return made;
}

static void remote_call_free(remote_call *remote)
{
    net_peer_release(remote->other);
    call_release(remote->call);
    pool_free(remote, sizeof *remote);
}

/* Removes an entry from a table, and gives a reference to its token; NULL if it is not there. */
static covey_token *remote_call_take(net_peer *other, id_map *table, uint64_t id)
{
    lock_take(&other->lock);
    remote_call *remote = map_remove(table, id);
    covey_token *call = remote ? call_retain(remote->call) : NULL;
    lock_drop(&other->lock);
    return call;
}

/* ---- Sending ---- */

static void on_call_end(future_watcher *watcher, covey_future *future)
{
    remote_call *remote = (remote_call *)watcher;
    net_peer *to = remote->other;
    if (future_status(future) != COVEY_OK) {
        frame cancel = {.header = {.kind = FRAME_CANCEL, .call = remote->id}};
        lock_take(&to->lock);
        if (map_remove(&to->calls.outgoing, remote->id))
            net_peer_send_or_lose_locked(to, &cancel, remote->actor, true);
        lock_drop(&to->lock);
    }
    remote_call_free(remote);
}

/* Waiting for room and inspecting must work while other requests are stuck, so they pass them. */
static bool is_ordered(operation what)
{
    return what != OPERATION_ROOM && what != OPERATION_INSPECT;
}

/* Under the peer's lock, as is the next. Forgets the senders that have ended. */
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

static covey_status request_queue(net_peer *to, const request *req, frame *content,
                                  remote_call *remote)
{
    bool message = req->operation == OPERATION_MESSAGE;
    if (message)
        COVEY_TRY(flow_check(to, content));
    if (!remote && req->sender_type && !to->lost && handles_bounces(req->sender_type)) {
        /* Each time the table has doubled, so that pruning costs a constant for each send. */
        if (to->calls.senders.count > 2 * to->calls.senders_pruned + 1024)
            senders_prune(to);
        /* Inverted, because a target of 0 (the process as a whole) would be a NULL value. */
        COVEY_TRY(map_put(&to->calls.senders, req->from.actor, (void *)~(uintptr_t)req->to.actor));
    }
    if (remote && !to->lost) {
        remote->id = content->header.call = ++to->calls.last_id;
        COVEY_TRY(map_put(&to->calls.outgoing, remote->id, remote));
    }
    /* A request to the process as a whole follows everything else. */
    uint64_t order = req->to.actor ? req->to.actor : ORDER_ALL;
    covey_status status = is_ordered(req->operation)
                              ? net_peer_send_request_locked(to, content, order)
                              : net_peer_send_locked(to, content, ORDER_NONE, false);
    if (status != COVEY_OK && remote)
        (void)map_remove(&to->calls.outgoing, remote->id);
    if (status == COVEY_OK && message)
        flow_charge(to, content);
    return status;
}

static covey_status request_transmit(net_peer *to, const request *req)
{
    frame content = {.header = {.kind = FRAME_REQUEST,
                                .operation = (uint8_t)req->operation,
                                .flags = req->stream ? FRAME_FOR_STREAM : 0,
                                .target = req->to.actor,
                                .sender = req->from.actor},
                     .meta = frame_meta_of(req->content.type),
                     .payload = req->content};
    bool large = frame_is_large(&content);
    if (large) { /* encode it outside the lock, and only if there is room for it */
        lock_take(&to->lock);
        covey_status room =
            req->operation == OPERATION_MESSAGE ? flow_check(to, &content) : COVEY_OK;
        lock_drop(&to->lock);
        COVEY_TRY(room);
        COVEY_TRY(message_view_share(&req->content, &content.payload));
    }
    remote_call *remote = req->call ? remote_call_create(to, req->call, on_call_end) : NULL;
    covey_status status = req->call && !remote ? fail_no_memory() : COVEY_OK;
    if (status == COVEY_OK) {
        lock_take(&to->lock);
        status = request_queue(to, req, &content, remote);
        lock_drop(&to->lock);
    }
    if (remote && status == COVEY_OK) {
        remote->actor = req->to.actor;
        future_watch(&req->call->future, &remote->watcher);
    } else if (remote) {
        remote_call_free(remote);
    }
    if (large)
        blob_release(content.payload.shared);
    return status;
}

covey_status remote_send(covey_runtime *runtime, request *req)
{
    net_peer *to;
    bool for_room = req->operation == OPERATION_ROOM;
    covey_status status = net_peer_get(runtime->network, &req->to, &to);
    if (status == COVEY_NOT_DELIVERED && for_room) { /* the send itself will say what is wrong */
        (void)call_end(req->call, COVEY_OK, NULL, NULL);
        return COVEY_OK;
    }
    COVEY_TRY(status);
    status = for_room ? flow_await_room(to, req->to.actor, req->call) : request_transmit(to, req);
    net_peer_release(to);
    return status;
}

/* ---- Receiving ---- */

static frame reply_frame(uint64_t id, covey_status status, const char *cause, const envelope *reply)
{
    frame content = {.header = {.kind = FRAME_REPLY, .status = status, .call = id},
                     .payload = envelope_message_view(reply)};
    content.header.flags = frame_is_large(&content) ? FRAME_WITHDRAWABLE : 0;
    content.meta = frame_meta_of(status == COVEY_OK ? content.payload.type : cause);
    return content;
}

/* In one hold of the lock, so that a cancel finds either the call or its reply. */
static void on_request_end(future_watcher *watcher, covey_future *future)
{
    remote_call *remote = (remote_call *)watcher;
    net_peer *to = remote->other;
    covey_status status = future_status(future);
    frame reply =
        reply_frame(remote->id, status, status == COVEY_OK ? NULL : future_message(future),
                    remote->call->reply.mail);
    lock_take(&to->lock);
    if (map_remove(&to->calls.incoming, remote->id))
        answer_send_locked(to, &reply, remote->actor, remote->actor != ORDER_NONE,
                           to->root.process);
    lock_drop(&to->lock);
    remote_call_free(remote);
}

/* Makes this process's token for an incoming call; or replies with an error, and gives NULL. */
static covey_token *request_adopt(net_peer *from, const frame_header *header)
{
    covey_token *call = call_create(from->net->runtime, COVEY_FOREVER);
    remote_call *remote = call ? remote_call_create(from, call, on_request_end) : NULL;
    lock_take(&from->lock);
    bool repeated = map_get(&from->calls.incoming, header->call);
    bool listed =
        remote && !repeated && map_put(&from->calls.incoming, header->call, remote) == COVEY_OK;
    lock_drop(&from->lock);
    if (!listed) {
        if (remote)
            remote_call_free(remote);
        call_release(call);
        frame refusal = reply_frame(
            header->call, repeated ? COVEY_CORRUPT : COVEY_NO_MEMORY,
            repeated ? "a call with that number is open" : "the callee is out of memory", NULL);
        net_peer_send(from, &refusal, ORDER_NONE, false);
        return NULL;
    }
    remote->id = header->call;
    remote->actor = header->flags & FRAME_FOR_STREAM ? header->sender : ORDER_NONE;
    future_watch(&call->future, &remote->watcher);
    return call;
}

static void request_receive(net_peer *from, const frame *content)
{
    const frame_header *header = &content->header;
    if (UNLIKELY(barrier_is_stale(&from->barrier, header))) {
        net_peer_lose(from, "it has given this connection up");
        return;
    }
    covey_runtime *runtime = from->net->runtime;
    request req = {.operation = header->operation,
                   .to = runtime_ref(runtime, header->target),
                   .from = from->root,
                   .content = content->payload,
                   .call = header->call ? request_adopt(from, header) : NULL,
                   .arrived = true};
    req.from.actor = header->sender;
    req.content.type = frame_text(content);
    if (req.operation == OPERATION_MESSAGE)
        flow_give_credit(from, content);
    covey_status status = header->call && !req.call ? COVEY_OK : request_deliver(runtime, &req);
    if (status != COVEY_OK && req.call)
        (void)call_end(req.call, status, covey_error(), NULL);
    else if (status != COVEY_OK && req.operation == OPERATION_MESSAGE)
        request_bounce(runtime, req.from, req.to, COVEY_NOT_DELIVERED, covey_error(), &req.content);
    call_release(req.call);
    if (req.operation == OPERATION_MESSAGE && req.filled)
        flow_report_full(from, header->target);
}

static void reply_receive(net_peer *from, const frame *content)
{
    covey_token *call = remote_call_take(from, &from->calls.outgoing, content->header.call);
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
    remote_call *remote = (remote_call *)watcher;
    flow_unmark_full(remote->other, remote->actor);
    remote_call_free(remote);
}

/* Refuses messages to the actor until a call for room in its mailbox has been answered. */
static void full_receive(net_peer *from, uint64_t actor)
{
    if (!flow_mark_full(from, actor))
        return;
    request req = {.operation = OPERATION_ROOM,
                   .to.actor = actor,
                   .call = call_create(from->net->runtime, COVEY_FOREVER)};
    remote_call *remote = req.call ? remote_call_create(from, req.call, on_room) : NULL;
    covey_future *room =
        call_started(req.call, remote ? request_transmit(from, &req) : COVEY_NO_MEMORY);
    if (remote) {
        remote->actor = actor;
        future_watch(room, &remote->watcher);
    } else {
        net_peer_lose(from, "there was no memory to wait for it");
    }
    covey_future_release(room);
}

void remote_received(net_peer *from, const frame *content)
{
    assert_on_loop(from->net->loop);
    covey_token *call;
    switch (content->header.kind) {
    case FRAME_REQUEST:
        request_receive(from, content);
        break;
    case FRAME_REPLY:
        reply_receive(from, content);
        break;
    case FRAME_CANCEL:
        if ((call = remote_call_take(from, &from->calls.incoming, content->header.call)))
            call_settle(call, COVEY_CANCELLED, "the caller has stopped waiting");
        else
            answers_withdraw(from,
                             &(frame_header){.kind = FRAME_REPLY, .call = content->header.call});
        break;
    case FRAME_CREDIT:
        flow_take_credit(from, &content->header);
        break;
    case FRAME_FULL:
        full_receive(from, content->header.target);
        break;
    case FRAME_SYNC:
    case FRAME_SYNCED:
        barrier_receive(from, &content->header);
        break;
    case FRAME_PAUSE:
    case FRAME_RESUME:
        answers_receive(from, &content->header);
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

void remote_unsent(net_peer *to, const frame *content)
{
    const frame_header *header = &content->header;
    const char *cause = net_peer_cause(to);
    if (header->kind != FRAME_REQUEST)
        return;
    covey_token *call =
        header->call ? remote_call_take(to, &to->calls.outgoing, header->call) : NULL;
    message_view message = content->payload;
    message.type = frame_text(content);
    if (call)
        call_settle(call, COVEY_NOT_DELIVERED, cause);
    else if (!header->call && header->operation == OPERATION_MESSAGE)
        bounce(to, header->sender, header->target, COVEY_NOT_DELIVERED, cause, &message);
}

static void remote_calls_end(net_peer *gone, id_map *table, covey_status status, const char *cause)
{
    lock_take(&gone->lock);
    id_map open = *table;
    *table = (id_map){0};
    MAP_FOR_EACH (entry, &open)
        entry->value = call_retain(((remote_call *)entry->value)->call);
    lock_drop(&gone->lock);
    MAP_FOR_EACH (entry, &open)
        call_settle(entry->value, status, cause);
    map_clear(&open);
}

void remote_lost(net_peer *gone)
{
    const char *cause = net_peer_cause(gone);
    remote_calls_end(gone, &gone->calls.outgoing, COVEY_PEER_LOST, cause);
    remote_calls_end(gone, &gone->calls.incoming, COVEY_CANCELLED, cause);
    lock_take(&gone->lock);
    id_map senders = gone->calls.senders;
    gone->calls.senders = (id_map){0};
    lock_drop(&gone->lock);
    if (gone->connection.was_linked) {
        MAP_FOR_EACH (entry, &senders)
            bounce(gone, entry->key, ~(uintptr_t)entry->value, COVEY_PEER_LOST, cause, NULL);
    }
    map_clear(&senders);
}
