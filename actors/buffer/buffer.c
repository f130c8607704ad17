/* The buffer actor. It has a thread of its own, since loading and planning take a while. */
#include "actors/buffer/buffer.h"

#include "base/future.h"
#include "base/list.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/tensors/reshard.h"
#include "rdma/tensors/set.h"

#include <covey/job.h>
#include <covey/mesh.h>
#include <covey/weights.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define PLANS_KEPT 64

/* What a plan is for. */
typedef struct {
    covey_access direction;
    covey_ref actor; /* all zero for a set that came with its request, whose plan is not kept */
    char **names;
    size_t name_count;
} plan_key;

typedef struct {
    list_node node;
    plan_key key;
    reshard moves;
    arena memory;
} kept_plan;

/* A WriteTo or ReadFrom in progress. */
typedef struct {
    list_node node;
    covey_token *token;
    plan_key key;
    covey_future *run; /* NULL until bytes move */
    covey_transfer_options options;
    arena memory;
} buffer_request;

typedef struct {
    covey_tensors *tensors; /* NULL once dropped */
    list_node plans;        /* least recently used first */
    size_t plan_count;
    list_node requests;
} buffer_actor;

static covey_status check_not_dropped(const buffer_actor *self)
{
    return self->tensors ? COVEY_OK : fail(COVEY_STALE, "the buffer actor has dropped its tensors");
}

/* ---- Plans ---- */

static covey_status key_copy(const plan_key *key, arena *memory, plan_key *copy)
{
    *copy = *key;
    if (!(copy->names = arena_array(memory, key->name_count, sizeof *key->names)))
        return fail_no_memory();
    for (size_t i = 0; i < key->name_count; i++)
        if (!(copy->names[i] = arena_text(memory, key->names[i])))
            return fail_no_memory();
    return COVEY_OK;
}

static bool key_equal(const plan_key *first, const plan_key *second)
{
    if (first->direction != second->direction || !covey_ref_equal(first->actor, second->actor) ||
        first->name_count != second->name_count)
        return false;
    for (size_t i = 0; i < first->name_count; i++)
        if (strcmp(first->names[i], second->names[i]) != 0)
            return false;
    return true;
}

static kept_plan *plan_find(buffer_actor *self, const plan_key *key)
{
    LIST_FOR_EACH (node, &self->plans)
        if (key_equal(&CONTAINER_OF(node, kept_plan, node)->key, key))
            return CONTAINER_OF(node, kept_plan, node);
    return NULL;
}

static void plan_forget(buffer_actor *self, kept_plan *plan)
{
    if (!plan)
        return;
    list_remove(&plan->node);
    self->plan_count--;
    reshard_clear(&plan->moves);
    arena_clear(&plan->memory);
    free(plan);
}

/* Takes `moves`. */
static void plan_keep(buffer_actor *self, const plan_key *key, reshard *moves)
{
    kept_plan *plan = key->actor.process && !plan_find(self, key) ? malloc(sizeof *plan) : NULL;
    if (!plan) {
        reshard_clear(moves);
        return;
    }
    *plan = (kept_plan){.moves = *moves};
    list_append(&self->plans, &plan->node);
    self->plan_count++;
    if (key_copy(key, &plan->memory, &plan->key) != COVEY_OK)
        plan_forget(self, plan);
    else if (self->plan_count > PLANS_KEPT)
        plan_forget(self, CONTAINER_OF(self->plans.next, kept_plan, node));
}

static void plans_clear(buffer_actor *self)
{
    LIST_FOR_EACH (node, &self->plans)
        plan_forget(self, CONTAINER_OF(node, kept_plan, node));
}

/* ---- Transfers ---- */

static void request_free(buffer_request *request)
{
    list_remove(&request->node);
    covey_future_release(request->run);
    arena_clear(&request->memory);
    free(request);
}

/* Returns once the transfer, if there is one, has let go of the tensors. */
static void request_halt(buffer_request *request)
{
    covey_future_cancel(request->run);
    if (request->run)
        (void)covey_wait(request->run);
}

static void request_fail(buffer_request *request, covey_status status)
{
    covey_token_fail(request->token, status);
    request_free(request);
}

static covey_status on_moved(covey_ctx *ctx, void *state, covey_future *run, void *arg)
{
    (void)ctx;
    buffer_request *request = arg;
    if (future_status(run) != COVEY_OK)
        plan_forget(state, plan_find(state, &request->key));
    request_free(request);
    return COVEY_OK;
}

/* Goes out from the thread that ends the transfer, so the caller need not wait for ours to wake. */
typedef struct {
    future_watcher watcher;
    covey_token *token;
    uint64_t bytes;
} pending_answer;

static void answer_send(future_watcher *watcher, covey_future *run)
{
    pending_answer *answer = CONTAINER_OF(watcher, pending_answer, watcher);
    covey_status status = covey_wait_for(run, 0);
    if (status == COVEY_OK) {
        Covey__Moved moved = COVEY__MOVED__INIT;
        moved.bytes = answer->bytes;
        moved.backend = (char *)reshard_backend(run);
        (void)covey_token_reply(answer->token, &moved.base);
    } else {
        covey_token_fail(answer->token, status);
    }
    free(answer);
}

/* on_moved() is in the mailbox before the answer leaves, so a retry never finds the failed plan. */
static covey_status run_plan(covey_ctx *ctx, buffer_request *request, const reshard *moves)
{
    pending_answer *answer = malloc(sizeof *answer);
    if (!answer)
        return fail_no_memory();
    request->run = reshard_run(moves, 0, moves->bucket_count, &request->options);
    covey_status status =
        covey_then(ctx, covey_future_retain(request->run), on_moved, request, NULL);
    if (status != COVEY_OK) {
        free(answer);
        request_halt(request);
        return fail_no_memory();
    }
    *answer = (pending_answer){{.fire = answer_send}, request->token, moves->bytes};
    request->token = NULL;
    future_watch(request->run, &answer->watcher);
    return COVEY_OK;
}

static covey_status plan_and_run(covey_ctx *ctx, buffer_actor *self, buffer_request *request,
                                 const Covey__Tensors *other)
{
    COVEY_TRY(check_not_dropped(self));
    reshard moves;
    COVEY_TRY(reshard_create(self->tensors,
                             &(reshard_request){.direction = request->key.direction,
                                                .others = &other,
                                                .other_count = 1,
                                                .where = request->key.direction == COVEY_WRITE
                                                             ? "at the target"
                                                             : "at the source",
                                                .names = request->key.names,
                                                .name_count = request->key.name_count},
                             &moves));
    covey_status status = run_plan(ctx, request, &moves);
    plan_keep(self, &request->key, &moves);
    return status;
}

static covey_status on_described(covey_ctx *ctx, void *state, covey_future *call, void *arg)
{
    const Covey__Tensors *other = COVEY_REPLY(call, 0, Covey__Tensors, covey__tensors);
    covey_status status = covey_wait_for(call, 0);
    if (status != COVEY_OK)
        status = fail(status, "the other end did not describe its tensors: %s", covey_error());
    else if (!other)
        status = fail(COVEY_INVALID, "the other end's answer to Describe is no covey.Tensors");
    else
        status = plan_and_run(ctx, state, arg, other);
    if (status != COVEY_OK)
        request_fail(arg, status);
    return COVEY_OK;
}

static covey_status request_start(covey_ctx *ctx, buffer_actor *self, buffer_request *request,
                                  covey_access direction, const Covey__Transfer *transfer)
{
    request->options =
        (covey_transfer_options){.size = sizeof request->options, .timeout = transfer->timeout};
    if (*transfer->backend &&
        !(request->options.backend = arena_text(&request->memory, transfer->backend)))
        return fail_no_memory();
    plan_key key = {direction, covey_ref_from_message(transfer->actor), transfer->names,
                    transfer->n_names};
    COVEY_TRY(key_copy(&key, &request->memory, &request->key));
    kept_plan *plan = plan_find(self, &key);
    if (plan) {
        list_remove(&plan->node);
        list_append(&self->plans, &plan->node);
        return run_plan(ctx, request, &plan->moves);
    }
    if (transfer->tensors)
        return plan_and_run(ctx, self, request, transfer->tensors);
    Covey__Describe describe = COVEY__DESCRIBE__INIT;
    covey_duration timeout =
        transfer->timeout ? transfer->timeout : setting_number(SETTING_TRANSFER_TIMEOUT);
    return covey_then(ctx, covey_call(ctx, key.actor, &describe.base, timeout), on_described,
                      request, NULL);
}

static covey_status on_transfer(covey_ctx *ctx, buffer_actor *self, covey_access direction,
                                const Covey__Transfer *transfer)
{
    COVEY_TRY(check_not_dropped(self));
    if (!transfer || !transfer->actor == !transfer->tensors)
        return fail(COVEY_INVALID, "a transfer names its other end by either `actor` or `tensors`");
    buffer_request *request = calloc(1, sizeof *request);
    if (!request)
        return fail_no_memory();
    request->token = covey_keep(ctx);
    list_append(&self->requests, &request->node);
    covey_status status = request_start(ctx, self, request, direction, transfer);
    if (status != COVEY_OK)
        request_fail(request, status);
    return COVEY_OK;
}

/* ---- Handlers ---- */

static covey_status on_write_to(covey_ctx *ctx, buffer_actor *self, const Covey__WriteTo *write)
{
    return on_transfer(ctx, self, COVEY_WRITE, write->target);
}

static covey_status on_read_from(covey_ctx *ctx, buffer_actor *self, const Covey__ReadFrom *read)
{
    return on_transfer(ctx, self, COVEY_READ, read->source);
}

static covey_status on_describe(covey_ctx *ctx, buffer_actor *self, const Covey__Describe *describe)
{
    (void)describe;
    COVEY_TRY(check_not_dropped(self));
    return covey_reply(ctx, &self->tensors->description.base);
}

static covey_status on_drop(covey_ctx *ctx, buffer_actor *self, const Covey__Drop *drop)
{
    COVEY_TRY(check_not_dropped(self));
    if (atomic_load(&self->tensors->references) > 1)
        return fail(COVEY_INVALID, "the tensors cannot be dropped while something else in their "
                                   "process has a reference to them");
    if (self->tensors->borrows)
        return fail(COVEY_INVALID, "the tensors are in a buffer of the program's own: stop this "
                                   "actor, and then drop that buffer");
    plans_clear(self);
    covey_token_forward(covey_keep(ctx), covey_tensors_drop(self->tensors, drop->timeout));
    self->tensors = NULL;
    return COVEY_OK;
}

static covey_status select_by_rank(void *ctx, size_t index, covey_block *block)
{
    (void)block;
    return index % covey_rank_count(ctx) == covey_rank(ctx) ? COVEY_OK : COVEY_NOT_FOUND;
}

static covey_status on_start(covey_ctx *ctx, buffer_actor *self, const Covey__LoadTensors *load)
{
    list_init(&self->plans);
    list_init(&self->requests);
    if (self->tensors)
        return COVEY_OK;
    if (!*load->path)
        return fail(COVEY_INVALID, "a mesh of buffer actors needs a covey.LoadTensors with a path");
    covey_transport *transport;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    return covey_tensors_load(transport, load->path,
                              COVEY_OPTIONS(covey_load_options, .device = load->device,
                                            .select = load->shared_out ? select_by_rank : NULL,
                                            .select_arg = ctx, .shapes_only = load->shapes_only),
                              &self->tensors);
}

static void on_end(covey_ctx *ctx, buffer_actor *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    if (self->plans.next) {
        plans_clear(self);
        LIST_FOR_EACH (node, &self->requests) {
            buffer_request *request = CONTAINER_OF(node, buffer_request, node);
            request_halt(request);
            request_fail(request,
                         fail(COVEY_PEER_LOST, "the buffer actor ended during the transfer"));
        }
    }
    covey_tensors_release(self->tensors);
}

COVEY_ACTOR(covey_buffer_actor, buffer_actor,
            COVEY_INIT(Covey__LoadTensors, covey__load_tensors, on_start),
            COVEY_ON(Covey__Describe, covey__describe, on_describe),
            COVEY_ON(Covey__WriteTo, covey__write_to, on_write_to),
            COVEY_ON(Covey__ReadFrom, covey__read_from, on_read_from),
            COVEY_ON(Covey__Drop, covey__drop, on_drop), COVEY_CLEANUP(on_end), COVEY_DEDICATED);

/* A program would get a fixed-size copy of an exported object, and the struct may grow. */
const covey_actor_type *covey_buffer_actor_type(void)
{
    return &covey_buffer_actor;
}

covey_status covey_buffer_actor_spawn(covey_ctx *ctx, covey_tensors *tensors, covey_ref *actor)
{
    COVEY_TRY(check_job_tensors(ctx, tensors));
    buffer_actor state = {.tensors = covey_tensors_retain(tensors)};
    covey_status status = covey_spawn(ctx, &covey_buffer_actor,
                                      COVEY_OPTIONS(covey_spawn_options, .state = &state), actor);
    if (status != COVEY_OK)
        tensors_release_retained(tensors);
    return status;
}

covey_status check_job_tensors(covey_ctx *ctx, const covey_tensors *tensors)
{
    covey_transport *transport;
    if (!ctx || !tensors)
        return fail(COVEY_INVALID, "the context or the set of tensors is NULL");
    COVEY_TRY(covey_transport_of(ctx, &transport));
    if (tensors->transport != transport)
        return fail(COVEY_INVALID, "make the set of tensors with covey_transport_of()'s transport, "
                                   "which is the one that the job's processes can reach");
    return COVEY_OK;
}
