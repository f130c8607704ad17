/*
 * Evidence about the machine's load. A thread on each CPU sleeps in short steps. The steady clock
 * counts the steps of the slowest, so it runs slower the longer threads wait for a CPU, and stands
 * still while the machine does.
 */
#pragma once

#include <covey/status.h>

void steady_start(void);
int64_t steady_now(void);

/* Says that something due to happen at once took this long. */
void stall_note(covey_duration length);

typedef struct {
    covey_duration longest; /* one stall */
    covey_duration usual;   /* the mean wait for a CPU, in the worst second */
} stall_report;

/* Of the last `span`, to the second. */
stall_report stalls_lately(covey_duration span);
