#include "actors/cast/dead_agents.h"

#include "actor/request.h"
#include "actors/shape/members.h"
#include "base/clock.h"
#include "base/future.h"

#include <string.h>

/* At most, and only while casts are being sent. */
#define INQUIRIES_PER_LEASE 8

typedef struct {
    covey_ref agent;
    covey_future *inquiry; /* if it may return */
    int64_t asked_at;
    char cause[];
} tombstone;

static void tombstone_inquire(job_state *job, tombstone *dead)
{
    job->relays->inquiries += !dead->inquiry;
    covey_future_release(dead->inquiry);
    dead->asked_at = clock_now();
    dead->inquiry =
        request_call(job->runtime->root, dead->agent, OPERATION_SYNC, NULL, COVEY_FOREVER);
}

static void tombstone_free(job_state *job, tombstone *dead)
{
    job->relays->inquiries -= dead->inquiry != NULL;
    covey_future_release(dead->inquiry);
    free(dead);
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

void dead_agent_add(job_state *job, covey_ref agent, const char *cause)
{
    size_t bytes = strlen(cause) + 1;
    tombstone *dead = dead_agent_cause(job, agent.process) ? NULL : calloc(1, sizeof *dead + bytes);
    if (!dead || map_put(&job->relays->dead_agents, agent.process, dead) != COVEY_OK) {
        free(dead);
        return;
    }
    dead->agent = agent;
    memcpy(dead->cause, cause, bytes);
    if (may_return(job, agent.process) && !job->net->closed)
        tombstone_inquire(job, dead);
}

const char *dead_agent_cause(job_state *job, uint64_t process)
{
    const tombstone *dead = map_get(&job->relays->dead_agents, process);
    return dead ? dead->cause : NULL;
}

// NOLINTNEXTLINE(misc-no-recursion): once for each agent that is back
void dead_agents_review(job_state *job)
{
    MAP_FOR_EACH (entry, &job->relays->dead_agents) {
        tombstone *dead = entry->value;
        covey_status status = dead->inquiry ? future_status(dead->inquiry) : COVEY_PENDING;
        if (status == COVEY_OK) { /* a removal moves the other entries */
            tombstone_free(job, map_remove(&job->relays->dead_agents, entry->key));
            dead_agents_review(job);
            return;
        }
        if (status != COVEY_PENDING &&
            clock_now() - dead->asked_at > job->runtime->lease / INQUIRIES_PER_LEASE)
            tombstone_inquire(job, dead);
    }
}

void dead_agents_free(job_state *job)
{
    MAP_FOR_EACH (entry, &job->relays->dead_agents)
        tombstone_free(job, entry->value);
    map_clear(&job->relays->dead_agents);
}
