#include "base/shard.h"

#include <stdlib.h>
#include <string.h>

_Thread_local unsigned thread_shard_plus_one;

static _Atomic unsigned threads_of[SHARDS];
static _Atomic unsigned used;

static pthread_key_t exit_key;
static bool exit_key_made;

static void on_thread_exit(void *threads)
{
    atomic_fetch_sub((_Atomic unsigned *)threads, 1);
}

static void exit_key_make(void)
{
    exit_key_made = pthread_key_create(&exit_key, on_thread_exit) == 0;
}

/* The lowest of the shards with the fewest threads, which keeps shards_used() small. */
static unsigned shard_claim(void)
{
    for (unsigned others = 0;; others++) {
        for (unsigned shard = 0; shard < SHARDS; shard++) {
            unsigned threads = threads_of[shard];
            if (threads <= others &&
                atomic_compare_exchange_strong(&threads_of[shard], &threads, threads + 1))
                return shard;
        }
    }
}

unsigned thread_shard_assign(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, exit_key_make);
    unsigned shard = shard_claim(), before = used;
    while (before <= shard && !atomic_compare_exchange_weak(&used, &before, shard + 1)) {
    }
    if (exit_key_made)
        (void)pthread_setspecific(exit_key, (void *)&threads_of[shard]);
    thread_shard_plus_one = shard + 1;
    return shard;
}

unsigned shards_used(void)
{
    return used;
}

void *sharded_calloc(size_t bytes)
{
    void *memory = aligned_alloc(CACHE_LINE, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

void sharded_lock_widen(sharded_lock *lock, unsigned shard)
{
    lock_take(&lock->writer);
    if (lock->used <= shard)
        lock->used = shard + 1;
    lock_drop(&lock->writer);
}

void write_lock_take(sharded_lock *lock)
{
    lock_take(&lock->writer);
    for (unsigned shard = 0; shard < lock->used; shard++)
        lock_take(&lock->shards[shard].lock);
}

void write_lock_drop(sharded_lock *lock)
{
    for (unsigned shard = 0; shard < lock->used; shard++)
        lock_drop(&lock->shards[shard].lock);
    lock_drop(&lock->writer);
}

bool references_close(sharded_references *references)
{
    /* Each shard keeps the count above zero until its turn, so only the last turn can end it. */
    for (unsigned shard = 1; shard < SHARDS; shard++)
        (void)references_drop(references, shard);
    return references_drop(references, 0);
}
