#include "rdma/tensors/shard.h"

#include "base/crypto.h"
#include "base/libcrypto.h"
#include "base/status.h"
#include "rdma/tensors/json.h"
#include "rdma/tensors/set.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECORD_VERSION 1
#define CHECKSUM_KEY "The digest of a block of a shard" /* 32 bytes; files depend on it */
#define CHECKSUM_READ_BYTES ((uint64_t)256 << 10)

/* ---- Checksums ---- */

/* A checksum against accidents, so the key is no secret. BLAKE2b would slow a save severalfold. */
covey_status checksum_start(running_checksum *checksum)
{
    OSSL_LIB_CTX *library;
    COVEY_TRY(crypto_library(&library));
    crypto_scope scope;
    crypto_enter(&scope);
    EVP_MAC *poly1305 = libcrypto.EVP_MAC_fetch(library, "POLY1305", NULL);
    EVP_MAC_CTX *mac = poly1305 ? libcrypto.EVP_MAC_CTX_new(poly1305) : NULL;
    bool started = mac && libcrypto.EVP_MAC_init(mac, (const uint8_t *)CHECKSUM_KEY,
                                                 sizeof CHECKSUM_KEY - 1, NULL);
    covey_status status = started ? COVEY_OK : status_never_ok(crypto_fail("start a checksum"));
    if (started)
        checksum->mac = mac;
    else
        libcrypto.EVP_MAC_CTX_free(mac);
    libcrypto.EVP_MAC_free(poly1305);
    crypto_leave(&scope);
    return status;
}

/* Once it has its key, Poly1305 only computes, and cannot fail. */
void checksum_add(running_checksum *checksum, const void *bytes, size_t length)
{
    (void)libcrypto.EVP_MAC_update(checksum->mac, bytes, length);
}

void checksum_finish(running_checksum *checksum, char text[CHECKSUM_DIGITS + 1])
{
    uint8_t bytes[CHECKSUM_DIGITS / 2];
    (void)libcrypto.EVP_MAC_final(checksum->mac, bytes, &(size_t){0}, sizeof bytes);
    libcrypto.EVP_MAC_CTX_free(checksum->mac);
    for (size_t i = 0; i < sizeof bytes; i++)
        (void)snprintf(text + 2 * i, 3, "%02x", bytes[i]);
}

static covey_status range_checksum(int fd, uint64_t begin, uint64_t end, void *window,
                                   char text[CHECKSUM_DIGITS + 1])
{
    running_checksum checksum;
    COVEY_TRY(checksum_start(&checksum));
    covey_status status = COVEY_OK;
    for (uint64_t at = begin, bytes; at < end && status == COVEY_OK; at += bytes) {
        bytes = end - at < CHECKSUM_READ_BYTES ? end - at : CHECKSUM_READ_BYTES;
        if ((status = file_read(fd, window, bytes, at)) == COVEY_OK)
            checksum_add(&checksum, window, bytes);
    }
    checksum_finish(&checksum, text);
    return status;
}

static covey_status entry_checksum(const checkpoint_entry *entry, char text[CHECKSUM_DIGITS + 1])
{
    if (entry->checksum) {
        memcpy(text, entry->checksum, CHECKSUM_DIGITS + 1);
        return COVEY_OK;
    }
    int fd;
    COVEY_TRY(blame_file(entry->file->path, file_open(entry->file->path, &(struct stat){0}, &fd)));
    void *window = malloc(CHECKSUM_READ_BYTES);
    covey_status status = window ? checkpoint_file_check(entry->file, fd) : fail_no_memory();
    if (status == COVEY_OK)
        status = range_checksum(fd, entry->begin, entry->end, window, text);
    free(window);
    close(fd);
    return blame_file(entry->file->path, status);
}

covey_status entries_agree(const checkpoint_entry *first, const checkpoint_entry *second,
                           bool *agree)
{
    char checksums[2][CHECKSUM_DIGITS + 1] = {"", ""};
    bool alike = first->dtype == second->dtype && entry_compare(first, second) == 0;
    if (alike) {
        COVEY_TRY(entry_checksum(first, checksums[0]));
        COVEY_TRY(entry_checksum(second, checksums[1]));
    }
    *agree = alike && strcmp(checksums[0], checksums[1]) == 0;
    return COVEY_OK;
}

/* ---- Writing a record ---- */

/* As text, since JSON's numbers do not hold every 64-bit one. */
static json_t *label_text(uint64_t number)
{
    char text[24];
    (void)snprintf(text, sizeof text, "%" PRIu64, number);
    return json_string(text);
}

json_t *shard_record_make(const saved_block *blocks, size_t count, const shard_label *label)
{
    json_t *record = json_object(), *places = json_object();
    int failed = json_object_set_new(record, "version", json_integer(RECORD_VERSION));
    if (label->ranks) {
        failed |= json_object_set_new(record, "rank", label_text(label->rank));
        failed |= json_object_set_new(record, "ranks", label_text(label->ranks));
        failed |= json_object_set_new(record, "step", label_text(label->step));
    }
    for (size_t i = 0; i < count && !failed; i++) {
        const covey_block *block = blocks[i].block;
        json_t *place = json_object();
        if (blocks[i].key != block->name)
            failed |= json_object_set_new(place, "name", json_string(block->name));
        uint32_t dims = block->layout.dims;
        failed |= json_object_set_new(place, "whole", json_from_numbers(block->whole, dims));
        failed |= json_object_set_new(place, "start", json_from_numbers(block->start, dims));
        failed |= json_object_set_new(place, "digest", json_string(blocks[i].checksum));
        failed |= json_object_set_new(places, blocks[i].key, place);
    }
    failed |= json_object_set_new(record, "blocks", places);
    char *text = failed ? NULL : json_encode(record);
    json_t *string = text ? json_string(text) : NULL;
    free(text);
    json_decref(record);
    return string;
}

/* ---- Reading a record ---- */

typedef struct {
    checkpoint *source;
    size_t first;
    shard_label label;
    bool has_version;
} record_reader;

static int key_compare(const void *key, const void *entry)
{
    return strcmp(key, ((const checkpoint_entry *)entry)->key);
}

static covey_status entry_place(arena *memory, checkpoint_entry *entry, const json_t *place)
{
    const json_t *whole = json_object_get(place, "whole"), *start = json_object_get(place, "start");
    const json_t *name = json_object_get(place, "name");
    const char *checksum = json_string_value(json_object_get(place, "digest"));
    uint32_t dims = entry->dims;
    covey_block block = entry_block(entry);
    if (json_array_size(whole) != dims || !json_to_numbers(whole, dims, block.whole) ||
        json_array_size(start) != dims || !json_to_numbers(start, dims, block.start) || !checksum ||
        strlen(checksum) != CHECKSUM_DIGITS ||
        (name && (!json_is_string(name) || strcmp(json_string_value(name), METADATA_KEY) == 0)))
        return fail(COVEY_CORRUPT, "the place of \"%s\" is malformed", NAME_TEXT(entry->key));
    uint64_t extent;
    if (block_check(&block, &extent) != COVEY_OK)
        return fail(COVEY_CORRUPT, "%s", covey_error());
    int64_t *numbers = arena_array(memory, 2 * (size_t)dims, sizeof *numbers);
    if (!numbers || !(entry->checksum = arena_text(memory, checksum)) ||
        (name && !(entry->name = arena_text(memory, json_string_value(name)))))
        return fail_no_memory();
    entry->whole = memcpy(numbers, block.whole, dims * sizeof *numbers);
    entry->start = memcpy(numbers + dims, block.start, dims * sizeof *numbers);
    return COVEY_OK;
}

static covey_status on_place_member(json_reader *reader, const char *key, void *place)
{
    json_t *value;
    if (json_object_size(place) > 4)
        return fail(COVEY_CORRUPT, "a block's place has too many members");
    COVEY_TRY(json_read_value(reader, &value));
    return json_object_set_new(place, key, value) == 0 ? COVEY_OK : fail_no_memory();
}

static covey_status on_block(json_reader *reader, const char *key, void *arg)
{
    const record_reader *record = arg;
    checkpoint *source = record->source;
    checkpoint_entry *entry =
        source->entries.count == record->first
            ? NULL
            : bsearch(key, &source->entries.items[record->first],
                      source->entries.count - record->first, sizeof *entry, key_compare);
    if (!entry || entry->checksum)
        return fail(COVEY_CORRUPT, "it places \"%s\" %s", NAME_TEXT(key),
                    entry ? "twice" : "though the file has no such tensor");
    /* Member by member, since a name may be longer than a nested value may. */
    json_t *place = json_object();
    covey_status status =
        place ? json_read_members(reader, on_place_member, place) : fail_no_memory();
    if (status == COVEY_OK)
        status = entry_place(&source->memory, entry, place);
    json_decref(place);
    return status;
}

static covey_status record_set(record_reader *record, const char *key, const json_t *value)
{
    if (!record->has_version) {
        if (strcmp(key, "version") != 0 || !json_is_integer(value))
            return fail(COVEY_CORRUPT, "it does not start with its version");
        if (json_integer_value(value) != RECORD_VERSION)
            return fail(COVEY_INCOMPATIBLE,
                        "it is of version %lld, and Covey %s reads version %d: use a later release",
                        json_integer_value(value), covey_version(), RECORD_VERSION);
        record->has_version = true;
        return COVEY_OK;
    }
    uint64_t *number = strcmp(key, "rank") == 0    ? &record->label.rank
                       : strcmp(key, "ranks") == 0 ? &record->label.ranks
                       : strcmp(key, "step") == 0  ? &record->label.step
                                                   : NULL;
    const char *text = json_string_value(value);
    errno = 0;
    if (number && text && *text && !text[strspn(text, "0123456789")]) {
        *number = strtoull(text, NULL, 10);
        if (!errno)
            return COVEY_OK;
    }
    return fail(COVEY_CORRUPT, "its \"%s\" is unknown or malformed", NAME_TEXT(key));
}

static covey_status on_record_member(json_reader *reader, const char *key, void *arg)
{
    record_reader *record = arg;
    if (record->has_version && strcmp(key, "blocks") == 0)
        return json_read_members(reader, on_block, record);
    json_t *value;
    COVEY_TRY(json_read_value(reader, &value));
    covey_status status = record_set(record, key, value);
    json_decref(value);
    return status;
}

covey_status shard_record_read(const char *record, checkpoint *source, size_t first,
                               shard_label *label)
{
    record_reader reader = {.source = source, .first = first};
    COVEY_TRY(json_read_document(record, strlen(record), on_record_member, &reader));
    for (size_t i = first; i < source->entries.count; i++)
        if (!source->entries.items[i].checksum)
            return fail(COVEY_CORRUPT, "it has no place for \"%s\"",
                        NAME_TEXT(source->entries.items[i].key));
    if (reader.label.ranks && reader.label.rank >= reader.label.ranks)
        return fail(COVEY_CORRUPT, "there is no rank %" PRIu64 " of %" PRIu64, reader.label.rank,
                    reader.label.ranks);
    *label = reader.label;
    return COVEY_OK;
}

/* ---- Checkpoints of shards ---- */

static const char *label_words(const shard_label *label, char text[96])
{
    (void)snprintf(text, 96, "is of step %" PRIu64 " on %" PRIu64 " ranks", label->step,
                   label->ranks);
    return label->ranks ? text : "records no step";
}

static covey_status check_labels(checkpoint *source)
{
    const checkpoint_file *last = source->last_file;
    size_t files = 0;
    char words[2][96];
    for (const checkpoint_file *file = last; file; file = file->previous, files++)
        if (file->label.ranks != last->label.ranks || file->label.step != last->label.step)
            return fail(COVEY_CORRUPT, "%s %s, but %s %s" NOT_ONE_SAVE, FILE_TEXT(file),
                        label_words(&file->label, words[0]), FILE_TEXT(last),
                        label_words(&last->label, words[1]));
    /* If any rank is missing, then one of the first `files` + 1 is. */
    bool *present = arena_array(&source->memory, files + 1, sizeof *present);
    if (!present)
        return fail_no_memory();
    for (const checkpoint_file *file = last; file; file = file->previous)
        if (file->label.rank <= files)
            present[file->label.rank] = true;
    for (size_t rank = 0; rank <= files && rank < source->last_file->label.ranks; rank++)
        if (!present[rank])
            return fail(COVEY_NOT_FOUND, "the shard of rank %zu of %" PRIu64 " is missing", rank,
                        source->last_file->label.ranks);
    return COVEY_OK;
}

static covey_status check_same_tensor(const checkpoint_entry *first, const checkpoint_entry *second)
{
    if (first->dtype == second->dtype && first->dims == second->dims &&
        memcmp(first->whole, second->whole, first->dims * sizeof *first->whole) == 0)
        return COVEY_OK;
    char shapes[2][SHAPE_TEXT_BYTES];
    return fail(COVEY_CORRUPT, "tensor \"%s\" is %s %s in %s, but %s %s in %s" NOT_ONE_SAVE,
                NAME_TEXT(first->name), covey_dtype_name(first->dtype),
                shape_text(first->whole, first->dims, shapes[0]), FILE_TEXT(first->file),
                covey_dtype_name(second->dtype), shape_text(second->whole, second->dims, shapes[1]),
                FILE_TEXT(second->file));
}

static covey_status check_replica(const checkpoint_entry *first, const checkpoint_entry *second)
{
    bool agree;
    COVEY_TRY(entries_agree(first, second, &agree));
    if (agree)
        return COVEY_OK;
    box area = entry_box(first);
    char text[SHAPE_TEXT_BYTES];
    return fail(COVEY_CORRUPT,
                "%s and %s have different values for tensor \"%s\" in %s: remove the stale files, "
                "or name the tensor differently on each rank if it is no replica",
                FILE_TEXT(first->file), FILE_TEXT(second->file), NAME_TEXT(first->name),
                box_text(&area, first->dims, text));
}

static covey_status drop_replicas(checkpoint *source)
{
    size_t kept = 0;
    for (size_t i = 0; i < source->entries.count; i++) {
        const checkpoint_entry *entry = &source->entries.items[i];
        const checkpoint_entry *before = kept ? &source->entries.items[kept - 1] : NULL;
        if (before && strcmp(before->name, entry->name) == 0)
            COVEY_TRY(check_same_tensor(before, entry));
        if (before && entry_compare(before, entry) == 0)
            COVEY_TRY(check_replica(before, entry));
        else
            source->entries.items[kept++] = *entry;
    }
    source->entries.count = kept;
    return COVEY_OK;
}

/*
 * One tensor's entries are sorted by their starts, and so by the first dimension in which those
 * differ. An entry can overlap only the ones that start before it ends in that dimension.
 */
static covey_status check_overlaps(const checkpoint_entry *entries, size_t count)
{
    uint32_t dims = entries->dims, along = 0;
    while (along + 1 < dims && entries->start[along] == entries[count - 1].start[along])
        along++;
    for (size_t i = 0; i + 1 < count; i++) {
        box first = entry_box(&entries[i]), shared;
        int64_t end = first.start[along] + first.shape[along];
        for (size_t j = i + 1; j < count && entries[j].start[along] < end; j++) {
            box second = entry_box(&entries[j]);
            char boxes[2][SHAPE_TEXT_BYTES];
            if (box_intersect(&first, &second, dims, &shared))
                return fail(COVEY_CORRUPT,
                            "%s holds %s of tensor \"%s\", and %s the overlapping %s" NOT_ONE_SAVE,
                            FILE_TEXT(entries[i].file), box_text(&first, dims, boxes[0]),
                            NAME_TEXT(entries->name), FILE_TEXT(entries[j].file),
                            box_text(&second, dims, boxes[1]));
        }
    }
    return COVEY_OK;
}

/* The entries do not overlap, so they cover the tensor if their sizes add up to it. */
static covey_status check_cover(const checkpoint_entry *entries, size_t count)
{
    box whole = {0};
    memcpy(whole.shape, entries->whole, entries->dims * sizeof *whole.shape);
    uint64_t missing = box_elements(&whole, entries->dims);
    for (size_t i = 0; i < count; i++) {
        box held = entry_box(&entries[i]);
        missing -= box_elements(&held, entries->dims);
    }
    char text[SHAPE_TEXT_BYTES];
    if (missing)
        return fail(COVEY_NOT_FOUND,
                    "its shards lack %" PRIu64 " elements of tensor \"%s\" %s: a rank's file is "
                    "missing",
                    missing, NAME_TEXT(entries->name),
                    shape_text(whole.shape, entries->dims, text));
    return COVEY_OK;
}

covey_status shards_join(checkpoint *source)
{
    if (source->of_mesh)
        COVEY_TRY(check_labels(source));
    checkpoint_sort(source);
    COVEY_TRY(drop_replicas(source));
    for (size_t i = 0, count; i < source->entries.count; i += count) {
        const checkpoint_entry *entries =
            checkpoint_find(source, source->entries.items[i].name, &count);
        COVEY_TRY(check_overlaps(entries, count));
        if (source->of_mesh)
            COVEY_TRY(check_cover(entries, count));
    }
    return COVEY_OK;
}
