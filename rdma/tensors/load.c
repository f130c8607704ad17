/* Filling a set's blocks from a checkpoint. */
#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/tensors/overlap.h"
#include "rdma/tensors/resolve.h"
#include "rdma/tensors/set.h"
#include "rdma/tensors/sweep.h"
#include "rdma/tensors/values.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Rows that are less than a page apart cost the same pages either way, so they are read in bulk. */
#define NEAR_BYTES 4096
#define WINDOW_BYTES ((uint64_t)256 << 10)

/* ---- Progress ---- */

typedef struct {
    const char *path;
    uint64_t done, total;
    int64_t next; /* when to print */
    bool terminal, shown;
} progress;

static progress progress_start(const char *path, uint64_t total)
{
    const char *choice = setting_text(SETTING_PROGRESS);
    progress bar = {.path = path, .total = total, .terminal = isatty(STDERR_FILENO)};
    if (strcmp(choice, "on") != 0)
        bar.next = bar.terminal && strcmp(choice, "off") != 0 ? clock_after(COVEY_MILLISECONDS(200))
                                                              : COVEY_FOREVER;
    return bar;
}

static void progress_print(progress *bar, bool last)
{
    /* The end of the path, so that the line fits and can be rewritten. */
    size_t length = strlen(bar->path), hidden = length > 40 ? length - 37 : 0;
    (void)fprintf(stderr, "%sloading %s%s: %3.0f%% of %.0f MB%s", bar->terminal ? "\r" : "",
                  hidden ? "..." : "", NAME_TEXT(bar->path + hidden),
                  100 * (double)bar->done / (double)bar->total, (double)bar->total / 1e6,
                  last || !bar->terminal ? "\n" : "");
    bar->shown = true;
    bar->next = clock_after(bar->terminal ? COVEY_MILLISECONDS(100) : COVEY_SECONDS(2));
}

/* ---- Reading ---- */

/* The elements that a block of the set shares with an entry. */
typedef struct {
    const covey_block *block;
    const checkpoint_entry *entry;
    bool overlaps;   /* another block may be read over it */
    uint64_t digest; /* if so, of the values just after they were read */
} wanted_block;

typedef ARRAY(wanted_block) wanted_list;

/* Those elements as a block of their own in the set's memory, and where they lie in the file. */
static covey_status wanted_locate(const wanted_block *wanted, covey_block *part, placement *in_file)
{
    covey_block stored = entry_block(wanted->entry);
    box ours = block_box(wanted->block), theirs = block_box(&stored), shared = {0};
    (void)box_intersect(&ours, &theirs, stored.layout.dims, &shared);
    placement in_memory = block_placement(wanted->block, 0);
    *in_file = packed_alone(&stored);
    in_file->offset = wanted->entry->begin;
    row_pattern rows;
    COVEY_TRY(box_rows(wanted->block, &shared, &in_memory, in_file, &rows));
    *part = *wanted->block;
    part->data = (char *)part->data + rows.local;
    memcpy(part->start, shared.start, sizeof part->start);
    memcpy(part->layout.shape, shared.shape, sizeof part->layout.shape);
    memcpy(part->layout.strides, in_memory.strides, sizeof part->layout.strides);
    return COVEY_OK;
}

static covey_status wanted_digest(const wanted_block *wanted, uint64_t *digest)
{
    covey_block part;
    COVEY_TRY(wanted_locate(wanted, &part, &(placement){0}));
    sweep_item item = {.from = &part,
                       .dtype = part.layout.dtype,
                       .device = block_device(&part),
                       .area = block_box(&part)};
    return sweep_once(&item, digest);
}

typedef struct {
    int fd;
    char *window;
    uint64_t window_start, window_end;
    progress bar;
} file_reader;

/*
 * The end of the run of closely spaced rows that contains the row at `offset`, so that one read can
 * fetch them all; `offset` itself if the row stands alone.
 */
static uint64_t near_rows_end(const row_pattern *pattern, uint64_t offset)
{
    uint64_t in_group = offset - pattern->remote, span = pattern->bytes;
    size_t far = pattern->stride_count;
    for (; far && pattern->strides[far - 1].remote - span < NEAR_BYTES; far--)
        span += (pattern->strides[far - 1].count - 1) * pattern->strides[far - 1].remote;
    if (span == pattern->bytes || pattern->bytes >= NEAR_BYTES)
        return offset;
    for (size_t i = 0; i < far; i++)
        in_group %= pattern->strides[i].remote;
    return offset - in_group + span;
}

static covey_status read_row(value_stream *stream, void *row, uint64_t bytes, uint64_t offset)
{
    file_reader *reader = stream->arg;
    if (offset < reader->window_start || offset + bytes > reader->window_end) {
        if (clock_now() >= reader->bar.next)
            progress_print(&reader->bar, false);
        uint64_t span = near_rows_end(&stream->pattern, offset) - offset;
        if (!span) {
            reader->bar.done += bytes;
            return file_read(reader->fd, row, bytes, offset);
        }
        span = span < WINDOW_BYTES ? span : WINDOW_BYTES;
        COVEY_TRY(file_read(reader->fd, reader->window, span, offset));
        reader->window_start = offset;
        reader->window_end = offset + span;
    }
    memcpy(row, reader->window + (offset - reader->window_start), bytes);
    reader->bar.done += bytes;
    return COVEY_OK;
}

/* All of `wanted` are in one file. */
static covey_status read_file(value_stream *stream, wanted_block *wanted, size_t count)
{
    file_reader *reader = stream->arg;
    const checkpoint_file *file = wanted->entry->file;
    COVEY_TRY(file_open(file->path, &(struct stat){0}, &reader->fd));
    reader->window_start = reader->window_end = 0;
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < count && status == COVEY_OK; i++) {
        covey_block part;
        placement in_file;
        status = wanted_locate(&wanted[i], &part, &in_file);
        if (status == COVEY_OK)
            status = values_pass(stream, &part, &in_file);
        if (status == COVEY_OK && wanted[i].overlaps)
            status = wanted_digest(&wanted[i], &wanted[i].digest);
    }
    if (status == COVEY_OK)
        status = checkpoint_file_check(file, reader->fd);
    close(reader->fd);
    return status;
}

static int file_order(const void *first_wanted, const void *second_wanted)
{
    const checkpoint_entry *first = ((const wanted_block *)first_wanted)->entry;
    const checkpoint_entry *second = ((const wanted_block *)second_wanted)->entry;
    if (first->file != second->file)
        return strcmp(first->file->path, second->file->path);
    return (first->begin > second->begin) - (first->begin < second->begin);
}

static covey_status read_files(wanted_block *wanted, size_t count, uint64_t bytes, const char *path)
{
    file_reader reader = {.window = malloc(WINDOW_BYTES), .bar = progress_start(path, bytes)};
    if (!reader.window)
        return fail_no_memory();
    value_stream stream = {.inward = true, .row = read_row, .arg = &reader};
    qsort(wanted, count, sizeof *wanted, file_order);
    covey_status status = COVEY_OK;
    for (size_t i = 0, end = 0; i < count && status == COVEY_OK; i = end) {
        const checkpoint_file *file = wanted[i].entry->file;
        while (end < count && wanted[end].entry->file == file)
            end++;
        status = blame_file(file->path, read_file(&stream, &wanted[i], end - i));
    }
    if (reader.bar.shown)
        progress_print(&reader.bar, true);
    values_close(&stream);
    free(reader.window);
    return status;
}

static covey_status wanted_add(wanted_list *list, wanted_block wanted)
{
    covey_block part;
    placement in_file;
    COVEY_TRY(wanted_locate(&wanted, &part, &in_file)); /* to refuse it before anything is read */
    return ARRAY_ADD(list, wanted);
}

/* A tensor's entries do not overlap, so they cover the block if their intersections add up to it.
 */
static covey_status match_entries(const checkpoint *source, const covey_block *block, bool overlaps,
                                  wanted_list *list)
{
    size_t count;
    const checkpoint_entry *entries = checkpoint_find(source, block->name, &count);
    if (!entries)
        return fail(COVEY_NOT_FOUND, "it has no tensor \"%s\"", NAME_TEXT(block->name));
    covey_block stored = entry_block(entries);
    COVEY_TRY(block_match(block, &stored, "in the checkpoint"));
    uint32_t dims = block->layout.dims;
    box area = block_box(block), shared;
    checkpoint_entry same = {
        .name = block->name, .dims = dims, .start = area.start, .shape = area.shape};
    const checkpoint_entry *next = bsearch(&same, entries, count, sizeof same, entry_compare);
    uint64_t missing = box_elements(&area, dims);
    for (next = next ? next : entries; missing && next < entries + count; next++) {
        box held = entry_box(next);
        if (box_intersect(&area, &held, dims, &shared)) {
            COVEY_TRY(wanted_add(list, (wanted_block){block, next, overlaps, 0}));
            missing -= box_elements(&shared, dims);
        }
    }
    char text[SHAPE_TEXT_BYTES];
    if (missing)
        return fail(COVEY_NOT_FOUND,
                    "it is one shard, and lacks %" PRIu64 " elements of tensor \"%s\" in %s: load "
                    "the directory that has all the shards",
                    missing, NAME_TEXT(block->name), box_text(&area, dims, text));
    return COVEY_OK;
}

static covey_status check_not_overwritten(const wanted_list *list)
{
    for (const wanted_block *wanted = list->items; wanted < list->items + list->count; wanted++) {
        uint64_t digest = wanted->digest;
        if (wanted->overlaps)
            COVEY_TRY(wanted_digest(wanted, &digest));
        if (digest != wanted->digest)
            return fail(COVEY_INVALID,
                        "tensor \"%s\" shares memory with another here, but their values differ in "
                        "the checkpoint: give it memory of its own",
                        NAME_TEXT(wanted->block->name));
    }
    return COVEY_OK;
}

static covey_status fill(covey_tensors *tensors, const checkpoint *source, const char *path)
{
    wanted_list list = {0};
    block_overlap *overlaps = calloc(tensors->count + 1, sizeof *overlaps);
    if (!overlaps)
        return fail_no_memory();
    covey_status status = overlaps_in_set(tensors, overlaps);
    for (size_t i = 0; i < tensors->count && status == COVEY_OK; i++)
        status = blame_file(
            path, match_entries(source, &tensors->blocks[i], overlaps[i] != OVERLAP_NONE, &list));
    if (status == COVEY_OK && list.count)
        status = read_files(list.items, list.count, tensors->bytes, path);
    if (status == COVEY_OK && list.count)
        status = blame_file(path, check_not_overwritten(&list));
    free(overlaps);
    free(list.items);
    return status;
}

covey_status covey_tensors_fill(covey_tensors *tensors, const char *path)
{
    if (!tensors)
        return fail(COVEY_INVALID, "the set is NULL");
    checkpoint source = {0};
    covey_status status = checkpoint_open(path, &source);
    if (status == COVEY_OK)
        status = fill(tensors, &source, path);
    checkpoint_close(&source);
    return status;
}

/* ---- Loading ---- */

typedef ARRAY(covey_block) block_list;

/* Offers each tensor whole. But without `select`, a single shard gives the blocks that it holds. */
static covey_status select_blocks(const checkpoint *source, const covey_load_options *options,
                                  block_list *blocks)
{
    bool as_stored = !source->of_mesh && !options->select;
    for (size_t i = 0, index = 0, entries = 1; i < source->entries.count; i += entries, index++) {
        covey_block block = entry_block(&source->entries.items[i]);
        if (!as_stored) {
            (void)checkpoint_find(source, block.name, &entries);
            memcpy(block.layout.shape, block.whole, sizeof block.whole);
            memset(block.start, 0, sizeof block.start);
        }
        covey_status choice =
            options->select ? options->select(options->select_arg, index, &block) : COVEY_OK;
        if (choice == COVEY_OK)
            COVEY_TRY(ARRAY_ADD(blocks, block));
        else if (choice != COVEY_NOT_FOUND)
            return choice;
    }
    return COVEY_OK;
}

static covey_status create_selected(covey_transport *transport, checkpoint *source,
                                    const covey_load_options *options, covey_tensors **tensors)
{
    const char **metadata =
        arena_array(&source->memory, 2 * json_object_size(source->metadata) + 1, sizeof *metadata);
    if (!metadata)
        return fail_no_memory();
    const char *key, **next = metadata;
    json_t *value;
    json_object_foreach(source->metadata, key, value)
    {
        *next++ = key;
        *next++ = json_string_value(value);
    }
    block_list blocks = {0};
    covey_status status = select_blocks(source, options, &blocks);
    if (status == COVEY_OK)
        status = covey_tensors_create(
            transport, blocks.items, blocks.count,
            COVEY_OPTIONS(covey_tensors_options, .device = options->device, .metadata = metadata),
            tensors);
    free(blocks.items);
    return status;
}

covey_status covey_tensors_load(covey_transport *transport, const char *path,
                                const covey_load_options *given, covey_tensors **result)
{
    covey_load_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    if (!result)
        return fail(COVEY_INVALID, "the place for the set is NULL");
    checkpoint source = {0};
    covey_tensors *tensors = NULL;
    covey_status status = checkpoint_open(path, &source);
    if (status == COVEY_OK)
        status = create_selected(transport, &source, &options, &tensors);
    if (status == COVEY_OK && !options.shapes_only)
        status = fill(tensors, &source, path);
    checkpoint_close(&source);
    if (status == COVEY_OK)
        *result = tensors;
    else
        covey_tensors_release(tensors);
    return status;
}
