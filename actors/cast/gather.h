/* The results that a relay has yet to pass back, and the reports that carry them. */
#pragma once

#include "actor/values.h"
#include "wire/job.pb-c.h"

/* An array that grows in an arena. */
typedef struct {
    void *items;
    size_t count, room;
} pile;

/* All zero is empty. */
typedef struct {
    pile failures, replies, types, data;
    pile full, reduced, reached; /* ranges of result indices: rising, and apart */
    values_total total;
    arena memory;
} gathered;

/* These copy what they are given, and fail only for memory. */
covey_status gather_failure(gathered *batch, const Wire__RankFailure *failure);
covey_status gather_reply(gathered *batch, uint32_t index, const message_view *reply);

/* Adds the indices from `first` up to `end` to `ranges`, which is one of the batch's. */
covey_status gather_range(gathered *batch, pile *ranges, uint32_t first, uint32_t end);

/* The same for a report's list of ranges. */
covey_status gather_ranges(gathered *batch, pile *ranges, const uint32_t *pairs, size_t numbers);

bool gather_is_empty(const gathered *batch);

/* A report and its payload, which point into the batch. */
Wire__Report gather_report(gathered *batch, message_view *payload);

void gather_clear(gathered *batch);

/* Refuses a report from the wire whose ranges or replies do not add up. */
covey_status report_check(const Wire__Report *report, const message_view *payload);

/* Set the first two, and zero the rest. */
typedef struct {
    const Wire__Report *report;
    const message_view *payload;
    size_t at, offset;
} reply_reader;

/* The report's next reply, borrowed. False after the last. */
bool reply_next(reply_reader *reader, uint32_t *index, message_view *reply);
