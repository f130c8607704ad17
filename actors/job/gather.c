#include "actors/job/gather.h"

#include <string.h>

static void *arena_copy(arena *memory, const void *bytes, size_t length)
{
    void *copy = arena_alloc(memory, length);
    return copy && length ? memcpy(copy, bytes, length) : copy;
}

/* Makes room for item `count` of an array that doubles in the arena. NULL if there is no memory. */
static void *array_grown(arena *memory, void *items, size_t count, size_t size)
{
    if (count && (count < 8 || count & (count - 1)))
        return items;
    void *grown = arena_alloc(memory, (count ? 2 * count : 8) * size);
    return grown && count ? memcpy(grown, items, count * size) : grown;
}

covey_status gather_result(gathered *batch, const Wire__Result *result)
{
    arena *memory = &batch->memory;
    Wire__Result **results =
        array_grown(memory, batch->results, batch->result_count, sizeof *results);
    Wire__Result *copy = results ? arena_copy(memory, result, sizeof *result) : NULL;
    if (!copy || !(copy->text = arena_copy(memory, result->text, strlen(result->text) + 1)) ||
        !(copy->data.data = arena_copy(memory, result->data.data, result->data.len)))
        return fail_no_memory();
    copy->base.n_unknown_fields = 0;
    if (result->death) {
        const char *tail = result->death->stderr_tail;
        if (!(copy->death = arena_copy(memory, result->death, sizeof *result->death)) ||
            !(copy->death->stderr_tail = arena_copy(memory, tail, strlen(tail) + 1)))
            return fail_no_memory();
        copy->death->base.n_unknown_fields = 0;
    }
    batch->results = results;
    batch->results[batch->result_count++] = copy;
    batch->bytes += sizeof *copy + result->data.len;
    return COVEY_OK;
}

static covey_status index_add(arena *memory, uint32_t **indices, size_t *count, uint32_t index)
{
    uint32_t *grown = array_grown(memory, *indices, *count, sizeof index);
    if (!grown)
        return fail_no_memory();
    *indices = grown;
    grown[(*count)++] = index;
    return COVEY_OK;
}

covey_status gather_full(gathered *batch, uint32_t index)
{
    return index_add(&batch->memory, &batch->full, &batch->full_count, index);
}

covey_status gather_reached(gathered *batch, uint32_t index)
{
    return index_add(&batch->memory, &batch->reached, &batch->reached_count, index);
}

covey_status gather_reduced(gathered *batch, const uint32_t *indices, size_t count)
{
    for (size_t i = 0; i < count; i++)
        COVEY_TRY(index_add(&batch->memory, &batch->reduced, &batch->reduced_count, indices[i]));
    return COVEY_OK;
}

Wire__Report gather_report(gathered *batch)
{
    Wire__Report report = WIRE__REPORT__INIT;
    report.results = batch->results;
    report.n_results = batch->result_count;
    report.full = batch->full;
    report.n_full = batch->full_count;
    report.reduced = batch->reduced;
    report.n_reduced = batch->reduced_count;
    report.reached = batch->reached;
    report.n_reached = batch->reached_count;
    report.total = batch->total.started ? &batch->total.values : NULL;
    return report;
}

void gather_clear(gathered *batch)
{
    values_clear(&batch->total);
    arena_clear(&batch->memory);
    *batch = (gathered){0};
}
