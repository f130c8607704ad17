#include "base/pool.h"

#include "base/thread.h"

_Thread_local pool_cache pool_caches[POOL_CLASSES];

static struct {
    _Alignas(64) small_lock lock;
    pool_block *batches;
} depots[POOL_CLASSES];

static pthread_key_t exit_key;
static bool exit_key_made;
static pthread_once_t exit_once = PTHREAD_ONCE_INIT;
static _Thread_local bool exit_armed;

static void depot_put(size_t size_class, pool_block *batch, size_t count)
{
    if (!batch)
        return;
    batch->count = count;
    lock_take(&depots[size_class].lock);
    batch->next_batch = depots[size_class].batches;
    depots[size_class].batches = batch;
    lock_drop(&depots[size_class].lock);
}

static pool_block *depot_take(size_t size_class)
{
    lock_take(&depots[size_class].lock);
    pool_block *batch = depots[size_class].batches;
    if (batch)
        depots[size_class].batches = batch->next_batch;
    lock_drop(&depots[size_class].lock);
    return batch;
}

static void caches_return(void *unused)
{
    (void)unused;
    exit_armed = false;
    for (size_t size_class = 0; size_class < POOL_CLASSES; size_class++) {
        pool_cache *cache = &pool_caches[size_class];
        depot_put(size_class, cache->free, POOL_BATCH - cache->room);
        depot_put(size_class, cache->spare, POOL_BATCH);
        *cache = (pool_cache){0};
    }
}

static void exit_key_make(void)
{
    exit_key_made = pthread_key_create(&exit_key, caches_return) == 0;
}

static void exit_arm(void)
{
    if (exit_armed)
        return;
    pthread_once(&exit_once, exit_key_make);
    exit_armed = exit_key_made && pthread_setspecific(exit_key, pool_caches) == 0;
}

static pool_block *batch_make(size_t block_bytes)
{
    char *slab = aligned_alloc(POOL_GRAIN, block_bytes * POOL_BATCH);
    if (!slab)
        return NULL;
    pool_block *batch = NULL;
    for (size_t i = POOL_BATCH; i-- > 0;) {
        pool_block *block = (pool_block *)(slab + i * block_bytes);
        block->next = batch;
        batch = block;
    }
    batch->count = POOL_BATCH;
    return batch;
}

bool pool_refill(size_t size_class)
{
    exit_arm();
    pool_cache *cache = &pool_caches[size_class];
    if (cache->spare) {
        *cache = (pool_cache){.free = cache->spare};
        return true;
    }
    pool_block *batch = depot_take(size_class);
    if (!batch)
        batch = batch_make((size_class + 1) * POOL_GRAIN);
    if (!batch)
        return false;
    *cache = (pool_cache){.free = batch, .room = POOL_BATCH - batch->count};
    return true;
}

void pool_make_room(size_t size_class)
{
    exit_arm();
    pool_cache *cache = &pool_caches[size_class];
    depot_put(size_class, cache->spare, POOL_BATCH);
    *cache = (pool_cache){.spare = cache->free, .room = POOL_BATCH};
}
