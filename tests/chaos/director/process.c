#include "tests/chaos/director/process.h"

#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

FILE *process_file(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return fopen(path, "re");
}

static bool has_argument(pid_t pid, const char *word)
{
    FILE *file = process_file(pid, "cmdline");
    char *argument = NULL;
    size_t size;
    bool found = false;
    while (file && !found && getdelim(&argument, &size, '\0', file) > 0)
        found = strcmp(argument, word) == 0;
    free(argument);
    if (file)
        fclose(file);
    return found;
}

static process process_open(pid_t pid)
{
    int fd = (int)syscall(SYS_pidfd_open, pid, 0);
    return fd < 0 ? (process){0} : (process){pid, fd};
}

process process_find(pid_t pid, const char *word)
{
    process found = process_open(pid);
    if (!has_argument(pid, word) || !process_lives(found))
        process_forget(&found);
    return found;
}

process process_search(const char *word)
{
    DIR *all = opendir("/proc");
    if (!all)
        err(2, "cannot read /proc");
    process found = {0};
    for (struct dirent *entry; !found.pid && (entry = readdir(all));)
        found = process_find((pid_t)strtol(entry->d_name, NULL, 10), word);
    closedir(all);
    return found;
}

process process_copy(process original)
{
    return (process){original.pid, fcntl(original.fd, F_DUPFD_CLOEXEC, 0)};
}

void process_forget(process *known)
{
    if (known->pid)
        close(known->fd);
    *known = (process){0};
}

bool process_lives(process known)
{
    return known.pid && poll(&(struct pollfd){.fd = known.fd, .events = POLLIN}, 1, 0) <= 0;
}

bool process_signal(process known, int signal)
{
    return process_lives(known) && syscall(SYS_pidfd_send_signal, known.fd, signal, NULL, 0) == 0;
}

process process_start(const char *const *argv, int output)
{
    pid_t pid = fork();
    if (pid == 0) {
        signal(SIGINT, SIG_DFL); /* a shell ignores it for what runs in the background */
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(output, STDOUT_FILENO);
        dup2(output, STDERR_FILENO);
        execvp(argv[0], (char *const *)argv);
        _exit(127);
    }
    process child = pid > 0 ? process_open(pid) : (process){0};
    if (!child.pid)
        err(2, "cannot start %s", argv[0]);
    return child;
}

bool command_run(const char *const *argv)
{
    process child = process_start(argv, STDOUT_FILENO);
    int status = -1;
    while (waitpid(child.pid, &status, 0) < 0 && errno == EINTR) {
    }
    process_forget(&child);
    return status == 0;
}
