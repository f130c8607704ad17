/* `covey agent`: a long-lived daemon that starts an agent process for each job. */
#include "base/clock.h"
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
    "  --once               serve one job, then exit\n";

typedef struct {
    list_node node;
    pid_t pid;
    int input;
    bool joiner;
} served_job;

typedef struct {
    const char *secret_file, *bind_text, *advertise_text, *join;
    bool once;

    shared_secret secret;
    net_address bind, advertise;
    int signals;
    int arrivals[2]; /* a pipe that carries the numbers of accepted sockets from the loop */
    event_loop *loop;
    net_listener *listener; /* NULL once it drains */
    list_node jobs;
    int64_t rejoin_at;
    int result;
} daemon_state;

static covey_status job_start(daemon_state *self, int session)
{
    Wire__AgentSetup setup = WIRE__AGENT_SETUP__INIT;
    setup.secret = (ProtobufCBinaryData){SECRET_BYTES, self->secret.bytes};
    setup.bind_host = (ProtobufCBinaryData){sizeof self->bind.host, self->bind.host};
    if (self->advertise_text)
        setup.advertise_host =
            (ProtobufCBinaryData){sizeof self->advertise.host, self->advertise.host};
    setup.origin = session ? WIRE__AGENT_SETUP__ORIGIN__DAEMON : WIRE__AGENT_SETUP__ORIGIN__JOINER;
    if (!session)
        setup.controller = (char *)self->join;

    int input[2];
    COVEY_TRY(setup_pipe(&setup, input));
    char *command[] = {(char *)own_path(), "internal", "agent", NULL};
    child_options child = {.argv = command,
                           .fds = {input[0], [CHILD_EXTRA_FD] = session},
                           .detached = true,
                           .death_signal = SIGKILL};
    served_job *job = malloc(sizeof *job);
    covey_status status = job ? child_spawn(&child, &job->pid) : fail_no_memory();
    close(input[0]);
    if (status != COVEY_OK) {
        close(input[1]);
        free(job);
        return status;
    }
    job->input = input[1];
    job->joiner = !session;
    list_append(&self->jobs, &job->node);
    return COVEY_OK;
}

static void close_listener(void *arg)
{
    daemon_state *self = arg;
    listener_close(self->listener);
    self->listener = NULL;
}

/*
 * Stops taking jobs. A byte on an agent's input ends it if it has no job; closing the input ends it
 * anyway.
 */
static void drain(daemon_state *self, bool end_jobs)
{
    loop_call(self->loop, close_listener, self);
    self->rejoin_at = COVEY_FOREVER;
    LIST_FOR_EACH (node, &self->jobs) {
        served_job *job = CONTAINER_OF(node, served_job, node);
        if (job->input >= 0 && (end_jobs || (job->joiner && write(job->input, "\n", 1) < 0))) {
            close(job->input);
            job->input = -1;
        }
    }
}

static void joiner_ended(daemon_state *self, int wait_status)
{
    bool hopeless = WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == EXIT_USAGE;
    if (hopeless)
        self->result = EXIT_FAILURE;
    if (hopeless || (self->once && wait_status == 0))
        drain(self, false);
    else if (self->listener)
        self->rejoin_at = clock_after(REJOIN_PAUSE);
}

/* As a container's first process, it also inherits every orphan. */
static void reap(daemon_state *self)
{
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        LIST_FOR_EACH (node, &self->jobs) {
            served_job *job = CONTAINER_OF(node, served_job, node);
            if (job->pid != pid)
                continue;
            char ending[ENDING_BYTES];
            if (!job->joiner || WIFSIGNALED(wait_status))
                complain("agent %d %s", pid, ending_text(wait_status, ending));
            list_remove(node);
            if (job->joiner)
                joiner_ended(self, wait_status);
            if (job->input >= 0)
                close(job->input);
            free(job);
        }
    }
}

static void take_signal(daemon_state *self, bool *terminated)
{
    struct signalfd_siginfo got;
    if (read(self->signals, &got, sizeof got) != sizeof got || got.ssi_signo == SIGCHLD ||
        got.ssi_signo == SIGPIPE) {
        reap(self);
        return;
    }
    bool gently = got.ssi_signo == SIGTERM && !*terminated;
    *terminated = true;
    drain(self, !gently);
    complain(gently ? "draining: running jobs may finish" : "ending every job");
}

static void take_arrival(daemon_state *self)
{
    int fd;
    if (read(self->arrivals[0], &fd, sizeof fd) != sizeof fd)
        return;
    struct sockaddr_storage peer = {0};
    getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    net_address from = address_from_socket((struct sockaddr *)&peer);
    char text[ADDRESS_TEXT_BYTES];
    if (self->listener && exit_status_of(job_start(self, fd)) == EXIT_SUCCESS) {
        complain("agent %d serves a job from %s",
                 CONTAINER_OF(self->jobs.previous, served_job, node)->pid,
                 address_format(&from, text));
        if (self->once)
            drain(self, false);
    }
    close(fd);
}

static void serve(daemon_state *self)
{
    bool terminated = false;
    while (self->listener || !list_empty(&self->jobs)) {
        if (clock_now() >= self->rejoin_at) {
            bool started = exit_status_of(job_start(self, 0)) == EXIT_SUCCESS;
            self->rejoin_at = started ? COVEY_FOREVER : clock_after(REJOIN_PAUSE);
        }
        struct pollfd watched[] = {{self->signals, POLLIN, 0}, {self->arrivals[0], POLLIN, 0}};
        poll(watched, 2, poll_timeout(self->rejoin_at));
        if (watched[0].revents)
            take_signal(self, &terminated);
        if (watched[1].revents)
            take_arrival(self);
    }
}

static void on_accepted(void *arg, conn_stream *stream, covey_status status)
{
    (void)status;
    daemon_state *self = arg;
    int fd = conn_stream_detach(stream); /* the job's agent inherits it */

    if (write(self->arrivals[1], &fd, sizeof fd) != sizeof fd)
        close(fd);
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

static covey_status daemon_open(daemon_state *self)
{
    COVEY_TRY(settings_check());
    COVEY_TRY(secret_load(self->secret_file, &self->secret));
    if (self->advertise_text)
        COVEY_TRY(address_parse(self->advertise_text, 0, &self->advertise));
    COVEY_TRY(signals_capture((int[]){SIGCHLD, SIGPIPE, 0}, &self->signals));
    if (pipe2(self->arrivals, O_CLOEXEC | O_NONBLOCK) != 0)
        return fail_errno(errno, "cannot make a pipe");
    COVEY_TRY(loop_create("daemon", &self->loop));
    int fd;
    COVEY_TRY(socket_open(self, &fd));
    connect_options options = {self->loop, &self->secret, PURPOSE_AGENT, on_accepted, self};
    COVEY_TRY(listener_start(&options, fd, &self->listener));
    char text[ADDRESS_TEXT_BYTES];
    complain("listening at %s", address_format(&self->bind, text));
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
    self.rejoin_at = self.join ? 0 : COVEY_FOREVER;
    self.result = exit_status_of(daemon_open(&self));
    if (self.result == EXIT_SUCCESS)
        serve(&self);
    if (self.loop) {
        loop_stop(self.loop);
        loop_release(self.loop);
    }
    return self.result;
}
