/* A hash table from a 64-bit key to a non-NULL pointer. All zero is empty. Not thread-safe. */
#pragma once

#include <covey/status.h>

typedef struct {
    uint64_t key;
    void *value;
} map_entry;

typedef struct {
    map_entry *entries;
    size_t capacity, count;
} id_map;

/* The body must not add or remove keys. */
#define MAP_FOR_EACH(entry, map)                                                                   \
    for (map_entry * (entry) = map_next((map), NULL); (entry); (entry) = map_next((map), (entry)))

void *map_get(const id_map *map, uint64_t key);
covey_status map_put(id_map *map, uint64_t key, void *value);

/* Returns the value that the key had, or NULL. */
void *map_remove(id_map *map, uint64_t key);
map_entry *map_next(const id_map *map, map_entry *after);
void map_clear(id_map *map);
