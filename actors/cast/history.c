#include "actors/cast/history.h"

#include "base/clock.h"

/*
 * Forgetting an origin would let a repeat of its casts be delivered again. A repeat comes within
 * three leases for each relay above, and no tree is 21 deep.
 */
#define ORIGIN_LEASES 64

struct spawn_record {
    bounded_entry entry;
    uint64_t process;
    size_t open; /* spawns: a respawn may begin before the old actor's end is known */
};

static void origin_free(void *origin)
{
    map_clear(&((cast_origin *)origin)->open);
    free(origin);
}

cast_origin *origin_get(job_state *job, uint64_t key)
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

covey_status origin_open(job_state *job, cast_origin *origin, uint64_t sequence, void *relay)
{
    COVEY_TRY(map_put(&origin->open, sequence, relay));
    origin->last_sequence = sequence;
    bounded_revive(&job->relays->origins, &origin->entry);
    return COVEY_OK;
}

void origin_close(job_state *job, cast_origin *origin, uint64_t sequence)
{
    (void)map_remove(&origin->open, sequence);
    if (origin->open.count)
        return;
    origin->idle_since = clock_now();
    (void)bounded_retire(&job->relays->origins, &origin->entry);
}

spawn_record *spawn_record_open(job_state *job, uint64_t key, uint64_t process)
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
    record->open++;
    return record;
}

void spawn_record_close(job_state *job, spawn_record *record)
{
    if (record && --record->open == 0)
        free(bounded_retire(&job->relays->spawns, &record->entry));
}

bool spawn_was_elsewhere(job_state *job, uint64_t key, uint64_t process)
{
    const spawn_record *record = bounded_get(&job->relays->spawns, key);
    return record && record->process != process;
}

void history_free(job_state *job)
{
    bounded_clear(&job->relays->origins, origin_free);
    bounded_clear(&job->relays->spawns, free);
}
