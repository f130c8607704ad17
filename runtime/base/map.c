/* Linear probing, at most half full, with backward shifts in place of tombstones. */
#include "base/map.h"

#include "base/status.h"

#include <stdlib.h>

static size_t home_of(const id_map *map, uint64_t key)
{
    key = (key ^ key >> 32) * 0x9e3779b97f4a7c15U;
    return (key ^ key >> 32) & (map->capacity - 1);
}

static map_entry *probe(const id_map *map, uint64_t key)
{
    size_t at = home_of(map, key);
    while (map->entries[at].value && map->entries[at].key != key)
        at = (at + 1) & (map->capacity - 1);
    return &map->entries[at];
}

void *map_get(const id_map *map, uint64_t key)
{
    return map->count ? probe(map, key)->value : NULL;
}

static covey_status grow(id_map *map)
{
    id_map larger = {.capacity = map->capacity ? map->capacity * 2 : 8, .count = map->count};
    larger.entries = calloc(larger.capacity, sizeof *larger.entries);
    if (!larger.entries)
        return fail_no_memory();
    MAP_FOR_EACH (entry, map)
        *probe(&larger, entry->key) = *entry;
    free(map->entries);
    *map = larger;
    return COVEY_OK;
}

covey_status map_put(id_map *map, uint64_t key, void *value)
{
    if (map->count * 2 >= map->capacity && !map_get(map, key))
        COVEY_TRY(grow(map));
    map_entry *entry = probe(map, key);
    map->count += !entry->value;
    *entry = (map_entry){key, value};
    return COVEY_OK;
}

void *map_remove(id_map *map, uint64_t key)
{
    if (!map->count)
        return NULL;
    map_entry *entry = probe(map, key);
    void *value = entry->value;
    if (!value)
        return NULL;
    size_t mask = map->capacity - 1;
    size_t hole = (size_t)(entry - map->entries);
    for (size_t at = (hole + 1) & mask; map->entries[at].value; at = (at + 1) & mask) {
        if (((at - home_of(map, map->entries[at].key)) & mask) >= ((at - hole) & mask)) {
            map->entries[hole] = map->entries[at];
            hole = at;
        }
    }
    map->entries[hole].value = NULL;
    map->count--;
    return value;
}

map_entry *map_next(const id_map *map, map_entry *after)
{
    for (size_t at = after ? (size_t)(after - map->entries) + 1 : 0; at < map->capacity; at++) {
        if (map->entries[at].value)
            return &map->entries[at];
    }
    return NULL;
}

void map_clear(id_map *map)
{
    free(map->entries);
    *map = (id_map){0};
}
