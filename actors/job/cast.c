/*
 * Order is kept here, at the sender. Casts leave in the order issued, and each only once the direct
 * messages before it to the same procs have arrived. A direct message waits in turn, in peer.c,
 * while an earlier cast to its proc is not yet queued.
 *
 * Back-pressure is as for direct messages: a window for each mesh, and a list of full ranks.
 */
#include "actors/job/cast.h"

#include "actor/values.h"
#include "actors/job/relay.h"
#include "base/clock.h"
#include "net/remote.h"

#include <covey/mesh.h>
#include <stdio.h>
#include <string.h>

#define CAST_OVERHEAD 2048

typedef struct {
    _Atomic bool known;
    covey_status status;
    char *cause;
    reply_slot reply;
    uint32_t arrival; /* not of this rank: the index of the result that came in this place */
} rank_result;

typedef struct {
    covey_future future;
    job *job;
    cast_request asked;
    Wire__Cast header;
    Covey__Ref sender;
    relay_origin origin;
    int64_t began;
    list_node unsent, unqueued, open; /* the job's lists */
    size_t charge;
    bool ready, counted;

    future_watcher synced;
    loop_task start, cancel;
    _Atomic bool cancel_posted;
    loop_timer deadline;

    /* The loop's. */
    relay *relay;
    covey_status first_status;
    char *first_cause;
    values_total total;
    reply_slot reduced;

    /* Under the future's lock, for covey_mesh_next(). */
    uint32_t arrived, taken;
    list_node takers;

    char type[NAME_BYTES + 1];
    rank_result results[];
} cast;

typedef struct {
    list_node node;
    route *way;
    covey_token *call;
} room_waiter;

/* ---- Room ---- */

static bool finds_full(const route *way)
{
    uint32_t index;
    MAP_FOR_EACH (entry, &way->group->full) {
        if (route_find(way, (uint32_t)entry->key, &index))
            return true;
    }
    return false;
}

static bool has_room(const route *way, bool large)
{
    return way->group->unqueued[large] < way->group->job->net->window && !finds_full(way);
}

static void rooms_offer(members *group)
{
    list_node ready;
    list_init(&ready);
    lock_take(&group->job->lock);
    LIST_FOR_EACH (node, &group->rooms) {
        room_waiter *waiter = CONTAINER_OF(node, room_waiter, node);
        if (waiter->call->claimed ||
            (has_room(waiter->way, false) && has_room(waiter->way, true))) {
            list_remove(node);
            list_append(&ready, node);
        }
    }
    lock_drop(&group->job->lock);
    LIST_FOR_EACH (node, &ready) {
        room_waiter *waiter = CONTAINER_OF(node, room_waiter, node);
        call_settle(waiter->call, COVEY_OK, NULL);
        route_release(waiter->way);
        free(waiter);
    }
}

covey_status cast_await_room(route *way, covey_token *call)
{
    room_waiter *waiter = malloc(sizeof *waiter);
    if (!waiter)
        return fail_no_memory();
    *waiter = (room_waiter){.way = route_retain(way), .call = call_retain(call)};
    lock_take(&way->group->job->lock);
    list_append(&way->group->rooms, &waiter->node);
    lock_drop(&way->group->job->lock);
    rooms_offer(way->group);
    return COVEY_OK;
}

static void on_room(void *arg, uint32_t rank, const Wire__Result *result)
{
    (void)result;
    members *group = arg;
    lock_take(&group->job->lock);
    (void)map_remove(&group->full, members_place(group, rank));
    lock_drop(&group->job->lock);
    rooms_offer(group);
}

static void full_note(cast *sent, uint32_t index)
{
    const route *way = sent->asked.way;
    members *group = way->group;
    lock_take(&sent->job->lock);
    bool known = map_get(&group->full, way->proc_ranks[index]) ||
                 map_put(&group->full, way->proc_ranks[index], group) != COVEY_OK;
    lock_drop(&sent->job->lock);
    if (known)
        return;
    cast_request asked = {
        .operation = OPERATION_ROOM, .timeout = COVEY_FOREVER, .on_result = on_room, .arg = group};
    if (route_to_rank(group, way->ranks[index], &asked.way) != COVEY_OK ||
        cast_issue(&asked, NULL) != COVEY_OK)
        on_room(group, way->ranks[index], NULL);
    route_release(asked.way);
}

/* ---- The future ---- */

static uint32_t result_count(const cast *sent)
{
    return sent->asked.one_way ? 0 : sent->asked.way->count;
}

static size_t rank_of(const cast *sent, uint32_t index)
{
    return sent->asked.only_rank ? sent->asked.only_rank - 1 : index;
}

static void cast_destroy(covey_future *future)
{
    cast *sent = (cast *)future;
    for (uint32_t i = 0; i < result_count(sent); i++) {
        free(sent->results[i].cause);
        reply_clear(&sent->results[i].reply);
    }
    reply_clear(&sent->reduced);
    values_clear(&sent->total);
    blob_release(sent->asked.content.shared);
    free(sent->first_cause);
    route_release(sent->asked.way);
    free(sent);
}

static void cast_cancel(covey_future *future)
{
    cast *sent = (cast *)future;
    if (atomic_exchange(&sent->cancel_posted, true))
        return;
    covey_future_retain(future);
    loop_post(sent->job->loop, &sent->cancel);
}

static size_t cast_count(const covey_future *future)
{
    return result_count((const cast *)future);
}

static covey_status result_read(const rank_result *result)
{
    if (!atomic_load_explicit(&result->known, memory_order_acquire))
        return fail(COVEY_PENDING, "that rank has not answered yet");
    if (result->status == COVEY_OK)
        return COVEY_OK;
    return fail(result->status, "%s",
                result->cause ? result->cause : covey_status_name(result->status));
}

static covey_status cast_result(covey_future *future, size_t index)
{
    return result_read(&((cast *)future)->results[index]);
}

static covey_status cast_reply(covey_future *future, size_t index, reply_slot **reply)
{
    cast *sent = (cast *)future;
    if (!sent->asked.reduction) {
        *reply = &sent->results[index].reply;
        return cast_result(future, index);
    }
    *reply = &sent->reduced;
    return index ? fail(COVEY_INVALID, "a reduction has only reply 0") : covey_wait_for(future, 0);
}

static size_t cast_rank(const covey_future *future)
{
    return ((const cast *)future)->asked.only_rank - 1;
}

static const reply_kind cast_kind = {
    {.destroy = cast_destroy, .cancel = cast_cancel, .count = cast_count, .result = reply_result},
    cast_result,
    cast_reply,
    cast_rank};

static void takers_serve(cast *sent)
{
    for (;;) {
        lock_take(&sent->future.lock);
        bool spent = sent->taken == result_count(sent);
        list_node *node = spent || sent->taken < sent->arrived ? list_shift(&sent->takers) : NULL;
        uint32_t index = node && !spent ? sent->results[sent->taken++].arrival : 0;
        lock_drop(&sent->future.lock);
        if (!node)
            return;
        covey_token *taker = CONTAINER_OF(node, covey_token, parked);
        covey_status status = spent ? fail(COVEY_STOPPED, "every rank's result has been taken")
                                    : result_read(&sent->results[index]);
        taker->rank = spent ? SIZE_MAX : rank_of(sent, index);
        if (status == COVEY_OK) {
            parcel reply = letter_parcel(sent->results[index].reply.mail);
            call_answer(taker, &reply);
        }
        call_settle(taker, status, covey_error());
    }
}

covey_future *covey_mesh_next(covey_future *call)
{
    if (!call || call->kind != &cast_kind.base) {
        covey_status status = call ? covey_wait_for(call, 0) : COVEY_OK;
        return future_ended(status != COVEY_OK && status != COVEY_PENDING
                                ? status
                                : fail(COVEY_INVALID, "that is not a mesh's future"));
    }
    cast *sent = (cast *)call;
    covey_token *taker = call_create(sent->job->runtime, COVEY_FOREVER);
    if (!taker)
        return future_ended(COVEY_NO_MEMORY);
    taker->shared = true; /* a cancel would lose a result; cancelling the call ends it */
    lock_take(&call->lock);
    list_append(&sent->takers, &call_retain(taker)->parked);
    lock_drop(&call->lock);
    takers_serve(sent);
    return &taker->future;
}

/* ---- Results, on the loop ---- */

static void cast_conclude(cast *sent)
{
    if (sent->counted) {
        runtime_uncount_call(sent->job->runtime, NULL);
        const tracer *trace = runtime_tracer(sent->job->runtime);
        if (trace)
            trace->call(sent->job->runtime, sent->asked.sender, sent->type, sent->began,
                        sent->first_status);
    }
    lock_take(&sent->job->lock);
    list_remove(&sent->open);
    lock_drop(&sent->job->lock);
    if (sent->total.started) {
        parcel total = parcel_wrap(&sent->total.values.base);
        if (!(sent->reduced.mail = letter_encoded(&total, NULL)) && sent->first_status == COVEY_OK)
            sent->first_status = COVEY_NO_MEMORY;
    }
    bool unfired = loop_timer_stop(sent->job->loop, &sent->deadline);
    (void)future_end(&sent->future, sent->first_status, sent->first_cause);
    if (unfired)
        covey_future_release(&sent->future);
}

static void rank_note(cast *sent, uint32_t rank, const Wire__Result *result)
{
    members *group = sent->asked.way->group;
    if (sent->asked.operation != OPERATION_MESSAGE)
        return;
    if (!sent->asked.one_way)
        atomic_fetch_sub_explicit(&group->ranks[rank].busy, 1, memory_order_relaxed);
    if (result->status == COVEY_NOT_DELIVERED || result->death)
        group->ranks[rank].unwell_until = clock_after(COVEY_SECONDS(1));
    if (!sent->asked.one_way || result->status == COVEY_OK)
        return;
    covey_runtime *runtime = sent->job->runtime;
    request_bounce(runtime, runtime_ref(runtime, sent->asked.sender), members_ref(group, rank),
                   result->status == COVEY_PEER_LOST ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED,
                   result->text, &sent->asked.content);
}

static void result_take(cast *sent, const Wire__Result *result, const parcel *payload)
{
    const route *way = sent->asked.way;
    uint32_t index = result->index;
    if (index >= way->count || (!sent->asked.one_way && sent->results[index].known))
        return;
    rank_note(sent, way->ranks[index], result);
    if (sent->asked.one_way)
        return;
    rank_result *slot = &sent->results[index];
    slot->status = result->status;
    if (result->status != COVEY_OK) {
        slot->cause = strdup(result->text);
    } else if (*result->text) {
        parcel reply =
            payload ? *payload : (parcel){.data = result->data.data, .length = result->data.len};
        reply.type = result->text;
        slot->status =
            (slot->reply.mail = letter_encoded(&reply, NULL)) ? COVEY_OK : COVEY_NO_MEMORY;
    }
    if (slot->status != COVEY_OK && sent->first_status == COVEY_OK) {
        sent->first_status = slot->status;
        if (asprintf(&sent->first_cause, "%s rank %zu: %s",
                     way->group->name ? way->group->name : "host", rank_of(sent, index),
                     slot->cause ? slot->cause : "out of memory") < 0)
            sent->first_cause = NULL;
    }
    if (sent->asked.on_result)
        sent->asked.on_result(sent->asked.arg, way->ranks[index], result);
    atomic_store_explicit(&slot->known, true, memory_order_release);

    lock_take(&sent->future.lock);
    sent->results[sent->arrived++].arrival = index;
    bool awaited = !list_empty(&sent->takers);
    lock_drop(&sent->future.lock);
    if (awaited)
        takers_serve(sent);
    if (sent->arrived == way->count)
        cast_conclude(sent);
}

static void results_fill(cast *sent, covey_status status, const char *cause)
{
    Wire__Death unknown = WIRE__DEATH__INIT;
    Wire__Result result = WIRE__RESULT__INIT;
    result.status = status;
    result.text = (char *)cause;
    result.death = status == COVEY_PEER_LOST ? &unknown : NULL;
    for (; sent->arrived < result_count(sent) && result.index < result_count(sent); result.index++)
        result_take(sent, &result, NULL);
}

static void reduced_take(cast *sent, const Wire__Report *report)
{
    if (future_status(&sent->future) != COVEY_PENDING)
        return;
    Wire__Result result = WIRE__RESULT__INIT;
    char cause[ERROR_MESSAGE_BYTES] = "";
    result.status = values_fold(&sent->total, sent->asked.reduction, report->total);
    if (result.status != COVEY_OK)
        (void)snprintf(cause, sizeof cause, "%s", covey_error());
    result.text = cause;
    for (size_t i = 0; i < report->n_reduced; i++) {
        result.index = report->reduced[i];
        result_take(sent, &result, NULL);
    }
}

static void queued_note(cast *sent)
{
    job *within = sent->job;
    members *group = sent->asked.way->group;
    lock_take(&within->lock);
    bool first = !list_empty(&sent->unqueued);
    if (first) {
        list_remove(&sent->unqueued);
        group->unqueued[sent->asked.content.length > SMALL_MESSAGE_BYTES] -= sent->charge;
        within->net->casts_open--;
    }
    bool awaited = !list_empty(&group->rooms);
    lock_drop(&within->lock);
    if (!first)
        return;
    blob_release(sent->asked.content.shared);
    sent->asked.content = (parcel){0};
    net_peers_release_held(within->net);
    if (awaited)
        rooms_offer(group);
}

static void on_report(void *arg, const Wire__Report *report, const parcel *payload)
{
    cast *sent = arg;
    for (size_t i = 0; i < report->n_full; i++) {
        if (report->full[i] < sent->asked.way->count && sent->header.actor)
            full_note(sent, report->full[i]);
    }
    if (report->queued && !sent->asked.one_way) /* first, so that whoever is woken finds room */
        queued_note(sent);
    for (size_t i = 0; i < report->n_results; i++)
        result_take(sent, report->results[i], payload);
    if (report->total)
        reduced_take(sent, report);
    if (report->queued)
        queued_note(sent);
    if (!report->done)
        return;
    sent->relay = NULL;
    results_fill(sent, COVEY_PEER_LOST, "its result was lost on the way");
    if (sent->asked.one_way)
        (void)future_end(&sent->future, COVEY_OK, NULL);
    covey_future_release(&sent->future);
}

static void cast_give_up(cast *sent, covey_status status, const char *cause)
{
    if (future_status(&sent->future) == COVEY_PENDING) {
        results_fill(sent, status, cause);
        if (sent->relay)
            relay_cancel(sent->relay);
    }
    covey_future_release(&sent->future);
}

static void on_cancel(loop_task *task)
{
    cast_give_up(CONTAINER_OF(task, cast, cancel), COVEY_CANCELLED, "the call was cancelled");
}

static void on_deadline(loop_timer *timer)
{
    cast *sent = CONTAINER_OF(timer, cast, deadline);
    char cause[NAME_BYTES + 64];
    (void)snprintf(cause, sizeof cause, "no answer to %s within %.3g s", sent->type,
                   clock_seconds(sent->asked.timeout));
    cast_give_up(sent, COVEY_DEADLINE, cause);
}

/* ---- Leaving ---- */

static void cast_depart(cast *sent)
{
    sent->relay = relay_begin(sent->job, &sent->origin);
    if (sent->relay && future_status(&sent->future) != COVEY_PENDING)
        relay_cancel(sent->relay);
    if (sent->relay)
        return;
    call_release(sent->origin.own_call);
    results_fill(sent, COVEY_NO_MEMORY, "out of memory");
    Wire__Report report = WIRE__REPORT__INIT;
    report.queued = report.done = true;
    on_report(sent, &report, NULL);
}

static void on_ready(loop_task *task)
{
    cast *sent = CONTAINER_OF(task, cast, start);
    job *within = sent->job;
    sent->ready = true;
    for (;;) {
        lock_take(&within->lock);
        cast *first =
            list_empty(&within->unsent) ? NULL : CONTAINER_OF(within->unsent.next, cast, unsent);
        if (first && first->ready)
            list_remove(&first->unsent);
        lock_drop(&within->lock);
        if (!first || !first->ready)
            return;
        cast_depart(first);
    }
}

static void on_synced(future_watcher *watcher, covey_future *future)
{
    cast *sent = CONTAINER_OF(watcher, cast, synced);
    loop_post(sent->job->loop, &sent->start);
    covey_future_release(future);
}

bool cast_blocks(void *arg, uint64_t process, uint64_t sequence)
{
    job *within = arg;
    bool blocks = false;
    const route *seen = NULL;
    lock_take(&within->lock);
    for (list_node *node = within->unqueued.next; node != &within->unqueued && !blocks;
         node = node->next) {
        const cast *sent = CONTAINER_OF(node, cast, unqueued);
        if (sent->header.sequence > sequence)
            break;
        blocks = sent->asked.way != seen && route_covers(sent->asked.way, process);
        seen = sent->asked.way;
    }
    lock_drop(&within->lock);
    return blocks;
}

/* Under the job's lock. */
static covey_status admission_check(const job *within, const cast_request *asked)
{
    if (within->closed)
        return fail(COVEY_STOPPED, "the runtime has been destroyed");
    if (asked->operation == OPERATION_MESSAGE &&
        !has_room(asked->way, asked->content.length > SMALL_MESSAGE_BYTES))
        return fail(COVEY_FULL, "a rank is behind: wait for covey_mesh_room()");
    return COVEY_OK;
}

static cast *cast_create(job *within, const cast_request *asked)
{
    route *way = asked->way;
    cast *sent = calloc(1, sizeof *sent + (asked->one_way ? 0 : way->count) * sizeof(rank_result));
    if (!sent)
        return NULL;
    sent->job = within;
    sent->asked = *asked;
    if (parcel_share(&asked->content, &sent->asked.content) != COVEY_OK) {
        free(sent);
        return NULL;
    }
    future_init(&sent->future, &cast_kind.base, within->loop);
    route_retain(way);
    (void)snprintf(sent->type, sizeof sent->type, "%s",
                   asked->content.type ? asked->content.type : "");
    sent->asked.content.type = sent->type;
    covey_ref_to_message(runtime_ref(within->runtime, asked->sender), &sent->sender);
    Wire__Cast *header = &sent->header;
    wire__cast__init(header);
    header->sender = &sent->sender;
    header->tree = way->tree;
    header->operation = asked->operation;
    header->type = sent->type;
    header->procs = way->procs ? way->procs->id : 0;
    header->actor = way->group->kind == MEMBERS_ACTORS ? way->group->id : 0;
    header->one_way = asked->one_way;
    header->reduction = asked->reduction;
    header->stop = &way->top;
    sent->origin = (relay_origin){header, &sent->asked.content, on_report, sent, NULL, 0, false};
    sent->began = clock_now();
    sent->charge =
        asked->operation == OPERATION_MESSAGE ? asked->content.length + CAST_OVERHEAD : 0;
    sent->synced.fire = on_synced;
    sent->start.run = on_ready;
    sent->cancel.run = on_cancel;
    sent->deadline.fire = on_deadline;
    list_init(&sent->open);
    list_init(&sent->takers);
    return sent;
}

/* A sender's own proc gets the cast here and now, in order with what is sent to it locally. */
static void own_deliver(cast *sent)
{
    job *within = sent->job;
    relay_origin *origin = &sent->origin;
    if (!sent->header.actor || sent->header.procs != within->procs ||
        !route_find(sent->asked.way, within->rank, &origin->own_index) ||
        !(origin->own_call = call_create(within->runtime, COVEY_FOREVER)))
        return;
    request asked = {.operation = sent->asked.operation,
                     .to = runtime_ref(within->runtime, sent->header.actor),
                     .from = runtime_ref(within->runtime, sent->asked.sender),
                     .content = sent->asked.content,
                     .call = sent->asked.one_way ? NULL : origin->own_call,
                     .arrived = true,
                     .index = origin->own_index};
    covey_status status = request_deliver(within->runtime, &asked);
    if (status != COVEY_OK || !asked.call)
        (void)call_end(origin->own_call, status, covey_error(), NULL);
    origin->own_filled = asked.filled;
}

static covey_status cast_admit(cast *sent, covey_future **synced)
{
    job *within = sent->job;
    const route *way = sent->asked.way;
    bool call = sent->asked.operation == OPERATION_MESSAGE && !sent->asked.one_way;
    if (call)
        COVEY_TRY(runtime_count_call(within->runtime, NULL));
    /* Before it has a number, so that a sync never waits behind this very cast. */
    *synced = remote_sync(within->net, route_covers, way);
    bool starved = *synced && future_status(*synced) == COVEY_NO_MEMORY;
    lock_take(&within->lock);
    covey_status status = starved ? fail_no_memory() : admission_check(within, &sent->asked);
    if (status == COVEY_OK) {
        sent->counted = call;
        within->net->casts_open++;
        sent->header.sequence = ++within->net->casts_issued;
        way->group->unqueued[sent->asked.content.length > SMALL_MESSAGE_BYTES] += sent->charge;
        list_append(&within->unsent, &sent->unsent);
        list_append(&within->unqueued, &sent->unqueued);
        if (call)
            list_append(&within->open, &sent->open);
    }
    lock_drop(&within->lock);
    if (status != COVEY_OK && call)
        runtime_uncount_call(within->runtime, NULL);
    for (uint32_t i = 0; sent->counted && i < way->count; i++)
        atomic_fetch_add_explicit(&way->group->ranks[way->ranks[i]].busy, 1, memory_order_relaxed);
    return status;
}

covey_status cast_issue(const cast_request *asked, covey_future **future)
{
    job *within = asked->way->group->job;
    lock_take(&within->lock); /* a first look, to spare the copy */
    covey_status status = admission_check(within, asked);
    lock_drop(&within->lock);
    COVEY_TRY(status);
    cast *sent = cast_create(within, asked);
    if (!sent)
        return fail_no_memory();
    covey_future *synced = NULL;
    status = cast_admit(sent, &synced);
    if (status != COVEY_OK) {
        covey_future_release(synced);
        covey_future_release(&sent->future);
        covey_future_release(&sent->future);
        return status;
    }
    own_deliver(sent);
    if (sent->counted && asked->timeout != COVEY_FOREVER) {
        covey_future_retain(&sent->future);
        loop_timer_start(within->loop, &sent->deadline, clock_after(asked->timeout));
    }
    future_watch(synced ? synced : future_ended(COVEY_OK), &sent->synced);
    if (future)
        *future = &sent->future;
    else
        covey_future_release(&sent->future);
    return COVEY_OK;
}

covey_future *cast_call(const cast_request *asked)
{
    covey_future *future = NULL;
    covey_status status = cast_issue(asked, &future);
    return future ? future : future_ended(status);
}

void casts_visit(job *within, void (*visit)(const cast_summary *call, void *arg), void *arg)
{
    lock_take(&within->lock);
    LIST_FOR_EACH (node, &within->open) {
        const cast *sent = CONTAINER_OF(node, cast, open);
        const route *way = sent->asked.way;
        uint32_t first = 0;
        while (first + 1 < way->count && sent->results[first].known)
            first++;
        visit(&(cast_summary){sent->asked.sender, way->group->name, sent->type, sent->began,
                              way->count, way->count - sent->arrived,
                              members_ref(way->group, way->ranks[first])},
              arg);
    }
    lock_drop(&within->lock);
}
