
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

void transport_await_shards(covey_transport *transport)
{
    assert_locked(&transport->lock);
    for (unsigned i = 0, used = shards_used(); i < used; i++) {
        lock_take(&transport->shards[i].lock);
        lock_drop(&transport->shards[i].lock);
    }
}

covey_transport *transport_retain(covey_transport *transport)
{
    references_take(&transport->references, 0);
    return transport;
}

static void transport_free(covey_transport *transport)
{
    loop_release(transport->loop);
    free(transport->only_backend);
    free(transport);
}

void transport_release_in(covey_transport *transport, unsigned shard)
{
    if (references_drop(&transport->references, shard))
        transport_free(transport);
}

void transport_release(covey_transport *transport)
{
    transport_release_in(transport, 0);
}

void transport_release_creator(covey_transport *transport)
{
    if (references_close(&transport->references))
        transport_free(transport);
}
