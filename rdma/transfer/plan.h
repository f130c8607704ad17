/*
 * Every transfer is a run of a plan; covey_write() makes a plan of one range.
 *
 * Each range becomes *pieces*: rows of equal length, with one stride at each end. The pieces are
 * grouped into *segments*, one for each peer and pair of devices, because one backend serves a
 * whole segment. Apart from each segment's path, a plan does not change once it is built.
 */
#pragma once

#include "base/array.h"
#include "rdma/memory/buffer.h"

#include <covey/plan.h>

#define NO_SEGMENT UINT32_MAX
#define MOST_PIECES ((size_t)1 << 24)

/* A buffer or grant of the segment's peer, as its handle describes it. */
typedef struct {
    uint64_t id, generation;
    uint64_t reach; /* past the last byte that the plan can touch */
} plan_remote;

typedef struct {
    uint32_t local, remote; /* indices into the segment's `locals` and `remotes` */
    uint64_t local_offset, remote_offset;
    uint64_t bytes, rows, local_stride, remote_stride;
} plan_piece;

typedef struct {
    uint32_t next; /* the same peer's next segment, or NO_SEGMENT */
    covey_device local_device, remote_device;
    ARRAY(covey_buffer *) locals; /* retained */
    ARRAY(plan_remote) remotes;
    ARRAY(plan_piece) pieces;             /* none is empty */
    uint64_t bytes;                       /* of a whole run, or of one page of each piece */
    id_map local_numbers, remote_numbers; /* only while it is built */
    struct transfer_path *path;
} plan_segment;

typedef struct {
    covey_peer id;
    net_address address;
    uint32_t first_segment;
} plan_peer;

typedef struct {
    uint32_t segment, first_piece, piece_count;
    uint64_t bytes;
} plan_range;

struct covey_plan {
    covey_transport *transport;
    size_t references;
    covey_access access; /* needed of the remote buffers: both, for an atomic */
    bool reusable;       /* made by the user, rather than for one run */
    bool paged;
    bool uniform; /* one segment, whose piece i is range i, all of one size */
    uint64_t local_pages, remote_pages;
    ARRAY(plan_peer) peers;
    ARRAY(plan_segment) segments;
    ARRAY(plan_range) ranges; /* only if it is reusable */
    size_t piece_count;
    id_map peer_numbers; /* only while it is built */
};

/* A plan for one run. An atomic's range has no local buffer. Needs no lock. */
covey_status plan_make(covey_transport *transport, covey_access access, const covey_range *ranges,
                       size_t count, covey_plan **plan);

/* The same for another range of the two buffers that `model`, a plan of one range, joins. */
covey_status plan_make_like(const covey_plan *model, uint64_t local_offset, uint64_t remote_offset,
                            uint64_t bytes, covey_plan **plan);

/* Needs the lock only if the plan has run. */
void plan_release(covey_plan *plan);
