/*
 * `covey internal agent`: one host's agent for one job. It ends, and its procs with it, when the
 * controller lets go or is lost, or when its session ends. Except under srun and mpirun, which give
 * it none, it also ends with its standard input.
 */
#include "actors/agent/placement.h"
#include "actors/job/job.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/dialer.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"
#include "launcher/support/session.h"
#include "launcher/support/slurm.h"
#include "wire/job.pb-c.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#define WATCH_EVERY COVEY_MILLISECONDS(100)

typedef struct {
    arena memory;
    Wire__AgentStart *start;
    int input; /* standard input if that is watched, or -1 */
    bool has_secret;
    agent_options options;
    covey_runtime *runtime;
    conn_stream *session; /* NULL until there is one */
    int accepted;         /* an eventfd, written once `session` is set */
    int dismissed;        /* an eventfd, written when the session's input ends */
    event_loop *loop;     /* watches the session, once it is set up */
    loop_timer cut_check;
    bool leaving;
    pthread_mutex_t sending;
} job_agent;

/* ---- Setting up ---- */

static covey_status environment_apply(char **entries, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        char *equals = strchr(entries[i], '=');
        if (!equals)
            continue;
        *equals = '\0';
        if (setenv(entries[i], equals + 1, true) != 0)
            return fail_errno(errno, "cannot set %s", entries[i]);
    }
    /* It has no bootstrap, and the launcher has already warned of misspelt settings. */
    return setenv("COVEY_TICKET_FD", "-1", true) == 0 ? COVEY_OK : fail_no_memory();
}

static bool host_given(ProtobufCBinaryData given, net_address *address)
{
    if (given.len == sizeof address->host)
        memcpy(address->host, given.data, given.len);
    return given.len == sizeof address->host;
}

/* SSH_CONNECTION is "CLIENT PORT SERVER PORT". Loopback there means that a tunnel brought us. */
static bool reached_by_ssh(const job_agent *agent, net_address *address)
{
    const char *connection = getenv("SSH_CONNECTION");
    char server[ADDRESS_TEXT_BYTES];
    return agent->start->origin == WIRE__AGENT_START__ORIGIN__SSH && connection &&
           sscanf(connection, "%*s %*s %55s", server) == 1 && !strchr(server, '%') &&
           address_parse(server, 0, address) == COVEY_OK && !address_is_loopback(address);
}

static covey_status address_discover(const job_agent *agent, net_address *address)
{
    if (*setting_text(SETTING_INTERFACE))
        return interface_address(address);
    if (host_given(agent->start->reached_at, address) || reached_by_ssh(agent, address))
        return COVEY_OK;
    return address_of_this_host(address);
}

static covey_status addresses_choose(job_agent *agent)
{
    net_address *bind = &agent->options.bind, *advertise = &agent->options.advertise;
    bool bound = host_given(agent->start->bind_host, bind);
    if (!host_given(agent->start->advertise_host, advertise)) {
        if (bound && !address_is_any(bind))
            *advertise = *bind;
        else
            COVEY_TRY(address_discover(agent, advertise));
    }
    advertise->port = 0;
    if (!bound)
        *bind = *advertise;
    return COVEY_OK;
}

/* `covey agent` puts the secret in a pipe before it starts us. */
static covey_status secret_find(job_agent *agent)
{
    const Wire__AgentStart *start = agent->start;
    if (start->origin == WIRE__AGENT_START__ORIGIN__DAEMON ||
        start->origin == WIRE__AGENT_START__ORIGIN__JOINER) {
        if (read(STDIN_FILENO, agent->options.secret.bytes, SECRET_BYTES) != SECRET_BYTES)
            return fail(COVEY_CORRUPT, "the agent was given no secret");
    } else if (!*start->secret_file) {
        return COVEY_OK;
    } else if (secret_load(start->secret_file, &agent->options.secret) != COVEY_OK) {
        return fail(COVEY_INVALID, "%s; under srun and mpirun every host must have that file",
                    covey_error());
    }
    agent->has_secret = true;
    return COVEY_OK;
}

static covey_status start_apply(job_agent *agent)
{
    const Wire__AgentStart *start = agent->start;
    if (start->origin == WIRE__AGENT_START__ORIGIN__SLURM ||
        start->origin == WIRE__AGENT_START__ORIGIN__MPI)
        agent->input = -1;
    if (*start->step_name)
        step_hold(start->step_name);
    COVEY_TRY(environment_apply(start->settings, start->n_settings));
    COVEY_TRY(secret_find(agent));
    return addresses_choose(agent);
}

/* ---- Waiting ---- */

/*
 * Waits for `fd`. Gives COVEY_STOPPED if standard input or the session ends first. With `idle`, so
 * does a byte on standard input, by which a draining daemon stops a joiner that has no job.
 */
static covey_status await_fd(const job_agent *agent, int fd, bool idle, int64_t until)
{
    struct pollfd watched[] = {
        {fd, POLLIN, 0}, {agent->input, POLLIN, 0}, {agent->dismissed, POLLIN, 0}};
    for (;;) {
        int ready = poll(watched, 3, poll_timeout(until));
        char bytes[256];
        if (ready == 0)
            return fail(COVEY_DEADLINE, "the launcher did not connect to the agent in time");
        if (ready < 0 && errno != EINTR)
            return fail_errno(errno, "cannot wait");
        if (watched[0].revents)
            return COVEY_OK;
        if (watched[2].revents ||
            (watched[1].revents && (read(agent->input, bytes, sizeof bytes) <= 0 || idle)))
            return fail(COVEY_STOPPED, "the agent was told to end");
    }
}

static covey_status await_future(const job_agent *agent, covey_future *future, bool idle)
{
    int fd;
    covey_status status = covey_future_fd(future, &fd);
    if (status == COVEY_OK) {
        status = await_fd(agent, fd, idle, COVEY_FOREVER);
        close(fd);
    }
    return status == COVEY_OK ? covey_wait(future) : status;
}

/* ---- The session ---- */

static void on_accepted(void *arg, conn_stream *stream, covey_status status)
{
    (void)status;
    job_agent *agent = arg;
    if (agent->session) {
        conn_stream_close(stream);
        return;
    }
    agent->session = stream;
    eventfd_write(agent->accepted, 1);
}

static size_t number_in(const char *first, const char *second, size_t otherwise)
{
    const char *text = getenv(first) ? getenv(first) : second ? getenv(second) : NULL;
    return text ? strtoul(text, NULL, 10) : otherwise;
}

static void host_name(char name[256])
{
    if (gethostname(name, 256) != 0 || !*name)
        snprintf(name, 256, "unnamed");
}

static covey_status announce(const job_agent *agent, uint16_t port, const public_key *key)
{
    announcement said = {.count = 1, .key = *key};
    if (agent->start->origin == WIRE__AGENT_START__ORIGIN__SLURM) {
        said.index = agent->start->first_index + number_in("SLURM_PROCID", NULL, 0);
        said.count =
            agent->start->count ? agent->start->count : number_in("SLURM_STEP_NUM_TASKS", NULL, 1);
    } else if (agent->start->origin == WIRE__AGENT_START__ORIGIN__MPI) {
        said.index = number_in("OMPI_COMM_WORLD_RANK", "PMI_RANK", 0);
        said.count = number_in("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", 1);
    }
    host_name(said.host);
    size_t gpus = number_in("SLURM_GPUS_ON_NODE", NULL, agent->start->gpus);
    if (gpus < agent->start->gpus)
        complain("Slurm gave the step on %s only %zu of the job's %u GPUs there; ask for them with "
                 "--slurm=--gres=gpu:N",
                 said.host, gpus, agent->start->gpus);
    net_address address = agent->options.advertise;
    address.port = port;
    address_format(&address, said.address);
    return announcement_write(&said, STDOUT_FILENO);
}

static covey_status keys_make(const job_agent *agent, public_key *own, shared_secret *session_key)
{
    public_key launcher;
    if (agent->start->launcher_key.len != sizeof launcher)
        return fail(COVEY_CORRUPT, "the agent was not given the launcher's key");
    memcpy(&launcher, agent->start->launcher_key.data, sizeof launcher);
    key_pair keys;
    COVEY_TRY(key_pair_create(&keys));
    *own = keys.public;
    covey_status status = session_key_derive(
        &keys, &launcher, own, agent->has_secret ? &agent->options.secret : NULL, session_key);
    key_pair_clear(&keys);
    return status;
}

static covey_status session_accept(job_agent *agent)
{
    public_key own;
    shared_secret key;
    COVEY_TRY(keys_make(agent, &own, &key));
    event_loop *loop;
    COVEY_TRY(loop_create("session", &loop));
    connect_options options = session_options(loop, &key, on_accepted, agent);
    net_address address = agent->options.bind;
    net_listener *listener = NULL;
    int listening;
    agent->accepted = eventfd(0, EFD_CLOEXEC);
    covey_status status = agent->accepted < 0 ? fail_errno(errno, "cannot make an eventfd")
                                              : listen_socket_open(&address, &listening);
    if (status == COVEY_OK)
        status = listener_start(&options, listening, &listener);
    if (status == COVEY_OK)
        status = announce(agent, address.port, &own);
    if (status == COVEY_OK)
        status = await_fd(agent, agent->accepted, false,
                          clock_after(setting_number(SETTING_START_TIMEOUT)));
    loop_stop(loop);
    listener_close(listener);
    loop_release(loop);
    if (agent->accepted >= 0)
        close(agent->accepted);
    return status;
}

/* No other thread runs meanwhile, so it may change the environment. */
static covey_status setup_receive(job_agent *agent)
{
    Wire__AgentSetup *setup;
    covey_status status =
        packet_receive(agent->session, &wire__agent_setup__descriptor,
                       clock_after(setting_number(SETTING_START_TIMEOUT)), &agent->memory, &setup);
    if (status != COVEY_OK) /* a launcher that hangs up has given up the job */
        return status == COVEY_PEER_LOST ? COVEY_STOPPED : status;
    if (!agent->has_secret && setup->secret.len != SECRET_BYTES)
        return fail(COVEY_CORRUPT, "the agent was given no secret");
    if (!agent->has_secret)
        memcpy(agent->options.secret.bytes, setup->secret.data, SECRET_BYTES);
    return environment_apply(setup->env, setup->n_env);
}

/* The launcher sends nothing after the set-up, so this is the end of its input, or a fault. */
static void on_session_input(void *arg)
{
    job_agent *agent = arg;
    char byte;
    if (conn_stream_read(agent->session, &(struct iovec){&byte, 1}, 1, NULL) == -EAGAIN)
        return;
    conn_stream_stop_reading(agent->session);
    eventfd_write(agent->dismissed, 1);
}

/* The kernel sends no keepalive probes while data is unacknowledged, and retries for minutes. */
static void on_cut_check(loop_timer *timer)
{
    job_agent *agent = CONTAINER_OF(timer, job_agent, cut_check);
    bool leaving = agent->leaving;
    if (session_is_cut(agent->session,
                       leaving ? setting_number(SETTING_LEASE) : session_patience()))
        conn_stream_shutdown(agent->session, SHUT_RDWR);
    else
        loop_timer_start(agent->loop, timer,
                         clock_after(leaving ? WATCH_EVERY : session_patience() / 2));
}

static covey_status session_open(job_agent *agent)
{
    COVEY_TRY(session_accept(agent));
    COVEY_TRY(setup_receive(agent));
    session_lease(agent->session);
    if ((agent->dismissed = eventfd(0, EFD_CLOEXEC)) < 0)
        return fail_errno(errno, "cannot make an eventfd");
    COVEY_TRY(loop_create("session", &agent->loop));
    agent->cut_check.fire = on_cut_check;
    loop_timer_start(agent->loop, &agent->cut_check, 0);
    return conn_stream_watch(agent->session, agent->loop, on_session_input, NULL, agent);
}

/* Output waits for a slow terminal for as long as it takes. */
static void session_send(job_agent *agent, const Wire__AgentNews *news)
{
    pthread_mutex_lock(&agent->sending);
    (void)packet_send(agent->session, &news->base, COVEY_FOREVER);
    pthread_mutex_unlock(&agent->sending);
}

static void on_output(void *arg, const output_piece *piece)
{
    Wire__AgentNews__Output output = WIRE__AGENT_NEWS__OUTPUT__INIT;
    output.label = (char *)piece->label;
    output.stream = piece->stream;
    output.kind = piece->kind;
    output.text = (ProtobufCBinaryData){piece->length, (uint8_t *)piece->text};
    output.repeated_bytes = (uint32_t)piece->repeated;
    Wire__AgentNews news = WIRE__AGENT_NEWS__INIT;
    news.output = &output;
    session_send(arg, &news);
}

/* Containers share a boot, but not their namespaces. Two daemons of one machine are two hosts. */
static void machine_describe(const job_agent *agent, char text[MACHINE_BYTES])
{
    char boot[40] = "", name[256];
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file) {
        boot[fread(boot, 1, 36, file)] = '\0';
        fclose(file);
    }
    struct stat network = {0}, processes = {0};
    stat("/proc/self/ns/net", &network);
    stat("/proc/self/ns/pid", &processes);
    host_name(name);
    snprintf(text, MACHINE_BYTES, "%s %lu %lu %d %s", boot, network.st_ino, processes.st_ino,
             agent->start->origin == WIRE__AGENT_START__ORIGIN__DAEMON ? getppid() : 0, name);
}

static void send_ready(job_agent *agent, covey_ref self)
{
    Covey__Ref root = COVEY__REF__INIT;
    covey_ref_to_message(self, &root);
    Wire__AgentNews__Ready ready = WIRE__AGENT_NEWS__READY__INIT;
    char machine[MACHINE_BYTES];
    machine_describe(agent, machine);
    ready.machine = machine;
    ready.root = &root;
    ready.gpus = placement_gpu_count();
    ready.cpus = thread_cpu_count();
    ready.spare_port = port_find_spare(agent->options.bind);
    Wire__AgentNews news = WIRE__AGENT_NEWS__INIT;
    news.ready = &ready;
    session_send(agent, &news);
}

/* ---- The job ---- */

static covey_status controller_find(job_agent *agent, covey_ctx *root, covey_ref *controller)
{
    COVEY_AUTO covey_future *connected =
        covey_connect(root, agent->start->controller, COVEY_FOREVER);
    COVEY_TRY(await_future(agent, connected, true));
    *controller = covey_ref_from_message(COVEY_REPLY(connected, 0, Covey__Ref, covey__ref));
    return COVEY_OK;
}

static covey_status settings_ask(job_agent *agent, covey_runtime *visitor, Wire__Settings *copy)
{
    COVEY_TRY(job_join_as_visitor(visitor, &agent->options.secret));
    covey_ctx *root = covey_runtime_root(visitor);
    covey_ref controller;
    COVEY_TRY(controller_find(agent, root, &controller));
    COVEY_AUTO covey_future *asked = job_ask_settings(root, controller);
    COVEY_TRY(await_future(agent, asked, true));
    const Wire__Settings *got = COVEY_REPLY(asked, 0, Wire__Settings, wire__settings);
    if (!got)
        return COVEY_CORRUPT;
    copy->entries = arena_alloc(&agent->memory, (got->n_entries + 1) * sizeof *copy->entries);
    for (size_t i = 0; copy->entries && i < got->n_entries; i++) {
        size_t bytes = strlen(got->entries[i]) + 1;
        if (!(copy->entries[i] = arena_alloc(&agent->memory, bytes)))
            return fail_no_memory();
        memcpy(copy->entries[copy->n_entries++], got->entries[i], bytes);
    }
    return copy->entries ? COVEY_OK : fail_no_memory();
}

/*
 * A joiner has no launcher to give it the job's lease, ports and so on. A runtime reads those when
 * it is made, so it asks the controller from one that it then throws away.
 */
static covey_status settings_adopt(job_agent *agent)
{
    covey_runtime *visitor;
    Wire__Settings settings = WIRE__SETTINGS__INIT;
    COVEY_TRY(covey_runtime_create(NULL, &visitor));
    covey_status status = settings_ask(agent, visitor, &settings);
    char cause[ERROR_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", covey_error());
    covey_runtime_destroy(visitor);
    return status == COVEY_OK ? environment_apply(settings.entries, settings.n_entries)
                              : fail(status, "%s", cause);
}

static covey_status offer_host(job_agent *agent, covey_ctx *root)
{
    covey_ref controller;
    COVEY_TRY(controller_find(agent, root, &controller));
    COVEY_AUTO covey_future *offered = job_offer_host(root, controller, covey_self(root));
    COVEY_TRY(await_future(agent, offered, false));
    complain("joined the job at %s", agent->start->controller);
    return COVEY_OK;
}

static void warnings_mask(int how)
{
    sigset_t warnings;
    sigemptyset(&warnings);
    sigaddset(&warnings, SIGUSR1);
    sigaddset(&warnings, SIGUSR2);
    pthread_sigmask(how, &warnings, NULL);
}

static covey_status join(job_agent *agent, const char *word)
{
    warnings_mask(SIG_BLOCK); /* until they are caught, one would end this process */
    COVEY_TRY(agent_start_decode(word, &agent->memory, &agent->start));
    COVEY_TRY(start_apply(agent));
    bool joiner = agent->start->origin == WIRE__AGENT_START__ORIGIN__JOINER;
    COVEY_TRY(joiner ? settings_adopt(agent) : session_open(agent));
    agent->options.output = joiner ? NULL : on_output;
    agent->options.output_arg = agent;
    COVEY_TRY(covey_runtime_create(NULL, &agent->runtime));
    COVEY_TRY(job_join_as_agent(agent->runtime, &agent->options));
    covey_ctx *root = covey_runtime_root(agent->runtime);
    COVEY_TRY(covey_catch_signals(root, NULL, NULL));
    warnings_mask(SIG_UNBLOCK);
    if (joiner)
        return offer_host(agent, root);
    send_ready(agent, covey_self(root));
    return COVEY_OK;
}

static void report_failure(job_agent *agent)
{
    char cause[ERROR_MESSAGE_BYTES], name[256];
    snprintf(cause, sizeof cause, "%s", covey_error());
    Wire__AgentNews news = WIRE__AGENT_NEWS__INIT;
    news.failure = cause;
    host_name(name);
    if (agent->session)
        session_send(agent, &news);
    else if (!agent->start || agent->start->origin == WIRE__AGENT_START__ORIGIN__JOINER)
        complain("%s", cause);
    else
        dprintf(STDOUT_FILENO, FAILURE_ANNOUNCEMENT "%s %s\n", name, cause);
}

static void hurry_cut_check(void *arg)
{
    job_agent *agent = arg;
    agent->leaving = true;
    loop_timer_start(agent->loop, &agent->cut_check, 0);
}

/* The destroy waits for the last output, which TCP would keep offering a lost host for minutes. */
static void leave(job_agent *agent)
{
    if (agent->loop)
        loop_call(agent->loop, hurry_cut_check, agent);
    covey_runtime_destroy(agent->runtime);
    if (!agent->loop)
        return;
    loop_stop(agent->loop);
    (void)loop_timer_stop(agent->loop, &agent->cut_check);
    conn_stream_unwatch(agent->session);
    loop_release(agent->loop);
}

/* EXIT_FAILURE is for what may pass if a joiner tries again. */
int job_agent_main(int argc, char **argv)
{
    if (argc != 2)
        return usage_error("run", "this is for `covey run` to start");
    job_agent agent = {
        .input = STDIN_FILENO, .dismissed = -1, .sending = PTHREAD_MUTEX_INITIALIZER};
    raise_descriptor_limit();
    covey_status status = join(&agent, argv[1]);
    if (status == COVEY_OK) {
        COVEY_AUTO covey_future *ended = covey_runtime_ended(agent.runtime);
        await_future(&agent, ended, false);
    } else if (status != COVEY_STOPPED) {
        report_failure(&agent);
    }
    leave(&agent);
    if (agent.session) /* the launcher takes its close for this process's exit */
        (void)conn_stream_detach(agent.session);
    arena_clear(&agent.memory);
    if (status == COVEY_OK || status == COVEY_STOPPED)
        return EXIT_SUCCESS;
    return status == COVEY_PEER_LOST || status == COVEY_NOT_FOUND ? EXIT_FAILURE : EXIT_USAGE;
}
