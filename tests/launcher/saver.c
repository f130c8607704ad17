/*
 * A program whose two ranks a host save in their cleanups: saver WORD...
 *
 *   hook      the controller's signal hook calls every rank
 *   deaf      that hook never returns
 *   wait      after a failure the controller waits for a host that never comes
 *   stuck     rank 1 is in a handler that never returns
 *   fail      rank 0 fails
 *   daemon    each rank starts a process in a new session, with no environment
 *   child     each rank starts a process in its own process group
 *   slow      each cleanup takes a second
 *   farewell  each cleanup writes to all the ranks: by a cast, and then to each directly
 *   rollcall  each cleanup calls all the ranks in both ways, and counts the answers
 *   chatter   rank 0 keeps writing to all the ranks, in the same two ways
 *   restart   ranks are restarted
 *   group     those of a host are restarted together
 *
 * It prints "ready" once every rank has said who it is, and then calls them until it is ended.
 * Each cleanup adds a byte to the file that SAVER_MARKS names, if any.
 */
#include <covey/covey.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef BUILD
#define BUILD 1
#endif

static char **words;
static covey_mesh *_Atomic savers;

static bool has(const char *word)
{
    for (char **each = words; *each; each++) {
        if (strcmp(*each, word) == 0)
            return true;
    }
    return false;
}

static covey_status saver_init(covey_ctx *ctx, char *self, const Covey__Values *none)
{
    (void)self, (void)none;
    pid_t child = 0;
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, has("daemon") ? POSIX_SPAWN_SETSID : 0);
    if ((has("daemon") || has("child")) &&
        posix_spawnp(&child, "sleep", NULL, &attributes, (char *[]){"sleep", "600", NULL},
                     (char *[]){NULL}) != 0)
        return covey_fail(COVEY_FAILED, "cannot start sleep");
    posix_spawnattr_destroy(&attributes);
    printf("rank %zu pid %d agent %d child %d\n", covey_rank(ctx), getpid(), getppid(), child);
    printf("life %u of build %d\n", covey_restart_count(ctx), BUILD);
    if (has("chatter") && covey_rank(ctx) == 0) {
        Covey__Values tick = COVEY__VALUES__INIT;
        tick.reals = &(double){0};
        tick.n_reals = 1;
        covey_future_release(covey_timer(ctx, &tick.base, 0, COVEY_MILLISECONDS(50)));
    }
    return COVEY_OK;
}

static void all_ranks_write(covey_ctx *ctx)
{
    Covey__Values word = COVEY__VALUES__INIT;
    covey_mesh *all = covey_own_mesh(ctx);
    if (covey_mesh_send(ctx, all, &word.base) != COVEY_OK)
        printf("no cast: %s\n", covey_error());
    for (size_t rank = 0; rank < covey_mesh_size(all); rank++)
        (void)covey_send(ctx, covey_mesh_ref(all, rank), &word.base);
}

static covey_status on_word(covey_ctx *ctx, char *self, const Covey__Values *word)
{
    (void)self;
    if (word->n_reals) {
        all_ranks_write(ctx);
    } else if (word->n_integers && word->integers[0]) {
        printf("told of signal %d\n", (int)word->integers[0]);
    } else if (word->n_integers && has("fail") && covey_rank(ctx) == 0) {
        return covey_fail(COVEY_FAILED, "loss is NaN");
    } else if (word->n_integers && has("stuck") && covey_rank(ctx) == 1) {
        printf("stuck\n");
        while (has("chatter") && !covey_cancelled(ctx))
            usleep(10000);
        if (has("chatter"))
            printf("still stuck\n");
        for (;;)
            pause();
    }
    return covey_reply(ctx, NULL);
}

static void roll_call(covey_ctx *ctx)
{
    Covey__Values word = COVEY__VALUES__INIT;
    covey_mesh *all = covey_own_mesh(ctx);
    COVEY_AUTO covey_future *call = covey_mesh_call(ctx, all, &word.base, COVEY_FOREVER);
    (void)covey_wait(call);
    size_t answered = 0;
    for (size_t rank = 0; rank < covey_mesh_size(all); rank++) {
        covey_status direct =
            covey_finish(covey_call(ctx, covey_mesh_ref(all, rank), &word.base, COVEY_FOREVER));
        answered += direct == COVEY_OK && covey_future_result(call, rank) == COVEY_OK;
    }
    printf("%zu answered\n", answered);
}

static void saver_cleanup(covey_ctx *ctx, char *self, covey_status status, const char *cause)
{
    (void)self, (void)status, (void)cause;
    usleep(100000); /* longer than a kill would take to arrive */
    if (has("slow")) {
        printf("saving\n");
        sleep(1);
    }
    if (has("farewell"))
        all_ranks_write(ctx);
    if (has("rollcall"))
        roll_call(ctx);
    FILE *marks = getenv("SAVER_MARKS") ? fopen(getenv("SAVER_MARKS"), "ae") : NULL;
    if (marks) {
        fputc('x', marks);
        fclose(marks);
    }
    printf("saved\n");
}

COVEY_ACTOR(saver, char, COVEY_DEDICATED, COVEY_INIT(Covey__Values, covey__values, saver_init),
            COVEY_ON(Covey__Values, covey__values, on_word), COVEY_CLEANUP(saver_cleanup));

static covey_status on_signal(covey_ctx *root, void *arg, int signal)
{
    (void)arg;
    Covey__Values word = COVEY__VALUES__INIT;
    word.integers = &(int64_t){signal};
    word.n_integers = 1;
    printf("the hook runs\n");
    COVEY_TRY(covey_finish(covey_mesh_call(root, savers, &word.base, 0)));
    while (has("deaf"))
        pause();
    return COVEY_OK;
}

static covey_status on_failure(covey_ctx *root, void *arg, const covey_failure *failure)
{
    (void)arg, (void)failure;
    printf("waiting for a host\n");
    return covey_finish(covey_hosts_wait(root, 99));
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    setvbuf(stdout, NULL, _IOLBF, 0);
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "procs=2", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &saver,
                               COVEY_OPTIONS(covey_mesh_options, .restarts = has("restart") ? 9 : 0,
                                             .restart_group = has("group") ? "procs" : NULL),
                               &mesh));
    savers = mesh;
    if (has("wait"))
        COVEY_TRY(covey_supervise(ctx, on_failure, NULL));
    if (has("hook"))
        COVEY_TRY(covey_catch_signals(ctx, on_signal, NULL));
    Covey__Values ping = COVEY__VALUES__INIT, start = ping;
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, mesh, &ping.base, 0)));
    printf("controller %d\nready\n", getpid());
    start.integers = &(int64_t){0};
    start.n_integers = 1;
    COVEY_TRY(covey_mesh_send(ctx, mesh, &start.base));
    for (unsigned round = 0;; round++, usleep(50000)) {
        COVEY_AUTO covey_future *call = covey_mesh_call(ctx, mesh, &ping.base, 0);
        /* In steps: ThreadSanitizer keeps a signal until the wait that it came in has ended. */
        while (covey_wait_for(call, COVEY_MILLISECONDS(100)) == COVEY_PENDING)
            continue;
        if (covey_wait(call) == COVEY_OK)
            printf("round %u: %zu well\n", round, covey_mesh_size(mesh));
        else
            round--;
    }
}

int main(int argc, char **argv)
{
    words = argv;
    return covey_main(argc, argv, drive, COVEY_TYPES(&saver));
}
