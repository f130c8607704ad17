#include "actor/values.h"

#include <math.h>
#include <string.h>

covey_status reduction_check(covey_reduction reduction)
{
    if (reduction < COVEY_SUM || reduction > COVEY_MAX)
        return fail(COVEY_INVALID, "%d is not COVEY_SUM, COVEY_MIN or COVEY_MAX", reduction);
    return COVEY_OK;
}

static covey_status values_start(values_total *total, const Covey__Values *first)
{
    Covey__Values *values = &total->values;
    covey__values__init(values);
    values->integers = calloc(first->n_integers + 1, sizeof *values->integers);
    values->reals = calloc(first->n_reals + 1, sizeof *values->reals);
    if (!values->integers || !values->reals) {
        values_clear(total);
        return fail_no_memory();
    }
    for (; values->n_integers < first->n_integers; values->n_integers++)
        values->integers[values->n_integers] = first->integers[values->n_integers];
    for (; values->n_reals < first->n_reals; values->n_reals++)
        values->reals[values->n_reals] = first->reals[values->n_reals];
    total->started = true;
    return COVEY_OK;
}

covey_status values_check_alike(const Covey__Values *values, const Covey__Values *more)
{
    if (more->n_integers != values->n_integers || more->n_reals != values->n_reals)
        return fail(COVEY_INVALID, "cannot fold %zu integers and %zu reals into %zu and %zu",
                    more->n_integers, more->n_reals, values->n_integers, values->n_reals);
    return COVEY_OK;
}

covey_status values_fold(values_total *total, covey_reduction reduction, const Covey__Values *more)
{
    if (!total->started)
        return values_start(total, more);
    Covey__Values *values = &total->values;
    COVEY_TRY(values_check_alike(values, more));
    for (size_t i = 0; i < more->n_integers; i++) {
        int64_t *kept = &values->integers[i], next = more->integers[i];
        if (reduction == COVEY_SUM)
            *kept = (int64_t)((uint64_t)*kept + (uint64_t)next);
        else if (reduction == COVEY_MIN ? next < *kept : next > *kept)
            *kept = next;
    }
    for (size_t i = 0; i < more->n_reals; i++) {
        double *kept = &values->reals[i], next = more->reals[i];
        if (reduction == COVEY_SUM)
            *kept += next;
        else if (isnan(next) || (reduction == COVEY_MIN ? next < *kept : next > *kept))
            *kept = next;
    }
    return COVEY_OK;
}

covey_status values_fold_view(values_total *total, covey_reduction reduction,
                              const message_view *content)
{
    const char *type = content->type && *content->type ? content->type : "empty message";
    if (strcmp(type, covey__values__descriptor.name) != 0)
        return fail(COVEY_INVALID, "only covey.Values can be folded, and this is a %s", type);
    uint64_t space[128];
    arena memory = ARENA_ON(space);
    const Covey__Values *more;
    covey_status status =
        decode_message(&covey__values__descriptor, content->data, content->length, &memory, &more);
    if (status == COVEY_OK)
        status = values_fold(total, reduction, more);
    arena_clear(&memory);
    return status;
}

void values_clear(values_total *total)
{
    free(total->values.integers);
    free(total->values.reals);
    *total = (values_total){0};
}
