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

static void grave_inquire(job *within, grave *buried)
{
    within->inquiries += !buried->inquiry;
    covey_future_release(buried->inquiry);
    buried->asked_at = clock_now();
    buried->inquiry =
        request_call(within->runtime->root, buried->agent, OPERATION_SYNC, NULL, COVEY_FOREVER);
}

static void grave_free(job *within, grave *buried)
{
    within->inquiries -= buried->inquiry != NULL;
    covey_future_release(buried->inquiry);
    free(buried);
}

static bool may_return(job *within, uint64_t process)
{
    if (within->own_agent)
        return process != within->own_agent;
    lock_take(&within->lock);
    const members *hosts = within->hosts; /* NULL in an agent */
    bool of_another_job = hosts;
    for (uint32_t i = 0; of_another_job && i < hosts->count; i++)
        of_another_job = hosts->agents[i].process != process;
    lock_drop(&within->lock);
    return of_another_job;
}

void agent_bury(job *within, covey_ref agent, const char *cause)
{
    size_t bytes = strlen(cause) + 1;
    grave *buried = agent_burial(within, agent.process) ? NULL : calloc(1, sizeof *buried + bytes);
    if (!buried || map_put(&within->dead_agents, agent.process, buried) != COVEY_OK) {
        free(buried);
        return;
    }
    buried->agent = agent;
    memcpy(buried->cause, cause, bytes);
    if (may_return(within, agent.process) && !within->net->closed)
        grave_inquire(within, buried);
}

const char *agent_burial(job *within, uint64_t process)
{
    const grave *buried = map_get(&within->dead_agents, process);
    return buried ? buried->cause : NULL;
}

// NOLINTNEXTLINE(misc-no-recursion): once for each agent that is back
void burials_review(job *within)
{
    MAP_FOR_EACH (entry, &within->dead_agents) {
        grave *buried = entry->value;
        covey_status status = buried->inquiry ? future_status(buried->inquiry) : COVEY_PENDING;
        if (status == COVEY_OK) { /* a removal moves the other entries */
            grave_free(within, map_remove(&within->dead_agents, entry->key));
            burials_review(within);
            return;
        }
        if (status != COVEY_PENDING &&
            clock_now() - buried->asked_at > within->runtime->lease / INQUIRIES_PER_LEASE)
            grave_inquire(within, buried);
    }
}

void burials_free(job *within)
{
    MAP_FOR_EACH (entry, &within->dead_agents)
        grave_free(within, entry->value);
    map_clear(&within->dead_agents);
}
