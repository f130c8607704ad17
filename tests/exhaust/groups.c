/* The ranks' part of the scenario "groups". The controller's is in jobs.c. */
#include "tests/exhaust/scenario.h"

#include <covey/group.h>

/* Two rounds of the exchange. */
#define WORDS (80 << 10)

typedef struct {
    covey_group *group;
} Grouper;

static covey_status words_sum(covey_group *group, uint64_t *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        words[i] = i << covey_group_rank(group);
    STEP(covey_finish(
        covey_group_all_reduce(group, words, words, count, COVEY_U64, COVEY_SUM, NULL)));
    for (size_t i = 0; i < count; i++)
        EXPECT(words[i] == 3 * i);
    return COVEY_OK;
}

static covey_status state_catch_up(covey_group *group)
{
    uint64_t own = 5 + covey_group_rank(group), version = own, state[2] = {own, own};
    covey_extent parts[] = {{&state[0], sizeof *state}, {&state[1], sizeof *state}};
    covey_status status = covey_finish(covey_group_catch_up(group, &version, parts, 2, NULL));
    EXPECT(version == (status == COVEY_OK ? 6 : own) && state[0] == version && state[1] == version);
    STEP(status);
    return COVEY_OK;
}

static covey_status group_use(covey_group *group)
{
    static uint64_t words[WORDS];
    COVEY_TRY(words_sum(group, words, 4));
    COVEY_TRY(words_sum(group, words, WORDS));
    COVEY_TRY(state_catch_up(group));
    if (covey_group_rank(group) == 0)
        return COVEY_OK;
    /* Rank 0 has closed the group instead, and this one must hear of it. */
    covey_status status = covey_finish(covey_group_barrier(group, NULL));
    EXPECT(status != COVEY_OK);
    STEP(status == COVEY_PEER_LOST ? COVEY_OK : status);
    return COVEY_OK;
}

/*
 * The value says whether to use tcp. A rank that cannot join has no way to tell the other, and
 * answers with the error. Once it has joined it answers 0 instead: the group must then tell.
 */
static covey_status grouper_run(covey_ctx *ctx, Grouper *self, const Covey__Values *values)
{
    const covey_mesh *mesh = covey_own_mesh(ctx);
    STEP(mesh ? COVEY_OK : COVEY_NO_MEMORY);
    EXPECT(covey_mesh_size(mesh) == 2);
    covey_group_options options = {sizeof options, .timeout = PATIENCE,
                                   .backend = values->integers[0] ? "tcp" : "shm"};
    STEP(covey_finish(covey_group_join(ctx, &options, &self->group)));
    covey_status status = group_use(self->group);
    EXPECT(covey_finish(covey_group_close(self->group)) == COVEY_OK);
    self->group = NULL;
    /* Without memory for good, the group has no way to tell either. */
    if (ledger->lasts && ledger->reached)
        return covey_fail(COVEY_NO_MEMORY, "the shortage lasts");
    return covey_reply(ctx, VALUE(status == COVEY_OK));
}

static void grouper_end(covey_ctx *ctx, Grouper *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_group_close(self->group));
}

COVEY_ACTOR(grouper, Grouper, COVEY_ON(Covey__Values, covey__values, grouper_run),
            COVEY_CLEANUP(grouper_end), COVEY_DEDICATED);
