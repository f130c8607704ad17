#include "actors/inspect/inspect.h"

#include "actor/call.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"
#include "actor/work.h"
#include "actors/agent/agent.h"
#include "actors/cast/cast.h"
#include "actors/shape/members.h"
#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/transfer/snapshot.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A snapshot in the making. Once memory has run out, nothing more is added. */
typedef struct {
    Wire__Snapshot snapshot;
    local_job *job;
    arena memory;
    size_t most;
    int64_t now;
    bool short_of_memory;
} snapshot_builder;

static void *builder_alloc(snapshot_builder *builder, size_t bytes)
{
    void *memory = arena_alloc(&builder->memory, bytes + 1);
    builder->short_of_memory |= !memory;
    return memory;
}

static char *builder_text(snapshot_builder *builder, const char *text)
{
    char *copy = builder_alloc(builder, strlen(text));
    return copy ? memcpy(copy, text, strlen(text) + 1) : "";
}

/* Appends a copy of `item` to one of the snapshot's lists, unless that is full. */
#define BUILDER_ADD(builder, list, item)                                                           \
    do {                                                                                           \
        if (!(builder)->snapshot.list)                                                             \
            (builder)->snapshot.list = builder_alloc((builder), (builder)->most * sizeof(void *)); \
        void *copy = (builder)->snapshot.n_##list < (builder)->most && (builder)->snapshot.list    \
                         ? builder_alloc((builder), sizeof(item))                                  \
                         : NULL;                                                                   \
        if (copy)                                                                                  \
            (builder)->snapshot.list[(builder)->snapshot.n_##list++] =                             \
                memcpy(copy, &(item), sizeof(item));                                               \
    } while (0)

/* Keeps pointers to the names of types and handlers, which outlive the actors. */
static bool actor_describe(snapshot_builder *builder, covey_ctx *actor,
                           Wire__Snapshot__Actor *about)
{
    int64_t now = builder->now, since = 0;
    char work[WORK_NAME_BYTES] = "";
    lock_take(&actor->lock);
    bool alive = actor->type && actor->phase != ACTOR_CLEANED;
    if (alive) {
        const char *running = atomic_load_explicit(&actor->running, memory_order_acquire);
        about->id = actor->id;
        about->owner = actor->owner ? actor->owner->id : 0;
        about->type = (char *)actor->type->name;
        about->ending = actor->phase == ACTOR_ENDING || actor->killed;
        about->mailbox_bytes = (actor->gate & GATE_CHARGE) * CHARGE_UNIT;
        if (!works_describe(actor, work, &since) && running) {
            since = actor->since;
            about->handler = (char *)running;
        }
    }
    lock_drop(&actor->lock);
    if (*work)
        about->handler = builder_text(builder, work);
    about->handler_age = *about->handler && now > since ? now - since : 0;
    return alive;
}

typedef enum {
    BUSY_RUNNING,
    BUSY_WITH_MAIL,
    BUSY_NOT,
    BUSY_LEVELS
} busyness;

static int by_id(const void *left, const void *right)
{
    uint64_t a = (*(Wire__Snapshot__Actor *const *)left)->id;
    uint64_t b = (*(Wire__Snapshot__Actor *const *)right)->id;
    return (a > b) - (a < b);
}

/* One pass over the slots, so that each actor is counted once; then the busiest fill the list. */
static void add_actors(snapshot_builder *builder, covey_runtime *runtime)
{
    Wire__Snapshot *snapshot = &builder->snapshot;
    uint32_t used = runtime->slots.used;
    size_t room = used < builder->most ? used : builder->most, counts[BUSY_LEVELS] = {0};
    Wire__Snapshot__Actor *ranked = builder_alloc(builder, BUSY_LEVELS * room * sizeof *ranked);
    for (uint32_t index = 0; ranked && index < used; index++) {
        Wire__Snapshot__Actor about = WIRE__SNAPSHOT__ACTOR__INIT;
        covey_ctx *actor = slot_of(&runtime->slots, GATE_GENERATION | index);
        if (!actor || !actor_describe(builder, actor, &about))
            continue;
        snapshot->actor_count++;
        snapshot->running_count += *about.handler != '\0';
        snapshot->mailbox_bytes += about.mailbox_bytes;
        if (about.handler_age > snapshot->oldest_handler_age)
            snapshot->oldest_handler_age = about.handler_age;
        busyness rank = *about.handler        ? BUSY_RUNNING
                        : about.mailbox_bytes ? BUSY_WITH_MAIL
                                              : BUSY_NOT;
        if (counts[rank] < room)
            ranked[rank * room + counts[rank]++] = about;
    }
    for (busyness rank = 0; rank < BUSY_LEVELS; rank++) {
        for (size_t i = 0; i < counts[rank]; i++)
            BUILDER_ADD(builder, actors, ranked[rank * room + i]);
    }
    if (snapshot->n_actors) /* so that they keep their lines in `covey top` */
        qsort(snapshot->actors, snapshot->n_actors, sizeof *snapshot->actors, by_id);
}

static void add_call(snapshot_builder *builder, const cast_summary *call)
{
    Wire__Snapshot__Call about = WIRE__SNAPSHOT__CALL__INIT;
    about.caller = call->caller;
    about.callee_process = call->first_waiting.process;
    about.callee = call->first_waiting.actor;
    about.type = builder_text(builder, call->type ? call->type : "");
    about.age = builder->now > call->began ? builder->now - call->began : 0;
    about.ranks = call->count;
    about.ranks_awaited = call->waiting;
    BUILDER_ADD(builder, calls, about);
}

static bool add_open_call(open_call *open, void *arg)
{
    snapshot_builder *builder = arg;
    if (builder->snapshot.n_calls == builder->most)
        return false;
    const covey_token *call = CONTAINER_OF(open, covey_token, open);
    cast_summary summary = open->is_cast ? cast_summarize(open)
                                         : (cast_summary){.caller = call->caller,
                                                          .type = call->type,
                                                          .began = open->began,
                                                          .first_waiting = call->callee};
    add_call(builder, &summary);
    return true;
}

static covey_status add_transport(snapshot_builder *builder, covey_transport *transport)
{
    transport_snapshot taken;
    COVEY_TRY(transport_snapshot_take(transport, &taken));
    builder->snapshot.transport = covey_transport_id(transport);
    builder->snapshot.buffer_count = taken.buffers;
    builder->snapshot.buffer_bytes = taken.buffer_bytes;
    builder->snapshot.transfer_count = taken.transfer_count;
    for (const transfer_report *each = taken.transfers;
         each < taken.transfers + taken.transfer_count; each++) {
        Wire__Snapshot__Transfer about = WIRE__SNAPSHOT__TRANSFER__INIT;
        about.peer = each->peer;
        about.backend = (char *)each->backend;
        about.operation = (char *)each->operation;
        about.state = (char *)each->state;
        about.bytes = each->bytes;
        about.bytes_done = each->bytes_done;
        about.age = each->age;
        BUILDER_ADD(builder, transfers, about);
    }

    /* Each link has its own counters, so they are all listed. */
    builder->most = taken.link_count;
    for (const link_report *each = taken.links; each < taken.links + taken.link_count; each++) {
        Wire__Snapshot__Link about = WIRE__SNAPSHOT__LINK__INIT;
        about.peer = each->peer;
        about.backend = (char *)each->backend;
        about.bytes_written = each->bytes_written;
        about.bytes_read = each->bytes_read;
        BUILDER_ADD(builder, links, about);
    }
    transport_snapshot_free(&taken);
    return COVEY_OK;
}

static void add_below(snapshot_builder *builder, covey_ref root, Wire__Snapshot__Below about)
{
    if (!(about.root = builder_alloc(builder, sizeof *about.root)))
        return;
    covey_ref_to_message(root, about.root);
    BUILDER_ADD(builder, below, about);
}

static void add_proc(covey_ref root, pid_t pid, const char *label, const char *program, void *arg)
{
    snapshot_builder *builder = arg;
    Wire__Snapshot__Below about = WIRE__SNAPSHOT__BELOW__INIT;
    about.role = WIRE__SNAPSHOT__ROLE__PROC;
    about.label = (char *)label;
    about.pid = (uint32_t)pid;
    about.program = (char *)program;
    net_peer *child;
    if (net_peer_get(builder->job->net, &root, &child) == COVEY_OK) {
        lock_take(&child->lock);
        about.unjoined = !child->connection.was_linked;
        lock_drop(&child->lock);
        net_peer_release(child);
    }
    add_below(builder, root, about);
}

static void count_proc(covey_ref root, pid_t pid, const char *label, const char *program, void *arg)
{
    (void)root, (void)pid, (void)label, (void)program;
    ++*(size_t *)arg;
}

static void add_hosts_and_procs(snapshot_builder *builder, bool with_hosts)
{
    local_job *job = builder->job;
    member_group *hosts = with_hosts ? job_hosts(job) : NULL;
    builder->most = hosts ? hosts->count : 0;
    if (job->agent) {
        agent_visit(job->agent, count_proc, &builder->most);
        agent_visit(job->agent, add_proc, builder);
    }
    for (uint32_t i = 0; hosts && i < hosts->count; i++) {
        char rank[16];
        (void)snprintf(rank, sizeof rank, "%u", i);
        Wire__Snapshot__Below about = WIRE__SNAPSHOT__BELOW__INIT;
        about.role = WIRE__SNAPSHOT__ROLE__AGENT;
        about.label = builder_text(builder, rank);
        add_below(builder, hosts->agents[i], about);
    }
    members_release(hosts);
}

static uint64_t resident_bytes(void)
{
    char text[128] = "", *rest;
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    bool got = read(fd, text, sizeof text - 1) > 0;
    close(fd);
    (void)strtoull(text, &rest, 10);
    return got ? strtoull(rest, NULL, 10) * (uint64_t)getpagesize() : 0;
}

/* These requests come only from other processes, so this runs on the loop. */
static covey_status serve_snapshot(covey_runtime *runtime, request *req)
{
    inspector *self = runtime->job->inspector;
    snapshot_builder builder = {.snapshot = WIRE__SNAPSHOT__INIT,
                                .job = runtime->job,
                                .most = (size_t)setting_number(SETTING_LISTED_ITEMS),
                                .now = clock_now()};
    builder.snapshot.role = self->role;
    builder.snapshot.host = self->host;
    builder.snapshot.pid = (uint32_t)getpid();
    builder.snapshot.program = program_invocation_short_name;
    builder.snapshot.age = builder.now - self->created;
    builder.snapshot.cpu_time = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    builder.snapshot.resident_bytes = resident_bytes();
    add_actors(&builder, runtime);
    builder.snapshot.call_count = open_calls_visit(&runtime->calls, add_open_call, &builder);
    covey_transport *transport = self->transport;
    covey_status status = transport ? add_transport(&builder, transport) : COVEY_OK;
    add_hosts_and_procs(&builder, self->role == WIRE__SNAPSHOT__ROLE__CONTROLLER);
    if (status == COVEY_OK && builder.short_of_memory)
        status = fail_no_memory();
    if (status == COVEY_OK) {
        message_view content = message_view_wrap(&builder.snapshot.base);
        call_answer(req->call, &content);
    }
    arena_clear(&builder.memory);
    return status;
}

covey_status inspector_start(local_job *job, Wire__Snapshot__Role role, const char *label)
{
    inspector *self = job->inspector;
    *self = (inspector){.role = role, .created = clock_now()};
    (void)gethostname(self->host, sizeof self->host - 1);
    job->runtime->services[OPERATION_INSPECT] = serve_snapshot;
    if (role == WIRE__SNAPSHOT__ROLE__AGENT || !*setting_text(SETTING_TRACE_TO))
        return COVEY_OK;
    char name[RECORDER_NAME_BYTES];
    (void)snprintf(name, sizeof name, "%s%s on %s", *label ? "proc " : "controller", label,
                   self->host);
    return recorder_start(job->runtime, name, &job->net->secret, &self->recorder);
}
