#include "actor/keyed.h"

#include "actor/call.h"
#include "actor/runtime.h"
#include "base/clock.h"

/* A spawn may be held up behind a silent peer, and then behind a silent relay. */
#define LEASES_TO_SPAWN 4

typedef struct key_entry {
    covey_runtime *runtime;
    uint64_t id;
    covey_ctx *waiting; /* the reserved actor, until it is claimed or abandoned */
    covey_token *life;
    loop_timer expiry;
    uint64_t latest; /* in the entry of incarnation 1 */
} key_entry;

static uint64_t key_first(uint64_t key)
{
    return key - key % KEY_INCARNATIONS + 1;
}

static key_entry *entry_find(key_table *keys, uint64_t *key)
{
    if (*key % KEY_INCARNATIONS == 0) {
        key_entry *first = map_get(&keys->entries, key_first(*key));
        *key = first && first->latest ? first->latest : key_first(*key);
    }
    return map_get(&keys->entries, *key);
}

static void entry_abandon(key_entry *entry, covey_status status)
{
    key_table *keys = &entry->runtime->keys;
    pthread_mutex_lock(&keys->lock);
    covey_ctx *actor = entry->waiting;
    entry->waiting = NULL;
    pthread_mutex_unlock(&keys->lock);
    if (actor)
        (void)actor_abandon(actor, status);
}

static void on_expiry(loop_timer *timer)
{
    entry_abandon(CONTAINER_OF(timer, key_entry, expiry),
                  fail(COVEY_NOT_FOUND, "it was never spawned in this proc"));
}

/* Under the lock, as are the next two. */
static covey_status entry_add(covey_runtime *runtime, uint64_t key, key_entry **entry)
{
    if (runtime->keys.closed)
        return fail(COVEY_NOT_DELIVERED, "the proc is stopping");
    *entry = map_get(&runtime->keys.entries, key);
    if (*entry)
        return COVEY_OK;
    key_entry *made = calloc(1, sizeof *made);
    if (!made || map_put(&runtime->keys.entries, key, made) != COVEY_OK) {
        free(made);
        return fail_no_memory();
    }
    made->runtime = runtime;
    made->expiry.fire = on_expiry;
    *entry = made;
    return COVEY_OK;
}

static covey_status entry_reserve(key_entry *entry, uint64_t key)
{
    COVEY_TRY(actor_reserve(entry->runtime, &entry->waiting));
    entry->id = entry->waiting->id;
    lock_take(&entry->waiting->lock);
    entry->waiting->id = key;
    lock_drop(&entry->waiting->lock);
    return COVEY_OK;
}

static covey_status resolve(covey_runtime *runtime, uint64_t key, uint64_t *id)
{
    key_entry *entry = entry_find(&runtime->keys, &key);
    if (!entry)
        COVEY_TRY(entry_add(runtime, key, &entry));
    key_entry *first = map_get(&runtime->keys.entries, key_first(key));
    bool superseded = first && first->latest > key;
    if (!entry->id && !superseded) {
        COVEY_TRY(entry_reserve(entry, key));
        loop_timer_start(runtime->loop, &entry->expiry,
                         clock_after(LEASES_TO_SPAWN * runtime->lease));
    }
    *id = entry->id;
    return COVEY_OK;
}

covey_status keyed_resolve(covey_runtime *runtime, uint64_t key, uint64_t *id)
{
    pthread_mutex_lock(&runtime->keys.lock);
    covey_status status = resolve(runtime, key, id);
    pthread_mutex_unlock(&runtime->keys.lock);
    return status;
}

static covey_status claim(covey_runtime *runtime, uint64_t key, key_entry **entry,
                          key_entry **replaced)
{
    key_entry *first;
    COVEY_TRY(entry_add(runtime, key_first(key), &first));
    COVEY_TRY(entry_add(runtime, key, entry));
    if (first->latest >= key)
        return fail(COVEY_INVALID, "the actor has been spawned already");
    covey_token *life = call_create(runtime, COVEY_FOREVER);
    covey_status status = life ? COVEY_OK : COVEY_NO_MEMORY;
    if (status == COVEY_OK && !(*entry)->waiting)
        status = entry_reserve(*entry, key);
    if (status != COVEY_OK) {
        call_release(life);
        return status;
    }
    life->shared = true;
    (*entry)->life = life;
    *replaced = map_get(&runtime->keys.entries, first->latest ? first->latest : key_first(key));
    first->latest = key;
    return COVEY_OK;
}

covey_status keyed_claim(covey_runtime *runtime, uint64_t key, covey_ctx **actor,
                         covey_future **life)
{
    if (!(key & ACTOR_KEYED) || key % KEY_INCARNATIONS == 0)
        return fail(COVEY_INVALID, "a spawn needs a key with an incarnation");
    key_entry *entry = NULL, *replaced = NULL;
    pthread_mutex_lock(&runtime->keys.lock);
    covey_status status = claim(runtime, key, &entry, &replaced);
    if (status == COVEY_OK) {
        *actor = entry->waiting;
        entry->waiting = NULL;
    }
    uint64_t replaced_id = replaced ? replaced->id : 0;
    pthread_mutex_unlock(&runtime->keys.lock);
    COVEY_TRY(status);

    (void)loop_timer_stop(runtime->loop, &entry->expiry);
    lock_take(&(*actor)->lock);
    call_park(*actor, &(*actor)->parked, entry->life, PARKED_OWNER);
    lock_drop(&(*actor)->lock);
    *life = &entry->life->future;
    if (replaced && replaced != entry) {
        entry_abandon(replaced, fail(COVEY_KILLED, "it has been respawned"));
        (void)actor_halt(runtime, replaced_id, true);
    }
    return COVEY_OK;
}

covey_future *keyed_life(covey_runtime *runtime, uint64_t id)
{
    if (!(id & ACTOR_KEYED))
        return NULL;
    pthread_mutex_lock(&runtime->keys.lock);
    key_entry *entry = entry_find(&runtime->keys, &id);
    covey_future *life = entry && entry->life ? &call_retain(entry->life)->future : NULL;
    pthread_mutex_unlock(&runtime->keys.lock);
    return life;
}

void keys_close(covey_runtime *runtime)
{
    pthread_mutex_lock(&runtime->keys.lock);
    runtime->keys.closed = true;
    pthread_mutex_unlock(&runtime->keys.lock);
    MAP_FOR_EACH (each, &runtime->keys.entries)
        entry_abandon(each->value, fail(COVEY_STOPPED, "the proc is stopping"));
}

void keys_free(covey_runtime *runtime)
{
    pthread_mutex_lock(&runtime->keys.lock);
    MAP_FOR_EACH (each, &runtime->keys.entries) {
        key_entry *entry = each->value;
        (void)loop_timer_stop(runtime->loop, &entry->expiry);
        call_release(entry->life);
        free(entry);
    }
    map_clear(&runtime->keys.entries);
    pthread_mutex_unlock(&runtime->keys.lock);
}
