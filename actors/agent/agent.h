/* A host's agent: it starts, watches, stops and reaps the job's procs there. */
#pragma once

#include "actors/agent/output.h"
#include "actors/shape/local_job.h"
#include "wire/job.pb-c.h"

typedef struct host_agent host_agent;

covey_status agent_create(local_job *job, job_output_fn *write, void *write_arg);

/* Not on the loop: kills the procs that are left, and waits until `until` for them to end. */
void agent_halt(host_agent *agent, int64_t until);

/* Not on the loop: waits until the procs' output so far is written. */
void agent_flush(host_agent *agent, int64_t until);

/* After agent_halt() has run to its end, and the network has closed. Accepts NULL. */
void agent_destroy(host_agent *agent);

/* On the loop, as are the rest: spawns, monitors, stops or kills a proc. The call ends with it. */
covey_status agent_serve(host_agent *agent, uint64_t procs, uint32_t rank, request *req);

/* The root of the rank's present proc, or of its first if none has been asked for yet. */
covey_ref agent_proc(local_job *job, uint64_t procs, uint32_t rank);

/* Starts the rank's proc now if it is in its back-off, since a stop or a kill waits for it. */
void agent_hasten(host_agent *agent, uint64_t procs, uint32_t rank);

typedef struct {
    covey_status status;
    char cause[256];
    Wire__Death death;
} proc_ending;

/* How the rank's latest proc ended; NULL until that is known, and once it is forgotten. */
const proc_ending *agent_ending(host_agent *agent, uint64_t procs, uint32_t rank);

/* From the network: a proc's link has closed, or with `silent`, its heartbeats have stopped. */
void agent_child_unlinked(net_peer *child, bool silent);

/* For `covey ps`: each proc that has a process. */
void agent_visit(host_agent *agent,
                 void (*visit)(covey_ref root, pid_t pid, const char *label, const char *program,
                               void *arg),
                 void *arg);
