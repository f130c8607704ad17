#include "tests/actor/probe.h"

#include <covey/async.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    int64_t born_with;
    covey_token *kept, *bounce_reader;
    covey_mesh *mesh;
    uint64_t last[PROBE_SENDERS];
    int64_t tally[2 * PROBE_SENDERS + 1];
} Probe;

static int64_t hash_step(int64_t hash, uint64_t sequence)
{
    return (int64_t)((uint64_t)hash * 1099511628211U + sequence);
}

static covey_status on_init(covey_ctx *ctx, Probe *self, const Number *number)
{
    (void)ctx;
    self->born_with = number->value;
    return number->value < 0 ? covey_fail(COVEY_FAILED, "born with a negative number") : COVEY_OK;
}

static covey_status on_number(covey_ctx *ctx, Probe *self, const Number *number)
{
    (void)self;
    return covey_reply(ctx, NUMBER(number->value + 1));
}

static covey_status on_text(covey_ctx *ctx, Probe *self, const Text *text)
{
    (void)self;
    return covey_reply(ctx, &text->base);
}

static covey_status on_numbered(covey_ctx *ctx, Probe *self, const Numbered *message)
{
    size_t sender = message->sender;
    self->tally[2 * PROBE_SENDERS] += message->sequence <= self->last[sender];
    self->last[sender] = message->sequence;
    self->tally[2 * sender]++;
    self->tally[2 * sender + 1] = hash_step(self->tally[2 * sender + 1], message->sequence);
    if (message->sequence % 61 == 0) /* falls behind now and then, so that its mailbox fills */
        usleep(300);
    return covey_reply(ctx, NULL);
}

static covey_status on_bounce(covey_ctx *ctx, Probe *self, const Covey__Undelivered *bounce)
{
    (void)ctx;
    covey_token *reader = self->bounce_reader;
    self->bounce_reader = NULL;
    return covey_token_reply(reader, &bounce->base);
}

static Covey__Values values_of(int64_t *integers, size_t count)
{
    Covey__Values values = COVEY__VALUES__INIT;
    values.integers = integers;
    values.n_integers = count;
    return values;
}

static covey_status block(covey_ctx *ctx, const char *path)
{
    char entered[4096];
    (void)snprintf(entered, sizeof entered, "%s.in", path);
    int fd = open(entered, O_CREAT | O_WRONLY | O_APPEND | O_CLOEXEC, 0600);
    if (fd < 0 || write(fd, "x", 1) != 1 || close(fd) != 0)
        return covey_fail(COVEY_IO, "cannot write %s", entered);
    while (access(path, F_OK) != 0)
        usleep(2000);
    return covey_reply(ctx, NUMBER(covey_cancelled(ctx)));
}

static covey_status fill(covey_ctx *ctx, size_t bytes)
{
    Text text = TEXT__INIT;
    text.data = (ProtobufCBinaryData){bytes, malloc(bytes)};
    if (!text.data.data)
        return COVEY_NO_MEMORY;
    for (size_t at = 0; at < bytes && at < 251; at++)
        text.data.data[at] = (uint8_t)at;
    for (size_t done = 251; done < bytes; done *= 2)
        memcpy(text.data.data + done, text.data.data, done < bytes - done ? done : bytes - done);
    covey_status status = covey_reply(ctx, &text.base);
    free(text.data.data);
    return status;
}

typedef struct {
    covey_token *token;
    int64_t value;
} answer;

static void *answer_run(void *arg)
{
    answer *given = arg;
    (void)covey_token_reply(given->token, NUMBER(given->value));
    return NULL;
}

static covey_status on_relayed(covey_ctx *ctx, void *state, covey_future *call, void *token)
{
    (void)ctx, (void)state;
    const Number *reply = COVEY_REPLY(call, 0, Number, number);
    if (!reply)
        covey_token_fail(token, covey_wait(call));
    return reply ? covey_token_reply(token, NUMBER(reply->value + 1000)) : COVEY_OK;
}

static void token_discard(void *token)
{
    covey_token_drop(token);
}

static covey_status mesh_order(covey_ctx *ctx, const Order *order)
{
    covey_mesh *given, *spawned;
    Covey__Mesh message;
    COVEY_TRY(covey_mesh_from_message(ctx, order->mesh, &given));
    covey_status status = COVEY_OK;
    if (order->verb == VERB__CALL_MESH)
        covey_token_forward(
            covey_keep(ctx),
            covey_mesh_reduce(ctx, given, ORDER(.verb = VERB__RANK), COVEY_SUM, PATIENCE));
    else if ((status = covey_mesh_spawn(given, &probe, NULL, &spawned)) == COVEY_OK &&
             (status = covey_mesh_to_message(spawned, &message)) == COVEY_OK)
        status = covey_reply(ctx, &message.base);
    covey_mesh_release(given);
    return status;
}

static covey_status next_rank_call(covey_ctx *ctx, const ProtobufCMessage *message)
{
    size_t next = (covey_rank(ctx) + 1) % covey_rank_count(ctx);
    covey_future *call = covey_mesh_call_one(ctx, covey_own_mesh(ctx), next, message, 0);
    covey_token_forward(covey_keep(ctx), call);
    return COVEY_OK;
}

static covey_status own_ref_reply(covey_ctx *ctx, const char *selection)
{
    covey_mesh *own = covey_own_mesh(ctx), *slice;
    if (!own)
        return COVEY_NOT_FOUND;
    COVEY_TRY(covey_mesh_slice(own, selection, &slice));
    covey_ref ref = covey_mesh_ref(slice, 0);
    covey_mesh_release(slice);
    covey_mesh_release(own);
    return covey_reply(ctx, &REF(ref)->base);
}

static covey_status kept_reply_real(covey_ctx *ctx, Probe *self, double real)
{
    Covey__Values values = COVEY__VALUES__INIT;
    values.reals = &real;
    values.n_reals = 1;
    covey_token *kept = self->kept;
    self->kept = NULL;
    COVEY_TRY(covey_token_reply(kept, &values.base));
    return covey_reply(ctx, NULL);
}

static covey_status token_order(covey_ctx *ctx, Probe *self, const Order *order)
{
    answer given = {self->kept, order->value};
    pthread_t thread;
    if (order->verb == VERB__IS_KEPT_CANCELLED)
        return covey_reply(ctx, NUMBER(covey_token_cancelled(self->kept)));
    self->kept = order->verb == VERB__KEEP ? covey_keep(ctx) : NULL;
    if (order->verb != VERB__ANSWER_KEPT)
        covey_token_drop(given.token);
    else if (pthread_create(&thread, NULL, answer_run, &given) == 0)
        pthread_join(thread, NULL);
    return covey_reply(ctx, NULL);
}

static covey_status on_order(covey_ctx *ctx, Probe *self, const Order *order)
{
    covey_ref to = covey_ref_from_message(order->to);
    size_t coordinate = 0;
    int64_t rank = (int64_t)covey_rank(ctx);
    Covey__Values values = values_of(&rank, 1);
    pid_t pid;
    switch (order->verb) {
    case VERB__FAIL:
        return covey_fail(order->value ? (covey_status)order->value : COVEY_FAILED, "%s",
                          order->text);
    case VERB__EXIT:
        return covey_exit(ctx, covey_fail((covey_status)order->value, "%s", order->text));
    case VERB__KEEP:
    case VERB__ANSWER_KEPT:
    case VERB__DROP_KEPT:
    case VERB__IS_KEPT_CANCELLED:
        return token_order(ctx, self, order);
    case VERB__BLOCK:
        return block(ctx, order->text);
    case VERB__CRASH:
        (void)fputs(order->text, stderr);
        return kill(getpid(), (int)order->value) == 0 && pause() ? COVEY_OK : COVEY_FAILED;
    case VERB__WHO:
        if (*order->text)
            COVEY_TRY(covey_coordinate(ctx, order->text, &coordinate));
        int64_t who[] = {getpid(),
                         rank,
                         (int64_t)covey_rank_count(ctx),
                         (int64_t)coordinate,
                         self->born_with,
                         covey_restart_count(ctx)};
        values = values_of(who, 6);
        return covey_reply(ctx, &values.base);
    case VERB__RELAY:
        return covey_then(ctx, covey_call(ctx, to, NUMBER(order->value), PATIENCE), on_relayed,
                          covey_keep(ctx),
                          COVEY_OPTIONS(covey_then_options, .discard = token_discard));
    case VERB__FORWARD:
        covey_token_forward(
            covey_keep(ctx),
            covey_call(ctx, to, order->value ? NUMBER(order->value) : ORDER(.verb = VERB__KEEP),
                       PATIENCE));
        return COVEY_OK;
    case VERB__STREAM:
        for (int64_t i = 0; i < order->value; i++)
            COVEY_TRY(covey_send(ctx, covey_sender(ctx), NUMBER(i)));
        return *order->text ? covey_fail(COVEY_FAILED, "%s", order->text) : covey_reply(ctx, NULL);
    case VERB__SEND:
        COVEY_TRY(covey_send(ctx, to, order->value ? NUMBER(order->value) : &values.base));
        return covey_reply(ctx, NULL);
    case VERB__TALLY:
        values = values_of(self->tally, 2 * PROBE_SENDERS + 1);
        return covey_reply(ctx, &values.base);
    case VERB__CALL_MESH:
    case VERB__SPAWN_MESH:
        return mesh_order(ctx, order);
    case VERB__ADD_KEPT:
        return kept_reply_real(ctx, self, (double)order->value);
    case VERB__WAIT:
        return rank == order->value ? COVEY_DENIED : covey_finish(covey_promise(ctx));
    case VERB__CALL_NEXT:
        return next_rank_call(ctx, ORDER(.verb = VERB__WHO));
    case VERB__OWN_REF:
        return own_ref_reply(ctx, order->text);
    case VERB__KEEP_MESH:
        COVEY_TRY(covey_mesh_from_message(ctx, order->mesh, &self->mesh));
        rank = (int64_t)covey_mesh_size(self->mesh);
        return covey_reply(ctx, &values.base);
    case VERB__PRINT:
        (void)fputs(order->text, stdout);
        return covey_reply(ctx, NULL);
    case VERB__FORK:
        if (posix_spawnp(&pid, "sleep", NULL, NULL, (char *[]){"sleep", "600", NULL}, environ) != 0)
            return covey_fail(COVEY_FAILED, "cannot start sleep");
        return covey_reply(ctx, NUMBER(pid));
    case VERB__RANK:
        values.reals = &(double){(double)rank / 2};
        values.n_reals = 1;
        return covey_reply(ctx, &values.base);
    case VERB__FILL:
        return fill(ctx, (size_t)order->value);
    case VERB__BOUNCES:
        self->bounce_reader = covey_keep(ctx);
        return COVEY_OK;
    default:
        return COVEY_OK;
    }
}

static void on_cleanup(covey_ctx *ctx, Probe *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_token_drop(self->kept);
    covey_token_drop(self->bounce_reader);
    covey_mesh_release(self->mesh);
}

#define PROBE_ENTRIES                                                                              \
    COVEY_INIT(Number, number, on_init), COVEY_ON(Number, number, on_number),                      \
        COVEY_ON(Text, text, on_text), COVEY_ON(Numbered, numbered, on_numbered),                  \
        COVEY_ON(Order, order, on_order),                                                          \
        COVEY_ON(Covey__Undelivered, covey__undelivered, on_bounce), COVEY_CLEANUP(on_cleanup)

COVEY_ACTOR(probe, Probe, PROBE_ENTRIES);
COVEY_ACTOR(dedicated_probe, Probe, PROBE_ENTRIES, COVEY_DEDICATED);

/* ---- Storms, over a mesh with the dimensions "hosts" and "gpus" ---- */

static uint32_t draw(uint64_t *state, size_t bound)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((*state >> 33) % bound);
}

/* To `slice`, or if that is NULL, straight to `to`. */
static covey_status send_when_room(covey_ctx *ctx, const covey_mesh *slice, covey_ref to,
                                   const ProtobufCMessage *message)
{
    covey_status status;
    while ((status = slice ? covey_mesh_send(ctx, slice, message) : covey_send(ctx, to, message)) ==
           COVEY_FULL)
        COVEY_TRY(covey_finish(slice ? covey_mesh_room(ctx, slice) : covey_room(ctx, to)));
    return status;
}

static covey_status storm_step(covey_ctx *ctx, const covey_mesh *mesh, const Storm *storm,
                               uint64_t *state, const Numbered *message, int64_t *expected)
{
    size_t size[2], start[2], stop[2], step[2];
    bool direct = draw(state, 2);
    for (size_t i = 0; i < 2; i++) {
        covey_mesh_dimension(mesh, i, &size[i]);
        start[i] = draw(state, size[i]);
        stop[i] = start[i] + 1 + (direct ? 0 : draw(state, size[i] - start[i]));
        step[i] = 1 + draw(state, 2);
    }
    for (size_t host = start[0]; host < stop[0]; host += step[0]) {
        for (size_t gpu = start[1]; gpu < stop[1]; gpu += step[1]) {
            int64_t *of_rank = expected + 2 * (host * size[1] + gpu);
            of_rank[0]++;
            of_rank[1] = hash_step(of_rank[1], message->sequence);
        }
    }
    char selection[128];
    (void)snprintf(selection, sizeof selection, "hosts=%zu:%zu:%zu,gpus=%zu:%zu:%zu", start[0],
                   stop[0], step[0], start[1], stop[1], step[1]);
    covey_mesh *slice = NULL;
    if (!direct)
        COVEY_TRY(covey_mesh_slice(mesh, selection, &slice));
    size_t first = start[0] * size[1] + start[1];
    covey_ref to =
        !first && storm->first ? covey_ref_from_message(storm->first) : covey_mesh_ref(mesh, first);
    covey_status status = send_when_room(ctx, slice, to, &message->base);
    covey_mesh_release(slice);
    return status;
}

covey_status storm_run(covey_ctx *ctx, const covey_mesh *mesh, const Storm *storm,
                       int64_t *expected)
{
    static uint8_t padding[300000];
    uint64_t state = storm->seed;
    Numbered message = NUMBERED__INIT;
    message.sender = storm->sender;
    message.padding.data = padding;
    while (message.sequence++ < storm->count) {
        message.padding.len = draw(&state, draw(&state, 24) ? 2000 : sizeof padding);
        COVEY_TRY(storm_step(ctx, mesh, storm, &state, &message, expected));
    }
    /* A last call follows all of it to every rank. */
    for (;;) {
        covey_status status = covey_finish(covey_mesh_call(ctx, mesh, NUMBER(0), PATIENCE));
        if (status != COVEY_FULL)
            return status;
        COVEY_TRY(covey_finish(covey_mesh_room(ctx, mesh)));
    }
}

static covey_status on_storm(covey_ctx *ctx, char *self, const Storm *storm)
{
    (void)self;
    covey_mesh *mesh;
    COVEY_TRY(covey_mesh_from_message(ctx, storm->mesh, &mesh));
    int64_t expected[256] = {0};
    Covey__Values values = values_of(expected, 2 * covey_mesh_size(mesh));
    Storm own = *storm;
    own.sender += (uint32_t)covey_rank(ctx);
    own.seed += own.sender;
    covey_status status = storm_run(ctx, mesh, &own, expected);
    covey_mesh_release(mesh);
    return status == COVEY_OK ? covey_reply(ctx, &values.base) : status;
}

COVEY_ACTOR(stormer, char, COVEY_ON(Storm, storm, on_storm), COVEY_DEDICATED);
