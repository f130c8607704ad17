/* How groups form, fail and form again. Each scenario has a part for the ranks and the controller.
 */
#include "tests/group/job.h"

#include <fenv.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATIENCE COVEY_SECONDS(100)
#define BRIEF COVEY_MILLISECONDS(200)
#define LARGE ((size_t)3 << 20)

#define JOIN(...) player_join(self, (covey_group_options){.timeout = PATIENCE, __VA_ARGS__})

#define FAILS(expression, status, text)                                                            \
    CHECK((expression) == (status) && strstr(covey_error(), (text)))

static covey_status barrier(player *self)
{
    return covey_finish(covey_group_barrier(self->group, NULL));
}

static char process_state(pid_t pid)
{
    char path[32], state = 0;
    (void)snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%*s %*s %c", &state) != 1)
        state = 0;
    if (file)
        (void)fclose(file);
    return state;
}

/* Checks the sum of one bit for each member's rank in the mesh. */
static covey_status members_are(player *self, uint64_t bits)
{
    uint64_t own = (uint64_t)1 << self->rank, all;
    COVEY_TRY(covey_finish(
        covey_group_all_reduce(self->group, &all, &own, 1, COVEY_U64, COVEY_SUM, NULL)));
    CHECK(all == bits && covey_group_size(self->group) == (size_t)__builtin_popcountl(bits));
    CHECK(covey_group_mesh_rank(self->group, covey_group_rank(self->group)) == self->rank);
    return COVEY_OK;
}

/* ---- The ranks' parts, in a mesh of "rows=2,columns=2" ---- */

static covey_status slices(player *self)
{
    covey_group *row;
    COVEY_AUTO covey_future *joined =
        covey_group_join(self->ctx, COVEY_OPTIONS(covey_group_options, .along = "columns"), &row);
    COVEY_TRY(JOIN(.along = "rows"));
    COVEY_TRY(members_are(self, self->rank % 2 ? 0xa : 0x5));
    COVEY_TRY(covey_finish(covey_group_close(self->group)));
    self->group = row;
    COVEY_TRY(covey_wait(joined));
    return members_are(self, self->rank < 2 ? 0x3 : 0xc);
}

/* Rank 2 dies with a collective open; the rest have three open, which cannot end without it. */
static covey_status lose_rank_2(player *self)
{
    static float values[LARGE];
    COVEY_TRY(JOIN(.name = "first"));
    COVEY_TRY(barrier(self));
    covey_future *open[3];
    for (size_t i = 0; i < (self->rank == 2 ? 1 : 3); i++)
        open[i] =
            covey_group_all_reduce(self->group, values, values, LARGE, COVEY_F32, COVEY_SUM, NULL);
    if (self->rank == 2)
        (void)raise(SIGKILL);
    (void)covey_finish(open[0]);
    FAILS(covey_finish(open[1]), COVEY_PEER_LOST, "member rank 2 ");
    FAILS(covey_finish(open[2]), COVEY_PEER_LOST, "member rank 2 ");
    FAILS(barrier(self), COVEY_PEER_LOST, "member rank 2 ");
    return COVEY_OK;
}

/* The death may also fail the barrier that came before it. */
static covey_status death(player *self)
{
    covey_status status = lose_rank_2(self);
    return status == COVEY_PEER_LOST && strstr(covey_error(), "member rank 2 ") ? COVEY_OK : status;
}

static covey_status replacement(player *self)
{
    static uint32_t state[LARGE];
    /* Rank 0 has missed the last step, and rank 2 is new. */
    uint64_t version = covey_restart_count(self->ctx) ? 0 : self->rank ? 7 : 6;
    CHECK(!version == (self->rank == 2));
    for (size_t i = 0; i < LARGE; i++)
        state[i] = (uint32_t)(i * version);
    COVEY_TRY(JOIN(.name = "first"));
    covey_extent part = {state, sizeof state};
    COVEY_TRY(covey_finish(covey_group_catch_up(self->group, &version, &part, 1, NULL)));
    CHECK(version == 7);
    for (size_t i = 0; i < LARGE; i++)
        CHECK(state[i] == i * 7);
    return members_are(self, 0xf);
}

static covey_status survivors(player *self)
{
    FAILS(player_join(self, (covey_group_options){.timeout = BRIEF, .name = "all"}), COVEY_DEADLINE,
          "timed out, waiting for ");
    CHECK(strstr(covey_error(), "rank 2"));
    COVEY_TRY(JOIN(.survivors = true));
    CHECK(covey_group_rank(self->group) == self->rank - (self->rank > 2));
    return members_are(self, 0xb);
}

/* Each leaves as soon as it has its result, which must cost the slower ones nothing. */
static covey_status early_leaver(player *self)
{
    static uint8_t blocks[4][300000];
    for (int i = 0; i < 20; i++) {
        COVEY_TRY(JOIN(.name = ""));
        memset(blocks[self->rank], i + (int)self->rank, sizeof *blocks);
        COVEY_TRY(covey_finish(
            covey_group_all_gather(self->group, blocks, blocks[self->rank], sizeof *blocks, NULL)));
        for (int rank = 0; rank < 4; rank++)
            CHECK(blocks[rank][sizeof *blocks - 1] == i + rank);
    }
    if (self->rank == 1)
        return covey_exit(self->ctx, COVEY_OK);
    FAILS(barrier(self), COVEY_PEER_LOST, "member rank 1 has left the group: member has stopped");
    return COVEY_OK;
}

static covey_status disagreement(player *self)
{
    float values[4] = {0};
    COVEY_TRY(JOIN(.name = ""));
    FAILS(covey_finish(covey_group_all_reduce(self->group, values, values, 3 + (self->rank == 3),
                                              COVEY_F32, COVEY_MEAN, NULL)),
          COVEY_INVALID, "rank 3 ");
    CHECK(strstr(covey_error(), "all-reduce of 16 bytes, as the mean of F32"));
    return COVEY_OK;
}

static covey_future *bad_collective(covey_group *group, int which, const char **says)
{
    static double values[8];
    static const char *const texts[] = {"overlap",   "F8_E4M3 cannot be reduced", "the root is 4",
                                        "is NULL",   "not aligned for F64",       "too large",
                                        "COVEY_MEAN"};
    *says = texts[which];
    switch (which) {
    case 0:
        return covey_group_all_reduce(group, values, values + 1, 2, COVEY_F64, COVEY_SUM, NULL);
    case 1:
        return covey_group_all_reduce(group, values, values, 2, COVEY_F8_E4M3, COVEY_SUM, NULL);
    case 2:
        return covey_group_broadcast(group, values, 8, 4, NULL);
    case 3:
        return covey_group_all_gather(group, NULL, values, 8, NULL);
    case 4:
        return covey_group_all_reduce(group, (char *)values + 1, values + 4, 1, COVEY_F64,
                                      COVEY_SUM, NULL);
    case 5:
        return covey_group_all_to_all(group, values, values, UINT64_MAX / 2, NULL);
    default:
        return covey_group_reduce_scatter(group, values, values, 1, COVEY_F64, 0, NULL);
    }
}

/* One rank's mistake must not leave the others waiting, nor meet its next collective. */
static covey_status refusals(player *self)
{
    FAILS(JOIN(.along = "colums"), COVEY_NOT_FOUND, "colums");
    CHECK(!self->group);
    for (int which = 0; which < 7; which++) {
        const char *says;
        COVEY_TRY(JOIN(.name = ""));
        covey_future *mistake = bad_collective(self->rank == 1 ? self->group : NULL, which, &says);
        FAILS(covey_finish(mistake), COVEY_INVALID, self->rank == 1 ? says : "the group is NULL");
        FAILS(barrier(self), COVEY_INVALID, says);
    }
    COVEY_TRY(JOIN(.name = ""));
    if (self->rank == 1)
        covey_group_abort(self->group, COVEY_IO, "no more data");
    FAILS(barrier(self), self->rank == 1 ? COVEY_IO : COVEY_PEER_LOST, "no more data");
    return COVEY_OK;
}

/* Left to the first collective, it would look like a lost peer, which programs try again. */
static covey_status unknown_backend(player *self)
{
    const covey_group_options *options = COVEY_OPTIONS(covey_group_options, .backend = "rdma");
    FAILS(covey_finish(covey_group_join(self->ctx, options, &self->group)), COVEY_NOT_FOUND,
          "there is no backend \"rdma\"");
    CHECK(!self->group);
    return COVEY_OK;
}

/* Rank 3 makes no collective. `other` tells it when the rest have seen theirs fail. */
static covey_status give_up(player *self, covey_group *other, bool by_timeout)
{
    COVEY_TRY(JOIN(.name = ""));
    covey_collective_options options = {sizeof options, .timeout = by_timeout ? BRIEF : 0};
    if (self->rank == 0) {
        covey_future *open = covey_group_barrier(self->group, &options);
        if (!by_timeout)
            covey_future_cancel(open);
        FAILS(covey_finish(open), by_timeout ? COVEY_DEADLINE : COVEY_CANCELLED,
              by_timeout ? "the barrier timed out, waiting for rank " : "cancelled");
    } else if (self->rank != 3) {
        FAILS(barrier(self), COVEY_PEER_LOST, "member rank 0 has left the group: ");
    }
    return covey_finish(covey_group_barrier(other, NULL));
}

static covey_status giving_up(player *self)
{
    covey_group *other;
    covey_status status = covey_finish(
        covey_group_join(self->ctx, COVEY_OPTIONS(covey_group_options, .name = "other"), &other));
    for (int by_timeout = 0; status == COVEY_OK && by_timeout < 2; by_timeout++)
        status = give_up(self, other, by_timeout);
    covey_future_release(covey_group_close(other));
    return status;
}

/* Rank 2 fails with its group intact, so only the cancelled call can end the others' barrier. */
static covey_status stuck(player *self)
{
    COVEY_TRY(player_join(self, (covey_group_options){.timeout = COVEY_FOREVER}));
    COVEY_TRY(barrier(self));
    return self->rank == 2 ? covey_fail(COVEY_DENIED, "it will not") : barrier(self);
}

static covey_status woken(player *self)
{
    CHECK(self->rank != 2);
    return COVEY_OK;
}

/* Rank 2 asks to join, freezes, and is killed. The others must not form a group with it. */
static covey_status ghost(player *self)
{
    pid_t frozen = getpid();
    COVEY_TRY(JOIN(.name = "pid"));
    covey_status told =
        covey_finish(covey_group_broadcast(self->group, &frozen, sizeof frozen, 2, NULL));
    CHECK(told == COVEY_OK || self->rank != 0);
    while (self->rank == 0 && process_state(frozen) != 'T')
        usleep(1000);
    covey_future_release(covey_group_close(self->group));
    COVEY_AUTO covey_future *join = covey_group_join(
        self->ctx, COVEY_OPTIONS(covey_group_options, .survivors = true), &self->group);
    if (self->rank % 2 == 0)
        CHECK(covey_wait_for(join, BRIEF) == COVEY_PENDING);
    if (self->rank % 2 == 0)
        CHECK(kill(frozen, self->rank ? SIGSTOP : SIGKILL) == 0);
    COVEY_TRY(covey_wait(join));
    return members_are(self, 0xb);
}

/* Each rank in turn cancels a join before the others begin theirs. Its LEAVE races their JOINs. */
static covey_status cancelled_join(player *self)
{
    COVEY_TRY(JOIN(.name = ""));
    for (size_t turn = 0; turn < 40; turn++) {
        if (self->rank == turn % 4) {
            covey_group *unwanted;
            COVEY_AUTO covey_future *join = covey_group_join(self->ctx, NULL, &unwanted);
            if (turn < 4) /* so that it has its seat */
                CHECK(covey_wait_for(join, BRIEF) == COVEY_PENDING);
            covey_future_cancel(join);
            covey_future_release(covey_group_close(unwanted));
        }
        COVEY_TRY(barrier(self));
        COVEY_TRY(JOIN(.name = ""));
        COVEY_TRY(members_are(self, 0xf));
    }
    return COVEY_OK;
}

/* The program's rounding mode is neither used nor changed. */
static covey_status rounding(player *self)
{
    float value = self->rank ? 0x1p-30F : 1;
    COVEY_TRY(JOIN(.name = ""));
    CHECK(fesetround(FE_UPWARD) == 0);
    for (int i = 0; i < 100; i++) {
        float sum;
        COVEY_TRY(covey_finish(
            covey_group_all_reduce(self->group, &sum, &value, 1, COVEY_F32, COVEY_SUM, NULL)));
        CHECK(sum == 1);
    }
    volatile float tiny = 0x1p-30F;
    CHECK(1 + tiny > 1);
    return COVEY_OK;
}

covey_status scenario_play(player *self)
{
#define SCENARIO(function)                                                                         \
    {                                                                                              \
#function, function                                                                        \
    }
    static const struct {
        const char *name;
        covey_status (*play)(player *self);
    } scenarios[] = {
        SCENARIO(slices),          SCENARIO(death),          SCENARIO(replacement),
        SCENARIO(survivors),       SCENARIO(early_leaver),   SCENARIO(disagreement),
        SCENARIO(refusals),        SCENARIO(giving_up),      SCENARIO(rounding),
        SCENARIO(ghost),           SCENARIO(stuck),          SCENARIO(woken),
        SCENARIO(unknown_backend), SCENARIO(cancelled_join),
    };
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(scenarios[i].name, self->play->scenario) == 0)
            return scenarios[i].play(self);
    }
    return covey_fail(COVEY_NOT_FOUND, "no scenario is named %s", self->play->scenario);
}

/* ---- The controller's part ---- */

static covey_status failure_accept(covey_ctx *ctx, void *state, const covey_failure *failure)
{
    (void)ctx, (void)state;
    return failure->rank == 2 && failure->signal == SIGKILL ? COVEY_OK : failure->status;
}

/* Only rank 2's part may fail, and only if `lost`. */
static covey_status players_play(covey_ctx *ctx, const covey_mesh *players, const Play *play,
                                 bool lost)
{
    COVEY_AUTO covey_future *call = covey_mesh_call(ctx, players, &play->base, PATIENCE);
    (void)covey_wait(call);
    for (size_t rank = 0; rank < covey_mesh_size(players); rank++) {
        if (rank == 2 && lost)
            CHECK(covey_future_result(call, rank) != COVEY_OK);
        else
            COVEY_TRY(covey_future_result(call, rank));
    }
    return COVEY_OK;
}

/* Rank 2 is not called in between, since to close its group would end the others' wait too. */
static covey_status stuck_wake(covey_ctx *ctx, const covey_mesh *players, const Play *play)
{
    Play first = *play;
    first.scenario = "stuck";
    for (int i = 0; i < 5; i++) {
        covey_future *call = covey_mesh_call(ctx, players, &first.base, PATIENCE);
        FAILS(covey_finish(covey_future_fail_fast(call)), COVEY_DENIED, "it will not");
        for (size_t rank = 0; rank < 4; rank += 1 + (rank == 1))
            COVEY_TRY(covey_finish(covey_mesh_call_one(ctx, players, rank, &play->base, PATIENCE)));
    }
    return COVEY_OK;
}

covey_status scenario_drive(covey_ctx *ctx, const Play *play)
{
    bool restarts = strcmp(play->scenario, "replacement") == 0;
    bool shrinks = strcmp(play->scenario, "survivors") == 0;
    covey_procs *procs;
    covey_mesh *players;
    COVEY_TRY(covey_supervise(ctx, failure_accept, NULL));
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "rows=2,columns=2", NULL, &procs));
    COVEY_TRY(
        players_spawn(procs, COVEY_OPTIONS(covey_mesh_options, .restarts = restarts), &players));
    if (strcmp(play->scenario, "woken") == 0)
        return stuck_wake(ctx, players, play);
    Play first = *play;
    first.scenario = "death";
    if (restarts || shrinks)
        COVEY_TRY(players_play(ctx, players, &first, true));
    return players_play(ctx, players, play, shrinks || strcmp(play->scenario, "ghost") == 0);
}
