#include "actors/cast/history.h"

#include "actors/shape/members.h"
#include "base/clock.h"

#include <string.h>

/*
 * Forgetting an origin would let a repeat of its casts be delivered again. A repeat comes within
 * three leases for each relay above, and no tree is 21 deep.
 */
#define ORIGIN_LEASES 64

struct spawn_record {
    bounded_entry entry;
    uint64_t process, relay, successor;
    size_t open; /* spawns: a respawn may begin before the old actor's end is known */
};

static void origin_free(void *origin)
{
    map_clear(&((cast_origin *)origin)->open);
    free(origin);
}

cast_origin *origin_get(local_job *job, uint64_t key)
{
    bounded_table *origins = &job->relays->origins;
    cast_origin *origin = bounded_get(origins, key);
    if (origin)
        return origin;
    int64_t now = clock_now();
    while (origins->entries.count >= ENDINGS_KEPT && (origin = bounded_oldest(origins)) &&
           now - origin->idle_since >= ORIGIN_LEASES * job->runtime->lease) {
        bounded_remove(origins, &origin->entry);
        origin_free(origin);
    }
    origin = calloc(1, sizeof *origin);
    if (!origin || bounded_put(origins, key, &origin->entry) != COVEY_OK) {
        free(origin);
        return NULL;
    }
    origin->idle_since = now;
    (void)bounded_retire(origins, &origin->entry);
    return origin;
}

covey_status origin_open(local_job *job, cast_origin *origin, uint64_t sequence, void *relay)
{
    COVEY_TRY(map_put(&origin->open, sequence, relay));
    origin->last_sequence = sequence;
    bounded_revive(&job->relays->origins, &origin->entry);
    return COVEY_OK;
}

void origin_close(local_job *job, cast_origin *origin, uint64_t sequence)
{
    (void)map_remove(&origin->open, sequence);
    if (origin->open.count)
        return;
    origin->idle_since = clock_now();
    (void)bounded_retire(&job->relays->origins, &origin->entry);
}

spawn_record *spawn_record_open(local_job *job, uint64_t key, uint64_t process, uint64_t relay)
{
    bounded_table *spawns = &job->relays->spawns;
    spawn_record *record = bounded_get(spawns, key);
    if (!record) {
        record = calloc(1, sizeof *record);
        if (!record || bounded_put(spawns, key, &record->entry) != COVEY_OK) {
            free(record);
            return NULL;
        }
    }
    bounded_revive(spawns, &record->entry);
    record->process = process;
    record->relay = relay;
    record->successor = 0;
    record->open++;
    return record;
}

void spawn_expect(local_job *job, uint64_t key, uint64_t relay, uint64_t successor)
{
    spawn_record *record = bounded_get(&job->relays->spawns, key);
    if (record && record->relay == relay)
        record->successor = successor;
}

uint64_t spawn_expected(local_job *job, uint64_t key)
{
    const spawn_record *record = bounded_get(&job->relays->spawns, key);
    return record ? record->successor : 0;
}

void spawn_expect_none(local_job *job, uint64_t key)
{
    spawn_record *record = bounded_get(&job->relays->spawns, key);
    if (record)
        record->successor = 0;
}

void spawn_record_close(local_job *job, spawn_record *record)
{
    if (record && --record->open == 0)
        free(bounded_retire(&job->relays->spawns, &record->entry));
}

bool spawn_was_elsewhere(local_job *job, uint64_t key, uint64_t process)
{
    const spawn_record *record = bounded_get(&job->relays->spawns, key);
    return record && record->process != process;
}

/* ---- Dead agents ---- */

/*
 * An inquiry is made only while casts are being sent. The pause between two starts at an eighth of
 * a lease and doubles after every fourth, so the last comes about 500 leases after the loss.
 */
#define INQUIRIES_PER_LEASE 8
#define INQUIRIES_PER_PAUSE 4
#define MOST_INQUIRIES 40

typedef struct {
    covey_ref agent;
    covey_future *inquiry; /* if it may return */
    int64_t asked_at;
    unsigned asked;
    char cause[];
} tombstone;

static void tombstone_inquire(local_job *job, tombstone *dead)
{
    job->relays->inquiries += !dead->inquiry;
    covey_future_release(dead->inquiry);
    dead->asked_at = clock_now();
    if (dead->asked++ == MOST_INQUIRIES) {
        job->relays->inquiries--;
        dead->inquiry = NULL;
        return;
    }
    dead->inquiry =
        request_call(job->runtime->root, dead->agent, OPERATION_SYNC, NULL, COVEY_FOREVER);
}

static void tombstone_free(local_job *job, tombstone *dead)
{
    job->relays->inquiries -= dead->inquiry != NULL;
    covey_future_release(dead->inquiry);
    free(dead);
}

static bool may_return(local_job *job, uint64_t process)
{
    if (job->own_agent)
        return process != job->own_agent;
    lock_take(&job->lock);
    const member_group *hosts = job->hosts; /* NULL in an agent */
    bool of_another_job = hosts;
    for (uint32_t i = 0; of_another_job && i < hosts->count; i++)
        of_another_job = hosts->agents[i].process != process;
    lock_drop(&job->lock);
    return of_another_job;
}

void dead_agent_add(local_job *job, covey_ref agent, const char *cause)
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

const char *dead_agent_cause(local_job *job, uint64_t process)
{
    const tombstone *dead = map_get(&job->relays->dead_agents, process);
    return dead ? dead->cause : NULL;
}

// NOLINTNEXTLINE(misc-no-recursion): once for each agent that is back
void dead_agents_review(local_job *job)
{
    MAP_FOR_EACH (entry, &job->relays->dead_agents) {
        tombstone *dead = entry->value;
        covey_status status = dead->inquiry ? future_status(dead->inquiry) : COVEY_PENDING;
        if (status == COVEY_OK) { /* a removal moves the other entries */
            tombstone_free(job, map_remove(&job->relays->dead_agents, entry->key));
            dead_agents_review(job);
            return;
        }
        covey_duration pause = job->runtime->lease / INQUIRIES_PER_LEASE
                               << dead->asked / INQUIRIES_PER_PAUSE;
        if (status != COVEY_PENDING && clock_now() - dead->asked_at > pause)
            tombstone_inquire(job, dead);
    }
}

void dead_agents_free(local_job *job)
{
    MAP_FOR_EACH (entry, &job->relays->dead_agents)
        tombstone_free(job, entry->value);
    map_clear(&job->relays->dead_agents);
}

void history_free(local_job *job)
{
    bounded_clear(&job->relays->origins, origin_free);
    bounded_clear(&job->relays->spawns, free);
    dead_agents_free(job);
}
