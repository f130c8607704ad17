/* Runtimes, and actors within one process. */
#include "tests/exhaust/scenario.h"

#include <covey/async.h>
#include <stdlib.h>
#include <unistd.h>

#define LARGE_VALUES 40000

static covey_ctx *root;

static void runtime_destroy(void *runtime)
{
    covey_runtime_destroy(runtime);
}

static covey_status failure_ignore(covey_ctx *ctx, void *state, const covey_failure *failure)
{
    (void)ctx, (void)state;
    EXPECT(failure->status != COVEY_OK && *failure->cause);
    return COVEY_OK;
}

static covey_status runtime_start(bool joins, covey_ctx **made)
{
    covey_runtime *runtime;
    STEP(covey_runtime_create(NULL, &runtime));
    *made = covey_runtime_root(holding(runtime_destroy, runtime));
    STEP(covey_supervise(*made, failure_ignore, NULL));
    if (joins)
        STEP(covey_runtime_join(runtime, NULL, NULL));
    return COVEY_OK;
}

covey_status runtime_make(covey_ctx **made)
{
    return runtime_start(false, made);
}

covey_status runtime_make_joined(covey_ctx **made)
{
    return runtime_start(true, made);
}

covey_status reply_check(covey_future *future, size_t index, int64_t expected)
{
    const Covey__Values *reply = COVEY_REPLY(future, index, Covey__Values, covey__values);
    STEP(reply ? COVEY_OK : COVEY_NO_MEMORY); /* a reply is decoded when it is first read */
    EXPECT(reply->n_integers == 1 && reply->integers[0] == expected);
    return COVEY_OK;
}

const ProtobufCMessage *large_value(int64_t first)
{
    static int64_t many[LARGE_VALUES];
    static Covey__Values large = COVEY__VALUES__INIT;
    many[0] = first;
    large.integers = many;
    large.n_integers = LARGE_VALUES;
    return &large.base;
}

/* ---- The actors ---- */

static covey_status on_values(covey_ctx *ctx, char *self, const Covey__Values *values)
{
    (void)self;
    return covey_reply(ctx, VALUE(2 * values->integers[0] + (int64_t)covey_rank(ctx)));
}

COVEY_ACTOR(doubler, char, COVEY_ON(Covey__Values, covey__values, on_values));

typedef struct {
    covey_ref child;
} Broker;

static covey_status broker_init(covey_ctx *ctx, Broker *self, const Covey__Values *values)
{
    EXPECT(values->n_integers == 1);
    return covey_spawn(ctx, &doubler, NULL, &self->child);
}

static covey_status broker_forward(covey_ctx *ctx, Broker *self, const Covey__Values *values)
{
    covey_token_forward(covey_keep(ctx), covey_call(ctx, self->child, &values->base, PATIENCE));
    return COVEY_OK;
}

static covey_status broker_answer(covey_ctx *ctx, void *state, covey_future *timer, void *token)
{
    (void)ctx, (void)state;
    covey_status status = covey_wait(timer);
    if (status == COVEY_OK)
        (void)covey_token_reply(token, VALUE(7));
    else
        covey_token_fail(token, status);
    return COVEY_OK;
}

static void token_discard(void *token)
{
    covey_token_drop(token);
}

static covey_status broker_delay(covey_ctx *ctx, Broker *self, const Covey__Ref *flat)
{
    (void)self, (void)flat;
    covey_token *token = covey_keep(ctx);
    covey_status status =
        covey_then(ctx, covey_timer(ctx, NULL, 1, 0), broker_answer, token,
                   COVEY_OPTIONS(covey_then_options, .discard = token_discard, .hold = true));
    if (status != COVEY_OK)
        covey_token_fail(token, status);
    return COVEY_OK;
}

static covey_status broker_stream(covey_ctx *ctx, Broker *self, const Covey__Written *request)
{
    (void)self;
    COVEY_TRY(covey_send(ctx, covey_sender(ctx), VALUE((int64_t)request->tag)));
    return covey_reply(ctx, NULL);
}

static covey_status broker_fail(covey_ctx *ctx, Broker *self, const Covey__Mesh *request)
{
    (void)ctx, (void)self, (void)request;
    return covey_fail(COVEY_DENIED, "as asked");
}

COVEY_ACTOR(broker, Broker, COVEY_INIT(Covey__Values, covey__values, broker_init),
            COVEY_ON(Covey__Values, covey__values, broker_forward),
            COVEY_ON(Covey__Ref, covey__ref, broker_delay),
            COVEY_ON(Covey__Written, covey__written, broker_stream),
            COVEY_ON(Covey__Mesh, covey__mesh, broker_fail), COVEY_DEDICATED);

static covey_status broker_spawn(covey_ref *actor)
{
    STEP(covey_spawn(root, &broker, COVEY_OPTIONS(covey_spawn_options, .init = VALUE(1)), actor));
    return COVEY_OK;
}

static covey_status stepper_answer(covey_ctx *ctx, void *state, covey_future *sent, void *number)
{
    (void)state, (void)sent;
    return covey_reply(ctx, VALUE(*(int64_t *)number));
}

/* Its mailbox takes one message, so the second of these waits for room. */
static covey_status stepper_send(covey_ctx *ctx, void *state, covey_future *timer, void *number)
{
    (void)state, (void)timer;
    covey_future_release(covey_send_when_room(ctx, covey_self(ctx), VALUE(1)));
    return covey_continue(ctx, covey_send_when_room(ctx, covey_self(ctx), VALUE(2)), stepper_answer,
                          number, NULL);
}

static covey_status stepper_begin(covey_ctx *ctx, char *self, const Covey__Ref *flat)
{
    (void)self, (void)flat;
    int64_t *number = malloc(sizeof *number);
    if (!number)
        return covey_fail(COVEY_NO_MEMORY, "out of memory");
    *number = 9;
    return covey_continue(ctx, covey_timer(ctx, NULL, 1, 0), stepper_send, number,
                          COVEY_OPTIONS(covey_continue_options, .release = free, .hold = true));
}

COVEY_ACTOR(stepper, char, COVEY_ON(Covey__Ref, covey__ref, stepper_begin),
            COVEY_ON(Covey__Values, covey__values, on_values));

/* An actor that the scenario's own thread runs, and whose handler goes on after it has returned. */
static struct {
    covey_ctx *_Atomic due;
    covey_work *work;
    covey_token *token;
    _Atomic int wakes;
} guest_state;

static void guest_schedule(covey_ctx *ctx, void *state)
{
    (void)state;
    guest_state.due = ctx;
}

static void guest_wake(void *arg)
{
    (void)arg;
    guest_state.wakes++;
}

static covey_status guest_defer(covey_ctx *ctx, char *self, const Covey__Values *values)
{
    (void)self, (void)values;
    COVEY_TRY(covey_defer(ctx, NULL, &guest_state.work));
    guest_state.token = covey_keep(ctx);
    return COVEY_OK;
}

COVEY_ACTOR(guest, char, COVEY_ON(Covey__Values, covey__values, guest_defer));

/* Returns whether the actor has gone. */
static bool guest_turn(void)
{
    covey_ctx *ctx = atomic_exchange(&guest_state.due, NULL);
    bool gone = ctx && covey_actor_run(ctx);
    if (guest_state.token && covey_token_watch(guest_state.token, guest_wake, NULL) == COVEY_OK)
        guest_state.wakes--;
    if (guest_state.token)
        (void)covey_token_reply(guest_state.token, VALUE(11));
    covey_work_finish(guest_state.work, COVEY_OK);
    guest_state.token = NULL;
    guest_state.work = NULL;
    return gone;
}

/* ---- The scenarios ---- */

static covey_status root_make(void)
{
    return runtime_make(&root);
}

static covey_status calls(void)
{
    covey_ref actor;
    covey_future *call, *both[2], *joined;
    STEP(covey_spawn(root, &doubler, NULL, &actor));
    STEP(covey_send(root, actor, VALUE(1)));
    STEP(covey_finish(covey_room(root, actor)));
    AWAIT(call, covey_call(root, actor, large_value(4), PATIENCE));
    COVEY_TRY(reply_check(call, 0, 8));
    for (int i = 0; i < 2; i++)
        both[i] = holding(future_release, covey_call(root, actor, VALUE(i), PATIENCE));
    int fd;
    STEP(covey_future_fd(both[0], &fd));
    close(fd);
    AWAIT(joined, covey_future_join(both, 2));
    COVEY_TRY(reply_check(both[1], 0, 2));
    STEP(covey_finish(covey_stop(root, actor)));
    return COVEY_OK;
}

static covey_status tokens(void)
{
    covey_ref actor;
    covey_future *call;
    COVEY_TRY(broker_spawn(&actor));
    AWAIT(call, covey_call(root, actor, VALUE(21), PATIENCE));
    COVEY_TRY(reply_check(call, 0, 42));
    AWAIT(call, covey_call(root, actor, &(Covey__Ref)COVEY__REF__INIT.base, PATIENCE));
    COVEY_TRY(reply_check(call, 0, 7));
    STEP(covey_finish(covey_kill(root, actor)));
    return COVEY_OK;
}

static covey_status chains(void)
{
    covey_ref actor;
    covey_future *call;
    STEP(covey_spawn(root, &stepper, COVEY_OPTIONS(covey_spawn_options, .mailbox_bytes = 1),
                     &actor));
    AWAIT(call, covey_call(root, actor, &(Covey__Ref)COVEY__REF__INIT.base, PATIENCE));
    COVEY_TRY(reply_check(call, 0, 9));
    STEP(covey_finish(covey_stop(root, actor)));
    return COVEY_OK;
}

static covey_status executors(void)
{
    static covey_actor_type type;
    type = guest;
    type.schedule = guest_schedule;
    covey_ref actor;
    covey_future *promise = holding(future_release, covey_promise(root));
    (void)covey_promise_end(promise, COVEY_OK);
    STEP(covey_wait(promise));
    STEP(covey_spawn(root, &type, NULL, &actor));
    covey_future *call = holding(future_release, covey_call(root, actor, VALUE(0), PATIENCE));
    while (covey_wait_for(call, COVEY_MILLISECONDS(1)) == COVEY_PENDING)
        EXPECT(!guest_turn());
    heap_spared = true; /* the runtime could not end without this thread's turns */
    covey_future_release(covey_kill(root, actor));
    heap_spared = false;
    while (!guest_turn())
        usleep(100);
    while (guest_state.wakes)
        usleep(100);
    STEP(covey_wait(call));
    return reply_check(call, 0, 11);
}

/* An owner that cannot be told of a failure is killed, so each attempt has a runtime of its own. */
static covey_status failures(void)
{
    covey_ref actor;
    COVEY_TRY(root_make());
    COVEY_TRY(broker_spawn(&actor));
    covey_future *monitor = holding(future_release, covey_monitor(root, actor));
    STEP(covey_send(root, actor, &(Covey__Mesh)COVEY__MESH__INIT.base));
    (void)covey_send(root, actor, VALUE(1)); /* is refused, or comes back */
    covey_status ending = covey_wait(monitor);
    EXPECT(ending != COVEY_OK);
    STEP(ending == COVEY_DENIED ? COVEY_OK : ending);
    return COVEY_OK;
}

static void port_close(void *port)
{
    covey_port_close(port);
}

static covey_status ports(void)
{
    covey_port *sums, *stream;
    covey_future *next;
    STEP(covey_port_open(root, COVEY_OPTIONS(covey_port_options, .accumulate = COVEY_SUM), &sums));
    holding(port_close, sums);
    for (int64_t total = 3; total <= 6; total += 3) {
        STEP(covey_finish(covey_call(root, covey_port_ref(sums), VALUE(3), PATIENCE)));
        AWAIT(next, covey_port_next(sums, PATIENCE));
        COVEY_TRY(reply_check(next, 0, total));
    }
    covey_ref actor;
    Covey__Written request = COVEY__WRITTEN__INIT;
    request.tag = 5;
    COVEY_TRY(broker_spawn(&actor));
    STEP(covey_call_stream(root, actor, &request.base, PATIENCE, &stream));
    AWAIT(next, covey_port_next(holding(port_close, stream), PATIENCE));
    COVEY_TRY(reply_check(next, 0, 5));
    covey_status ending = covey_finish(covey_port_next(stream, PATIENCE));
    EXPECT(ending != COVEY_OK);
    STEP(ending == COVEY_STOPPED ? COVEY_OK : ending);
    return COVEY_OK;
}

const scenario actor_scenarios[] = {
    {"runtime", {"program"}, .attempt = root_make},
    {"calls", {"program"}, .prepare = root_make, .attempt = calls},
    {"tokens", {"program"}, .prepare = root_make, .attempt = tokens},
    {"chains", {"program"}, .prepare = root_make, .attempt = chains},
    {"executors", {"program"}, .prepare = root_make, .attempt = executors},
    {"failures", {"program"}, .attempt = failures},
    {"ports", {"program"}, .prepare = root_make, .attempt = ports},
    {0},
};
