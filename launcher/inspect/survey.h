/* Finding a running job, and asking every one of its processes for a snapshot. */
#pragma once

#include "actors/inspect/record.h"
#include "base/map.h"
#include "wire/inspect.pb-c.h"

#include <covey/job.h>

/*
 * The user's jobs on this machine whose controller has the pid or program `wanted`, or all for
 * NULL. There is at least one if one was wanted. The caller frees the list.
 */
covey_status jobs_find(const char *wanted, running_job **jobs, size_t *count);

/* The same, but anything other than one job is a failure. */
covey_status job_find(const char *wanted, running_job *job);

/* Whether its controller still holds its record. */
bool job_is_running(const running_job *job);

typedef struct surveyed {
    covey_ref root;
    Wire__Snapshot__Role role;
    const char *label;                   /* a host's or proc's rank */
    const Wire__Snapshot *snapshot;      /* NULL if it gave none */
    const char *silence;                 /* then, why; NULL for a proc that has not joined */
    const Wire__Snapshot__Below *listed; /* what the process above says of it; may be NULL */
    struct surveyed *first_below, *next_beside, *next;
    covey_future *answer;
} surveyed;

typedef struct {
    running_job job;
    surveyed *controller; /* and through `next`, every process */
    id_map by_process, by_transport;
} survey;

#define SURVEY_FOR_EACH(process, taken)                                                            \
    for (const surveyed *(process) = (taken)->controller; (process); (process) = (process)->next)

/* A runtime from which to survey that job. The caller destroys it. */
covey_status visitor_create(const running_job *job, covey_runtime **visitor);

/* A process that does not answer within `timeout` is no failure. Clear `taken` in any case. */
covey_status survey_take(covey_runtime *visitor, const running_job *job, covey_duration timeout,
                         survey *taken);
void survey_clear(survey *taken);

/* "controller", "host" or "proc". */
const char *role_name(Wire__Snapshot__Role role);

#define PROCESS_NAME_BYTES 80

/* Such as "proc 3"; for NULL, what lies outside the job. Returns `text`. */
char *process_name(const surveyed *process, char text[PROCESS_NAME_BYTES]);

/* NULL if the process is, or does not list that actor. */
const Wire__Snapshot__Actor *actor_find(const surveyed *process, uint64_t id);

/* "running", "ending", "queued" (it has mail, and no worker), "waiting" (on a call) or "idle". */
const char *actor_state(const Wire__Snapshot *snapshot, const Wire__Snapshot__Actor *actor);
