#include "rdma/engine/owner.h"

#include "base/clock.h"
#include "rdma/engine/transport.h"

#include <stdlib.h>

/* Each of its resources, each drop under way and a running timer hold a reference to the future. */
struct resource_owner {
    covey_future dropped;
    covey_transport *transport;
    list_node resources;
    size_t drops; /* in progress, plus one until owner_stop() or owner_fail() returns */
    kept_error result;
    loop_timer timer;
};

typedef struct {
    future_watcher watcher;
    resource_owner *owner;
} drop_watch;

/* ---- Waiting for drops ---- */

/* Records that one drop has ended. Takes over a reference to `owner->dropped`. */
static void drop_count_down(resource_owner *owner, covey_status status, const char *why)
{
    covey_transport *transport = owner->transport;
    transport_lock(transport);
    if (status != COVEY_OK)
        kept_set(&owner->result, status, "%s", why);
    bool last = --owner->drops == 0;
    transport_unlock(transport);
    if (last && loop_timer_stop(transport->loop, &owner->timer))
        covey_future_release(&owner->dropped);
    if (last)
        (void)future_end(&owner->dropped, owner->result.status, owner->result.text);
    covey_future_release(&owner->dropped);
}

static void on_drop_end(future_watcher *watcher, covey_future *drop)
{
    drop_watch *watch = CONTAINER_OF(watcher, drop_watch, watcher);
    drop_count_down(watch->owner, future_status(drop), future_message(drop));
    covey_future_release(drop);
    free(watch);
}

/* The drop is counted in `drops` already. Takes over a reference to the owner. */
static covey_future *drop_begin(resource_owner *owner, resource *item, covey_duration timeout)
{
    covey_future *drop = item->kind->drop(item, timeout);
    drop_watch *watch = drop ? malloc(sizeof *watch) : NULL;
    if (watch) {
        *watch = (drop_watch){{.fire = on_drop_end}, owner};
        future_watch(covey_future_retain(drop), &watch->watcher);
    } else {
        drop_count_down(owner, drop ? COVEY_NO_MEMORY : COVEY_OK, "out of memory");
    }
    return drop;
}

static void on_overdue(loop_timer *timer)
{
    resource_owner *owner = CONTAINER_OF(timer, resource_owner, timer);
    (void)future_end(&owner->dropped, COVEY_DEADLINE, "the memory is still in use");
    covey_future_release(&owner->dropped);
}

/* ---- Resources ---- */

covey_status owner_for_new(covey_transport *transport, resource_owner **owner)
{
    *owner = NULL;
    return transport->owner_find ? transport->owner_find(transport->owner_arg, true, owner)
                                 : COVEY_OK;
}

void resource_own(resource *item, resource_owner *owner)
{
    if (!owner)
        return;
    (void)covey_future_retain(&owner->dropped);
    transport_lock(item->transport);
    item->owner = owner;
    list_append(&owner->resources, &item->node);
    transport_unlock(item->transport);
}

void resource_release(resource *item)
{
    if (atomic_fetch_sub(&item->references, 1) == 1)
        item->kind->destroy(item);
}

bool resource_owner_is_running(const resource *item)
{
    resource_owner *running = NULL;
    if (item->owner)
        (void)item->transport->owner_find(item->transport->owner_arg, false, &running);
    return running && running == item->owner;
}

/* Under the lock. Gives the caller the resource's reference to its owner; NULL if it has none. */
static resource_owner *resource_unlink(resource *item)
{
    resource_owner *owner = item->owner;
    if (owner)
        list_remove(&item->node);
    item->owner = NULL; /* last: resource_drop() may see this without the lock, and free the item */
    return owner;
}

void resource_disown(resource *item)
{
    if (!item->owner)
        return;
    transport_lock(item->transport);
    resource_owner *owner = item->dropped ? NULL : resource_unlink(item);
    transport_unlock(item->transport);
    covey_future_release(owner ? &owner->dropped : NULL);
}

covey_future *resource_drop(resource *item, covey_duration timeout)
{
    if (item->fork_generation != fork_generation())
        return future_ended(COVEY_OK);
    resource_owner *owner = NULL;
    if (item->owner) {
        transport_lock(item->transport);
        if ((owner = resource_unlink(item)) && !item->dropped)
            owner->drops++;
        transport_unlock(item->transport);
    }
    if (!owner)
        return item->kind->drop(item, timeout);
    if (!item->dropped)
        return drop_begin(owner, item, timeout);
    resource_release(item);
    return &owner->dropped;
}

/* ---- Owners ---- */

void transport_track_owners(covey_transport *transport, owner_find_fn *find, void *arg)
{
    transport->owner_find = find;
    transport->owner_arg = arg;
    list_init(&transport->dropped_resources);
}

void transport_forget_owners(covey_transport *transport)
{
    for (;;) {
        transport_lock(transport);
        list_node *node = list_shift(&transport->dropped_resources);
        transport_unlock(transport);
        if (!node)
            return;
        covey_future_release(resource_drop(CONTAINER_OF(node, resource, node), 0));
    }
}

static void owner_destroy(covey_future *future)
{
    resource_owner *owner = CONTAINER_OF(future, resource_owner, dropped);
    kept_clear(&owner->result);
    transport_release(owner->transport);
    free(owner);
}

covey_status owner_create(covey_transport *transport, resource_owner **made)
{
    static const future_kind kind = {.destroy = owner_destroy};
    resource_owner *owner = malloc(sizeof *owner);
    if (!owner)
        return fail_no_memory();
    *owner = (resource_owner){
        .transport = transport_retain(transport), .drops = 1, .timer.fire = on_overdue};
    future_init(&owner->dropped, &kind, transport->loop);
    list_init(&owner->resources);
    *made = owner;
    return COVEY_OK;
}

void owner_stop(resource_owner *owner)
{
    transport_lock(owner->transport);
    LIST_FOR_EACH (node, &owner->resources)
        covey_future_release(&resource_unlink(CONTAINER_OF(node, resource, node))->dropped);
    transport_unlock(owner->transport);
    drop_count_down(owner, COVEY_OK, NULL);
    covey_future_release(&owner->dropped);
}

/* The next resource, which is then the caller's to drop; NULL after the last. */
static resource *owner_take(resource_owner *owner)
{
    transport_lock(owner->transport);
    list_node *node = list_shift(&owner->resources);
    resource *item = node ? CONTAINER_OF(node, resource, node) : NULL;
    if (item) {
        item->dropped = true;
        item->references++;
        list_append(&owner->transport->dropped_resources, node);
        owner->drops++;
    }
    transport_unlock(owner->transport);
    return item;
}

covey_future *owner_fail(resource_owner *owner)
{
    covey_transport *transport = owner->transport;
    /*
     * A drop waits one lease for a stalled peer, but without limit for transfers of this process.
     * So the owner has a deadline of its own.
     */
    (void)covey_future_retain(&owner->dropped);
    loop_timer_start(transport->loop, &owner->timer,
                     clock_add(clock_after(transport->lease), transport->lease));
    for (resource *item; (item = owner_take(owner));) {
        (void)covey_future_retain(&owner->dropped);
        covey_future_release(drop_begin(owner, item, 0));
    }
    drop_count_down(owner, COVEY_OK, NULL);
    return &owner->dropped;
}
