/*
 * From where each subscriber reads.
 *
 * Subscribers that want the same blocks form a tree: the first reads from the publishers, and each
 * later one from a member that is whole or still filling, and has room for another follower. So the
 * publishers send each layout's bytes once. Such members wait in *pools*, oldest first, which makes
 * the tree as shallow as it can be and a choice cost the same however many there are.
 *
 * A relay on which a read has failed serves that version again only if nobody else can, and never
 * if its values had changed.
 */
#include "actors/weights/hub.h"

#include <stdlib.h>

/* More would make the tree shallower, but would share one relay's link among more followers. */
#define FOLLOWERS_MOST 2

/* ---- Layouts ---- */

static void pools_remove(hub_member *member)
{
    for (int kind = 0; kind < POOL_KINDS; kind++)
        list_remove(&member->in_pools[kind]);
}

void layout_leave(hub_member *member)
{
    hub_layout *layout = member->layout;
    pools_remove(member);
    list_remove(&member->in_layout);
    member->layout = NULL;
    if (layout && !--layout->count)
        free(map_remove(&member->group->model->layouts, layout->hash));
}

covey_status layout_join(hub_member *member, uint64_t hash)
{
    if (member->layout && member->layout->hash == hash)
        return COVEY_OK;
    id_map *layouts = &member->group->model->layouts;
    hub_layout *layout = map_get(layouts, hash);
    if (!layout) {
        if (!(layout = calloc(1, sizeof *layout)) || map_put(layouts, hash, layout) != COVEY_OK) {
            free(layout);
            return fail_no_memory();
        }
        layout->hash = hash;
        list_init(&layout->members);
    }
    layout_leave(member);
    member->layout = layout;
    layout->count++;
    list_append(&layout->members, &member->in_layout);
    return COVEY_OK;
}

/* ---- The tree ---- */

void fill_unlink(hub_member *member)
{
    hub_member *relay = member->upstream;
    if (!relay)
        return;
    list_remove(&member->as_follower);
    member->upstream = NULL;
    relay->follower_count--;
    pools_add(relay);
}

static void orphan_followers(hub_member *member)
{
    LIST_FOR_EACH (node, &member->followers) {
        hub_member *follower = CONTAINER_OF(node, hub_member, as_follower);
        follower->fill.orphaned = true;
        fill_unlink(follower);
        orphan_followers(follower);
    }
}

void fill_cut(hub_member *member)
{
    member->fill.running = false;
    fill_unlink(member);
    orphan_followers(member);
}

/* How many fills a follower of `relay` would have to wait for. */
static uint32_t relay_depth(const hub_member *relay)
{
    return relay->fill.running ? relay->fill.depth : 0;
}

static bool takes_patches(const hub_member *member)
{
    return member->wants_patches && (member->versions[0].number || member->versions[1].number);
}

void fill_link(hub_member *member, hub_member *relay)
{
    orphan_followers(member);
    member->fill.patching = takes_patches(member) && (!relay || relay->fill.patching);
    member->fill.depth = 1 + (relay ? relay_depth(relay) : 0);
    member->last_relay = relay ? relay->key : 0;
    if (relay) {
        member->fill.source = relay_epoch(relay, member->fill.version, &(uint32_t){0});
        member->upstream = relay;
        relay->follower_count++;
        list_append(&relay->followers, &member->as_follower);
    }
    pools_add(member);
}

uint64_t relay_epoch(const hub_member *member, version_id version, uint32_t *copy)
{
    uint64_t epoch = 0;
    if (member_holds(member, version)) {
        *copy = !same_version(version_of(member, 0), version);
        epoch = member->epochs[*copy];
    } else if (member_fetches(member, version) && !member->fill.orphaned) {
        *copy = member->fill.copy;
        epoch = member->fill.epoch;
    }
    return member->silent || member->absent || epoch == member->changed_epoch ? 0 : epoch;
}

/* ---- Pools ---- */

/* It can take another follower of the model's latest version. */
static bool is_free_relay(const hub_member *member, pool_kind kind)
{
    uint64_t epoch = relay_epoch(member, member->group->model->version, &(uint32_t){0});
    return epoch && epoch != member->suspect_epoch && member->follower_count < FOLLOWERS_MOST &&
           (kind != POOL_PATCHING || member->fill.patching);
}

static uint64_t pool_key(const hub_member *member, pool_kind kind)
{
    uint64_t host[2] = {0};
    if (kind == POOL_HOST)
        memcpy(host, member->ref.host, sizeof host);
    return hash_mix(hash_mix(hash_mix(member->layout->hash + kind) ^ host[0]) ^ host[1]);
}

/* If memory has run out, the member's place goes to others, or to the publishers. */
void pools_add(hub_member *member)
{
    id_map *pools = &member->group->model->pools;
    for (pool_kind kind = 0; member->layout && kind < POOL_KINDS; kind++) {
        if (!list_empty(&member->in_pools[kind]) || !is_free_relay(member, kind))
            continue;
        list_node *pool = map_get(pools, pool_key(member, kind));
        if (!pool) {
            pool = malloc(sizeof *pool);
            if (!pool || map_put(pools, pool_key(member, kind), pool) != COVEY_OK) {
                free(pool);
                return;
            }
            list_init(pool);
        }
        list_append(pool, &member->in_pools[kind]);
    }
}

void pools_clear(hub_model *model)
{
    MAP_FOR_EACH (entry, &model->pools) {
        while (list_shift(entry->value))
            continue;
        free(entry->value);
    }
    map_clear(&model->pools);
}

/* Members that are no longer free leave the pool here, and pools_add() brings them back. */
static hub_member *pool_first(const hub_member *member, pool_kind kind)
{
    list_node *pool = map_get(&member->group->model->pools, pool_key(member, kind));
    for (; pool && !list_empty(pool); (void)list_shift(pool)) {
        hub_member *relay = CONTAINER_OF(pool->next - kind, hub_member, in_pools);
        if (is_free_relay(relay, kind))
            return relay;
    }
    return NULL;
}

/* ---- Choosing ---- */

bool reads_directly(const hub_member *member)
{
    const hub_member *publisher = member->group->model->facts.on_one_host;
    return member->copies_by_cpu && publisher && on_one_host(publisher, member);
}

static hub_member *pooled_relay(const hub_member *member)
{
    hub_member *first = pool_first(member, POOL_HOST);
    pool_kind kind = first ? POOL_HOST : takes_patches(member) ? POOL_PATCHING : POOL_ANY;
    if (!first && !(first = pool_first(member, kind)))
        return NULL;
    /* The member has a plan for its last relay, so that one is worth a step more. */
    hub_member *last = map_get(&member->group->model->hub->members, member->last_relay);
    bool will_do = last && last->layout == member->layout && is_free_relay(last, kind) &&
                   (kind != POOL_HOST || on_one_host(last, member)) &&
                   relay_depth(last) <= relay_depth(first) + 1;
    return will_do ? last : first;
}

/* For a latecomer that the publishers cannot serve: any relay is better than none. */
static hub_member *any_relay(const hub_member *member, version_id version)
{
    hub_member *best = NULL;
    int best_score = -1;
    LIST_FOR_EACH (node, &member->layout->members) {
        hub_member *other = CONTAINER_OF(node, hub_member, in_layout);
        uint64_t epoch = other == member ? 0 : relay_epoch(other, version, &(uint32_t){0});
        int score = 4 * (epoch != other->suspect_epoch) +
                    2 * (other->follower_count < FOLLOWERS_MOST) + on_one_host(other, member);
        if (epoch && score > best_score) {
            best_score = score;
            best = other;
        }
    }
    return best;
}

hub_member *relay_choose(hub_member *member, version_id version)
{
    const hub_model *model = member->group->model;
    if (model->on_offer)
        return reads_directly(member) ? NULL : pooled_relay(member);
    hub_member *relay = same_version(version, model->version) ? pooled_relay(member) : NULL;
    return relay ? relay : any_relay(member, version);
}

version_id newest_nearby(const hub_member *member)
{
    version_id newest = {0};
    if (pool_first(member, POOL_ANY))
        return member->group->model->version;
    LIST_FOR_EACH (node, &member->layout->members) {
        const hub_member *other = CONTAINER_OF(node, hub_member, in_layout);
        for (uint32_t copy = 0; copy < 2; copy++) {
            version_id version = version_of(other, copy);
            if (version.number > newest.number &&
                (other == member || relay_epoch(other, version, &(uint32_t){0})))
                newest = version;
        }
    }
    return newest;
}
