/* A growing array. */
#pragma once

#include <covey/status.h>

/* All zero is empty. Its owner frees `items`. */
#define ARRAY(type)                                                                                \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

/* Appends a value, and gives a status. The value must not point into the items, which may move. */
#define ARRAY_ADD(array, ...)                                                                      \
    ((array)->count < (array)->capacity ||                                                         \
             array_grow(&(array)->items, &(array)->capacity, sizeof *(array)->items)               \
         ? ((array)->items[(array)->count] = __VA_ARGS__, (array)->count++, COVEY_OK)              \
         : COVEY_NO_MEMORY)

/* `items` is the address of the array's pointer. False, with covey_error() set, without memory. */
bool array_grow(void *items, size_t *capacity, size_t item_size);
