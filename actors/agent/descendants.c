#include "actors/agent/descendants.h"

#include "base/child.h"
#include "base/log.h"
#include "base/process_status.h"
#include "base/random.h"
#include "base/status.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* In decimal, a tag is a prefix of 11 digits and then a serial number of 7. */
#define LEAST_PREFIX 10000000000U
#define SERIALS 10000000U

/*
 * It looks again until it finds nothing new, since a process may fork between a look and the kill.
 * Schedulers signal every process of a job, so it ignores all but SIGKILL.
 */
static const char sweeper_script[] =
    "trap '' HUP INT TERM USR1 USR2; read -r _; before=; "
    "while found=$(grep -ls \"^Max file locks  *$1[0-9]\\{7\\} \" /proc/[0-9]*/limits); "
    "[ \"$found\" != \"$before\" ]; do before=$found; "
    "for file in $found; do file=${file#/proc/}; kill -KILL \"${file%/*}\"; done; done";

static covey_status sweeper_start(descendant_tags *tags)
{
    int ends[2], error = child_pipe(ends);
    if (error)
        return fail_errno(error, "cannot make a pipe for a proc");
    char prefix[24];
    (void)snprintf(prefix, sizeof prefix, "%lu", (unsigned long)tags->prefix);
    int nothing = open("/dev/null", O_WRONLY | O_CLOEXEC);
    /* Untagged, so that it still sweeps if this job is itself a rank of another. */
    child_limit untagged = {RLIMIT_LOCKS, RLIM_INFINITY};
    child_options options = {
        .argv = (char *[]){"/bin/sh", "-c", (char *)sweeper_script, "covey-sweeper", prefix, NULL},
        .env = (char *[]){NULL},
        .directory = "/",
        .fds = {ends[0], nothing, nothing},
        .detached = true,
        .limits = &untagged,
        .limit_count = 1};
    error = nothing < 0 ? errno : child_launch(&options, &tags->sweeper);
    if (nothing >= 0)
        close(nothing);
    close(ends[0]);
    tags->pipe = ends[1];
    if (!error)
        return COVEY_OK;
    close(ends[1]);
    if (error != ENOENT)
        return fail_errno(error, "cannot start a process (see `ulimit -u`)");
    /* An image with no shell runs in a container, whose end kills everything in it. */
    tags->sweeper = -1;
    return COVEY_OK;
}

covey_status descendants_tag(descendant_tags *tags, uint64_t *tag)
{
    if (!tags->sweeper) {
        COVEY_TRY(random_id(&tags->prefix));
        tags->prefix = LEAST_PREFIX + tags->prefix % (9 * LEAST_PREFIX);
        COVEY_TRY(sweeper_start(tags));
    }
    *tag = tags->prefix * SERIALS + ++tags->last % SERIALS;
    return COVEY_OK;
}

static bool is_tagged(pid_t pid, const id_map *tags)
{
    struct rlimit locks;
    return pid > 0 && prlimit(pid, RLIMIT_LOCKS, NULL, &locks) == 0 &&
           map_get(tags, locks.rlim_cur);
}

typedef struct {
    const id_map *tags;
    int signal;
    id_map killed;
} sweep_state;

static void descendant_kill(pid_t pid, void *arg)
{
    sweep_state *sweep = arg;
    if (is_tagged(pid, sweep->tags) && kill(pid, SIGKILL) == 0)
        (void)map_put(&sweep->killed, (uint64_t)pid, sweep);
}

void descendants_kill(const id_map *ended)
{
    sweep_state sweep = {.tags = ended};
    for (size_t before = SIZE_MAX; before != sweep.killed.count;) {
        before = sweep.killed.count;
        if (!processes_visit(descendant_kill, &sweep))
            log_write(COVEY_LOG_INFO, "cannot look for what a proc has left running: %s",
                      strerror(errno));
    }
    map_clear(&sweep.killed);
}

static void descendant_warn(pid_t pid, void *arg)
{
    const sweep_state *sweep = arg;
    if (!is_tagged(pid, sweep->tags) || !process_takes_signal(pid, sweep->signal))
        return;
    process_status status;
    for (pid_t each = pid;
         process_status_read(each, &status) && is_tagged(status.parent, sweep->tags);) {
        if (process_takes_signal(each = status.parent, sweep->signal))
            return;
    }
    (void)kill(pid, sweep->signal);
}

void descendants_warn(const id_map *tags, int signal)
{
    (void)processes_visit(descendant_warn, &(sweep_state){.tags = tags, .signal = signal});
}

void descendants_close(descendant_tags *tags)
{
    if (tags->sweeper <= 0)
        return;
    /* A program that reaps every child itself may have had it, and its number may be another's. */
    if (waitpid(tags->sweeper, NULL, WNOHANG) == 0 && kill(tags->sweeper, SIGKILL) == 0)
        while (waitpid(tags->sweeper, NULL, 0) < 0 && errno == EINTR) {
        }
    close(tags->pipe);
}
