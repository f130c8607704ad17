#include "actors/weights/cells.h"

#include "base/map.h"
#include "base/search.h"
#include "base/status.h"
#include "rdma/tensors/set.h"

#include <stdlib.h>

/* Layouts that cross, such as single rows against single columns, make very many. */
#define CELLS_MOST ((size_t)1 << 23)

typedef struct {
    uint32_t block, dimension;
    int64_t at;
} cut;

typedef struct {
    ARRAY(cut) cuts; /* sorted */
    ARRAY(sweep_item) cells;
    id_map numbers; /* a cell's hash, to its number plus 1 */
    cell_sweep *made;
} cutter;

static int cut_compare(const void *first_cut, const void *second_cut)
{
    const cut *first = first_cut, *second = second_cut;
    if (first->block != second->block)
        return first->block < second->block ? -1 : 1;
    if (first->dimension != second->dimension)
        return first->dimension < second->dimension ? -1 : 1;
    return (first->at > second->at) - (first->at < second->at);
}

/* Lists the request's edges, but for those of the block itself. */
static covey_status add_cuts(cutter *self, const cell_request *request)
{
    const covey_block *block = request->item.from;
    const box *area = &request->item.area;
    for (uint32_t i = 0; i < block->layout.dims; i++) {
        int64_t end = area->start[i] + area->shape[i];
        if (area->start[i] > block->start[i])
            COVEY_TRY(ARRAY_ADD(&self->cuts, (cut){request->block, i, area->start[i]}));
        if (end < block->start[i] + block->layout.shape[i])
            COVEY_TRY(ARRAY_ADD(&self->cuts, (cut){request->block, i, end}));
    }
    return COVEY_OK;
}

/* The first cut after `after` in its block and dimension, or `end` if that is nearer. */
static int64_t next_cut(const cutter *self, cut after, int64_t end)
{
    size_t low =
        PARTITION_POINT(i, self->cuts.count, cut_compare(&self->cuts.items[i], &after) <= 0);
    if (low == self->cuts.count)
        return end;
    const cut *next = &self->cuts.items[low];
    bool same_line = next->block == after.block && next->dimension == after.dimension;
    return same_line && next->at < end ? next->at : end;
}

static covey_status add_cell(cutter *self, uint32_t block, const sweep_item *cell)
{
    uint64_t hash = hash_mix((uint64_t)block << 32 | (uint32_t)cell->dtype);
    for (uint32_t i = 0; i < cell->from->layout.dims; i++)
        hash = hash_mix(hash + 1) ^ (uint64_t)cell->area.start[i];
    if (self->made->items.count == CELLS_MOST)
        return fail(COVEY_LIMIT,
                    "the subscribers' layouts cut the weights into more than %zu parts",
                    CELLS_MOST);
    size_t number = (uintptr_t)map_get(&self->numbers, hash);
    if (!number) {
        COVEY_TRY(ARRAY_ADD(&self->cells, *cell));
        number = self->cells.count;
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        COVEY_TRY(map_put(&self->numbers, hash, (void *)(uintptr_t)number));
    }
    sweep_item *shared = &self->cells.items[number - 1];
    shared->to = shared->to ? shared->to : cell->to;
    shared->records |= cell->records;
    return ARRAY_ADD(&self->made->items, (uint32_t)(number - 1));
}

/* Cuts `part`, which is a cell in the dimensions before `dimension`, along the others. */
static covey_status add_cells(cutter *self, uint32_t block, sweep_item *part, uint32_t dimension)
{
    if (dimension == part->from->layout.dims)
        return add_cell(self, block, part);
    int64_t start = part->area.start[dimension], end = start + part->area.shape[dimension];
    for (int64_t at = start, next; at < end; at = next) {
        next = next_cut(self, (cut){block, dimension, at}, end);
        part->area.start[dimension] = at;
        part->area.shape[dimension] = next - at;
        COVEY_TRY(add_cells(self, block, part, dimension + 1));
    }
    part->area.start[dimension] = start;
    part->area.shape[dimension] = end - start;
    return COVEY_OK;
}

static covey_status build(cutter *self, const cell_request *requests, size_t count)
{
    cell_sweep *made = self->made;
    if (!(made->starts = calloc(count + 1, sizeof *made->starts)))
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        COVEY_TRY(add_cuts(self, &requests[i]));
    if (self->cuts.count)
        qsort(self->cuts.items, self->cuts.count, sizeof(cut), cut_compare);
    for (size_t i = 0; i < count; i++) {
        sweep_item part = requests[i].item;
        COVEY_TRY(add_cells(self, requests[i].block, &part, 0));
        made->starts[i + 1] = made->items.count;
    }
    COVEY_TRY(sweep_create(&made->pass));
    for (size_t i = 0; i < self->cells.count; i++)
        COVEY_TRY(sweep_add(made->pass, &self->cells.items[i]));
    return COVEY_OK;
}

covey_status cell_sweep_create(const cell_request *requests, size_t count, cell_sweep *made)
{
    *made = (cell_sweep){0};
    cutter self = {.made = made};
    covey_status status = build(&self, requests, count);
    free(self.cuts.items);
    free(self.cells.items);
    map_clear(&self.numbers);
    if (status != COVEY_OK)
        cell_sweep_clear(made);
    return status;
}

void cell_sweep_clear(cell_sweep *cells)
{
    sweep_destroy(cells->pass);
    free(cells->starts);
    free(cells->items.items);
    *cells = (cell_sweep){0};
}
