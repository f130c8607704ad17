/* Jobs, their procs and meshes, and services. */
#include "actors/job/job.h"
#include "net/peer.h"
#include "tests/exhaust/scenario.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static covey_ctx *root;
static covey_procs *pair;
static char service_address[32];

typedef struct {
    int64_t heard;
} Caster;

/* Casts to the mesh that it is a rank of, and answers whether that was sent. */
static covey_status caster_cast(covey_ctx *ctx, Caster *self, const Covey__Mesh *message)
{
    (void)self;
    covey_mesh *mesh;
    COVEY_TRY(covey_mesh_from_message(ctx, message, &mesh));
    covey_status status = covey_mesh_send(ctx, mesh, VALUE(1));
    covey_mesh_release(mesh);
    return covey_reply(ctx, VALUE(status == COVEY_OK));
}

static covey_status caster_hear(covey_ctx *ctx, Caster *self, const Covey__Values *values)
{
    self->heard += values->integers[0];
    return covey_reply(ctx, VALUE(self->heard));
}

/* The cast is in its own mailbox, so it must not also come back from there. */
static covey_status caster_bounce(covey_ctx *ctx, Caster *self, const Covey__Undelivered *bounce)
{
    (void)self;
    EXPECT(!covey_ref_equal(covey_ref_from_message(bounce->to), covey_self(ctx)));
    return COVEY_OK;
}

COVEY_ACTOR(caster, Caster, COVEY_ON(Covey__Mesh, covey__mesh, caster_cast),
            COVEY_ON(Covey__Values, covey__values, caster_hear),
            COVEY_ON(Covey__Undelivered, covey__undelivered, caster_bounce));

/* A first incarnation fails at a 1. The answer is its count of restarts. */
static covey_status phoenix_hear(covey_ctx *ctx, char *self, const Covey__Values *values)
{
    (void)self;
    if (values->integers[0] && !covey_restart_count(ctx))
        return covey_fail(COVEY_FAILED, "as asked");
    return covey_reply(ctx, VALUE(covey_restart_count(ctx)));
}

COVEY_ACTOR(phoenix, char, COVEY_ON(Covey__Values, covey__values, phoenix_hear));

static void *proc_serve(void *argv)
{
    party = SECOND;
    if (ledger->armed && ledger->victim == SECOND)
        limits_impose();
    return (void *)(intptr_t)covey_main(2, argv, NULL,
                                        COVEY_TYPES(&doubler, &caster, &grouper, &phoenix));
}

int proc_main(int argc, char **argv)
{
    EXPECT(argc == 2);
    static char line[BUFSIZ]; /* or stdio would allocate one for good */
    (void)setvbuf(stdout, line, _IOLBF, sizeof line);
    process_watch();
    party = !ledger->victim; /* the thread is ours, and is not to be refused */
    pthread_t thread;
    void *status;
    EXPECT(pthread_create(&thread, NULL, proc_serve, argv) == 0);
    pthread_join(thread, &status);
    process_audit();
    return (int)(intptr_t)status;
}

static covey_status root_make(void)
{
    return runtime_make_joined(&root);
}

static void mesh_release(void *mesh)
{
    covey_mesh_release(mesh);
}

static covey_status procs_spawn_on(const covey_mesh *hosts, const char *shape, covey_procs **procs)
{
    const char *const command[] = {getenv("SWEEP_PROGRAM"), "--proc", NULL};
    STEP(hosts ? COVEY_OK : COVEY_NO_MEMORY);
    STEP(covey_procs_spawn(hosts, shape, COVEY_OPTIONS(covey_procs_options, .command = command),
                           procs));
    return COVEY_OK;
}

static covey_status procs_spawn(const char *shape, covey_procs **procs)
{
    return procs_spawn_on(covey_hosts(root), shape, procs);
}

static covey_status proc_life(void)
{
    covey_procs *procs;
    covey_mesh *mesh;
    covey_future *call;
    COVEY_TRY(procs_spawn("procs=1", &procs));
    STEP(covey_mesh_spawn(holding(mesh_release, procs), &doubler, NULL, &mesh));
    AWAIT(call, covey_mesh_call(root, holding(mesh_release, mesh), VALUE(3), PATIENCE));
    COVEY_TRY(reply_check(call, 0, 6));
    STEP(covey_finish(covey_mesh_stop(procs)));
    return COVEY_OK;
}

static covey_status pair_spawn(void)
{
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(procs_spawn("procs=2", &procs));
    STEP(covey_mesh_spawn(procs, &doubler, NULL, &mesh));
    STEP(covey_finish(covey_mesh_call(root, mesh, VALUE(0), PATIENCE)));
    pair = procs;
    return COVEY_OK;
}

static covey_status pair_prepare(void)
{
    COVEY_TRY(root_make());
    return pair_spawn();
}

static covey_status pair_use(void)
{
    covey_mesh *mesh, *slice;
    covey_future *call;
    STEP(covey_mesh_spawn(pair, &doubler, NULL, &mesh));
    STEP(covey_mesh_send(root, holding(mesh_release, mesh), VALUE(1)));
    AWAIT(call, covey_mesh_reduce(root, mesh, VALUE(5), COVEY_SUM, PATIENCE));
    COVEY_TRY(reply_check(call, 0, 21));
    STEP(covey_mesh_slice(mesh, "procs=1", &slice));
    AWAIT(call, covey_mesh_call(root, holding(mesh_release, slice), VALUE(2), PATIENCE));
    COVEY_TRY(reply_check(call, 0, 5));
    AWAIT(call, covey_call(root, covey_mesh_ref(mesh, 0), VALUE(4), PATIENCE));
    COVEY_TRY(reply_check(call, 0, 8));
    STEP(covey_mesh_respawn(mesh, 1));
    AWAIT(call, covey_mesh_call_one(root, mesh, 1, VALUE(6), PATIENCE));
    COVEY_TRY(reply_check(call, 0, 13));
    STEP(covey_finish(covey_mesh_stop(mesh)));
    return COVEY_OK;
}

static covey_status pair_cast(void)
{
    covey_mesh *mesh;
    covey_future *call;
    Covey__Mesh message;
    STEP(covey_mesh_spawn(pair, &caster, NULL, &mesh));
    STEP(covey_mesh_to_message(holding(mesh_release, mesh), &message));
    AWAIT(call, covey_mesh_call_one(root, mesh, 0, &message.base, PATIENCE));
    const Covey__Values *reply = COVEY_REPLY(call, 0, Covey__Values, covey__values);
    STEP(reply ? COVEY_OK : COVEY_NO_MEMORY);
    int64_t sent = reply->integers[0];
    AWAIT(call, covey_mesh_call(root, mesh, VALUE(0), PATIENCE));
    COVEY_TRY(reply_check(call, 0, sent));
    if (!sent) /* one that was sent may still be on its way to the other rank */
        COVEY_TRY(reply_check(call, 1, 0));
    STEP(covey_finish(covey_mesh_stop(mesh)));
    STEP(sent ? COVEY_OK : covey_fail(COVEY_NO_MEMORY, "the cast was refused"));
    return COVEY_OK;
}

static covey_status pair_restart(void)
{
    covey_mesh *mesh;
    covey_future *call;
    STEP(covey_mesh_spawn(pair, &phoenix,
                          COVEY_OPTIONS(covey_mesh_options, .restarts = 1, .backoff = 1,
                                        .restart_window = PATIENCE, .report_restarts = true),
                          &mesh));
    STEP(covey_finish(covey_mesh_send_when_room(root, holding(mesh_release, mesh), VALUE(1))));
    /* A call that is right behind it fails with the actor. */
    while (covey_finish(covey_mesh_call(root, mesh, VALUE(0), PATIENCE)) && !ledger->reached)
        usleep(1000);
    AWAIT(call, covey_future_fail_fast(covey_mesh_call(root, mesh, VALUE(0), PATIENCE)));
    const Covey__Values *reply = COVEY_REPLY(call, 1, Covey__Values, covey__values);
    STEP(reply ? COVEY_OK : COVEY_NO_MEMORY);
    STEP(reply->integers[0] ? COVEY_OK : covey_fail(COVEY_NOT_DELIVERED, "the cast was lost"));
    STEP(covey_finish(covey_mesh_stop(mesh)));
    return COVEY_OK;
}

static void call_abandon(void *call)
{
    covey_future_cancel(call);
    covey_future_release(call);
}

/*
 * Stops at the first error, since the other rank may be waiting in its join. Not by one cast that
 * fails fast: a result that its proc had no memory to keep is missed only when all are in.
 */
static covey_status groupers_call(const covey_mesh *mesh, bool on_tcp)
{
    covey_future *calls[2];
    for (size_t rank = 0; rank < 2; rank++)
        calls[rank] =
            holding(call_abandon, covey_mesh_call_one(root, mesh, rank, VALUE(on_tcp), PATIENCE));
    size_t first = 0;
    while (covey_wait_for(calls[first], COVEY_MILLISECONDS(20)) == COVEY_PENDING)
        first = !first;
    bool worked = true;
    for (size_t i = 0; i < 2; i++) {
        STEP(covey_wait(calls[first ^ i]));
        const Covey__Values *reply = COVEY_REPLY(calls[first ^ i], 0, Covey__Values, covey__values);
        STEP(reply ? COVEY_OK : COVEY_NO_MEMORY);
        worked &= reply->integers[0] != 0;
    }
    STEP(worked ? COVEY_OK : covey_fail(COVEY_FAILED, "a collective has failed"));
    return COVEY_OK;
}

static covey_status pair_group(void)
{
    covey_mesh *mesh;
    STEP(covey_mesh_spawn(pair, &grouper, NULL, &mesh));
    COVEY_TRY(groupers_call(holding(mesh_release, mesh), false));
    COVEY_TRY(groupers_call(mesh, true));
    STEP(covey_finish(covey_mesh_stop(mesh)));
    return COVEY_OK;
}

/* A link that has to drop a message is lost, and its proc with it: a program then starts others. */
static covey_status with_pair(covey_status (*use)(void))
{
    if (!pair)
        COVEY_TRY(pair_spawn());
    covey_status status = use();
    if (status != COVEY_OK)
        pair = NULL;
    return status;
}

static covey_status meshes(void)
{
    return with_pair(pair_use);
}

static covey_status own_casts(void)
{
    return with_pair(pair_cast);
}

static covey_status groups(void)
{
    return with_pair(pair_group);
}

/* An owner that cannot be told of a restart is killed. */
static covey_status restarts(void)
{
    if (!pair)
        COVEY_TRY(root_make());
    return with_pair(pair_restart);
}

static covey_status on_signal(covey_ctx *ctx, void *heard, int signal)
{
    (void)ctx;
    *(_Atomic int *)heard = signal;
    return COVEY_OK;
}

/* A stop signal ends the job and its proc, even if there is no room to run the hook. */
static covey_status stop_signal(void)
{
    static _Atomic int heard;
    covey_procs *procs;
    heard = 0;
    COVEY_TRY(root_make());
    STEP(covey_catch_signals(root, on_signal, &heard));
    COVEY_TRY(procs_spawn("procs=1", &procs));
    covey_future *ended = holding(future_release, covey_runtime_ended(root->runtime));
    EXPECT(kill(getpid(), SIGTERM) == 0);
    covey_status ending = covey_wait_for(ended, PATIENCE);
    EXPECT(ending != COVEY_OK && ending != COVEY_PENDING);
    STEP(ending == COVEY_STOPPED ? COVEY_OK : ending);
    STEP(heard == SIGTERM ? COVEY_OK : covey_fail(COVEY_NO_MEMORY, "the hook has not run"));
    return COVEY_OK;
}

/* ---- More hosts, whose agents are runtimes of this process ---- */

static void runtime_destroy(void *runtime)
{
    covey_runtime_destroy(runtime);
}

/* A dialer cannot tell a process that never accepts from one that is yet to start, so it waits. */
static covey_future *dial_await(covey_future *call)
{
    while (covey_wait_for(call, COVEY_MILLISECONDS(500)) == COVEY_PENDING) {
        if (ledger->lasts && ledger->reached)
            covey_future_cancel(call);
    }
    return call;
}

static covey_status host_add(covey_runtime **agent)
{
    agent_options options = {.secret = root->runtime->network->secret,
                             .bind = address_loopback(),
                             .advertise = address_loopback()};
    party = SECOND;
    STEP(covey_runtime_create(NULL, agent));
    STEP(job_join_as_agent(holding(runtime_destroy, *agent), &options));
    covey_ctx *own = covey_runtime_root(*agent);
    STEP(covey_finish(dial_await(job_offer_host(own, covey_self(root), covey_self(own)))));
    party = FIRST;
    return COVEY_OK;
}

static covey_mesh *far_mesh;

/* The controller's own host and the next two get a rank each, and casts go through a relay. */
static covey_status far_mesh_make(covey_runtime **last)
{
    covey_procs *procs;
    variable_set("COVEY_FAN_OUT", "2");
    COVEY_TRY(root_make());
    for (int i = 0; i < 2; i++)
        COVEY_TRY(host_add(last));
    COVEY_TRY(procs_spawn("procs=1", &procs));
    STEP(covey_mesh_spawn(procs, &doubler, NULL, &far_mesh));
    STEP(covey_finish(covey_mesh_call(root, far_mesh, VALUE(0), PATIENCE)));
    return COVEY_OK;
}

static covey_status lost_host_prepare(void)
{
    covey_runtime *last;
    COVEY_TRY(far_mesh_make(&last));
    covey_runtime_destroy(taking(last));
    while (!covey_mesh_host_lost(far_mesh, 2))
        usleep(1000);
    return COVEY_OK;
}

/* A shortage may cost any host its link, so the next attempt has a job of its own. */
static covey_status spare_host(void)
{
    covey_runtime *spare;
    covey_future *call;
    if (!far_mesh)
        COVEY_TRY(lost_host_prepare());
    covey_mesh *mesh = far_mesh;
    far_mesh = NULL;
    COVEY_TRY(host_add(&spare));
    STEP(covey_mesh_respawn(mesh, 2));
    AWAIT(call, covey_mesh_reduce(root, mesh, VALUE(5), COVEY_SUM, PATIENCE));
    return reply_check(call, 0, 33);
}

/* ---- Services and links ---- */

static covey_ctx *server;

static covey_status service_prepare(void)
{
    party = SECOND;
    COVEY_TRY(runtime_make_joined(&server));
    party = FIRST;
    return root_make();
}

static covey_status ref_read(covey_future *future, covey_ref *ref)
{
    const Covey__Ref *reply = COVEY_REPLY(future, 0, Covey__Ref, covey__ref);
    STEP(reply ? COVEY_OK : COVEY_NO_MEMORY);
    *ref = covey_ref_from_message(reply);
    return COVEY_OK;
}

static covey_status service_use(void)
{
    covey_ref actor, service;
    covey_future *call;
    uint16_t port;
    party = SECOND;
    STEP(covey_spawn(server, &doubler, NULL, &actor));
    STEP(covey_publish(server, "doubler", actor));
    STEP(covey_listen(server, "127.0.0.1:0", &port));
    (void)snprintf(service_address, sizeof service_address, "127.0.0.1:%u", port);
    party = FIRST;
    AWAIT(call, dial_await(covey_connect(root, service_address, PATIENCE)));
    COVEY_TRY(ref_read(call, &service));
    AWAIT(call, covey_lookup(root, service, "doubler", PATIENCE));
    COVEY_TRY(ref_read(call, &actor));
    AWAIT(call, covey_call(root, actor, large_value(9), PATIENCE));
    COVEY_TRY(reply_check(call, 0, 18));
    STEP(covey_finish(covey_stop(root, actor)));
    return COVEY_OK;
}

static covey_ref far_doubler;

static covey_status neighbour_prepare(void)
{
    COVEY_TRY(service_prepare());
    party = SECOND;
    STEP(covey_spawn(server, &doubler, NULL, &far_doubler));
    party = FIRST;
    return COVEY_OK;
}

/* Enough bytes each way to move the link to shared memory, where there is any. */
static covey_status busy_link(void)
{
    for (int64_t i = 0; i < 5; i++) {
        covey_future *call;
        AWAIT(call, covey_call(root, far_doubler, large_value(i), PATIENCE));
        COVEY_TRY(reply_check(call, 0, 2 * i));
    }
    return COVEY_OK;
}

static covey_status tls_prepare(void)
{
    variable_set("COVEY_ENCRYPTION", "required");
    variable_set("COVEY_LINKS", "tcp");
    return neighbour_prepare();
}

/* On TCP, a proc's port is asked of its agent. */
static covey_status located_prepare(void)
{
    party = SECOND;
    COVEY_TRY(root_make());
    covey_procs *procs;
    covey_mesh *mesh;
    COVEY_TRY(procs_spawn("procs=1", &procs));
    STEP(covey_mesh_spawn(holding(mesh_release, procs), &doubler, NULL, &mesh));
    STEP(covey_finish(covey_mesh_call(root, holding(mesh_release, mesh), VALUE(0), PATIENCE)));
    far_doubler = covey_mesh_ref(mesh, 0);
    party = FIRST;
    variable_set("COVEY_LINKS", "tcp");
    return root_make();
}

static covey_status located_call(void)
{
    covey_future *call;
    AWAIT(call, covey_call(root, far_doubler, VALUE(4), PATIENCE));
    return reply_check(call, 0, 8);
}

const scenario job_scenarios[] = {
    {"rings", {"caller", "callee"}, .prepare = neighbour_prepare, .attempt = busy_link},
    {"tls-links", {"caller", "callee"}, .prepare = tls_prepare, .attempt = busy_link},
    {"locating", {"caller"}, .prepare = located_prepare, .attempt = located_call},
    {"join", {"program"}, .attempt = root_make},
    {"procs",
     {"controller", "proc"},
     .second_is_proc = true,
     .prepare = root_make,
     .attempt = proc_life},
    {"meshes",
     {"controller", "proc"},
     .second_is_proc = true,
     .prepare = pair_prepare,
     .attempt = meshes},
    {"casts",
     {"controller", "proc"},
     .second_is_proc = true,
     .prepare = pair_prepare,
     .attempt = own_casts},
    {"groups",
     {"controller", "proc"},
     .second_is_proc = true,
     .prepare = pair_prepare,
     .attempt = groups},
    {"restarts",
     {"controller", "proc"},
     .second_is_proc = true,
     .prepare = pair_prepare,
     .attempt = restarts},
    {"signals", {"controller"}, .attempt = stop_signal},
    {"spares", {"controller", "agent"}, .prepare = lost_host_prepare, .attempt = spare_host},
    {"services", {"client", "server"}, .prepare = service_prepare, .attempt = service_use},
    {0},
};
