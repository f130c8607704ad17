/* The program that the job tests' procs run. As a controller, it plays out a named ending. */
#include "tests/actor/probe.h"

#include <covey/transport.pb-c.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Holds the file GATE.held, as one would a GPU, until its cleanup has passed the gate. */
typedef struct {
    char gate[1024], held[1040];
} Holder;

static covey_status holder_init(covey_ctx *ctx, Holder *self, const Text *gate)
{
    (void)ctx;
    (void)snprintf(self->held, sizeof self->held, "%s.held", gate->text);
    int fd = open(self->held, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600);
    if (fd < 0)
        return covey_fail(COVEY_FAILED, "another holder has it");
    close(fd);
    (void)snprintf(self->gate, sizeof self->gate, "%s", gate->text);
    return COVEY_OK;
}

static covey_status holder_answer(covey_ctx *ctx, Holder *self, const Number *number)
{
    (void)self;
    return covey_reply(ctx, &number->base);
}

static void holder_cleanup(covey_ctx *ctx, Holder *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    if (!*self->gate)
        return;
    while (access(self->gate, F_OK) != 0)
        usleep(2000);
    unlink(self->held);
}

COVEY_ACTOR(holder, Holder, COVEY_INIT(Text, text, holder_init),
            COVEY_ON(Number, number, holder_answer), COVEY_CLEANUP(holder_cleanup),
            COVEY_DEDICATED);

/* Answers with the handle of a buffer that it never drops. */
static covey_status lender_answer(covey_ctx *ctx, char *self, const Number *number)
{
    (void)self, (void)number;
    covey_transport *transport;
    covey_buffer *buffer;
    Covey__Handle handle;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, 4096, NULL, &buffer));
    covey_handle_to_message(covey_buffer_handle(buffer), &handle);
    return covey_reply(ctx, &handle.base);
}

COVEY_ACTOR(lender, char, COVEY_ON(Number, number, lender_answer));

static covey_status pids_print(covey_ctx *ctx, covey_mesh *mesh)
{
    COVEY_AUTO covey_future *who = covey_mesh_call(ctx, mesh, ORDER(.verb = VERB__WHO), PATIENCE);
    COVEY_AUTO covey_future *forked =
        covey_mesh_call_one(ctx, mesh, 0, ORDER(.verb = VERB__FORK), PATIENCE);
    COVEY_TRY(covey_wait(who));
    COVEY_TRY(covey_wait(forked));
    printf("pids: %d", (int)COVEY_REPLY(forked, 0, Number, number)->value);
    for (size_t rank = 0; rank < covey_mesh_size(mesh); rank++)
        printf(" %d", (int)COVEY_REPLY(who, rank, Covey__Values, covey__values)->integers[0]);
    printf(".\n");
    return fflush(stdout) == 0 ? COVEY_OK : COVEY_IO;
}

static bool by_exit;

static covey_status give_up(covey_ctx *ctx, void *state, covey_future *future, void *go_on)
{
    (void)state, (void)future;
    covey_future_cancel(go_on);
    covey_status status = covey_fail(COVEY_IO, "disk is full");
    return by_exit ? covey_exit(ctx, status) : status;
}

/* The root fails, and the controller returns as if all were well. */
static covey_status root_fails(covey_ctx *ctx)
{
    covey_future *go_on = covey_timer(ctx, NULL, PATIENCE, 0);
    COVEY_TRY(covey_then(ctx, covey_timer(ctx, NULL, 1, 0), give_up, go_on, NULL));
    (void)covey_wait(go_on);
    return COVEY_OK;
}

static covey_status misdirect(covey_ctx *ctx)
{
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "gpus=1", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    return covey_mesh_send(ctx, mesh, &((Covey__Written)COVEY__WRITTEN__INIT).base);
}

static covey_status on_signal(covey_ctx *root, void *go_on, int signal)
{
    (void)root, (void)signal;
    covey_future_cancel(go_on);
    covey_future_release(go_on);
    return COVEY_PENDING;
}

/* The controller returns at a SIGTERM, and an actor's cleanup then waits for the file `gate`. */
static covey_status return_at_signal(covey_ctx *ctx, char *gate)
{
    Text init = TEXT__INIT;
    init.text = gate;
    covey_ref held;
    COVEY_TRY(
        covey_spawn(ctx, &holder, COVEY_OPTIONS(covey_spawn_options, .init = &init.base), &held));
    COVEY_TRY(covey_finish(covey_call(ctx, held, NUMBER(1), PATIENCE)));
    covey_future *go_on = covey_timer(ctx, NULL, PATIENCE, 0);
    COVEY_TRY(covey_catch_signals(ctx, on_signal, covey_future_retain(go_on)));
    (void)raise(SIGTERM);
    (void)covey_finish(go_on);
    printf("returning\n");
    return COVEY_OK;
}

/* ENDING GATE: every rank but the fourth blocks at the gate, which nobody opens. */
static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "bare") == 0)
        return COVEY_IO;
    by_exit = argc == 2 && strcmp(argv[1], "exit") == 0;
    if (by_exit || (argc == 2 && strcmp(argv[1], "then") == 0))
        return root_fails(ctx);
    if (argc == 2 && strcmp(argv[1], "misdirect") == 0)
        return misdirect(ctx);
    if (argc != 3)
        return covey_fail(COVEY_INVALID, "usage: \033[31mproc ENDING GATE");
    if (strcmp(argv[1], "pending") == 0)
        return return_at_signal(ctx, argv[2]);
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "gpus=8", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    COVEY_TRY(pids_print(ctx, mesh));
    if (strcmp(argv[1], "clean") == 0)
        return covey_mesh_send(ctx, mesh, ORDER(.verb = VERB__PRINT, .text = "one\ntwo"));
    for (size_t rank = 0; rank < 8; rank++) {
        if (rank != 3)
            COVEY_TRY(covey_send(ctx, covey_mesh_ref(mesh, rank),
                                 ORDER(.verb = VERB__BLOCK, .text = argv[2])));
    }
    covey_ref fourth = covey_mesh_ref(mesh, 3);
    if (strcmp(argv[1], "error") == 0)
        COVEY_TRY(covey_send(ctx, fourth, ORDER(.verb = VERB__FAIL, .text = "loss is NaN")));
    if (strcmp(argv[1], "crash") == 0)
        COVEY_TRY(covey_send(ctx, fourth,
                             ORDER(.verb = VERB__CRASH, .value = SIGKILL, .text = "last words\n")));
    if (strcmp(argv[1], "return") == 0)
        return COVEY_OK;
    COVEY_AUTO covey_future *call = covey_mesh_call(ctx, mesh, NUMBER(1), COVEY_FOREVER);
    /* In steps: ThreadSanitizer keeps a signal that comes just before a wait until that has ended.
     */
    while (covey_wait_for(call, COVEY_MILLISECONDS(200)) == COVEY_PENDING)
        continue;
    return covey_wait(call);
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive,
                      COVEY_TYPES(&probe, &dedicated_probe, &stormer, &holder, &lender));
}
