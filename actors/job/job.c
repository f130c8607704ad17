/* Joining a job, as its controller, an agent, a proc or a visitor, and leaving it. */
#include "actors/job/job.h"

#include "actor/dedicated.h"
#include "actors/agent/agent.h"
#include "actors/agent/program.h"
#include "actors/cast/relay.h"
#include "actors/inspect/inspect.h"
#include "actors/job/hosts.h"
#include "actors/job/service.h"
#include "actors/job/signals.h"
#include "actors/job/transport.h"
#include "actors/mesh/meeting.h"
#include "actors/mesh/supervisor.h"
#include "actors/shape/bootstrap.h"
#include "base/settings.h"
#include "conn/libssl.h"

#include <string.h>
#include <unistd.h>

#ifndef FOR_PYTHON
#define FOR_PYTHON 0
#endif

/* The shared state and the parts that it points to, in one allocation. */
typedef struct {
    local_job job;
    program_table programs;
    relay_tables relays;
    supervisor_list supervisors;
    inspector inspector;
    host_leases leases;
    name_service names;
} job_parts;

static void on_lost(void *arg, net_peer *gone)
{
    local_job *job = arg;
    covey_runtime *runtime = job->runtime;
    relays_lose(job, gone);
    if (gone->root.process != job->own_agent || job->net->closed)
        return;
    (void)actor_halt(runtime, ROOT_ACTOR, true);
    if (runtime->unhandled && future_status(runtime->ended) == COVEY_PENDING) {
        (void)fail(COVEY_PEER_LOST, "this proc has lost its agent: %s",
                   gone->cause ? gone->cause : "");
        runtime->unhandled();
    }
}

static void do_nothing(void *arg)
{
    (void)arg;
}

static void job_leave(covey_runtime *runtime)
{
    local_job *job = runtime->job;
    signals_release(job);
    if (job->agent)
        agent_halt(job->agent, COVEY_FOREVER);
    hosts_close(job);
    members_release_kept(job);
    names_close(job->names);
    if (job->net) {
        /*
         * The ends of the last actors are tasks on the loop, which may post one more task each.
         * Wait for both rounds, so that their frames are sent before the links close.
         */
        dedicated_reap(runtime, true);
        loop_call(job->loop, do_nothing, NULL);
        loop_call(job->loop, do_nothing, NULL);
        network_close(job->net);
        loop_call(job->loop, relays_close, job);
    }
    agent_destroy(job->agent);
    programs_close(job->programs);
    runtime_transport_close(runtime);
    recorder_finish(job->inspector->recorder);
    job_record_remove(atomic_exchange(&job->inspector->record, NULL));
}

static void job_dispose(covey_runtime *runtime)
{
    local_job *job = runtime->job;
    recorder_free(job->inspector->recorder);
    relays_free(job);
    network_free(job->net);
    map_clear(&job->members);
    map_clear(&job->lost_hosts);
    progress_detach(job->progress);
    free(job);
}

static local_job *job_create(covey_runtime *runtime, const net_address *bind)
{
    job_parts *parts = malloc(sizeof *parts);
    if (!parts)
        return NULL;
    *parts = (job_parts){.job = {.runtime = runtime,
                                 .loop = runtime->loop,
                                 .bind = *bind,
                                 .agent_pid = getpid(),
                                 .programs = &parts->programs,
                                 .relays = &parts->relays,
                                 .supervisors = &parts->supervisors,
                                 .inspector = &parts->inspector,
                                 .leases = &parts->leases,
                                 .names = &parts->names},
                         .programs.lock = PTHREAD_MUTEX_INITIALIZER,
                         .supervisors.lock = PTHREAD_MUTEX_INITIALIZER,
                         .leases.lock = PTHREAD_MUTEX_INITIALIZER};
    relays_init(&parts->relays);
    list_init(&parts->supervisors.all);
    list_init(&parts->supervisors.meetings);
    list_init(&parts->leases.waiters);
    list_init(&parts->names.published);
    list_init(&parts->names.lookups);
    return &parts->job;
}

/* Gives the runtime a job and a network, which does not listen yet. */
static covey_status job_begin(covey_runtime *runtime, const shared_secret *secret,
                              const net_address *bind, const net_address *advertise,
                              local_job **begun)
{
    if (runtime->job || runtime->slots.used > 1)
        return fail(COVEY_INVALID, "a runtime joins a job once, before it spawns anything");
    if (runtime->transport.instance)
        return fail(COVEY_INVALID, "this runtime has a local transport, which no job could reach: "
                                   "call covey_runtime_join() before covey_transport_of()");
    local_job *job = job_create(runtime, bind);
    if (!job)
        return fail_no_memory();
    runtime->job = job;
    runtime->leave = job_leave;
    runtime->dispose = job_dispose;
    runtime->services[OPERATION_LOOKUP] = names_serve_lookup;
    runtime->services[OPERATION_PROGRAM] = program_serve;
    runtime->services[OPERATION_GROUP] = meetings_serve;
    runtime->services[OPERATION_MOVED] = mesh_serve_moved;
    network_events events = {job, relays_receive, on_lost, agent_child_unlinked};
    COVEY_TRY(network_create(runtime, secret, advertise, &events));
    job->net = runtime->network;
    *begun = job;
    return COVEY_OK;
}

/*
 * A proc that talks only to its agent never needs OpenSSL, so a proc leaves it to the first
 * handshake that does. The rest load it now: that reports its absence at once, and spares the loop
 * a wait for another thread's dlopen(). So does a Python proc, where an import can take a lease.
 */
static covey_status job_listen(local_job *job)
{
    if (!job->net->connections.agent.process || FOR_PYTHON)
        COVEY_TRY(libssl_load());
    net_address bind = job->bind;
    return network_listen(job->net, &bind);
}

covey_status job_join_as_agent(covey_runtime *runtime, const agent_options *options)
{
    local_job *job;
    COVEY_TRY(job_begin(runtime, &options->secret, &options->bind, &options->advertise, &job));
    runtime->services[OPERATION_LEASE] = hosts_serve_lease;
    runtime->services[OPERATION_SIGNAL] = signals_serve_in_agent;
    runtime->services[OPERATION_SIGNALLED] = signals_serve_report;
    job->leases->is_agent = true;
    liveness_join_job(&options->secret, NULL, false);
    COVEY_TRY(inspector_start(job, WIRE__SNAPSHOT__ROLE__AGENT, ""));
    COVEY_TRY(agent_create(job, true, options->output, options->output_arg));
    return job_listen(job);
}

covey_status job_join_as_visitor(covey_runtime *runtime, const shared_secret *secret)
{
    local_job *job;
    net_address loopback = address_loopback();
    COVEY_TRY(job_begin(runtime, secret, &loopback, &loopback, &job));
    return job_listen(job);
}

/* With no agents given, the controller is its own. */
static covey_status controller_start(local_job *job, Covey__Ref *const *agents, size_t count)
{
    covey_runtime *runtime = job->runtime;
    runtime->services[OPERATION_SETTINGS] = hosts_serve_settings;
    runtime->services[OPERATION_OFFER_HOST] = hosts_serve_offer;
    runtime->services[OPERATION_SIGNALLED] = signals_serve_report;
    COVEY_TRY(inspector_start(job, WIRE__SNAPSHOT__ROLE__CONTROLLER, ""));
    if (!count) {
        runtime->services[OPERATION_SIGNAL] = signals_serve_in_agent;
        COVEY_TRY(agent_create(job, !address_is_loopback(&job->net->address), NULL, NULL));
    }
    COVEY_TRY(job_listen(job));
    job->inspector->record = job_record_create(&job->net->secret, runtime->self);
    if (!count)
        return hosts_add(job, &runtime->self, 1, false);
    covey_ref *hosts = calloc(count, sizeof *hosts);
    if (!hosts)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        hosts[i] = covey_ref_from_message(agents[i]);
    covey_status status = hosts_add(job, hosts, (uint32_t)count, true);
    free(hosts);
    return status;
}

static covey_status proc_start(local_job *job, const Wire__Bootstrap *bootstrap)
{
    covey_runtime *runtime = job->runtime;
    covey_ref agent_root = covey_ref_from_message(bootstrap->agent);
    runtime->self.port = agent_root.port | PORT_OF_AGENT;
    runtime->services[OPERATION_SPAWN] = rank_spawn;
    runtime->services[OPERATION_TERMINATE] = signals_serve_in_proc;
    job->own_agent = agent_root.process;
    job->agent_pid = (pid_t)bootstrap->agent_pid;
    job->progress = progress_attach(job->agent_pid, bootstrap->progress_fd);
    job->procs = bootstrap->procs;
    job->rank = bootstrap->rank;
    if (bootstrap->pass.len == sizeof(local_pass)) {
        job->net->connections.agent.process = agent_root.process;
        memcpy(&job->net->connections.agent.pass, bootstrap->pass.data, sizeof(local_pass));
    }
    COVEY_TRY(inspector_start(job, WIRE__SNAPSHOT__ROLE__PROC, bootstrap->label));
    COVEY_TRY(hosts_add(job, &agent_root, 1, false));
    if (runtime->unhandled) /* under covey_main(): before any actor can be spawned here */
        COVEY_TRY(signals_catch(job));
    COVEY_TRY(job_listen(job));
    net_peer *agent_peer;
    COVEY_TRY(net_peer_get(job->net, &agent_root, &agent_peer));
    net_peer_release(agent_peer);
    return COVEY_OK;
}

static net_address bootstrap_address(ProtobufCBinaryData host, uint32_t port)
{
    net_address address = address_loopback();
    if (host.len == sizeof address.host)
        memcpy(address.host, host.data, host.len);
    address.port = (uint16_t)port;
    return address;
}

static covey_status join_by_bootstrap(covey_runtime *runtime, const Wire__Bootstrap *bootstrap)
{
    local_job *job;
    shared_secret secret;
    memcpy(secret.bytes, bootstrap->secret.data, SECRET_BYTES);
    net_address bind = bootstrap_address(bootstrap->bind_host, bootstrap->bind_port);
    net_address advertise =
        bootstrap->advertise_host.len ? bootstrap_address(bootstrap->advertise_host, 0) : bind;
    COVEY_TRY(job_begin(runtime, &secret, &bind, &advertise, &job));
    liveness_join_job(&secret, bootstrap->witness, false);
    if (bootstrap->process)
        runtime->self.process = bootstrap->process;
    return bootstrap->agent ? proc_start(job, bootstrap)
                            : controller_start(job, bootstrap->hosts, bootstrap->n_hosts);
}

static covey_status join_alone(covey_runtime *runtime, const covey_join_options *options)
{
    const char *address = options->address ? options->address : setting_text(SETTING_ADDRESS);
    const char *file =
        options->secret_file ? options->secret_file : setting_text(SETTING_SECRET_FILE);
    shared_secret secret;
    net_address bind = address_loopback();
    COVEY_TRY(*file ? secret_load(file, &secret) : secret_generate(&secret));
    if (*address)
        COVEY_TRY(address_parse(address, 0, &bind));
    net_address advertise = bind;
    if (address_is_any(&bind))
        COVEY_TRY(address_of_this_host(&advertise));
    local_job *job;
    COVEY_TRY(job_begin(runtime, &secret, &bind, &advertise, &job));
    liveness_join_job(&secret, NULL, true);
    return controller_start(job, NULL, 0);
}

covey_status covey_runtime_join(covey_runtime *runtime, const covey_join_options *given,
                                bool *is_proc)
{
    covey_join_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    arena memory = {0};
    const Wire__Bootstrap *bootstrap = NULL;
    covey_status status = bootstrap_take(&memory, &bootstrap);
    if (status == COVEY_OK)
        status = bootstrap ? join_by_bootstrap(runtime, bootstrap) : join_alone(runtime, &options);
    if (status == COVEY_OK && is_proc)
        *is_proc = bootstrap && bootstrap->agent;
    arena_clear(&memory);
    return status;
}
