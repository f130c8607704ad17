/*
 * The agents that casts go around. All on the loop.
 *
 * An agent that the controller or a relay has lost is out of the job, and stays dead. One that
 * only a proc has lost, or that is another job's, may be alive and well: it is probed, and used
 * again once it answers.
 */
#pragma once

#include "actors/cast/tables.h"

void dead_agent_add(job_state *job, covey_ref agent, const char *cause);

/* Why it was lost; NULL if it has not been. */
const char *dead_agent_cause(job_state *job, uint64_t process);

/*
 * Probes again those that may return, and takes back those that have answered. No cast that
 * went around one may still be on its way, or the next could overtake it.
 */
void dead_agents_review(job_state *job);

void dead_agents_free(job_state *job);
