/* A mesh's actor, in its proc. */
#include "actors/mesh/rank.h"
#include "actor/call.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    owned_resource owned_resource;
    uint32_t rank, incarnation;
    view shape;
    covey_ref owner;

    /* Decoding takes time and memory for every rank, so it waits for covey_own_mesh(). */
    covey_mesh *_Atomic mesh;
    size_t encoded_length;
    uint8_t encoded[];
} mesh_position;

/* An actor starts after its delay, and once its predecessor, which may hold a GPU, has gone. */
typedef struct {
    future_watcher watcher;
    covey_ctx *actor;
    actor_recipe recipe;
    covey_future *predecessor;
    loop_task start;
} delayed_start;

/* Kills the actor if its spawn is cancelled. */
typedef struct {
    future_watcher watcher;
    uint64_t slot;
} owner_watch;

static void position_release(owned_resource *item)
{
    mesh_position *position = CONTAINER_OF(item, mesh_position, owned_resource);
    mesh_drop(position->mesh);
    free(position);
}

static const mesh_position *position_of(const covey_ctx *shared)
{
    static const mesh_position alone = {.shape.depth = 1};
    covey_ctx *ctx = (covey_ctx *)shared;
    lock_take(&ctx->lock);
    const mesh_position *found = (const mesh_position *)actor_owned_resource(ctx, position_release);
    lock_drop(&ctx->lock);
    return found ? found : &alone;
}

size_t covey_rank(const covey_ctx *ctx)
{
    return position_of(ctx)->rank;
}

size_t covey_rank_count(const covey_ctx *ctx)
{
    return view_size(&position_of(ctx)->shape);
}

uint32_t covey_restart_count(const covey_ctx *ctx)
{
    return position_of(ctx)->incarnation;
}

covey_status covey_coordinate(const covey_ctx *ctx, const char *name, size_t *coordinate)
{
    const mesh_position *position = position_of(ctx);
    uint32_t dimension;
    COVEY_TRY(output_check(coordinate, "the coordinate"));
    COVEY_TRY(view_dimension(&position->shape, name, &dimension));
    *coordinate = view_coordinate(&position->shape, position->rank, dimension);
    return COVEY_OK;
}

covey_ref rank_owner(const covey_ctx *ctx)
{
    return position_of(ctx)->owner;
}

static covey_status own_mesh_decode(covey_ctx *ctx, mesh_position *position, covey_mesh **mesh)
{
    Covey__Mesh message = COVEY__MESH__INIT;
    message.encoded = (ProtobufCBinaryData){position->encoded_length, position->encoded};
    COVEY_TRY(covey_mesh_from_message(ctx, &message, mesh));
    member_group *group = (*mesh)->group;
    if (group->kind != MEMBERS_ACTORS || position->rank >= group->count) {
        mesh_drop(*mesh);
        return fail(COVEY_CORRUPT, "this actor's spawn came with a mesh that it is not in");
    }
    /* The owner records a respawn only once that is on its way, so the message lacks this one. */
    const rank_state *proc = &group->base->ranks[members_place(group, position->rank)];
    members_note_respawn(group, position->rank, position->incarnation, proc->incarnation,
                         proc->moved_to);
    (*mesh)->borrowed = true;
    return COVEY_OK;
}

covey_mesh *covey_own_mesh(covey_ctx *ctx)
{
    mesh_position *position = (mesh_position *)position_of(ctx);
    if (!position->encoded_length) {
        (void)fail(COVEY_NOT_FOUND, "%s is in no mesh: covey_mesh_spawn() did not start it",
                   ctx->type->name);
        return NULL;
    }
    covey_mesh *made, *none = NULL;
    if (!position->mesh && own_mesh_decode(ctx, position, &made) == COVEY_OK &&
        !atomic_compare_exchange_strong(&position->mesh, &none, made))
        mesh_drop(made);
    return position->mesh;
}

static covey_status position_give(covey_ctx *actor, const Wire__SpawnActors *spawn,
                                  const request *req)
{
    char text[MESH_DIMENSIONS * (DIMENSION_NAME_BYTES + 12)] = "";
    for (size_t i = 0, used = 0;
         i < spawn->n_dimensions && i < spawn->n_sizes && used < sizeof text; i++)
        used += (size_t)snprintf(text + used, sizeof text - used, "%s=%u,", spawn->dimensions[i],
                                 spawn->sizes[i]);
    size_t length = spawn->mesh ? spawn->mesh->encoded.len : 0;
    mesh_position *position = calloc(1, sizeof *position + length);
    if (!position)
        return fail_no_memory();
    if (length)
        memcpy(position->encoded, spawn->mesh->encoded.data, length);
    position->encoded_length = length;
    position->owned_resource.release = position_release;
    position->rank = spawn->first_rank + req->index;
    position->owner = req->from;
    position->incarnation = spawn->incarnation;
    covey_status status = view_make(NULL, text, &position->shape);
    if (status == COVEY_OK)
        status = actor_own(actor->runtime, actor_slot_id(actor), &position->owned_resource);
    if (status != COVEY_OK)
        free(position);
    return status;
}

static covey_status type_find(const covey_runtime *runtime, const char *name,
                              const covey_actor_type **type)
{
    for (size_t i = 0; (*type = runtime->types[i]); i++) {
        if (strcmp((*type)->name, name) == 0)
            return COVEY_OK;
    }
    if (runtime->find_type && (*type = runtime->find_type(runtime->find_type_arg, name)))
        return actor_type_check(*type);
    return fail(COVEY_NOT_FOUND,
                "the proc's program has no actor type \"%s\": add it to the types "
                "that it gives covey_main() or covey_runtime_create()",
                name);
}

static void on_start(loop_task *task)
{
    delayed_start *start = CONTAINER_OF(task, delayed_start, start);
    (void)actor_start(start->actor, &start->recipe);
    covey_future_release(start->predecessor);
    free(start);
}

/* This runs inside the predecessor's last turn, so start the new actor from the loop instead. */
static void on_predecessor_gone(future_watcher *watcher, covey_future *gone)
{
    (void)gone;
    delayed_start *start = (delayed_start *)watcher;
    loop_post(start->actor->runtime->loop, &start->start);
}

static void on_delay_end(future_watcher *watcher, covey_future *delay)
{
    delayed_start *start = (delayed_start *)watcher;
    watcher->fire = on_predecessor_gone;
    if (start->predecessor)
        future_watch(start->predecessor, watcher);
    else
        on_start(&start->start);
    covey_future_release(delay);
}

static void on_spawn_end(future_watcher *watcher, covey_future *call)
{
    owner_watch *watch = (owner_watch *)watcher;
    if (future_status(call) == COVEY_CANCELLED)
        (void)actor_halt(((covey_token *)call)->runtime, watch->slot, true);
    free(watch);
}

/* Ends after `delay`, or sooner if the actor or the root is told to end. */
static covey_future *delay_begin(covey_ctx *actor, covey_duration delay)
{
    covey_token *wait = delay > 0 ? call_create(actor->runtime, COVEY_FOREVER) : NULL;
    if (!wait)
        return future_ended(COVEY_OK);
    covey_token_forward(call_retain(wait), covey_timer(actor->runtime->root, NULL, delay, 0));
    lock_take(&actor->lock);
    call_park(actor, &actor->parked, wait, PARKED_DELAY);
    lock_drop(&actor->lock);
    return &wait->future;
}

/* On failure the claim is still the caller's. */
static covey_status actor_prepare(const claimed_actor *claim, const Wire__SpawnActors *spawn,
                                  const request *req)
{
    covey_ctx *actor = claim->actor;
    covey_runtime *runtime = actor->runtime;
    actor_recipe recipe = {.owner = runtime->root, .mailbox_bytes = spawn->mailbox_bytes};
    COVEY_TRY(type_find(runtime, spawn->type, &recipe.type));
    COVEY_TRY(position_give(actor, spawn, req));
    const Covey__Raw *init = spawn->init;
    if (init)
        recipe.init = envelope_encoded(
            &(message_view){init->type, NULL, init->data.data, init->data.len, NULL}, &req->from);
    owner_watch *watch = malloc(sizeof *watch);
    delayed_start *start = malloc(sizeof *start);
    if (!watch || !start || (init && !recipe.init)) {
        envelope_free(recipe.init);
        free(watch);
        free(start);
        return fail_no_memory();
    }
    *watch = (owner_watch){{.fire = on_spawn_end}, actor_slot_id(actor)};
    *start = (delayed_start){
        {.fire = on_delay_end}, actor, recipe, claim->predecessor, {.run = on_start}};
    future_watch(&req->call->future, &watch->watcher);
    future_watch(delay_begin(actor, spawn->delay), &start->watcher);
    return COVEY_OK;
}

covey_status rank_spawn(covey_runtime *runtime, request *req)
{
    arena memory = {0};
    const Wire__SpawnActors *spawn;
    claimed_actor claim;
    covey_status status = decode_message(&wire__spawn_actors__descriptor, req->content.data,
                                         req->content.length, &memory, &spawn);
    for (size_t i = 0; status == COVEY_OK && i < spawn->n_moved; i++)
        status = mesh_note_moved(runtime, spawn->moved[i]);
    if (status == COVEY_OK)
        status = mesh_actor_claim(runtime, req->to.actor + 1 + spawn->incarnation, &claim);
    if (status == COVEY_OK) {
        covey_token_forward(call_retain(req->call), covey_future_retain(claim.life));
        covey_status prepared = actor_prepare(&claim, spawn, req);
        if (prepared != COVEY_OK) {
            (void)actor_abandon(claim.actor, prepared);
            covey_future_release(claim.predecessor);
        }
    }
    arena_clear(&memory);
    return status;
}
