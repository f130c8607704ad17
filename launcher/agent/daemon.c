/*
 * `covey agent`: a long-lived daemon that starts an agent process for each job. A launcher proves
 * the secret and sends an AgentStart; the answer is the new agent's announcement, as ssh would
 * bring it. All of the state belongs to the loop, while the main thread waits for signals.
 */
#include "base/clock.h"
#include "base/map.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/dialer.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"
#include "launcher/support/session.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define REJOIN_PAUSE COVEY_SECONDS(1)

static const char help[] =
    "Usage: covey agent [OPTION...]\n"
    "\n"
    "Serves this host to jobs that `covey run --agents` starts with the same secret. Whoever has\n"
    "the secret can run any command here. SIGTERM lets running jobs finish and takes no new ones;\n"
    "a second one, or SIGINT, ends them.\n"
    "\n"
    "  --secret-file FILE   the shared secret (default: COVEY_SECRET_FILE)\n"
    "  --bind ADDRESS       listen at HOST, HOST:PORT or [IPV6]:PORT (default: every address,\n"
    "                       port 7600); jobs listen at that host too, on ports of their own\n"
    "  --advertise HOST     the address that other hosts dial (default: the one a job came to)\n"
    "  --join ADDRESS       also offer this host to the job that listens at HOST:PORT, and to\n"
    "                       each later one there; its ranks' output is printed here\n"
    "  --once               serve one job, then exit\n"
    "  --no-drain           pass SIGTERM on to the jobs, whose ranks here then save and end\n";

typedef struct {
    const char *secret_file, *bind_text, *advertise_text, *join;
    bool once, passes_sigterm;

    shared_secret secret;
    net_address bind, advertise;
    int signals;
    struct signalfd_siginfo signal; /* the one that the loop is given */
    bool terminated;
    event_loop *loop;
    net_listener *listener; /* NULL once it drains */
    list_node jobs;
    id_map running; /* by their agents' pids */
    loop_timer rejoin;
    bool finished;
    int result;
} daemon_state;

/* It lasts until its launcher's connection is closed and its agent is reaped. */
typedef struct {
    list_node node;
    daemon_state *daemon;
    bool joiner, asked;
    packet_reader launcher;
    pid_t pid; /* 0 unless the agent runs */
    int input; /* the agent ends when this is closed; -1 then */
    reader output;
} served_job;

static served_job *job_create(daemon_state *self)
{
    served_job *job = malloc(sizeof *job);
    if (job) {
        *job = (served_job){.daemon = self, .input = -1};
        list_append(&self->jobs, &job->node);
    }
    return job;
}

static void job_close_input(served_job *job)
{
    if (job->input >= 0)
        close(job->input);
    job->input = -1;
}

static void job_destroy(served_job *job)
{
    packet_reader_close(&job->launcher);
    reader_close(&job->output);
    job_close_input(job);
    list_remove(&job->node);
    free(job);
}

static void job_answer(served_job *job, const char *line)
{
    Wire__AgentStarted answer = WIRE__AGENT_STARTED__INIT;
    answer.line = (char *)line;
    if (job->launcher.stream)
        (void)packet_send(job->launcher.stream, &answer.base, 0);
}

static void on_agent_output(reader *output, const char *line)
{
    job_answer(CONTAINER_OF(output, served_job, output), line);
}

/* Sets `*fd` to the end that the agent writes to. A joiner prints its ranks' output itself. */
static covey_status output_open(served_job *job, int *fd)
{
    int ends[2];
    if (job->joiner)
        return COVEY_OK;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(errno, "cannot make a pipe");
    *fd = ends[1];
    job->output.take = on_agent_output;
    return reader_open(&job->output, job->daemon->loop, ends[0]);
}

static covey_status agent_spawn(served_job *job, Wire__AgentStart start)
{
    daemon_state *self = job->daemon;
    start.origin =
        job->joiner ? WIRE__AGENT_START__ORIGIN__JOINER : WIRE__AGENT_START__ORIGIN__DAEMON;
    start.bind_host = (ProtobufCBinaryData){sizeof self->bind.host, self->bind.host};
    start.advertise_host = (ProtobufCBinaryData){
        self->advertise_text ? sizeof self->advertise.host : 0, self->advertise.host};

    int input[2];
    if (pipe2(input, O_CLOEXEC) != 0)
        return fail_errno(errno, "cannot make a pipe");
    job->input = input[1];
    char *command[] = {(char *)own_path(), "internal", "agent", NULL, NULL};
    child_options child = {
        .argv = command, .fds = {input[0]}, .detached = true, .death_signal = SIGKILL};
    covey_status status = write(job->input, self->secret.bytes, SECRET_BYTES) == SECRET_BYTES
                              ? agent_start_encode(&start, &command[3])
                              : fail_errno(errno, "cannot write to a pipe");
    if (status == COVEY_OK)
        status = output_open(job, &child.fds[STDOUT_FILENO]);
    if (status == COVEY_OK)
        status = child_spawn(&child, &job->pid);
    if (status == COVEY_OK &&
        (status = map_put(&self->running, (uint64_t)job->pid, job)) != COVEY_OK) {
        kill(job->pid, SIGKILL);
        job->pid = 0;
    }
    close(input[0]);
    if (child.fds[STDOUT_FILENO])
        close(child.fds[STDOUT_FILENO]);
    free(command[3]);
    return status;
}

/*
 * Stops taking jobs. A byte on a joiner's input ends it if it has no job; closing an agent's input
 * ends it anyway.
 */
static void drain(daemon_state *self, bool end_jobs)
{
    listener_close(self->listener);
    self->listener = NULL;
    (void)loop_timer_stop(self->loop, &self->rejoin);
    LIST_FOR_EACH (node, &self->jobs) {
        served_job *job = CONTAINER_OF(node, served_job, node);
        if (job->input >= 0 && (end_jobs || (job->joiner && write(job->input, "\n", 1) < 0)))
            job_close_input(job);
    }
}

/* ---- Launchers ---- */

static void on_request(packet_reader *launcher, const void *message)
{
    served_job *job = CONTAINER_OF(launcher, served_job, launcher);
    daemon_state *self = job->daemon;
    if (job->asked)
        return;
    job->asked = true;
    Wire__AgentStart start = *(const Wire__AgentStart *)message;
    net_address local = session_local_address(launcher->stream);
    if (!start.reached_at.len)
        start.reached_at = (ProtobufCBinaryData){sizeof local.host, local.host};
    covey_status status =
        self->listener ? agent_spawn(job, start) : fail(COVEY_STOPPED, "it takes no more jobs");
    char text[ERROR_MESSAGE_BYTES];
    if (status != COVEY_OK) {
        snprintf(text, sizeof text, FAILURE_ANNOUNCEMENT "- %s", covey_error());
        complain("refused a job: %s", covey_error());
        job_answer(job, text);
        return;
    }
    struct sockaddr_storage peer = {0};
    getpeername(launcher->stream->fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    net_address from = address_from_socket((struct sockaddr *)&peer);
    complain("agent %d serves a job from %s", job->pid, address_format(&from, text));
    if (self->once)
        drain(self, false);
}

/* A launcher holds this connection for as long as it wants the agent. */
static void on_launcher_gone(packet_reader *launcher, const char *fault)
{
    (void)fault;
    served_job *job = CONTAINER_OF(launcher, served_job, launcher);
    if (job->pid)
        job_close_input(job);
    else
        job_destroy(job);
}

static void on_accepted(void *arg, conn_stream *stream, covey_status status)
{
    (void)status;
    daemon_state *self = arg;
    served_job *job = job_create(self);
    if (!job) {
        conn_stream_close(stream);
        return;
    }
    session_lease(stream);
    job->launcher = (packet_reader){
        .type = &wire__agent_start__descriptor, .take = on_request, .ended = on_launcher_gone};
    if (packet_reader_open(&job->launcher, self->loop, stream) != COVEY_OK)
        job_destroy(job);
}

/* ---- Joining ---- */

static void on_rejoin(loop_timer *timer)
{
    daemon_state *self = CONTAINER_OF(timer, daemon_state, rejoin);
    Wire__AgentStart start = WIRE__AGENT_START__INIT;
    start.controller = (char *)self->join;
    served_job *job = job_create(self);
    if (job) {
        job->joiner = true;
        if (exit_status_of(agent_spawn(job, start)) == EXIT_SUCCESS)
            return;
        job_destroy(job);
    }
    loop_timer_start(self->loop, timer, clock_after(REJOIN_PAUSE));
}

static void joiner_ended(daemon_state *self, int wait_status)
{
    bool hopeless = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == EXIT_USAGE;
    if (hopeless)
        self->result = EXIT_FAILURE;
    if (hopeless || (self->once && wait_status == 0))
        drain(self, false);
    else if (self->listener)
        loop_timer_start(self->loop, &self->rejoin, clock_after(REJOIN_PAUSE));
}

/* ---- Signals ---- */

static void agent_ended(served_job *job, int wait_status)
{
    daemon_state *self = job->daemon;
    bool joiner = job->joiner;
    char ending[ENDING_BYTES];
    if (!joiner || WIFSIGNALED(wait_status))
        complain("agent %d %s", job->pid, ending_text(wait_status, ending));
    reader_drain(&job->output);
    job_destroy(job);
    if (joiner)
        joiner_ended(self, wait_status);
}

/* As a container's first process, it also inherits every orphan. */
static void reap(daemon_state *self)
{
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        served_job *job = map_remove(&self->running, (uint64_t)pid);
        if (job)
            agent_ended(job, wait_status);
    }
}

static void agents_signal(daemon_state *self, int signal)
{
    MAP_FOR_EACH (entry, &self->running)
        (void)kill((pid_t)entry->key, signal);
}

static void take_signal(void *arg)
{
    daemon_state *self = arg;
    uint32_t number = self->signal.ssi_signo;
    if (number == SIGCHLD || number == SIGPIPE) {
        reap(self);
    } else if (number == SIGUSR1 || number == SIGUSR2) {
        agents_signal(self, (int)number);
    } else {
        bool gently = number == SIGTERM && !self->terminated;
        self->terminated = true;
        drain(self, !gently);
        if (gently && self->passes_sigterm)
            agents_signal(self, SIGTERM);
        complain(!gently                ? "ending every job"
                 : self->passes_sigterm ? "ending every job once its ranks have saved"
                                        : "draining: running jobs may finish");
    }
    self->finished = !self->listener && !self->running.count;
}

/* A drain that no signal began leaves an agent running, so a signal always comes last. */
static void serve(daemon_state *self)
{
    while (!self->finished) {
        if (read(self->signals, &self->signal, sizeof self->signal) == sizeof self->signal)
            loop_call(self->loop, take_signal, self);
    }
}

/* "::" takes IPv4 too, but a kernel without IPv6 has no such address. */
static covey_status socket_open(daemon_state *self, int *fd)
{
    COVEY_TRY(address_parse(self->bind_text ? self->bind_text : "::", DAEMON_PORT, &self->bind));
    covey_status status = listen_socket_open(&self->bind, fd);
    if (status == COVEY_OK || self->bind_text)
        return status;
    COVEY_TRY(address_parse("0.0.0.0", DAEMON_PORT, &self->bind));
    return listen_socket_open(&self->bind, fd);
}

typedef struct {
    daemon_state *daemon;
    int fd;
    covey_status status;
} opening;

/* On the loop, so that `listener` is set before the first request looks at it. */
static void listen_begin(void *arg)
{
    opening *open = arg;
    daemon_state *self = open->daemon;
    connect_options options = {.loop = self->loop,
                               .secret = &self->secret,
                               .purpose = PURPOSE_AGENT,
                               .connected = on_accepted,
                               .arg = self};
    open->status = listener_start(&options, open->fd, &self->listener);
}

static covey_status daemon_open(daemon_state *self)
{
    COVEY_TRY(settings_check());
    COVEY_TRY(secret_load(self->secret_file, &self->secret));
    if (self->advertise_text)
        COVEY_TRY(address_parse(self->advertise_text, 0, &self->advertise));
    COVEY_TRY(signals_capture((int[]){SIGCHLD, SIGPIPE, SIGUSR1, SIGUSR2, 0}, &self->signals));
    COVEY_TRY(loop_create("daemon", &self->loop));
    opening open = {.daemon = self};
    COVEY_TRY(socket_open(self, &open.fd));
    loop_call(self->loop, listen_begin, &open);
    if (open.status != COVEY_OK)
        return fail_no_memory();
    char text[ADDRESS_TEXT_BYTES];
    complain("listening at %s", address_format(&self->bind, text));
    if (self->join)
        loop_timer_start(self->loop, &self->rejoin, 0);
    return COVEY_OK;
}

static covey_status take_option(void *arg, int option, const char *value)
{
    daemon_state *self = arg;
    if (option == 's')
        self->secret_file = value;
    else if (option == 'b')
        self->bind_text = value;
    else if (option == 'a')
        self->advertise_text = value;
    else if (option == 'j')
        self->join = value;
    else if (option == 'n')
        self->passes_sigterm = true;
    else
        self->once = true;
    return COVEY_OK;
}

int daemon_main(int argc, char **argv)
{
    static const struct option table[] = {
        {"secret-file", required_argument, NULL, 's'},
        {"bind", required_argument, NULL, 'b'},
        {"advertise", required_argument, NULL, 'a'},
        {"join", required_argument, NULL, 'j'},
        {"once", no_argument, NULL, 'o'},
        {"no-drain", no_argument, NULL, 'n'},
        {0},
    };
    daemon_state self = {.secret_file = setting_text(SETTING_SECRET_FILE)};
    int result =
        command_parse(&(command_syntax){{help}, NULL, table, take_option, &self, 0}, argc, argv);
    if (result != KEEP_GOING)
        return result;
    if (!*self.secret_file)
        return usage_error(argv[0], "give a --secret-file; make one with "
                                    "`(umask 077; head -c 32 /dev/urandom | base64 >FILE)`");
    list_init(&self.jobs);
    self.rejoin.fire = on_rejoin;
    result = exit_status_of(daemon_open(&self));
    if (result == EXIT_SUCCESS) {
        serve(&self);
        result = self.result;
    }
    if (self.loop) {
        loop_stop(self.loop);
        LIST_FOR_EACH (node, &self.jobs)
            job_destroy(CONTAINER_OF(node, served_job, node));
        map_clear(&self.running);
        loop_release(self.loop);
    }
    return result;
}
