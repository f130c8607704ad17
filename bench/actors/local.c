/* Actors within one process. */
#include "bench/actors/stage.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Passes a Count on, one lower. The player that serves hears the end, as the ring is a whole lap.
 */
typedef struct {
    covey_ref next;
    covey_token *game;
    int64_t seen;
} Player;

static covey_status on_ball(covey_ctx *ctx, Player *self, const Bench__Count *ball)
{
    Bench__Count next = BENCH__COUNT__INIT;
    self->seen++;
    next.value = ball->value ? ball->value - 1 : self->seen;
    return ball->value ? covey_send(ctx, self->next, &next.base)
                       : covey_token_reply(self->game, &next.base);
}

static covey_status on_serve(covey_ctx *ctx, Player *self, const Bench__Serve *serve)
{
    Bench__Count ball = BENCH__COUNT__INIT;
    ball.value = serve->turns - 1;
    *self = (Player){covey_ref_from_message(serve->next), covey_keep(ctx), 0};
    return covey_send(ctx, self->next, &ball.base);
}

COVEY_ACTOR(player, Player, COVEY_ON(Bench__Count, bench__count, on_ball),
            COVEY_ON(Bench__Serve, bench__serve, on_serve));

/* Records the time of `hops_each` hops. */
static covey_status game_measure(bench *run, covey_ctx *ctx, int64_t players, int64_t laps,
                                 int64_t hops_each)
{
    covey_ref first, next;
    COVEY_TRY(covey_spawn(ctx, &player, NULL, &first));
    next = first;
    for (int64_t i = 1; i < players; i++)
        COVEY_TRY(covey_spawn(ctx, &player,
                              COVEY_OPTIONS(covey_spawn_options, .state = &(Player){.next = next}),
                              &next));
    Covey__Ref second;
    covey_ref_to_message(next, &second);
    Bench__Serve serve = BENCH__SERVE__INIT;
    serve.next = &second;
    serve.turns = players * laps;
    while (bench_next(run)) {
        int64_t start = clock_now();
        COVEY_TRY(count_expect(covey_call(ctx, first, &serve.base, BENCH_PATIENCE), laps));
        bench_record(run, bench_ns_each((uint64_t)(serve.turns / hops_each), start));
    }
    return COVEY_OK;
}

static covey_status pingpong(bench *run, covey_ctx *ctx)
{
    return game_measure(run, ctx, 2, (int64_t)bench_scale(run, 1000000), 2);
}

BENCH_WORKLOAD(pingpong, "ns", "Round trip, two actors in one process")
{
    return with_runtime(run, false, pingpong);
}

static covey_status ring(bench *run, covey_ctx *ctx)
{
    return game_measure(run, ctx, 1000, (int64_t)bench_scale(run, 5000), 1);
}

BENCH_WORKLOAD(ring, "ns", "Hop in a ring of 1,000 actors")
{
    return with_runtime(run, false, ring);
}

static covey_status counting(bench *run, covey_ctx *ctx)
{
    covey_ref target;
    COVEY_TRY(covey_spawn(ctx, &counter, NULL, &target));
    return flood_measure(run, ctx, target, bench_scale(run, 5000000));
}

BENCH_WORKLOAD(counting, "ns", "Message, one thread floods one actor")
{
    return with_runtime(run, false, counting);
}

/* Sums its leaves' numbers, sends that up, and ends. */
typedef struct {
    covey_ref parent;
    int64_t sum, heard;
} Node;

extern const covey_actor_type node;

static covey_status node_finish(covey_ctx *ctx, const Node *self)
{
    Bench__Count sum = BENCH__COUNT__INIT;
    sum.value = self->sum;
    COVEY_TRY(covey_send(ctx, self->parent, &sum.base));
    return covey_exit(ctx, COVEY_OK);
}

static covey_status node_spawn(covey_ctx *ctx, covey_ref parent, int64_t first, int64_t leaves)
{
    Bench__Subtree subtree = BENCH__SUBTREE__INIT;
    subtree.first = first;
    subtree.leaves = leaves;
    return covey_spawn(ctx, &node,
                       COVEY_OPTIONS(covey_spawn_options, .init = &subtree.base,
                                     .state = &(Node){.parent = parent}),
                       NULL);
}

static covey_status on_subtree(covey_ctx *ctx, Node *self, const Bench__Subtree *subtree)
{
    if (subtree->leaves == 1) {
        self->sum = subtree->first;
        return node_finish(ctx, self);
    }
    for (int64_t i = 0, each = subtree->leaves / 10; i < 10; i++)
        COVEY_TRY(node_spawn(ctx, covey_self(ctx), subtree->first + i * each, each));
    return COVEY_OK;
}

static covey_status on_sum(covey_ctx *ctx, Node *self, const Bench__Count *sum)
{
    self->sum += sum->value;
    return ++self->heard == 10 ? node_finish(ctx, self) : COVEY_OK;
}

COVEY_ACTOR(node, Node, COVEY_INIT(Bench__Subtree, bench__subtree, on_subtree),
            COVEY_ON(Bench__Count, bench__count, on_sum));

static covey_status tree_measure(bench *run, covey_ctx *ctx, int64_t leaves)
{
    covey_port *port;
    COVEY_TRY(covey_port_open(ctx, NULL, &port));
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && bench_next(run)) {
        int64_t start = clock_now();
        status = node_spawn(ctx, covey_port_ref(port), 0, leaves);
        if (status == COVEY_OK)
            status = count_expect(covey_port_next(port, BENCH_PATIENCE), leaves * (leaves - 1) / 2);
        bench_record(run, bench_ns_each((uint64_t)(leaves * 10 / 9), start));
    }
    covey_port_close(port);
    return status;
}

static covey_status spawntree(bench *run, covey_ctx *ctx)
{
    return tree_measure(run, ctx, bench_scale(run, 64) == 1 ? 10000 : 1000000);
}

BENCH_WORKLOAD(spawntree, "ns", "Actor, in a ten-way tree with a million leaves")
{
    return with_runtime(run, false, spawntree);
}

static covey_status resident_bytes(double *bytes)
{
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file)
        return covey_fail(COVEY_UNAVAILABLE, "/proc is not mounted");
    char *resident = fgets(text, sizeof text, file);
    (void)fclose(file);
    (void)strtod(text, &resident);
    *bytes = strtod(resident, NULL) * (double)sysconf(_SC_PAGESIZE);
    return COVEY_OK;
}

static covey_status idle(bench *run, covey_ctx *ctx)
{
    uint64_t count = bench_scale(run, 500000);
    double before = 0, after = 0;
    covey_ref last = {0};
    Bench__Ask ask = BENCH__ASK__INIT;
    COVEY_TRY(resident_bytes(&before));
    for (uint64_t i = 0; i < count; i++)
        COVEY_TRY(covey_spawn(ctx, &counter, NULL, &last));
    COVEY_TRY(count_expect(covey_call(ctx, last, &ask.base, BENCH_PATIENCE), 0));
    COVEY_TRY(resident_bytes(&after));
    bench_record(run, (after - before) / (double)count);
    return COVEY_OK;
}

BENCH_WORKLOAD(idle, "B", "Memory of an idle actor")
{
    return with_runtime(run, false, idle);
}
