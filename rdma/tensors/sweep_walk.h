/* From a box of two blocks to the walk over it. */
#pragma once

#include "rdma/gpu/walk.h"
#include "rdma/tensors/sweep.h"

/* Checks the item, and makes its rows as few and as long as the strides allow. */
covey_status walk_make(const sweep_item *item, box_walk *walk);
