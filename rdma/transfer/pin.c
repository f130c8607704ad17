/* A pin rides a route for as long as it likes, which keeps the route's mapping in place. */
#include "rdma/engine/services.h"
#include "rdma/link/backends.h"
#include "rdma/transfer/transfer.h"

#include <stdlib.h>

typedef enum {
    PIN_HELD,
    PIN_RECALL_DUE,
    PIN_RECALLING,
    PIN_RECALLED,
} pin_state;

struct remote_pin {
    covey_transport *transport;
    covey_plan *plan;
    route *way;
    rider rider;
    void *address;
    pin_recalled_fn *recalled;
    void *arg;
    work_item recall;
    pin_state state;
    pthread_t caller;
    bool unpinned; /* the recall that is on its way frees it */
};

static void recall_run(work_item *work)
{
    remote_pin *pin = CONTAINER_OF(work, remote_pin, recall);
    covey_transport *transport = pin->transport;
    transport_lock(transport);
    if (!pin->unpinned) {
        pin->state = PIN_RECALLING;
        pin->caller = pthread_self();
        transport_unlock(transport);
        pin->recalled(pin->arg);
        transport_lock(transport);
    }
    pin->state = PIN_RECALLED;
    if (pin->unpinned)
        free(pin);
    pthread_cond_broadcast(&transport->changed);
    transport_unlock(transport);
}

static void pin_step(step *work)
{
    remote_pin *pin = CONTAINER_OF(work, remote_pin, rider.step);
    if (pin->way->broken.status == COVEY_OK || pin->state != PIN_HELD || !pin->recalled)
        return;
    pin->state = PIN_RECALL_DUE;
    work_post(&pin->transport->callbacks, &pin->recall, recall_run);
}

static covey_status pin_board(remote_pin *pin, uint64_t bytes)
{
    plan_leg *leg = plan_leg_at(pin->plan, 0);
    if (!leg->route || leg->route->broken.status != COVEY_OK)
        return fail(COVEY_STALE, "the buffer was dropped, or its owner lost");
    if (!leg->route->link || !leg->route->link->table->pointer ||
        !route_attachment(leg->route, 0)->bytes)
        return fail(COVEY_UNAVAILABLE, "the buffer cannot be mapped here");
    const permit *grant = route_permit(leg->route, 0);
    if (bytes > route_attachment(leg->route, 0)->bytes)
        return fail(COVEY_OUT_OF_BOUNDS, "the buffer is smaller than its handle says");
    /* Nothing checks loads and stores against a grant's spans. */
    if (grant && spans_check(&grant->spans, 0, bytes, 1, 0) != COVEY_OK)
        return fail(COVEY_UNAVAILABLE, "a grant of part of a buffer cannot be mapped");
    step_init(&pin->rider.step, pin_step);
    return route_board(pin->plan, pin->plan->peers.items, leg, leg->route->required, &pin->rider,
                       &pin->way);
}

static covey_status pin_map(remote_pin *pin, uint64_t bytes, const covey_transfer_options *options,
                            pin_recalled_fn *recalled)
{
    covey_transport *transport = pin->transport;
    COVEY_TRY(work_ensure(&transport->callbacks));
    COVEY_TRY(covey_finish(covey_plan_prepare(pin->plan, options)));
    transport_lock(transport);
    COVEY_TRY(transport_unlock_with(transport, pin_board(pin, bytes)));
    const peer_link *link = pin->way->link;
    pin->address = link->table->pointer(link->object,
                                        route_attachment(pin->way, 0)->keys[link->backend].object,
                                        pin->way->all.local_device);
    if (!pin->address)
        return fail(COVEY_UNAVAILABLE, "%s does not map that buffer", link->table->name);
    transport_lock(transport);
    pin->recalled = recalled;
    step_schedule(transport, &pin->rider.step);
    transport_unlock(transport);
    return COVEY_OK;
}

covey_status remote_pin_create(covey_buffer *local, const covey_handle *remote,
                               const covey_transfer_options *options, pin_recalled_fn *recalled,
                               void *arg, remote_pin **made)
{
    remote_pin *pin = malloc(sizeof *pin);
    if (!pin)
        return fail_no_memory();
    *pin = (remote_pin){.transport = local->base.transport, .arg = arg};
    covey_range nothing = {.local.buffer = local, .remote = remote};
    kept_error refusal = {0};
    kept_catch(&refusal, covey_plan_create(pin->transport, COVEY_WRITE, &nothing, 1, &pin->plan));
    if (refusal.status == COVEY_OK)
        kept_catch(&refusal, pin_map(pin, remote->bytes, options, recalled));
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

void remote_unpin(remote_pin *pin)
{
    if (!pin)
        return;
    covey_transport *transport = pin->transport;
    covey_plan *plan = pin->plan;
    transport_lock(transport);
    while (pin->state == PIN_RECALLING && !pthread_equal(pin->caller, pthread_self()))
        pthread_cond_wait(&transport->changed, &transport->lock);
    if (pin->way) {
        route_leave(pin->way, &pin->rider);
        step_cancel(&pin->rider.step);
    }
    pin->unpinned = true;
    if (pin->state == PIN_HELD || pin->state == PIN_RECALLED)
        free(pin);
    transport_unlock(transport);
    covey_plan_destroy(plan);
}
