/*
 * A safetensors file is a 64-bit little-endian length, a JSON header of that length, and data that
 * the header's tensors must tile exactly. An index is JSON whose "weight_map" gives each tensor's
 * file.
 */
#include "rdma/tensors/checkpoint.h"

#include "base/status.h"
#include "base/text.h"
#include "rdma/tensors/json.h"
#include "rdma/tensors/set.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static covey_status file_open(const char *path, struct stat *seen, int *result)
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

covey_status checkpoint_file_open(const checkpoint_file *file, int *fd)
{
    struct stat now;
    return file_open(file->path, &now, fd);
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

static covey_status read_json(int fd, uint64_t offset, uint64_t length, json_member_fn *member,
                              void *arg)
{
    char *text = malloc(length + 1);
    if (!text)
        return fail_no_memory();
    covey_status status = file_read(fd, text, length, offset);
    if (status == COVEY_OK)
        status = json_read_document(text, length, member, arg);
    free(text);
    return status;
}

/* ---- One file's header ---- */

typedef struct {
    checkpoint *source;
    const checkpoint_file *file;
    uint64_t data_start;
    json_t *metadata;
} header_reader;

/* At most `most` whole numbers that are not negative. */
static bool read_numbers(const json_t *list, size_t most, int64_t *numbers)
{
    if (!json_is_array(list) || json_array_size(list) > most)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        numbers[i] = json_integer_value(json_array_get(list, i));
        if (!json_is_integer(json_array_get(list, i)) || numbers[i] < 0)
            return false;
    }
    return true;
}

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
    if (!read_numbers(shape, COVEY_MAX_DIMS, layout->shape))
        return fail(COVEY_CORRUPT, "its shape is not a list of lengths");
    return COVEY_OK;
}

static covey_status add_entry(checkpoint *source, checkpoint_entry entry)
{
    if (source->count == TENSORS_MOST)
        return fail(COVEY_LIMIT, "a checkpoint has at most %zu tensors", TENSORS_MOST);
    if (source->count == source->capacity) {
        size_t capacity = source->capacity ? 2 * source->capacity : 64;
        checkpoint_entry *grown = reallocarray(source->entries, capacity, sizeof *grown);
        if (!grown)
            return fail_no_memory();
        source->entries = grown;
        source->capacity = capacity;
    }
    int64_t *shape = arena_array(&source->memory, entry.dims, sizeof *shape);
    if (!shape || !(entry.name = arena_text(&source->memory, entry.name)))
        return fail_no_memory();
    entry.shape = memcpy(shape, entry.shape, entry.dims * sizeof *shape);
    source->entries[source->count++] = entry;
    return COVEY_OK;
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
    if (json_array_size(offsets) != 2 || !read_numbers(offsets, 2, span) || span[1] < span[0])
        return fail(COVEY_CORRUPT, "its data_offsets are not a start and an end");
    char text[SHAPE_TEXT_BYTES];
    if ((uint64_t)(span[1] - span[0]) != bytes)
        return fail(COVEY_CORRUPT,
                    "%s %s takes %" PRIu64 " bytes, but its data_offsets span %" PRId64,
                    covey_dtype_name(layout.dtype), shape_text(layout.shape, layout.dims, text),
                    bytes, span[1] - span[0]);
    return add_entry(header->source,
                     (checkpoint_entry){name, header->file, layout.shape, layout.dims, layout.dtype,
                                        header->data_start + (uint64_t)span[0],
                                        header->data_start + (uint64_t)span[1]});
}

/* Adds to an object of strings. */
static covey_status read_string(json_reader *reader, const char *key, json_t *strings, size_t most)
{
    json_t *value;
    if (json_object_size(strings) == most)
        return fail(COVEY_LIMIT, "it has more than %zu entries", most);
    if (json_object_get(strings, key))
        return fail(COVEY_CORRUPT, "\"%s\" is there twice", NAME_TEXT(key));
    if (json_peek(reader) != '"')
        return fail(COVEY_CORRUPT, "the value of \"%s\" is not a string", NAME_TEXT(key));
    COVEY_TRY(json_read_value(reader, &value));
    return json_object_set_new(strings, key, value) == 0 ? COVEY_OK : fail_no_memory();
}

static covey_status on_metadata(json_reader *reader, const char *key, void *metadata)
{
    return read_string(reader, key, metadata, METADATA_MOST);
}

static covey_status skip_value(json_reader *reader)
{
    json_t *value;
    COVEY_TRY(json_read_value(reader, &value));
    json_decref(value);
    return COVEY_OK;
}

static covey_status read_metadata(header_reader *header, json_reader *reader)
{
    if (header->metadata)
        return fail(COVEY_CORRUPT, "it is there twice");
    if (!(header->metadata = json_object()))
        return fail_no_memory();
    if (json_peek(reader) == 'n') /* null */
        return skip_value(reader);
    return json_read_members(reader, on_metadata, header->metadata);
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

static int by_name(const void *first, const void *second)
{
    return strcmp(((const checkpoint_entry *)first)->name,
                  ((const checkpoint_entry *)second)->name);
}

/* Leaves the entries from `first` on in order of name. */
static covey_status check_names(checkpoint *source, size_t first)
{
    if (first < source->count)
        qsort(&source->entries[first], source->count - first, sizeof *source->entries, by_name);
    for (size_t i = first + 1; i < source->count; i++)
        if (by_name(&source->entries[i - 1], &source->entries[i]) == 0)
            return fail(COVEY_CORRUPT, "two tensors have the name \"%s\"",
                        NAME_TEXT(source->entries[i].name));
    return COVEY_OK;
}

static covey_status check_tiling(checkpoint *source, size_t first, uint64_t next, uint64_t size)
{
    if (first < source->count)
        qsort(&source->entries[first], source->count - first, sizeof *source->entries, by_place);
    for (size_t i = first; i < source->count; next = source->entries[i++].end) {
        const checkpoint_entry *entry = &source->entries[i];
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
    if ((source->header_bytes += length) > HEADER_MOST_BYTES)
        return fail(COVEY_LIMIT, "a checkpoint's headers have at most %d bytes in all",
                    HEADER_MOST_BYTES);
    size_t first = source->count;
    header->data_start = sizeof length + length;
    COVEY_TRY(read_json(fd, sizeof length, length, on_header_member, header));
    COVEY_TRY(check_names(source, first));
    COVEY_TRY(check_tiling(source, first, header->data_start, size));
    const char *key;
    json_t *value; /* json_object_update_missing() would pass over what it has no memory for */
    json_object_foreach(header->metadata, key, value)
    {
        if (!json_object_get(source->metadata, key) &&
            json_object_set(source->metadata, key, value) != 0)
            return fail_no_memory();
    }
    if (json_object_size(source->metadata) > METADATA_MOST)
        return fail(COVEY_LIMIT, "a checkpoint has at most %d metadata entries", METADATA_MOST);
    return COVEY_OK;
}

static covey_status add_file(checkpoint *source, const char *path)
{
    checkpoint_file *file = arena_alloc(&source->memory, sizeof *file);
    if (!file || !(file->path = arena_text(&source->memory, path)))
        return fail_no_memory();
    int fd;
    COVEY_TRY(blame_file(path, file_open(path, &file->seen, &fd)));
    header_reader header = {.source = source, .file = file};
    covey_status status = read_header(&header, fd);
    json_decref(header.metadata);
    close(fd);
    return blame_file(path, status);
}

/* ---- Indexes ---- */

static covey_status on_weight(json_reader *reader, const char *name, void *map)
{
    return read_string(reader, name, map, TENSORS_MOST);
}

static covey_status on_index_member(json_reader *reader, const char *key, void *map)
{
    if (strcmp(key, "weight_map") != 0)
        return skip_value(reader);
    return blame_file("weight_map", json_read_members(reader, on_weight, map));
}

static covey_status read_index(const char *path, json_t *map)
{
    struct stat seen;
    int fd;
    COVEY_TRY(file_open(path, &seen, &fd));
    covey_status status =
        seen.st_size > HEADER_MOST_BYTES
            ? fail(COVEY_LIMIT, "an index has at most %d bytes", HEADER_MOST_BYTES)
            : read_json(fd, 0, (uint64_t)seen.st_size, on_index_member, map);
    close(fd);
    if (status == COVEY_OK && !json_object_size(map))
        return fail(COVEY_CORRUPT, "the index has no weight_map, or an empty one");
    return status;
}

/* Adds the tensors that `map` puts in the file `name`; the file may hold stale ones besides. */
static covey_status add_shard(checkpoint *source, const char *index, const char *name,
                              const json_t *map)
{
    if (strchr(name, '/'))
        return fail(COVEY_CORRUPT, "\"%s\" is not the name of a file beside the index",
                    NAME_TEXT(name));
    const char *slash = strrchr(index, '/');
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - index) : 0, index, name) >=
        (int)sizeof path)
        return fail(COVEY_LIMIT, "the path of \"%s\" is too long", NAME_TEXT(name));
    size_t kept = source->count;
    COVEY_TRY(add_file(source, path));
    for (size_t i = kept; i < source->count; i++) {
        const char *home = json_string_value(json_object_get(map, source->entries[i].name));
        if (home && strcmp(home, name) == 0)
            source->entries[kept++] = source->entries[i];
    }
    source->count = kept;
    return COVEY_OK;
}

static covey_status add_shards(checkpoint *source, const char *index, json_t *map, json_t *added)
{
    const char *tensor;
    json_t *file;
    COVEY_TRY(read_index(index, map));
    json_object_foreach(map, tensor, file)
    {
        if (json_object_get(added, json_string_value(file)))
            continue;
        if (json_object_set(added, json_string_value(file), file) != 0)
            return fail_no_memory();
        COVEY_TRY(add_shard(source, index, json_string_value(file), map));
    }
    COVEY_TRY(check_names(source, 0));
    json_object_foreach(map, tensor, file)
    {
        if (!checkpoint_find(source, tensor))
            return fail(COVEY_CORRUPT, "tensor \"%s\" is not in %s, where the index puts it",
                        NAME_TEXT(tensor), NAME_TEXT(json_string_value(file)));
    }
    return COVEY_OK;
}

static covey_status add_index(checkpoint *source, const char *path)
{
    json_t *map = json_object(), *added = json_object();
    covey_status status = map && added ? add_shards(source, path, map, added) : fail_no_memory();
    json_decref(map);
    json_decref(added);
    return blame_file(path, status);
}

/* ---- Checkpoints ---- */

static covey_status add_path(checkpoint *source, const char *path)
{
    const char *suffix = strrchr(path, '.');
    if (suffix && strcmp(suffix, ".json") == 0)
        return add_index(source, path);
    COVEY_TRY(add_file(source, path));
    return check_names(source, 0);
}

covey_status checkpoint_open(const char *path, checkpoint *source)
{
    static const char *const usual[] = {"model.safetensors.index.json", "model.safetensors"};
    if (!path)
        return fail(COVEY_INVALID, "the checkpoint's path is NULL");
    if (!(source->metadata = json_object()))
        return fail_no_memory();
    struct stat seen;
    if (stat(path, &seen) != 0 || !S_ISDIR(seen.st_mode))
        return add_path(source, path);
    for (size_t i = 0; i < sizeof usual / sizeof *usual; i++) {
        char inside[PATH_MAX];
        if (snprintf(inside, sizeof inside, "%s/%s", path, usual[i]) < (int)sizeof inside &&
            lstat(inside, &seen) == 0)
            return add_path(source, inside);
    }
    return blame_file(
        path, fail(COVEY_NOT_FOUND, "the directory has neither %s nor %s", usual[0], usual[1]));
}

void checkpoint_close(checkpoint *source)
{
    arena_clear(&source->memory);
    free(source->entries);
    json_decref(source->metadata);
    *source = (checkpoint){0};
}

const checkpoint_entry *checkpoint_find(const checkpoint *source, const char *name)
{
    if (!source->count)
        return NULL;
    return bsearch(&(checkpoint_entry){.name = name}, source->entries, source->count,
                   sizeof *source->entries, by_name);
}

covey_block checkpoint_block(const checkpoint_entry *entry)
{
    covey_block block = {.name = entry->name,
                         .layout = {.dtype = entry->dtype, .dims = entry->dims}};
    for (uint32_t i = 0; i < entry->dims; i++)
        block.whole[i] = block.layout.shape[i] = entry->shape[i];
    return block;
}
