#include "actors/cast/recall.h"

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

covey_status origin_open(cast_origin *origin, uint64_t sequence, void *cast)
{
    COVEY_TRY(map_put(&origin->open, sequence, cast));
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

struct resident {
    list_node ended;
    uint64_t key, process;
    size_t spawns; /* that are open */
};

resident *resident_spawned(job_state *job, uint64_t key, uint64_t process)
{
    resident *actor = map_get(&job->relays->residents, key);
    if (actor && !actor->spawns) {
        list_remove(&actor->ended);
        job->relays->ended_resident_count--;
    } else if (!actor) {
        actor = calloc(1, sizeof *actor);
        if (!actor || map_put(&job->relays->residents, key, actor) != COVEY_OK) {
            free(actor);
            return NULL;
        }
    }
    actor->key = key;
    actor->process = process;
    actor->spawns++;
    return actor;
}

void resident_ended(job_state *job, resident *actor)
{
    if (!actor || --actor->spawns)
        return;
    list_append(&job->relays->ended_residents, &actor->ended);
    if (job->relays->ended_resident_count < RESIDENTS_KEPT) {
        job->relays->ended_resident_count++;
        return;
    }
    resident *oldest = CONTAINER_OF(list_shift(&job->relays->ended_residents), resident, ended);
    free(map_remove(&job->relays->residents, oldest->key));
}

bool resident_is_elsewhere(job_state *job, uint64_t key, uint64_t process)
{
    const resident *actor = map_get(&job->relays->residents, key);
    return actor && actor->process != process;
}

void recall_free(job_state *job)
{
    MAP_FOR_EACH (entry, &job->relays->origins)
        origin_free(entry->value);
    MAP_FOR_EACH (entry, &job->relays->residents)
        free(entry->value);
    map_clear(&job->relays->origins);
    map_clear(&job->relays->residents);
}
