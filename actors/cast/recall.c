#include "actors/cast/recall.h"

#include "base/clock.h"

static void origin_free(cast_origin *origin)
{
    map_clear(&origin->open);
    free(origin);
}

static void origins_prune(job *within, int64_t now)
{
    LIST_FOR_EACH (node, &within->idle_origins) {
        cast_origin *oldest = CONTAINER_OF(node, cast_origin, idle);
        if (within->origins.count < ENDINGS_KEPT ||
            now - oldest->idle_since < ORIGIN_LEASES * within->runtime->lease)
            return;
        list_remove(node);
        origin_free(map_remove(&within->origins, oldest->key));
    }
}

cast_origin *origin_get(job *within, uint64_t key)
{
    cast_origin *origin = map_get(&within->origins, key);
    if (origin)
        return origin;
    int64_t now = clock_now();
    origins_prune(within, now);
    origin = malloc(sizeof *origin);
    if (!origin || map_put(&within->origins, key, origin) != COVEY_OK) {
        free(origin);
        return NULL;
    }
    *origin = (cast_origin){.key = key, .idle_since = now};
    list_append(&within->idle_origins, &origin->idle);
    return origin;
}

covey_status origin_open(cast_origin *origin, uint64_t sequence, void *cast)
{
    COVEY_TRY(map_put(&origin->open, sequence, cast));
    origin->last_sequence = sequence;
    list_remove(&origin->idle);
    return COVEY_OK;
}

void origin_close(job *within, cast_origin *origin, uint64_t sequence)
{
    (void)map_remove(&origin->open, sequence);
    if (origin->open.count)
        return;
    origin->idle_since = clock_now();
    list_append(&within->idle_origins, &origin->idle);
}

struct resident {
    list_node ended;
    uint64_t key, process;
    size_t spawns; /* that are open */
};

resident *resident_spawned(job *within, uint64_t key, uint64_t process)
{
    resident *actor = map_get(&within->residents, key);
    if (actor && !actor->spawns) {
        list_remove(&actor->ended);
        within->ended_resident_count--;
    } else if (!actor) {
        actor = calloc(1, sizeof *actor);
        if (!actor || map_put(&within->residents, key, actor) != COVEY_OK) {
            free(actor);
            return NULL;
        }
    }
    actor->key = key;
    actor->process = process;
    actor->spawns++;
    return actor;
}

void resident_ended(job *within, resident *actor)
{
    if (!actor || --actor->spawns)
        return;
    list_append(&within->ended_residents, &actor->ended);
    if (within->ended_resident_count < RESIDENTS_KEPT) {
        within->ended_resident_count++;
        return;
    }
    resident *oldest = CONTAINER_OF(list_shift(&within->ended_residents), resident, ended);
    free(map_remove(&within->residents, oldest->key));
}

bool resident_is_elsewhere(job *within, uint64_t key, uint64_t process)
{
    const resident *actor = map_get(&within->residents, key);
    return actor && actor->process != process;
}

void recall_free(job *within)
{
    MAP_FOR_EACH (entry, &within->origins)
        origin_free(entry->value);
    MAP_FOR_EACH (entry, &within->residents)
        free(entry->value);
    map_clear(&within->origins);
    map_clear(&within->residents);
}
