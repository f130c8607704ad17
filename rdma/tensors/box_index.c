#include "rdma/tensors/box_index.h"

#include "base/search.h"
#include "base/status.h"

#include <stdlib.h>
#include <sys/param.h>

/* The dimension in which the fewest boxes cover an average coordinate. */
static uint32_t thinnest_dimension(size_t count, uint32_t dims, box_getter *box_at, const void *arg)
{
    double lengths[COVEY_MAX_DIMS] = {0};
    int64_t lowest[COVEY_MAX_DIMS] = {0}, highest[COVEY_MAX_DIMS] = {0};
    for (size_t i = 0; i < count; i++) {
        box area = box_at(arg, i);
        for (uint32_t d = 0; d < dims; d++) {
            lengths[d] += (double)area.shape[d];
            lowest[d] = i ? MIN(lowest[d], area.start[d]) : area.start[d];
            highest[d] = MAX(highest[d], area.start[d] + area.shape[d]);
        }
    }
    uint32_t best = 0;
    for (uint32_t d = 1; d < dims; d++)
        if (lengths[d] * (double)(highest[best] - lowest[best]) <
            lengths[best] * (double)(highest[d] - lowest[d]))
            best = d;
    return best;
}

static int by_start(const void *first_box, const void *second_box)
{
    const indexed_box *first = first_box, *second = second_box;
    if (first->start != second->start)
        return first->start < second->start ? -1 : 1;
    return (first->number > second->number) - (first->number < second->number);
}

covey_status box_index_create(size_t count, uint32_t dims, box_getter *box_at, const void *arg,
                              box_index *index)
{
    indexed_box *boxes = calloc(count + 1, sizeof *boxes);
    if (!boxes)
        return fail_no_memory();
    uint32_t along = thinnest_dimension(count, dims, box_at, arg);
    for (size_t i = 0; i < count; i++) {
        box area = box_at(arg, i);
        boxes[i] = dims ? (indexed_box){area.start[along], area.start[along] + area.shape[along], i}
                        : (indexed_box){0, 1, i};
    }
    qsort(boxes, count, sizeof *boxes, by_start);
    for (size_t i = 1; i < count; i++)
        boxes[i].reach = MAX(boxes[i].reach, boxes[i - 1].reach);
    *index = (box_index){boxes, count, dims, along};
    return COVEY_OK;
}

void box_index_find(const box_index *index, const box *area, size_t *first, size_t *end)
{
    int64_t start = index->dims ? area->start[index->along] : 0;
    int64_t stop = index->dims ? start + area->shape[index->along] : 1;
    size_t low = PARTITION_POINT(i, index->count, index->boxes[i].reach <= start);
    *first = low;
    while (low < index->count && index->boxes[low].start < stop)
        low++;
    *end = low;
}
