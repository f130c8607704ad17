/*
 * What a cast costs the controller, against the size of the mesh. Each host is an agent process on
 * loopback. The figures are the controller's own CPU time, with polling off, and its sockets' own
 * counts, so the time that the other processes take is not in them.
 */
#include "actors/job/job.h"
#include "base/limits.h"
#include "base/status.h"
#include "bench/actors/stage.h"

#include <dirent.h>
#include <errno.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_HOSTS 256

/* Adds the message's integer to its total, and answers with the total plus its rank. */
static covey_status on_values(covey_ctx *ctx, int64_t *total, const Covey__Values *more)
{
    *total += more->n_integers ? more->integers[0] : 0;
    Covey__Values answer = COVEY__VALUES__INIT;
    answer.integers = &(int64_t){*total + (int64_t)covey_rank(ctx)};
    answer.n_integers = 1;
    return covey_reply(ctx, &answer.base);
}

COVEY_ACTOR(adder, int64_t, COVEY_ON(Covey__Values, covey__values, on_values));

BENCH_ENTRY(adder_proc)
{
    return covey_main(argc, argv, NULL, COVEY_TYPES(&adder));
}

BENCH_PEER(loopback_agent)
{
    agent_options options = {.bind = address_loopback(), .advertise = address_loopback()};
    covey_runtime *runtime;
    COVEY_TRY(bench_receive(parent, &options.secret, sizeof options.secret));
    COVEY_TRY(covey_runtime_create(NULL, &runtime));
    covey_status status = job_join_as_agent(runtime, &options);
    covey_ref self = covey_self(covey_runtime_root(runtime));
    if (status == COVEY_OK)
        status = bench_send(parent, &self, sizeof self);
    if (status == COVEY_OK)
        status = covey_finish(covey_runtime_ended(runtime));
    covey_runtime_destroy(runtime);
    return status;
}

/* ---- The controller's meters ---- */

typedef struct {
    int64_t cpu_time;
    uint64_t written, read, connections;
} usage;

static covey_status sockets_read(usage *used)
{
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors)
        return fail_errno(errno, "cannot list this process's descriptors");
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        struct tcp_info info = {0};
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) != 0)
            continue;
        used->written += info.tcpi_bytes_sent - info.tcpi_bytes_retrans;
        used->read += info.tcpi_bytes_received;
        used->connections += info.tcpi_bytes_sent > 0;
    }
    closedir(descriptors);
    return COVEY_OK;
}

/* ---- The casts ---- */

typedef struct {
    covey_ctx *ctx;
    covey_mesh *mesh;
    int64_t ranks, total;
} trial;

static const ProtobufCMessage *one_more(trial *on)
{
    static int64_t one = 1;
    static Covey__Values message = COVEY__VALUES__INIT;
    message.integers = &one;
    message.n_integers = 1;
    on->total++;
    return &message.base;
}

static covey_status reply_expect(covey_future *call, int64_t index, int64_t expected)
{
    const Covey__Values *reply = COVEY_REPLY(call, (size_t)index, Covey__Values, covey__values);
    if (!reply || reply->n_integers != 1 || reply->integers[0] != expected)
        return fail(COVEY_FAILED, "reply %ld is not %ld", (long)index, (long)expected);
    return COVEY_OK;
}

static covey_status reduces_make(trial *on, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        COVEY_AUTO covey_future *call =
            covey_mesh_reduce(on->ctx, on->mesh, one_more(on), COVEY_SUM, BENCH_PATIENCE);
        COVEY_TRY(covey_wait(call));
        COVEY_TRY(reply_expect(call, 0, on->ranks * on->total + on->ranks * (on->ranks - 1) / 2));
    }
    return COVEY_OK;
}

static covey_status calls_make(trial *on, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        COVEY_AUTO covey_future *call =
            covey_mesh_call(on->ctx, on->mesh, one_more(on), BENCH_PATIENCE);
        COVEY_TRY(covey_wait(call));
        for (int64_t rank = 0; rank < on->ranks; rank++)
            COVEY_TRY(reply_expect(call, rank, on->total + rank));
    }
    return COVEY_OK;
}

/* They go back to back. The last is a reduction, which shows that every rank has had them all. */
static covey_status sends_make(trial *on, uint64_t count)
{
    for (uint64_t i = 1; i < count; i++)
        COVEY_TRY(covey_mesh_send(on->ctx, on->mesh, one_more(on)));
    return reduces_make(on, 1);
}

typedef struct {
    covey_status (*make)(trial *on, uint64_t count);
    uint64_t count;
    const char *time, *written, *read; /* the figures' names; no `time` is the workload's own */
} cast_way;

static covey_status way_measure(bench *run, trial *on, const cast_way *way)
{
    uint64_t count = 2 + bench_scale(run, way->count);
    usage before = {0}, after = {0};
    COVEY_TRY(sockets_read(&before));
    before.cpu_time = own_cpu_time();
    COVEY_TRY(way->make(on, count));
    after.cpu_time = own_cpu_time();
    COVEY_TRY(sockets_read(&after));
    double time = (double)(after.cpu_time - before.cpu_time) / (double)count;
    if (way->time) {
        bench_record_extra(run, way->time, time, "ns");
    } else {
        bench_record(run, time);
        bench_record_extra(run, "connections", (double)after.connections, "links");
    }
    bench_record_extra(run, way->written, (double)(after.written - before.written) / (double)count,
                       "bytes");
    bench_record_extra(run, way->read, (double)(after.read - before.read) / (double)count, "bytes");
    return COVEY_OK;
}

/* Each workload has a process to itself. */
static char per_host[32];

static covey_status casts_measure(bench *run, covey_ctx *ctx)
{
    static const cast_way ways[] = {
        {sends_make, 62, NULL, "send_out", "send_in"},
        {calls_make, 6, "call", "call_out", "call_in"},
        {reduces_make, 6, "reduce", "reduce_out", "reduce_in"},
    };
    trial on = {.ctx = ctx};
    covey_procs *procs;
    COVEY_TRY(covey_procs_spawn(
        covey_hosts(ctx), per_host,
        COVEY_OPTIONS(covey_procs_options,
                      .command = (const char *const *)bench_command("adder_proc")),
        &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &adder, NULL, &on.mesh));
    on.ranks = (int64_t)covey_mesh_size(on.mesh);
    COVEY_TRY(reduces_make(&on, 1));
    while (bench_next(run)) {
        for (size_t i = 0; i < sizeof ways / sizeof *ways; i++)
            COVEY_TRY(way_measure(run, &on, &ways[i]));
    }
    return COVEY_OK;
}

/* Starts the agents, and leaves this process the bootstrap that `covey run` would have given it. */
static covey_status hosts_start(bench_peer *agents, size_t count)
{
    shared_secret secret;
    Covey__Ref roots[MOST_HOSTS], *hosts[MOST_HOSTS];
    COVEY_TRY(secret_generate(&secret));
    for (size_t i = 0; i < count; i++) {
        covey_ref root;
        COVEY_TRY(bench_peer_start("loopback_agent", &agents[i]));
        COVEY_TRY(bench_send(&agents[i], &secret, sizeof secret));
        COVEY_TRY(bench_receive(&agents[i], &root, sizeof root));
        covey_ref_to_message(root, hosts[i] = &roots[i]);
    }
    Wire__Bootstrap bootstrap = WIRE__BOOTSTRAP__INIT;
    bootstrap.secret = (ProtobufCBinaryData){SECRET_BYTES, secret.bytes};
    bootstrap.hosts = hosts;
    bootstrap.n_hosts = count;
    int fd;
    char number[16];
    COVEY_TRY(bootstrap_write(&bootstrap, &fd));
    (void)snprintf(number, sizeof number, "%d", fd);
    return setenv("COVEY_TICKET_FD", number, 1) == 0 ? COVEY_OK : fail_no_memory();
}

static covey_status job_measure(bench *run, size_t hosts, unsigned procs)
{
    bench_peer agents[MOST_HOSTS];
    hosts = bench_scale(run, hosts);
    (void)snprintf(per_host, sizeof per_host, "procs=%u", procs);
    raise_descriptor_limit();
    if (setenv("COVEY_SPIN", "0", 1) != 0 || setenv("COVEY_LINKS", "tcp", 1) != 0)
        return fail_no_memory();
    COVEY_TRY(hosts_start(agents, hosts));
    COVEY_TRY(with_runtime(run, true, casts_measure));
    for (size_t i = 0; i < hosts; i++)
        COVEY_TRY(bench_peer_finish(&agents[i]));
    return COVEY_OK;
}

#define CAST_WORKLOAD(hosts, procs)                                                                \
    BENCH_EXTRA_WORKLOAD(cast_##hosts##x##procs, "ns",                                             \
                         "Controller's CPU for a cast to hosts=" #hosts ",procs=" #procs)          \
    {                                                                                              \
        return job_measure(run, hosts, procs);                                                     \
    }

CAST_WORKLOAD(1, 1)
CAST_WORKLOAD(8, 1)
CAST_WORKLOAD(16, 1)
CAST_WORKLOAD(64, 1)
CAST_WORKLOAD(256, 1)
CAST_WORKLOAD(64, 8)
