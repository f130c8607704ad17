#include "rdma/collective/collective.h"

#include "base/status.h"
#include "rdma/collective/reduce.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* What a member sends in all, up to which one round beats the three of a split collective. */
#define QUICK_BYTES ((uint64_t)64 << 10)

/* Keeps pieces aligned for every dtype, and in cache lines of their own. */
#define PIECE_ALIGNMENT 64

bool collective_is_quick(const collective *self)
{
    return !self->header.on_gpu && self->header.kind != COLLECTIVE_CATCH_UP &&
           self->header.bytes <= QUICK_BYTES / self->messages->ranks;
}

void collective_begin(collective *self, uint64_t first_round)
{
    uint32_t ranks = self->messages->ranks;
    uint64_t bytes = self->header.bytes, rounds = 1;
    self->step = self->messages->windows[self->header.on_gpu].slot_bytes;
    self->is_split =
        (self->pattern == COLLECTIVE_ALL_REDUCE || self->pattern == COLLECTIVE_BROADCAST) &&
        ranks > 2 && bytes * ranks > QUICK_BYTES;
    if (self->is_split) { /* a message holds an input, and a result */
        self->step = MIN(self->step / 2, roundup(howmany(bytes, ranks), PIECE_ALIGNMENT));
        rounds = howmany(bytes, self->step * ranks) + EXCHANGE_LEAD;
    } else if (self->pattern != COLLECTIVE_BARRIER && bytes > self->step) {
        rounds = howmany(bytes, self->step);
    }
    if (self->version)
        self->header.version = *self->version;
    self->next_to_send = self->next_to_consume = self->first_round = first_round;
    self->end_round = first_round + rounds;
}

/* ---- The parts of a block ---- */

/* Part `index`, which is empty past the block's end. */
static covey_span block_part(const collective *self, uint64_t index)
{
    uint64_t bytes = self->pattern == COLLECTIVE_BARRIER ? 0 : self->header.bytes;
    uint64_t offset = MIN(index * self->step, bytes);
    return (covey_span){offset, MIN(self->step, bytes - offset)};
}

/* The part of the input that `owner` is sent in that round. */
static covey_span input_part(const collective *self, uint64_t round, uint32_t owner)
{
    uint64_t index = round - self->first_round;
    if (self->is_split)
        return block_part(self, index * self->messages->ranks + owner);
    covey_span part = block_part(self, index);
    if (self->pattern == COLLECTIVE_ALL_TO_ALL || self->pattern == COLLECTIVE_REDUCE_SCATTER)
        part.offset += owner * self->header.bytes;
    return part;
}

/* The part of the result that `owner` sends in that round. */
static covey_span result_part(const collective *self, uint64_t round, uint32_t owner)
{
    if (!self->is_split || round < self->first_round + EXCHANGE_LEAD)
        return (covey_span){0};
    return input_part(self, round - EXCHANGE_LEAD, owner);
}

static bool has_input(const collective *self, uint32_t rank)
{
    return self->pattern != COLLECTIVE_BROADCAST || rank == self->root;
}

static bool needs_result(const collective *self, uint32_t rank)
{
    return self->pattern != COLLECTIVE_BROADCAST || rank != self->root;
}

/* ---- Copies, which on a GPU wait for copies_finish() ---- */

static covey_status copy_start(collective *self, char *to, const char *from, uint64_t bytes)
{
    if (to == from)
        return COVEY_OK;
    if (self->header.on_gpu)
        return ARRAY_ADD(&self->copies, ((gpu_piece){.to = to, .from = from, .bytes = bytes}));
    memcpy(to, from, bytes);
    return COVEY_OK;
}

static covey_status copies_finish(collective *self)
{
    if (!self->copies.count)
        return COVEY_OK;
    gpu_task task = {.kind = GPU_COPY,
                     .device = self->messages->device,
                     .ends = GPU_ENDS_NEAR,
                     .pieces = self->copies.items,
                     .count = self->copies.count};
    self->copies.count = 0;
    return gpu_task_run(&task);
}

/* ---- Sending a round ---- */

/* What goes to `peer`: an input at the start of its message, and a result `step` bytes in. */
static void message_parts(const collective *self, uint64_t round, uint32_t peer, covey_span *input,
                          covey_span *result)
{
    uint32_t rank = self->messages->rank;
    *input = has_input(self, rank) ? input_part(self, round, peer) : (covey_span){0};
    *result = needs_result(self, peer) ? result_part(self, round, rank) : (covey_span){0};
}

static covey_status message_fill(collective *self, uint64_t round, uint32_t peer)
{
    char *message = exchange_message_to(self->messages, self->header.on_gpu, peer, round);
    covey_span input, result;
    message_parts(self, round, peer, &input, &result);
    if (input.bytes)
        COVEY_TRY(copy_start(self, message, self->from + input.offset, input.bytes));
    if (result.bytes)
        COVEY_TRY(copy_start(self, message + self->step, self->to + result.offset, result.bytes));
    return COVEY_OK;
}

static covey_status message_send(collective *self, uint64_t round, uint32_t peer)
{
    covey_span input, result;
    message_parts(self, round, peer, &input, &result);
    uint64_t first = result.bytes && !input.bytes ? self->step : 0;
    uint64_t end = result.bytes ? self->step + result.bytes : input.bytes;
    return exchange_send(self->messages, peer, round, &self->header,
                         (covey_span){first, end - first});
}

/* Each member begins with the next one, so that not all send to the same at once. */
static covey_status round_send(collective *self, uint64_t round)
{
    uint32_t rank = self->messages->rank, ranks = self->messages->ranks;
    for (uint32_t i = 1; i < ranks; i++) {
        COVEY_TRY(message_fill(self, round, (rank + i) % ranks));
        if (!self->header.on_gpu)
            COVEY_TRY(message_send(self, round, (rank + i) % ranks));
    }
    COVEY_TRY(copies_finish(self));
    for (uint32_t i = 1; self->header.on_gpu && i < ranks; i++)
        COVEY_TRY(message_send(self, round, (rank + i) % ranks));
    return COVEY_OK;
}

/* ---- Consuming a round ---- */

static covey_status headers_check(const collective *self, uint64_t round)
{
    const exchange *messages = self->messages;
    for (uint32_t peer = 0; peer < messages->ranks; peer++) {
        const round_header *header = exchange_header_from(messages, peer, round);
        if (peer == messages->rank ||
            memcmp(header, &self->header, offsetof(round_header, version)) == 0)
            continue;
        char ours[HEADER_TEXT_BYTES], theirs[HEADER_TEXT_BYTES];
        return fail(COVEY_INVALID, "the members disagree: rank %u makes the %s, and rank %u the %s",
                    messages->peers[messages->rank].address.mesh_rank,
                    header_describe(&self->header, ours), messages->peers[peer].address.mesh_rank,
                    header_describe(header, theirs));
    }
    return COVEY_OK;
}

static const char *message_from(const collective *self, uint32_t peer, uint64_t round)
{
    return exchange_message_from(self->messages, self->header.on_gpu, peer, round);
}

static covey_status inputs_reduce(collective *self, uint64_t round, char *to, covey_span own)
{
    const exchange *messages = self->messages;
    reduce_job job = {.to = to,
                      .own = self->from + own.offset,
                      .others = message_from(self, 0, round),
                      .stride = exchange_stride(messages, self->header.on_gpu),
                      .count = own.bytes >> __builtin_ctz(covey_dtype_bits(self->header.dtype) / 8),
                      .rank = messages->rank,
                      .ranks = messages->ranks,
                      .dtype = self->header.dtype,
                      .reduction = self->header.reduction};
    if (self->header.on_gpu)
        return reduce_on_gpu(messages->device, &job);
    reduce_on_host(&job);
    return COVEY_OK;
}

static covey_status inputs_consume(collective *self, uint64_t round)
{
    uint32_t rank = self->messages->rank;
    covey_span own = input_part(self, round, rank);
    if (!own.bytes || !needs_result(self, rank))
        return COVEY_OK;
    char *to =
        self->to + (self->is_split ? own : block_part(self, round - self->first_round)).offset;
    if (self->pattern == COLLECTIVE_BROADCAST)
        return copy_start(self, to, message_from(self, self->root, round), own.bytes);
    if (self->header.reduction)
        return inputs_reduce(self, round, to, own);
    for (uint32_t peer = 0; peer < self->messages->ranks; peer++) {
        const char *from = peer == rank ? self->from + own.offset : message_from(self, peer, round);
        COVEY_TRY(copy_start(self, to + peer * self->header.bytes, from, own.bytes));
    }
    return COVEY_OK;
}

static covey_status round_consume(collective *self, uint64_t round)
{
    uint32_t rank = self->messages->rank;
    COVEY_TRY(headers_check(self, round));
    COVEY_TRY(inputs_consume(self, round));
    for (uint32_t peer = 0; self->is_split && peer < self->messages->ranks; peer++) {
        covey_span part = result_part(self, round, peer);
        if (part.bytes && peer != rank && needs_result(self, rank))
            COVEY_TRY(copy_start(self, self->to + part.offset,
                                 message_from(self, peer, round) + self->step, part.bytes));
    }
    return copies_finish(self);
}

/* ---- Catching up ---- */

static covey_status state_copy(collective *self, bool to_parts)
{
    char *at = self->to;
    for (size_t i = 0; i < self->parts.count; at += self->parts.items[i++].bytes) {
        covey_extent part = self->parts.items[i];
        void *to = to_parts ? part.data : at, *from = to_parts ? at : part.data;
        if (self->gpus)
            COVEY_TRY(covey_cuda_copy(to, from, part.bytes));
        else if (part.bytes)
            memcpy(to, from, part.bytes);
    }
    return COVEY_OK;
}

/* After the round of versions. Every member has the same ones, and so decides alike. */
static covey_status state_elect(collective *self, uint64_t round)
{
    const exchange *messages = self->messages;
    uint64_t oldest = UINT64_MAX;
    for (uint32_t peer = 0; peer < messages->ranks; peer++) {
        uint64_t version = peer == messages->rank
                               ? self->header.version
                               : exchange_header_from(messages, peer, round)->version;
        self->root = version > self->newest ? peer : self->root;
        self->newest = MAX(self->newest, version);
        oldest = MIN(oldest, version);
    }
    if (!self->header.bytes || (oldest && oldest == self->newest))
        return COVEY_OK;
    self->from = self->to = malloc(self->header.bytes);
    if (!self->to)
        return fail(COVEY_NO_MEMORY, "no memory for a copy of the state, of %" PRIu64 " bytes",
                    self->header.bytes);
    self->pattern = COLLECTIVE_BROADCAST;
    collective_begin(self, round + 1);
    return self->root == messages->rank ? state_copy(self, false) : COVEY_OK;
}

static covey_status state_adopt(collective *self)
{
    bool is_behind = self->header.version < self->newest || !self->newest;
    if (self->to && is_behind && self->root != self->messages->rank)
        COVEY_TRY(state_copy(self, true));
    *self->version = self->newest;
    return COVEY_OK;
}

/* ---- Moving on ---- */

uint64_t collective_awaited(const collective *self)
{
    return self->next_to_consume < self->next_to_send ? self->next_to_consume : 0;
}

covey_status collective_advance(collective *self, collective_progress *progress)
{
    exchange *messages = self->messages;
    uint64_t awaited = collective_awaited(self);
    *progress = COLLECTIVE_MOVED;
    if (self->next_to_send < MIN(self->end_round, self->next_to_consume + EXCHANGE_LEAD) &&
        exchange_can_send(messages, self->next_to_send))
        return round_send(self, self->next_to_send++);
    if (awaited && exchange_missing(messages, awaited) == messages->ranks) {
        COVEY_TRY(round_consume(self, self->next_to_consume++));
        bool had_versions = self->version && self->pattern == COLLECTIVE_BARRIER;
        return had_versions ? state_elect(self, awaited) : COVEY_OK;
    }
    /* Called even while rounds remain: it reports the writes that have failed. */
    bool is_flushed = exchange_is_flushed(messages);
    if (self->next_to_consume < self->end_round || !is_flushed) {
        *progress = COLLECTIVE_BLOCKED;
        return COVEY_OK;
    }
    *progress = COLLECTIVE_DONE;
    return self->version ? state_adopt(self) : COVEY_OK;
}

covey_status collective_time_out(const collective *self)
{
    const exchange *messages = self->messages;
    char text[HEADER_TEXT_BYTES];
    const char *name = header_describe(&self->header, text);
    uint64_t awaited = collective_awaited(self);
    uint32_t missing = awaited ? exchange_missing(messages, awaited) : messages->ranks;
    if (missing == messages->ranks)
        return fail(COVEY_DEADLINE, "the %s timed out, waiting for its own %s", name,
                    self->first_round ? "writes" : "GPU work");
    return fail(COVEY_DEADLINE, "the %s timed out, waiting for rank %u", name,
                messages->peers[missing].address.mesh_rank);
}
