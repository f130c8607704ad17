#include "actors/cast/dead_agents.h"

#include "actor/request.h"
#include "actors/shape/members.h"
#include "base/clock.h"
#include "base/future.h"

#include <string.h>

#define INQUIRIES_PER_LEASE 8

typedef struct {
    covey_ref agent;
    covey_future *inquiry; /* if it may return */
    int64_t asked_at;
    char cause[];
} grave;

static void grave_inquire(job_state *job, grave *buried)
{
    job->relays->inquiries += !buried->inquiry;
    covey_future_release(buried->inquiry);
    buried->asked_at = clock_now();
    buried->inquiry =
        request_call(job->runtime->root, buried->agent, OPERATION_SYNC, NULL, COVEY_FOREVER);
}

static void grave_free(job_state *job, grave *buried)
{
    job->relays->inquiries -= buried->inquiry != NULL;
    covey_future_release(buried->inquiry);
    free(buried);
}

static bool may_return(job_state *job, uint64_t process)
{
    if (job->own_agent)
        return process != job->own_agent;
    lock_take(&job->lock);
    const members *hosts = job->hosts; /* NULL in an agent */
    bool of_another_job = hosts;
    for (uint32_t i = 0; of_another_job && i < hosts->count; i++)
        of_another_job = hosts->agents[i].process != process;
    lock_drop(&job->lock);
    return of_another_job;
}

void agent_bury(job_state *job, covey_ref agent, const char *cause)
{
    size_t bytes = strlen(cause) + 1;
    grave *buried = agent_burial(job, agent.process) ? NULL : calloc(1, sizeof *buried + bytes);
    if (!buried || map_put(&job->relays->dead_agents, agent.process, buried) != COVEY_OK) {
        free(buried);
        return;
    }
    buried->agent = agent;
    memcpy(buried->cause, cause, bytes);
    if (may_return(job, agent.process) && !job->net->closed)
        grave_inquire(job, buried);
}

const char *agent_burial(job_state *job, uint64_t process)
{
    const grave *buried = map_get(&job->relays->dead_agents, process);
    return buried ? buried->cause : NULL;
}

// NOLINTNEXTLINE(misc-no-recursion): once for each agent that is back
void burials_review(job_state *job)
{
    MAP_FOR_EACH (entry, &job->relays->dead_agents) {
        grave *buried = entry->value;
        covey_status status = buried->inquiry ? future_status(buried->inquiry) : COVEY_PENDING;
        if (status == COVEY_OK) { /* a removal moves the other entries */
            grave_free(job, map_remove(&job->relays->dead_agents, entry->key));
            burials_review(job);
            return;
        }
        if (status != COVEY_PENDING &&
            clock_now() - buried->asked_at > job->runtime->lease / INQUIRIES_PER_LEASE)
            grave_inquire(job, buried);
    }
}

void burials_free(job_state *job)
{
    MAP_FOR_EACH (entry, &job->relays->dead_agents)
        grave_free(job, entry->value);
    map_clear(&job->relays->dead_agents);
}
