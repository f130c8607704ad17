/* Borrows memory from a lender, writes it, reads it back, returns it, and tries the old handle. */
#include "tests/chaos/job/seat.h"

#include <covey/plan.h>
#include <stdlib.h>

#define DOOMED_WRITES 200

typedef struct {
    seat seat;
    covey_transport *transport;
    covey_buffer *buffers[2]; /* one allocated, and one registered */
    covey_view canary;        /* where a read has failed */
    uint64_t last_key;
} Mover;

/* One loan. */
typedef struct {
    errand work;
    covey_ref lender;
    uint64_t key, tag;
    covey_handle handle;
    covey_view local;
    const char *backend;
    bool doomed;
} trip;

static covey_status on_setup(covey_ctx *ctx, Mover *self, const Setup *setup)
{
    (void)setup;
    void *data = malloc(board->largest_bytes);
    must(data ? covey_transport_of(ctx, &self->transport) : COVEY_NO_MEMORY);
    must(covey_buffer_alloc(self->transport, board->largest_bytes, NULL, &self->buffers[0]));
    must(covey_buffer_register(
        self->transport, data, board->largest_bytes,
        COVEY_OPTIONS(covey_buffer_options, .release = free, .release_arg = data),
        &self->buffers[1]));
    COVEY_TRY(seat_take(ctx, MOVER, &self->seat));
    self->last_key = (uint64_t)self->seat.life << 24;
    return COVEY_OK;
}

static void on_cleanup(covey_ctx *ctx, Mover *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    for (size_t i = 0; i < 2; i++)
        covey_future_release(covey_buffer_drop(self->buffers[i], 0));
}

static const char *backend_choose(Mover *self, uint32_t rank)
{
    bool same_host =
        board->softroce || board->one_host || rank / PROCS_PER_HOST == own_rank / PROCS_PER_HOST;
    if (board->softroce && !one_in(&self->seat.dice, 3))
        return "verbs";
    if (one_in(&self->seat.dice, 3))
        return NULL;
    return same_host && !one_in(&self->seat.dice, 3) ? "shm" : "tcp";
}

/* ---- Transfers ---- */

static covey_transfer_options transfer_options(Mover *self, trip *out, const char *what)
{
    out->work.what = what;
    out->work.timeout = out->doomed ? COVEY_FOREVER : timeout_choose(&self->seat);
    return *COVEY_OPTIONS(covey_transfer_options, .timeout = out->work.timeout,
                          .backend = out->backend);
}

/* `taken_back` says that COVEY_STALE needs no other cause. */
static covey_status transfer_await(const trip *out, covey_future *transfer, bool taken_back)
{
    const errand *work = &out->work;
    COVEY_AUTO covey_future *future =
        watched(transfer, work->timeout, "%s of %zu bytes at rank %u, on %s", work->what,
                (size_t)out->local.bytes, work->rank, out->backend ? out->backend : "any backend");
    cue_give(work->rank);
    covey_status status = covey_wait(future);
    if (status == COVEY_STALE && taken_back) {
        message_check(work->what, status);
        return status;
    }
    COVEY_TRY(outcome_check(work, status));
    const char *backend = covey_transfer_backend(future, 0);
    if (backend)
        count(*backend == 's' ? TALLY_ON_SHM : *backend == 't' ? TALLY_ON_TCP : TALLY_ON_VERBS);
    return COVEY_OK;
}

/* The same bytes as a plain write, as the even and the odd eighths. */
static covey_future *write_by_plan(Mover *self, const trip *out, uint64_t offset,
                                   const covey_transfer_options *options)
{
    uint64_t run = out->local.bytes / 8;
    covey_stride stride = {4, 2 * run, 2 * run};
    covey_range ranges[2];
    for (uint64_t i = 0; i < 2; i++)
        ranges[i] = (covey_range){.local = {out->local.buffer, i * run, run},
                                  .remote = &out->handle,
                                  .offset = offset + i * run,
                                  .strides = &stride,
                                  .stride_count = 1};
    covey_plan *plan;
    must(covey_plan_create(self->transport, COVEY_WRITE, ranges, 2, &plan));
    covey_future *future = covey_plan_run(plan, options);
    covey_plan_destroy(plan);
    return future;
}

static covey_future *write_start(Mover *self, trip *out, size_t part)
{
    uint64_t key = out->key + part, offset = part * out->local.bytes;
    covey_notification notice = {.tag = out->tag, .length = sizeof key};
    memcpy(notice.payload, &key, sizeof key);
    covey_transfer_options options = transfer_options(self, out, "a write");
    options.notify = out->doomed || !one_in(&self->seat.dice, 3) ? &notice : NULL;
    return one_in(&self->seat.dice, 4) ? write_by_plan(self, out, offset, &options)
                                       : covey_write(out->local, &out->handle, offset, &options);
}

static void writes_without_pause(Mover *self, trip *out)
{
    pattern_fill(covey_buffer_data(out->local.buffer), out->local.bytes, out->key);
    covey_future *earlier = write_start(self, out, 0);
    covey_status status = COVEY_OK;
    for (size_t i = 1; i < DOOMED_WRITES && status == COVEY_OK; i++) {
        covey_future *later = write_start(self, out, i % LOAN_PARTS);
        status = transfer_await(out, earlier, true);
        earlier = later;
    }
    (void)transfer_await(out, earlier, true);
}

/* Returns how many parts are written. A source changes as soon as its write has ended. */
static uint32_t parts_write(Mover *self, trip *out)
{
    void *source = covey_buffer_data(out->local.buffer);
    uint32_t part = 0;
    for (; part < LOAN_PARTS; part++) {
        pattern_fill(source, out->local.bytes, out->key + part);
        if (transfer_await(out, write_start(self, out, part), false) != COVEY_OK)
            break;
    }
    memset(source, 0, out->local.bytes);
    return part;
}

static covey_status part_read(Mover *self, trip *out)
{
    size_t part = dice_below(&self->seat.dice, LOAN_PARTS), bytes = out->local.bytes;
    void *target = covey_buffer_data(out->local.buffer);
    covey_transfer_options options = transfer_options(self, out, "a read");
    covey_status status =
        transfer_await(out, covey_read(out->local, &out->handle, part * bytes, &options), false);
    if (status != COVEY_OK) {
        pattern_fill(target, bytes, CANARY_KEY);
        self->canary = out->local;
        return status;
    }
    size_t good = pattern_match(target, bytes, out->key + part);
    if (good != bytes)
        breach("promise 6: byte %zu of %zu is wrong after rank %u read from rank %u on %s", good,
               bytes, own_rank, out->work.rank, out->backend ? out->backend : "any backend");
    count(TALLY_READS);
    return COVEY_OK;
}

static void word_count_up(Mover *self, trip *out)
{
    for (uint64_t added = 0, previous; added < 2; added++) {
        covey_transfer_options options = transfer_options(self, out, "an atomic");
        COVEY_AUTO covey_future *atomic = covey_fetch_add(
            self->transport, &out->handle, LOAN_PARTS * out->local.bytes, 1, &options);
        if (transfer_await(out, covey_future_retain(atomic), false) != COVEY_OK)
            return;
        must(covey_atomic_result(atomic, &previous));
        if (previous != added)
            breach("rank %u added 1 at rank %u %zu times, and found %zu", own_rank, out->work.rank,
                   (size_t)added, (size_t)previous);
        count(TALLY_ATOMICS);
    }
}

static void old_handle_try(Mover *self, trip *out)
{
    covey_transfer_options options = transfer_options(self, out, "a write through an old handle");
    covey_status status =
        transfer_await(out, covey_write(out->local, &out->handle, 0, &options), true);
    if (status == COVEY_OK)
        breach(
            "promise 7: rank %u wrote to rank %u on %s through a handle that had been taken back",
            own_rank, out->work.rank, out->backend ? out->backend : "any backend");
    if (status == COVEY_STALE)
        count(TALLY_STALE_HANDLES);
}

/* ---- Loans ---- */

static covey_future *lender_ask(covey_ctx *ctx, trip *out, const ProtobufCMessage *message)
{
    errand work = {"a call to a lender", out->work.rank, out->work.began,
                   .timeout = board->lease / 16};
    covey_future *call = watched(covey_call(ctx, out->lender, message, work.timeout), work.timeout,
                                 "%s from rank %u", message->descriptor->name, work.rank);
    covey_status status = covey_wait(call);
    if (status != COVEY_LIMIT && status != COVEY_FULL)
        (void)outcome_check(&work, status);
    return call;
}

static bool loan_take(covey_ctx *ctx, Mover *self, trip *out)
{
    uint64_t *dice = &self->seat.dice;
    *out =
        (trip){.work = {.rank = rank_choose(&self->seat), .began = time_now(), .on_fabric = true},
               .key = self->last_key += LOAN_PARTS};
    if (one_in(dice, 4) && own_rank != CONTROLLER) /* most ranks are on other hosts */
        out->work.rank = own_rank ^ 1;
    uint32_t life_number = board->ranks[out->work.rank].lives[LENDER];
    if (!life_number)
        return false;
    out->lender = board->lives[life_number].ref;
    out->backend = backend_choose(self, out->work.rank);
    int64_t most = board->largest_bytes / (one_in(dice, 4) ? 1 : 32);
    out->local = (covey_view){.buffer = self->buffers[dice_below(dice, 2)],
                              .bytes = 8 * (uint64_t)dice_between(dice, 1, most / 8)};
    Borrow borrow = BORROW__INIT;
    borrow.key = out->key;
    borrow.part_bytes = (uint32_t)out->local.bytes;
    borrow.peer = covey_transport_id(self->transport);
    borrow.rank = own_rank;
    COVEY_AUTO covey_future *call = lender_ask(ctx, out, &borrow.base);
    const Loan *loan = COVEY_REPLY(call, 0, Loan, loan);
    if (!loan)
        return false;
    must(covey_handle_from_message(loan->handle, &out->handle));
    out->tag = loan->tag;
    out->doomed = loan->doomed;
    return true;
}

static covey_status on_tick(covey_ctx *ctx, Mover *self, const Tick *tick)
{
    (void)tick;
    COVEY_TRY(seat_tick(&self->seat));
    covey_view canary = self->canary;
    self->canary.buffer = NULL;
    if (canary.buffer &&
        pattern_match(covey_buffer_data(canary.buffer), canary.bytes, CANARY_KEY) != canary.bytes)
        breach("promise 6: a read of rank %u touched its target after its future failed", own_rank);

    trip out;
    if (board->resting || !(board->aim || one_in(&self->seat.dice, 3)) ||
        !loan_take(ctx, self, &out))
        return COVEY_OK;
    GiveBack back = GIVE_BACK__INIT;
    back.key = out.key;
    if (out.doomed) {
        writes_without_pause(self, &out);
    } else if ((back.parts_written = parts_write(self, &out)) == LOAN_PARTS &&
               part_read(self, &out) == COVEY_OK) {
        word_count_up(self, &out);
        seat_progress(&self->seat);
    }
    if (covey_finish(lender_ask(ctx, &out, &back.base)) == COVEY_OK)
        old_handle_try(self, &out);
    return COVEY_OK;
}

COVEY_ACTOR(mover, Mover, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Tick, tick, on_tick),
            COVEY_CLEANUP(on_cleanup), COVEY_DEDICATED);
