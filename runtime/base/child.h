/* Starting a child process: the agent's procs, and the command's controllers, agents and ssh. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Where a child finds the descriptor that it was given beside its standard streams. */
#define CHILD_EXTRA_FD 3

/* A soft limit. It is cut to the hard one. */
typedef struct {
    int resource;
    uint64_t value;
} child_limit;

/* Whatever is zero is inherited. */
typedef struct {
    const char *program; /* default: argv[0] */
    char *const *argv;
    char *const *env;
    const char *directory;
    const uint32_t *umask;
    child_limit *limits;
    size_t limit_count;
    int fds[CHILD_EXTRA_FD + 1]; /* what it gets as 0 to 3 */
    int keep;                    /* a close-on-exec descriptor to pass under its own number */
    bool detached;               /* in a session of its own, which a Ctrl-C does not reach */
    bool isolated;               /* in a process group of its own, and ignoring no signal */
    int death_signal;            /* what it gets when the calling thread ends */
    const cpu_set_t *cpus;
    const int *numa_node; /* to take memory from, unless it is -1 */
} child_options;

/* Searches PATH. Returns 0 once the program runs, or else an errno value. */
int child_launch(const child_options *options, pid_t *pid);

/* A close-on-exec pipe above CHILD_EXTRA_FD, which `fds` cannot overwrite. Returns 0 or errno. */
int child_pipe(int ends[2]);
