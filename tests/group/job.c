/*
 * Usage: group-job property BACKEND host|gpu SEED LARGEST RANKS...
 *        group-job SCENARIO BACKEND
 * The BACKEND "any" leaves the choice to Covey.
 */
#include "tests/group/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_RANKS "ranks=9"

covey_status player_join(player *self, covey_group_options options)
{
    covey_future_release(covey_group_close(self->group));
    options.size = sizeof options;
    options.backend = strcmp(self->play->backend, "any") == 0 ? NULL : self->play->backend;
    return covey_finish(covey_group_join(self->ctx, &options, &self->group));
}

static covey_status on_play(covey_ctx *ctx, player *self, const Play *play)
{
    self->ctx = ctx;
    self->play = play;
    self->rank = covey_rank(ctx);
    COVEY_TRY(strcmp(play->scenario, "property") == 0 ? play_property(self) : scenario_play(self));
    return covey_reply(ctx, NULL);
}

static void player_end(covey_ctx *ctx, player *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_group_close(self->group));
}

COVEY_ACTOR(member, player, COVEY_ON(Play, play, on_play), COVEY_CLEANUP(player_end),
            COVEY_DEDICATED);

covey_status players_spawn(const covey_procs *procs, const covey_mesh_options *options,
                           covey_mesh **players)
{
    return covey_mesh_spawn(procs, &member, options, players);
}

static covey_status property_drive(covey_ctx *ctx, const Play *play, char **counts)
{
    covey_procs *procs, *some;
    covey_mesh *players;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), MOST_RANKS, NULL, &procs));
    for (char selection[32]; *counts; counts++) {
        (void)snprintf(selection, sizeof selection, "ranks=0:%s", *counts);
        COVEY_TRY(covey_mesh_slice(procs, selection, &some));
        covey_status status = players_spawn(some, NULL, &players);
        covey_mesh_release(some);
        COVEY_TRY(status);
        COVEY_TRY(covey_finish(covey_mesh_call(ctx, players, &play->base, 0)));
        COVEY_TRY(covey_finish(covey_mesh_stop(players)));
        printf("%s ranks agree with the plain loop\n", *counts);
    }
    return COVEY_OK;
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    if (argc != 3 && argc < 7)
        return covey_fail(COVEY_INVALID, "see the usage in %s", __FILE__);
    Play play = PLAY__INIT;
    play.scenario = argv[1];
    play.backend = argv[2];
    if (argc == 3)
        return scenario_drive(ctx, &play);
    play.gpu = strcmp(argv[3], "gpu") == 0;
    play.number = strtoull(argv[4], NULL, 10);
    play.largest = strtoull(argv[5], NULL, 10);
    return property_drive(ctx, &play, argv + 6);
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&member));
}
