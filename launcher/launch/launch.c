/* The main thread waits for signals and children. Sessions and their output are on the loop. */
#include "launcher/launch/launch.h"

#include "actors/inspect/record.h"
#include "actors/job/job.h"
#include "base/old_libc.h"
#include "base/process_exit.h"
#include "base/process_status.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/witness.h"
#include "launcher/inspect/timeline.h"
#include "launcher/launch/fleet.h"
#include "launcher/support/child.h"
#include "launcher/support/cli.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    fleet_context context;
    shared_secret secret;
    output_sink output;
    int signals;
    int interrupt; /* the signal that cut a wait short */
    fleet *agents;
    timeline *trace;
    uint64_t controller;      /* its process id */
    witness_port *witness;    /* the controller's */
    event_loop *witness_loop; /* apart, since a slow reader of the output blocks the other */
} launch_state;

/* ---- What the agents get. Procs get the rest from whoever spawns them. ---- */

static bool is_shared(const launch_options *options, const char *entry)
{
    size_t length = strcspn(entry, "=");
    for (size_t i = 0; i < options->shared.count; i++) {
        const char *name = options->shared.items[i];
        if (strlen(name) == length && strncmp(entry, name, length) == 0)
            return true;
    }
    return setting_is_shared(entry);
}

static covey_status environment_collect(fleet_context *context)
{
    size_t count = 0, bytes = 0;
    while (environ[count])
        count++;
    if (!(context->env = calloc(count + 1, sizeof *context->env)))
        return fail_no_memory();
    for (char **entry = environ; *entry; entry++) {
        if (is_shared(context->options, *entry)) {
            context->env[context->env_count++] = *entry;
            bytes += strlen(*entry);
        }
    }
    if (bytes > (size_t)setting_number(SETTING_LAUNCH_ENV_BYTES))
        return fail(COVEY_LIMIT, "the variables for the hosts take %zu bytes; the limit is %s",
                    bytes, setting_text(SETTING_LAUNCH_ENV_BYTES));
    return COVEY_OK;
}

/* ---- The controller ---- */

/* Where the agents can reach this host: by default, the address that their sessions come from. */
static covey_status own_address(const fleet *agents, net_address *address)
{
    if (*setting_text(SETTING_ADDRESS))
        return address_parse(setting_text(SETTING_ADDRESS), 0, address);
    *address = fleet_agent_at(agents, 0).reached_from;
    for (size_t i = 1; i < fleet_size(agents) && address_is_loopback(address); i++)
        *address = fleet_agent_at(agents, i).reached_from;
    address->port = 0;
    return COVEY_OK;
}

static covey_status bootstrap_make(launch_state *job, net_address bind, net_address advertise,
                                   int *fd)
{
    net_address listening = bind, witness_at = advertise;
    listening.port = 0;
    COVEY_TRY(random_id(&job->controller));
    COVEY_TRY(loop_create("witness", &job->witness_loop));
    COVEY_TRY(witness_start(job->witness_loop, &job->secret, &listening, &job->witness));
    witness_at.port = listening.port;
    Wire__Address witness_message = witness_address_message(&witness_at);
    size_t count = fleet_size(job->agents);
    Covey__Ref *refs = calloc(count, sizeof *refs), **hosts = calloc(count, sizeof *hosts);
    covey_status status = refs && hosts ? COVEY_OK : fail_no_memory();
    for (size_t i = 0; status == COVEY_OK && i < count; i++) {
        covey__ref__init(hosts[i] = &refs[i]);
        covey_ref_to_message(fleet_agent_at(job->agents, i).root, hosts[i]);
    }
    Wire__Bootstrap bootstrap = WIRE__BOOTSTRAP__INIT;
    bootstrap.secret = (ProtobufCBinaryData){SECRET_BYTES, job->secret.bytes};
    bootstrap.bind_host = (ProtobufCBinaryData){sizeof bind.host, bind.host};
    bootstrap.bind_port = bind.port;
    bootstrap.advertise_host = (ProtobufCBinaryData){sizeof advertise.host, advertise.host};
    bootstrap.process = job->controller;
    bootstrap.witness = &witness_message;
    bootstrap.hosts = hosts;
    bootstrap.n_hosts = count;
    if (status == COVEY_OK)
        status = bootstrap_write(&bootstrap, fd);
    free(refs);
    free(hosts);
    return status;
}

static covey_status variable_set(const char *name, long number)
{
    char text[24];
    snprintf(text, sizeof text, "%ld", number);
    return setenv(name, text, true) == 0 ? COVEY_OK : fail_no_memory();
}

/* Makes the bootstrap and the environment that the controller inherits. */
static covey_status controller_prepare(launch_state *job, int *bootstrap)
{
    net_address bind, advertise;
    COVEY_TRY(own_address(job->agents, &bind));
    advertise = bind;
    if (address_is_any(&bind))
        advertise = fleet_agent_at(job->agents, 0).reached_from;
    if (job->trace)
        COVEY_TRY(timeline_listen(job->trace, job->context.loop, &job->secret, bind, advertise));
    const launch_options *options = job->context.options;
    if (options->hosts_ready)
        COVEY_TRY(options->hosts_ready(options->hosts_ready_arg, job->agents));
    COVEY_TRY(bootstrap_make(job, bind, advertise, bootstrap));
    return variable_set("COVEY_TICKET_FD", *bootstrap);
}

static bool is_stop_signal(int signal)
{
    return signal == SIGTERM || signal == SIGINT || signal == SIGHUP;
}

/* The process that has joined as the controller, perhaps inside a script or a debugger; or 0. */
static pid_t controller_find(const launch_state *job)
{
    running_job *jobs;
    size_t count = 0;
    pid_t pid = 0;
    if (job_records_list(&jobs, &count) != COVEY_OK)
        return 0;
    for (size_t i = 0; i < count; i++)
        pid = jobs[i].controller.process == job->controller ? jobs[i].pid : pid;
    free(jobs);
    return pid;
}

static void signal_pass_on(pid_t pid, const struct signalfd_siginfo *got, int first_stop)
{
    int signal = (int)got->ssi_signo;
    if (signal == SIGPIPE) {
        /*
         * A closed pipe stops the job, and a flood of output after that kills it. But Ctrl-C also
         * ends a `| tee`, which must not count as a second signal.
         */
        if (!first_stop || first_stop == SIGPIPE)
            kill(pid, first_stop ? SIGKILL : SIGTERM);
    } else if (signal == SIGUSR1 || signal == SIGUSR2) {
        if (process_takes_signal(pid, signal))
            kill(pid, signal);
    } else if (signal != SIGINT || got->ssi_code != SI_KERNEL) { /* a terminal's reached it too */
        kill(pid, signal);
    }
}

static int controller_wait(launch_state *job, pid_t child, const char *program)
{
    int wait_status = 0, first_stop = 0;
    pid_t inner = 0; /* the controller, if it may outlive the script that started it */
    for (bool ended = false;;) {
        ended = ended || waitpid(child, &wait_status, WNOHANG) != 0;
        if (ended && !(WIFSIGNALED(wait_status) && is_stop_signal(WTERMSIG(wait_status)) &&
                       (inner = controller_find(job))))
            break;
        struct signalfd_siginfo got;
        if (poll(&(struct pollfd){job->signals, POLLIN, 0}, 1, ended ? 50 : -1) <= 0 ||
            read(job->signals, &got, sizeof got) != sizeof got || got.ssi_signo == SIGCHLD) {
            if (ended && !first_stop) /* the script alone may have been signalled */
                kill(inner, first_stop = SIGTERM);
            continue;
        }
        pid_t pid = controller_find(job);
        if (pid || !ended)
            signal_pass_on(pid ? pid : child, &got, first_stop);
        if (!first_stop && (got.ssi_signo == SIGPIPE || is_stop_signal((int)got.ssi_signo)))
            first_stop = (int)got.ssi_signo;
    }
    if (!WIFSIGNALED(wait_status))
        return WEXITSTATUS(wait_status);
    if (first_stop == SIGPIPE || WTERMSIG(wait_status) == SIGPIPE)
        return EXIT_SIGNALLED + SIGPIPE;
    char ending[ENDING_BYTES];
    complain("%s %s", program, ending_text(wait_status, ending));
    return EXIT_SIGNALLED + WTERMSIG(wait_status);
}

static int controller_run(launch_state *job, char *const *command)
{
    child_options child = {.argv = command, .death_signal = SIGKILL};
    covey_status status = controller_prepare(job, &child.keep);
    if (status != COVEY_OK)
        return exit_status_of(status);
    pid_t pid;
    status = child_spawn(&child, &pid);
    close(child.keep);
    return status == COVEY_OK ? controller_wait(job, pid, command[0]) : cannot_run_status(status);
}

/* ---- The job ---- */

/*
 * Waits for the future, unless a signal asks for a stop first. If one has ended the job already, it
 * also gives up a reader of the output that is stuck.
 */
static covey_status await(launch_state *job, covey_future *future)
{
    struct pollfd watched[2] = {{job->signals, POLLIN, 0}, {-1, POLLIN, 0}};
    COVEY_TRY(covey_future_fd(future, &watched[1].fd));
    struct signalfd_siginfo got = {.ssi_signo = SIGCHLD};
    while (got.ssi_signo == SIGCHLD && !watched[1].revents) {
        if (job->interrupt && sink_give_up(&job->output))
            return fail(COVEY_CANCELLED, "nothing reads the output");
        if (poll(watched, 2, job->interrupt ? 100 : -1) > 0 && watched[0].revents &&
            (read(job->signals, &got, sizeof got) != sizeof got || got.ssi_signo == SIGPIPE ||
             got.ssi_signo == SIGUSR1 || got.ssi_signo == SIGUSR2)) /* there are no ranks to warn */
            got.ssi_signo = SIGCHLD;
    }
    close(watched[1].fd);
    if (got.ssi_signo == SIGCHLD)
        return covey_wait(future);
    job->interrupt = (int)got.ssi_signo;
    return fail(COVEY_CANCELLED, "stopped by SIG%s", signal_name(job->interrupt));
}

static covey_status job_begin(launch_state *job)
{
    const launch_options *options = job->context.options;
    COVEY_TRY(settings_check());
    COVEY_TRY(options->secret_file ? secret_load(options->secret_file, &job->secret)
                                   : secret_generate(&job->secret));
    COVEY_TRY(sink_open(&job->output, options->output_directory, options->router));
    if (options->trace_file)
        COVEY_TRY(timeline_create(options->trace_file, &job->trace));
    COVEY_TRY(environment_collect(&job->context));
    COVEY_TRY(signals_capture((int[]){SIGCHLD, SIGPIPE, SIGUSR1, SIGUSR2, 0}, &job->signals));
    COVEY_TRY(loop_create("launcher", &job->context.loop));
    return fleet_start(&job->context, &job->agents);
}

static int job_run(launch_state *job, char *const *command)
{
    covey_status status = await(job, fleet_ready(job->agents));
    char cause[ERROR_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", status == COVEY_OK ? "" : covey_error());
    int result = status == COVEY_OK ? controller_run(job, command)
                 : job->interrupt   ? EXIT_SIGNALLED + job->interrupt
                                    : EXIT_FAILURE;

    if (is_stop_signal(result - EXIT_SIGNALLED))
        job->interrupt = result - EXIT_SIGNALLED;

    /* The loop may be stuck behind a full pipe. Agents end all the same when we have gone. */
    if (await(job, fleet_finish(job->agents)) == COVEY_CANCELLED)
        process_exit_now(EXIT_SIGNALLED + job->interrupt);

    /* Last, so that it comes after what the host itself had to say. */
    if (*cause)
        complain("%s", cause);
    return result;
}

int launch(const launch_options *options, char *const *command)
{
    covey_status status = program_check(command[0]);
    if (status != COVEY_OK)
        return cannot_run_status(status);
    launch_options placed = launch_options_placed(options);
    if (placed.slurm.stands_by)
        return exit_status_of(step_stand_by(placed.slurm.step_name));
    launch_state job = {
        .context = {.options = &placed, .secret = &job.secret, .output = &job.output}};
    status = job_begin(&job);
    int result = status == COVEY_OK ? job_run(&job, command) : exit_status_of(status);

    if (job.context.loop)
        loop_stop(job.context.loop);
    if (job.witness_loop) {
        loop_stop(job.witness_loop);
        witness_close(job.witness);
        loop_release(job.witness_loop);
    }
    fleet_destroy(job.agents);
    bool whole = exit_status_of(timeline_finish(job.trace)) == EXIT_SUCCESS && !job.output.failed;
    if (job.context.loop)
        loop_release(job.context.loop);
    sink_close(&job.output, result != EXIT_SUCCESS);
    free(job.context.env);
    return result == EXIT_SUCCESS && !whole ? EXIT_FAILURE : result;
}

int launch_self(const launch_options *options, const char *const *words, char *const *arguments)
{
    size_t word_count = 0, argument_count = 0;
    while (words[word_count])
        word_count++;
    while (arguments[argument_count])
        argument_count++;
    char **command = calloc(word_count + argument_count + 2, sizeof *command);
    if (!command)
        return exit_status_of(fail_no_memory());
    command[0] = (char *)own_path();
    memcpy(command + 1, words, word_count * sizeof *command);
    memcpy(command + 1 + word_count, arguments, argument_count * sizeof *command);
    int result = launch(options, command);
    free(command);
    return result;
}
