/* A pin stays a user of its path until remote_unpin(), which keeps the mapping in place. */
#include "rdma/transfer/pin.h"
#include "rdma/transfer/path.h"

#include <stdlib.h>

typedef enum {
    PIN_VALID,
    PIN_INVALIDATION_DUE,
    PIN_INVALIDATING,
    PIN_INVALIDATED,
} pin_state;

struct remote_pin {
    covey_transport *transport;
    covey_plan *plan;
    transfer_path *path;
    path_user user;
    void *address;
    const char *backend;
    pin_invalidated_fn *invalidated;
    void *arg;
    work_item invalidate;
    pin_state state;
    pthread_t caller;
    bool unpinned; /* invalidate_run() is queued or running, and will free it */
};

static void invalidate_run(work_item *work)
{
    remote_pin *pin = CONTAINER_OF(work, remote_pin, invalidate);
    covey_transport *transport = pin->transport;
    transport_lock(transport);
    if (!pin->unpinned) {
        pin->state = PIN_INVALIDATING;
        pin->caller = pthread_self();
        transport_unlock(transport);
        pin->invalidated(pin->arg);
        transport_lock(transport);
    }
    pin->state = PIN_INVALIDATED;
    if (pin->unpinned)
        free(pin);
    pthread_cond_broadcast(&transport->changed);
    transport_unlock(transport);
}

static void pin_step(step *work)
{
    remote_pin *pin = CONTAINER_OF(work, remote_pin, user.step);
    if (pin->path->broken.status == COVEY_OK || pin->state != PIN_VALID || !pin->invalidated)
        return;
    pin->state = PIN_INVALIDATION_DUE;
    work_post(&pin->transport->callbacks, &pin->invalidate, invalidate_run);
}

static covey_status pin_join_path(remote_pin *pin, uint64_t bytes)
{
    transfer_path *path = pin->plan->segments.items[0].path;
    if (!path || path->broken.status != COVEY_OK)
        return fail(COVEY_STALE, "the buffer was dropped, or its owner lost");
    if (!path->link || !path->link->table->pointer || !path_remote_buffer(path, 0)->bytes)
        return fail(COVEY_UNAVAILABLE, "the buffer cannot be mapped here");
    const remote_grant *grant = path_remote_grant(path, 0);
    if (bytes > path_remote_buffer(path, 0)->bytes)
        return fail(COVEY_OUT_OF_BOUNDS, "the buffer is smaller than its handle says");
    /* Nothing checks loads and stores against a grant's spans. */
    if (grant && spans_check(&grant->spans, 0, bytes, 1, 0) != COVEY_OK)
        return fail(COVEY_UNAVAILABLE, "a grant of part of a buffer cannot be mapped");
    step_init(&pin->user.step, pin_step);
    pin->path = path;
    path_share(path, &pin->user);
    return COVEY_OK;
}

static covey_status pin_map(remote_pin *pin, uint64_t bytes, const covey_transfer_options *options,
                            pin_invalidated_fn *invalidated)
{
    covey_transport *transport = pin->transport;
    COVEY_TRY(work_ensure(&transport->callbacks));
    COVEY_TRY(covey_finish(covey_plan_prepare(pin->plan, options)));
    transport_lock(transport);
    COVEY_TRY(transport_unlock_with(transport, pin_join_path(pin, bytes)));
    const peer_link *link = pin->path->link;
    pin->address = link->table->pointer(
        link->object, remote_buffer_object(path_remote_buffer(pin->path, 0), link->backend),
        pin->path->all.local_device);
    pin->backend = link->table->name;
    if (!pin->address)
        return fail(COVEY_UNAVAILABLE, "%s does not map that buffer", link->table->name);
    transport_lock(transport);
    pin->invalidated = invalidated;
    step_schedule(transport, &pin->user.step);
    transport_unlock(transport);
    return COVEY_OK;
}

covey_status remote_pin_create(covey_buffer *local, const covey_handle *remote, covey_access access,
                               const covey_transfer_options *options,
                               pin_invalidated_fn *invalidated, void *arg, remote_pin **made)
{
    remote_pin *pin = malloc(sizeof *pin);
    if (!pin)
        return fail_no_memory();
    *pin = (remote_pin){.transport = local->base.transport, .arg = arg};
    covey_range nothing = {.local.buffer = local, .remote = remote};
    kept_error refusal = {0};
    kept_catch(&refusal, covey_plan_create(pin->transport, access, &nothing, 1, &pin->plan));
    if (refusal.status == COVEY_OK)
        kept_catch(&refusal, pin_map(pin, remote->bytes, options, invalidated));
    if (refusal.status == COVEY_OK)
        *made = pin;
    else
        remote_unpin(pin);
    return kept_hand_over(&refusal);
}

void *remote_pin_address(const remote_pin *pin)
{
    return pin->address;
}

const char *remote_pin_backend(const remote_pin *pin)
{
    return pin->backend;
}

void remote_unpin(remote_pin *pin)
{
    if (!pin)
        return;
    covey_transport *transport = pin->transport;
    covey_plan *plan = pin->plan;
    transport_lock(transport);
    while (pin->state == PIN_INVALIDATING && !pthread_equal(pin->caller, pthread_self()))
        pthread_cond_wait(&transport->changed, &transport->lock);
    if (pin->path) {
        path_remove_user(pin->path, &pin->user);
        step_cancel(&pin->user.step);
    }
    pin->unpinned = true;
    if (pin->state == PIN_VALID || pin->state == PIN_INVALIDATED)
        free(pin);
    transport_unlock(transport);
    covey_plan_destroy(plan);
}
