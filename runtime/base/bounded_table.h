/*
 * A table that remembers what has ended, but only so much of it. An entry stays while it is live.
 * Once retired, it stays until `limit` others have been retired after it. Not thread-safe.
 */
#pragma once

#include "base/list.h"
#include "base/map.h"

/* The first member of whatever the table holds, so that the functions can return that. */
typedef struct {
    uint64_t key;
    list_node retired; /* alone while the entry is live */
} bounded_entry;

typedef struct {
    id_map entries;    /* for map_get() and MAP_FOR_EACH */
    list_node retired; /* oldest first */
    size_t retired_count, limit;
} bounded_table;

void bounded_init(bounded_table *table, size_t limit);

static inline void *bounded_get(const bounded_table *table, uint64_t key)
{
    return map_get(&table->entries, key);
}

/* Adds a live entry. One that had the key can no longer be found, but may be retired or removed. */
covey_status bounded_put(bounded_table *table, uint64_t key, bounded_entry *entry);

/* Makes it the newest retired entry. Returns the one that this pushed out, to be freed, or NULL. */
void *bounded_retire(bounded_table *table, bounded_entry *entry);

/* Makes it live again, if it was retired. */
void bounded_revive(bounded_table *table, bounded_entry *entry);

void bounded_remove(bounded_table *table, bounded_entry *entry);

/* The entry that was retired first, or NULL. */
void *bounded_oldest(const bounded_table *table);

/* Empties the table, and gives `release` each entry that is retired or can be found. */
void bounded_clear(bounded_table *table, void (*release)(void *entry));
