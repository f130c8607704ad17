/*
 * The child leads a process group. Its *guard* is a pipe of which this process alone holds both
 * ends. Each end is set (O_ASYNC, F_SETSIG) to send SIGKILL to that group when the other closes. So
 * the kernel kills the group however this process dies. A descendant that leaves the group, as a
 * daemon does, is out of reach.
 */
#include "actors/agent/process.h"

#include "base/status.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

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

covey_status process_start(child_options options, child_process *child)
{
    int pipes[PIPES][2];
    memset(pipes, -1, sizeof pipes);
    covey_status status = child_start(&options, pipes, child);
    for (int i = 0; i < 2 * PIPES; i++)
        fd_close(&pipes[i / 2][i % 2]);
    return status;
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

/* glibc gives constructors main's arguments, before the program can reorder or overwrite them. */
static char **own_arguments;
static size_t own_argument_count;
static char *own_program;

__attribute__((constructor)) static void arguments_keep(int argc, char **argv)
{
    size_t count = argc > 0 && argv ? (size_t)argc : 0, bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += argv[i] ? strlen(argv[i]) + 1 : 1;
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);
    if (!count || length <= 0 ||
        !(own_arguments = malloc(count * sizeof(char *) + bytes + (size_t)length + 1)))
        return;
    program[length] = '\0';
    char *text = (char *)(own_arguments + count);
    for (size_t i = 0; i < count; i++)
        text = stpcpy(own_arguments[i] = text, argv[i] ? argv[i] : "") + 1;
    own_program = memcpy(text, program, (size_t)length + 1);
    own_argument_count = count;
}

covey_status process_own_command(arena *memory, char ***command, size_t *count)
{
    if (!own_argument_count)
        return fail(COVEY_UNAVAILABLE,
                    "this program's own command is not known: give the procs one");
    if (!(*command = arena_alloc(memory, own_argument_count * sizeof **command)))
        return fail_no_memory();
    memcpy(*command, own_arguments, own_argument_count * sizeof **command);
    **command = own_program;
    *count = own_argument_count;
    return COVEY_OK;
}
