/* A host's agent: it starts, watches, stops and reaps the job's procs there. */
#pragma once

#include "actors/agent/ending.h"
#include "actors/agent/output.h"
#include "actors/shape/local_job.h"
#include "wire/job.pb-c.h"

typedef struct host_agent host_agent;

/* `is_remote` if the job may have other hosts, which need a witness for this one's procs. */
covey_status agent_create(local_job *job, bool is_remote, job_output_fn *write, void *write_arg);

/* Not on the loop: kills the procs that are left, and waits until `until` for them to end. */
void agent_halt(host_agent *agent, int64_t until);

/* Any thread: it has had a stop signal, so even procs that lose their owner get time to save. */
void agent_note_preempted(host_agent *agent);
bool agent_is_preempted(const host_agent *agent);

/* Not on the loop: starts no more procs, gives the rest time to save, and waits for their end. */
void agent_terminate(host_agent *agent);

/* Not on the loop: waits until the procs' output so far is written. */
void agent_flush(host_agent *agent, int64_t until);

/* Not on the loop: as output_drain(). */
size_t agent_drain(host_agent *agent, covey_duration patience);

/* After agent_halt() has run to its end, and the network has closed. Accepts NULL. */
void agent_destroy(host_agent *agent);

/* Reads a request's wire.Signal. */
covey_status signal_decode(const request *req, Wire__Signal *signal);

/* On the loop, as are the rest: spawns, monitors or ends a proc. The call ends with the proc. */
covey_status agent_serve(host_agent *agent, uint64_t procs, uint32_t rank, request *req);

/* The root of the rank's present proc, or of its first if none has been asked for yet. */
covey_ref agent_proc(local_job *job, uint64_t procs, uint32_t rank);

/* Starts the rank's proc now if it is in its back-off, since a stop or a kill waits for it. */
void agent_hasten(host_agent *agent, uint64_t procs, uint32_t rank);

/* That process has had a stop signal from outside the job. It need not be one of these procs. */
void agent_note_signalled(host_agent *agent, uint64_t process);

/* Whether it will start no more procs. */
bool agent_is_halting(const host_agent *agent);

/*
 * Passes a warning to every proc that takes it. SIGSTOP and SIGCONT go to their process groups, and
 * to procs that start later.
 */
void agent_signal(host_agent *agent, int signal);

/* How the rank's latest proc ended; NULL until that is known, and once it is forgotten. */
const proc_ending *agent_ending(host_agent *agent, uint64_t procs, uint32_t rank);

/* From the network: a proc's link has closed, or with `silent`, its heartbeats have stopped. */
void agent_child_unlinked(net_peer *child, bool silent);

/* For `covey ps`: each proc that has a process. */
void agent_visit(host_agent *agent,
                 void (*visit)(covey_ref root, pid_t pid, const char *label, const char *program,
                               void *arg),
                 void *arg);
