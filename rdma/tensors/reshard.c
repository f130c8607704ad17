/*
 * Each local block is cut into slabs, so that buckets are of even size, and each slab is covered
 * with the others' blocks of that name. Blocks that offer the same box are replicas, of which one
 * serves. Offers are taken in order of position, which keeps the uncovered remainder to a few
 * boxes, so the work is in proportion to the number of offers.
 */
#include "rdma/tensors/reshard.h"

#include "base/array.h"
#include "base/future.h"
#include "base/status.h"
#include "rdma/tensors/box_index.h"
#include "rdma/tensors/overlap.h"
#include "rdma/tensors/set.h"

#include <stdlib.h>
#include <string.h>

/* Enough for a chain of relays to overlap its steps, yet each large enough to be worth a run. */
#define BUCKETS_WANTED 256
#define BUCKET_LEAST_BYTES ((uint64_t)1 << 20)

/* With more local blocks of one name, an index of the others' blocks is quicker than a scan. */
#define SCANS_MOST 8

/*
 * The others' blocks of one name. There may be half a million in all, so they are packed, and read
 * in order: for each, its other, its number there, its buffer and its offset, then start, length
 * and stride by dimension.
 */
#define HEAD_NUMBERS 4

typedef struct {
    ARRAY(int64_t) numbers;
    bool skipped; /* the request names other tensors */
    bool found;   /* the others have it, if only tied to another tensor and so not listed */
} named_blocks;

/* The part of one of those blocks that lies inside the local block being planned. */
typedef struct {
    box area; /* zero past the tensor's dimensions */
    placement place;
    const covey_handle *handle;
    size_t other, block;
} offer;

typedef ARRAY(box) box_array;

typedef struct {
    const covey_tensors *local;
    const reshard_request *request;
    arena memory;
    named_blocks *named;     /* by the first position of the name in the local set */
    covey_handle **handles;  /* by other, then by buffer */
    uint64_t *loads;         /* bytes, by other */
    block_overlap *overlaps; /* by local block, in a read */

    /* Of the name being planned. `index` is all zero unless it has many local blocks. */
    const named_blocks *list;
    uint32_t dims;
    box_index index;

    ARRAY(offer) offers;
    box_array uncovered, scratch;

    ARRAY(covey_range) ranges;
    ARRAY(uint32_t) buckets;
    bool doubtful;
    uint64_t bytes, bucket_bytes, bucket_filled;
} resharder;

/* ---- Offers ---- */

static covey_status index_block(resharder *self, size_t other, size_t number, bool tied)
{
    const Covey__Block *message = self->request->others[other]->blocks[number];
    size_t position = tensors_position(self->local, message->name);
    named_blocks *list = &self->named[position];
    if (position == self->local->count || list->skipped)
        return COVEY_OK;
    covey_block theirs;
    COVEY_TRY(block_from_message(message, &theirs));
    const covey_block *ours = self->local->order[position].block;
    if (self->request->only_pieces)
        theirs.layout.dtype = ours->layout.dtype;
    COVEY_TRY(block_match(ours, &theirs, self->request->where));
    list->found = true;
    if (tied)
        return COVEY_OK;
    placement place = block_placement(&theirs, message->offset);
    COVEY_TRY(ARRAY_ADD(&list->numbers, (int64_t)other));
    COVEY_TRY(ARRAY_ADD(&list->numbers, (int64_t)number));
    COVEY_TRY(ARRAY_ADD(&list->numbers, message->buffer));
    COVEY_TRY(ARRAY_ADD(&list->numbers, (int64_t)place.offset));
    for (uint32_t i = 0; i < theirs.layout.dims; i++) {
        COVEY_TRY(ARRAY_ADD(&list->numbers, theirs.start[i]));
        COVEY_TRY(ARRAY_ADD(&list->numbers, theirs.layout.shape[i]));
        COVEY_TRY(ARRAY_ADD(&list->numbers, place.strides[i]));
    }
    return COVEY_OK;
}

static bool is_wanted(void *arg, const char *name)
{
    const resharder *self = arg;
    size_t position = tensors_position(self->local, name);
    return position < self->local->count && !self->named[position].skipped;
}

/* `local` is NULL unless the targets are the local set's blocks. */
static covey_status find_overlaps(resharder *self, const Covey__Tensors *targets,
                                  const covey_block *local, block_overlap **overlaps)
{
    const Covey__Tensors *own = &self->local->description;
    overlap_request request = {.targets = targets,
                               .local = local,
                               .sources = local ? self->request->others : &own,
                               .source_count = local ? self->request->other_count : 1,
                               .is_wanted = is_wanted,
                               .arg = self};
    if (!(*overlaps = arena_array(&self->memory, targets->n_blocks, sizeof **overlaps)))
        return fail_no_memory();
    COVEY_TRY(overlaps_find(&request, *overlaps));
    for (size_t i = 0; i < targets->n_blocks && !self->doubtful; i++) {
        self->doubtful = (*overlaps)[i] == OVERLAP_DOUBTFUL;
        if (self->doubtful && !self->request->compares)
            return fail(COVEY_INVALID,
                        "tensor \"%s\" shares memory with other elements %s, but their sources do "
                        "not: give it memory of its own, or leave it out with `names`",
                        NAME_TEXT(targets->blocks[i]->name), local ? "here" : self->request->where);
    }
    return COVEY_OK;
}

static covey_status index_other(resharder *self, size_t other)
{
    const Covey__Tensors *set = self->request->others[other];
    if (!(self->handles[other] = arena_array(&self->memory, set->n_buffers, sizeof(covey_handle))))
        return fail_no_memory();
    for (size_t i = 0; i < set->n_buffers; i++)
        COVEY_TRY(covey_handle_from_message(set->buffers[i], &self->handles[other][i]));
    block_overlap *overlaps = NULL;
    if (self->request->direction == COVEY_WRITE)
        COVEY_TRY(find_overlaps(self, set, NULL, &overlaps));
    for (size_t i = 0; i < set->n_blocks; i++)
        COVEY_TRY(index_block(self, other, i, overlaps && overlaps[i] == OVERLAP_TIED));
    return COVEY_OK;
}

static int box_order(const void *first_offer, const void *second_offer)
{
    const box *first = &((const offer *)first_offer)->area;
    const box *second = &((const offer *)second_offer)->area;
    for (size_t i = 0; i < COVEY_MAX_DIMS; i++)
        if (first->start[i] != second->start[i])
            return first->start[i] < second->start[i] ? -1 : 1;
    return memcmp(first->shape, second->shape, sizeof first->shape);
}

static size_t listed_count(const resharder *self)
{
    return self->list->numbers.count / (HEAD_NUMBERS + 3 * self->dims);
}

static const int64_t *listed_numbers(const resharder *self, size_t number)
{
    return &self->list->numbers.items[number * (HEAD_NUMBERS + 3 * self->dims)];
}

static void listed_read(const int64_t *numbers, uint32_t dims, box *held)
{
    for (uint32_t i = 0; i < dims; i++) {
        held->start[i] = numbers[HEAD_NUMBERS + 3 * i];
        held->shape[i] = numbers[HEAD_NUMBERS + 3 * i + 1];
    }
}

static box listed_box(const void *arg, size_t number)
{
    const resharder *self = arg;
    box held = {0};
    listed_read(listed_numbers(self, number), self->dims, &held);
    return held;
}

static covey_status gather_offers(resharder *self, const covey_block *block)
{
    box wanted = block_box(block), held;
    bool ordered = true;
    offer next = {0};
    self->offers.count = 0;
    size_t at = 0, end = listed_count(self);
    if (self->index.boxes)
        box_index_find(&self->index, &wanted, &at, &end);
    for (; at < end; at++) {
        const int64_t *numbers =
            listed_numbers(self, self->index.boxes ? self->index.boxes[at].number : at);
        listed_read(numbers, self->dims, &held);
        if (!box_intersect(&wanted, &held, self->dims, &next.area))
            continue;
        for (uint32_t i = 0; i < self->dims; i++) {
            next.place.start[i] = held.start[i];
            next.place.strides[i] = numbers[HEAD_NUMBERS + 3 * i + 2];
        }
        next.other = (size_t)numbers[0];
        next.block = (size_t)numbers[1];
        if ((size_t)numbers[2] >= self->request->others[next.other]->n_buffers)
            return fail(COVEY_INVALID, "tensor \"%s\" has no buffer %s", NAME_TEXT(block->name),
                        self->request->where);
        next.handle = &self->handles[next.other][numbers[2]];
        next.place.offset = (uint64_t)numbers[3];
        COVEY_TRY(ARRAY_ADD(&self->offers, next));
        const offer *last = &self->offers.items[self->offers.count - 1];
        ordered = ordered && (self->offers.count == 1 || box_order(last - 1, last) <= 0);
    }
    if (!ordered)
        qsort(self->offers.items, self->offers.count, sizeof(offer), box_order);
    return COVEY_OK;
}

/* Ties go by the set's layout_hash, so that the ranks of a group do not all start on one replica.
 */
static const offer *least_loaded(const resharder *self, const offer *replicas, size_t count)
{
    size_t first = self->local->layout_hash % count;
    const offer *best = &replicas[first];
    for (size_t i = 1; i < count; i++) {
        const offer *next = &replicas[(first + i) % count];
        if (self->loads[next->other] < self->loads[best->other])
            best = next;
    }
    return best;
}

/*
 * Small replicas may differ from rank to rank, as batch norm's statistics do. Taking them all from
 * the first rank gives a state that one trainer really had, and spreading them would gain little.
 */
#define SPREAD_LEAST_BYTES (256 << 10)

static const offer *choose_replica(const resharder *self, const covey_block *block,
                                   const offer *replicas, size_t count)
{
    if (count > 1 && block_bytes(block) >= SPREAD_LEAST_BYTES)
        return least_loaded(self, replicas, count);
    const offer *first = replicas;
    for (size_t i = 1; i < count; i++)
        first = replicas[i].other < first->other ? &replicas[i] : first;
    return first;
}

/* ---- Covering ---- */

static covey_status add_range(resharder *self, const covey_block *block, const placement *place,
                              const box *area, const offer *from)
{
    row_pattern rows;
    COVEY_TRY(box_rows(block, area, place, &from->place, &rows));
    covey_range range = {.local = {block->buffer, rows.local, rows.bytes, 0},
                         .remote = from->handle,
                         .offset = rows.remote,
                         .stride_count = rows.stride_count};
    if (rows.stride_count) {
        size_t bytes = rows.stride_count * sizeof *rows.strides;
        covey_stride *strides = arena_alloc(&self->memory, bytes);
        if (!strides)
            return fail_no_memory();
        range.strides = memcpy(strides, rows.strides, bytes);
    }
    if (self->ranges.count == UINT32_MAX)
        return fail(COVEY_LIMIT, "the two layouts meet in too many pieces");
    return ARRAY_ADD(&self->ranges, range);
}

static covey_status add_piece(resharder *self, size_t position, const placement *place,
                              const box *area, const offer *from)
{
    const reshard_request *request = self->request;
    const covey_block *block = self->local->order[position].block;
    bool tied = self->overlaps && self->overlaps[block - self->local->blocks] == OVERLAP_TIED;
    if (request->on_piece)
        COVEY_TRY(request->on_piece(
            request->arg, &(reshard_piece){position, from->other, from->block, area, tied}));
    if (tied)
        return COVEY_OK;
    uint64_t bytes = box_bytes(area, block->layout.dims, block->layout.dtype);
    self->loads[from->other] += bytes;
    self->bytes += bytes;
    return request->only_pieces ? COVEY_OK : add_range(self, block, place, area, from);
}

static covey_status take_offer(resharder *self, size_t position, const placement *place,
                               const offer *replicas, size_t count)
{
    uint32_t dims = self->dims;
    box_array *left = &self->scratch;
    left->count = 0;
    for (size_t i = 0; i < self->uncovered.count; i++) {
        const box *area = &self->uncovered.items[i];
        box shared;
        if (!box_intersect(area, &replicas->area, dims, &shared)) {
            COVEY_TRY(ARRAY_ADD(left, *area));
            continue;
        }
        const covey_block *block = self->local->order[position].block;
        COVEY_TRY(add_piece(self, position, place, &shared,
                            choose_replica(self, block, replicas, count)));
        box parts[2 * COVEY_MAX_DIMS];
        for (size_t part = 0, end = box_remainder(*area, &shared, dims, parts); part < end; part++)
            COVEY_TRY(ARRAY_ADD(left, parts[part]));
    }
    box_array before = self->uncovered;
    self->uncovered = *left;
    *left = before;
    return COVEY_OK;
}

static covey_status cover_slab(resharder *self, size_t position, const box *slab)
{
    const covey_block *block = self->local->order[position].block;
    placement place = block_placement(block, block_offset(block));
    offer *offers = self->offers.items;
    self->uncovered.count = 0;
    COVEY_TRY(ARRAY_ADD(&self->uncovered, *slab));
    for (size_t i = 0, end = 0; i < self->offers.count && self->uncovered.count; i = end) {
        while (++end < self->offers.count && box_order(&offers[i], &offers[end]) == 0)
            continue;
        COVEY_TRY(take_offer(self, position, &place, &offers[i], end - i));
    }
    char text[SHAPE_TEXT_BYTES];
    if (self->uncovered.count && self->request->all)
        return fail(COVEY_NOT_FOUND, "tensor \"%s\" has a gap %s: none holds %s",
                    NAME_TEXT(block->name), self->request->where,
                    box_text(self->uncovered.items, block->layout.dims, text));
    return COVEY_OK;
}

/* A large block is cut along its first dimension that is longer than 1. */
static uint32_t cut_dimension(const covey_block *block)
{
    uint32_t cut = 0;
    while (cut + 1 < block->layout.dims && block->layout.shape[cut] == 1)
        cut++;
    return cut;
}

static covey_status add_slab(resharder *self, size_t position, const box *slab)
{
    const covey_block *block = self->local->order[position].block;
    if (self->bucket_filled >= self->bucket_bytes) {
        COVEY_TRY(ARRAY_ADD(&self->buckets, (uint32_t)self->ranges.count));
        self->bucket_filled = 0;
    }
    self->bucket_filled += box_bytes(slab, block->layout.dims, block->layout.dtype);
    return cover_slab(self, position, slab);
}

static covey_status plan_block(resharder *self, size_t position)
{
    const covey_block *block = self->local->order[position].block;
    COVEY_TRY(gather_offers(self, block));
    box slab = block_box(block);
    uint64_t slabs = block_bytes(block) / self->bucket_bytes;
    if (slabs < 2)
        return block->buffer ? add_slab(self, position, &slab) : COVEY_OK;
    uint32_t cut = cut_dimension(block);
    int64_t end = slab.start[cut] + slab.shape[cut];
    int64_t thickness = (slab.shape[cut] - 1) / (int64_t)slabs + 1;
    if (thickness > 8 || covey_dtype_bits(block->layout.dtype) < 8)
        thickness = (thickness + 7) / 8 * 8; /* eight of any element fill whole bytes */
    for (; slab.start[cut] < end; slab.start[cut] += thickness) {
        slab.shape[cut] = end - slab.start[cut] < thickness ? end - slab.start[cut] : thickness;
        COVEY_TRY(add_slab(self, position, &slab));
    }
    return COVEY_OK;
}

/* Plans the blocks from position `first` to `end` - 1, which are those of one name. */
static covey_status plan_name(resharder *self, size_t first, size_t end)
{
    self->list = &self->named[first];
    self->dims = self->local->order[first].block->layout.dims;
    if (end - first > SCANS_MOST)
        COVEY_TRY(box_index_create(listed_count(self), self->dims, listed_box, self, &self->index));
    covey_status status = COVEY_OK;
    for (size_t i = first; i < end && status == COVEY_OK; i++)
        status = plan_block(self, i);
    free(self->index.boxes);
    self->index = (box_index){0};
    return status;
}

/* ---- The whole set ---- */

static covey_status skip_unnamed(resharder *self)
{
    const covey_tensors *local = self->local;
    for (size_t i = 0; i < local->count; i++)
        self->named[i].skipped = true;
    for (size_t i = 0; i < self->request->name_count; i++) {
        size_t position = tensors_position(local, self->request->names[i]);
        if (position == local->count)
            return fail(COVEY_NOT_FOUND, "there is no tensor \"%s\" here",
                        NAME_TEXT(self->request->names[i]));
        self->named[position].skipped = false;
    }
    return COVEY_OK;
}

static covey_status plan_set(resharder *self)
{
    const covey_tensors *local = self->local;
    const reshard_request *request = self->request;
    self->named = arena_array(&self->memory, local->count, sizeof *self->named);
    self->handles = arena_array(&self->memory, request->other_count, sizeof *self->handles);
    self->loads = arena_array(&self->memory, request->other_count, sizeof *self->loads);
    if (!self->named || !self->handles || !self->loads)
        return fail_no_memory();
    if (request->name_count)
        COVEY_TRY(skip_unnamed(self));
    for (size_t other = 0; other < request->other_count; other++)
        COVEY_TRY(index_other(self, other));
    if (request->direction == COVEY_READ)
        COVEY_TRY(find_overlaps(self, &local->description, local->blocks, &self->overlaps));

    COVEY_TRY(ARRAY_ADD(&self->buckets, 0));
    for (size_t first = 0, end; first < local->count; first = end) {
        end = tensors_name_end(local, first);
        const named_blocks *list = &self->named[first];
        if (!list->found && !list->skipped && (request->all || request->name_count))
            return fail(COVEY_NOT_FOUND, "there is no tensor \"%s\" %s",
                        NAME_TEXT(local->order[first].block->name), request->where);
        COVEY_TRY(plan_name(self, first, end));
    }
    return ARRAY_ADD(&self->buckets, (uint32_t)self->ranges.count);
}

covey_status reshard_create(const covey_tensors *local, const reshard_request *request,
                            reshard *result)
{
    resharder self = {
        .local = local, .request = request, .bucket_bytes = local->bytes / BUCKETS_WANTED};
    if (self.bucket_bytes < BUCKET_LEAST_BYTES)
        self.bucket_bytes = BUCKET_LEAST_BYTES;
    covey_plan *made = NULL;
    covey_status status = plan_set(&self);
    for (size_t i = 0; self.named && i < local->count; i++)
        free(self.named[i].numbers.items);
    if (status == COVEY_OK && self.ranges.count)
        status = covey_plan_create(local->transport, request->direction, self.ranges.items,
                                   self.ranges.count, &made);
    reshard moves = {made, self.bytes, self.buckets.items, (uint32_t)self.buckets.count - 1,
                     self.doubtful};
    if (status == COVEY_OK)
        *result = moves;
    else
        reshard_clear(&moves);
    free(self.offers.items);
    free(self.uncovered.items);
    free(self.scratch.items);
    free(self.ranges.items);
    arena_clear(&self.memory);
    return status;
}

void reshard_clear(reshard *moves)
{
    covey_plan_destroy(moves->plan);
    free(moves->buckets);
    *moves = (reshard){0};
}

covey_future *reshard_run(const reshard *moves, uint32_t first, uint32_t end,
                          const covey_transfer_options *options)
{
    uint32_t start = moves->buckets[first], count = moves->buckets[end] - start;
    if (!count)
        return future_ended(COVEY_OK);
    if (count == moves->buckets[moves->bucket_count])
        return covey_plan_run(moves->plan, options);
    uint32_t *indices = calloc(count, sizeof *indices);
    if (!indices)
        return future_ended(fail_no_memory());
    for (uint32_t i = 0; i < count; i++)
        indices[i] = start + i;
    covey_future *run = covey_plan_run_some(moves->plan, indices, count, options);
    free(indices);
    return run;
}

const char *reshard_backend(const covey_future *run)
{
    for (size_t i = 0; i < covey_future_count(run); i++)
        if (covey_transfer_backend(run, i))
            return covey_transfer_backend(run, i);
    return "";
}
