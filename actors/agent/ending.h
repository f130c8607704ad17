/* How a proc ended, as its owner is told. */
#pragma once

#include "actors/agent/process.h"

/* Why a proc is ending, from the weakest reason to the strongest. */
typedef enum {
    END_UNASKED,
    END_STOP,        /* by a message, after its earlier mail */
    END_TERMINATE,   /* at once, but with time to save; also the stop of a plain command */
    END_HOST_LEAVES, /* the same, because the agent alone was told to end */
    END_RESTART,     /* the same, for a restart of its group */
    END_OVERDUE,     /* this and the rest are by SIGKILL */
    END_SILENT,
    END_AGENT, /* the agent itself is ending */
    END_REPLACED,
    END_KILL,
} end_reason;

typedef struct {
    covey_status status;
    char cause[768];
    Wire__Death death;
    bool on_purpose;       /* it was killed or terminated, and so were its actors */
    uint64_t untaken_from; /* as in child_process */
} proc_ending;

/* Sets the status and the cause, from the reason and from `death`. */
void ending_describe(proc_ending *ending, end_reason reason, const fork_order *order);

/* The same for a proc that could not be started, from its order's outcome. */
void ending_describe_no_start(proc_ending *ending, fork_order *order);
