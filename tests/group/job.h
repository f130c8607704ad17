/* group-job: a controller whose ranks play scenarios. An error in any makes it exit with 1. */
#pragma once

#include "job.pb-c.h"

#include <covey/covey.h>
#include <covey/group.h>

typedef struct {
    covey_ctx *ctx;
    const Play *play;
    size_t rank;
    covey_group *group; /* kept from one scenario to the next */
} player;

#define CHECK(condition)                                                                           \
    COVEY_TRY((condition) ? COVEY_OK                                                               \
                          : covey_fail(COVEY_FAILED, "%s:%d: false: %s (last error: %s)",          \
                                       __FILE__, __LINE__, #condition, covey_error()))

/* Closes the player's group, and joins another. */
covey_status player_join(player *self, covey_group_options options);

/* Random collectives, seeded by `number`, each compared with a plain loop. */
covey_status play_property(player *self);

/* Each is the controller's part of a scenario of scenarios.c. */
covey_status scenario_drive(covey_ctx *ctx, const Play *play);
covey_status scenario_play(player *self);

/* One actor on each proc. `options` may be NULL. */
covey_status players_spawn(const covey_procs *procs, const covey_mesh_options *options,
                           covey_mesh **players);
