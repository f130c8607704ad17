/* The results that a relay has yet to pass back, and the reports that carry them. */
#pragma once

#include "actors/cast/subtotals.h"

/* Result indices, as in a wire.Report: the ranges rise, and do not touch. */
typedef struct {
    uint32_t first, end;
} index_range;

typedef ARRAY(index_range) range_set;

typedef struct {
    uint32_t index, type, length;
} gathered_reply;

/* All zero is empty. */
typedef struct {
    ARRAY(Wire__RankFailure *) failures;
    ARRAY(gathered_reply) replies;
    ARRAY(char *) types;
    ARRAY(uint8_t) data;
    range_set full, reached;
    subtotal_set subtotals;
    arena memory; /* for the failures and the types */
} gathered_results;

/* These copy what they are given, and fail only for memory. */
covey_status gather_failure(gathered_results *gathered, const Wire__RankFailure *failure);
covey_status gather_reply(gathered_results *gathered, uint32_t index, const message_view *reply);

/* Adds the indices from `first` up to `end` to `ranges`. */
covey_status gather_range(range_set *ranges, uint32_t first, uint32_t end);

/* The same for a report's list of ranges. */
covey_status gather_ranges(range_set *ranges, const uint32_t *pairs, size_t numbers);

bool gather_is_empty(const gathered_results *gathered);

/* A report and its payload, which point into `gathered`. */
Wire__Report gather_report(gathered_results *gathered, message_view *payload);

void gather_clear(gathered_results *gathered);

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
