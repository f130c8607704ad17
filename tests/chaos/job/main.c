/*
 * The job that the director strikes: chaos-job BOARD
 *
 * Its controller owns a mesh for each role, checks each failure that it hears of (promise 4), and
 * respawns the rank unless its host is lost and there is no spare.
 */
#include "tests/chaos/job/seat.h"

#include <covey/weights.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TICKS_PER_VERSION 4

static const covey_actor_type *const types[ROLES + 1] = {&listener, &talker, &lender, &mover,
                                                         &syncer,   &member, &keeper};
static covey_mesh *meshes[ROLES];

/* ---- Supervision ---- */

static void failure_check(role what, uint32_t rank, const covey_failure *failure)
{
    const rank_entry *entry = &board->ranks[rank];
    const char *name = role_names[what];
    if (!covey_ref_equal(failure->actor, covey_mesh_ref(failure->mesh, rank)) ||
        entry->lost_roles & 1U << what)
        breach("promise 4: the %s of rank %u failed twice: %s", name, rank, failure->cause);
    if (!*failure->cause)
        breach("promise 9: the %s of rank %u failed with no message", name, rank);
    if ((failure->signal && failure->signal != SIGKILL && failure->signal != SIGTERM) ||
        failure->exit_code > 1)
        breach("rank %u crashed: %s\n%s", rank, failure->cause, failure->stderr_tail);
    if (!entry->may_fail && !board->ending)
        doubt("promise 4 or 5: no fault explains the failure of the %s of rank %u: %s\n%s", name,
              rank, failure->cause, failure->stderr_tail);
    count(TALLY_FAILURES);
}

static covey_status on_failure(covey_ctx *ctx, void *state, const covey_failure *failure)
{
    (void)ctx, (void)state;
    if (strstr(failure->cause, FATAL_CAUSE))
        return covey_fail(failure->status, "%s", failure->cause);
    printf("%s %zu failed: %s\n", failure->name, failure->rank, failure->cause);
    role what = 0;
    while (what < ROLES && strcmp(failure->name, role_names[what]) != 0)
        what++;
    uint32_t rank = (uint32_t)failure->rank;
    if (what == ROLES || !failure->mesh) { /* a proc whose one actor was being replaced */
        if (!failure->mesh || !harmed_since(rank, time_now()))
            doubt("promise 4: no fault explains the failure of %s: %s", failure->name,
                  failure->cause);
        return COVEY_OK;
    }
    failure_check(what, rank, failure);
    if (covey_mesh_respawn(failure->mesh, rank) == COVEY_OK)
        return COVEY_OK;
    if (covey_mesh_host_lost(failure->mesh, rank))
        board->ranks[rank].lost_roles |= 1U << what;
    else if (!board->ending)
        breach("cannot respawn the %s of rank %u: %s", failure->name, rank, covey_error());
    return COVEY_OK;
}

/* ---- Stops that the director orders, which are no failures ---- */

static covey_status on_stopped(covey_ctx *ctx, void *state, covey_future *stop, void *arg)
{
    (void)ctx, (void)state;
    uint32_t what = (uintptr_t)arg % ROLES, rank = (uint32_t)((uintptr_t)arg / ROLES);
    covey_status status = covey_wait(stop);
    if (status != COVEY_OK && !board->ranks[rank].may_fail && !board->ending)
        doubt("promise 4: the %s of rank %u did not stop cleanly: %s", role_names[what], rank,
              covey_error());
    count(TALLY_ACTOR_STOPPED);
    /* A clean stop is no failure, so only this refusal tells the owner of the host's loss. */
    if (status == COVEY_OK && covey_mesh_respawn(meshes[what], rank) != COVEY_OK &&
        covey_mesh_host_lost(meshes[what], rank))
        board->ranks[rank].stranded_roles |= 1U << what;
    return COVEY_OK;
}

static void stops_serve(covey_ctx *ctx)
{
    for (uintptr_t i = 0; i < rank_count() * ROLES; i++) {
        uint32_t number = board->ranks[i / ROLES].lives[i % ROLES];
        if (!order_take(number, ORDER_STOP))
            continue;
        covey_ref actor = board->lives[number].ref;
        covey_future *stop = number % 2 ? covey_stop(ctx, actor) : covey_kill(ctx, actor);
        watched(stop, COVEY_FOREVER, "the %s of the %s of rank %zu", number % 2 ? "stop" : "kill",
                role_names[i % ROLES], (size_t)(i / ROLES));
        (void)covey_then(ctx, stop, on_stopped, (void *)i, NULL);
    }
}

/* ---- The controller ---- */

static covey_status meshes_spawn(covey_ctx *ctx)
{
    covey_procs *procs;
    covey_ref hub;
    Covey__Ref hub_message = COVEY__REF__INIT;
    Covey__Mesh listeners = COVEY__MESH__INIT;
    Setup setup = SETUP__INIT;
    COVEY_TRY(covey_weights_hub_spawn(ctx, &hub));
    covey_ref_to_message(hub, setup.hub = &hub_message);
    char shape[32];
    if (board->one_host)
        snprintf(shape, sizeof shape, "groups=%u,procs=%d", board->hosts, PROCS_PER_HOST);
    else
        snprintf(shape, sizeof shape, "procs=%d", PROCS_PER_HOST);
    char used[32];
    snprintf(used, sizeof used, "hosts=0:%u", board->one_host ? 1 : board->hosts);
    covey_mesh *hosts;
    COVEY_TRY(covey_mesh_slice(covey_hosts(ctx), used, &hosts));
    COVEY_TRY(covey_procs_spawn(hosts, shape, NULL, &procs));
    covey_mesh_release(hosts);
    for (role what = 0; what < ROLES; what++) {
        COVEY_TRY(covey_mesh_spawn(
            procs, types[what],
            COVEY_OPTIONS(covey_mesh_options, .init = &setup.base, .mailbox_bytes = MAILBOX_BYTES),
            &meshes[what]));
        if (what == LISTENER)
            COVEY_TRY(covey_mesh_to_message(meshes[what], setup.listeners = &listeners));
    }
    return covey_spawn(ctx, &talker, COVEY_OPTIONS(covey_spawn_options, .init = &setup.base), NULL);
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    COVEY_TRY(covey_supervise(ctx, on_failure, NULL));
    COVEY_TRY(meshes_spawn(ctx));
    char selection[16];
    snprintf(selection, sizeof selection, "%s=%u", host_dimension(), board->trainer_host);
    covey_mesh *trainers;
    COVEY_TRY(covey_mesh_slice(meshes[SYNCER], selection, &trainers));
    covey_future *published = NULL;
    Publish publish = PUBLISH__INIT;
    for (uint64_t tick = 0; !(board->ending && board->resting); tick++) {
        time_pass(board->tick);
        stops_serve(ctx);
        if (tick % TICKS_PER_VERSION || board->resting ||
            (published && covey_wait_for(published, 0) == COVEY_PENDING))
            continue;
        covey_future_release(published);
        publish.version++;
        published = watched(covey_mesh_call(ctx, trainers, &publish.base, COVEY_FOREVER),
                            COVEY_FOREVER, "the trainers' answers");
    }
    covey_future_release(published);
    covey_mesh_release(trainers);
    return COVEY_OK;
}

/* ---- A proc ---- */

static void on_warning(int signal)
{
    (void)signal;
    board->ranks[own_rank].warned_at = time_now();
    count(TALLY_WARNINGS);
}

/* The child has the board's path in its command line, by which the director finds any orphan. */
static void proc_prepare(const char *rank, char *board_path)
{
    own_rank = (uint32_t)strtoul(rank, NULL, 10);
    /* Without SA_RESTART, so that whatever it interrupts must cope with EINTR. */
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_warning}, NULL);
    pid_t child;
    if (getpid() % 2 &&
        posix_spawn(&child, "/proc/self/exe", NULL, NULL,
                    (char *[]){"chaos-job", board_path, "idle", NULL}, environ) != 0)
        breach("rank %u cannot start a child", own_rank);
    /* Ranks with one device each must cross the switch, and the others can fail over. */
    const char *devices[] = {"rxe0", "rxe1", "rxe0,rxe1"};
    if (board->softroce)
        setenv("COVEY_VERBS_DEVICES", devices[own_rank % 3], true);
}

int main(int argc, char **argv)
{
    if (argc != 2) /* a proc's child */
        return pause();
    board_open(argv[1], false);
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char *rank = getenv("RANK");
    if (rank)
        proc_prepare(rank, argv[1]);
    board->ranks[own_rank].parent = getppid();
    board->ranks[own_rank].pid = getpid();
    return covey_main(argc, argv, drive, types);
}
