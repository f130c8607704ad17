/*
 * Snapshots: bulk data that is passed by value, beside a message.
 *
 * The sender copies its memory into a snapshot, may change that memory at once, and puts the
 * snapshot's ticket in its message. Each receiver fetches the bytes into memory of its own. GPU
 * memory is copied on its GPU. Every function may be called from any thread, and the caller
 * releases the futures.
 */
#ifndef COVEY_SNAPSHOT_H
#define COVEY_SNAPSHOT_H

#include <covey/transport.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * The memory of a process's snapshots. It is used again, since peers have it mapped already. What
 * has been idle for two seconds is freed, as is idle memory beyond twice COVEY_SNAPSHOT_BYTES.
 */
typedef struct covey_snapshot_pool covey_snapshot_pool;

/** The caller owns the pool, which belongs to no actor, and destroys it before the transport. */
COVEY_API covey_status covey_snapshot_pool_create(covey_transport *transport,
                                                  covey_snapshot_pool **pool);

/** Cancels its snapshots and frees their memory. No take may be running. Accepts NULL. */
COVEY_API void covey_snapshot_pool_destroy(covey_snapshot_pool *pool);

/** The bytes of the snapshots that are held now, and of all the pool's memory, idle or not. */
COVEY_API void covey_snapshot_pool_usage(covey_snapshot_pool *pool, uint64_t *held,
                                         uint64_t *allocated);

/** COVEY_SNAPSHOT_BYTES. A sender should wait while one receiver has this much left to fetch. */
COVEY_API uint64_t covey_snapshot_pool_window(const covey_snapshot_pool *pool);

/** A stretch of this process's host or GPU memory. */
typedef struct covey_extent {
    void *data;
    uint64_t bytes;
} covey_extent;

/** Names a snapshot. A plain value that holds no keys; copy it and send it anywhere. */
typedef struct covey_ticket {
    covey_handle memory; /**< Its `owner` and `device` are the snapshot's. The rest is Covey's. */
    covey_handle stamps;
    uint64_t offset, bytes, slot, stamp, tag;
} covey_ticket;

typedef struct covey_snapshot_options {
    size_t size;
    size_t readers; /**< How many covey_snapshot_release() calls end it. Default: only a cancel. */
    void *stream;   /**< The CUstream in which GPU memory is copied. Default: the default stream. */
} covey_snapshot_options;

/**
 * Copies `extents`, which are all on one device, and returns once that is done; on a GPU, that is
 * after the work now in the stream. The future stands for the snapshot, which is held until it
 * ends: by the last reader's release, or by covey_future_cancel(). Cancel it if the message fails
 * or a reader dies. If the future has failed on return, `ticket` is not set.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_snapshot_take(covey_snapshot_pool *pool, const covey_extent *extents, size_t count,
                    const covey_snapshot_options *options, covey_ticket *ticket);

/**
 * Fills `extents`, on any devices, whose sizes are those that the snapshot was taken from. They
 * need not be registered, and must stay valid until the future ends. If it succeeds they hold that
 * snapshot's bytes; a snapshot that ended before or during the fetch gives COVEY_STALE.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_snapshot_fetch(covey_transport *transport,
                                                            const covey_ticket *ticket,
                                                            const covey_extent *extents,
                                                            size_t count,
                                                            const covey_transfer_options *options);

/** A fetch's read, for covey_transfer_backend() and covey_transfer_path(), or NULL. Lent. */
COVEY_API const covey_future *covey_snapshot_transfer(const covey_future *fetch);

/** Tells the owner that one reader has done with the snapshot, whether or not it fetched. */
COVEY_API COVEY_MUST_USE covey_future *covey_snapshot_release(covey_snapshot_pool *pool,
                                                              const covey_ticket *ticket);

#ifdef __cplusplus
}
#endif
#endif
