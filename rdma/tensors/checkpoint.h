/* What a safetensors file, or an index of several, holds. Everything in it has been checked. */
#pragma once

#include "base/decode.h"

#include <covey/tensors.h>
#include <jansson.h>
#include <sys/stat.h>

#define HEADER_MOST_BYTES 100000000
#define METADATA_MOST 65536
#define METADATA_KEY "__metadata__"

typedef struct {
    const char *path;
    struct stat seen; /* as it was when its header was read */
} checkpoint_file;

typedef struct {
    const char *name;
    const checkpoint_file *file;
    const int64_t *shape;
    uint32_t dims;
    covey_dtype dtype;
    uint64_t begin, end; /* in the file */
} checkpoint_entry;

/* All zero is closed. */
typedef struct {
    arena memory;
    checkpoint_entry *entries; /* in order of name */
    size_t count, capacity;
    json_t *metadata;
    uint64_t header_bytes; /* of all its files, which may be many links to one */
} checkpoint;

/* Close it after a failure too. It keeps no file open. */
covey_status checkpoint_open(const char *path, checkpoint *source);
void checkpoint_close(checkpoint *source);

const checkpoint_entry *checkpoint_find(const checkpoint *source, const char *name);
covey_block checkpoint_block(const checkpoint_entry *entry);

/* Opens one of its files again. The caller closes `fd`. */
covey_status checkpoint_file_open(const checkpoint_file *file, int *fd);

/* Fails if the file is not the one whose header was read. */
covey_status checkpoint_file_check(const checkpoint_file *file, int fd);

covey_status file_read(int fd, void *into, uint64_t bytes, uint64_t offset);

/* Passes `status` on, with `path` before the message of a failure. */
covey_status blame_file(const char *path, covey_status status);
