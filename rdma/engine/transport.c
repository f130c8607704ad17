
#include "rdma/engine/transport.h"

#include <stdlib.h>

/*
 * The deferred items that this thread is running. If one takes the lock and defers more, those join
 * this list, so that the stack does not grow.
 */
static _Thread_local list_node *draining;

void transport_defer(covey_transport *transport, work_item *work, void (*run)(work_item *work))
{
    assert_locked(&transport->lock);
    work->run = run;
    list_append(&transport->deferred, &work->node);
}

void transport_unlock(covey_transport *transport)
{
    assert_locked(&transport->lock);
    for (list_node *node; (node = list_shift(&transport->steps));) {
        step *work = CONTAINER_OF(node, step, node);
        work->run(work);
    }
    list_node items;
    list_init(&items);
    list_splice(draining ? draining : &items, &transport->deferred);
    if (transport->closing)
        pthread_cond_broadcast(&transport->changed);
    pthread_mutex_unlock(&transport->lock);
    if (list_empty(&items))
        return;
    draining = &items;
    for (list_node *node; (node = list_shift(&items));) {
        work_item *work = CONTAINER_OF(node, work_item, node);
        work->run(work);
    }
    draining = NULL;
}

covey_status transport_unlock_with(covey_transport *transport, covey_status status)
{
    kept_error kept = {0};
    kept_catch(&kept, status);
    transport_unlock(transport);
    (void)kept_hand_over(&kept);
    return status;
}

covey_status transport_check_open(const covey_transport *transport)
{
    assert_locked(&transport->lock);
    return transport->closing ? fail(COVEY_STOPPED, "the transport was destroyed") : COVEY_OK;
}

covey_transport *transport_retain(covey_transport *transport)
{
    atomic_fetch_add_explicit(&transport->references, 1, memory_order_relaxed);
    return transport;
}

void transport_release(covey_transport *transport)
{
    if (atomic_fetch_sub_explicit(&transport->references, 1, memory_order_acq_rel) != 1)
        return;
    loop_release(transport->loop);
    free(transport->only_backend);
    free(transport);
}
