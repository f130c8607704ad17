/*
 * Frames from peers that have proved the secret, to a whole runtime. The input's first character
 * makes that an agent (A), a controller (C) or a process that spawns actors (any other). Steps:
 *   0, 1, 2 BYTES   sent on that connection, which opens at first use
 *   x N             closes a connection
 *   c, s, o REF     the runtime calls, sends to or monitors that covey.Ref
 *   C, S, R MESH    it calls, sends to or reduces over that wire.Mesh
 *   M MESH          it spawns actors on those procs, and so is where their groups meet
 *   b               it starts a buffer actor
 *   w REF           it opens a publisher and a subscriber at that hub
 *   p, u VERSION    they publish or update
 *   g CALL          waits for that call of a `joiner` that a peer has spawned; $9 is then its tag
 *
 * $0 is its process, $1 an actor that echoes, $2 a weights hub, $3 the buffer actor, $4 a port that
 * adds up, $5 the low half of its host, $6 the port in its procs' references, $7 the publisher,
 * $8 the subscriber and $9 the mesh that it has spawned.
 */
#include "actors/job/job.h"
#include "actors/mesh/mesh.h"
#include "actors/weights/endpoint.h"
#include "net/peer.h"
#include "tests/fuzz/feed.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <covey/covey.h>
#include <covey/group.h>
#include <covey/weights.h>
#include <sys/param.h>
#include <unistd.h>

#define CONNECTIONS 3
#define MOST_FUTURES 16
#define MOST_RANKS_CALLED 256
#define MOST_NAPS 200

typedef struct {
    covey_runtime *runtime;
    covey_ctx *root;
    covey_port *port;
    int sockets[CONNECTIONS], theirs;
    covey_future *futures[MOST_FUTURES];
    size_t future_count, naps;
    covey_weights *ends[2];
    covey_ref end_actors[2];
} subject;

static covey_status on_raw(covey_ctx *ctx, char *state, const Covey__Raw *raw)
{
    (void)state;
    return covey_reply(ctx, &raw->base);
}

static covey_status on_values(covey_ctx *ctx, char *state, const Covey__Values *values)
{
    (void)state;
    return covey_reply(ctx, &values->base);
}

COVEY_ACTOR(echo, char, COVEY_ON(Covey__Values, covey__values, on_values),
            COVEY_ON(Covey__Raw, covey__raw, on_raw));

typedef struct {
    covey_group *group;
} Joiner;

static covey_status joiner_init(covey_ctx *ctx, Joiner *self, const Covey__Values *values)
{
    (void)values;
    covey_future_release(covey_group_join(ctx, NULL, &self->group));
    return COVEY_OK;
}

static void joiner_end(covey_ctx *ctx, Joiner *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_group_close(self->group));
}

COVEY_ACTOR(joiner, Joiner, COVEY_INIT(Covey__Values, covey__values, joiner_init),
            COVEY_CLEANUP(joiner_end));

static void subject_start(subject *self, char role, uint64_t *variables)
{
    expect_ok(covey_runtime_create(
        COVEY_OPTIONS(covey_runtime_options, .types = COVEY_TYPES(&echo, &joiner), .workers = 1),
        &self->runtime));
    agent_options agent = {.bind = address_loopback(), .advertise = address_loopback()};
    if (role == 'A') {
        expect_ok(job_join_as_agent(self->runtime, &agent));
    } else if (role == 'C') {
        expect_ok(covey_runtime_join(self->runtime, NULL, NULL));
    } else {
        /* A true proc would end at once, having no agent to reach. */
        expect_ok(job_join_as_visitor(self->runtime, &agent.secret));
        self->runtime->services[OPERATION_SPAWN] = rank_spawn;
    }
    self->root = covey_runtime_root(self->runtime);
    covey_ref echoing, hub;
    expect_ok(covey_spawn(self->root, &echo,
                          COVEY_OPTIONS(covey_spawn_options, .mailbox_bytes = 1024), &echoing));
    expect_ok(covey_weights_hub_spawn(self->root, &hub));
    expect_ok(covey_publish(self->root, "hub", hub));
    expect_ok(covey_port_open(
        self->root, COVEY_OPTIONS(covey_port_options, .accumulate = COVEY_SUM), &self->port));
    Covey__Ref own;
    covey_ref_to_message(covey_self(self->root), &own);
    variables[0] = own.process;
    variables[1] = echoing.actor;
    variables[2] = hub.actor;
    variables[4] = covey_port_ref(self->port).actor;
    variables[5] = own.host_low;
    variables[6] = own.port | PORT_OF_AGENT;
}

static covey_tensors *tensors_make(subject *self)
{
    covey_transport *transport;
    covey_tensors *tensors;
    covey_block block = {.name = "w", .layout = {.dtype = COVEY_F32, .dims = 2, .shape = {4, 6}}};
    expect_ok(covey_transport_of(self->root, &transport));
    expect_ok(covey_tensors_create(transport, &block, 1, NULL, &tensors));
    return tensors;
}

/* A peer may have stopped the root by now. */
static uint64_t buffer_actor_start(subject *self)
{
    covey_tensors *tensors = tensors_make(self);
    covey_ref actor = {0};
    taken(covey_buffer_actor_spawn(self->root, tensors, &actor));
    covey_tensors_release(tensors);
    return actor.actor;
}

static covey_ref step_ref(const script *step)
{
    Covey__Ref *message = covey__ref__unpack(NULL, step->length, step->bytes);
    covey_ref ref = covey_ref_from_message(message);
    covey__ref__free_unpacked(message, NULL);
    return ref;
}

static covey_ref end_await_actor(covey_weights *end)
{
    covey_ref actor = {0};
    while (!actor.actor && covey_wait_for(end->closed, 10000) == COVEY_PENDING) {
        pthread_mutex_lock(&end->lock);
        if (end->ctx)
            actor = covey_self(end->ctx);
        pthread_mutex_unlock(&end->lock);
    }
    return actor;
}

static bool ends_open(subject *self, script *step)
{
    bool sound = true;
    for (size_t i = 0; i < 2 && sound; i++) {
        covey_tensors *tensors = tensors_make(self);
        covey_weights **end = &self->ends[i];
        sound = taken(i ? covey_weights_subscriber(self->root, step_ref(step), tensors, NULL, end)
                        : covey_weights_publisher(self->root, step_ref(step), tensors, NULL, end));
        covey_tensors_release(tensors);
        if (sound)
            self->end_actors[i] = end_await_actor(*end);
        step->variables[7 + i] = self->end_actors[i].actor;
    }
    return sound;
}

/* They make the calls that the next step may answer. */
static void ends_await(subject *self)
{
    static const Wire__DescribeCopy describe = WIRE__DESCRIBE_COPY__INIT;
    for (size_t i = 0; i < 2 && self->ends[i]; i++)
        taken(covey_finish(
            covey_call(self->root, self->end_actors[i], &describe.base, COVEY_FOREVER)));
}

static void last_call_note(net_peer *each, void *last)
{
    lock_take(&each->lock);
    *(uint64_t *)last = MAX(*(uint64_t *)last, each->calls.last_id);
    lock_drop(&each->lock);
}

/* An input may wait for a call that never comes, so all its waits share a few naps. */
static uint64_t joiner_await(subject *self, uint64_t call)
{
    for (uint64_t last = 0; last < call && self->naps++ < MOST_NAPS; usleep(100))
        net_peers_visit(self->runtime->network, last_call_note, &last);
    covey_transport *transport;
    return covey_transport_of(self->root, &transport) == COVEY_OK ? some_tag_of(transport) : 0;
}

static void accept_on_loop(void *arg)
{
    subject *self = arg;
    conn_stream *stream;
    expect_ok(conn_stream_create(self->theirs, &stream));
    network *net = self->runtime->network;
    pending_accept(&net->connections.pending, stream, COVEY_OK);
}

static void do_nothing(void *arg)
{
    (void)arg;
}

static bool connection_feed(subject *self, int *socket, const script *step)
{
    int ends[2];
    if (*socket < 0) {
        expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
        *socket = ends[0];
        self->theirs = ends[1];
        loop_call(self->runtime->loop, accept_on_loop, self);
    }
    return feed(*socket, step->bytes, step->length);
}

static void connection_close(int *socket)
{
    if (*socket >= 0)
        close(*socket);
    *socket = -1;
}

static const Covey__Values question = COVEY__VALUES__INIT;

static bool actor_ask(subject *self, const script *step)
{
    covey_ref to = step_ref(step);
    if (step->command == 's')
        return taken(covey_send(self->root, to, &question.base));
    self->futures[self->future_count++] =
        step->command == 'c' ? covey_call(self->root, to, &question.base, COVEY_FOREVER)
                             : covey_monitor(self->root, to);
    return to.process;
}

static bool mesh_spawn(const covey_procs *procs, script *step)
{
    covey_mesh *actors;
    if (!taken(covey_mesh_spawn(procs, &echo, NULL, &actors)))
        return false;
    step->variables[9] = actors->group->id;
    covey_mesh_release(actors);
    return true;
}

static bool mesh_ask(subject *self, script *step)
{
    Covey__Mesh message = COVEY__MESH__INIT;
    message.encoded = (ProtobufCBinaryData){step->length, step->bytes};
    covey_mesh *mesh;
    if (!taken(covey_mesh_from_message(self->root, &message, &mesh)))
        return false;
    bool sound = covey_mesh_size(mesh) <= MOST_RANKS_CALLED;
    if (sound && step->command == 'S')
        sound = taken(covey_mesh_send(self->root, mesh, &question.base));
    else if (sound && step->command == 'M')
        sound = mesh_spawn(mesh, step);
    else if (sound)
        self->futures[self->future_count++] =
            step->command == 'C'
                ? covey_mesh_call(self->root, mesh, &question.base, COVEY_FOREVER)
                : covey_mesh_reduce(self->root, mesh, &question.base, COVEY_MAX, COVEY_FOREVER);
    covey_mesh_release(mesh);
    return sound;
}

static bool step_run(subject *self, script *step)
{
    char command = step->command;
    bool has_room = self->future_count < MOST_FUTURES;
    if (command >= '0' && command < '0' + CONNECTIONS)
        return connection_feed(self, &self->sockets[command - '0'], step);
    if (has_room && (command == 'c' || command == 's' || command == 'o'))
        return actor_ask(self, step);
    if (has_room && (command == 'C' || command == 'S' || command == 'R' || command == 'M'))
        return mesh_ask(self, step);
    if (command == 'w' && !self->ends[0])
        return ends_open(self, step);
    if (has_room && (command == 'p' || command == 'u'))
        self->futures[self->future_count++] =
            command == 'p' ? covey_weights_publish(self->ends[0], script_number(step, 0), NULL)
                           : covey_weights_update(self->ends[1], script_number(step, 0), NULL);
    if (command == 'g')
        step->variables[9] = joiner_await(self, script_number(step, 0));
    if (command == 'x')
        connection_close(&self->sockets[script_number(step, 0) % CONNECTIONS]);
    if (command == 'b' && !step->variables[3])
        step->variables[3] = buffer_actor_start(self);
    return true;
}

/* Whatever the peers said, every future ends, and with it each of its results. */
static bool subject_end(subject *self)
{
    bool linked = true;
    for (size_t i = 0; i < CONNECTIONS; i++) {
        linked &= self->sockets[i] < 0 || feed(self->sockets[i], NULL, 0);
        connection_close(&self->sockets[i]);
    }
    covey_port_close(self->port);
    covey_runtime_destroy(self->runtime);
    for (size_t i = 0; i < 2; i++)
        expect_ok(covey_finish(covey_weights_close(self->ends[i])));
    for (size_t i = 0; i < self->future_count; i++) {
        covey_future *future = self->futures[i];
        expect(covey_wait_for(future, 0) != COVEY_PENDING);
        for (size_t index = 0; index < covey_future_count(future); index++) {
            expect(covey_future_result(future, index) != COVEY_PENDING);
            covey_future_reply(future, index, &covey__values__descriptor);
        }
        covey_future_release(future);
    }
    return linked;
}

bool fuzz_links(const char *input, size_t size)
{
    if (!size)
        return false;
    subject self = {.sockets = {-1, -1, -1}};
    script step = script_open(input + 1, size - 1);
    subject_start(&self, *input, step.variables);
    bool sound = true;
    while (script_next(&step)) {
        sound &= step_run(&self, &step);
        loop_call(self.runtime->loop, do_nothing, NULL);
        ends_await(&self);
    }
    return subject_end(&self) && sound;
}
