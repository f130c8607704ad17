#include "actor/slots.h"

#include "actor/mailbox.h"

#define CACHE_SLOTS ((size_t)64)

static void cache_push(slot_cache *cache, list_node *node)
{
    node->next = cache->first;
    cache->first = node;
    cache->count++;
}

static list_node *cache_pop(slot_cache *cache)
{
    list_node *node = cache->first;
    cache->first = node->next;
    cache->count--;
    return node;
}

/* Adds a slot that was never used to the free ones. */
static covey_status table_grow(slot_table *table)
{
    assert_locked(&table->lock);
    uint32_t index = atomic_load_explicit(&table->used, memory_order_relaxed);
    if (index == SLOT_CHUNK * SLOT_CHUNKS)
        return fail(COVEY_LIMIT, "a process may have %u actors at most", index);
    if (index % SLOT_CHUNK == 0) {
        void *memory = calloc(SLOT_CHUNK + 1, sizeof(covey_ctx));
        if (!memory)
            return fail_no_memory();
        table->allocations[index / SLOT_CHUNK] = memory;
        table->chunks[index / SLOT_CHUNK] =
            (covey_ctx *)((char *)memory + -(uintptr_t)memory % _Alignof(covey_ctx));
    }
    covey_ctx *actor = &table->chunks[index / SLOT_CHUNK][index % SLOT_CHUNK];
    actor->index = index;
    list_init(&actor->parked);
    atomic_store_explicit(&actor->inbox, INBOX_SCHEDULED, memory_order_relaxed);
    atomic_store_explicit(&actor->gate, GATE_GENERATION | GATE_CLOSED, memory_order_relaxed);
    cache_push(&table->free, &actor->queued);
    atomic_store_explicit(&table->used, index + 1, memory_order_release);
    return COVEY_OK;
}

covey_status slots_take(slot_table *table, slot_cache *cache, covey_ctx **actor)
{
    slot_cache single = {0};
    size_t wanted = cache ? CACHE_SLOTS : 1;
    cache = cache ? cache : &single;
    if (!cache->count) {
        covey_status status = COVEY_OK;
        lock_take(&table->lock);
        while (cache->count < wanted &&
               (table->free.count || (status = table_grow(table)) == COVEY_OK))
            cache_push(cache, cache_pop(&table->free));
        lock_drop(&table->lock);
        if (!cache->count)
            return status_never_ok(status);
    }
    *actor = CONTAINER_OF(cache_pop(cache), covey_ctx, queued);
    return COVEY_OK;
}

void slots_return(slot_table *table, slot_cache *cache, covey_ctx *actor)
{
    if (slot_present_id(actor) & MESH_ACTOR_BIT)
        return; /* its generations are used up, and an old reference must never match again */
    slot_cache single = {0};
    size_t kept = cache ? CACHE_SLOTS : 0;
    cache = cache ? cache : &single;
    cache_push(cache, &actor->queued);
    if (cache->count <= 2 * kept)
        return;
    lock_take(&table->lock);
    while (cache->count > kept)
        cache_push(&table->free, cache_pop(cache));
    lock_drop(&table->lock);
}

void slots_free(slot_table *table)
{
    for (size_t i = 0; i < SLOT_CHUNKS && table->allocations[i]; i++)
        free(table->allocations[i]);
}
