/* Making a cast, and admitting it. */
#include "actors/cast/sender.h"

#include "base/clock.h"

#include <stdio.h>

#define CAST_OVERHEAD 2048

/* Under the job's lock. */
static covey_status admission_check(const job_state *job, const cast_request *asked)
{
    if (job->closed)
        return fail(COVEY_STOPPED, "the runtime has been destroyed");
    if (asked->operation == OPERATION_MESSAGE && !cast_has_room(asked->route, cast_is_large(asked)))
        return fail(COVEY_FULL, "a rank is behind: wait for covey_mesh_room()");
    return COVEY_OK;
}

static mesh_cast *cast_create(job_state *job, const cast_request *asked)
{
    cast_route *route = asked->route;
    mesh_cast *cast =
        calloc(1, sizeof *cast + (asked->one_way ? 0 : route->count) * sizeof(rank_result));
    if (!cast)
        return NULL;
    cast->job = job;
    cast->asked = *asked;
    if (message_view_share(&asked->content, &cast->asked.content) != COVEY_OK) {
        free(cast);
        return NULL;
    }
    future_init(&cast->future, &cast_kind.base, job->loop);
    route_retain(route);
    (void)snprintf(cast->type, sizeof cast->type, "%s",
                   asked->content.type ? asked->content.type : "");
    cast->asked.content.type = cast->type;
    covey_ref_to_message(runtime_ref(job->runtime, asked->sender), &cast->sender);
    Wire__Cast *header = &cast->header;
    wire__cast__init(header);
    header->sender = &cast->sender;
    header->hosts = route->hosts;
    header->operation = asked->operation;
    header->type = cast->type;
    header->procs = route->procs ? route->procs->id : 0;
    header->actor = route->group->kind == MEMBERS_ACTORS ? route->group->id : 0;
    header->one_way = asked->one_way;
    header->reduction = asked->reduction;
    cast->barrier = (net_barrier){.find = route_find_process, .scope = route};
    cast->began = clock_now();
    cast->charge =
        asked->operation == OPERATION_MESSAGE ? asked->content.length + CAST_OVERHEAD : 0;
    cast->cancel.run = cast_on_cancel;
    list_init(&cast->held);
    list_init(&cast->under_way);
    list_init(&cast->open);
    list_init(&cast->takers);
    return cast;
}

/* The agents skip the sender's own proc, so a cast that cannot deliver there must not leave. */
static covey_status own_prepare(mesh_cast *cast)
{
    job_state *job = cast->job;
    if (!cast->header.actor || cast->header.procs != job->procs ||
        !route_find(cast->asked.route, job->rank, &cast->own_index))
        return COVEY_OK;
    cast->own_call = call_create(job->runtime, COVEY_FOREVER);
    return cast->own_call ? COVEY_OK : fail_no_memory();
}

/*
 * A sender's own proc gets the cast here and now, in order with what is sent to it locally. A call
 * has a result in which to tell of a shortage. A send has none, so it is withdrawn.
 */
static void own_deliver(mesh_cast *cast)
{
    job_state *job = cast->job;
    if (!cast->own_call)
        return;
    request asked = {.operation = cast->asked.operation,
                     .to = runtime_ref(job->runtime, cast->header.actor),
                     .from = runtime_ref(job->runtime, cast->asked.sender),
                     .content = cast->asked.content,
                     .call = cast->asked.one_way ? NULL : cast->own_call,
                     .arrived = true,
                     .index = cast->own_index};
    covey_status status = request_deliver(job->runtime, &asked);
    if (status != COVEY_OK || !asked.call)
        (void)call_end(cast->own_call, status, covey_error(), NULL);
    cast->own_filled = asked.filled;
    cast->withdrawn = cast->asked.one_way && status == COVEY_NO_MEMORY;
}

/* Under the job's lock. */
static void cast_enter(mesh_cast *cast)
{
    job_state *job = cast->job;
    const cast_route *route = cast->asked.route;
    barrier_raise(job->net, &cast->barrier);
    route->group->unqueued[cast_is_large(&cast->asked)] += cast->charge;
    list_append(&job->casts->unsent, &cast->unsent);

    if (!cast->counted)
        return;
    list_append(&job->casts->open, &cast->open);
    for (uint32_t i = 0; i < route->count; i++)
        route->group->ranks[route->ranks[i]].calls++;
}

static covey_status cast_admit(mesh_cast *cast)
{
    job_state *job = cast->job;
    COVEY_TRY(cast_find_direct_mail(cast));
    cast->counted = cast->asked.operation == OPERATION_MESSAGE && !cast->asked.one_way;
    if (cast->counted)
        COVEY_TRY(runtime_count_call(job->runtime, NULL));
    lock_take(&job->lock);
    covey_status status = admission_check(job, &cast->asked);
    if (status == COVEY_OK)
        cast_enter(cast);
    lock_drop(&job->lock);
    if (status != COVEY_OK && cast->counted)
        runtime_uncount_call(job->runtime, NULL);
    return status;
}

covey_status cast_issue(const cast_request *asked, covey_future **future)
{
    job_state *job = asked->route->group->job;
    lock_take(&job->lock); /* a first look, to spare the copy */
    covey_status status = admission_check(job, asked);
    lock_drop(&job->lock);
    COVEY_TRY(status);
    mesh_cast *cast = cast_create(job, asked);
    if (!cast)
        return fail_no_memory();
    status = own_prepare(cast);
    if (status == COVEY_OK)
        status = cast_admit(cast);
    if (status == COVEY_OK) {
        own_deliver(cast);
        cast_start(cast);
        status = cast->withdrawn ? fail_no_memory() : COVEY_OK;
    } else {
        call_release(cast->own_call);
        cast_drop_direct_mail(cast);
        covey_future_release(&cast->future); /* the operation's own reference */
    }
    if (status == COVEY_OK && future)
        *future = &cast->future;
    else
        covey_future_release(&cast->future);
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
        const mesh_cast *cast = CONTAINER_OF(node, mesh_cast, open);
        const cast_route *route = cast->asked.route;
        uint32_t first = 0;
        while (first + 1 < route->count && cast->results[first].known)
            first++;
        visit(&(cast_summary){cast->asked.sender, route->group->name, cast->type, cast->began,
                              route->count, route->count - cast->arrived,
                              members_ref(route->group, route->ranks[first])},
              arg);
    }
    lock_drop(&job->lock);
}
