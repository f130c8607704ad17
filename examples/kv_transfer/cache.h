/* What the two services agree on. A cache is LAYERS arrays of pages. */
#pragma once

#include <stdint.h>

enum {
    LAYERS = 4,
    PAGE_WORDS = 2048,
    DECODE_PAGES = 256,
    REQUEST_PAGES = 8,
    LAYER_TAG = 1
};

typedef uint64_t Page[PAGE_WORDS];

/* The payload of a notification. */
typedef struct {
    uint64_t request, layer;
} LayerDone;

/* Stands in for keys and values: every word of a page says what wrote it. */
static inline uint64_t page_stamp(uint64_t request, uint64_t layer, uint64_t position)
{
    return (request * LAYERS + layer) * REQUEST_PAGES + position;
}

static inline void page_fill(Page page, uint64_t stamp)
{
    for (int i = 0; i < PAGE_WORDS; i++)
        page[i] = stamp;
}
