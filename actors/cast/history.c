#include "actors/cast/history.h"

#include "base/clock.h"

static void origin_free(cast_origin *origin)
{
    map_clear(&origin->open);
    free(origin);
}

static void origins_prune(job_state *job, int64_t now)
{
    LIST_FOR_EACH (node, &job->relays->idle_origins) {
        cast_origin *oldest = CONTAINER_OF(node, cast_origin, idle);
        if (job->relays->origins.count < ENDINGS_KEPT ||
            now - oldest->idle_since < ORIGIN_LEASES * job->runtime->lease)
            return;
        list_remove(node);
        origin_free(map_remove(&job->relays->origins, oldest->key));
    }
}

cast_origin *origin_get(job_state *job, uint64_t key)
{
    cast_origin *origin = map_get(&job->relays->origins, key);
    if (origin)
        return origin;
    int64_t now = clock_now();
    origins_prune(job, now);
    origin = malloc(sizeof *origin);
    if (!origin || map_put(&job->relays->origins, key, origin) != COVEY_OK) {
        free(origin);
        return NULL;
    }
    *origin = (cast_origin){.key = key, .idle_since = now};
    list_append(&job->relays->idle_origins, &origin->idle);
    return origin;
}

covey_status origin_open(cast_origin *origin, uint64_t sequence, void *relay)
{
    COVEY_TRY(map_put(&origin->open, sequence, relay));
    origin->last_sequence = sequence;
    list_remove(&origin->idle);
    return COVEY_OK;
}

void origin_close(job_state *job, cast_origin *origin, uint64_t sequence)
{
    (void)map_remove(&origin->open, sequence);
    if (origin->open.count)
        return;
    origin->idle_since = clock_now();
    list_append(&job->relays->idle_origins, &origin->idle);
}

struct spawn_record {
    list_node ended;
    uint64_t key, process;
    size_t spawns; /* that are open */
};

spawn_record *spawn_record_open(job_state *job, uint64_t key, uint64_t process)
{
    spawn_record *actor = map_get(&job->relays->spawns, key);
    if (actor && !actor->spawns) {
        list_remove(&actor->ended);
        job->relays->ended_resident_count--;
    } else if (!actor) {
        actor = calloc(1, sizeof *actor);
        if (!actor || map_put(&job->relays->spawns, key, actor) != COVEY_OK) {
            free(actor);
            return NULL;
        }
    }
    actor->key = key;
    actor->process = process;
    actor->spawns++;
    return actor;
}

void spawn_record_close(job_state *job, spawn_record *actor)
{
    if (!actor || --actor->spawns)
        return;
    list_append(&job->relays->ended_residents, &actor->ended);
    if (job->relays->ended_resident_count < SPAWNS_KEPT) {
        job->relays->ended_resident_count++;
        return;
    }
    spawn_record *oldest =
        CONTAINER_OF(list_shift(&job->relays->ended_residents), spawn_record, ended);
    free(map_remove(&job->relays->spawns, oldest->key));
}

bool spawn_was_elsewhere(job_state *job, uint64_t key, uint64_t process)
{
    const spawn_record *actor = map_get(&job->relays->spawns, key);
    return actor && actor->process != process;
}

void history_free(job_state *job)
{
    MAP_FOR_EACH (entry, &job->relays->origins)
        origin_free(entry->value);
    MAP_FOR_EACH (entry, &job->relays->spawns)
        free(entry->value);
    map_clear(&job->relays->origins);
    map_clear(&job->relays->spawns);
}
