/*
 * Buffer actors. Each keeper has two: a *store*, which holds the pattern of its life's number, and
 * a *scratch*, into which it has some rank's store copied, by a read or by a write. Memory that has
 * been dropped is overwritten, so a copy that reads it, or lands in it, shows.
 */
#include "tests/chaos/job/seat.h"

#include <covey/weights.h>
#include <stdlib.h>

#define TICKS_PER_COPY 4
#define BYTES ((size_t)board->largest_bytes / 4)

typedef struct {
    covey_ref actor;
    char *data;
} shelf;

typedef struct {
    seat seat;
    shelf store, scratch;
    char *canary; /* the memory of the last scratch that was dropped */
    uint64_t ticks;
} Keeper;

/* Shared by the keeper and by the set, which may outlive it. */
typedef struct {
    _Atomic int references;
    _Alignas(8) char data[];
} shelf_memory;

static void memory_release(void *data)
{
    shelf_memory *memory = data ? (shelf_memory *)((char *)data - sizeof *memory) : NULL;
    if (memory && --memory->references == 0)
        free(memory);
}

static shelf shelf_open(covey_ctx *ctx)
{
    shelf_memory *memory = calloc(1, sizeof *memory + BYTES);
    must(memory ? COVEY_OK : COVEY_NO_MEMORY);
    covey_transport *transport;
    must(covey_transport_of(ctx, &transport));
    memory->references = 2;
    shelf made = {.data = memory->data};
    covey_block block = {.name = "values",
                         .data = made.data,
                         .layout = {.dtype = COVEY_U64, .dims = 1, .shape = {(int64_t)BYTES / 8}}};
    covey_tensors *set;
    must(covey_tensors_create(
        transport, &block, 1,
        COVEY_OPTIONS(covey_tensors_options, .release = memory_release, .release_arg = made.data),
        &set));
    must(covey_buffer_actor_spawn(ctx, set, &made.actor));
    covey_tensors_release(set);
    return made;
}

/* Returns the memory, full of the canary's pattern; or NULL if the drop has failed. */
static char *shelf_close(covey_ctx *ctx, shelf old)
{
    Covey__Drop drop = COVEY__DROP__INIT;
    drop.timeout = COVEY_FOREVER;
    errand work = {"a buffer actor's drop", own_rank, time_now(), .timeout = COVEY_FOREVER};
    covey_future *dropping = covey_call(ctx, old.actor, &drop.base, COVEY_FOREVER);
    covey_status status =
        outcome_check(&work, covey_finish(watched(dropping, COVEY_FOREVER, "%s", work.what)));
    covey_future_release(
        watched(covey_stop(ctx, old.actor), COVEY_FOREVER, "a buffer actor's stop"));
    if (status != COVEY_OK) {
        memory_release(old.data);
        return NULL;
    }
    pattern_fill(old.data, BYTES, CANARY_KEY);
    return old.data;
}

static void store_open(covey_ctx *ctx, Keeper *self)
{
    self->store = shelf_open(ctx);
    uint32_t number = life_begin(self->store.actor);
    pattern_fill(self->store.data, BYTES, number);
    board->ranks[own_rank].store = number;
}

static covey_status on_setup(covey_ctx *ctx, Keeper *self, const Setup *setup)
{
    (void)setup;
    store_open(ctx, self);
    self->scratch = shelf_open(ctx);
    return seat_take(ctx, KEEPER, &self->seat);
}

static void on_cleanup(covey_ctx *ctx, Keeper *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    memory_release(self->store.data);
    memory_release(self->scratch.data);
    memory_release(self->canary);
}

/* A copy that has failed may still be writing. */
static void scratch_renew(covey_ctx *ctx, Keeper *self)
{
    if (self->canary && pattern_match(self->canary, BYTES, CANARY_KEY) != BYTES)
        breach("promise 7: bytes landed in a buffer actor of rank %u after its drop", own_rank);
    if (self->canary)
        count(TALLY_CANARIES);
    memory_release(self->canary);
    self->canary = shelf_close(ctx, self->scratch);
    self->scratch = shelf_open(ctx);
}

static covey_future *copy_start(covey_ctx *ctx, Keeper *self, covey_ref store, const errand *work)
{
    bool reads = one_in(&self->seat.dice, 2);
    Covey__Ref other = COVEY__REF__INIT;
    Covey__Transfer transfer = COVEY__TRANSFER__INIT;
    Covey__ReadFrom read = COVEY__READ_FROM__INIT;
    Covey__WriteTo write = COVEY__WRITE_TO__INIT;
    covey_ref_to_message(reads ? store : self->scratch.actor, transfer.actor = &other);
    transfer.timeout = work->timeout;
    if (board->softroce)
        transfer.backend = (char *)"verbs";
    read.source = write.target = &transfer;
    return watched(covey_call(ctx, reads ? self->scratch.actor : store,
                              reads ? &read.base : &write.base, work->timeout),
                   work->timeout, "a %s between buffer actors, from rank %u",
                   reads ? "read" : "write", work->rank);
}

static void copy_check(covey_ctx *ctx, Keeper *self)
{
    errand work = {"a copy between buffer actors", rank_choose(&self->seat), time_now(),
                   timeout_choose(&self->seat), .on_fabric = true};
    uint32_t store = board->ranks[work.rank].store;
    if (!store)
        return;
    pattern_fill(self->scratch.data, BYTES, CANARY_KEY);
    covey_future *copy = copy_start(ctx, self, board->lives[store].ref, &work);
    cue_give(work.rank);
    bool sent = covey_wait_for(copy, 0) != COVEY_FULL; /* the talker may be flooding that proc */
    covey_status status = covey_finish(copy);
    if (!sent)
        return;
    if (status == COVEY_OK) {
        if (pattern_match(self->scratch.data, BYTES, store) != BYTES)
            breach("promise 6: rank %u has wrong bytes from a buffer actor of rank %u", own_rank,
                   work.rank);
        count(TALLY_COPIES);
        seat_progress(&self->seat);
        return;
    }
    /* A store is stopped once it has been dropped, and when its keeper ends. */
    bool store_gone = board->ranks[work.rank].store != store || harmed_since(work.rank, work.began);
    if (store_gone &&
        (status == COVEY_STALE || status == COVEY_NOT_DELIVERED || status == COVEY_PEER_LOST ||
         status == COVEY_CANCELLED || status == COVEY_STOPPED))
        message_check(work.what, status);
    else
        (void)outcome_check(&work, status);
    scratch_renew(ctx, self);
}

static covey_status on_tick(covey_ctx *ctx, Keeper *self, const Tick *tick)
{
    (void)tick;
    COVEY_TRY(seat_tick(&self->seat));
    if (order_take(self->seat.life, ORDER_DROP)) {
        board->ranks[own_rank].store = 0;
        memory_release(shelf_close(ctx, self->store));
        store_open(ctx, self);
        count(TALLY_STORE_DROPPED);
    }
    if (!board->resting && self->ticks++ % TICKS_PER_COPY == 0)
        copy_check(ctx, self);
    return COVEY_OK;
}

COVEY_ACTOR(keeper, Keeper, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Tick, tick, on_tick),
            COVEY_CLEANUP(on_cleanup), COVEY_DEDICATED);
