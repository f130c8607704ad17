/*
 * talker LINES [ENDING]: two ranks print so many lines each, while the job is already stopping.
 * With 0 LINES they print until they are killed.
 * With ENDING, rank 1 then says "last words" on stderr, and either "exits" or "fails" its handler.
 */
#include <covey/covey.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static long lines;
static const char *ending;

static covey_status on_talk(covey_ctx *ctx, char *self, const Covey__Values *message)
{
    (void)self, (void)message;
    if (ending && covey_rank(ctx) == 0)
        return COVEY_OK;
    for (long i = 0; !lines || i < lines; i++)
        printf("%0999ld\n", i);
    if (!ending)
        return COVEY_OK;
    fputs("last words\n", stderr);
    if (strcmp(ending, "exits") == 0)
        _exit(3);
    return covey_fail(COVEY_FAILED, "loss is NaN");
}

COVEY_ACTOR(talker, char, COVEY_ON(Covey__Values, covey__values, on_talk));

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "procs=2", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &talker, NULL, &mesh));
    Covey__Values talk = COVEY__VALUES__INIT;
    if (!lines)
        return covey_finish(covey_mesh_call(ctx, mesh, &talk.base, COVEY_FOREVER));
    return covey_mesh_send(ctx, mesh, &talk.base);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return 2;
    lines = strtol(argv[1], NULL, 10);
    ending = argv[2];
    return covey_main(argc, argv, drive, COVEY_TYPES(&talker));
}
