/*
 * The child leads a process group. Its *guard* is a pipe of which this process alone holds both
 * ends. Each end is set (O_ASYNC, F_SETSIG) to send SIGKILL to that group when the other closes. So
 * the kernel kills the group however this process dies. A descendant that leaves the group, as a
 * daemon does, is out of reach.
 */
#include "actors/agent/process.h"

#include "actors/agent/placement.h"
#include "actors/shape/bootstrap.h"
#include "base/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define RANK_VARIABLES 6

enum {
    OUT,
    ERR,
    GUARD,
    PIPES
};

static void fd_close(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static int fd_take(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

static covey_status child_start(child_options *options, int pipes[PIPES][2], child_process *child)
{
    for (int i = 0; i < PIPES; i++) {
        int error = child_pipe(pipes[i]);
        if (error)
            return fail_errno(error, "cannot make a pipe for a proc");
    }
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    options->fds[STDIN_FILENO] = nothing > 0 ? nothing : 0;
    options->fds[STDOUT_FILENO] = pipes[OUT][1];
    options->fds[STDERR_FILENO] = pipes[ERR][1];
    options->isolated = true;
    options->death_signal = SIGKILL;
    pid_t pid;
    int error = child_launch(options, &pid);
    fd_close(&nothing);
    if (error == EAGAIN)
        return fail_errno(error, "cannot start a process (see `ulimit -u`)");
    if (error)
        return fail_errno(error, "cannot run %s", options->argv[0]);
    for (int i = 0; i < 2; i++) {
        (void)fcntl(pipes[GUARD][i], F_SETOWN, -pid);
        (void)fcntl(pipes[GUARD][i], F_SETSIG, SIGKILL);
        (void)fcntl(pipes[GUARD][i], F_SETFL, O_ASYNC);
        (void)fcntl(pipes[i == 0 ? OUT : ERR][0], F_SETFL, O_NONBLOCK);
    }
    *child = (child_process){pid,
                             (int)syscall(SYS_pidfd_open, pid, 0),
                             fd_take(&pipes[OUT][0]),
                             fd_take(&pipes[ERR][0]),
                             {fd_take(&pipes[GUARD][0]), fd_take(&pipes[GUARD][1])}};
    return COVEY_OK;
}

static covey_status process_start(child_options options, child_process *child)
{
    int pipes[PIPES][2];
    memset(pipes, -1, sizeof pipes);
    covey_status status = child_start(&options, pipes, child);
    for (int i = 0; i < 2 * PIPES; i++)
        fd_close(&pipes[i / 2][i % 2]);
    return status;
}

static covey_status bootstrap_make(fork_order *order, int *fd)
{
    local_job *job = order->job;
    Covey__Ref agent_root;
    covey_ref_to_message(job->runtime->self, &agent_root);
    Wire__Bootstrap bootstrap = WIRE__BOOTSTRAP__INIT;
    bootstrap.secret = (ProtobufCBinaryData){SECRET_BYTES, job->net->secret.bytes};
    bootstrap.process = proc_id(order->procs, order->rank, order->recipe->incarnation);
    bootstrap.bind_host = (ProtobufCBinaryData){16, job->bind.host};
    bootstrap.advertise_host = (ProtobufCBinaryData){16, job->net->address.host};
    bootstrap.agent = &agent_root;
    bootstrap.agent_pid = (uint32_t)getpid();
    bootstrap.procs = order->procs;
    bootstrap.rank = order->rank;
    bootstrap.label = order->label;
    return bootstrap_write(&bootstrap, fd);
}

static bool same_variable(const char *first, const char *second)
{
    return strncmp(first, second, strcspn(second, "=") + 1) == 0;
}

/* Adds "NAME=value" to a NULL-terminated list that has room, in the place of any earlier NAME. */
static void env_set(char **env, char *entry)
{
    bool found = false;
    for (; *env; env++) {
        if (same_variable(*env, entry)) {
            *env = entry;
            found = true;
        }
    }
    if (!found)
        *env = entry;
}

static covey_status command_start(fork_order *order, proc_placement *placement, int bootstrap)
{
    const Wire__StartProcs *recipe = order->recipe;
    const struct {
        const char *name;
        uint32_t value;
    } numbers[RANK_VARIABLES] = {
        {"RANK", order->rank},
        {"ROLE_RANK", order->rank},
        {"WORLD_SIZE", recipe->count},
        {"LOCAL_RANK", order->rank % recipe->per_host},
        {"LOCAL_WORLD_SIZE", recipe->per_host},
        {"GROUP_RANK", order->rank / recipe->per_host},
    };
    char texts[RANK_VARIABLES][48], bootstrap_text[48];
    size_t inherited = 0;
    while (environ && environ[inherited])
        inherited++;
    /* The command and then the environment, each with its NULL. */
    char **command =
        calloc(recipe->n_command + inherited + RANK_VARIABLES + recipe->n_env + 4, sizeof *command);
    if (!command)
        return fail_no_memory();
    memcpy(command, recipe->command, recipe->n_command * sizeof *command);
    char **env = command + recipe->n_command + 1;
    for (size_t i = 0; i < inherited; i++)
        env[i] = environ[i];
    for (size_t i = 0; i < RANK_VARIABLES; i++) {
        (void)snprintf(texts[i], sizeof *texts, "%s=%u", numbers[i].name, numbers[i].value);
        env_set(env, texts[i]);
    }
    for (size_t i = 0; i < recipe->n_env; i++)
        env_set(env, recipe->env[i]);
    if (*placement->gpu_env)
        env_set(env, placement->gpu_env);
    (void)snprintf(bootstrap_text, sizeof bootstrap_text, "COVEY_TICKET_FD=%d", bootstrap);
    env_set(env, bootstrap_text);
    child_options options = {.argv = command,
                             .env = env,
                             .directory = recipe->directory,
                             .keep = bootstrap,
                             .cpus = placement->has_cpus ? &placement->cpus : NULL,
                             .numa_node = &placement->numa_node};
    covey_status status = process_start(options, &order->child);
    free(command);
    return status;
}

static covey_status order_start(fork_order *order)
{
    proc_placement placement;
    int bootstrap;
    COVEY_TRY(placement_plan(order->recipe, order->rank % order->recipe->per_host, &placement));
    COVEY_TRY(bootstrap_make(order, &bootstrap));
    covey_status status = command_start(order, &placement, bootstrap);
    close(bootstrap);
    return status;
}

void fork_order_run(work_item *work)
{
    fork_order *order = CONTAINER_OF(work, fork_order, work);
    kept_catch(&order->outcome, order_start(order));
    loop_post(order->job->loop, &order->done);
}

void process_signal(const child_process *child, int signal)
{
    if (kill(-child->pid, signal) != 0 || getpgid(child->pid) != child->pid)
        (void)kill(child->pid, signal);
}

bool process_reap(child_process *child, int *exit_code, int *signal)
{
    siginfo_t info = {0};
    /* This fails if the program reaps every child itself, and then how it ended is not known. */
    bool known = waitid(P_PID, (id_t)child->pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
    if (known && !info.si_pid)
        return false;
    if (known) {
        (void)kill(-child->pid, SIGKILL);
        (void)waitpid(child->pid, NULL, 0);
    }
    *exit_code = !known ? -1 : info.si_code == CLD_EXITED ? info.si_status : 0;
    *signal = known && info.si_code != CLD_EXITED ? info.si_status : 0;
    fd_close(&child->pidfd);
    fd_close(&child->guard[0]);
    fd_close(&child->guard[1]);
    return true;
}
