/* Starting an actor: a slot is reserved, which lets mail in, and then given a type and an owner. */
#include "actor/call.h"
#include "actor/dedicated.h"
#include "actor/dispatch.h"
#include "actor/executor.h"
#include "actor/life.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"

#include <stdio.h>
#include <string.h>

static void limit_set(covey_ctx *actor, uint64_t bytes)
{
    uint64_t units = (bytes - 1) / CHARGE_UNIT + 1, most = GATE_CHARGE / 8;
    atomic_store_explicit(&actor->limit, (uint32_t)(units < most ? units : most),
                          memory_order_relaxed);
}

covey_status actor_reserve(covey_runtime *runtime, covey_ctx **reserved)
{
    covey_ctx *actor;
    COVEY_TRY(slots_take(&runtime->slots, scheduler_slot_cache(&runtime->pool), &actor));
    actor->executor = NULL;
    actor->owner = NULL;
    actor->status = COVEY_OK;
    list_init(&actor->children);
    actor->head = NULL;
    actor->runtime = runtime;
    actor->id = slot_present_id(actor);
    actor->state = NULL;
    actor->kill_passed = actor->warned = false;
    atomic_store_explicit(&actor->holding, false, memory_order_relaxed);
    atomic_store_explicit(&actor->exiting, false, memory_order_relaxed);
    atomic_store_explicit(&actor->reported, false, memory_order_relaxed);
    atomic_store_explicit(&actor->phase, ACTOR_RUNNING, memory_order_relaxed);
    atomic_store_explicit(&actor->killed, false, memory_order_relaxed);
    limit_set(actor, runtime->mailbox_bytes);
    /* Releases all of the above to mailbox_push() and actor_lock(). */
    atomic_store_explicit(&actor->gate, actor->id >> 32 << 32, memory_order_release);
    *reserved = actor;
    return COVEY_OK;
}

covey_ctx *actor_lock(covey_runtime *runtime, uint64_t id)
{
    covey_ctx *actor = slot_of(&runtime->slots, id);
    if (!actor)
        return NULL;
    lock_take(&actor->lock);
    if ((atomic_load_explicit(&actor->gate, memory_order_acquire) ^ id) >> 32 == 0)
        return actor;
    lock_drop(&actor->lock);
    return NULL;
}

actor_extra *actor_extra_make(covey_ctx *actor)
{
    assert_locked(&actor->lock);
    actor_extra *extra = actor->extra;
    if (!extra && (extra = pool_alloc(sizeof *extra))) {
        *extra = (actor_extra){.held_end = &extra->held};
        list_init(&extra->rooms);
        list_init(&extra->works);
        list_init(&extra->owned_resources);
        actor->extra = extra;
    }
    return extra;
}

covey_status actor_type_check(const covey_actor_type *type)
{
    if (!type || type->size < sizeof *type || !type->name)
        return fail(COVEY_INVALID, "an actor type needs its size and its name set");
    if (type->dedicated && type->schedule)
        return fail(COVEY_INVALID, "%s is dedicated and has a `schedule`; choose one", type->name);
    const covey_handler *handler = type->handlers;
    for (size_t i = 0; i < type->handler_count + !!type->init; i++) {
        handler = i == type->handler_count ? type->init : handler;
        if (!handler || handler->size < sizeof *handler || !handler->name || !handler->descriptor ||
            !handler->run)
            return fail(COVEY_INVALID,
                        "a handler of %s lacks its size, name, descriptor or function", type->name);
        handler++;
    }
    return COVEY_OK;
}

static covey_status init_prepare(covey_ctx *actor, const covey_actor_type *type)
{
    const covey_handler *init = type->init;
    if (!actor->head && init && !(actor->head = envelope_encoded(&(message_view){0}, NULL)))
        return fail_no_memory();
    if (!actor->head)
        return COVEY_OK;
    actor->head->flags = ENVELOPE_INIT;
    actor->head->charge = 0;
    const char *given = envelope_type(actor->head);
    if (!init)
        return fail(COVEY_INVALID, "%s has no init to take a %s", type->name, given);
    if (*given && given != init->descriptor->name && init->descriptor != &covey__raw__descriptor &&
        strcmp(given, init->descriptor->name) != 0)
        return fail(COVEY_INVALID, "%s's init takes a %s, not a %s", type->name,
                    init->descriptor->name, given);
    return COVEY_OK;
}

static covey_status family_join(covey_ctx *actor, covey_ctx *owner, const covey_actor_type *type)
{
    if (!owner)
        return COVEY_OK;
    lock_take(&owner->lock);
    bool open = owner->phase == ACTOR_RUNNING;
    if (open) {
        actor->owner = owner;
        list_append(&owner->children, &actor->sibling);
    }
    lock_drop(&owner->lock);
    return open ? COVEY_OK
                : fail(COVEY_STOPPED, "cannot spawn %s: its owner is ending", type->name);
}

covey_status actor_start(covey_ctx *actor, const actor_recipe *recipe)
{
    const covey_actor_type *type = recipe->type;
    actor->head = recipe->init;
    void *state = NULL;
    covey_status status = init_prepare(actor, type);
    if (status == COVEY_OK && type->state_size && !(state = pool_alloc(type->state_size)))
        status = fail_no_memory();
    if (status == COVEY_OK)
        status = family_join(actor, recipe->owner, type);
    if (status == COVEY_OK && type->dedicated)
        status = dedicated_start(actor, type->name);
    if (status != COVEY_OK) {
        if (state)
            pool_free(state, type->state_size);
        return actor_abandon(actor, status);
    }
    if (state && recipe->state)
        memcpy(state, recipe->state, type->state_size);
    else if (state)
        memset(state, 0, type->state_size);
    actor->state = state;
    if (UNLIKELY(type->schedule))
        actor->executor = &program_executor;
    if (recipe->mailbox_bytes)
        limit_set(actor, recipe->mailbox_bytes);
    actor_set_type(actor, type);
    scheduler_admit(actor);
    return COVEY_OK;
}

covey_status actor_abandon(covey_ctx *actor, covey_status status)
{
    static const covey_actor_type unborn = {.size = sizeof unborn, .name = "the actor"};
    char cause[ERROR_MESSAGE_BYTES];
    (void)snprintf(cause, sizeof cause, "%s", error_for(status));
    actor_set_type(actor, &unborn);
    actor->reported = true; /* the spawn returns the failure, so the owner needs no report */
    actor_exit(actor, status);
    while (actor_run(actor) == RUN_AGAIN) {
    }
    return fail(status, "%s", cause);
}

covey_status covey_spawn(covey_ctx *ctx, const covey_actor_type *type,
                         const covey_spawn_options *given, covey_ref *ref)
{
    covey_spawn_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(actor_type_check(type));
    actor_recipe recipe = {ctx, type, NULL, options.state, options.mailbox_bytes};
    if (options.init)
        COVEY_TRY(envelope_make(ctx->runtime, options.init, ctx->id, &recipe.init));
    covey_ctx *actor;
    covey_status status = actor_reserve(ctx->runtime, &actor);
    if (status != COVEY_OK) {
        envelope_free(recipe.init);
        return status;
    }
    uint64_t id = actor->id;
    COVEY_TRY(actor_start(actor, &recipe));
    if (ref)
        *ref = runtime_ref(ctx->runtime, id);
    return COVEY_OK;
}

const covey_actor_type *covey_type(const covey_ctx *ctx)
{
    return ctx->type;
}
