/*
 * Plans: many ranges over many buffers and peers, checked and prepared once and run many times.
 *
 * Every function may be called from any thread, and runs of one plan may overlap. A run has one
 * result for each peer, in the order of their first ranges; a failed peer does not hold up the
 * rest. Once a buffer is dropped or a grant revoked, runs fail for that peer with COVEY_STALE.
 */
#ifndef COVEY_PLAN_H
#define COVEY_PLAN_H

#include <covey/transport.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct covey_plan covey_plan;

/** Repeats a range `count` times, so many bytes apart at each end. */
typedef struct covey_stride {
    uint64_t count;
    uint64_t local, remote;
} covey_stride;

/** `local` is the first run of bytes. Its repeats may lie anywhere in the same buffer. */
typedef struct covey_range {
    covey_view local;
    const covey_handle *remote;
    uint64_t offset;             /**< Of the first run, in `remote`. */
    const covey_stride *strides; /**< Outermost first; up to COVEY_MAX_DIMS. */
    size_t stride_count;
} covey_range;

/** An array of pages at each end, such as one layer of a KV cache. */
typedef struct covey_pages {
    covey_view local; /**< All the local pages. */
    const covey_handle *remote;
    uint64_t offset; /**< Of remote page 0. Pages go on to the buffer's end. */
    uint64_t page_bytes;
    uint64_t local_stride, remote_stride; /**< From one page to the next; 0 means `page_bytes`. */
} covey_pages;

/**
 * `direction` is COVEY_WRITE (local to remote) or COVEY_READ. Everything is copied, and no peer is
 * asked yet. The caller owns the plan, which may outlive its buffers and its transport.
 */
COVEY_API covey_status covey_plan_create(covey_transport *transport, covey_access direction,
                                         const covey_range *ranges, size_t count,
                                         covey_plan **plan);

/** The same, for covey_plan_run_pages(). With a grant's handle, each run is checked against it. */
COVEY_API covey_status covey_plan_create_paged(covey_transport *transport, covey_access direction,
                                               const covey_pages *arrays, size_t count,
                                               covey_plan **plan);

/** Runs that have started go on. Never blocks. Accepts NULL. */
COVEY_API void covey_plan_destroy(covey_plan *plan);

/** How many peers the plan has, and the peer of result `index` (0 if there is none). */
COVEY_API size_t covey_plan_peer_count(const covey_plan *plan);
COVEY_API covey_peer covey_plan_peer(const covey_plan *plan, size_t index);

/** Connects and attaches now, which the first run would otherwise do. Moves nothing. */
COVEY_API COVEY_MUST_USE covey_future *covey_plan_prepare(covey_plan *plan,
                                                          const covey_transfer_options *options);

/** Moves every range, in no order. Ends as covey_write() does. */
COVEY_API COVEY_MUST_USE covey_future *covey_plan_run(covey_plan *plan,
                                                      const covey_transfer_options *options);

/** Moves the ranges with these numbers, which are copied. Other peers succeed unnotified. */
COVEY_API COVEY_MUST_USE covey_future *covey_plan_run_some(covey_plan *plan,
                                                           const uint32_t *indices, size_t count,
                                                           const covey_transfer_options *options);

/** In every array, moves between local page `local[i]` and remote page `remote[i]`. Copies both. */
COVEY_API COVEY_MUST_USE covey_future *covey_plan_run_pages(covey_plan *plan, const uint32_t *local,
                                                            const uint32_t *remote, size_t count,
                                                            const covey_transfer_options *options);

#ifdef __cplusplus
}
#endif
#endif
