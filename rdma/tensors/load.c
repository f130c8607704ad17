/* Filling a set's blocks from a checkpoint. */
#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/tensors/checkpoint.h"
#include "rdma/tensors/set.h"
#include "rdma/tensors/values.h"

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

typedef struct {
    const covey_block *block;
    const checkpoint_entry *entry;
} wanted_block;

typedef struct {
    int fd;
    char *window;
    uint64_t window_start, window_end;
    progress bar;
} file_reader;

/* Where the rows end that follow the one at `offset` closely; `offset` itself if none does. */
static uint64_t near_rows_end(const row_pattern *pattern, uint64_t offset)
{
    uint64_t within = offset - pattern->remote, span = pattern->bytes;
    size_t far = pattern->stride_count;
    for (; far && pattern->strides[far - 1].remote - span < NEAR_BYTES; far--)
        span += (pattern->strides[far - 1].count - 1) * pattern->strides[far - 1].remote;
    if (span == pattern->bytes || pattern->bytes >= NEAR_BYTES)
        return offset;
    for (size_t i = 0; i < far; i++)
        within %= pattern->strides[i].remote;
    return offset - within + span;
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
static covey_status read_file(value_stream *stream, const wanted_block *wanted, size_t count)
{
    file_reader *reader = stream->arg;
    const checkpoint_file *file = wanted->entry->file;
    COVEY_TRY(checkpoint_file_open(file, &reader->fd));
    reader->window_start = reader->window_end = 0;
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < count && status == COVEY_OK; i++) {
        placement in_file = packed_whole(wanted[i].block, wanted[i].entry->begin);
        status = values_pass(stream, wanted[i].block, &in_file);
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

static covey_status read_files(const covey_tensors *tensors, wanted_block *wanted, const char *path)
{
    file_reader reader = {.window = malloc(WINDOW_BYTES),
                          .bar = progress_start(path, tensors->bytes)};
    if (!reader.window)
        return fail_no_memory();
    value_stream stream = {.inward = true, .row = read_row, .arg = &reader};
    qsort(wanted, tensors->count, sizeof *wanted, file_order);
    covey_status status = COVEY_OK;
    for (size_t i = 0, end = 0; i < tensors->count && status == COVEY_OK; i = end) {
        const checkpoint_file *file = wanted[i].entry->file;
        while (end < tensors->count && wanted[end].entry->file == file)
            end++;
        status = blame_file(file->path, read_file(&stream, &wanted[i], end - i));
    }
    if (reader.bar.shown)
        progress_print(&reader.bar, true);
    values_close(&stream);
    free(reader.window);
    return status;
}

static covey_status match_entry(const checkpoint *source, wanted_block *wanted)
{
    const covey_block *block = wanted->block;
    if (!(wanted->entry = checkpoint_find(source, block->name)))
        return fail(COVEY_NOT_FOUND, "it has no tensor \"%s\"", NAME_TEXT(block->name));
    covey_block stored = checkpoint_block(wanted->entry);
    COVEY_TRY(block_match(block, &stored, "in the checkpoint"));
    box area = block_box(block);
    placement near = block_placement(block, 0), far = packed_whole(block, 0);
    row_pattern rows;
    return block->buffer ? box_rows(block, &area, &near, &far, &rows) : COVEY_OK;
}

static covey_status fill(covey_tensors *tensors, const checkpoint *source, const char *path)
{
    wanted_block *wanted = calloc(tensors->count + 1, sizeof *wanted);
    if (!wanted)
        return fail_no_memory();
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < tensors->count && status == COVEY_OK; i++) {
        wanted[i].block = &tensors->blocks[i];
        status = blame_file(path, match_entry(source, &wanted[i]));
    }
    if (status == COVEY_OK)
        status = read_files(tensors, wanted, path);
    free(wanted);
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

static covey_status create_selected(covey_transport *transport, checkpoint *source,
                                    const covey_load_options *options, covey_tensors **tensors)
{
    covey_block *blocks = arena_alloc(&source->memory, (source->count + 1) * sizeof *blocks);
    const char **metadata =
        arena_array(&source->memory, 2 * json_object_size(source->metadata) + 1, sizeof *metadata);
    if (!blocks || !metadata)
        return fail_no_memory();
    const char *key, **next = metadata;
    json_t *value;
    json_object_foreach(source->metadata, key, value)
    {
        *next++ = key;
        *next++ = json_string_value(value);
    }
    size_t count = 0;
    for (size_t i = 0; i < source->count; i++) {
        blocks[count] = checkpoint_block(&source->entries[i]);
        covey_status choice =
            options->select ? options->select(options->select_arg, i, &blocks[count]) : COVEY_OK;
        if (choice != COVEY_OK && choice != COVEY_NOT_FOUND)
            return choice;
        count += choice == COVEY_OK;
    }
    return covey_tensors_create(
        transport, blocks, count,
        COVEY_OPTIONS(covey_tensors_options, .device = options->device, .metadata = metadata),
        tensors);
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
