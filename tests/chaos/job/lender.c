/*
 * Lends memory to movers, and checks what they write (promise 6). When it has taken a loan back, it
 * fills the memory with a canary and keeps it for a while (promise 7).
 */
#include "tests/chaos/job/seat.h"

#include <covey/transport.pb-c.h>
#include <sys/mman.h>

#define MOST_LOANS 32

typedef enum {
    LOAN_FREE,
    LOAN_LENT,
    LOAN_CANARY,    /* revoked, with the buffer kept */
    LOAN_RELEASING, /* dropped */
    LOAN_RELEASED,  /* with a canary, if the memory is this actor's own */
} loan_state;

typedef struct {
    loan_state state;
    uint64_t key;
    size_t part_bytes, bytes;
    errand work;
    uint8_t *data;
    bool own_memory, doomed;
    covey_buffer *buffer;
    covey_grant *grant;
    uint32_t notified;
    covey_duration canary_time;
    int64_t until;
    uint64_t release_ticket;
    _Atomic bool released;
} loan;

typedef struct {
    seat seat;
    covey_transport *transport;
    loan loans[MOST_LOANS];
} Lender;

static covey_status on_setup(covey_ctx *ctx, Lender *self, const Setup *setup)
{
    (void)setup;
    must(covey_transport_of(ctx, &self->transport));
    COVEY_TRY(seat_take(ctx, LENDER, &self->seat));
    return covey_receive_writes(ctx, self->seat.life);
}

/* ---- Taking back ---- */

static void on_released(void *arg)
{
    loan *lent = arg;
    wait_end(lent->release_ticket);
    lent->released = true;
}

static void canary_lay(loan *lent, loan_state state)
{
    if (lent->data)
        pattern_fill(lent->data, lent->bytes, CANARY_KEY);
    lent->until = time_now() + lent->canary_time;
    lent->state = state;
}

static void canary_check(const loan *lent)
{
    size_t good = pattern_match(lent->data, lent->bytes, CANARY_KEY);
    if (good != lent->bytes)
        breach("promise 7: rank %u wrote byte %zu of %zu at rank %u after a finished %s",
               lent->work.rank, good, lent->bytes, own_rank,
               lent->state == LOAN_CANARY ? "revoke" : "drop");
    count(TALLY_CANARIES);
}

static covey_status recall_await(loan *lent, covey_future *future)
{
    const errand *work = &lent->work;
    covey_status status = covey_finish(
        watched(future, work->timeout, "%s of a loan to rank %u", work->what, work->rank));
    if (status != COVEY_OK)
        lent->canary_time = board->lease;
    return outcome_check(work, status);
}

static covey_status loan_drop(Lender *self, loan *lent)
{
    lent->work.what = "a drop";
    lent->work.timeout = timeout_choose(&self->seat);
    lent->release_ticket = wait_begin(own_rank, COVEY_FOREVER, "the release of a dropped buffer");
    if (!lent->own_memory)
        lent->data = NULL;
    lent->state = LOAN_RELEASING;
    COVEY_TRY(recall_await(lent, covey_buffer_drop(lent->buffer, lent->work.timeout)));
    canary_lay(lent, LOAN_RELEASED);
    return COVEY_OK;
}

static covey_status loan_recall(Lender *self, loan *lent, covey_duration canary_time)
{
    lent->canary_time = canary_time;
    if (!lent->grant)
        return loan_drop(self, lent);
    lent->work.what = "a revoke";
    lent->work.timeout = timeout_choose(&self->seat);
    if (recall_await(lent, covey_grant_revoke(lent->grant, lent->work.timeout)) != COVEY_OK)
        return loan_drop(self, lent);
    canary_lay(lent, LOAN_CANARY);
    return COVEY_OK;
}

static void loan_advance(Lender *self, loan *lent, bool hurry)
{
    bool due = hurry || time_now() >= lent->until;
    if (lent->state == LOAN_LENT && due) {
        (void)loan_recall(self, lent, board->lease);
    } else if (lent->state == LOAN_CANARY && due) {
        canary_check(lent);
        lent->canary_time = 0;
        (void)loan_drop(self, lent);
    } else if (lent->state == LOAN_RELEASING && lent->released) {
        canary_lay(lent, LOAN_RELEASED);
    } else if (lent->state == LOAN_RELEASED && due && lent->released) {
        if (lent->data) {
            canary_check(lent);
            munmap(lent->data, lent->bytes);
        }
        lent->state = LOAN_FREE;
    }
}

static covey_status on_tick(covey_ctx *ctx, Lender *self, const Tick *tick)
{
    (void)ctx, (void)tick;
    for (loan *lent = self->loans; lent < self->loans + MOST_LOANS; lent++)
        loan_advance(self, lent, board->resting && lent->state != LOAN_LENT);
    return seat_tick(&self->seat);
}

static void on_cleanup(covey_ctx *ctx, Lender *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    for (loan *lent = self->loans; lent < self->loans + MOST_LOANS; lent++) {
        while (lent->state != LOAN_FREE) {
            loan_advance(self, lent, true);
            if (lent->state >= LOAN_RELEASING && !lent->released)
                time_pass(COVEY_MILLISECONDS(2));
        }
    }
}

/* ---- Lending ---- */

static void loan_allocate(Lender *self, loan *lent)
{
    const covey_buffer_options *options =
        COVEY_OPTIONS(covey_buffer_options, .release = on_released, .release_arg = lent);
    if (!lent->own_memory) {
        must(covey_buffer_alloc(self->transport, lent->bytes, options, &lent->buffer));
        lent->data = covey_buffer_data(lent->buffer);
        return;
    }
    lent->data = mmap(NULL, lent->bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    must(lent->data == MAP_FAILED ? COVEY_NO_MEMORY : COVEY_OK);
    must(covey_buffer_register(self->transport, lent->data, lent->bytes, options, &lent->buffer));
}

static covey_status on_borrow(covey_ctx *ctx, Lender *self, const Borrow *borrow)
{
    loan *lent = self->loans;
    while (lent < self->loans + MOST_LOANS && lent->state != LOAN_FREE)
        lent++;
    if (lent == self->loans + MOST_LOANS || covey_cancelled(ctx))
        return covey_fail(COVEY_LIMIT, "no loan is to be had");
    bool drop = order_take(self->seat.life, ORDER_DROP);
    bool revoke = !drop && order_take(self->seat.life, ORDER_REVOKE);
    *lent = (loan){.state = LOAN_LENT,
                   .key = borrow->key,
                   .part_bytes = borrow->part_bytes,
                   .bytes = LOAN_PARTS * borrow->part_bytes + sizeof(uint64_t),
                   .work = {.rank = borrow->rank, .began = time_now()},
                   .own_memory = one_in(&self->seat.dice, 2) || drop,
                   .doomed = drop || revoke,
                   .until = time_now() + LOAN_TERM};
    loan_allocate(self, lent);
    if (revoke || (!drop && one_in(&self->seat.dice, 2)))
        must(covey_grant_create(lent->buffer, borrow->peer, &(covey_span){0, lent->bytes}, 1, 0,
                                &lent->grant));
    Covey__Handle handle = COVEY__HANDLE__INIT;
    covey_handle_to_message(
        lent->grant ? covey_grant_handle(lent->grant) : covey_buffer_handle(lent->buffer), &handle);
    Loan reply = LOAN__INIT;
    reply.handle = &handle;
    reply.tag = self->seat.life;
    reply.doomed = lent->doomed;
    return covey_reply(ctx, &reply.base);
}

static loan *loan_find(Lender *self, uint64_t key)
{
    for (loan *lent = self->loans; lent < self->loans + MOST_LOANS; lent++) {
        if (lent->state == LOAN_LENT && key - lent->key < LOAN_PARTS)
            return lent;
    }
    return NULL;
}

static void part_check(const loan *lent, size_t part, tally kind)
{
    size_t good =
        pattern_match(lent->data + part * lent->part_bytes, lent->part_bytes, lent->key + part);
    if (good != lent->part_bytes)
        breach("promise 6: byte %zu of %zu is wrong after a %s write from rank %u to rank %u", good,
               lent->part_bytes, kind == TALLY_NOTICES ? "notified" : "finished", lent->work.rank,
               own_rank);
    count(kind);
}

/* The payload is the part's key. */
static covey_status on_written(covey_ctx *ctx, Lender *self, const Covey__Written *written)
{
    (void)ctx;
    uint64_t key;
    memcpy(&key, written->payload.data, sizeof key);
    loan *lent = loan_find(self, key);
    if (lent && lent->doomed) {
        count(lent->grant ? TALLY_REVOKED : TALLY_DROPPED);
        (void)loan_recall(self, lent, board->lease);
    } else if (lent) {
        uint32_t bit = 1U << (key - lent->key);
        if (lent->notified & bit)
            breach("rank %u was notified twice of one write by rank %u", own_rank, lent->work.rank);
        lent->notified |= bit;
        part_check(lent, key - lent->key, TALLY_NOTICES);
    }
    return COVEY_OK;
}

static covey_status on_give_back(covey_ctx *ctx, Lender *self, const GiveBack *back)
{
    loan *lent = loan_find(self, back->key);
    for (size_t part = 0; lent && part < back->parts_written; part++)
        part_check(lent, part, TALLY_WRITES);
    if (lent)
        (void)loan_recall(self, lent, back->parts_written == LOAN_PARTS ? 0 : board->lease);
    seat_progress(&self->seat);
    for (lent = self->loans; lent < self->loans + MOST_LOANS; lent++) {
        if (lent->key == back->key && lent->state == LOAN_RELEASING)
            return covey_fail(COVEY_LIMIT, "the loan is not back yet");
    }
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(lender, Lender, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Tick, tick, on_tick),
            COVEY_ON(Borrow, borrow, on_borrow), COVEY_ON(GiveBack, give_back, on_give_back),
            COVEY_ON(Covey__Written, covey__written, on_written), COVEY_CLEANUP(on_cleanup),
            COVEY_DEDICATED);
