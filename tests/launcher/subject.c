/*
 * The program that the launcher's tests launch: subject MODE PROCS_PER_HOST [STOP_FILE]
 *
 *   once    makes one round of checks, and ends
 *   hold    gives each proc a child of its own, and waits to be ended
 *   stuck   leaves every worker of every proc in a handler
 *   pump    makes rounds of checks until STOP_FILE exists, and outlives its ranks
 *   grow    waits for a second host to join, and then does as `once`
 *
 * A round sends each rank numbers that must come once and in order, and has it print a line. With
 * SUBJECT_WRITES set, each rank also writes to the next over tcp.
 */
#include <covey/covey.h>
#include <covey/transport.pb-c.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATIENCE COVEY_SECONDS(120)
#define BUFFER_BYTES 65536
#define CASTS_PER_ROUND 10
#define MOST_RANKS 256

enum {
    INTRODUCE, /* with 1, also start a child */
    COUNT,
    REPORT,
};

typedef struct {
    int64_t counted;
    covey_buffer *buffer;
    covey_handle next;
} Worker;

static covey_status reply_with(covey_ctx *ctx, int64_t *integers, size_t count)
{
    Covey__Values reply = COVEY__VALUES__INIT;
    reply.integers = integers;
    reply.n_integers = count;
    return covey_reply(ctx, &reply.base);
}

static covey_status introduce(covey_ctx *ctx, bool with_child)
{
    pid_t child = 0;
    if (with_child &&
        posix_spawnp(&child, "sleep", NULL, NULL, (char *[]){"sleep", "600", NULL}, environ) != 0)
        return covey_fail(COVEY_FAILED, "cannot start sleep");
    return reply_with(ctx, (int64_t[]){getpid(), getppid(), child}, 3);
}

static covey_status on_values(covey_ctx *ctx, Worker *self, const Covey__Values *message)
{
    int64_t operand = message->integers[1];
    if (message->integers[0] == INTRODUCE)
        return introduce(ctx, operand);
    if (message->integers[0] == COUNT && operand != self->counted++)
        return covey_fail(COVEY_FAILED, "OUT OF ORDER: %ld came for %ld", (long)operand,
                          (long)self->counted - 1);
    if (message->integers[0] == COUNT)
        return COVEY_OK;
    if (self->next.owner)
        COVEY_TRY(
            covey_finish(covey_write(covey_buffer_view(self->buffer), &self->next, BUFFER_BYTES,
                                     COVEY_OPTIONS(covey_transfer_options, .backend = "tcp"))));
    printf("line %ld\n", (long)operand);
    fflush(stdout);
    return reply_with(ctx, &self->counted, 1);
}

static covey_status on_offer(covey_ctx *ctx, Worker *self, const Covey__Ref *message)
{
    (void)message;
    covey_transport *transport;
    covey_buffer *target;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, BUFFER_BYTES, NULL, &self->buffer));
    COVEY_TRY(covey_buffer_alloc(transport, 2 * BUFFER_BYTES, NULL, &target));
    Covey__Handle handle = COVEY__HANDLE__INIT;
    covey_handle_to_message(covey_buffer_handle(target), &handle);
    return covey_reply(ctx, &handle.base);
}

static covey_status on_handle(covey_ctx *ctx, Worker *self, const Covey__Handle *message)
{
    COVEY_TRY(covey_handle_from_message(message, &self->next));
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(worker, Worker, COVEY_ON(Covey__Values, covey__values, on_values),
            COVEY_ON(Covey__Ref, covey__ref, on_offer),
            COVEY_ON(Covey__Handle, covey__handle, on_handle), COVEY_DEDICATED);

static covey_status on_never_returns(covey_ctx *ctx, char *self, const Covey__Values *message)
{
    (void)self, (void)message;
    printf("stuck %zu\n", covey_rank(ctx));
    fflush(stdout);
    while (!covey_cancelled(ctx))
        usleep(10000);
    return COVEY_OK;
}

COVEY_ACTOR(sleeper, char, COVEY_ON(Covey__Values, covey__values, on_never_returns));

#define VALUES(operation, operand)                                                                 \
    (&(&(Covey__Values){PROTOBUF_C_MESSAGE_INIT(&covey__values__descriptor), 2,                    \
                        (int64_t[]){(operation), (operand)}, 0, NULL})                             \
          ->base)

static _Atomic bool lost[MOST_RANKS];

static covey_status on_failure(covey_ctx *ctx, void *state, const covey_failure *failure)
{
    (void)ctx, (void)state;
    if (!atomic_exchange(&lost[failure->rank], true))
        printf("lost %zu: %s\n", failure->rank, failure->cause);
    return COVEY_OK;
}

static covey_status link_ring(covey_ctx *ctx, covey_mesh *workers)
{
    Covey__Ref ask = COVEY__REF__INIT;
    COVEY_AUTO covey_future *handles = covey_mesh_call(ctx, workers, &ask.base, PATIENCE);
    COVEY_TRY(covey_wait(handles));
    size_t size = covey_mesh_size(workers);
    for (size_t rank = 0; rank < size; rank++) {
        const Covey__Handle *next =
            COVEY_REPLY(handles, (rank + 1) % size, Covey__Handle, covey__handle);
        COVEY_TRY(covey_finish(covey_mesh_call_one(ctx, workers, rank, &next->base, PATIENCE)));
    }
    return COVEY_OK;
}

/* Prints "round R: N well". */
static covey_status round_run(covey_ctx *ctx, covey_mesh *workers, int64_t round)
{
    for (int64_t i = 0; i < CASTS_PER_ROUND; i++)
        COVEY_TRY(covey_mesh_send(ctx, workers, VALUES(COUNT, round * CASTS_PER_ROUND + i)));
    COVEY_AUTO covey_future *reports =
        covey_mesh_call(ctx, workers, VALUES(REPORT, round), PATIENCE);
    (void)covey_wait(reports);
    size_t well = 0;
    for (size_t rank = 0; rank < covey_mesh_size(workers); rank++) {
        const Covey__Values *report = COVEY_REPLY(reports, rank, Covey__Values, covey__values);
        if (report && report->integers[0] != (round + 1) * CASTS_PER_ROUND)
            return covey_fail(COVEY_FAILED, "rank %zu has counted to %ld in round %ld", rank,
                              (long)report->integers[0], (long)round);
        if (!report && !lost[rank])
            printf("failed %zu: %s\n", rank, covey_error());
        well += report != NULL;
    }
    printf("round %ld: %zu well\n", (long)round, well);
    return COVEY_OK;
}

/* Prints "rank R pid P agent A child C" for each. */
static covey_status roll_call(covey_ctx *ctx, covey_mesh *workers, bool with_children)
{
    COVEY_AUTO covey_future *answers =
        covey_mesh_call(ctx, workers, VALUES(INTRODUCE, with_children), PATIENCE);
    COVEY_TRY(covey_wait(answers));
    printf("controller %d\n", getpid());
    for (size_t rank = 0; rank < covey_mesh_size(workers); rank++) {
        const int64_t *pids = COVEY_REPLY(answers, rank, Covey__Values, covey__values)->integers;
        printf("rank %zu pid %ld agent %ld child %ld\n", rank, (long)pids[0], (long)pids[1],
               (long)pids[2]);
    }
    printf("ready\n");
    return COVEY_OK;
}

/* The tests give each proc two workers. A third sleeper is left with mail and no worker. */
static covey_status get_stuck(covey_ctx *ctx, covey_procs *procs)
{
    covey_mesh *sleepers[3];
    for (size_t i = 0; i < 3; i++) {
        COVEY_TRY(covey_mesh_spawn(procs, &sleeper, NULL, &sleepers[i]));
    }
    COVEY_TRY(covey_mesh_send(ctx, sleepers[1], VALUES(0, 0)));
    COVEY_TRY(covey_mesh_send(ctx, sleepers[2], VALUES(0, 0)));
    return covey_finish(
        covey_call(ctx, covey_mesh_ref(sleepers[0], 0), VALUES(0, 0), COVEY_FOREVER));
}

/* In steps: ThreadSanitizer keeps a signal that comes just before a wait until that has ended. */
static covey_status hold(covey_ctx *ctx)
{
    COVEY_AUTO covey_future *timer = covey_timer(ctx, NULL, COVEY_SECONDS(600), 0);
    while (covey_wait_for(timer, COVEY_MILLISECONDS(200)) == COVEY_PENDING)
        continue;
    return covey_wait(timer);
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char *mode = argv[1];
    if (strcmp(mode, "grow") == 0) {
        uint16_t port;
        COVEY_TRY(covey_listen(ctx, "127.0.0.1:0", &port));
        printf("port %u\n", port);
        COVEY_TRY(covey_finish(covey_hosts_wait(ctx, 2)));
    }
    char shape[32];
    snprintf(shape, sizeof shape, "procs=%s", argv[2]);
    covey_procs *procs;
    covey_mesh *workers;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), shape, NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &worker, NULL, &workers));
    if (getenv("SUBJECT_WRITES"))
        COVEY_TRY(link_ring(ctx, workers));
    if (argc > 3)
        COVEY_TRY(covey_supervise(ctx, on_failure, NULL));
    COVEY_TRY(roll_call(ctx, workers, strcmp(mode, "hold") == 0));
    if (strcmp(mode, "hold") == 0)
        return hold(ctx);

    int64_t round = 0;
    while (argc > 3 && access(argv[3], F_OK) != 0) {
        COVEY_TRY(round_run(ctx, workers, round++));
        usleep(50000);
    }
    printf("last ");
    COVEY_TRY(round_run(ctx, workers, round));
    return strcmp(mode, "stuck") == 0 ? get_stuck(ctx, procs) : COVEY_OK;
}

int main(int argc, char **argv)
{
    return argc < 3 ? 2 : covey_main(argc, argv, drive, COVEY_TYPES(&worker, &sleeper));
}
