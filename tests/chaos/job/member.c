/*
 * Groups. Each member joins, greets the others, catches up, makes some batches of collectives, and
 * closes the group; after any failure it starts again. Each join draws a number from the board, and
 * the highest among a group's members is its *generation*, from which all its values follow.
 *
 * Few waits here have a deadline, which would hide a hang. A member that is about to give up on
 * purpose says so on the board, as the director does before it strikes.
 */
#include "tests/chaos/job/exercise.h"
#include "tests/chaos/job/seat.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#define TICKS_PER_BATCH 2
#define LARGEST_BATCH 4
#define MOST_BATCHES 24
#define STATE_BYTES ((size_t)board->largest_bytes / 8)

#define UNTIMED COVEY_OPTIONS(covey_collective_options, .timeout = COVEY_FOREVER)

/* The replacement of a rank that it lacks is waiting for the next. */
#define MOST_BATCHES_OF_SURVIVORS 3

typedef struct {
    uint64_t join, rank;
    uint64_t version, state_key;
} greeting;

typedef struct {
    seat seat;
    covey_group *group;
    covey_future *joining;
    bool survivors;
    int64_t began; /* its join */
    uint64_t generation, ticks, batches_left, collectives;
    uint64_t last_joins[MOST_RANKS]; /* from each rank's latest greeting */
    uint64_t version, state_key;
    char *state; /* the pattern of `state_key` */
} Member;

static void state_set(Member *self, uint64_t version, uint64_t key)
{
    self->version = version;
    pattern_fill(self->state, STATE_BYTES, self->state_key = key);
}

static covey_status on_setup(covey_ctx *ctx, Member *self, const Setup *setup)
{
    (void)setup;
    must((self->state = malloc(STATE_BYTES)) ? COVEY_OK : COVEY_NO_MEMORY);
    board->ranks[own_rank].quitting_until = time_now();
    COVEY_TRY(seat_take(ctx, MEMBER, &self->seat));
    state_set(self, 0, dice_next(&self->seat.dice));
    return COVEY_OK;
}

static void on_cleanup(covey_ctx *ctx, Member *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(self->joining);
    covey_future_release(watched(covey_group_close(self->group), COVEY_FOREVER, "a group's close"));
    free(self->state);
}

/* ---- Giving up, and judging failures ---- */

static void quit_announce(void)
{
    board->ranks[own_rank].quitting_until = COVEY_FOREVER;
}

static bool is_quitting(void)
{
    return board->ranks[own_rank].quitting_until == COVEY_FOREVER;
}

/* Each of the members throws for each of its waits, so the odds are long. */
static bool quit_choose(Member *self)
{
    bool quits = one_in(&self->seat.dice, 1024);
    if (quits)
        quit_announce();
    return quits;
}

static covey_duration timeout_or_none(Member *self)
{
    return quit_choose(self) ? dice_between(&self->seat.dice, 1, board->tick) : COVEY_FOREVER;
}

/* A close that no one waits for overlaps the next join, as in most programs. */
static void group_close(Member *self)
{
    covey_future_release(self->joining);
    COVEY_AUTO covey_future *closed =
        watched(covey_group_close(self->group), COVEY_FOREVER, "a group's close");
    self->group = NULL;
    self->joining = NULL;
    if (!is_quitting())
        return;
    must(covey_wait(closed));
    board->ranks[own_rank].quitting_until = time_now();
}

/* Whether the error names a rank, and says of it what the board bears out. */
static bool named_rank_explains(const Member *self, const char *error)
{
    static const char prefix[] = "member rank ", from[] = " cannot be reached from rank ";
    if (strncmp(error, prefix, strlen(prefix)) != 0)
        return false;
    char *rest;
    uint32_t rank = (uint32_t)strtoul(error + strlen(prefix), &rest, 10);
    if (rank >= rank_count())
        return false;
    bool harmed = harmed_since(rank, self->began);
    if (strstr(rest, " has left the group: ") == rest)
        return harmed || board->ranks[rank].quitting_until >= self->began;
    /* A write to the dead may fail before the owner has heard of the death. */
    if (!harmed && strncmp(rest, from, strlen(from)) == 0)
        return board->fabric_harmed_until >= self->began ||
               harmed_since(strtoul(rest + strlen(from), NULL, 10) % MOST_RANKS, self->began);
    if (harmed && self->generation &&
        atomic_exchange(&board->last_broken_group, self->generation) != self->generation)
        count(TALLY_GROUPS_BROKEN);
    return harmed;
}

/* Releases the future. Sometimes it only looks, which leaves the work to the group's thread. */
static covey_status outcome_await(covey_ctx *ctx, Member *self, covey_future *future,
                                  const char *what)
{
    bool only_looks = one_in(&self->seat.dice, 4);
    while (only_looks && covey_wait_for(future, 0) == COVEY_PENDING && !covey_cancelled(ctx))
        time_pass(board->tick / 8);
    covey_status status = covey_finish(future);
    if (status == COVEY_OK)
        return status;
    message_check(what, status);
    bool is_own = status == COVEY_DEADLINE || status == COVEY_CANCELLED || status == COVEY_STOPPED;
    if (!(status == COVEY_PEER_LOST && named_rank_explains(self, covey_error())) &&
        !(is_own && is_quitting()) && !harmed_since(own_rank, self->began))
        doubt("%s of rank %u failed, which no fault explains: %s: %s", what, own_rank,
              covey_status_name(status), covey_error());
    return status;
}

/* ---- Joining ---- */

static bool some_host_is_lost(void)
{
    bool lost = false;
    for (uint32_t rank = 0; rank < rank_count(); rank++)
        lost |= board->ranks[rank].lost_roles != 0;
    return lost;
}

/*
 * It is of this member's own writes, so most groups mix them. But a peer's write on tcp then
 * follows this member's store to shared memory, and ThreadSanitizer cannot see that order across
 * processes.
 */
static const char *backend_choose(Member *self)
{
#ifdef __SANITIZE_THREAD__
    (void)self;
    return board->seed % 4 ? NULL : "tcp";
#else
    return one_in(&self->seat.dice, 4) ? "tcp" : NULL;
#endif
}

static void join_start(covey_ctx *ctx, Member *self)
{
    self->survivors = some_host_is_lost() || !one_in(&self->seat.dice, 16);
    self->generation = 0;
    self->began = time_now();
    covey_group_options options = {sizeof options, .survivors = self->survivors,
                                   .backend = backend_choose(self),
                                   .timeout = timeout_or_none(self)};
    self->joining =
        watched(covey_group_join(ctx, &options, &self->group), COVEY_FOREVER, "a group's join");
}

/* Amid faults, the ranks may not all be there at once for a long time. */
static bool join_is_hopeless(const Member *self)
{
    bool harmed = false;
    for (uint32_t rank = 0; rank < rank_count(); rank++)
        harmed |= !board->ranks[rank].lost_roles && harmed_since(rank, time_now() - board->lease);
    return (harmed && time_now() - self->began > 2 * board->lease) ||
           (!self->survivors && some_host_is_lost());
}

static void members_check(const Member *self, const greeting *all)
{
    size_t next = 0;
    for (uint32_t rank = 0; rank < rank_count(); rank++) {
        if (covey_group_mesh_rank(self->group, next) != rank) {
            if (!self->survivors || !harmed_since(rank, self->began))
                doubt("rank %u is in a group that formed without rank %u", own_rank, rank);
            continue;
        }
        if (all[next].rank != rank || all[next].join <= self->last_joins[rank])
            breach("rank %u got a wrong or an old greeting from rank %u", own_rank, rank);
        next++;
    }
}

static covey_status members_greet(covey_ctx *ctx, Member *self, greeting *all)
{
    greeting own = {++board->last_join, own_rank, self->version, self->state_key};
    covey_future *gather = covey_group_all_gather(self->group, all, &own, sizeof own, UNTIMED);
    COVEY_TRY(outcome_await(ctx, self, watched(gather, COVEY_FOREVER, "greetings"), "a greeting"));
    members_check(self, all);
    size_t size = covey_group_size(self->group);
    for (size_t i = 0; i < size; i++) {
        self->last_joins[all[i].rank % MOST_RANKS] = all[i].join;
        self->generation = MAX(self->generation, all[i].join);
    }
    uint64_t dice = board->seed + self->generation;
    self->batches_left =
        1 + dice_below(&dice, size < rank_count() ? MOST_BATCHES_OF_SURVIVORS : MOST_BATCHES);
    self->collectives = self->ticks = 0;
    if (self->generation == own.join) {
        count(TALLY_GROUPS);
        board->tallies[TALLY_GROUPS_SHRUNK] += size < rank_count();
    }
    return COVEY_OK;
}

/* The greetings say whose state is the newest. A failure must change nothing. */
static covey_status state_catch_up(covey_ctx *ctx, Member *self, const greeting *all)
{
    const greeting *newest = all;
    for (size_t i = 1; i < covey_group_size(self->group); i++)
        newest = all[i].version > newest->version ? &all[i] : newest;
    size_t cut = dice_below(&self->seat.dice, STATE_BYTES);
    covey_extent parts[] = {{self->state, cut}, {self->state + cut, STATE_BYTES - cut}};
    uint64_t version = self->version;
    covey_future *future = covey_group_catch_up(self->group, &version, parts, 2, UNTIMED);
    cue_give(own_rank);
    covey_status status =
        outcome_await(ctx, self, watched(future, COVEY_FOREVER, "a catch-up"), "a catch-up");
    if (status == COVEY_OK && (self->version < newest->version || !newest->version)) {
        board->tallies[TALLY_CATCH_UPS] += self->version < newest->version;
        self->version = newest->version;
        self->state_key = newest->state_key;
    }
    if (version != self->version ||
        pattern_match(self->state, STATE_BYTES, self->state_key) != STATE_BYTES)
        breach("rank %u has the wrong state after a catch-up that gave \"%s\"", own_rank,
               covey_status_name(status));
    return status;
}

static covey_status join_finish(covey_ctx *ctx, Member *self)
{
    greeting all[MOST_RANKS];
    covey_future *joined = self->joining;
    self->joining = NULL;
    COVEY_TRY(outcome_await(ctx, self, joined, "a join"));
    COVEY_TRY(members_greet(ctx, self, all));
    return state_catch_up(ctx, self, all);
}

/* ---- Collectives ---- */

static covey_future *collective_start(Member *self, exercise *made)
{
    uint64_t key = self->generation * MOST_BATCHES * LARGEST_BATCH + self->collectives++;
    covey_collective_options options = {sizeof options, .timeout = timeout_or_none(self)};
    covey_future *future =
        exercise_start(made, self->group, key, one_in(&self->seat.dice, 2), &options);
    if (quit_choose(self))
        covey_future_cancel(future);
    return watched(future, COVEY_FOREVER, "%s of %zu bytes, number %zu of group %zu",
                   exercise_names[made->kind], made->bytes, (size_t)self->collectives,
                   (size_t)self->generation);
}

/* All of a batch are open at once. After one has failed, none may succeed. */
static covey_status batch_run(covey_ctx *ctx, Member *self)
{
    exercise batch[LARGEST_BATCH];
    covey_future *futures[LARGEST_BATCH];
    size_t size = 1 + (self->generation + self->batches_left) % LARGEST_BATCH;
    for (size_t i = 0; i < size; i++)
        futures[i] = collective_start(self, &batch[i]);
    cue_give(own_rank);
    if (quit_choose(self)) {
        group_close(self);
        quit_announce(); /* again, to explain the failures below */
    }
    covey_status first_failure = COVEY_OK;
    for (size_t i = 0; i < size; i++) {
        covey_status status = outcome_await(ctx, self, futures[i], exercise_names[batch[i].kind]);
        exercise_end(&batch[i], status == COVEY_OK);
        if (status == COVEY_OK && first_failure != COVEY_OK)
            breach("a collective of rank %u succeeded after an earlier one had failed", own_rank);
        if (status == COVEY_OK)
            seat_progress(&self->seat);
        first_failure = first_failure == COVEY_OK ? status : first_failure;
    }
    return first_failure;
}

/* Returns whether to keep the group. Some members skip a step, and so have to catch up. */
static bool group_use(covey_ctx *ctx, Member *self)
{
    if (board->groups_resting || (self->joining && join_is_hopeless(self))) {
        quit_announce();
        return false;
    }
    if (self->joining && covey_wait_for(self->joining, 0) == COVEY_PENDING)
        return true;
    if (self->joining && join_finish(ctx, self) != COVEY_OK)
        return false;
    if (self->ticks++ % TICKS_PER_BATCH)
        return true;
    if (batch_run(ctx, self) != COVEY_OK)
        return false;
    if (self->version < self->generation && one_in(&self->seat.dice, 2))
        state_set(self, self->generation, self->generation);
    return self->group && --self->batches_left;
}

static covey_status on_tick(covey_ctx *ctx, Member *self, const Tick *tick)
{
    (void)tick;
    COVEY_TRY(seat_tick(&self->seat));
    if ((self->group || self->joining) && !group_use(ctx, self))
        group_close(self);
    if (!self->group && !self->joining && !board->groups_resting)
        join_start(ctx, self);
    return COVEY_OK;
}

COVEY_ACTOR(member, Member, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Tick, tick, on_tick),
            COVEY_CLEANUP(on_cleanup), COVEY_DEDICATED);
