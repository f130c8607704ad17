/*
 * The owner's side of snapshots.
 *
 * A cell is used again as soon as its snapshot ends, and after a cancel a reader may still be
 * reading it. So each snapshot has a slot in `stamps`, a buffer that holds its unique number.
 * snapshot_end() clears the slot before it returns the cell, and a fetch looks at the slot after it
 * has read the cell. If the number is still there, nothing can have been written to the cell.
 *
 * Nothing calls the transport or ends a future under the pool's lock.
 */
#include "base/clock.h"
#include "base/random.h"
#include "base/settings.h"
#include "rdma/engine/copy.h"
#include "rdma/engine/transport.h"
#include "rdma/gpu/memory.h"
#include "rdma/snapshot/extents.h"
#include "rdma/snapshot/slab.h"

#include <covey/cuda.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define IDLE_TIME COVEY_SECONDS(2)

struct covey_snapshot_pool {
    covey_transport *transport;
    _Atomic size_t references; /* the program's, each snapshot's, and the running timer's */
    covey_buffer *stamps;
    covey_subscription *releases;
    uint64_t tag, window, slots;

    pthread_mutex_t lock;
    pthread_cond_t trimmed;
    list_node slabs; /* the least recently used first */
    list_node snapshots;
    id_map by_stamp;
    uint64_t last_stamp, held, allocated;
    loop_timer timer;
    bool timer_running, closed;
    unsigned trimming; /* threads that are dropping slabs, and so need the transport */
};

typedef struct {
    covey_future future;
    covey_snapshot_pool *pool;
    list_node node;
    snapshot_slab *slab; /* NULL once it has ended */
    uint64_t offset, bytes, stamp;
    size_t readers;
} held_snapshot;

static void pool_unhold(covey_snapshot_pool *pool)
{
    if (atomic_fetch_sub(&pool->references, 1) != 1)
        return;
    map_clear(&pool->by_stamp);
    pthread_cond_destroy(&pool->trimmed);
    pthread_mutex_destroy(&pool->lock);
    transport_release(pool->transport);
    free(pool);
}

static _Atomic uint64_t *slot_of(const covey_snapshot_pool *pool, uint64_t stamp)
{
    return (_Atomic uint64_t *)covey_buffer_data(pool->stamps) + stamp % pool->slots;
}

/* ---- Giving idle memory back ---- */

/* Moves to `doomed` the slabs idle since `before`, and the oldest ones above the cap. */
static void slabs_choose(covey_snapshot_pool *pool, int64_t before, list_node *doomed)
{
    uint64_t idle = 0;
    LIST_FOR_EACH (node, &pool->slabs) {
        const snapshot_slab *slab = CONTAINER_OF(node, snapshot_slab, node);
        idle += slab_is_idle(slab) ? slab->bytes : 0;
    }
    LIST_FOR_EACH (node, &pool->slabs) {
        const snapshot_slab *slab = CONTAINER_OF(node, snapshot_slab, node);
        if (!slab_is_idle(slab))
            continue;
        if (idle > 2 * pool->window || slab->idle_since <= before) {
            idle -= slab->bytes;
            pool->allocated -= slab->bytes;
            list_remove(node);
            list_append(doomed, node);
        } else if (!pool->timer_running) {
            pool->timer_running = true;
            pool->references++;
            loop_timer_start(pool->transport->loop, &pool->timer, slab->idle_since + IDLE_TIME);
        }
    }
}

/* Takes the lock held, and drops it. Says whether there was anything to free. */
static bool trim_and_unlock(covey_snapshot_pool *pool, int64_t before, bool wait)
{
    list_node doomed;
    list_init(&doomed);
    slabs_choose(pool, before, &doomed);
    bool any = !list_empty(&doomed);
    pool->trimming += any;
    pthread_mutex_unlock(&pool->lock);
    if (!any)
        return false;
    for (list_node *node; (node = list_shift(&doomed));) {
        COVEY_AUTO covey_future *dropped = slab_destroy(CONTAINER_OF(node, snapshot_slab, node));
        if (wait)
            (void)covey_wait(dropped);
    }
    pthread_mutex_lock(&pool->lock);
    pool->trimming--;
    pthread_cond_broadcast(&pool->trimmed);
    pthread_mutex_unlock(&pool->lock);
    return true;
}

static void on_idle(loop_timer *timer)
{
    covey_snapshot_pool *pool = CONTAINER_OF(timer, covey_snapshot_pool, timer);
    pthread_mutex_lock(&pool->lock);
    pool->timer_running = false;
    (void)trim_and_unlock(pool, clock_now() - IDLE_TIME, false);
    pool_unhold(pool);
}

/* ---- A snapshot's life ---- */

/* Takes the lock held, and drops it. A failure takes this thread's message. */
static void snapshot_end(held_snapshot *held, covey_status status)
{
    covey_snapshot_pool *pool = held->pool;
    snapshot_slab *slab = held->slab;
    if (!slab) {
        pthread_mutex_unlock(&pool->lock);
        return;
    }
    kept_error result = {0};
    kept_catch(&result, status);
    atomic_store(slot_of(pool, held->stamp), 0);
    (void)map_remove(&pool->by_stamp, held->stamp);
    list_remove(&held->node);
    pool->held -= held->bytes;
    held->slab = NULL;
    slab_return(slab, held->offset);
    list_remove(&slab->node);
    list_append(&pool->slabs, &slab->node);
    (void)trim_and_unlock(pool, pool->closed ? COVEY_FOREVER : 0, false);
    future_settle(&held->future, kept_hand_over(&result));
}

static void snapshot_cancel(covey_future *future)
{
    held_snapshot *held = CONTAINER_OF(future, held_snapshot, future);
    pthread_mutex_lock(&held->pool->lock);
    snapshot_end(held, fail(COVEY_CANCELLED, "the snapshot was cancelled"));
}

static void snapshot_destroy(covey_future *future)
{
    held_snapshot *held = CONTAINER_OF(future, held_snapshot, future);
    pool_unhold(held->pool);
    free(held);
}

static covey_status on_release(void *arg, const covey_notification *notification)
{
    covey_snapshot_pool *pool = arg;
    uint64_t stamp;
    memcpy(&stamp, notification->payload, sizeof stamp);
    pthread_mutex_lock(&pool->lock);
    held_snapshot *held = stamp ? map_get(&pool->by_stamp, stamp) : NULL;
    if (held && held->readers && --held->readers == 0)
        snapshot_end(held, COVEY_OK);
    else
        pthread_mutex_unlock(&pool->lock);
    return COVEY_OK;
}

/* Under the lock. Gives the snapshot a stamp, and a cell of `slab`. */
static covey_status snapshot_enter(held_snapshot *held, snapshot_slab *slab)
{
    covey_snapshot_pool *pool = held->pool;
    uint64_t stamp = pool->last_stamp + 1;
    while (atomic_load(slot_of(pool, stamp)))
        if (++stamp > pool->last_stamp + pool->slots)
            return fail(COVEY_LIMIT,
                        "this process holds %" PRIu64 " snapshots, which is the most: have their "
                        "readers fetch or release some",
                        pool->slots);
    COVEY_TRY(map_put(&pool->by_stamp, stamp, held));
    atomic_store(slot_of(pool, stamp), stamp);
    held->stamp = pool->last_stamp = stamp;
    held->slab = slab;
    held->offset = slab_claim(slab);
    list_append(&pool->snapshots, &held->node);
    pool->held += held->bytes;
    return COVEY_OK;
}

/* The most recently used one, so that a surplus of slabs grows idle. */
static snapshot_slab *slab_find(covey_snapshot_pool *pool, covey_device device, uint64_t bytes)
{
    for (list_node *node = pool->slabs.previous; node != &pool->slabs; node = node->previous)
        if (slab_suits(CONTAINER_OF(node, snapshot_slab, node), device, bytes))
            return CONTAINER_OF(node, snapshot_slab, node);
    return NULL;
}

/* Idle slabs of other sizes may be all that stands in the way. */
static covey_status slab_make(covey_snapshot_pool *pool, covey_device device, uint64_t bytes,
                              snapshot_slab **slab)
{
    covey_status status = slab_create(pool->transport, device, bytes, slab);
    if (status == COVEY_OK)
        return COVEY_OK;
    pthread_mutex_lock(&pool->lock);
    if (!trim_and_unlock(pool, COVEY_FOREVER, true))
        return status;
    return slab_create(pool->transport, device, bytes, slab);
}

static covey_status snapshot_place(held_snapshot *held, covey_device device)
{
    covey_snapshot_pool *pool = held->pool;
    pthread_mutex_lock(&pool->lock);
    snapshot_slab *slab = slab_find(pool, device, held->bytes);
    if (!slab) {
        pthread_mutex_unlock(&pool->lock);
        COVEY_TRY(slab_make(pool, device, held->bytes, &slab));
        pthread_mutex_lock(&pool->lock);
        list_append(&pool->slabs, &slab->node);
        pool->allocated += slab->bytes;
    }
    covey_status status = snapshot_enter(held, slab);
    pthread_mutex_unlock(&pool->lock);
    return status;
}

static covey_status extents_locate(const covey_extent *extents, size_t count, covey_device *device)
{
    bool first = true;
    for (size_t i = 0; i < count; i++) {
        if (!extents[i].bytes)
            continue;
        covey_device found;
        COVEY_TRY(gpu_locate(extents[i].data, extents[i].bytes, &found));
        if (!first && found != *device)
            return fail(COVEY_INVALID,
                        "extent %zu is on another device than those before it: take a snapshot "
                        "for each device",
                        i);
        *device = found;
        first = false;
    }
    return COVEY_OK;
}

static covey_status snapshot_fill(const held_snapshot *held, const covey_extent *extents,
                                  size_t count, void *stream)
{
    covey_device device = held->slab->device;
    char *cell = (char *)covey_buffer_data(held->slab->buffer) + held->offset;
    covey_status status = COVEY_OK;
    uint64_t at = 0;
    for (const covey_extent *from = extents; from < extents + count && !status; from++) {
        if (from->bytes && device == COVEY_HOST)
            bulk_copy(cell + at, 0, from->data, 0, from->bytes, 1, held->bytes);
        else if (from->bytes)
            status = covey_cuda_stream_copy(device, stream, cell + at, from->data, from->bytes);
        at = extent_start(at + from->bytes);
    }
    bulk_copy_end();
    /* Also after a failure, since the cell must not be used again under the earlier copies. */
    covey_status waited = device == COVEY_HOST ? COVEY_OK : covey_cuda_stream_wait(device, stream);
    return waited ? waited : status;
}

static covey_status snapshot_create(covey_snapshot_pool *pool, const covey_extent *extents,
                                    size_t count, size_t readers, held_snapshot **made)
{
    static const future_kind kind = {.destroy = snapshot_destroy, .cancel = snapshot_cancel};
    uint64_t bytes;
    covey_device device = COVEY_HOST;
    COVEY_TRY(extents_measure(extents, count, &bytes));
    COVEY_TRY(extents_locate(extents, count, &device));
    held_snapshot *held = malloc(sizeof *held);
    if (!held)
        return fail_no_memory();
    *held = (held_snapshot){.pool = pool, .bytes = bytes, .readers = readers};
    covey_status status = snapshot_place(held, device);
    if (status != COVEY_OK) {
        free(held);
        return status;
    }
    pool->references++;
    future_init(&held->future, &kind, NULL);
    *made = held;
    return COVEY_OK;
}

covey_future *covey_snapshot_take(covey_snapshot_pool *pool, const covey_extent *extents,
                                  size_t count, const covey_snapshot_options *given,
                                  covey_ticket *ticket)
{
    if (!pool || !ticket)
        return future_ended(fail(COVEY_INVALID, "the pool or the place for the ticket is NULL"));
    covey_snapshot_options options;
    held_snapshot *held = NULL;
    covey_status status = options_copy(given, sizeof options, &options);
    if (status == COVEY_OK)
        status = snapshot_create(pool, extents, count, options.readers, &held);
    if (!held)
        return future_ended(status);
    status = snapshot_fill(held, extents, count, COVEY_CUDA_STREAM(options.stream));
    if (status != COVEY_OK) {
        pthread_mutex_lock(&pool->lock);
        snapshot_end(held, status);
        return &held->future;
    }
    *ticket = (covey_ticket){.memory = *covey_buffer_handle(held->slab->buffer),
                             .stamps = *covey_buffer_handle(pool->stamps),
                             .offset = held->offset,
                             .bytes = held->bytes,
                             .slot = held->stamp % pool->slots,
                             .stamp = held->stamp,
                             .tag = pool->tag};
    return &held->future;
}

covey_future *covey_snapshot_release(covey_snapshot_pool *pool, const covey_ticket *ticket)
{
    if (!pool || !ticket)
        return future_ended(fail(COVEY_INVALID, "the pool or the ticket is NULL"));
    covey_notification release = {.tag = ticket->tag, .length = sizeof ticket->stamp};
    memcpy(release.payload, &ticket->stamp, sizeof ticket->stamp);
    return covey_write((covey_view){.buffer = pool->stamps}, &ticket->stamps, 0,
                       COVEY_OPTIONS(covey_transfer_options, .notify = &release));
}

/* ---- The pool ---- */

static covey_status pool_open(covey_snapshot_pool *pool)
{
    COVEY_TRY(random_id(&pool->tag));
    COVEY_TRY(
        covey_buffer_alloc(pool->transport, pool->slots * sizeof(uint64_t), NULL, &pool->stamps));
    covey_buffer_disown(pool->stamps);
    COVEY_TRY(covey_subscribe(pool->transport, pool->tag, on_release, pool, &pool->releases));
    covey_subscription_disown(pool->releases);
    return COVEY_OK;
}

covey_status covey_snapshot_pool_create(covey_transport *transport, covey_snapshot_pool **made)
{
    if (!transport || !made)
        return fail(COVEY_INVALID, "the transport or the place for the pool is NULL");
    covey_snapshot_pool *pool = malloc(sizeof *pool);
    if (!pool)
        return fail_no_memory();
    *pool = (covey_snapshot_pool){.transport = transport_retain(transport),
                                  .references = 1,
                                  .window = (uint64_t)setting_number(SETTING_SNAPSHOT_BYTES),
                                  .slots = (uint64_t)setting_number(SETTING_SNAPSHOTS),
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .trimmed = PTHREAD_COND_INITIALIZER,
                                  .timer.fire = on_idle};
    list_init(&pool->slabs);
    list_init(&pool->snapshots);
    kept_error result = {0};
    kept_catch(&result, pool_open(pool));
    if (result.status == COVEY_OK)
        *made = pool;
    else
        covey_snapshot_pool_destroy(pool);
    return kept_hand_over(&result);
}

void covey_snapshot_pool_destroy(covey_snapshot_pool *pool)
{
    if (!pool || loop_is_inherited(pool->transport->loop))
        return;
    covey_unsubscribe(pool->releases);
    pthread_mutex_lock(&pool->lock);
    pool->closed = true;
    while (!list_empty(&pool->snapshots)) {
        snapshot_end(CONTAINER_OF(pool->snapshots.next, held_snapshot, node),
                     fail(COVEY_CANCELLED, "the snapshot's pool was destroyed"));
        pthread_mutex_lock(&pool->lock);
    }
    (void)trim_and_unlock(pool, COVEY_FOREVER, false);
    pthread_mutex_lock(&pool->lock);
    while (pool->trimming)
        pthread_cond_wait(&pool->trimmed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    if (loop_timer_stop(pool->transport->loop, &pool->timer))
        pool->references--;
    covey_future_release(covey_buffer_drop(pool->stamps, 0));
    pool_unhold(pool);
}

void covey_snapshot_pool_usage(covey_snapshot_pool *pool, uint64_t *held, uint64_t *allocated)
{
    pthread_mutex_lock(&pool->lock);
    *held = pool->held;
    *allocated = pool->allocated;
    pthread_mutex_unlock(&pool->lock);
}

uint64_t covey_snapshot_pool_window(const covey_snapshot_pool *pool)
{
    return pool->window;
}
