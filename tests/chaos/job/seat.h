/* What the job's actors share: a place on the board, and the judging of what Covey tells them. */
#pragma once

#include "chaos.pb-c.h"
#include "tests/chaos/board.h"
#include "tests/chaos/dice.h"

#include <covey/covey.h>

extern const covey_actor_type listener, talker, lender, mover, syncer, member, keeper;

/* This process's rank, or CONTROLLER. */
extern uint32_t own_rank;

typedef struct {
    role role;
    uint32_t life;
    uint64_t dice;
} seat;

/* Returns the number of a new life on the board. */
uint32_t life_begin(covey_ref actor);

/* Puts the actor on the board, and has it sent a Tick every so often. */
covey_status seat_take(covey_ctx *ctx, role what, seat *taken);

/* Whether the director has given this order, which is then used up. */
bool order_take(uint32_t life_number, order wanted);

/* Fails if the director has ordered that. */
covey_status seat_tick(const seat *self);

void seat_progress(const seat *self);

/* Often the rank that is about to be struck. */
uint32_t rank_choose(seat *self);

/* Tells the director that bytes are moving between this process and `rank`. */
void cue_give(uint32_t rank);

/* Mostly ample, and sometimes none or too short. */
covey_duration timeout_choose(seat *self);

/* Has the director see to it that the future ends in time, and once. Returns `future`. */
covey_future *watched(covey_future *future, covey_duration timeout, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A piece of work between this process and one rank. */
typedef struct {
    const char *what;
    uint32_t rank;
    int64_t began; /* before its references were read from the board */
    covey_duration timeout;
    bool relayed, on_fabric;
} errand;

bool harmed_since(uint32_t rank, int64_t when);

/* Checks that a failure has a message in covey_error(). */
void message_check(const char *what, covey_status status);

/* Checks also that it has a cause: its deadline, or harm done to either end. Returns `status`. */
covey_status outcome_check(const errand *work, covey_status status);

/* For what nothing in this run should make fail. */
#define must(expression) must_succeed(#expression, (expression))
void must_succeed(const char *what, covey_status status);

/* Promise 1, on the board: a note is handled at most once, and never if it was refused. */
typedef enum {
    FATE_HANDLED = 1,
    FATE_REFUSED = 2,
} fate;

void fate_seal(uint32_t id, uint32_t rank, fate what);

/* False once the board has forgotten the note. */
bool fate_is_open(uint32_t id, uint32_t rank);

/* A loan is so many parts, and then a word for atomics. Its lender takes it back after its term. */
#define LOAN_PARTS 3
#define LOAN_TERM (board->lease / 4)
#define CANARY_KEY 0
