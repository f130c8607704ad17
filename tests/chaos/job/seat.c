#include "tests/chaos/job/seat.h"

#include "base/process_exit.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

uint32_t own_rank = CONTROLLER;

uint32_t life_begin(covey_ref actor)
{
    uint32_t number = ++board->last_life;
    if (number >= MOST_LIVES)
        must(covey_fail(COVEY_LIMIT, "the job has started too many actors for the board"));
    board->lives[number].ref = actor;
    board->lives[number].pid = getpid();
    return number;
}

covey_status seat_take(covey_ctx *ctx, role what, seat *taken)
{
    uint32_t number = life_begin(covey_self(ctx));
    *taken = (seat){what, number, board->seed ^ (uint64_t)number << 32};
    board->ranks[own_rank].lives[what] = number;
    Tick tick = TICK__INIT;
    covey_future_release(
        covey_timer(ctx, &tick.base, dice_between(&taken->dice, 1, board->tick), board->tick));
    return COVEY_OK;
}

bool order_take(uint32_t life_number, order wanted)
{
    return atomic_compare_exchange_strong(&board->lives[life_number].order, &wanted, ORDER_NONE);
}

covey_status seat_tick(const seat *self)
{
    if (order_take(self->life, ORDER_FAIL_JOB))
        return covey_fail(COVEY_FAILED, FATAL_CAUSE);
    if (!order_take(self->life, ORDER_FAIL))
        return COVEY_OK;
    count(TALLY_ACTOR_FAILED);
    return covey_fail(COVEY_FAILED, "the director told it to fail");
}

void seat_progress(const seat *self)
{
    board->ranks[own_rank].progress[self->role]++;
}

uint32_t rank_choose(seat *self)
{
    uint32_t aim = board->aim;
    if (aim && one_in(&self->dice, 2))
        return aim - 1;
    uint32_t rank = (uint32_t)dice_below(&self->dice, rank_count());
    /* A second throw, so that most work is for those that can do it. */
    return board->ranks[rank].may_fail ? (uint32_t)dice_below(&self->dice, rank_count()) : rank;
}

void cue_give(uint32_t rank)
{
    uint32_t aim = board->aim;
    if ((aim == rank + 1 || aim == own_rank + 1) &&
        atomic_compare_exchange_strong(&board->aim, &aim, 0))
        sem_post(&board->cue);
}

covey_duration timeout_choose(seat *self)
{
    if (one_in(&self->dice, 16))
        return dice_between(&self->dice, 1, COVEY_MILLISECONDS(1));
    return one_in(&self->dice, 4) ? COVEY_FOREVER : board->lease / 8;
}

static void on_end(void *ticket)
{
    wait_end((uintptr_t)ticket);
    count(TALLY_FUTURES);
}

covey_future *watched(covey_future *future, covey_duration timeout, const char *format, ...)
{
    char what[sizeof board->waits->what];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    must(
        covey_future_watch(future, on_end, (void *)(uintptr_t)wait_begin(own_rank, timeout, what)));
    return future;
}

bool harmed_since(uint32_t rank, int64_t when)
{
    return board->ending || board->ranks[rank].harmed_until >= when;
}

void message_check(const char *what, covey_status status)
{
    if (!*covey_error() || strcmp(covey_error(), covey_status_name(status)) == 0)
        breach("promise 9: %s gave \"%s\" with no message", what, covey_status_name(status));
    count(TALLY_ERRORS);
}

static bool has_cause(const errand *work, covey_status status)
{
    bool harmed = harmed_since(work->rank, work->began) || harmed_since(own_rank, work->began);
    bool cut = work->on_fabric && board->fabric_harmed_until >= work->began;
    switch (status) {
    case COVEY_DEADLINE:
        return time_now() - work->began >= work->timeout;
    case COVEY_PEER_LOST:
        return harmed || cut || (work->relayed && board->relays_harmed_until >= work->began);
    case COVEY_NOT_DELIVERED:
        return harmed;
    case COVEY_CANCELLED: /* by the kill of the actor that waits */
        return harmed_since(own_rank, work->began);
    case COVEY_STALE:
        return work->on_fabric && (harmed || time_now() - work->began >= LOAN_TERM);
    case COVEY_IO:
        return work->on_fabric && (harmed || cut);
    case COVEY_UNAVAILABLE: /* `shm`, between ranks of which only one has moved to the spare yet */
        return board->ending || (board->spare && harmed_since(own_rank, work->began) &&
                                 work->rank / PROCS_PER_HOST == own_rank / PROCS_PER_HOST);
    default:
        return board->ending;
    }
}

covey_status outcome_check(const errand *work, covey_status status)
{
    if (status == COVEY_OK)
        return status;
    message_check(work->what, status);
    if (!has_cause(work, status))
        doubt("%s from rank %u to rank %u failed after %.3f s, which no fault explains: %s: %s",
              work->what, own_rank, work->rank, (double)(time_now() - work->began) / 1e9,
              covey_status_name(status), covey_error());
    return status;
}

void must_succeed(const char *what, covey_status status)
{
    if (status == COVEY_OK)
        return;
    if (!board->ending && !board->ranks[own_rank].may_fail)
        breach("%s failed in rank %u: %s", what, own_rank, covey_error());
    process_exit_now(1);
}

void fate_seal(uint32_t id, uint32_t rank, fate what)
{
    uint32_t earlier = atomic_exchange(&board->fates[id % FATES][rank], id << 2 | what);
    if (earlier >> 2 == id)
        breach("promise 1: note %u for rank %u was %s, and then %s", id, rank,
               earlier & FATE_HANDLED ? "handled" : "reported as not delivered",
               what == FATE_HANDLED ? "handled" : "reported as not delivered");
}

bool fate_is_open(uint32_t id, uint32_t rank)
{
    return board->fates[id % FATES][rank] >> 2 < id;
}
