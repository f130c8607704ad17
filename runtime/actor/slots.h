/* The table in which actors live. */
#pragma once

#include "actor/actor.h"

#define SLOT_CHUNK 4096
#define SLOT_CHUNKS 16384

typedef struct {
    list_node *first; /* linked through `next` */
    size_t count;
} slot_cache;

typedef struct {
    covey_ctx *_Atomic chunks[SLOT_CHUNKS];
    void *allocations[SLOT_CHUNKS];
    small_lock lock;
    slot_cache free;
    _Atomic uint32_t used; /* the slots below this have been handed out at some time */
} slot_table;

/*
 * A slot with a closed, empty gate of a new generation, whose inbox counts as scheduled. `cache` is
 * the calling worker's, or NULL.
 */
covey_status slots_take(slot_table *table, slot_cache *cache, covey_ctx **actor);
void slots_return(slot_table *table, slot_cache *cache, covey_ctx *actor);
void slots_free(slot_table *table);

/* The slot that `id` once named, or NULL. The gate says whether it still does. */
static inline covey_ctx *slot_of(slot_table *table, uint64_t id)
{
    uint32_t index = (uint32_t)id;
    if (UNLIKELY(index >= SLOT_CHUNK * SLOT_CHUNKS || !(id >> 32)))
        return NULL;
    covey_ctx *chunk =
        atomic_load_explicit(&table->chunks[index / SLOT_CHUNK], memory_order_acquire);
    return LIKELY(chunk) ? &chunk[index % SLOT_CHUNK] : NULL;
}
