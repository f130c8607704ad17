/*
 * `covey internal agent`: one host's agent for one job. It ends, and its procs with it, when the
 * controller lets go or is lost, when its standard input ends, or when its session does.
 */
#include "actors/job/job.h"
#include "base/clock.h"
#include "base/limits.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/dialer.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"
#include "launcher/support/session.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* torchrun's own, and those after it: below the range that the kernel gives to other sockets. */
#define FIRST_SPARE_PORT 29500
#define SPARE_PORTS 3000

#define WATCH_EVERY COVEY_MILLISECONDS(100)

typedef struct {
    arena memory;
    Wire__AgentSetup *setup;
    agent_options options;
    covey_runtime *runtime;
    conn_stream *session; /* NULL until there is one */
    int accepted;         /* an eventfd, written once `session` is set */
    pthread_mutex_t sending;
    _Atomic uint32_t left;
} job_agent;

/* ---- Setting up ---- */

static covey_status environment_apply(const Wire__AgentSetup *setup)
{
    for (size_t i = 0; i < setup->n_env; i++) {
        char *equals = strchr(setup->env[i], '=');
        if (!equals)
            continue;
        *equals = '\0';
        if (setenv(setup->env[i], equals + 1, true) != 0)
            return fail_errno(errno, "cannot set %s", setup->env[i]);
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
    return agent->setup->origin == WIRE__AGENT_SETUP__ORIGIN__SSH && connection &&
           sscanf(connection, "%*s %*s %55s", server) == 1 && !strchr(server, '%') &&
           address_parse(server, 0, address) == COVEY_OK && !address_is_loopback(address);
}

static covey_status address_discover(const job_agent *agent, ProtobufCBinaryData suggested,
                                     net_address *address)
{
    if (*setting_text(SETTING_INTERFACE))
        return interface_address(address);
    if (host_given(suggested, address))
        return COVEY_OK;
    if (agent->session)
        *address = session_local_address(agent->session);
    else if (!reached_by_ssh(agent, address))
        return address_of_this_host(address);
    return COVEY_OK;
}

static covey_status addresses_choose(job_agent *agent, const Wire__AgentSetup *from_launcher)
{
    net_address *bind = &agent->options.bind, *advertise = &agent->options.advertise;
    bool bound = host_given(agent->setup->bind_host, bind);
    if (!host_given(agent->setup->advertise_host, advertise)) {
        if (bound && !address_is_any(bind))
            *advertise = *bind;
        else
            COVEY_TRY(address_discover(agent, from_launcher->advertise_host, advertise));
    }
    advertise->port = 0;
    if (!bound)
        *bind = *advertise;
    return COVEY_OK;
}

static covey_status set_up(job_agent *agent)
{
    int64_t until = clock_after(setting_number(SETTING_START_TIMEOUT));
    COVEY_TRY(setup_read(STDIN_FILENO, until, &agent->memory, &agent->setup));
    if (agent->setup->secret.len != SECRET_BYTES)
        return fail(COVEY_CORRUPT, "the agent was given no secret");
    memcpy(agent->options.secret.bytes, agent->setup->secret.data, SECRET_BYTES);
    Wire__AgentSetup *from_launcher = agent->setup;
    if (agent->setup->origin == WIRE__AGENT_SETUP__ORIGIN__DAEMON) {
        fcntl(CHILD_EXTRA_FD, F_SETFD, FD_CLOEXEC);
        COVEY_TRY(conn_stream_create(CHILD_EXTRA_FD, &agent->session));
        COVEY_TRY(packet_receive(agent->session, &wire__agent_setup__descriptor,
                                 clock_after(session_patience()), &agent->memory, &from_launcher));
    }
    COVEY_TRY(environment_apply(from_launcher));
    return addresses_choose(agent, from_launcher);
}

/* ---- Waiting ---- */

/*
 * Waits for `fd`. Gives COVEY_STOPPED if standard input or the session ends first. A byte on
 * standard input is a draining daemon's: it stops only an agent that has no job yet.
 */
static covey_status await_fd(int fd, int session, bool idle, int64_t until)
{
    struct pollfd watched[] = {{fd, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}, {session, POLLIN, 0}};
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
            (watched[1].revents && (read(STDIN_FILENO, bytes, sizeof bytes) <= 0 || idle)))
            return fail(COVEY_STOPPED, "the agent was told to end");
    }
}

static covey_status await_future(const job_agent *agent, covey_future *future, bool idle)
{
    int fd;
    covey_status status = covey_future_fd(future, &fd);
    if (status == COVEY_OK) {
        status = await_fd(fd, agent->session ? agent->session->fd : -1, idle, COVEY_FOREVER);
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

static const char *first_set(const char *first, const char *second, const char *otherwise)
{
    return getenv(first) ? getenv(first) : second && getenv(second) ? getenv(second) : otherwise;
}

static covey_status announce(const job_agent *agent, uint16_t port)
{
    const char *index = "0", *count = "1";
    if (agent->setup->origin == WIRE__AGENT_SETUP__ORIGIN__SLURM) {
        index = first_set("SLURM_PROCID", NULL, index);
        count = first_set("SLURM_STEP_NUM_TASKS", NULL, count);
    } else if (agent->setup->origin == WIRE__AGENT_SETUP__ORIGIN__MPI) {
        index = first_set("OMPI_COMM_WORLD_RANK", "PMI_RANK", index);
        count = first_set("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", count);
    }
    char name[256] = "", where[ADDRESS_TEXT_BYTES];
    gethostname(name, sizeof name - 1);
    net_address address = agent->options.advertise;
    address.port = port;
    if (dprintf(STDOUT_FILENO, ANNOUNCEMENT "%s %s %s %s\n", index, count, *name ? name : "unnamed",
                address_format(&address, where)) < 0)
        return fail_errno(errno, "cannot answer the launcher");
    return COVEY_OK;
}

static covey_status session_accept(job_agent *agent)
{
    event_loop *loop;
    COVEY_TRY(loop_create("session", &loop));
    connect_options options = {loop, &agent->options.secret, PURPOSE_AGENT, on_accepted, agent};
    net_address address = agent->options.bind;
    net_listener *listener = NULL;
    int listening;
    agent->accepted = eventfd(0, EFD_CLOEXEC);
    covey_status status = agent->accepted < 0 ? fail_errno(errno, "cannot make an eventfd")
                                              : listen_socket_open(&address, &listening);
    if (status == COVEY_OK)
        status = listener_start(&options, listening, &listener);
    if (status == COVEY_OK)
        status = announce(agent, address.port);
    if (status == COVEY_OK)
        status = await_fd(agent->accepted, -1, false,
                          clock_after(setting_number(SETTING_START_TIMEOUT)));
    loop_stop(loop);
    listener_close(listener);
    loop_release(loop);
    if (agent->accepted >= 0)
        close(agent->accepted);
    return status;
}

/* Output waits for a slow terminal for as long as it takes. */
static void session_send(job_agent *agent, const Wire__AgentNews *news)
{
    pthread_mutex_lock(&agent->sending);
    (void)packet_send(agent->session, &news->base, COVEY_FOREVER);
    pthread_mutex_unlock(&agent->sending);
}

static void on_output(void *arg, const char *label, int stream, const char *text, size_t length)
{
    Wire__AgentNews__Output output = WIRE__AGENT_NEWS__OUTPUT__INIT;
    output.label = (char *)label;
    output.stream = stream;
    output.text = (ProtobufCBinaryData){length, (uint8_t *)text};
    Wire__AgentNews news = WIRE__AGENT_NEWS__INIT;
    news.output = &output;
    session_send(arg, &news);
}

/* It starts anywhere in the range, so that jobs that begin together seldom choose alike. */
static uint16_t spare_port(const job_agent *agent, uint64_t random)
{
    for (uint64_t tried = 0; tried < SPARE_PORTS; tried++) {
        net_address address = agent->options.bind;
        address.port = (uint16_t)(FIRST_SPARE_PORT + (random % SPARE_PORTS + tried) % SPARE_PORTS);
        int fd;
        if (listen_socket_open(&address, &fd) == COVEY_OK) {
            close(fd);
            return address.port;
        }
    }
    return FIRST_SPARE_PORT;
}

static void send_ready(job_agent *agent, covey_ref self)
{
    Covey__Ref root = COVEY__REF__INIT;
    covey_ref_to_message(self, &root);
    Wire__AgentNews__Ready ready = WIRE__AGENT_NEWS__READY__INIT;
    ready.root = &root;
    ready.spare_port = spare_port(agent, self.process);
    Wire__AgentNews news = WIRE__AGENT_NEWS__INIT;
    news.ready = &ready;
    session_send(agent, &news);
}

/* ---- The job ---- */

static covey_status offer_host(job_agent *agent, covey_ctx *root)
{
    COVEY_AUTO covey_future *connected =
        covey_connect(root, agent->setup->controller, COVEY_FOREVER);
    COVEY_TRY(await_future(agent, connected, true));
    covey_ref controller =
        covey_ref_from_message(COVEY_REPLY(connected, 0, Covey__Ref, covey__ref));
    COVEY_AUTO covey_future *offered = job_offer_host(root, controller, covey_self(root));
    COVEY_TRY(await_future(agent, offered, false));
    complain("joined the job at %s", agent->setup->controller);
    return COVEY_OK;
}

static covey_status join(job_agent *agent)
{
    COVEY_TRY(set_up(agent));
    bool joiner = agent->setup->origin == WIRE__AGENT_SETUP__ORIGIN__JOINER;
    if (!joiner && !agent->session)
        COVEY_TRY(session_accept(agent));
    if (!joiner)
        session_lease(agent->session);
    agent->options.output = joiner ? job_output_labelled : on_output;
    agent->options.output_arg = agent;
    COVEY_TRY(covey_runtime_create(NULL, &agent->runtime));
    COVEY_TRY(job_join_as_agent(agent->runtime, &agent->options));
    covey_ctx *root = covey_runtime_root(agent->runtime);
    if (joiner)
        return offer_host(agent, root);
    send_ready(agent, covey_self(root));
    return COVEY_OK;
}

static void report_failure(job_agent *agent)
{
    char cause[ERROR_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", covey_error());
    Wire__AgentNews news = WIRE__AGENT_NEWS__INIT;
    news.failure = cause;
    if (agent->session)
        session_send(agent, &news);
    else
        complain("%s", cause);
}

static void *watch_session(void *arg)
{
    job_agent *agent = arg;
    while (!agent->left && !session_is_cut(agent->session))
        futex_wait(&agent->left, false, clock_after(WATCH_EVERY));
    if (!agent->left)
        conn_stream_shutdown(agent->session, SHUT_RDWR);
    return NULL;
}

/* The destroy waits for the last output, which TCP would keep offering a lost host for minutes. */
static void leave(job_agent *agent)
{
    pthread_t watcher;
    bool watched =
        agent->session && thread_start("covey-session", watch_session, agent, &watcher) == COVEY_OK;
    covey_runtime_destroy(agent->runtime);
    agent->left = true;
    futex_wake(&agent->left, 1);
    if (watched)
        pthread_join(watcher, NULL);
}

/* EXIT_FAILURE is for what may pass if a joiner tries again. */
int job_agent_main(int argc, char **argv)
{
    (void)argc, (void)argv;
    job_agent agent = {.sending = PTHREAD_MUTEX_INITIALIZER};
    raise_descriptor_limit();
    covey_status status = join(&agent);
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
