/*
 * The child leads a process group. Its *guard* is a pipe of which this process alone holds both
 * ends. Each end is set (O_ASYNC, F_SETSIG) to send SIGKILL to that group when the other closes. So
 * the kernel kills the group however this process dies. For descendants that leave the group, see
 * descendants.h.
 */
#include "actors/agent/process.h"

#include "actors/agent/environment.h"
#include "actors/agent/placement.h"
#include "actors/agent/program.h"
#include "actors/agent/wrapper.h"
#include "actors/shape/bootstrap.h"
#include "base/child.h"
#include "base/old_libc.h"
#include "base/process_status.h"
#include "conn/witness.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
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
    child->pid = pid;
    child->pidfd = process_fd_open(pid);
    child->out = fd_take(&pipes[OUT][0]);
    child->err = fd_take(&pipes[ERR][0]);
    child->guard[0] = fd_take(&pipes[GUARD][0]);
    child->guard[1] = fd_take(&pipes[GUARD][1]);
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
    network_connections *own = &job->net->connections;
    if (own->local_listener)
        bootstrap.pass = (ProtobufCBinaryData){sizeof own->pass, (uint8_t *)&own->pass};
    bootstrap.agent_pid = (uint32_t)getpid();
    bootstrap.procs = order->procs;
    bootstrap.rank = order->rank;
    bootstrap.label = order->label;
    bootstrap.progress_fd = order->child.progress;
    Wire__Address witness = witness_address_message(&order->witness);
    bootstrap.witness = &witness;
    return bootstrap_write(&bootstrap, fd);
}

static covey_status command_start(fork_order *order, proc_placement *placement, int bootstrap,
                                  arena *memory)
{
    const Wire__StartProcs *recipe = order->recipe;
    const Wire__RankNumbers *group = recipe->numbers;
    uint32_t rank = order->rank + (group ? group->first_host * recipe->per_host : 0);
    const struct {
        const char *name;
        uint32_t value;
    } numbers[RANK_VARIABLES] = {
        {"RANK", rank},
        {"ROLE_RANK", rank},
        {"WORLD_SIZE", group ? group->hosts * recipe->per_host : recipe->count},
        {"LOCAL_RANK", group && group->virtual_local_rank ? 0 : rank % recipe->per_host},
        {"LOCAL_WORLD_SIZE", recipe->per_host},
        {"GROUP_RANK", rank / recipe->per_host},
    };
    char texts[RANK_VARIABLES + 1][48], *own[RANK_VARIABLES + 4] = {0};
    size_t count = 0;
    for (size_t i = 0; i < RANK_VARIABLES; i++)
        (void)snprintf(own[count++] = texts[i], sizeof *texts, "%s=%u", numbers[i].name,
                       numbers[i].value);
    (void)snprintf(own[count++] = texts[RANK_VARIABLES], sizeof *texts, "COVEY_TICKET_FD=%d",
                   bootstrap);
    if (*placement->threads_env)
        own[count++] = placement->threads_env;
    own[count] = *placement->gpu_env ? placement->gpu_env : NULL;
    child_options options = {.keep = bootstrap,
                             .cpus = placement->has_cpus ? &placement->cpus : NULL,
                             .numa_node = &placement->numa_node};
    COVEY_TRY(environment_apply(recipe, own, memory, &options));
    COVEY_TRY(descendants_tag(order->tags, &order->child.tag));
    options.limits[options.limit_count++] = (child_limit){RLIMIT_LOCKS, order->child.tag};

    found_program program;
    COVEY_TRY(program_find(order->job, recipe, order->spawner, environment_get(options.env, "PATH"),
                           &program));
    order->child.program = program.fd;
    COVEY_TRY(wrapper_apply(recipe, order->rank, program.path, memory, &options));
    return process_start(options, &order->child);
}

static covey_status order_start(fork_order *order)
{
    proc_placement placement;
    int bootstrap;
    COVEY_TRY(placement_plan(order->recipe, order->rank % order->recipe->per_host, &placement));
    order->child.progress = memfd_create("covey-progress", MFD_CLOEXEC);
    if (order->child.progress < 0 || ftruncate(order->child.progress, sizeof(uint64_t)) != 0)
        return fail_errno(errno, "cannot make a proc's shared page");
    COVEY_TRY(bootstrap_make(order, &bootstrap));
    arena memory = {0};
    covey_status status = command_start(order, &placement, bootstrap, &memory);
    arena_clear(&memory);
    close(bootstrap);
    return status;
}

void fork_order_run(work_item *work)
{
    fork_order *order = CONTAINER_OF(work, fork_order, work);
    order->child = (child_process){.progress = -1, .program = -1};
    kept_catch(&order->outcome, order_start(order));
    if (order->outcome.status != COVEY_OK) {
        fd_close(&order->child.progress);
        fd_close(&order->child.program);
    }
    loop_post(order->job->loop, &order->done);
}

void process_signal(const child_process *child, int signal)
{
    if (kill(-child->pid, signal) != 0 || getpgid(child->pid) != child->pid)
        (void)kill(child->pid, signal);
}

typedef struct {
    pid_t group;
    bool found;
} group_search;

static void member_look_for(pid_t pid, void *arg)
{
    group_search *search = arg;
    process_status status;
    search->found |=
        getpgid(pid) == search->group && process_status_read(pid, &status) && status.state != 'Z';
}

bool process_has_survivors(const child_process *child)
{
    siginfo_t info = {0};
    if (waitid(P_PID, (id_t)child->pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || !info.si_pid)
        return false;
    int signal = info.si_code == CLD_EXITED ? info.si_status - 128 : info.si_status;
    group_search search = {.group = child->pid};
    if (signal == SIGTERM || signal == SIGINT || signal == SIGHUP)
        (void)processes_visit(member_look_for, &search);
    return search.found;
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
    child->dumped_core = known && info.si_code == CLD_DUMPED;
    (void)!pread(child->progress, &child->untaken_from, sizeof child->untaken_from, 0);
    fd_close(&child->progress);
    fd_close(&child->program);
    fd_close(&child->pidfd);
    fd_close(&child->guard[0]);
    fd_close(&child->guard[1]);
    return true;
}

_Atomic uint64_t *progress_attach(pid_t agent, int agents_fd)
{
    char path[64], target[32] = "";
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", agent, agents_fd);
    /* A wrapper may have put this process in a container, where that number is another's. */
    if (readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "memfd:covey-progress"))
        return NULL;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    _Atomic uint64_t *word =
        fd < 0 ? MAP_FAILED : mmap(NULL, sizeof *word, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    fd_close(&fd);
    if (word == MAP_FAILED)
        return NULL;
    *word = 1;
    return word;
}

void progress_detach(_Atomic uint64_t *word)
{
    if (word)
        (void)munmap((void *)word, sizeof *word);
}
