/*
 * Targets are sorted by address, and compared with those whose extents they reach. Most sets have
 * no overlap, and the work ends there. Otherwise each target that overlaps gets an *origin*: a hash
 * of where its bytes come from. Two targets with one origin write the same value to every byte that
 * they share.
 */
#include "rdma/tensors/overlap.h"

#include "base/status.h"
#include "rdma/tensors/set.h"

#include <stdlib.h>

/* Bounds the time. A block that reaches more than so many others is taken to overlap them. */
#define NEIGHBOURS_MOST 4096

typedef struct {
    size_t index; /* among the targets */
    uint64_t name_hash;
    uint64_t buffer, start, end; /* in bytes; local blocks are all in "buffer" 0, by address */
    bool repeats;                /* the block's strides may reach one element twice */
} extent;

typedef struct {
    extent extent;
    covey_block block;
    size_t source_count;
    uint64_t origin;
    /* Every source has this block's strides, and lies one distance away in one buffer. */
    bool is_shifted_copy;
    uint64_t shift; /* a hash of that buffer and distance */
} target;

/* ---- Geometry ---- */

/*
 * A block's dimensions as (count, stride) pairs in bits. The first pair is the bits of one element.
 */
typedef struct {
    uint64_t counts[COVEY_MAX_DIMS + 1], strides[COVEY_MAX_DIMS + 1];
    size_t count;
} repeats;

/* Narrowest stride first, without the dimensions of length 1. */
static repeats repeats_of(const covey_block *block)
{
    uint64_t bits = covey_dtype_bits(block->layout.dtype);
    repeats found = {{bits}, {1}, 1};
    placement place = block_placement(block, 0);
    for (uint32_t i = 0; i < block->layout.dims; i++) {
        if (block->layout.shape[i] == 1)
            continue;
        uint64_t stride = (uint64_t)place.strides[i] * bits;
        size_t at = found.count++;
        for (; at > 0 && found.strides[at - 1] > stride; at--) {
            found.strides[at] = found.strides[at - 1];
            found.counts[at] = found.counts[at - 1];
        }
        found.strides[at] = stride;
        found.counts[at] = (uint64_t)block->layout.shape[i];
    }
    return found;
}

static bool may_overlap_itself(const covey_block *block)
{
    repeats own = repeats_of(block);
    uint64_t reach = 1;
    for (size_t i = 0; i < own.count; i++) {
        if (own.strides[i] < reach)
            return true;
        reach += (own.counts[i] - 1) * own.strides[i];
    }
    return false;
}

/* How many bits of a row the block covers, when memory is seen as rows of `pitch` bits. */
static uint64_t width_in_rows(const repeats *own, uint64_t pitch)
{
    uint64_t width = 1;
    for (size_t i = 0; i < own->count; i++)
        width += (own->counts[i] - 1) * (own->strides[i] % pitch);
    return width;
}

/*
 * For blocks whose extents meet, of which `second` starts `distance` bytes later. Slices of one
 * matrix, such as its left and right columns, are apart if they take different columns at some
 * stride of theirs.
 */
static bool may_overlap(const covey_block *first, const covey_block *second, uint64_t distance)
{
    repeats both[] = {repeats_of(first), repeats_of(second)};
    for (const repeats *own = both; own < both + 2; own++) {
        for (size_t i = 0; i < own->count; i++) {
            uint64_t pitch = own->strides[i];
            if (!pitch)
                continue;
            uint64_t column = distance * 8 % pitch;
            if (width_in_rows(&both[0], pitch) <= column &&
                width_in_rows(&both[1], pitch) <= pitch - column)
                return false;
        }
    }
    return true;
}

static bool extent_reaches(const extent *first, const extent *second)
{
    return first->buffer == second->buffer && first->end > second->start;
}

static int compare_numbers(uint64_t first, uint64_t second)
{
    return (first > second) - (first < second);
}

static int by_address(const void *first_extent, const void *second_extent)
{
    const extent *first = first_extent, *second = second_extent;
    return compare_numbers(first->buffer, second->buffer)
               ?: compare_numbers(first->start, second->start)
                      ?: compare_numbers(first->name_hash, second->name_hash);
}

static int by_name(const void *first, const void *second)
{
    return compare_numbers(((const extent *)first)->name_hash, ((const extent *)second)->name_hash);
}

/* ---- Finding the targets that may overlap ---- */

/* Lists the wanted blocks by address. */
static covey_status list_extents(const overlap_request *request, extent *extents, size_t *count)
{
    for (size_t i = 0; i < request->targets->n_blocks; i++) {
        const Covey__Block *message = request->targets->blocks[i];
        covey_block block;
        uint64_t bytes;
        if (!request->is_wanted(request->arg, message->name))
            continue;
        COVEY_TRY(block_from_message(message, &block));
        COVEY_TRY(covey_layout_bytes(&block.layout, &bytes));
        if (!bytes)
            continue;
        uint64_t start = request->local ? (uintptr_t)request->local[i].data : message->offset;
        extents[(*count)++] = (extent){i,
                                       name_hash(message->name),
                                       request->local ? 0 : message->buffer,
                                       start,
                                       start + bytes,
                                       may_overlap_itself(&block)};
    }
    qsort(extents, *count, sizeof *extents, by_address);
    return COVEY_OK;
}

/* Keeps the extents that meet another or repeat their own elements. Returns how many. */
static size_t keep_suspects(extent *extents, size_t count)
{
    size_t kept = 0;
    extent furthest = {0}; /* of those before, in this buffer */
    for (size_t i = 0; i < count; i++) {
        extent next = extents[i];
        bool reached = extent_reaches(&furthest, &next);
        if (reached || (i + 1 < count && extent_reaches(&next, &extents[i + 1])) || next.repeats)
            extents[kept++] = next;
        if (!reached || next.end > furthest.end)
            furthest = next;
    }
    return kept;
}

/* ---- Origins ---- */

static void target_add_source(target *to, uint64_t source_buffer, const covey_block *source,
                              uint64_t offset)
{
    uint32_t dims = to->block.layout.dims, bits = covey_dtype_bits(source->layout.dtype);
    uint32_t to_bits = covey_dtype_bits(to->block.layout.dtype);
    box wanted = block_box(&to->block), held = block_box(source), shared;
    if (source->layout.dims != dims || !box_intersect(&wanted, &held, dims, &shared))
        return;
    placement here = block_placement(&to->block, 0), there = block_placement(source, 0);
    uint64_t to_bit = to->extent.start * 8, from_bit = offset * 8, shape = bits;
    bool same_strides = source->layout.dtype == to->block.layout.dtype;
    for (uint32_t i = 0; i < dims; i++) {
        to_bit += (uint64_t)(shared.start[i] - here.start[i]) * (uint64_t)here.strides[i] * to_bits;
        from_bit +=
            (uint64_t)(shared.start[i] - there.start[i]) * (uint64_t)there.strides[i] * bits;
        if (shared.shape[i] == 1)
            continue;
        same_strides &= here.strides[i] == there.strides[i];
        shape = hash_mix(shape ^ (uint64_t)shared.shape[i]);
        shape = hash_mix(hash_mix(shape ^ (uint64_t)here.strides[i]) ^ (uint64_t)there.strides[i]);
    }
    uint64_t shift = hash_mix(source_buffer ^ (from_bit - to_bit));
    to->is_shifted_copy =
        same_strides && (!to->source_count || (to->is_shifted_copy && to->shift == shift));
    to->shift = shift;
    to->origin += hash_mix(hash_mix(shift ^ to_bit) ^ shape);
    to->source_count++;
}

/* The targets are in order of name. */
static covey_status targets_add_source(target *targets, size_t count, size_t set,
                                       const Covey__Block *message)
{
    extent key = {.name_hash = name_hash(message->name)};
    target *named = bsearch(&key, targets, count, sizeof *targets, by_name);
    if (!named)
        return COVEY_OK;
    while (named > targets && by_name(named - 1, &key) == 0)
        named--;
    covey_block source;
    COVEY_TRY(block_from_message(message, &source));
    uint64_t buffer = hash_mix(hash_mix(set + 1) ^ message->buffer);
    for (; named < targets + count && by_name(named, &key) == 0; named++)
        target_add_source(named, buffer, &source, message->offset);
    return COVEY_OK;
}

static covey_status find_origins(const overlap_request *request, target *targets, size_t count)
{
    qsort(targets, count, sizeof *targets, by_name);
    for (size_t set = 0; set < request->source_count; set++)
        for (size_t i = 0; i < request->sources[set]->n_blocks; i++)
            COVEY_TRY(targets_add_source(targets, count, set, request->sources[set]->blocks[i]));
    qsort(targets, count, sizeof *targets, by_address);
    return COVEY_OK;
}

/* ---- Verdicts ---- */

static void judge_pair(const target *first, const target *second, block_overlap *overlaps)
{
    block_overlap *verdicts[] = {&overlaps[first->extent.index], &overlaps[second->extent.index]};
    if (*verdicts[1] == OVERLAP_TIED || !second->source_count)
        return;
    /* An origin hashes the addresses and shapes of both ends, so equal ones are the same moves. */
    if (first->origin == second->origin && first->extent.name_hash < second->extent.name_hash)
        *verdicts[1] = OVERLAP_TIED;
    else if (!(first->is_shifted_copy && second->is_shifted_copy &&
               first->shift == second->shift) &&
             may_overlap(&first->block, &second->block, second->extent.start - first->extent.start))
        *verdicts[0] = *verdicts[1] = OVERLAP_DOUBTFUL;
}

static void judge(const target *targets, size_t count, block_overlap *overlaps)
{
    for (const target *each = targets; each < targets + count; each++)
        if (each->extent.repeats && each->source_count && !each->is_shifted_copy)
            overlaps[each->extent.index] = OVERLAP_DOUBTFUL; /* its source does not repeat alike */
    const target *crowded = NULL; /* of those that reach too many, the one that reaches furthest */
    for (const target *first = targets; first < targets + count; first++) {
        if (!first->source_count || overlaps[first->extent.index] == OVERLAP_TIED)
            continue;
        size_t left = (size_t)(targets + count - first) - 1;
        if (left > NEIGHBOURS_MOST &&
            extent_reaches(&first->extent, &first[NEIGHBOURS_MOST + 1].extent) &&
            (!crowded || !extent_reaches(&crowded->extent, &first->extent) ||
             first->extent.end > crowded->extent.end))
            crowded = first;
        if (crowded && extent_reaches(&crowded->extent, &first->extent))
            overlaps[first->extent.index] = OVERLAP_DOUBTFUL;
        for (size_t i = 1; i <= left && i <= NEIGHBOURS_MOST; i++) {
            if (!extent_reaches(&first->extent, &first[i].extent))
                break;
            judge_pair(first, &first[i], overlaps);
        }
    }
}

static covey_status judge_suspects(const overlap_request *request, const extent *extents,
                                   size_t count, block_overlap *overlaps)
{
    target *targets = calloc(count, sizeof *targets);
    if (!targets)
        return fail_no_memory();
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < count && status == COVEY_OK; i++) {
        targets[i].extent = extents[i];
        status = block_from_message(request->targets->blocks[extents[i].index], &targets[i].block);
    }
    if (status == COVEY_OK)
        status = find_origins(request, targets, count);
    if (status == COVEY_OK)
        judge(targets, count, overlaps);
    free(targets);
    return status;
}

covey_status overlaps_find(const overlap_request *request, block_overlap *overlaps)
{
    extent *extents = calloc(request->targets->n_blocks + 1, sizeof *extents);
    if (!extents)
        return fail_no_memory();
    size_t count = 0;
    covey_status status = list_extents(request, extents, &count);
    if (status == COVEY_OK && (count = keep_suspects(extents, count)))
        status = judge_suspects(request, extents, count, overlaps);
    free(extents);
    return status;
}

/* ---- Sets of this process ---- */

static bool wants_all(void *arg, const char *name)
{
    (void)arg, (void)name;
    return true;
}

covey_status overlaps_in_set(const covey_tensors *tensors, block_overlap *overlaps)
{
    extent *extents = calloc(tensors->count + 1, sizeof *extents);
    if (!extents)
        return fail_no_memory();
    overlap_request request = {
        .targets = &tensors->description, .local = tensors->blocks, .is_wanted = wants_all};
    size_t count = 0;
    covey_status status = list_extents(&request, extents, &count);
    for (size_t i = 0; i < count && status == COVEY_OK; i++)
        if (extents[i].repeats)
            status =
                fail(COVEY_INVALID,
                     "the strides of tensor \"%s\" repeat its elements, so it cannot be filled",
                     NAME_TEXT(tensors->blocks[extents[i].index].name));
    count = status == COVEY_OK ? keep_suspects(extents, count) : 0;
    for (size_t i = 0; i < count; i++)
        overlaps[extents[i].index] = OVERLAP_DOUBTFUL;
    free(extents);
    return status;
}

/* The blocks of both sets are numbered as one list. */
static const covey_block *block_of_either(const covey_tensors *first, const covey_tensors *second,
                                          size_t index)
{
    return index < first->count ? &first->blocks[index] : &second->blocks[index - first->count];
}

covey_status sets_share_memory(const covey_tensors *first, const covey_tensors *second,
                               const covey_block **shared)
{
    size_t count = 0;
    extent *extents = calloc(first->count + second->count + 1, sizeof *extents);
    if (!extents)
        return fail_no_memory();
    for (size_t i = 0; i < first->count + second->count; i++) {
        const covey_block *block = block_of_either(first, second, i);
        uint64_t start = (uintptr_t)block->data, bytes;
        if (covey_layout_bytes(&block->layout, &bytes) == COVEY_OK && bytes)
            extents[count++] = (extent){.index = i, .start = start, .end = start + bytes};
    }
    qsort(extents, count, sizeof *extents, by_address);
    *shared = NULL;
    for (const extent *low = extents; low < extents + count && !*shared; low++) {
        for (const extent *high = low + 1; high < extents + count && extent_reaches(low, high);
             high++) {
            const covey_block *block = block_of_either(first, second, low->index);
            if ((low->index < first->count) != (high->index < first->count) &&
                may_overlap(block, block_of_either(first, second, high->index),
                            high->start - low->start))
                *shared = block;
        }
    }
    free(extents);
    return COVEY_OK;
}
