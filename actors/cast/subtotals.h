/*
 * A reduction whose result does not depend on the order in which replies arrive.
 *
 * Result indices are the leaves of a fixed binary tree: 0 pairs with 1, 2 with 3, then 0-1 with
 * 2-3, and so on. A *subtotal* is a whole subtree: a power of two of indices, from a multiple of
 * that. Whichever process first holds both halves of a subtree folds them, and a subtotal without
 * its other half travels on as it is. So every run makes the same additions, however the ranks are
 * spread over hosts and relays.
 */
#pragma once

#include "actor/values.h"
#include "base/array.h"
#include "wire/job.pb-c.h"

/* In the order of their indices, and all of one shape. All zero is empty. */
typedef ARRAY(Wire__Subtotal *) subtotal_set;

/* Whether one from the wire has values, and is a subtree. */
bool subtotal_is_sound(const Wire__Subtotal *subtotal);

/* These copy what they are given, and leave the set as it was on failure. */
covey_status subtotals_add(subtotal_set *set, covey_reduction reduction,
                           const Wire__Subtotal *more);
covey_status subtotals_add_reply(subtotal_set *set, covey_reduction reduction, uint32_t index,
                                 const message_view *reply);

/* Once every index is in: folds what is left, and lends the result. NULL if the set is empty. */
const Covey__Values *subtotals_finish(subtotal_set *set, covey_reduction reduction);

void subtotals_clear(subtotal_set *set);
