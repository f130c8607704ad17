/*
 * Small blocks without malloc. Each thread keeps a list per size and trades whole magazines of them
 * with a shared depot, so a block may be freed on any thread. The pool never shrinks.
 */
#pragma once

#include "base/status.h"

#include <stdlib.h>

#define POOL_GRAIN 64
#define POOL_CLASSES 16
#define POOL_MAGAZINE 64

/* AddressSanitizer must see each block's own life. */
#if defined(__SANITIZE_ADDRESS__)
#define POOL_LARGEST 0
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define POOL_LARGEST 0
#endif
#endif
#ifndef POOL_LARGEST
#define POOL_LARGEST ((size_t)POOL_GRAIN * POOL_CLASSES)
#endif

typedef struct pool_block {
    struct pool_block *next;
    struct pool_block *next_magazine; /* in a magazine's first block, as is `count` */
    size_t count;
} pool_block;

typedef struct {
    _Alignas(32) pool_block *free;
    pool_block
        *spare;  /* a full magazine, so that a thread at the boundary does not trade each time */
    size_t room; /* how many more blocks `free` takes; 0 also before the first use */
} pool_cache;

extern _Thread_local pool_cache pool_caches[POOL_CLASSES];

bool pool_refill(size_t size_class);
void pool_make_room(size_t size_class);

/* `bytes` is not 0. Returns NULL when memory has run out. */
static inline void *pool_alloc(size_t bytes)
{
    if (!POOL_LARGEST || UNLIKELY(bytes > POOL_LARGEST))
        return malloc(bytes);
    size_t size_class = (bytes - 1) / POOL_GRAIN;
    pool_cache *cache = &pool_caches[size_class];
    if (UNLIKELY(!cache->free) && !pool_refill(size_class))
        return NULL;
    pool_block *block = cache->free;
    cache->free = block->next;
    cache->room++;
    __builtin_prefetch(cache->free, 1);
    return block;
}

/* `bytes` is what pool_alloc() was given. */
static inline void pool_free(void *memory, size_t bytes)
{
    if (!POOL_LARGEST || UNLIKELY(bytes > POOL_LARGEST)) {
        free(memory);
        return;
    }
    size_t size_class = (bytes - 1) / POOL_GRAIN;
    pool_cache *cache = &pool_caches[size_class];
    if (UNLIKELY(!cache->room))
        pool_make_room(size_class);
    pool_block *block = memory;
    block->next = cache->free;
    cache->free = block;
    cache->room--;
}
