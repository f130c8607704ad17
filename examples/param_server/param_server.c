/*
 * Four workers fit a line through a parameter server. Nobody blocks: the server keeps each call's
 * token until the step is complete, and a worker goes on in a continuation.
 */
#include "server.pb-c.h"

#include <covey/covey.h>
#include <stdio.h>

#define WORKERS 4
#define RATE 0.5

typedef struct {
    double slope, intercept;
    double slope_gradient, intercept_gradient;
    covey_token *waiting[WORKERS];
    size_t pushed;
} Server;

static covey_status on_push(covey_ctx *ctx, Server *self, const Push *push)
{
    self->slope_gradient += push->slope / WORKERS;
    self->intercept_gradient += push->intercept / WORKERS;
    self->waiting[self->pushed++] = covey_keep(ctx);
    if (self->pushed < WORKERS)
        return COVEY_OK;

    Line line = LINE__INIT;
    line.slope = self->slope -= RATE * self->slope_gradient;
    line.intercept = self->intercept -= RATE * self->intercept_gradient;
    self->slope_gradient = self->intercept_gradient = 0;
    while (self->pushed)
        COVEY_TRY(covey_token_reply(self->waiting[--self->pushed], &line.base));
    return COVEY_OK;
}

static void server_cleanup(covey_ctx *ctx, Server *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    while (self->pushed)
        covey_token_drop(self->waiting[--self->pushed]);
}

COVEY_ACTOR(server, Server, COVEY_ON(Push, push, on_push), COVEY_CLEANUP(server_cleanup));

typedef struct {
    covey_ref server;
    covey_token *training;
    uint32_t steps_left;
} Worker;

static covey_then_fn on_pulled;

/* Each worker has one point of y = 3x + 1. */
static covey_status step(covey_ctx *ctx, Worker *self, const Line *line)
{
    double x = (double)covey_rank(ctx) / WORKERS;
    Push push = PUSH__INIT;
    push.intercept = line->slope * x + line->intercept - (3 * x + 1);
    push.slope = push.intercept * x;
    return covey_then(ctx, covey_call(ctx, self->server, &push.base, COVEY_SECONDS(30)), on_pulled,
                      NULL, NULL);
}

static covey_status on_pulled(covey_ctx *ctx, void *state, covey_future *call, void *arg)
{
    (void)arg;
    Worker *self = state;
    COVEY_TRY(covey_wait(call)); /* it has ended, so this only looks */
    const Line *line = COVEY_REPLY(call, 0, Line, line);
    if (--self->steps_left)
        return step(ctx, self, line);
    covey_token *training = self->training;
    self->training = NULL;
    return covey_token_reply(training, &line->base);
}

static covey_status on_setup(covey_ctx *ctx, Worker *self, const Setup *setup)
{
    (void)ctx;
    self->server = covey_ref_from_message(setup->server);
    return COVEY_OK;
}

static covey_status on_train(covey_ctx *ctx, Worker *self, const Train *train)
{
    self->training = covey_keep(ctx);
    self->steps_left = train->steps;
    return step(ctx, self, &(Line)LINE__INIT);
}

static void worker_cleanup(covey_ctx *ctx, Worker *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_token_drop(self->training);
}

COVEY_ACTOR(worker, Worker, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Train, train, on_train),
            COVEY_CLEANUP(worker_cleanup));

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    covey_ref parameters;
    Covey__Ref travelling;
    COVEY_TRY(covey_spawn(ctx, &server, NULL, &parameters));
    covey_ref_to_message(parameters, &travelling);
    Setup setup = SETUP__INIT;
    setup.server = &travelling;

    covey_mesh *first_host, *workers;
    covey_procs *procs;
    COVEY_TRY(covey_mesh_slice(covey_hosts(ctx), "hosts=0", &first_host));
    covey_status status = covey_procs_spawn(first_host, "workers=4", NULL, &procs);
    covey_mesh_release(first_host);
    COVEY_TRY(status);
    COVEY_TRY(covey_mesh_spawn(procs, &worker,
                               COVEY_OPTIONS(covey_mesh_options, .init = &setup.base), &workers));

    Train train = TRAIN__INIT;
    train.steps = 500;
    COVEY_AUTO covey_future *fits = covey_mesh_call(ctx, workers, &train.base, COVEY_SECONDS(60));
    COVEY_TRY(covey_wait(fits));
    const Line *fit = COVEY_REPLY(fits, 0, Line, line);
    printf("y = %.3f x + %.3f\n", fit->slope, fit->intercept);
    return COVEY_OK;
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&worker));
}
