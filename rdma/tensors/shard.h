/*
 * Shards: files that hold blocks of larger tensors, and record where each belongs. The record is
 * stored data, whose format docs/tensors.md gives. Its "digest" member is called a checksum here,
 * to tell it from sweep.h's, which is never stored.
 */
#pragma once

#include "rdma/tensors/checkpoint.h"

#include <openssl/types.h>

#define SHARD_KEY "covey.shard"

/* Ends the message about two files that do not belong together. */
#define NOT_ONE_SAVE ", so they are not of one save: remove the stale files, or save again"

/* ---- Checksums, by which replicas are compared without being read ---- */

#define CHECKSUM_DIGITS 32

typedef struct {
    EVP_MAC_CTX *mac;
} running_checksum;

/* If it starts, it must be finished, which frees it. */
covey_status checksum_start(running_checksum *checksum);
void checksum_add(running_checksum *checksum, const void *bytes, size_t length);
void checksum_finish(running_checksum *checksum, char text[CHECKSUM_DIGITS + 1]);

/* Whether two entries are the same block with the same bytes. Reads one that has no checksum. */
covey_status entries_agree(const checkpoint_entry *first, const checkpoint_entry *second,
                           bool *agree);

/* ---- Records ---- */

typedef struct {
    const covey_block *block;
    const char *key;
    char checksum[CHECKSUM_DIGITS + 1];
} saved_block;

/* The string for SHARD_KEY; NULL if memory has run out. */
json_t *shard_record_make(const saved_block *blocks, size_t count, const shard_label *label);

/* Places the entries from `first` on, which are one file's and in order of key. */
covey_status shard_record_read(const char *record, checkpoint *source, size_t first,
                               shard_label *label);

/* ---- Checkpoints of shards ---- */

/*
 * Sorts the entries, keeps one of each block's replicas, and fails unless they are of one save.
 * Then no two entries overlap, and if `source->of_mesh` they cover every tensor.
 */
covey_status shards_join(checkpoint *source);
