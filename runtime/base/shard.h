/*
 * State that every thread uses is split into *shards*, each on a cache line of its own. A thread
 * works on one shard, so threads that share no actor or buffer write to no common memory. Threads
 * share a shard only when there are more than SHARDS of them, and any thread may touch any shard
 * under its lock, so a shard is never a matter of correctness.
 */
#pragma once

#include "base/status.h"
#include "base/thread.h"

#define SHARDS 128
#define CACHE_LINE 64

extern _Thread_local unsigned thread_shard_plus_one;

unsigned thread_shard_assign(void);

/* This thread's shard, which stays the same. */
static inline unsigned thread_shard(void)
{
    return LIKELY(thread_shard_plus_one) ? thread_shard_plus_one - 1 : thread_shard_assign();
}

/* No thread has had a shard from this one up. */
unsigned shards_used(void);

/* Zeroed memory for a struct that has shards. NULL if there is none. Freed with free(). */
void *sharded_calloc(size_t bytes);

/*
 * For a table that is read often and changed seldom. A reader locks its own shard, and a writer
 * locks all that have been read through. It is not recursive. All zero is unlocked.
 */
typedef struct {
    _Alignas(CACHE_LINE) small_lock writer;
    _Atomic unsigned used; /* the shards that a writer must lock; grows under `writer` */
    struct {
        _Alignas(CACHE_LINE) small_lock lock;
    } shards[SHARDS];
} sharded_lock;

void sharded_lock_widen(sharded_lock *lock, unsigned shard);

static inline void read_lock_take(sharded_lock *lock)
{
    unsigned shard = thread_shard();
    /* Acquires from sharded_lock_widen(), and so from the writers that skipped this shard. */
    if (UNLIKELY(shard >= atomic_load_explicit(&lock->used, memory_order_acquire)))
        sharded_lock_widen(lock, shard);
    lock_take(&lock->shards[shard].lock);
}

static inline void read_lock_drop(sharded_lock *lock)
{
    lock_drop(&lock->shards[thread_shard()].lock);
}

void write_lock_take(sharded_lock *lock);
void write_lock_drop(sharded_lock *lock);

/*
 * A count of references to something that every call or transfer points to. A reference is given
 * back to the shard that it was taken from. All zero is one reference, the creator's.
 *
 * Each shard that is not empty counts once in `total`. Until references_close(), each also holds a
 * reference of its own, so it never becomes empty and `total` is not touched. Both counts are
 * stored less what they start with.
 */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t total;
    struct {
        _Alignas(CACHE_LINE) _Atomic int64_t count;
    } shards[SHARDS];
} sharded_references;

/* The caller holds a reference already. */
static inline void references_take(sharded_references *references, unsigned shard)
{
    if (UNLIKELY(atomic_fetch_add(&references->shards[shard].count, 1) == -1))
        atomic_fetch_add(&references->total, 1);
}

/* True if that was the last. */
static inline bool references_drop(sharded_references *references, unsigned shard)
{
    return UNLIKELY(atomic_fetch_sub(&references->shards[shard].count, 1) == 0) &&
           atomic_fetch_sub(&references->total, 1) == 1 - SHARDS;
}

/* Drops the creator's reference. True if that was the last. */
bool references_close(sharded_references *references);
