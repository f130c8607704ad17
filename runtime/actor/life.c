/*
 * Every end begins by closing the gate. After a stop the actor first handles the mail that is in;
 * after a kill or a failure it sends that back. Then it ends its children, cleans up, and retires:
 * its generation moves on, and its monitors hear.
 *
 * Locks nest from owner to child only. An owner outlives its children, which point to it.
 */
#include "actor/life.h"

#include "actor/call.h"
#include "actor/dedicated.h"
#include "actor/dispatch.h"
#include "actor/failure.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"
#include "base/log.h"

#include <stdio.h>
#include <string.h>

static slot_cache *cache_of(covey_runtime *runtime)
{
    worker *self = scheduler_worker(&runtime->pool);
    return self ? &self->slots : NULL;
}

static void limit_set(covey_ctx *actor, uint64_t bytes)
{
    uint64_t units = (bytes - 1) / CHARGE_UNIT + 1, most = GATE_CHARGE / 8;
    atomic_store_explicit(&actor->limit, (uint32_t)(units < most ? units : most),
                          memory_order_relaxed);
}

covey_status actor_reserve(covey_runtime *runtime, covey_ctx **reserved)
{
    covey_ctx *actor;
    COVEY_TRY(slots_take(&runtime->slots, cache_of(runtime), &actor));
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
    actor_extra *extra = actor->extra;
    if (!extra && (extra = pool_alloc(sizeof *extra))) {
        *extra = (actor_extra){.held_end = &extra->held};
        list_init(&extra->rooms);
        list_init(&extra->owned_resources);
        actor->extra = extra;
    }
    return extra;
}

covey_status actor_type_check(const covey_actor_type *type)
{
    if (!type || type->size < sizeof *type || !type->name)
        return fail(COVEY_INVALID, "an actor type needs its size and its name set");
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

static void type_set(covey_ctx *actor, const covey_actor_type *type)
{
    lock_take(&actor->lock);
    actor->type = type;
    lock_drop(&actor->lock);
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
    if (recipe->mailbox_bytes)
        limit_set(actor, recipe->mailbox_bytes);
    type_set(actor, type);
    scheduler_admit(actor);
    return COVEY_OK;
}

covey_status actor_abandon(covey_ctx *actor, covey_status status)
{
    static const covey_actor_type unborn = {.size = sizeof unborn, .name = "the actor"};
    char cause[ERROR_MESSAGE_BYTES];
    (void)snprintf(cause, sizeof cause, "%s", error_for(status));
    type_set(actor, &unborn);
    actor->reported = true; /* the spawn's caller is told */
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

/* ---- Owned_resources ---- */

covey_status actor_own(covey_runtime *runtime, uint64_t id, owned_resource *item)
{
    covey_status status = COVEY_OK;
    covey_ctx *owner = actor_lock(runtime, id);
    if (!owner)
        return fail(COVEY_STOPPED, "the owner has ended");
    actor_extra *extra = NULL;
    if (owner->phase == ACTOR_CLEANED || (item->halt && owner->phase != ACTOR_RUNNING))
        status = fail(COVEY_STOPPED, "the owner is ending");
    else if (!(extra = actor_extra_make(owner)))
        status = fail_no_memory();
    if (extra) {
        item->owner = owner;
        list_append(&extra->owned_resources, &item->node);
        extra->children += !!item->halt;
    }
    lock_drop(&owner->lock);
    return status;
}

bool actor_disown(owned_resource *item)
{
    covey_ctx *owner = item->owner;
    lock_take(&owner->lock);
    bool owned = !list_empty(&item->node);
    list_remove(&item->node);
    bool awaited = owned && item->halt && --owner->extra->children == 0;
    lock_drop(&owner->lock);
    if (awaited)
        mailbox_poke(owner);
    return owned;
}

owned_resource *actor_owned_resource(covey_ctx *actor, void (*release)(owned_resource *))
{
    actor_extra *extra = actor->extra;
    if (!extra)
        return NULL;
    LIST_FOR_EACH (node, &extra->owned_resources) {
        if (CONTAINER_OF(node, owned_resource, node)->release == release)
            return CONTAINER_OF(node, owned_resource, node);
    }
    return NULL;
}

static void owned_resources_release(covey_ctx *actor)
{
    for (actor_extra *extra = actor->extra; extra;) {
        lock_take(&actor->lock);
        list_node *node = list_shift(&extra->owned_resources);
        lock_drop(&actor->lock);
        if (!node)
            return;
        CONTAINER_OF(node, owned_resource, node)->release(CONTAINER_OF(node, owned_resource, node));
    }
}

void actor_delay_end(covey_ctx *actor)
{
    actor->extra->delays++;
}

void actor_resume_end(covey_ctx *actor)
{
    if (--actor->extra->delays == 0)
        mailbox_poke(actor);
}

/* ---- The end ---- */

static void gate_close(covey_ctx *actor, bool kill)
{
    if (kill)
        actor->killed = true;
    atomic_fetch_or(&actor->gate, GATE_CLOSED);
}

bool actor_halt(covey_runtime *runtime, uint64_t id, bool kill)
{
    covey_ctx *actor = actor_lock(runtime, id);
    if (!actor)
        return false;
    gate_close(actor, kill);
    bool reserved = !actor->type;
    lock_drop(&actor->lock);
    mailbox_poke(actor);
    covey_token *delay = reserved ? call_unpark(actor, &actor->parked, PARKED_DELAY) : NULL;
    if (delay)
        call_settle(delay, COVEY_OK, NULL);
    return true;
}

void actor_exit(covey_ctx *actor, covey_status status)
{
    if (actor->status == COVEY_OK && status != COVEY_OK) {
        actor->status = status;
        lock_take(&actor->lock);
        actor_extra *extra = actor_extra_make(actor);
        lock_drop(&actor->lock);
        if (extra)
            extra->cause = strdup(error_for(status));
    }
    actor->exiting = true;
    gate_close(actor, false);
}

covey_status covey_exit(covey_ctx *ctx, covey_status status)
{
    if (actor_running() == ctx) {
        actor_exit(ctx, status);
        return status;
    }
    /* Logged too, since few look at this function's result. */
    status = fail(COVEY_INVALID,
                  "covey_exit() works only in the actor's own handler; elsewhere use covey_stop(), "
                  "or return from the controller. It was given: %s",
                  status == COVEY_OK ? "COVEY_OK" : error_for(status));
    log_write(COVEY_LOG_ERROR, "%s", covey_error());
    return status;
}

static covey_failure failure_of(const covey_ctx *actor, covey_status status, const char *cause)
{
    return (covey_failure){
        .actor = covey_self(actor), .name = actor->type->name, .status = status, .cause = cause};
}

void actor_fail(covey_ctx *actor, covey_status status)
{
    /* Actors that stop together find each other gone, and that is part of stopping. */
    if (actor->gate & GATE_CLOSED && failure_is_of_stopping(status, false)) {
        log_write(COVEY_LOG_INFO, "%s, while stopping: %s", actor->type->name, error_for(status));
    } else if (actor == actor->runtime->root && !actor->exiting) {
        covey_failure failure = failure_of(actor, status, error_for(status));
        failure_post(actor->runtime, ROOT_ACTOR, &failure, NULL);
    } else {
        actor_exit(actor, status);
    }
}

static const char *cause_of(covey_ctx *actor)
{
    actor_extra *extra = actor->extra;
    if (extra && extra->cause)
        return extra->cause;
    return actor->status == COVEY_OK ? "stopped" : covey_status_name(actor->status);
}

static bool has_failed(const covey_ctx *actor)
{
    return actor->status != COVEY_OK && !(actor->status == COVEY_KILLED && actor->killed);
}

void actor_explain_end(covey_ctx *actor, char text[ERROR_MESSAGE_BYTES])
{
    const char *name = actor->type->name;
    if (has_failed(actor))
        (void)snprintf(text, ERROR_MESSAGE_BYTES, "%s failed: %s", name, cause_of(actor));
    else
        (void)snprintf(text, ERROR_MESSAGE_BYTES, "%s %s", name,
                       actor->killed ? "was killed" : "has stopped");
}

/* Ends the parked calls of some roles, each as its role has it. */
static void parked_end(covey_ctx *actor, list_node *parked, unsigned roles)
{
    for (covey_token *call; (call = call_unpark(actor, parked, roles));) {
        char reason[ERROR_MESSAGE_BYTES];
        actor_explain_end(actor, reason);
        covey_status status = actor->status;
        if (call->role == PARKED_KEPT)
            status = COVEY_PEER_LOST;
        else if (call->role == PARKED_TIMER)
            status = COVEY_STOPPED;
        else if (call->role == PARKED_KILLER)
            status = COVEY_OK;
        else if (status == COVEY_KILLED && has_failed(actor))
            status = COVEY_FAILED; /* it passed on another's status, and was not killed itself */
        call_settle(call, status, call->role == PARKED_OWNER ? cause_of(actor) : reason);
    }
}

/* An owner hears at once: the children or the cleanup may be waiting for what only it can end. */
static void failure_report(covey_ctx *actor)
{
    if (!has_failed(actor) || atomic_exchange(&actor->reported, true))
        return;
    covey_failure failure = failure_of(actor, actor->status, cause_of(actor));
    if (actor->id & MESH_ACTOR_BIT)
        parked_end(actor, &actor->parked, PARKED_OWNER);
    else if (actor->owner)
        failure_post(actor->runtime, actor_slot_id(actor->owner), &failure, NULL);
    else if (actor == actor->runtime->root)
        failure_unhandled(actor->runtime, &failure);
}

/* Under the lock. All gates close before any child runs, so none blames another for going. */
static void children_halt(covey_ctx *actor, bool kill)
{
    LIST_FOR_EACH (node, &actor->children)
        gate_close(CONTAINER_OF(node, covey_ctx, sibling), kill);
    LIST_FOR_EACH (node, &actor->children)
        mailbox_poke(CONTAINER_OF(node, covey_ctx, sibling));
    actor_extra *extra = actor->extra;
    if (!extra)
        return;
    LIST_FOR_EACH (node, &extra->owned_resources) {
        owned_resource *item = CONTAINER_OF(node, owned_resource, node);
        if (item->halt)
            item->halt(item, kill);
    }
}

/* Returns whether any child is left. */
static bool children_end(covey_ctx *actor)
{
    if (actor->killed && actor->status == COVEY_OK && actor->phase == ACTOR_RUNNING)
        actor->status = COVEY_KILLED;
    bool kill = actor->killed || actor->status != COVEY_OK;
    bool begins = actor->phase == ACTOR_RUNNING;
    lock_take(&actor->lock);
    atomic_store_explicit(&actor->phase, ACTOR_ENDING, memory_order_relaxed);
    if (begins || kill != actor->kill_passed)
        children_halt(actor, kill);
    bool left = !list_empty(&actor->children) || (actor->extra && actor->extra->children);
    bool has_parked = !list_empty(&actor->parked);
    lock_drop(&actor->lock);
    actor->kill_passed = kill;
    actor->exiting = true;
    if (begins) {
        actor_release_hold(actor);
        mailbox_offer_room(actor);
    }
    if (begins && has_parked) /* a child may be waiting for one of these */
        parked_end(actor, &actor->parked, PARKED_KEPT | PARKED_TIMER);
    return left;
}

static void cleanup_run(covey_ctx *actor)
{
    const covey_actor_type *type = actor->type;
    if (type->cleanup) {
        int64_t began = actor_enter(actor, "cleanup");
        type->cleanup(actor, actor->state, actor->status, cause_of(actor));
        actor_leave(actor, began);
    }
    lock_take(&actor->lock);
    atomic_store_explicit(&actor->phase, ACTOR_CLEANED, memory_order_relaxed);
    lock_drop(&actor->lock);
    if (actor != actor->runtime->root)
        owned_resources_release(actor);
}

static void family_leave(covey_ctx *actor)
{
    covey_ctx *owner = actor->owner;
    if (!owner)
        return;
    lock_take(&owner->lock);
    list_remove(&actor->sibling);
    bool awaited = owner->phase != ACTOR_RUNNING && list_empty(&owner->children);
    lock_drop(&owner->lock);
    if (awaited)
        mailbox_poke(owner);
}

static void extra_free(covey_ctx *actor)
{
    actor_extra *extra = actor->extra;
    if (!extra)
        return;
    actor->extra = NULL;
    free(extra->cause);
    pool_free(extra, sizeof *extra);
}

static bool retire(covey_ctx *actor)
{
    if (actor->extra && actor->extra->delays)
        return false;
    uint64_t empty = (actor_slot_id(actor) >> 32 << 32) | GATE_CLOSED;
    lock_take(&actor->lock);
    bool gone = atomic_compare_exchange_strong(&actor->gate, &empty, empty + GATE_GENERATION);
    bool has_parked = !list_empty(&actor->parked);
    lock_drop(&actor->lock);
    if (!gone)
        return false; /* a task is on its way in, and will run the actor again */

    if (actor->state)
        pool_free(actor->state, actor->type->state_size);
    failure_report(actor);
    if (has_parked)
        parked_end(actor, &actor->parked, PARKED_ANY);
    covey_runtime *runtime = actor->runtime;
    if (actor == runtime->root)
        return true;
    type_set(actor, NULL);
    extra_free(actor);
    family_leave(actor);
    slots_return(&runtime->slots, cache_of(runtime), actor);
    return true;
}

void root_dispose(covey_ctx *root)
{
    owned_resources_release(root);
    extra_free(root);
}

bool actor_wind_down(covey_ctx *actor)
{
    bool finishing_mail = actor->holding || actor->head || actor->gate & GATE_CHARGE;
    if (finishing_mail && !actor->exiting && !actor->killed)
        return false;
    if (actor->phase != ACTOR_CLEANED) {
        bool has_children = children_end(actor);
        failure_report(actor);
        if (has_children)
            return false;
        if (actor->head || actor->gate & GATE_CHARGE)
            return false; /* it may hold a child's failure */
        cleanup_run(actor);
    }
    return retire(actor);
}
