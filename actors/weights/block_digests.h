/* The digests (rdma/tensors/sweep.h) that a set's blocks should have, and those that they have. */
#pragma once

#include "rdma/tensors/sweep.h"

/* All zero is empty. The lists are by position in the set's `order`. */
typedef struct {
    const covey_tensors *set;
    uint64_t *expected, *actual;
    sweep *pass;
} block_digests;

/* Borrows the set, and makes room for the lists. Does nothing the second time. */
covey_status block_digests_init(block_digests *digests, const covey_tensors *set);
void block_digests_clear(block_digests *digests);

/* Fills in `actual` from the set's values as they are now. */
covey_status block_digests_take(block_digests *digests);

/* Advances `*position` to the next block whose two digests differ, and gives that block or NULL. */
const covey_block *block_digests_difference(const block_digests *digests, size_t *position);

/* Adds an item that digests all of `from`, and copies it into `to` if given. Skips an empty one. */
covey_status sweep_add_block(sweep *pass, const covey_block *from, const covey_block *to);

/* The error for a block of a kept offer that no longer has the published values. */
covey_status fail_changed_since_publish(const covey_block *block);
