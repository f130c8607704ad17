/* An intrusive pairing heap: adding cannot fail, and any node can be removed. Least key on top. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct heap_node {
    int64_t key;
    struct heap_node *child, *sibling;
    struct heap_node *previous; /* the left sibling, or else the parent; NULL on top and outside */
} heap_node;

void heap_add(heap_node **top, heap_node *node);

/* Returns false if the node, which must be zeroed before its first use, is not in the heap. */
bool heap_remove(heap_node **top, heap_node *node);
