/*
 * Order is kept here, at the sender. A cast leaves after the earlier casts to any of its procs, and
 * once the direct messages before it to them have arrived. A direct message waits in turn, in
 * peer.c, while an earlier cast to its proc is not yet queued.
 */
#include "actors/job/cast_state.h"

#include "base/clock.h"
#include "base/settings.h"
#include "net/remote.h"

#include <stdio.h>

#define CAST_OVERHEAD 2048

static void cast_depart(cast *sent)
{
    sent->header.sequence = ++sent->job->last_sequence;
    sent->relay = relay_begin(sent->job, &sent->origin);
    if (sent->relay && future_status(&sent->future) != COVEY_PENDING)
        relay_cancel(sent->relay);
    if (sent->relay)
        return;
    call_release(sent->origin.own_call);
    cast_fill_results(sent, COVEY_NO_MEMORY, "out of memory");
    Wire__Report report = WIRE__REPORT__INIT;
    report.queued = report.done = true;
    cast_on_report(sent, &report, NULL);
}

/* Starting and killing procs waits for nothing: it may be the only way out of a wait. */
static bool is_urgent(const cast_request *asked)
{
    return asked->way->group->kind == MEMBERS_PROCS &&
           (asked->operation == OPERATION_SPAWN || asked->operation == OPERATION_KILL);
}

/* Takes it off the list, unless an earlier cast to one of its procs has yet to leave. */
static bool departure_claim(cast *sent, bool forced)
{
    job *within = sent->job;
    bool behind = false;
    const route *seen = NULL;
    lock_take(&within->lock);
    for (list_node *node = within->unsent.next; node != &sent->unsent && !behind;
         node = node->next) {
        const cast *earlier = CONTAINER_OF(node, cast, unsent);
        if (earlier->asked.way != seen && (!forced || is_urgent(&earlier->asked))) {
            seen = earlier->asked.way;
            behind = routes_overlap(seen, sent->asked.way);
        }
    }
    if (!behind)
        list_remove(&sent->unsent);
    lock_drop(&within->lock);
    within->overtaken += (size_t)behind - sent->overtaken;
    sent->overtaken = behind;
    return !behind;
}

static void casts_depart(cast *sent, bool forced)
{
    job *within = sent->job;
    if (sent->header.sequence || !departure_claim(sent, forced))
        return;
    cast_depart(sent);
    /* Only the loop removes from the list, so a node stays put while the lock is dropped. */
    list_node *kept = &within->unsent;
    while (within->overtaken) {
        lock_take(&within->lock);
        list_node *node = kept->next;
        lock_drop(&within->lock);
        if (node == &within->unsent)
            return;
        cast *next = CONTAINER_OF(node, cast, unsent);
        if (next->overtaken && departure_claim(next, is_urgent(&next->asked)))
            cast_depart(next);
        else
            kept = node;
    }
}

static void on_ready(loop_task *task)
{
    cast *sent = CONTAINER_OF(task, cast, start);
    casts_depart(sent, is_urgent(&sent->asked));
    covey_future_release(&sent->future);
}

/* A stop of procs, whose earlier mail may be for one that never starts. */
static void on_stop_overdue(loop_timer *timer)
{
    cast *sent = CONTAINER_OF(timer, cast, deadline);
    casts_depart(sent, true);
    covey_future_release(&sent->future);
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
        uint32_t index;
        if (sent->number > sequence)
            break;
        if (sent->asked.way == seen)
            continue;
        bool covers = route_find_process(sent->asked.way, process, &index);
        blocks = covers && !(sent->reached && sent->reached[index]);
        seen = covers ? NULL : sent->asked.way;
    }
    lock_drop(&within->lock);
    return blocks;
}

/* Under the job's lock. */
static covey_status admission_check(const job *within, const cast_request *asked)
{
    if (within->closed)
        return fail(COVEY_STOPPED, "the runtime has been destroyed");
    if (asked->operation == OPERATION_MESSAGE && !cast_has_room(asked->way, cast_is_large(asked)))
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
    sent->origin =
        (relay_origin){header, &sent->asked.content, cast_on_report, sent, NULL, 0, false};
    sent->began = clock_now();
    sent->charge =
        asked->operation == OPERATION_MESSAGE ? asked->content.length + CAST_OVERHEAD : 0;
    sent->synced.fire = on_synced;
    sent->start.run = on_ready;
    sent->cancel.run = cast_on_cancel;
    sent->deadline.fire = cast_on_deadline;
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
    *synced = is_urgent(&sent->asked) ? NULL : remote_sync(within->net, route_covers, way);
    bool starved = *synced && future_status(*synced) == COVEY_NO_MEMORY;
    lock_take(&within->lock);
    covey_status status = starved ? fail_no_memory() : admission_check(within, &sent->asked);
    if (status == COVEY_OK) {
        sent->counted = call;
        within->net->casts_open++;
        sent->number = ++within->net->casts_issued;
        way->group->unqueued[cast_is_large(&sent->asked)] += sent->charge;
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
    covey_duration timeout = sent->counted ? asked->timeout : COVEY_FOREVER;
    if (asked->operation == OPERATION_STOP && asked->way->group->kind == MEMBERS_PROCS) {
        sent->deadline.fire = on_stop_overdue;
        timeout = setting_number(SETTING_STOP_TIMEOUT);
    }
    if (timeout != COVEY_FOREVER) {
        covey_future_retain(&sent->future);
        loop_timer_start(within->loop, &sent->deadline, clock_after(timeout));
    }
    covey_future_retain(&sent->future); /* the start task's */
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
