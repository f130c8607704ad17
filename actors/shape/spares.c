#include "actors/shape/spares.h"

/* The map's value is a host's stand-in. A host that has none yet has itself. */
static uint64_t entry_get(const local_job *job, uint64_t agent)
{
    return (uintptr_t)map_get(&job->lost_hosts, agent);
}

static void entry_put(local_job *job, uint64_t agent, uint64_t value)
{
    (void)map_put(&job->lost_hosts, agent, (void *)(uintptr_t)value); // NOLINT(performance-*)
}

void host_note_lost(local_job *job, uint64_t agent)
{
    lock_take(&job->lock);
    if (agent && !entry_get(job, agent))
        entry_put(job, agent, agent);
    lock_drop(&job->lock);
}

bool host_is_lost(local_job *job, uint64_t agent)
{
    lock_take(&job->lock);
    bool lost = entry_get(job, agent);
    lock_drop(&job->lock);
    return lost;
}

void host_note_stand_in(local_job *job, uint64_t lost, uint64_t stand_in)
{
    lock_take(&job->lock);
    entry_put(job, lost, stand_in);
    lock_drop(&job->lock);
}

uint64_t host_stand_in(local_job *job, uint64_t lost)
{
    lock_take(&job->lock);
    uint64_t host = lost, next;
    while ((next = entry_get(job, host)) && next != host)
        host = next;
    lock_drop(&job->lock);
    return next ? 0 : host;
}
