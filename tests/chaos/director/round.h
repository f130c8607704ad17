/* One job, from its launch until its last process has gone. */
#pragma once

#include "tests/chaos/board.h"

#include <signal.h>

typedef struct {
    uint64_t seed;
    covey_duration length; /* of the time in which faults strike; a slow guest stretches it */
    uint64_t most_faults;
    bool is_long; /* it keeps its hosts until near the end, and one proc for good */
    uint32_t hosts;
    bool softroce;
    bool spare;        /* there is one host more, for the ranks of the first that is lost */
    bool encrypts_all; /* TCP within a host too, and not only between hosts */
    bool one_host;     /* with as many procs, and the controller as their agent */
    bool tcp_links;    /* between the processes of a host too */
    bool hold;         /* a job that has broken a promise is left running, for a debugger */
    const char *board_path, *log_path;
} round_plan;

typedef enum {
    ROUND_KEPT,    /* its promises */
    ROUND_STALLED, /* it was given up, since the machine stalled for long enough to be a fault */
    ROUND_BROKEN,
} round_verdict;

extern volatile sig_atomic_t interrupted;

/* Leaves the job's tallies on the board. */
round_verdict round_run(const round_plan *given);
