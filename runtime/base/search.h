/* Binary search. */
#pragma once

#include <stddef.h>

/*
 * The first `index` below `count` for which the expression `is_before` is false, or `count`. It
 * must be true for all the indices before some point, and false from there on.
 */
#define PARTITION_POINT(index, count, is_before)                                                   \
    __extension__({                                                                                \
        size_t search_low = 0, search_high = (count);                                              \
        while (search_low < search_high) {                                                         \
            size_t(index) = search_low + (search_high - search_low) / 2;                           \
            if (is_before)                                                                         \
                search_low = (index) + 1;                                                          \
            else                                                                                   \
                search_high = (index);                                                             \
        }                                                                                          \
        search_low;                                                                                \
    })
