/* Folding covey.Values messages, for accumulating ports and reductions. */
#pragma once

#include "actor/envelope.h"

/* All zero is empty. */
typedef struct {
    bool started;
    Covey__Values values;
} values_total;

covey_status reduction_check(covey_reduction reduction);

/* Fails unless both have as many integers, and as many reals. */
covey_status values_check_alike(const Covey__Values *values, const Covey__Values *more);

/* Leaves the total as it was on failure. Integers wrap; a NaN stays. */
covey_status values_fold(values_total *total, covey_reduction reduction, const Covey__Values *more);

/* The same for a message that should be a covey.Values. */
covey_status values_fold_view(values_total *total, covey_reduction reduction,
                              const message_view *content);

void values_clear(values_total *total);
