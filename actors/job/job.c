/* Joining a job, as its controller, an agent, a proc or a visitor, and leaving it. */
#include "actors/job/job.h"

#include "actor/dedicated.h"
#include "actors/agent/agent.h"
#include "actors/cast/cast.h"
#include "actors/cast/relay.h"
#include "actors/inspect/inspect.h"
#include "actors/job/hosts.h"
#include "actors/job/service.h"
#include "actors/mesh/rank.h"
#include "actors/shape/bootstrap.h"
#include "base/settings.h"
#include "rdma/engine/owner.h"

#include <string.h>
#include <unistd.h>

covey_status job_of(covey_runtime *runtime, job **joined)
{
    *joined = runtime->job;
    return *joined && (*joined)->net
               ? COVEY_OK
               : fail(COVEY_INVALID, "the runtime has not joined a job: call covey_runtime_join()");
}

static void on_frame(void *arg, net_peer *from, const frame *content)
{
    relays_receive(arg, from, content);
}

static void on_lost(void *arg, net_peer *gone)
{
    job *within = arg;
    covey_runtime *runtime = within->runtime;
    relays_lose(within, gone);
    if (gone->root.process != within->own_agent || within->net->closed)
        return;
    (void)actor_halt(runtime, ROOT_ACTOR, true);
    if (runtime->unhandled && future_status(runtime->ended) == COVEY_PENDING) {
        (void)fail(COVEY_PEER_LOST, "this proc has lost its agent: %s",
                   gone->cause ? gone->cause : "");
        runtime->unhandled();
    }
}

static void on_leaving(void *arg)
{
    relays_close(arg);
}

static void do_nothing(void *arg)
{
    (void)arg;
}

static void job_leave(covey_runtime *runtime)
{
    job *within = runtime->job;
    if (within->agent)
        agent_halt(within->agent, COVEY_FOREVER);
    hosts_close(within);
    names_close(within);
    if (within->net) {
        /* The last actors' ends are tasks on the loop, and must be sent before the links close. */
        dedicated_reap(runtime, true);
        loop_call(within->loop, do_nothing, NULL);
        loop_call(within->loop, do_nothing, NULL);
        network_close(within->net);
        loop_call(within->loop, on_leaving, within);
    }
    agent_destroy(within->agent);
    pthread_mutex_lock(&within->transport_lock);
    covey_transport *transport = within->transport;
    within->transport = NULL;
    within->transport_closed = true;
    pthread_mutex_unlock(&within->transport_lock);
    if (transport)
        transport_forget_owners(transport);
    covey_transport_destroy(transport);
    inspector_finish(within->inspector);
}

static void job_dispose(covey_runtime *runtime)
{
    job *within = runtime->job;
    inspector_free(within->inspector);
    relays_free(within);
    network_free(within->net);
    map_clear(&within->members);
    pthread_mutex_destroy(&within->supervising);
    pthread_mutex_destroy(&within->transport_lock);
    free(within);
}

/* Gives the runtime a job and a network, which does not listen yet. */
static covey_status job_begin(covey_runtime *runtime, const shared_secret *secret,
                              const net_address *bind, const net_address *advertise, job **begun)
{
    if (runtime->job || runtime->slots.used > 1)
        return fail(COVEY_INVALID, "a runtime joins a job once, before it spawns anything");
    job *within = calloc(1, sizeof *within);
    if (!within)
        return fail_no_memory();
    within->runtime = runtime;
    within->loop = runtime->loop;
    within->bind = *bind;
    within->agent_pid = getpid();
    list_node *lists[] = {&within->host_waiters, &within->unsent,         &within->unqueued,
                          &within->open,         &within->names,          &within->lookups,
                          &within->supervisors,  &within->relays,         &within->kept_stops,
                          &within->idle_origins, &within->ended_residents};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        list_init(lists[i]);
    pthread_mutex_init(&within->supervising, NULL);
    pthread_mutex_init(&within->transport_lock, NULL);
    runtime->job = within;
    runtime->leave = job_leave;
    runtime->dispose = job_dispose;
    runtime->services[OPERATION_LOOKUP] = names_serve_lookup;
    network_events events = {within, on_frame, on_lost, agent_child_unlinked, cast_blocks};
    COVEY_TRY(network_create(runtime, secret, advertise, &events));
    within->net = runtime->network;
    *begun = within;
    return COVEY_OK;
}

static covey_status job_listen(job *within)
{
    net_address bind = within->bind;
    return network_listen(within->net, &bind);
}

covey_status job_join_as_agent(covey_runtime *runtime, const agent_options *options)
{
    job *within;
    COVEY_TRY(job_begin(runtime, &options->secret, &options->bind, &options->advertise, &within));
    runtime->services[OPERATION_LEASE] = hosts_serve_lease;
    COVEY_TRY(inspector_create(within, WIRE__SNAPSHOT__ROLE__AGENT, ""));
    COVEY_TRY(agent_create(within, options->output, options->output_arg));
    return job_listen(within);
}

covey_status job_join_as_visitor(covey_runtime *runtime, const shared_secret *secret)
{
    job *within;
    net_address loopback = address_loopback();
    COVEY_TRY(job_begin(runtime, secret, &loopback, &loopback, &within));
    return job_listen(within);
}

/* With no agents given, the controller is its own. */
static covey_status controller_start(job *within, Covey__Ref *const *agents, size_t count)
{
    covey_runtime *runtime = within->runtime;
    runtime->services[OPERATION_OFFER_HOST] = hosts_serve_offer;
    COVEY_TRY(inspector_create(within, WIRE__SNAPSHOT__ROLE__CONTROLLER, ""));
    if (!count)
        COVEY_TRY(agent_create(within, NULL, NULL));
    COVEY_TRY(job_listen(within));
    inspector_publish(within->inspector);
    if (!count)
        return hosts_add(within, &runtime->self, 1, false);
    covey_ref *hosts = calloc(count, sizeof *hosts);
    if (!hosts)
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        hosts[i] = covey_ref_from_message(agents[i]);
    covey_status status = hosts_add(within, hosts, (uint32_t)count, true);
    free(hosts);
    return status;
}

static covey_status proc_start(job *within, const Wire__Bootstrap *bootstrap)
{
    covey_runtime *runtime = within->runtime;
    covey_ref agent_root = covey_ref_from_message(bootstrap->agent);
    runtime->self.port = agent_root.port | PORT_OF_AGENT;
    runtime->services[OPERATION_SPAWN] = rank_spawn;
    within->own_agent = agent_root.process;
    within->agent_pid = (pid_t)bootstrap->agent_pid;
    within->procs = bootstrap->procs;
    within->rank = bootstrap->rank;
    COVEY_TRY(inspector_create(within, WIRE__SNAPSHOT__ROLE__PROC, bootstrap->label));
    COVEY_TRY(hosts_add(within, &agent_root, 1, false));
    COVEY_TRY(job_listen(within));
    net_peer *agent_peer;
    COVEY_TRY(net_peer_get(within->net, &agent_root, &agent_peer));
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
    job *within;
    shared_secret secret;
    memcpy(secret.bytes, bootstrap->secret.data, SECRET_BYTES);
    net_address bind = bootstrap_address(bootstrap->bind_host, bootstrap->bind_port);
    net_address advertise =
        bootstrap->advertise_host.len ? bootstrap_address(bootstrap->advertise_host, 0) : bind;
    COVEY_TRY(job_begin(runtime, &secret, &bind, &advertise, &within));
    if (bootstrap->process)
        runtime->self.process = bootstrap->process;
    return bootstrap->agent ? proc_start(within, bootstrap)
                            : controller_start(within, bootstrap->hosts, bootstrap->n_hosts);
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
    job *within;
    COVEY_TRY(job_begin(runtime, &secret, &bind, &advertise, &within));
    within->has_random_secret = !*file;
    return controller_start(within, NULL, 0);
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
