#include "base/pool.h"

#include "base/thread.h"

_Thread_local pool_cache pool_caches[POOL_CLASSES];

static struct {
    _Alignas(64) small_lock lock;
    pool_block *magazines;
} depots[POOL_CLASSES];

static pthread_key_t exit_key;
static bool exit_key_made;
static pthread_once_t exit_once = PTHREAD_ONCE_INIT;
static _Thread_local bool exit_armed;

/* A forked child gives up the depots, since another thread may have been changing one. */
static void depots_forget(void)
{
    for (size_t size_class = 0; size_class < POOL_CLASSES; size_class++) {
        depots[size_class].lock = (small_lock){0};
        depots[size_class].magazines = NULL;
    }
}

__attribute__((constructor)) static void forks_watch(void)
{
    (void)pthread_atfork(NULL, NULL, depots_forget);
}

static void depot_put(size_t size_class, pool_block *magazine, size_t count)
{
    if (!magazine)
        return;
    magazine->count = count;
    lock_take(&depots[size_class].lock);
    magazine->next_magazine = depots[size_class].magazines;
    depots[size_class].magazines = magazine;
    lock_drop(&depots[size_class].lock);
}

static pool_block *depot_take(size_t size_class)
{
    lock_take(&depots[size_class].lock);
    pool_block *magazine = depots[size_class].magazines;
    if (magazine)
        depots[size_class].magazines = magazine->next_magazine;
    lock_drop(&depots[size_class].lock);
    return magazine;
}

static void caches_return(void *unused)
{
    (void)unused;
    exit_armed = false;
    for (size_t size_class = 0; size_class < POOL_CLASSES; size_class++) {
        pool_cache *cache = &pool_caches[size_class];
        depot_put(size_class, cache->free, POOL_MAGAZINE - cache->room);
        depot_put(size_class, cache->spare, POOL_MAGAZINE);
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

static pool_block *magazine_make(size_t block_bytes)
{
    char *slab = aligned_alloc(POOL_GRAIN, block_bytes * POOL_MAGAZINE);
    if (!slab)
        return NULL;
    pool_block *magazine = NULL;
    for (size_t i = POOL_MAGAZINE; i-- > 0;) {
        pool_block *block = (pool_block *)(slab + i * block_bytes);
        block->next = magazine;
        magazine = block;
    }
    magazine->count = POOL_MAGAZINE;
    return magazine;
}

bool pool_refill(size_t size_class)
{
    exit_arm();
    pool_cache *cache = &pool_caches[size_class];
    if (cache->spare) {
        *cache = (pool_cache){.free = cache->spare};
        return true;
    }
    pool_block *magazine = depot_take(size_class);
    if (!magazine)
        magazine = magazine_make((size_class + 1) * POOL_GRAIN);
    if (!magazine)
        return false;
    *cache = (pool_cache){.free = magazine, .room = POOL_MAGAZINE - magazine->count};
    return true;
}

void pool_make_room(size_t size_class)
{
    exit_arm();
    pool_cache *cache = &pool_caches[size_class];
    depot_put(size_class, cache->spare, POOL_MAGAZINE);
    *cache = (pool_cache){.spare = cache->free, .room = POOL_MAGAZINE};
}
