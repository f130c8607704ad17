/*
 * Sets of named, registered tensors, and safetensors checkpoints. None of this needs actors.
 *
 * A set's blocks never change, only their values, and every function may be called from any thread.
 * Those that create, load, save, copy or hash take time in proportion to the bytes: call them from
 * the controller or a dedicated actor. Copies, saves and hashes of GPU memory follow the default
 * stream, as cudaMemcpy() does.
 */
#ifndef COVEY_TENSORS_H
#define COVEY_TENSORS_H

#include <covey/transport.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Blocks ---- */

/** A named tensor, or a box of one, and where it lies in this process. */
typedef struct covey_block {
    const char *name;
    covey_layout layout;           /**< The box's own shape, and its strides in memory. */
    int64_t whole[COVEY_MAX_DIMS]; /**< The tensor's shape. All zero: the box is all of it. */
    int64_t start[COVEY_MAX_DIMS]; /**< The box's first element, in the tensor. */
    void *data;                    /**< Host or GPU memory. NULL asks the set to allocate it. */
    covey_buffer *buffer; /**< The caller's buffer that holds `data`. NULL: the set registers it. */
} covey_block;

/**
 * Narrows a block that has no `data` yet to part `rank` of `ranks` along `dimension`. Earlier parts
 * are one longer where the length does not divide, and a part may be empty.
 */
COVEY_API covey_status covey_block_shard(covey_block *block, uint32_t dimension, size_t rank,
                                         size_t ranks);

/** Sets the block's `layout` and `data` to a DLPack tensor's, which the caller keeps alive. */
COVEY_API covey_status covey_block_from_tensor(const struct DLManagedTensor *tensor,
                                               covey_block *block);

/* ---- Sets ---- */

typedef struct covey_tensors covey_tensors;

typedef struct covey_tensors_options {
    size_t size;
    covey_device device; /**< Where blocks without `data` go, zeroed and in one allocation. */
    covey_access access; /**< What peers may do with the memory that the set registers. */
    const char *const *metadata; /**< Key, value, key, value and so on, ending in NULL. Copied. */
    covey_release_fn *release;   /**< Runs once all memory is let go. Not if creation fails. */
    void *release_arg;
} covey_tensors_options;

/**
 * Copies the blocks and registers their memory, which must stay valid until it is released. Blocks
 * may share memory, as the parts of a fused tensor do. They may share a name, and even elements,
 * which a read then puts in each of them; such a set cannot be saved. The caller owns one
 * reference, and must give it up before the transport ends.
 */
COVEY_API covey_status covey_tensors_create(covey_transport *transport, const covey_block *blocks,
                                            size_t count, const covey_tensors_options *options,
                                            covey_tensors **tensors);

/**
 * A set that an actor's handler makes belongs to that actor, as its buffers would: the actor's
 * failure gives up the reference. After this call it does not, and somebody else must.
 */
COVEY_API void covey_tensors_disown(covey_tensors *tensors);

/** Takes another reference. Returns `tensors`. */
COVEY_API covey_tensors *covey_tensors_retain(covey_tensors *tensors);

/**
 * Gives up a reference without blocking; the last one drops the buffers. Accepts NULL. In a handler
 * of the actor that owns the set, it gives up the actor's own reference. So call
 * covey_tensors_disown() before handing that reference on.
 */
COVEY_API void covey_tensors_release(covey_tensors *tensors);

/**
 * covey_tensors_release() with a future that ends as covey_buffer_drop()'s does. It fails with
 * COVEY_INVALID if somebody else still has a reference. A block's given `buffer` is not dropped, so
 * peers reach it still.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_tensors_drop(covey_tensors *tensors,
                                                          covey_duration timeout);

/** How many blocks it has. */
COVEY_API size_t covey_tensors_count(const covey_tensors *tensors);

/** The size of all its blocks' elements. */
COVEY_API uint64_t covey_tensors_bytes(const covey_tensors *tensors);

/**
 * Block `index` in the order given, lent, with `whole`, `data` and `buffer` filled in; the last two
 * are NULL if it is empty. NULL past the end.
 */
COVEY_API const covey_block *covey_tensors_block(const covey_tensors *tensors, size_t index);

/** The index of a block with that name, or COVEY_NOT_FOUND. */
COVEY_API covey_status covey_tensors_find(const covey_tensors *tensors, const char *name,
                                          size_t *index);

/** As in the options; lent, and never NULL. */
COVEY_API const char *const *covey_tensors_metadata(const covey_tensors *tensors);

/* ---- Values, wherever they live ---- */

/** Copy a block's elements to or from dense, row-major host memory of exactly their size. */
COVEY_API covey_status covey_tensors_get(const covey_tensors *tensors, size_t index, void *values,
                                         uint64_t bytes);
COVEY_API covey_status covey_tensors_put(covey_tensors *tensors, size_t index, const void *values,
                                         uint64_t bytes);

/**
 * A checksum of every element with its tensor's name and its place there. It does not depend on how
 * tensors are cut up: the hashes of a model's shards add up, modulo 2^64, to the model's.
 */
COVEY_API covey_status covey_tensors_hash(const covey_tensors *tensors, uint64_t *hash);

/* ---- Checkpoints ---- */

/**
 * Sees tensor `index` of a checkpoint, in order of name, and may narrow `block` or give it memory.
 * Returns COVEY_OK to take it, COVEY_NOT_FOUND to pass it over, or an error to end the load.
 */
typedef covey_status covey_select_fn(void *arg, size_t index, covey_block *block);

typedef struct covey_load_options {
    size_t size;
    covey_device device;     /**< Where the blocks go, unless `select` gives them memory. */
    covey_select_fn *select; /**< Default: every tensor, whole. */
    void *select_arg;
    bool shapes_only; /**< Allocate the blocks, and leave them zero. */
} covey_load_options;

/**
 * Makes a set from a safetensors file, a Hugging Face index of several, or a directory, and keeps
 * the metadata. A directory gives what transformers would load from it, or else a mesh's shards as
 * one checkpoint. One shard's file, with no `select`, gives the blocks that were saved, each with
 * its place. It reads only the blocks that it takes, with progress on a terminal. The caller owns
 * one reference, as after covey_tensors_create(); peers may read and write the set.
 */
COVEY_API covey_status covey_tensors_load(covey_transport *transport, const char *path,
                                          const covey_load_options *options,
                                          covey_tensors **tensors);

/** Fills every block from such a checkpoint. A mismatch or gap is refused before any change. */
COVEY_API covey_status covey_tensors_fill(covey_tensors *tensors, const char *path);

/**
 * Writes a safetensors file with the metadata, and each block as a tensor of its own shape. If a
 * block is part of a larger tensor, the file is a shard, and records each block's place. `path`
 * gets the whole new file, flushed to disk, or stays as it was. A file that is replaced passes on
 * its mode, and its owner and group where the process may set them. A symbolic link is replaced,
 * not followed.
 */
COVEY_API covey_status covey_tensors_save(const covey_tensors *tensors, const char *path);

/**
 * Saves one rank's part of a mesh's checkpoint in `directory`, which it makes if need be. Every
 * rank gives the same `step`, and another at each save. The directory then loads only while it
 * holds all `ranks` shards of one step, and no others.
 */
COVEY_API covey_status covey_tensors_save_shard(const covey_tensors *tensors, const char *directory,
                                                size_t rank, size_t ranks, uint64_t step);

#ifdef __cplusplus
}
#endif
#endif
