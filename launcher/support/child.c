#include "launcher/support/child.h"

#include "base/old_libc.h"
#include "base/status.h"
#include "launcher/support/cli.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

covey_status child_spawn(const child_options *options, pid_t *pid)
{
    int error = child_launch(options, pid);
    if (error == EMFILE || error == ENFILE)
        return fail_errno(error, "cannot start %s", options->argv[0]);
    return error ? fail_to_run(options->argv[0], error) : COVEY_OK;
}

covey_status fail_to_run(const char *program, int error)
{
    if (error == ENOENT && !strchr(program, '/') && access(program, X_OK) == 0)
        return fail(COVEY_NOT_FOUND, "cannot run %s: it is not on PATH; write ./%s", program,
                    program);
    return fail(error == ENOENT ? COVEY_NOT_FOUND : COVEY_DENIED, "cannot run %s: %s", program,
                strerror(error));
}

int cannot_run_status(covey_status status)
{
    complain("%s", covey_error());
    return status == COVEY_NOT_FOUND ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

static int executable_check(const char *path)
{
    struct stat about;
    if (stat(path, &about) != 0 || access(path, X_OK) != 0)
        return errno;
    return S_ISDIR(about.st_mode) ? EISDIR : 0;
}

covey_status program_check(const char *program)
{
    const char *search = getenv("PATH");
    if (strchr(program, '/')) {
        int error = executable_check(program);
        return error ? fail_to_run(program, error) : COVEY_OK;
    }
    if (!search)
        return COVEY_OK;
    int error = ENOENT;
    do {
        char path[PATH_MAX];
        int length = (int)strcspn(search, ":");
        snprintf(path, sizeof path, "%.*s%s%s", length, search, length ? "/" : "", program);
        int found = executable_check(path);
        if (!found)
            return COVEY_OK;
        if (found == EACCES && access(path, F_OK) == 0)
            error = found;
        search += length;
    } while (*search++);
    return fail_to_run(program, error);
}

char *ending_text(int wait_status, char text[ENDING_BYTES])
{
    if (!WIFSIGNALED(wait_status))
        snprintf(text, ENDING_BYTES, "exited with status %d", WEXITSTATUS(wait_status));
    else if (signal_name(WTERMSIG(wait_status)))
        snprintf(text, ENDING_BYTES, "was killed by SIG%s", signal_name(WTERMSIG(wait_status)));
    else
        snprintf(text, ENDING_BYTES, "was killed by signal %d", WTERMSIG(wait_status));
    return text;
}

covey_status signals_capture(const int *others, int *fd)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    while (*others)
        sigaddset(&set, *others++);

    /* Under nohup a hang-up stays ignored; children are reaped even if our parent ignored them. */
    struct sigaction hang_up;
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN)
        sigaddset(&set, SIGHUP);
    signal(SIGCHLD, SIG_DFL);

    pthread_sigmask(SIG_BLOCK, &set, NULL);
    *fd = signalfd(-1, &set, SFD_CLOEXEC);
    return *fd < 0 ? fail_errno(errno, "cannot watch for signals") : COVEY_OK;
}
