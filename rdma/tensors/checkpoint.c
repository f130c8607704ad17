/*
 * A safetensors file is a 64-bit little-endian length, a JSON header of that length, and data that
 * the header's tensors must tile exactly.
 */
#include "rdma/tensors/checkpoint.h"

#include "base/search.h"
#include "base/status.h"
#include "base/text.h"
#include "rdma/tensors/json.h"
#include "rdma/tensors/set.h"
#include "rdma/tensors/shard.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Each rank's file lists every tensor, so a mesh's shards together may hold this many times more.
 */
#define SHARD_ALLOWANCE 32

/* ---- Files ---- */

covey_status blame_file(const char *path, covey_status status)
{
    char text[1024];
    if (status == COVEY_OK)
        return status;
    return fail(status, "%s: %s", text_printable(path, strlen(path), text, sizeof text),
                covey_error());
}

covey_status file_read(int fd, void *into, uint64_t bytes, uint64_t offset)
{
    for (uint64_t done = 0; done < bytes;) {
        ssize_t got = pread(fd, (char *)into + done, bytes - done, (off_t)(offset + done));
        if (got == 0)
            return fail(COVEY_CORRUPT, "the file was truncated while it was being read");
        if (got < 0 && errno != EINTR)
            return fail_errno(errno, "cannot read the file");
        done += got < 0 ? 0 : (uint64_t)got;
    }
    return COVEY_OK;
}

covey_status file_open(const char *path, struct stat *seen, int *result)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO would block the open */
    if (fd < 0)
        return fail_errno(errno, "cannot open the file");
    if (fstat(fd, seen) != 0 || !S_ISREG(seen->st_mode)) {
        close(fd);
        return fail(COVEY_INVALID, "it is not a regular file");
    }
    *result = fd;
    return COVEY_OK;
}

covey_status checkpoint_file_check(const checkpoint_file *file, int fd)
{
    struct stat now;
    if (fstat(fd, &now) != 0)
        return fail_errno(errno, "cannot look at the file");
    if (now.st_ino != file->seen.st_ino || now.st_size != file->seen.st_size ||
        now.st_mtim.tv_sec != file->seen.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != file->seen.st_mtim.tv_nsec)
        return fail(COVEY_IO, "the file changed while it was being read");
    return COVEY_OK;
}

/* ---- One file's header ---- */

typedef struct {
    checkpoint *source;
    checkpoint_file *file;
    uint64_t data_start;
    json_t *metadata;
} header_reader;

static covey_status read_layout(const json_t *value, covey_layout *layout)
{
    const char *dtype = json_string_value(json_object_get(value, "dtype"));
    const json_t *shape = json_object_get(value, "shape");
    if (!dtype)
        return fail(COVEY_CORRUPT, "it has no dtype");
    *layout = (covey_layout){.dims = (uint32_t)json_array_size(shape)};
    while (covey_dtype_name(layout->dtype) && strcmp(covey_dtype_name(layout->dtype), dtype) != 0)
        layout->dtype++;
    if (!covey_dtype_name(layout->dtype))
        return fail(COVEY_CORRUPT, "its dtype \"%s\" is unknown", NAME_TEXT(dtype));
    if (layout->dims > COVEY_MAX_DIMS)
        return fail(COVEY_LIMIT, "it has %" PRIu32 " dimensions, and the limit is %d", layout->dims,
                    COVEY_MAX_DIMS);
    if (!json_to_numbers(shape, COVEY_MAX_DIMS, layout->shape))
        return fail(COVEY_CORRUPT, "its shape is not a list of lengths");
    return COVEY_OK;
}

static covey_status add_entry(checkpoint *source, checkpoint_entry entry)
{
    size_t most = TENSORS_MOST * (source->of_mesh ? SHARD_ALLOWANCE : 1);
    if (source->entries.count == most)
        return fail(COVEY_LIMIT, "a checkpoint has at most %zu tensors", most);

    static const int64_t origin[COVEY_MAX_DIMS];
    int64_t *shape = arena_array(&source->memory, entry.dims, sizeof *shape);
    if (!shape || !(entry.name = entry.key = arena_text(&source->memory, entry.key)))
        return fail_no_memory();
    entry.whole = entry.shape = memcpy(shape, entry.shape, entry.dims * sizeof *shape);
    entry.start = origin;
    return ARRAY_ADD(&source->entries, entry);
}

static covey_status read_tensor(header_reader *header, const char *name, const json_t *value)
{
    covey_layout layout;
    uint64_t bytes;
    COVEY_TRY(read_layout(value, &layout));
    if (covey_layout_bytes(&layout, &bytes) != COVEY_OK)
        return fail(COVEY_CORRUPT, "%s", covey_error());
    const json_t *offsets = json_object_get(value, "data_offsets");
    int64_t span[2] = {0};
    if (json_array_size(offsets) != 2 || !json_to_numbers(offsets, 2, span) || span[1] < span[0])
        return fail(COVEY_CORRUPT, "its data_offsets are not a start and an end");
    char text[SHAPE_TEXT_BYTES];
    if ((uint64_t)(span[1] - span[0]) != bytes)
        return fail(COVEY_CORRUPT,
                    "%s %s takes %" PRIu64 " bytes, but its data_offsets span %" PRId64,
                    covey_dtype_name(layout.dtype), shape_text(layout.shape, layout.dims, text),
                    bytes, span[1] - span[0]);
    return add_entry(header->source,
                     (checkpoint_entry){.key = name,
                                        .file = header->file,
                                        .shape = layout.shape,
                                        .dims = layout.dims,
                                        .dtype = layout.dtype,
                                        .begin = header->data_start + (uint64_t)span[0],
                                        .end = header->data_start + (uint64_t)span[1]});
}

static covey_status on_metadata(json_reader *reader, const char *key, void *metadata)
{
    return json_read_string(reader, key, metadata, METADATA_MOST);
}

static covey_status read_metadata(header_reader *header, json_reader *reader)
{
    if (header->metadata)
        return fail(COVEY_CORRUPT, "it is there twice");
    if (!(header->metadata = json_object()))
        return fail_no_memory();
    if (json_peek(reader) != 'n')
        return json_read_members(reader, on_metadata, header->metadata);
    json_t *null;
    COVEY_TRY(json_read_value(reader, &null));
    json_decref(null);
    return COVEY_OK;
}

static covey_status on_header_member(json_reader *reader, const char *key, void *header)
{
    if (strcmp(key, METADATA_KEY) == 0)
        return blame_file(METADATA_KEY, read_metadata(header, reader));
    json_t *value = NULL;
    covey_status status = json_read_value(reader, &value);
    if (status == COVEY_OK)
        status = read_tensor(header, key, value);
    json_decref(value);
    if (status != COVEY_OK)
        return fail(status, "tensor \"%s\": %s", NAME_TEXT(key), covey_error());
    return COVEY_OK;
}

static int by_place(const void *first_entry, const void *second_entry)
{
    const checkpoint_entry *first = first_entry, *second = second_entry;
    if (first->begin != second->begin)
        return first->begin < second->begin ? -1 : 1;
    return (first->end > second->end) - (first->end < second->end);
}

static int by_key(const void *first, const void *second)
{
    return strcmp(((const checkpoint_entry *)first)->key, ((const checkpoint_entry *)second)->key);
}

/* Leaves the entries from `first` on in order of key. */
static covey_status check_keys(checkpoint *source, size_t first)
{
    if (first < source->entries.count)
        qsort(&source->entries.items[first], source->entries.count - first,
              sizeof *source->entries.items, by_key);
    for (size_t i = first + 1; i < source->entries.count; i++)
        if (by_key(&source->entries.items[i - 1], &source->entries.items[i]) == 0)
            return fail(COVEY_CORRUPT, "two tensors have the name \"%s\"",
                        NAME_TEXT(source->entries.items[i].key));
    return COVEY_OK;
}

static covey_status check_tiling(checkpoint *source, size_t first, uint64_t next, uint64_t size)
{
    if (first < source->entries.count)
        qsort(&source->entries.items[first], source->entries.count - first,
              sizeof *source->entries.items, by_place);
    for (size_t i = first; i < source->entries.count; next = source->entries.items[i++].end) {
        const checkpoint_entry *entry = &source->entries.items[i];
        if (entry->begin < next)
            return fail(COVEY_CORRUPT, "tensors \"%s\" and \"%s\" overlap",
                        NAME_TEXT(entry[-1].name), NAME_TEXT(entry->name));
        if (entry->begin > next)
            return fail(COVEY_CORRUPT, "there is a hole of %" PRIu64 " bytes before tensor \"%s\"",
                        entry->begin - next, NAME_TEXT(entry->name));
        if (entry->end > size)
            return fail(COVEY_CORRUPT,
                        "the file is truncated: tensor \"%s\" ends at byte %" PRIu64
                        ", but it has %" PRIu64,
                        NAME_TEXT(entry->name), entry->end, size);
    }
    if (next < size)
        return fail(COVEY_CORRUPT, "the last %" PRIu64 " bytes belong to no tensor", size - next);
    return COVEY_OK;
}

static covey_status read_members(header_reader *header, int fd, uint64_t length)
{
    char *text = malloc(length + 1);
    if (!text)
        return fail_no_memory();
    covey_status status = file_read(fd, text, length, header->data_start - length);
    if (status == COVEY_OK)
        status = json_read_document(text, length, on_header_member, header);
    free(text);
    return status;
}

/* Takes the shard's record, if there is one, out of the metadata. */
static covey_status read_record(header_reader *header, size_t first)
{
    checkpoint *source = header->source;
    const char *record = json_string_value(json_object_get(header->metadata, SHARD_KEY));
    if (!record)
        return COVEY_OK;
    source->has_shards = true;
    COVEY_TRY(
        blame_file(SHARD_KEY, shard_record_read(record, source, first, &header->file->label)));
    (void)json_object_del(header->metadata, SHARD_KEY);
    return COVEY_OK;
}

/* A key of `first` that `second` lacks or has with another value; NULL if there is none. */
static const char *differing_key(json_t *first, const json_t *second)
{
    const char *key;
    json_t *value;
    json_object_foreach(first, key, value)
    {
        if (!json_equal(value, json_object_get(second, key)))
            return key;
    }
    return NULL;
}

static covey_status merge_metadata(checkpoint *source, json_t *metadata)
{
    const char *key;
    const checkpoint_file *before = source->last_file;
    if (source->of_mesh && before &&
        ((key = differing_key(metadata, source->metadata)) ||
         (key = differing_key(source->metadata, metadata))))
        return fail(COVEY_CORRUPT, "its metadata \"%s\" is not that of %s" NOT_ONE_SAVE,
                    NAME_TEXT(key), FILE_TEXT(before));
    json_t *value; /* json_object_update_missing() would pass over what it has no memory for */
    json_object_foreach(metadata, key, value)
    {
        if (!json_object_get(source->metadata, key) &&
            json_object_set(source->metadata, key, value) != 0)
            return fail_no_memory();
    }
    if (json_object_size(source->metadata) > METADATA_MOST)
        return fail(COVEY_LIMIT, "a checkpoint has at most %d metadata entries", METADATA_MOST);
    return COVEY_OK;
}

static covey_status read_header(header_reader *header, int fd)
{
    uint64_t size = (uint64_t)header->file->seen.st_size, length;
    if (size < sizeof length)
        return fail(COVEY_CORRUPT, "the file is truncated: %" PRIu64 " bytes hold no header", size);
    COVEY_TRY(file_read(fd, &length, sizeof length, 0));
    if (memcmp(&length, "version ", sizeof length) == 0)
        return fail(COVEY_CORRUPT, "this is a Git LFS pointer: get the file with `git lfs pull`");
    length = le64toh(length);
    if (length > HEADER_MOST_BYTES)
        return fail(COVEY_CORRUPT,
                    "the header's length of %" PRIu64 " is past the limit of %d bytes: the file "
                    "is damaged, or is not safetensors",
                    length, HEADER_MOST_BYTES);
    if (length > size - sizeof length)
        return fail(COVEY_CORRUPT,
                    "the file is truncated: its header takes %" PRIu64
                    " bytes, but it has %" PRIu64,
                    length, size);
    checkpoint *source = header->source;
    uint64_t most = (uint64_t)HEADER_MOST_BYTES * (source->of_mesh ? SHARD_ALLOWANCE : 1);
    if ((source->header_bytes += length) > most)
        return fail(COVEY_LIMIT, "a checkpoint's headers have at most %" PRIu64 " bytes in all",
                    most);
    size_t first = source->entries.count;
    header->data_start = sizeof length + length;
    COVEY_TRY(read_members(header, fd, length));
    COVEY_TRY(check_keys(source, first));
    COVEY_TRY(read_record(header, first));
    COVEY_TRY(check_tiling(source, first, header->data_start, size));
    return merge_metadata(source, header->metadata);
}

/* ---- Checkpoints ---- */

covey_status checkpoint_add(checkpoint *source, const char *path)
{
    checkpoint_file *file = arena_array(&source->memory, 1, sizeof *file);
    if (!file || !(file->path = arena_text(&source->memory, path)) ||
        (!source->metadata && !(source->metadata = json_object())))
        return fail_no_memory();
    const char *slash = strrchr(file->path, '/');
    file->name = slash ? slash + 1 : file->path;
    int fd;
    COVEY_TRY(blame_file(path, file_open(path, &file->seen, &fd)));
    header_reader header = {.source = source, .file = file};
    covey_status status = read_header(&header, fd);
    json_decref(header.metadata);
    close(fd);
    file->previous = source->last_file;
    source->last_file = file;
    return blame_file(path, status);
}

void checkpoint_close(checkpoint *source)
{
    arena_clear(&source->memory);
    free(source->entries.items);
    json_decref(source->metadata);
    *source = (checkpoint){0};
}

static int compare_numbers(const int64_t *first, const int64_t *second, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        if (first[i] != second[i])
            return first[i] < second[i] ? -1 : 1;
    return 0;
}

int entry_compare(const void *first_entry, const void *second_entry)
{
    const checkpoint_entry *first = first_entry, *second = second_entry;
    int order = strcmp(first->name, second->name);
    order = order ? order : (int)first->dims - (int)second->dims;
    order = order ? order : compare_numbers(first->start, second->start, first->dims);
    return order ? order : compare_numbers(first->shape, second->shape, first->dims);
}

static int by_block_and_file(const void *first, const void *second)
{
    int order = entry_compare(first, second);
    return order ? order
                 : strcmp(((const checkpoint_entry *)first)->file->path,
                          ((const checkpoint_entry *)second)->file->path);
}

void checkpoint_sort(checkpoint *source)
{
    if (source->entries.count)
        qsort(source->entries.items, source->entries.count, sizeof *source->entries.items,
              by_block_and_file);
}

/* The number of entries whose names come before `name`, or with `inclusive` are it too. */
static size_t count_before(const checkpoint *source, const char *name, bool inclusive)
{
    return PARTITION_POINT(i, source->entries.count,
                           strcmp(source->entries.items[i].name, name) < (int)inclusive);
}

checkpoint_entry *checkpoint_find(const checkpoint *source, const char *name, size_t *count)
{
    size_t first = count_before(source, name, false);
    *count = count_before(source, name, true) - first;
    return *count ? &source->entries.items[first] : NULL;
}

covey_block entry_block(const checkpoint_entry *entry)
{
    covey_block block = {.name = entry->name,
                         .layout = {.dtype = entry->dtype, .dims = entry->dims}};
    for (uint32_t i = 0; i < entry->dims; i++) {
        block.layout.shape[i] = entry->shape[i];
        block.whole[i] = entry->whole[i];
        block.start[i] = entry->start[i];
    }
    return block;
}

box entry_box(const checkpoint_entry *entry)
{
    covey_block block = entry_block(entry);
    return block_box(&block);
}
