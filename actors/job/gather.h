/* The results that a relay has yet to pass back. All zero is empty. */
#pragma once

#include "actor/values.h"
#include "wire/job.pb-c.h"

typedef struct {
    Wire__Result **results;
    uint32_t *full, *reduced, *reached;
    size_t result_count, full_count, reduced_count, reached_count;
    size_t bytes;
    values_total total;
    arena memory;
} gathered;

/* These copy what they are given, and fail only for memory. */
covey_status gather_result(gathered *batch, const Wire__Result *result);
covey_status gather_full(gathered *batch, uint32_t index);
covey_status gather_reached(gathered *batch, uint32_t index);
covey_status gather_reduced(gathered *batch, const uint32_t *indices, size_t count);

/* A report that points into the batch. */
Wire__Report gather_report(gathered *batch);

void gather_clear(gathered *batch);
