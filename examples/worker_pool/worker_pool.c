/*
 * A pool of workers adds up squares while some of them are killed. The restart policy replaces each
 * dead worker, and the controller sends again the tasks whose outcome it does not know.
 */
#include "pool.pb-c.h"

#include <covey/covey.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>

#define TASKS 100
#define AT_ONCE 10

static covey_status on_task(covey_ctx *ctx, char *self, const Task *task)
{
    (void)self;
    if (task->fatal)
        (void)raise(SIGKILL);
    Square square = SQUARE__INIT;
    square.value = task->number * task->number;
    return covey_reply(ctx, &square.base);
}

COVEY_ACTOR(worker, char, COVEY_ON(Task, task, on_task));

static covey_future *submit(covey_ctx *ctx, covey_mesh *pool, uint64_t number, bool fatal)
{
    Task task = TASK__INIT;
    task.number = number;
    task.fatal = fatal;
    return covey_mesh_choose(ctx, pool, &task.base, COVEY_SECONDS(30));
}

/* Sending twice is safe here because a task has no effect but its answer. */
static covey_status collect(covey_ctx *ctx, covey_mesh *pool, uint64_t number, covey_future *call,
                            uint64_t *sum)
{
    covey_status status;
    while ((status = covey_wait(call)) == COVEY_PEER_LOST || status == COVEY_NOT_DELIVERED) {
        printf("task %" PRIu64 " is sent again: %s\n", number, covey_error());
        covey_future_release(call);
        call = submit(ctx, pool, number, false);
    }
    if (status == COVEY_OK)
        *sum += COVEY_REPLY(call, 0, Square, square)->value;
    return covey_finish(call);
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    covey_procs *procs;
    covey_mesh *pool;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "workers=4", NULL, &procs));
    COVEY_TRY(
        covey_mesh_spawn(procs, &worker, COVEY_OPTIONS(covey_mesh_options, .restarts = 5), &pool));

    uint64_t sum = 0;
    for (uint64_t first = 1; first <= TASKS; first += AT_ONCE) {
        covey_future *calls[AT_ONCE];
        for (uint64_t i = 0; i < AT_ONCE; i++)
            calls[i] = submit(ctx, pool, first + i, (first + i) % 33 == 0);
        for (uint64_t i = 0; i < AT_ONCE; i++)
            COVEY_TRY(collect(ctx, pool, first + i, calls[i], &sum));
    }
    printf("the squares up to %d add up to %" PRIu64 "\n", TASKS, sum);
    return COVEY_OK;
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&worker));
}
