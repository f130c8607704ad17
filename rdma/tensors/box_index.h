/*
 * Finds, among many boxes of one tensor, those that may meet another box. They are sorted along the
 * one dimension in which they overlap least, so a search takes time in proportion to the boxes that
 * share its stretch of that dimension.
 */
#pragma once

#include "rdma/tensors/geometry.h"

typedef struct {
    int64_t start;
    int64_t reach; /* the furthest end of this box and all those before it */
    size_t number;
} indexed_box;

/* Free `boxes` when done. */
typedef struct {
    indexed_box *boxes;
    size_t count;
    uint32_t dims, along;
} box_index;

typedef box box_getter(const void *arg, size_t number);

covey_status box_index_create(size_t count, uint32_t dims, box_getter *box_at, const void *arg,
                              box_index *index);

/* Every box that meets `area` is among `boxes[*first]` to `boxes[*end - 1]`. */
void box_index_find(const box_index *index, const box *area, size_t *first, size_t *end);
