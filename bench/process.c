/* A workload's other processes. They are this executable again: CUDA and threads rule out fork. */
#include "bench/run.h"

#include "base/status.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static bench_entry *entries;
static char executable[PATH_MAX];

void bench_add_entry(bench_entry *entry)
{
    if (!entries && readlink("/proc/self/exe", executable, sizeof executable - 1) < 0)
        snprintf(executable, sizeof executable, "%s", program_invocation_name);
    entry->command[0] = executable;
    entry->command[1] = "bench";
    entry->command[2] = "--entry";
    entry->command[3] = (char *)entry->name;
    entry->next = entries;
    entries = entry;
}

static const bench_entry *entry_find(const char *name)
{
    const bench_entry *entry = entries;
    while (entry && strcmp(entry->name, name) != 0)
        entry = entry->next;
    return entry;
}

char *const *bench_command(const char *entry_name)
{
    const bench_entry *entry = entry_find(entry_name);
    return entry ? entry->command : NULL;
}

int bench_run_entry(int argc, char **argv)
{
    const bench_entry *entry = entry_find(argv[0]);
    if (entry)
        return entry->function(argc, argv);
    fputs("covey bench: no such entry; do all hosts have the same version of covey?\n", stderr);
    return 2;
}

int bench_peer_main(covey_status (*function)(bench_peer *parent))
{
    bench_peer parent = {.pid = getppid(), .socket = STDIN_FILENO};
    covey_status status = function(&parent);
    if (status != COVEY_OK)
        fprintf(stderr, "covey bench: peer: %s\n", error_for(status));
    return status != COVEY_OK;
}

covey_status bench_peer_start(const char *name, bench_peer *peer)
{
    char *const *command = bench_command(name);
    if (!command)
        return fail(COVEY_NOT_FOUND, "no peer is named %s", name);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(errno, "cannot make a socket for the peer %s", name);

    pid_t parent = getpid(), pid = fork();
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent &&
            dup2(ends[1], STDIN_FILENO) >= 0)
            execvp(command[0], command);
        _exit(127);
    }
    int error = errno;
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return fail_errno(error, "cannot start the peer %s", name);
    }
    *peer = (bench_peer){.pid = pid, .socket = ends[0]};
    return COVEY_OK;
}

covey_status bench_peer_finish(bench_peer *peer)
{
    close(peer->socket);
    int status;
    if (TEMP_FAILURE_RETRY(waitpid(peer->pid, &status, 0)) < 0)
        return fail_errno(errno, "cannot wait for the peer");
    if (WIFSIGNALED(status))
        return fail(COVEY_PEER_LOST, "the peer died: %s", strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) != 0)
        return fail(COVEY_FAILED, "the peer exited with status %d", WEXITSTATUS(status));
    return COVEY_OK;
}

covey_status bench_send(bench_peer *peer, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t sent = TEMP_FAILURE_RETRY(
            send(peer->socket, (const char *)bytes + done, size - done, MSG_NOSIGNAL));
        if (sent < 0)
            return fail(COVEY_PEER_LOST, "the other process has gone");
        done += (size_t)sent;
    }
    return COVEY_OK;
}

covey_status bench_receive(bench_peer *peer, void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = TEMP_FAILURE_RETRY(recv(peer->socket, (char *)bytes + done, size - done, 0));
        if (got <= 0)
            return fail(COVEY_PEER_LOST, "the other process has gone");
        done += (size_t)got;
    }
    return COVEY_OK;
}
