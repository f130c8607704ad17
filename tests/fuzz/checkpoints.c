/*
 * Safetensors files and their indexes. The last file written is the one that is loaded. Steps:
 *   a, b DATA HEADER   the file of that name: a header, after its length, and so many bytes of data
 *   r BYTES            the file `a`, as it is
 *   i TEXT             an index
 */
#include "rdma/tensors/resolve.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_DATA_BYTES 65536

static void file_write(const char *name, const script *step)
{
    uint64_t data = script_number(step, 0) % MOST_DATA_BYTES, header = step->length - sizeof data;
    uint8_t *bytes = malloc(step->length + data);
    memcpy(bytes, step->bytes, step->length);
    memcpy(bytes, &header, sizeof header);
    for (size_t i = 0; i < data; i++)
        bytes[step->length + i] = (uint8_t)(i * 7);
    scratch_write(name, bytes, step->length + data);
    free(bytes);
}

static bool headers_read(const char *path)
{
    checkpoint source = {0};
    bool sound = taken(checkpoint_open(path, &source));
    for (size_t i = 0; sound && i < source.entries.count; i++) {
        const checkpoint_entry *entry = &source.entries.items[i];
        expect(entry->begin <= entry->end && entry->end <= (uint64_t)entry->file->seen.st_size);
        size_t count;
        const checkpoint_entry *first = checkpoint_find(&source, entry->name, &count);
        expect(first && first <= entry && entry < first + count);
        expect(count == 1 || source.has_shards);
    }
    checkpoint_close(&source);
    return sound;
}

/* What loads can be saved, and comes back the same. */
static bool round_trip(covey_transport *transport, const char *path)
{
    covey_tensors *first, *second;
    uint64_t first_hash, second_hash;
    if (!taken(covey_tensors_load(transport, path, NULL, &first)))
        return false;
    expect_ok(covey_tensors_save(first, scratch_path("saved")));
    expect_ok(covey_tensors_load(transport, scratch_path("saved"), NULL, &second));
    expect_ok(covey_tensors_hash(first, &first_hash));
    expect_ok(covey_tensors_hash(second, &second_hash));
    expect(first_hash == second_hash && covey_tensors_count(first) == covey_tensors_count(second));
    covey_tensors_release(first);
    covey_tensors_release(second);
    return true;
}

bool fuzz_checkpoints(const char *input, size_t size)
{
    const char *name = "a";
    for (script step = script_open(input, size); script_next(&step);) {
        name = step.command == 'i' ? "i.json" : step.command == 'b' ? "b" : "a";
        if (step.command == 'i' || step.command == 'r' || step.length < sizeof(uint64_t))
            scratch_write(name, step.bytes, step.length);
        else
            file_write(name, &step);
    }
    bool sound = headers_read(scratch_path(name));
    if (sound) {
        covey_transport *transport;
        expect_ok(covey_transport_create(NULL, &transport));
        sound = round_trip(transport, scratch_path(name));
        covey_transport_destroy(transport);
    }
    static const char *const written[] = {"a", "b", "i.json", "saved"};
    for (size_t i = 0; i < sizeof written / sizeof *written; i++)
        unlink(scratch_path(written[i]));
    return sound;
}
