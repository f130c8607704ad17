/* Whether threads that share no actor hold each other up. */
#include "bench/actors/stage.h"

#define PAIRS 2

/* In each turn, sends a counter a Count and then calls it for its total. */
typedef struct {
    covey_ref counter;
    covey_token *game;
    int64_t turns_left, total;
} Caller;

static covey_then_fn on_total;

static covey_status turn_play(covey_ctx *ctx, Caller *self)
{
    Bench__Count count = BENCH__COUNT__INIT;
    Bench__Ask ask = BENCH__ASK__INIT;
    count.value = self->turns_left ? 1 : self->total;
    if (!self->turns_left--)
        return covey_token_reply(self->game, &count.base);
    COVEY_TRY(covey_send(ctx, self->counter, &count.base));
    return covey_then(ctx, covey_call(ctx, self->counter, &ask.base, 0), on_total, NULL, NULL);
}

static covey_status on_total(covey_ctx *ctx, void *state, covey_future *call, void *arg)
{
    (void)arg;
    Caller *self = state;
    COVEY_TRY(covey_wait(call));
    self->total += COVEY_REPLY(call, 0, Bench__Count, bench__count)->value;
    return turn_play(ctx, self);
}

static covey_status on_serve(covey_ctx *ctx, Caller *self, const Bench__Serve *serve)
{
    *self = (Caller){covey_ref_from_message(serve->next), covey_keep(ctx), serve->turns, 0};
    return turn_play(ctx, self);
}

COVEY_ACTOR(turn_taker, Caller, COVEY_ON(Bench__Serve, bench__serve, on_serve));

BENCH_ENTRY(scaling_proc)
{
    return covey_main(argc, argv, NULL, COVEY_TYPES(&turn_taker, &counter));
}

typedef struct {
    covey_mesh *caller, *counter;
} actor_pair;

/* Gives the time for each turn of any pair. A pair keeps to one worker thread. */
static covey_status pairs_play(covey_ctx *ctx, const actor_pair *pairs, size_t count, int64_t turns,
                               double *each)
{
    covey_future *games[PAIRS];
    int64_t start = clock_now();
    for (size_t i = 0; i < count; i++) {
        Covey__Ref next;
        covey_ref_to_message(covey_mesh_ref(pairs[i].counter, 0), &next);
        Bench__Serve serve = BENCH__SERVE__INIT;
        serve.next = &next;
        serve.turns = turns;
        games[i] = covey_call(ctx, covey_mesh_ref(pairs[i].caller, 0), &serve.base, BENCH_PATIENCE);
    }
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < count; i++) {
        if (status == COVEY_OK)
            status = count_expect(covey_future_retain(games[i]), turns);
        covey_future_release(games[i]);
    }
    *each = bench_ns_each(count * (uint64_t)turns, start);
    return status;
}

static covey_status call_scaling(bench *run, covey_ctx *ctx)
{
    covey_procs *proc;
    COVEY_TRY(covey_procs_spawn(
        covey_hosts(ctx), "procs=1",
        COVEY_OPTIONS(covey_procs_options,
                      .command = (const char *const *)bench_command("scaling_proc")),
        &proc));
    actor_pair pairs[PAIRS];
    for (size_t i = 0; i < PAIRS; i++) {
        COVEY_TRY(covey_mesh_spawn(proc, &turn_taker, NULL, &pairs[i].caller));
        COVEY_TRY(covey_mesh_spawn(proc, &counter, NULL, &pairs[i].counter));
    }
    int64_t turns = (int64_t)bench_scale(run, 500000);
    while (bench_next(run)) {
        double alone, together;
        COVEY_TRY(pairs_play(ctx, pairs, 1, turns, &alone));
        COVEY_TRY(pairs_play(ctx, pairs, PAIRS, turns, &together));
        bench_record(run, together);
        bench_record_extra(run, "floor", alone, "ns");
    }
    return COVEY_OK;
}

BENCH_WORKLOAD(call_scaling, "ns",
               "Message and call to a mesh actor, from two threads; floor: from one")
{
    return with_runtime(run, true, call_scaling);
}
