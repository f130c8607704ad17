#include "base/child.h"

#include "base/clofork.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/*
 * From vfork() until the exec, the child runs on its parent's memory. So the next three functions
 * make only raw system calls: a wrapper from libc or a sanitizer might change the parent's state.
 */
static bool child_prepare(const child_options *options, pid_t parent)
{
    unsigned long nodes[16] = {0};
    unsigned node = options->numa_node ? (unsigned)*options->numa_node : ~0U;
    if (node < sizeof nodes * 8) {
        nodes[node / 64] = 1UL << node % 64;
        (void)syscall(SYS_set_mempolicy, MPOL_PREFERRED, nodes, sizeof nodes * 8);
    }
    if (options->directory && syscall(SYS_chdir, options->directory) != 0)
        return false;
    if (options->umask)
        (void)syscall(SYS_umask, *options->umask);
    for (int fd = 0; fd <= CHILD_EXTRA_FD; fd++) {
        int from = options->fds[fd];
        if (from &&
            (from == fd ? syscall(SYS_fcntl, fd, F_SETFD, 0) : syscall(SYS_dup3, from, fd, 0)) < 0)
            return false;
    }
    for (size_t i = 0; i < options->limit_count; i++) {
        child_limit wanted = options->limits[i];
        uint64_t limit[2] = {0}; /* soft, hard */
        (void)syscall(SYS_prlimit64, 0, wanted.resource, NULL, limit);
        limit[0] = wanted.value < limit[1] ? wanted.value : limit[1];
        (void)syscall(SYS_prlimit64, 0, wanted.resource, limit, NULL);
    }
    return syscall(SYS_prctl, PR_SET_PDEATHSIG, options->death_signal) == 0 &&
           syscall(SYS_getppid) == parent && (!options->detached || syscall(SYS_setsid) >= 0) &&
           (!options->isolated || syscall(SYS_setpgid, 0, 0) == 0) &&
           (!options->keep || syscall(SYS_fcntl, options->keep, F_SETFD, 0) == 0) &&
           (!options->cpus ||
            syscall(SYS_sched_setaffinity, 0, sizeof *options->cpus, options->cpus) == 0);
}

/* Removes the parent's handlers, which must not run here, and only then unblocks every signal. */
static void signals_reset(bool ignored_too)
{
    const unsigned long standard[4] = {0};
    for (int signal = 1; signal < NSIG; signal++) {
        unsigned long action[4] = {0}; /* the kernel's struct, which starts with the handler */
        if (!ignored_too)
            (void)syscall(SYS_rt_sigaction, signal, NULL, action, 8);
        if (action[0] != (unsigned long)SIG_IGN)
            (void)syscall(SYS_rt_sigaction, signal, standard, NULL, 8);
    }
    (void)syscall(SYS_rt_sigprocmask, SIG_SETMASK, standard, NULL, 8);
}

static __attribute__((noinline, noreturn)) void child_exec(const child_options *options,
                                                           pid_t parent, int report)
{
    if (child_prepare(options, parent)) {
        signals_reset(options->isolated);
        execvpe(options->program ? options->program : options->argv[0], options->argv,
                options->env ? options->env : environ);
    }
    int error = errno;
    (void)syscall(SYS_write, report, &error, sizeof error);
    syscall(SYS_exit_group, 127);
    __builtin_unreachable();
}

/* fork() would copy the page tables of a process that may have mapped a model. */
static __attribute__((noinline)) pid_t child_fork(const child_options *options, int report)
{
    pid_t parent = getpid();
    pid_t pid = vfork();
    if (pid == 0)
        child_exec(options, parent, report); // NOLINT(clang-analyzer-unix.Vfork)
    return pid;
}

int child_pipe(int ends[2])
{
    int made[2], error = 0;
    if (clofork_pipe(made) != 0)
        return errno;
    for (int i = 0; i < 2; i++) {
        int low = made[i];
        if (low > CHILD_EXTRA_FD)
            continue;
        if ((made[i] = clofork_dup(low, CHILD_EXTRA_FD + 1)) < 0)
            error = errno;
        close(low);
    }
    for (int i = 0; i < 2; i++) {
        if (!error)
            ends[i] = made[i];
        else if (made[i] >= 0)
            close(made[i]);
    }
    return error;
}

/* While SIGCHLD is ignored, which a process may inherit, the kernel discards how children ended. */
static void exit_statuses_keep(void)
{
    struct sigaction action;
    (void)sigaction(SIGCHLD, NULL, &action);
    if (action.sa_handler != SIG_IGN && !(action.sa_flags & SA_NOCLDWAIT))
        return;
    action.sa_handler = action.sa_handler == SIG_IGN ? SIG_DFL : action.sa_handler;
    action.sa_flags &= ~SA_NOCLDWAIT;
    (void)sigaction(SIGCHLD, &action, NULL);
}

int child_launch(const child_options *options, pid_t *pid)
{
    exit_statuses_keep();
    int report[2] = {-1, -1}, error = child_pipe(report);
    if (error)
        return error;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    clofork_suspended = true; /* ThreadSanitizer turns vfork() into fork() */
    pid_t made = child_fork(options, report[1]);
    clofork_suspended = false;
    error = made < 0 ? errno : 0;
    close(report[1]);
    if (made > 0 && read(report[0], &error, sizeof error) > 0) /* an exec closes it unwritten */
        (void)waitpid(made, NULL, 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    close(report[0]);
    if (!error)
        *pid = made;
    return error;
}
