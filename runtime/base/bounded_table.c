#include "base/bounded_table.h"

void bounded_init(bounded_table *table, size_t limit)
{
    *table = (bounded_table){.limit = limit};
    list_init(&table->retired);
}

covey_status bounded_put(bounded_table *table, uint64_t key, bounded_entry *entry)
{
    entry->key = key;
    list_init(&entry->retired);
    return map_put(&table->entries, key, entry);
}

void *bounded_retire(bounded_table *table, bounded_entry *entry)
{
    bounded_revive(table, entry);
    list_append(&table->retired, &entry->retired);
    if (++table->retired_count <= table->limit)
        return NULL;
    bounded_entry *oldest = bounded_oldest(table);
    bounded_remove(table, oldest);
    return oldest;
}

void bounded_revive(bounded_table *table, bounded_entry *entry)
{
    table->retired_count -= !list_empty(&entry->retired);
    list_remove(&entry->retired);
}

void bounded_remove(bounded_table *table, bounded_entry *entry)
{
    bounded_revive(table, entry);
    if (bounded_get(table, entry->key) == entry)
        (void)map_remove(&table->entries, entry->key);
}

void *bounded_oldest(const bounded_table *table)
{
    return table->retired_count ? CONTAINER_OF(table->retired.next, bounded_entry, retired) : NULL;
}

void bounded_clear(bounded_table *table, void (*release)(void *entry))
{
    for (bounded_entry *oldest; (oldest = bounded_oldest(table));) {
        bounded_remove(table, oldest);
        release(oldest);
    }
    MAP_FOR_EACH (live, &table->entries)
        release(live->value);
    map_clear(&table->entries);
}
