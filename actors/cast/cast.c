/* Making a cast, and admitting it. */
#include "actors/cast/cast_state.h"

#include "base/clock.h"

#include <stdio.h>

#define CAST_OVERHEAD 2048

/* Under the job's lock. */
static covey_status admission_check(const job_state *job, const cast_request *asked)
{
    if (job->closed)
        return fail(COVEY_STOPPED, "the runtime has been destroyed");
    if (asked->operation == OPERATION_MESSAGE && !cast_has_room(asked->way, cast_is_large(asked)))
        return fail(COVEY_FULL, "a rank is behind: wait for covey_mesh_room()");
    return COVEY_OK;
}

static cast *cast_create(job_state *job, const cast_request *asked)
{
    route *way = asked->way;
    cast *sent = calloc(1, sizeof *sent + (asked->one_way ? 0 : way->count) * sizeof(rank_result));
    if (!sent)
        return NULL;
    sent->job = job;
    sent->asked = *asked;
    if (message_view_share(&asked->content, &sent->asked.content) != COVEY_OK) {
        free(sent);
        return NULL;
    }
    future_init(&sent->future, &cast_kind.base, job->loop);
    route_retain(way);
    (void)snprintf(sent->type, sizeof sent->type, "%s",
                   asked->content.type ? asked->content.type : "");
    sent->asked.content.type = sent->type;
    covey_ref_to_message(runtime_ref(job->runtime, asked->sender), &sent->sender);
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
    sent->barrier = (net_barrier){.find = route_find_process, .scope = way};
    sent->began = clock_now();
    sent->charge =
        asked->operation == OPERATION_MESSAGE ? asked->content.length + CAST_OVERHEAD : 0;
    sent->cancel.run = cast_on_cancel;
    list_init(&sent->held);
    list_init(&sent->under_way);
    list_init(&sent->open);
    list_init(&sent->takers);
    return sent;
}

/* The agents skip the sender's own proc, so a cast that cannot deliver there must not leave. */
static covey_status own_prepare(cast *sent)
{
    job_state *job = sent->job;
    if (!sent->header.actor || sent->header.procs != job->procs ||
        !route_find(sent->asked.way, job->rank, &sent->own_index))
        return COVEY_OK;
    sent->own_call = call_create(job->runtime, COVEY_FOREVER);
    return sent->own_call ? COVEY_OK : fail_no_memory();
}

/*
 * A sender's own proc gets the cast here and now, in order with what is sent to it locally. A call
 * has a result in which to tell of a shortage. A send has none, so it is withdrawn.
 */
static void own_deliver(cast *sent)
{
    job_state *job = sent->job;
    if (!sent->own_call)
        return;
    request asked = {.operation = sent->asked.operation,
                     .to = runtime_ref(job->runtime, sent->header.actor),
                     .from = runtime_ref(job->runtime, sent->asked.sender),
                     .content = sent->asked.content,
                     .call = sent->asked.one_way ? NULL : sent->own_call,
                     .arrived = true,
                     .index = sent->own_index};
    covey_status status = request_deliver(job->runtime, &asked);
    if (status != COVEY_OK || !asked.call)
        (void)call_end(sent->own_call, status, covey_error(), NULL);
    sent->own_filled = asked.filled;
    sent->withdrawn = sent->asked.one_way && status == COVEY_NO_MEMORY;
}

/* Under the job's lock. */
static void cast_enter(cast *sent)
{
    job_state *job = sent->job;
    const route *way = sent->asked.way;
    barrier_raise(job->net, &sent->barrier);
    way->group->unqueued[cast_is_large(&sent->asked)] += sent->charge;
    list_append(&job->casts->unsent, &sent->unsent);

    if (!sent->counted)
        return;
    list_append(&job->casts->open, &sent->open);
    for (uint32_t i = 0; i < way->count; i++)
        way->group->ranks[way->ranks[i]].calls++;
}

static covey_status cast_admit(cast *sent)
{
    job_state *job = sent->job;
    COVEY_TRY(cast_find_direct_mail(sent));
    sent->counted = sent->asked.operation == OPERATION_MESSAGE && !sent->asked.one_way;
    if (sent->counted)
        COVEY_TRY(runtime_count_call(job->runtime, NULL));
    lock_take(&job->lock);
    covey_status status = admission_check(job, &sent->asked);
    if (status == COVEY_OK)
        cast_enter(sent);
    lock_drop(&job->lock);
    if (status != COVEY_OK && sent->counted)
        runtime_uncount_call(job->runtime, NULL);
    return status;
}

covey_status cast_issue(const cast_request *asked, covey_future **future)
{
    job_state *job = asked->way->group->job;
    lock_take(&job->lock); /* a first look, to spare the copy */
    covey_status status = admission_check(job, asked);
    lock_drop(&job->lock);
    COVEY_TRY(status);
    cast *sent = cast_create(job, asked);
    if (!sent)
        return fail_no_memory();
    status = own_prepare(sent);
    if (status == COVEY_OK)
        status = cast_admit(sent);
    if (status == COVEY_OK) {
        own_deliver(sent);
        cast_start(sent);
        status = sent->withdrawn ? fail_no_memory() : COVEY_OK;
    } else {
        call_release(sent->own_call);
        cast_drop_direct_mail(sent);
        covey_future_release(&sent->future); /* the operation's own reference */
    }
    if (status == COVEY_OK && future)
        *future = &sent->future;
    else
        covey_future_release(&sent->future);
    return status;
}

covey_future *cast_call(const cast_request *asked)
{
    covey_future *future = NULL;
    covey_status status = cast_issue(asked, &future);
    return future ? future : future_ended(status);
}

void casts_visit(job_state *job, void (*visit)(const cast_summary *call, void *arg), void *arg)
{
    lock_take(&job->lock);
    LIST_FOR_EACH (node, &job->casts->open) {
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
    lock_drop(&job->lock);
}
