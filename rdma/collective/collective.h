/*
 * One collective: what it sends in each round of the exchange, and what it does with what comes.
 *
 * Most are *direct*: each round carries the next part of the block that a peer needs. A large
 * all-reduce or broadcast is *split*, so that no member sends the whole to everybody. Each member
 * then owns one piece of every chunk. Round k brings the owner the inputs of its piece of chunk k,
 * and round k + EXCHANGE_LEAD takes its result to the others.
 */
#pragma once

#include "base/array.h"
#include "rdma/collective/exchange.h"
#include "rdma/gpu/memory.h"

#include <covey/snapshot.h>

typedef enum {
    COLLECTIVE_BARRIER = 1,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_ALL_GATHER,
    COLLECTIVE_ALL_TO_ALL,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_ALL_REDUCE,
    COLLECTIVE_CATCH_UP, /* a round of versions, and then a broadcast if they differ */
} collective_kind;

/* As the program gave it. */
typedef struct {
    collective_kind kind;
    void *to;
    const void *from;
    uint64_t count; /* of a block's elements; or of `parts` */
    covey_dtype dtype;
    int32_t reduction;
    size_t root;
    uint64_t *version;
    const covey_extent *parts;
} collective_request;

typedef struct {
    exchange *messages;
    round_header header;
    collective_kind pattern; /* the kind, but a catch-up's is a barrier and then a broadcast */
    char *to;
    const char *from;
    uint32_t root;
    uint64_t gpus; /* those that hold its memory; see gpu_bit() */

    bool is_split;
    uint64_t step; /* the bytes of a block's part, or of a piece */
    uint64_t next_to_send, next_to_consume, first_round, end_round;
    ARRAY(gpu_piece) copies; /* on the GPU, to be made together */

    /* Of a catch-up, whose `to` is a copy of the state. */
    uint64_t *version, newest;
    ARRAY(covey_extent) parts;
} collective;

/* Checks the request. collective_clear() must follow, even if this fails. */
covey_status collective_init(collective *self, exchange *messages,
                             const collective_request *request);
void collective_clear(collective *self);

#define HEADER_TEXT_BYTES 128

/* Such as "broadcast of 8 bytes from member 2". The header may be a peer's. */
const char *header_describe(const round_header *header, char text[HEADER_TEXT_BYTES]);

/* Whether it is over in microseconds once the peers have begun, so that any thread may run it. */
bool collective_is_quick(const collective *self);

/* It takes the rounds from `first_round` up to `end_round`. A catch-up may add more on the way. */
void collective_begin(collective *self, uint64_t first_round);

typedef enum {
    COLLECTIVE_MOVED,   /* it has sent or consumed a round */
    COLLECTIVE_BLOCKED, /* on collective_awaited(), or on its writes */
    COLLECTIVE_DONE,
} collective_progress;

covey_status collective_advance(collective *self, collective_progress *progress);

/* The round whose messages it waits for, or 0. */
uint64_t collective_awaited(const collective *self);

/* Gives COVEY_DEADLINE, and names a member that it waits for. */
covey_status collective_time_out(const collective *self);
