#include "actor/mesh_actor_table.h"

#include "actor/call.h"
#include "actor/mailbox.h"
#include "actor/runtime.h"
#include "base/clock.h"

/* How long mail waits for its spawn, which may be held up by a silent peer and a silent relay. */
#define LEASES_TO_SPAWN 4

/* Only the loop frees an entry, and only after its actor has gone. */
typedef struct {
    bounded_entry listed;
    covey_runtime *runtime;
    uint64_t id;
    covey_ctx *waiting;        /* the reserved actor, until it is claimed or abandoned */
    covey_token *life;         /* once it is claimed */
    covey_token *gone;         /* ends after its cleanup */
    covey_future *predecessor; /* `gone` of the incarnation that it waits for */
    loop_timer expiry;
    future_watcher watcher;
    loop_task ended;
} mesh_actor;

static uint64_t key_base(uint64_t key)
{
    return key - key % MESH_ACTOR_INCARNATIONS;
}

/* Under the lock. */
static covey_ctx *waiting_take(mesh_actor *entry)
{
    covey_ctx *actor = entry ? entry->waiting : NULL;
    if (actor)
        entry->waiting = NULL;
    return actor;
}

static void entry_free(void *arg)
{
    mesh_actor *entry = arg;
    (void)loop_timer_stop(entry->runtime->loop, &entry->expiry);
    call_release(entry->life);
    call_release(entry->gone);
    covey_future_release(entry->predecessor);
    free(entry);
}

static void on_ended(loop_task *task)
{
    mesh_actor *entry = CONTAINER_OF(task, mesh_actor, ended);
    mesh_actor_table *table = &entry->runtime->mesh_actors;
    write_lock_take(&table->lock);
    mesh_actor *forgotten = bounded_retire(&table->actors, &entry->listed);
    if (forgotten && map_get(&table->latest, key_base(forgotten->listed.key)) == forgotten)
        (void)map_remove(&table->latest, key_base(forgotten->listed.key));
    write_lock_drop(&table->lock);
    if (forgotten)
        entry_free(forgotten);
}

static void on_gone(future_watcher *watcher, covey_future *gone)
{
    (void)gone;
    mesh_actor *entry = CONTAINER_OF(watcher, mesh_actor, watcher);
    loop_post(entry->runtime->loop, &entry->ended);
}

static void on_expiry(loop_timer *timer)
{
    mesh_actor *entry = CONTAINER_OF(timer, mesh_actor, expiry);
    write_lock_take(&entry->runtime->mesh_actors.lock);
    covey_ctx *actor = waiting_take(entry);
    write_lock_drop(&entry->runtime->mesh_actors.lock);
    if (actor && actor->gate & GATE_CLOSED) /* it was only asked to stop, which is no failure */
        (void)actor_abandon(actor, COVEY_OK);
    else if (actor)
        (void)actor_abandon(
            actor, fail(COVEY_NOT_FOUND, "it was never spawned in this proc, or ended long ago"));
}

/* Reserves a slot for the key. It replaces any entry that the key had, which was abandoned. */
static covey_status entry_add(covey_runtime *runtime, uint64_t key, mesh_actor **added)
{
    mesh_actor_table *table = &runtime->mesh_actors;
    assert_locked(&table->lock.writer);
    if (table->closed)
        return fail(COVEY_NOT_DELIVERED, "the proc is stopping");
    mesh_actor *entry = malloc(sizeof *entry);
    if (!entry)
        return fail_no_memory();
    *entry = (mesh_actor){.runtime = runtime,
                          .gone = call_create(runtime, COVEY_FOREVER),
                          .expiry.fire = on_expiry,
                          .watcher.fire = on_gone,
                          .ended.run = on_ended};
    covey_status status =
        entry->gone ? bounded_put(&table->actors, key, &entry->listed) : COVEY_NO_MEMORY;
    if (status == COVEY_OK && (status = actor_reserve(runtime, &entry->waiting)) != COVEY_OK)
        bounded_remove(&table->actors, &entry->listed);
    if (status != COVEY_OK) {
        entry_free(entry);
        return status;
    }
    covey_ctx *actor = entry->waiting;
    entry->id = actor->id;
    entry->gone->shared = true;
    future_watch(&entry->gone->future, &entry->watcher);
    lock_take(&actor->lock);
    actor->id = key;
    call_park(actor, &actor->parked, entry->gone, PARKED_MONITOR);
    lock_drop(&actor->lock);
    loop_timer_start(runtime->loop, &entry->expiry, clock_after(LEASES_TO_SPAWN * runtime->lease));
    *added = entry;
    return COVEY_OK;
}

/*
 * Under either lock. The slot for `*key`, or 0 if a later incarnation has replaced it. False if the
 * key is new; incarnation 0 has then been turned into the one to reserve.
 */
static bool slot_find(const mesh_actor_table *table, uint64_t *key, uint64_t *id)
{
    const mesh_actor *entry = bounded_get(&table->actors, *key), *latest = NULL;
    if (!entry)
        latest = map_get(&table->latest, key_base(*key));
    if (*key == key_base(*key))
        entry = latest ? latest : bounded_get(&table->actors, ++*key);
    *id = entry ? entry->id : 0;
    return entry || (latest && latest->listed.key > *key);
}

static covey_status slot_find_or_reserve(covey_runtime *runtime, uint64_t key, uint64_t *id)
{
    if (slot_find(&runtime->mesh_actors, &key, id))
        return COVEY_OK;
    mesh_actor *entry;
    COVEY_TRY(entry_add(runtime, key, &entry));
    *id = entry->id;
    return COVEY_OK;
}

covey_status mesh_actor_resolve(covey_runtime *runtime, uint64_t key, uint64_t *id)
{
    mesh_actor_table *table = &runtime->mesh_actors;
    read_lock_take(&table->lock);
    bool known = slot_find(table, &(uint64_t){key}, id);
    read_lock_drop(&table->lock);
    if (LIKELY(known))
        return COVEY_OK;
    write_lock_take(&table->lock);
    covey_status status = slot_find_or_reserve(runtime, key, id);
    write_lock_drop(&table->lock);
    return status;
}

/*
 * What a new incarnation waits for. An abandoned one goes without waiting for its own predecessor,
 * which must then be waited for in its place.
 */
static covey_future *last_to_go(const mesh_actor *latest)
{
    bool pending = future_status(&latest->gone->future) == COVEY_PENDING;
    return covey_future_retain(pending ? &latest->gone->future : latest->predecessor);
}

static covey_status entry_claim(covey_runtime *runtime, uint64_t key, const mesh_actor *latest,
                                claimed_actor *claim)
{
    mesh_actor_table *table = &runtime->mesh_actors;
    assert_locked(&table->lock.writer);
    if (latest && latest->listed.key >= key)
        return fail(COVEY_INVALID, "the actor has been spawned already");
    mesh_actor *entry = bounded_get(&table->actors, key);
    if (!entry || !entry->waiting)
        COVEY_TRY(entry_add(runtime, key, &entry));
    covey_token *life = call_create(runtime, COVEY_FOREVER);
    if (!life || map_put(&table->latest, key_base(key), entry) != COVEY_OK) {
        call_release(life);
        return fail_no_memory();
    }
    (void)loop_timer_stop(runtime->loop, &entry->expiry);
    life->shared = true;
    entry->life = life;
    entry->predecessor = latest ? last_to_go(latest) : NULL;
    *claim = (claimed_actor){waiting_take(entry), &life->future,
                             covey_future_retain(entry->predecessor)};
    lock_take(&claim->actor->lock);
    call_park(claim->actor, &claim->actor->parked, life, PARKED_OWNER);
    lock_drop(&claim->actor->lock);
    return COVEY_OK;
}

covey_status mesh_actor_claim(covey_runtime *runtime, uint64_t key, claimed_actor *claim)
{
    if (!(key & MESH_ACTOR_BIT) || key == key_base(key))
        return fail(COVEY_INVALID, "a spawn needs a key with an incarnation");
    mesh_actor_table *table = &runtime->mesh_actors;
    write_lock_take(&table->lock);
    const mesh_actor *latest = map_get(&table->latest, key_base(key));
    uint64_t replaced = latest ? latest->id : 0;
    covey_status status = entry_claim(runtime, key, latest, claim);
    /*
     * Mail for incarnation 0 reserves incarnation 1 if none has been claimed. In a respawned proc
     * the first claim is a later one, so that reserved slot would wait in vain.
     */
    covey_ctx *unborn =
        status == COVEY_OK ? waiting_take(bounded_get(&table->actors, key_base(key) + 1)) : NULL;
    write_lock_drop(&table->lock);
    COVEY_TRY(status);
    if (unborn)
        (void)actor_abandon(unborn, fail(COVEY_KILLED, "it has been respawned"));
    if (replaced)
        (void)actor_halt(runtime, replaced, true);
    return COVEY_OK;
}

covey_future *mesh_actor_life(covey_runtime *runtime, uint64_t id)
{
    if (!(id & MESH_ACTOR_BIT))
        return NULL;
    mesh_actor_table *table = &runtime->mesh_actors;
    read_lock_take(&table->lock);
    mesh_actor *entry = map_get(id == key_base(id) ? &table->latest : &table->actors.entries, id);
    covey_future *life = entry && entry->life ? &call_retain(entry->life)->future : NULL;
    read_lock_drop(&table->lock);
    return life;
}

void mesh_actor_table_close(covey_runtime *runtime)
{
    mesh_actor_table *table = &runtime->mesh_actors;
    for (;;) {
        covey_ctx *actor = NULL;
        write_lock_take(&table->lock);
        table->closed = true;
        MAP_FOR_EACH (each, &table->actors.entries) {
            if ((actor = waiting_take(each->value)))
                break;
        }
        write_lock_drop(&table->lock);
        if (!actor)
            return;
        (void)actor_abandon(actor, fail(COVEY_STOPPED, "the proc is stopping"));
    }
}

void mesh_actor_table_free(covey_runtime *runtime)
{
    mesh_actor_table *table = &runtime->mesh_actors;
    write_lock_take(&table->lock);
    bounded_clear(&table->actors, entry_free);
    map_clear(&table->latest);
    write_lock_drop(&table->lock);
}
