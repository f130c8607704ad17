/*
 * A publisher's readers want boxes of its blocks that overlap in any way. A sweep overwrites the
 * old values that it compares with, so it must visit each element once. Each block is therefore cut
 * along the edges of all its boxes, into *cells*. A cell is one item of the sweep, and each box is
 * a list of whole cells.
 */
#pragma once

#include "base/array.h"
#include "rdma/tensors/sweep.h"

/* Requests for the same `block` and dtype share cells, which store and record if any asks to. */
typedef struct {
    uint32_t block;
    sweep_item item;
} cell_request;

/* All zero is empty. Request i has the items from `items[starts[i]]` to `items[starts[i + 1]]`. */
typedef struct {
    sweep *pass;
    size_t *starts;
    ARRAY(uint32_t) items;
} cell_sweep;

covey_status cell_sweep_create(const cell_request *requests, size_t count, cell_sweep *made);
void cell_sweep_clear(cell_sweep *cells);
