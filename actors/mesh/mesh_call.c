/* Addressing a mesh: all its ranks, one, or the best one. */
#include "actor/outbox.h"
#include "actor/values.h"
#include "actors/cast/cast.h"
#include "actors/mesh/mesh.h"
#include "actors/mesh/supervisor.h"
#include "base/clock.h"

#include <signal.h>

static covey_status audience_check(const covey_ctx *ctx, const covey_mesh *mesh)
{
    COVEY_TRY(mesh_check(mesh, 1U << MEMBERS_ACTORS, "send to"));
    if (ctx->runtime != mesh->group->job->runtime)
        return fail(COVEY_INVALID, "the mesh is another runtime's: pass it as a covey.Mesh");
    return COVEY_OK;
}

static covey_status message_spec(covey_ctx *ctx, const covey_mesh *mesh,
                                 const ProtobufCMessage *message, covey_duration timeout,
                                 cast_spec *spec)
{
    COVEY_TRY(audience_check(ctx, mesh));
    *spec = (cast_spec){.operation = OPERATION_MESSAGE,
                        .sender = ctx->id,
                        .timeout = call_timeout(ctx->runtime, timeout)};
    return message_view_of(message, ctx->runtime->message_bytes, &spec->content);
}

covey_status covey_mesh_send(covey_ctx *ctx, const covey_mesh *mesh,
                             const ProtobufCMessage *message)
{
    cast_spec spec;
    COVEY_TRY(message_spec(ctx, mesh, message, COVEY_FOREVER, &spec));
    COVEY_TRY(mesh_route(mesh, &spec.route));
    spec.one_way = true;
    return cast_issue(&spec, NULL);
}

static covey_status target_send(covey_runtime *runtime, const outbox_target *to, request *req)
{
    (void)runtime;
    cast_spec spec = {.operation = OPERATION_MESSAGE,
                      .sender = req->from.actor,
                      .content = req->content,
                      .timeout = COVEY_FOREVER,
                      .one_way = true};
    COVEY_TRY(mesh_route(to->mesh, &spec.route));
    return cast_issue(&spec, NULL);
}

static covey_future *target_room(covey_ctx *ctx, const outbox_target *to)
{
    return covey_mesh_room(ctx, to->mesh);
}

static void target_release(const outbox_target *to)
{
    mesh_drop(to->mesh);
}

covey_future *covey_mesh_send_when_room(covey_ctx *ctx, const covey_mesh *mesh,
                                        const ProtobufCMessage *message)
{
    static const outbox_way way = {target_send, target_room, target_release};
    covey_status status = audience_check(ctx, mesh);
    if (status != COVEY_OK)
        return future_ended(status);
    outbox_target to = {
        .way = &way, .ref.actor = mesh->group->id, .mesh = mesh_retain((covey_mesh *)mesh)};
    return outbox_send(ctx, &to, message);
}

static covey_future *call_all(covey_ctx *ctx, const covey_mesh *mesh,
                              const ProtobufCMessage *message, covey_reduction reduction,
                              covey_duration timeout)
{
    cast_spec spec;
    covey_status status = message_spec(ctx, mesh, message, timeout, &spec);
    if (status == COVEY_OK)
        status = mesh_route(mesh, &spec.route);
    spec.reduction = reduction;
    return status == COVEY_OK ? cast_call(&spec) : future_ended(status);
}

covey_future *covey_mesh_call(covey_ctx *ctx, const covey_mesh *mesh,
                              const ProtobufCMessage *message, covey_duration timeout)
{
    return call_all(ctx, mesh, message, 0, timeout);
}

covey_future *covey_mesh_reduce(covey_ctx *ctx, const covey_mesh *mesh,
                                const ProtobufCMessage *message, covey_reduction reduction,
                                covey_duration timeout)
{
    covey_status status = reduction_check(reduction);
    if (status != COVEY_OK)
        return future_ended(status);
    return covey_future_fail_fast(call_all(ctx, mesh, message, reduction, timeout));
}

covey_future *covey_mesh_call_one(covey_ctx *ctx, const covey_mesh *mesh, size_t rank,
                                  const ProtobufCMessage *message, covey_duration timeout)
{
    cast_spec spec;
    covey_status status = message_spec(ctx, mesh, message, timeout, &spec);
    if (status == COVEY_OK)
        status = mesh_check_rank(mesh, rank);
    if (status == COVEY_OK)
        status =
            route_to_rank(mesh->group, view_resolve(&mesh->shape, (uint32_t)rank), &spec.route);
    if (status != COVEY_OK)
        return future_ended(status);
    spec.only_rank = rank + 1;
    covey_future *call = cast_call(&spec);
    route_release(spec.route);
    return call;
}

/* Ranks that failed lately or are full come last; ties go round in turn. */
static covey_status rank_choose(const cast_route *route, uint32_t *chosen)
{
    member_group *group = route->group;
    uint32_t start = atomic_fetch_add_explicit(&group->last_chosen, 1, memory_order_relaxed);
    uint64_t least = UINT64_MAX;
    int64_t now = clock_now();
    lock_take(members_lock(group));
    for (uint32_t i = 0; i < route->count && least; i++) {
        uint32_t index = (uint32_t)(((uint64_t)start + i) % route->count);
        const rank_state *state = &group->ranks[route->ranks[index]];
        uint32_t open = state->calls - state->answered;
        uint64_t load = open + ((uint64_t)(now < state->unwell_until) << 32) +
                        ((uint64_t) !!map_get(&group->full, route->proc_ranks[index]) << 33);
        if (state->life == RANK_RUNNING && load < least) {
            least = load;
            *chosen = index;
        }
    }
    lock_drop(members_lock(group));
    return least == UINT64_MAX
               ? fail(COVEY_NOT_DELIVERED, "every rank of %s has ended", group->name)
               : COVEY_OK;
}

covey_future *covey_mesh_choose(covey_ctx *ctx, const covey_mesh *mesh,
                                const ProtobufCMessage *message, covey_duration timeout)
{
    cast_route *route;
    uint32_t rank = 0;
    covey_status status = mesh_check(mesh, 1U << MEMBERS_ACTORS, "send to");
    if (status == COVEY_OK)
        status = mesh_route(mesh, &route);
    if (status == COVEY_OK)
        status = rank_choose(route, &rank);
    return status == COVEY_OK ? covey_mesh_call_one(ctx, mesh, rank, message, timeout)
                              : future_ended(status);
}

covey_future *covey_mesh_room(covey_ctx *ctx, const covey_mesh *mesh)
{
    cast_route *route;
    covey_status status = mesh_check(mesh, 1U << MEMBERS_ACTORS, "send to");
    if (status == COVEY_OK)
        status = mesh_route(mesh, &route);
    covey_token *call = status == COVEY_OK ? call_create(ctx->runtime, COVEY_FOREVER) : NULL;
    return call_started(call, call ? cast_await_room(route, call) : status);
}

static covey_future *end_await(const covey_mesh *mesh, operation what, const char *doing)
{
    cast_spec spec = {.operation = what, .timeout = COVEY_FOREVER};
    Wire__Signal signal = WIRE__SIGNAL__INIT;
    signal.number = SIGTERM;
    if (what == OPERATION_TERMINATE)
        spec.content = message_view_wrap(&signal.base);
    covey_status status = mesh_check(
        mesh, (what != OPERATION_TERMINATE) << MEMBERS_ACTORS | 1U << MEMBERS_PROCS, doing);
    if (status == COVEY_OK)
        status = mesh_route(mesh, &spec.route);
    if (status != COVEY_OK)
        return future_ended(status);
    spec.sender = mesh->sender;
    if (what != OPERATION_MONITOR)
        supervisor_expect_end(spec.route);
    return cast_call(&spec);
}

covey_future *covey_mesh_monitor(const covey_mesh *mesh)
{
    return end_await(mesh, OPERATION_MONITOR, "monitor");
}

covey_future *covey_mesh_stop(const covey_mesh *mesh)
{
    return end_await(mesh, OPERATION_STOP, "stop");
}

covey_future *covey_mesh_terminate(const covey_procs *procs)
{
    return end_await(procs, OPERATION_TERMINATE, "terminate");
}

covey_future *covey_mesh_kill(const covey_mesh *mesh)
{
    return end_await(mesh, OPERATION_KILL, "kill");
}
