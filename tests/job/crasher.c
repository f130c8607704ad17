/* crasher HOW WHERE: crashes in rank 1's "handler", in a "dedicated" one, or in the "controller".
 */
#include <covey/covey.h>
#include <ctype.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static const char *how;
static int *volatile unmapped = (int *)4096;
static void (*volatile nowhere)(void) = (void (*)(void))4096;
static volatile bool goes_on = true;

// NOLINTNEXTLINE(misc-no-recursion): that is the crash
__attribute__((noinline)) static void recurse(void)
{
    volatile char frame[2048];
    frame[0] = 1;
    if (goes_on)
        recurse();
    frame[1] = frame[0];
}

/* Leaves stderr a pipe that is full and that nobody reads. */
static void stderr_block(void)
{
    int ends[2];
    if (pipe2(ends, O_NONBLOCK) != 0)
        exit(2);
    while (write(ends[1], "x", 1) == 1) {
    }
    fcntl(ends[1], F_SETFL, 0);
    dup2(ends[1], STDERR_FILENO);
}

__attribute__((noinline)) static void crash_here(void)
{
    if (strcmp(how, "blocked") == 0)
        stderr_block();
    if (strcmp(how, "abort") == 0)
        abort();
    if (strcmp(how, "overflow") == 0)
        recurse();
    if (strcmp(how, "jump") == 0)
        nowhere();
    if (isdigit((unsigned char)*how))
        raise((int)strtol(how, NULL, 10));
    *unmapped = 1;
}

static covey_status on_step(covey_ctx *ctx, char *self, const Covey__Values *message)
{
    (void)self, (void)message;
    if (covey_rank(ctx) == 1)
        crash_here();
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(learner, char, COVEY_ON(Covey__Values, covey__values, on_step));
COVEY_ACTOR(loader, char, COVEY_ON(Covey__Values, covey__values, on_step), COVEY_DEDICATED);

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc;
    if (strcmp(argv[2], "controller") == 0)
        crash_here();
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "procs=2", NULL, &procs));
    COVEY_TRY(
        covey_mesh_spawn(procs, strcmp(argv[2], "handler") == 0 ? &learner : &loader, NULL, &mesh));
    Covey__Values step = COVEY__VALUES__INIT;
    return covey_finish(covey_mesh_call(ctx, mesh, &step.base, COVEY_FOREVER));
}

static void on_own_signal(int signal)
{
    (void)signal;
    _exit(42);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    how = argv[1];
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setrlimit(RLIMIT_STACK, &(struct rlimit){8 << 20, 8 << 20}); /* an overflow must come */
    if (strcmp(how, "caught") == 0)
        signal(SIGSEGV, on_own_signal);
    return covey_main(argc, argv, drive, COVEY_TYPES(&learner, &loader));
}
