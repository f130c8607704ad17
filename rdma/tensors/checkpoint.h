/* What one or more safetensors files hold. Everything in it has been checked. */
#pragma once

#include "base/array.h"
#include "base/decode.h"
#include "rdma/tensors/geometry.h"

#include <covey/tensors.h>
#include <jansson.h>
#include <sys/stat.h>

#define HEADER_MOST_BYTES 100000000
#define METADATA_MOST 65536
#define METADATA_KEY "__metadata__"

/* Which save of a mesh a file belongs to. `ranks` is 0 if the file does not say. */
typedef struct {
    uint64_t rank, ranks, step;
} shard_label;

typedef struct checkpoint_file {
    const char *path, *name;
    struct stat seen; /* as it was when its header was read */
    shard_label label;
    const struct checkpoint_file *previous;
} checkpoint_file;

#define FILE_TEXT(file) NAME_TEXT((file)->name)

/* A tensor of a file, which in a shard is a block of a larger one. */
typedef struct {
    const char *key, *name; /* in the file's header, and of the whole tensor */
    const checkpoint_file *file;
    const int64_t *shape, *whole, *start;
    uint32_t dims;
    covey_dtype dtype;
    uint64_t begin, end;  /* in the file */
    const char *checksum; /* of its bytes, if the file records one */
} checkpoint_entry;

/* All zero is closed. */
typedef struct {
    arena memory;
    ARRAY(checkpoint_entry) entries;
    const checkpoint_file *last_file;
    json_t *metadata;
    uint64_t header_bytes; /* of all its files, which may be many links to one */
    bool has_shards;
    bool of_mesh; /* its files are to be those of one save by a mesh */
} checkpoint;

/* Appends a file's entries. It keeps no file open. */
covey_status checkpoint_add(checkpoint *source, const char *path);
void checkpoint_close(checkpoint *source);

/* Puts the entries in the order of entry_compare(), and equal ones in that of their paths. */
void checkpoint_sort(checkpoint *source);

/* The adjacent entries of that name in a sorted checkpoint; NULL if there are none. */
checkpoint_entry *checkpoint_find(const checkpoint *source, const char *name, size_t *count);

/* By name, then start, then shape. */
int entry_compare(const void *first_entry, const void *second_entry);
covey_block entry_block(const checkpoint_entry *entry);
box entry_box(const checkpoint_entry *entry);

/* Opens a regular file for reading. The caller closes it. */
covey_status file_open(const char *path, struct stat *seen, int *result);

/* Fails if the file is not the one whose header was read. */
covey_status checkpoint_file_check(const checkpoint_file *file, int fd);

covey_status file_read(int fd, void *into, uint64_t bytes, uint64_t offset);

/* Passes `status` on, with `path` before the message of a failure. */
covey_status blame_file(const char *path, covey_status status);
