#include "actors/cast/gather.h"

#include "actors/shape/view.h"

#include <string.h>

/* Only a relay that has lost its parent gathers this much, which must still fit in a frame. */
#define MOST_DATA_BYTES ((size_t)512 << 20)

/* A type is looked for among this many of the latest, and otherwise listed again. */
#define TYPES_SEARCHED 8

static void *arena_copy(arena *memory, const void *bytes, size_t length)
{
    void *copy = arena_alloc(memory, length);
    return copy ? memcpy(copy, bytes, length) : NULL;
}

covey_status gather_failure(gathered_results *gathered, const Wire__RankFailure *failure)
{
    arena *memory = &gathered->memory;
    Wire__RankFailure *copy = arena_copy(memory, failure, sizeof *failure);
    if (!copy || !(copy->cause = arena_text(memory, failure->cause)))
        return fail_no_memory();
    copy->base.n_unknown_fields = 0;
    if (failure->death) {
        if (!(copy->death = arena_copy(memory, failure->death, sizeof *failure->death)) ||
            !(copy->death->stderr_tail = arena_text(memory, failure->death->stderr_tail)))
            return fail_no_memory();
        copy->death->base.n_unknown_fields = 0;
    }
    return ARRAY_ADD(&gathered->failures, copy);
}

static covey_status type_number(gathered_results *gathered, const char *type, uint32_t *number)
{
    char **known = gathered->types.items;
    uint32_t count = (uint32_t)gathered->types.count;
    for (*number = count < TYPES_SEARCHED ? 0 : count - TYPES_SEARCHED; *number < count;
         ++*number) {
        if (strcmp(known[*number], type) == 0)
            return COVEY_OK;
    }
    char *copy = arena_text(&gathered->memory, type);
    return copy ? ARRAY_ADD(&gathered->types, copy) : fail_no_memory();
}

covey_status gather_reply(gathered_results *gathered, uint32_t index, const message_view *reply)
{
    size_t end = gathered->data.count + reply->length;
    if (end > MOST_DATA_BYTES)
        return fail_no_memory();
    if (end > gathered->data.capacity) {
        uint8_t *grown = realloc(gathered->data.items, 2 * end);
        if (!grown)
            return fail_no_memory();
        gathered->data.items = grown;
        gathered->data.capacity = 2 * end;
    }
    gathered_reply entry = {.index = index, .length = (uint32_t)reply->length};
    COVEY_TRY(type_number(gathered, reply->type ? reply->type : "", &entry.type));
    COVEY_TRY(ARRAY_ADD(&gathered->replies, entry));
    if (reply->length)
        message_view_write(reply, gathered->data.items + gathered->data.count);
    gathered->data.count = end;
    return COVEY_OK;
}

covey_status gather_range(range_set *ranges, uint32_t first, uint32_t end)
{
    if (first >= end || end > MESH_RANKS)
        return COVEY_OK;
    if (ranges->count == ranges->capacity &&
        !array_grow(&ranges->items, &ranges->capacity, sizeof(index_range)))
        return COVEY_NO_MEMORY;
    /* It takes the place of those that it touches, from `at` up to `after`. */
    index_range *all = ranges->items;
    size_t after = ranges->count;
    while (after && all[after - 1].first > end)
        after--;
    size_t at = after;
    while (at && all[at - 1].end >= first)
        at--;
    if (at < after) {
        first = all[at].first < first ? all[at].first : first;
        end = all[after - 1].end > end ? all[after - 1].end : end;
    }
    memmove(all + at + 1, all + after, (ranges->count - after) * sizeof *all);
    all[at] = (index_range){first, end};
    ranges->count = ranges->count + 1 - (after - at);
    return COVEY_OK;
}

covey_status gather_ranges(range_set *ranges, const uint32_t *pairs, size_t numbers)
{
    for (size_t at = 0; at + 2 <= numbers; at += 2)
        COVEY_TRY(gather_range(ranges, pairs[at], pairs[at + 1]));
    return COVEY_OK;
}

bool gather_is_empty(const gathered_results *gathered)
{
    return !gathered->failures.count && !gathered->replies.count && !gathered->full.count &&
           !gathered->subtotals.count && !gathered->reached.count;
}

Wire__Report gather_report(gathered_results *gathered, message_view *payload)
{
    Wire__Report report = WIRE__REPORT__INIT;
    report.failures = gathered->failures.items;
    report.n_failures = gathered->failures.count;
    report.replies = (uint32_t *)gathered->replies.items;
    report.n_replies = 3 * gathered->replies.count;
    report.types = gathered->types.items;
    report.n_types = gathered->types.count;
    report.full = (uint32_t *)gathered->full.items;
    report.n_full = 2 * gathered->full.count;
    report.subtotals = gathered->subtotals.items;
    report.n_subtotals = gathered->subtotals.count;
    report.reached = (uint32_t *)gathered->reached.items;
    report.n_reached = 2 * gathered->reached.count;
    *payload = (message_view){.data = gathered->data.items, .length = gathered->data.count};
    return report;
}

void gather_clear(gathered_results *gathered)
{
    void *arrays[] = {gathered->failures.items, gathered->replies.items, gathered->types.items,
                      gathered->data.items,     gathered->full.items,    gathered->reached.items};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        free(arrays[i]);
    subtotals_clear(&gathered->subtotals);
    arena_clear(&gathered->memory);
    *gathered = (gathered_results){0};
}

static bool ranges_are_sound(const uint32_t *pairs, size_t numbers)
{
    for (size_t at = 0; at < numbers; at++) {
        if (pairs[at] > MESH_RANKS || (at && pairs[at] <= pairs[at - 1]))
            return false;
    }
    return numbers % 2 == 0;
}

covey_status report_check(const Wire__Report *report, const message_view *payload)
{
    bool sound = report->n_replies % 3 == 0 && ranges_are_sound(report->full, report->n_full) &&
                 ranges_are_sound(report->reached, report->n_reached);
    for (size_t i = 0; sound && i < report->n_subtotals; i++)
        sound = subtotal_is_sound(report->subtotals[i]);
    uint64_t bytes = 0;
    for (size_t at = 0; sound && at < report->n_replies; at += 3) {
        sound = report->replies[at + 1] < report->n_types;
        bytes += report->replies[at + 2];
    }
    for (size_t i = 0; sound && i < report->n_types; i++)
        sound = strlen(report->types[i]) <= NAME_BYTES;
    return sound && bytes == payload->length ? COVEY_OK
                                             : fail(COVEY_CORRUPT, "a cast's report is malformed");
}

bool reply_next(reply_reader *reader, uint32_t *index, message_view *reply)
{
    const Wire__Report *report = reader->report;
    if (reader->at + 3 > report->n_replies)
        return false;
    const uint32_t *entry = report->replies + reader->at;
    *index = entry[0];
    *reply = *reader->payload;
    reply->type = report->types[entry[1]];
    reply->length = entry[2];
    if (reader->offset)
        reply->data += reader->offset;
    reader->at += 3;
    reader->offset += entry[2];
    return true;
}
