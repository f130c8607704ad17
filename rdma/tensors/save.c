/* Writing a set as a safetensors file. */
#include "base/status.h"
#include "rdma/tensors/box_index.h"
#include "rdma/tensors/json.h"
#include "rdma/tensors/replace.h"
#include "rdma/tensors/resolve.h"
#include "rdma/tensors/set.h"
#include "rdma/tensors/shard.h"
#include "rdma/tensors/values.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

typedef struct {
    const covey_tensors *tensors;
    shard_label label;
    bool is_shard;
    saved_block *blocks; /* in the file's order */
    arena memory;        /* holds the blocks and their keys */
    json_t *header;
    char *text;            /* of the header */
    uint64_t header_bytes; /* with its length and its padding */
} file_contents;

/* ---- The header ---- */

/*
 * Wider elements come first, so that every tensor is aligned in a mapped file. Among the blocks
 * of one name the largest comes first, and so gets that name as its key.
 */
static int file_order(const void *first_block, const void *second_block)
{
    const covey_block *first = ((const saved_block *)first_block)->block;
    const covey_block *second = ((const saved_block *)second_block)->block;
    int order =
        (int)covey_dtype_bits(second->layout.dtype) - (int)covey_dtype_bits(first->layout.dtype);
    order = order ? order : strcmp(first->name, second->name);
    if (!order && block_bytes(first) != block_bytes(second))
        return block_bytes(first) > block_bytes(second) ? -1 : 1;
    return order ? order : (first > second) - (first < second);
}

/* Takes `value`. Jansson refuses text that is not UTF-8, as the format does. */
static covey_status add_member(json_t *object, const char *kind, const char *key, json_t *value)
{
    if (json_object_get(object, key)) {
        json_decref(value);
        return fail(COVEY_INVALID, "a file cannot hold the %s \"%s\" twice", kind, NAME_TEXT(key));
    }
    if (json_object_set_new(object, key, value) == 0)
        return COVEY_OK;
    if (errno == ENOMEM)
        return fail_no_memory();
    return fail(COVEY_INVALID, "the %s \"%s\" is not UTF-8", kind, NAME_TEXT(key));
}

static covey_status add_metadata(json_t *header, const char *const *metadata)
{
    json_t *object = json_object();
    if (json_object_set_new(header, METADATA_KEY, object) != 0)
        return fail_no_memory();
    for (; *metadata; metadata += 2)
        COVEY_TRY(add_member(object, "metadata", metadata[0], json_string(metadata[1])));
    if (json_object_get(object, SHARD_KEY))
        return fail(COVEY_INVALID, "Covey keeps the metadata key " SHARD_KEY " for itself");
    /* Version 4 of transformers refuses a file without this. */
    if (!json_object_get(object, "format"))
        COVEY_TRY(add_member(object, "metadata", "format", json_string("pt")));
    return COVEY_OK;
}

/* A name's further blocks are NAME#1, NAME#2 and so on, less any that is a tensor's own name. */
static covey_status choose_key(file_contents *contents, saved_block *saved, size_t *number)
{
    const char *name = saved->key = saved->block->name;
    if (!json_object_get(contents->header, name))
        return COVEY_OK;
    size_t room = strlen(name) + sizeof "#18446744073709551615";
    char *key = arena_alloc(&contents->memory, room);
    if (!(saved->key = key))
        return fail_no_memory();
    do
        (void)snprintf(key, room, "%s#%zu", name, ++*number);
    while (tensors_position(contents->tensors, key) != contents->tensors->count);
    return COVEY_OK;
}

static box key_box(const void *keys, size_t number)
{
    return block_box(((const block_key *)keys)[number].block);
}

/* A load would not know which of two blocks to take an element from. */
static covey_status check_apart(const block_key *keys, size_t count)
{
    uint32_t dims = keys->block->layout.dims;
    box_index index;
    COVEY_TRY(box_index_create(count, dims, key_box, keys, &index));
    box shared;
    bool overlap = false;
    for (size_t i = 0, at, end; i < count && !overlap; i++) {
        box area = key_box(keys, i);
        for (box_index_find(&index, &area, &at, &end); at < end && !overlap; at++) {
            box other = key_box(keys, index.boxes[at].number);
            overlap = index.boxes[at].number != i && box_intersect(&area, &other, dims, &shared);
        }
    }
    free(index.boxes);
    char text[SHAPE_TEXT_BYTES];
    if (overlap)
        return fail(COVEY_INVALID, "two blocks of tensor \"%s\" both hold %s: save only one",
                    NAME_TEXT(keys->block->name), box_text(&shared, dims, text));
    return COVEY_OK;
}

static covey_status add_tensors(file_contents *contents)
{
    for (size_t first = 0, after; first < contents->tensors->count; first = after)
        if ((after = tensors_name_end(contents->tensors, first)) > first + 1)
            COVEY_TRY(check_apart(&contents->tensors->order[first], after - first));
    json_int_t end = 0;
    for (size_t i = 0, number = 0; i < contents->tensors->count; i++) {
        saved_block *saved = &contents->blocks[i];
        const covey_layout *layout = &saved->block->layout;
        if (strcmp(saved->block->name, METADATA_KEY) == 0)
            return fail(COVEY_INVALID, "the format keeps the name " METADATA_KEY " for itself");
        COVEY_TRY(choose_key(contents, saved, &number));
        json_int_t begin = end;
        end += (json_int_t)block_bytes(saved->block);
        json_t *entry =
            json_pack("{sssos[II]}", "dtype", covey_dtype_name(layout->dtype), "shape",
                      json_from_numbers(layout->shape, layout->dims), "data_offsets", begin, end);
        if (!entry)
            return fail_no_memory();
        COVEY_TRY(add_member(contents->header, "tensor name", saved->key, entry));
        contents->is_shard |=
            saved->key != saved->block->name ||
            memcmp(layout->shape, saved->block->whole, layout->dims * sizeof *layout->shape) != 0;
    }
    return COVEY_OK;
}

/* The checksums are of one length, so the header's size does not depend on them. */
static covey_status encode_header(file_contents *contents)
{
    json_t *metadata = json_object_get(contents->header, METADATA_KEY);
    if (contents->is_shard &&
        json_object_set_new(
            metadata, SHARD_KEY,
            shard_record_make(contents->blocks, contents->tensors->count, &contents->label)) != 0)
        return fail_no_memory();
    if (json_object_size(metadata) > METADATA_MOST)
        return fail(COVEY_LIMIT, "a file has at most %d metadata entries", METADATA_MOST);
    free(contents->text);
    if (!(contents->text = json_encode(contents->header)))
        return fail_no_memory();
    size_t padded = (strlen(contents->text) + 7) / 8 * 8;
    if (padded > HEADER_MOST_BYTES)
        return fail(COVEY_LIMIT, "a header has at most %d bytes", HEADER_MOST_BYTES);
    contents->header_bytes = sizeof(uint64_t) + padded;
    return COVEY_OK;
}

static covey_status make_header(file_contents *contents)
{
    const covey_tensors *tensors = contents->tensors;
    contents->blocks = arena_array(&contents->memory, tensors->count + 1, sizeof *contents->blocks);
    if (!contents->blocks || !(contents->header = json_object()))
        return fail_no_memory();
    for (size_t i = 0; i < tensors->count; i++) {
        contents->blocks[i].block = &tensors->blocks[i];
        memset(contents->blocks[i].checksum, '0', CHECKSUM_DIGITS);
    }
    qsort(contents->blocks, tensors->count, sizeof *contents->blocks, file_order);
    errno = 0; /* Jansson's only way to tell bad text from a lack of memory */
    COVEY_TRY(add_metadata(contents->header, tensors->metadata));
    COVEY_TRY(add_tensors(contents));
    return encode_header(contents);
}

/* ---- The file ---- */

typedef struct {
    FILE *file;
    running_checksum *checksum; /* NULL unless the file is a shard */
} value_writer;

static covey_status write_row(value_stream *stream, void *row, uint64_t bytes, uint64_t offset)
{
    (void)offset;
    const value_writer *writer = stream->arg;
    if (writer->checksum)
        checksum_add(writer->checksum, row, bytes);
    return fwrite(row, 1, bytes, writer->file) == bytes
               ? COVEY_OK
               : fail_errno(errno, "cannot write the file");
}

static covey_status write_values(FILE *file, file_contents *contents)
{
    running_checksum checksum;
    value_writer writer = {file, contents->is_shard ? &checksum : NULL};
    value_stream stream = {.row = write_row, .arg = &writer};
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < contents->tensors->count && status == COVEY_OK; i++) {
        saved_block *saved = &contents->blocks[i];
        placement packed = packed_alone(saved->block);
        if (writer.checksum && (status = checksum_start(&checksum)) != COVEY_OK)
            break;
        status = values_pass(&stream, saved->block, &packed);
        if (writer.checksum)
            checksum_finish(&checksum, saved->checksum);
    }
    values_close(&stream);
    return status;
}

/* The header goes in last, since a shard's has the checksums of the values. */
static covey_status write_contents(FILE *file, void *arg)
{
    file_contents *contents = arg;
    if (fseeko(file, (off_t)contents->header_bytes, SEEK_SET) != 0)
        return fail_errno(errno, "cannot write the file");
    COVEY_TRY(write_values(file, contents));
    if (contents->is_shard)
        COVEY_TRY(encode_header(contents));
    uint64_t padded = contents->header_bytes - sizeof padded, prefix = htole64(padded);
    if (fseeko(file, 0, SEEK_SET) != 0 || fwrite(&prefix, sizeof prefix, 1, file) != 1 ||
        fprintf(file, "%-*s", (int)padded, contents->text) < 0)
        return fail_errno(errno, "cannot write the file");
    return COVEY_OK;
}

/* A write past the limit would raise SIGXFSZ, which ends the process. */
static covey_status check_size_limit(const file_contents *contents)
{
    uint64_t bytes = contents->header_bytes + contents->tensors->bytes;
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur)
        return COVEY_OK;
    return fail(COVEY_LIMIT,
                "the file takes %" PRIu64 " bytes, and this process may write none above %" PRIu64
                " (raise the limit with `ulimit -f`)",
                bytes, (uint64_t)limit.rlim_cur);
}

static covey_status save(const covey_tensors *tensors, const char *path, shard_label label)
{
    file_contents contents = {.tensors = tensors, .label = label, .is_shard = label.ranks != 0};
    covey_status status = make_header(&contents);
    if (status == COVEY_OK)
        status = check_size_limit(&contents);
    if (status == COVEY_OK)
        status = file_replace(path, write_contents, &contents);
    arena_clear(&contents.memory);
    json_decref(contents.header);
    free(contents.text);
    return blame_file(path, status);
}

covey_status covey_tensors_save(const covey_tensors *tensors, const char *path)
{
    if (!tensors || !path)
        return fail(COVEY_INVALID, "the set or the path is NULL");
    if (path_is_index(path))
        return blame_file(path, fail(COVEY_INVALID, "a load would take that name for an index's: "
                                                    "end it in .safetensors"));
    return save(tensors, path, (shard_label){0});
}

covey_status covey_tensors_save_shard(const covey_tensors *tensors, const char *directory,
                                      size_t rank, size_t ranks, uint64_t step)
{
    if (!tensors || !directory)
        return fail(COVEY_INVALID, "the set or the directory is NULL");
    if (rank >= ranks)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no rank %zu of %zu", rank, ranks);
    if (mkdir(directory, 0777) != 0 && errno != EEXIST)
        return blame_file(directory, fail_errno(errno, "cannot make the directory"));
    char name[64], path[PATH_MAX];
    (void)snprintf(name, sizeof name, "rank-%05zu-of-%05zu.safetensors", rank, ranks);
    COVEY_TRY(path_join(directory, name, path));
    return save(tensors, path, (shard_label){rank, ranks, step});
}
