#include "actors/shape/members.h"

#include "base/settings.h"

#include <string.h>

static member_group *members_create(local_job *job, members_kind kind, uint32_t count)
{
    member_group *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    *made =
        (member_group){.references = 1, .job = job, .kind = kind, .count = count, .per_place = 1};
    list_init(&made->rooms);
    list_init(&made->unsent_casts);
    runtime_retain(job->runtime);
    return made;
}

covey_status members_of_hosts(local_job *job, const member_group *earlier, const covey_ref *agents,
                              uint32_t count, member_group **hosts)
{
    uint32_t before = earlier ? earlier->count : 0;
    if (!count || count > MESH_RANKS - before)
        return fail(COVEY_LIMIT, "a job has from 1 to %u hosts", MESH_RANKS);
    member_group *made = members_create(job, MEMBERS_HOSTS, before + count);
    if (!made || !(made->agents = calloc(made->count, sizeof *made->agents))) {
        members_release(made);
        return fail_no_memory();
    }
    memcpy(made->agents + before, agents, count * sizeof *agents);
    covey_status status = COVEY_OK;
    if (earlier) {
        memcpy(made->agents, earlier->agents, before * sizeof *agents);
        made->id = earlier->id;
        made->fan_out = earlier->fan_out;
    } else {
        made->fan_out = (uint32_t)setting_number(SETTING_FAN_OUT);
        status = random_id(&made->id);
    }
    if (status == COVEY_OK)
        *hosts = made;
    else
        members_release(made);
    return status;
}

static bool procs_have(uint64_t id, uint32_t count, uint64_t process)
{
    uint32_t rank;
    return proc_rank(id, process, &rank) && rank < count;
}

covey_status members_on(member_group *base, const view *placed_on, uint32_t per_place, uint64_t id,
                        const char *name, member_group **group)
{
    local_job *job = base->job;
    members_kind kind = base->kind == MEMBERS_HOSTS ? MEMBERS_PROCS : MEMBERS_ACTORS;
    uint32_t count = view_size(placed_on) * per_place;
    member_group *made = members_create(job, kind, count);
    if (!made || !(made->ranks = calloc(count, sizeof *made->ranks)) ||
        !(made->name = strdup(name)) ||
        (kind == MEMBERS_PROCS &&
         barrier_group_get(job->net, procs_have, id, count, &made->barriers) != COVEY_OK)) {
        members_release(made);
        return fail_no_memory();
    }
    made->id = id;
    made->base = members_retain(base);
    made->placed_on = *placed_on;
    made->per_place = per_place;

    lock_take(&job->lock);
    member_group *known = map_get(&job->members, id);
    if (known)
        known->references++;
    covey_status status = known ? COVEY_OK : map_put(&job->members, id, made);
    lock_drop(&job->lock);
    if (known || status != COVEY_OK)
        members_release(made);
    if (known && (known->kind != kind || known->count != count)) {
        members_release(known);
        return fail(COVEY_CORRUPT, "the mesh differs from the one that has its id");
    }
    if (status == COVEY_OK)
        *group = known ? known : made;
    return status;
}

member_group *job_hosts(local_job *job)
{
    lock_take(&job->lock);
    member_group *hosts = job->hosts;
    if (hosts)
        hosts->references++;
    lock_drop(&job->lock);
    return hosts;
}

member_group *members_retain(member_group *group)
{
    group->references++;
    return group;
}

void members_release(member_group *group)
{
    while (group) {
        for (size_t count = group->references; count > 1;) {
            if (atomic_compare_exchange_weak(&group->references, &count, count - 1))
                return;
        }
        local_job *job = group->job;
        lock_take(&job->lock);
        bool last = --group->references == 0;
        if (last && map_get(&job->members, group->id) == group)
            (void)map_remove(&job->members, group->id);
        lock_drop(&job->lock);
        if (!last)
            return;
        member_group *base = group->base ? group->base : group->newer;
        barrier_group_release(group->barriers);
        map_clear(&group->full);
        map_clear(&group->delayed);
        free(group->agents);
        free(group->ranks);
        free(group->name);
        free(group);
        runtime_release(job->runtime);
        group = base;
    }
}

covey_status members_keep(member_group *group)
{
    local_job *job = group->job;
    covey_status status = COVEY_OK;
    lock_take(&job->lock);
    if (!job->closed && !map_get(&job->kept, group->id) &&
        (status = map_put(&job->kept, group->id, group)) == COVEY_OK)
        members_retain(group);
    lock_drop(&job->lock);
    return status;
}

void members_release_kept(local_job *job)
{
    assert(job->closed);
    MAP_FOR_EACH (entry, &job->kept)
        members_release(entry->value);
    map_clear(&job->kept);
}

member_group *members_hosts(const member_group *group)
{
    while (group->base || group->newer)
        group = group->base ? group->base : group->newer;
    return (member_group *)group;
}

void hosts_note_newer(member_group *hosts, member_group *newer)
{
    members_retain(newer);
    for (member_group *last, *none = NULL; (last = members_hosts(hosts))->count < newer->count;
         none = NULL) {
        if (atomic_compare_exchange_strong(&last->newer, &none, newer))
            return;
    }
    members_release(newer);
}

uint32_t members_host(const member_group *group, uint32_t rank)
{
    uint32_t moved_to = group->base ? group->ranks[rank].moved_to : 0;
    for (; group->base; group = group->base)
        rank = members_place(group, rank);
    return moved_to ? moved_to - 1 : rank;
}

void members_note_respawn(member_group *group, uint32_t rank, uint32_t incarnation,
                          uint32_t proc_incarnation, uint32_t moved_to)
{
    if (incarnation > MOST_RESPAWNS || proc_incarnation > MOST_RESPAWNS ||
        moved_to > members_hosts(group)->count)
        return;
    rank_state *state = &group->ranks[rank];
    lock_take(&group->job->lock);
    if (incarnation > state->incarnation || proc_incarnation > state->proc_incarnation) {
        group->moves += atomic_exchange(&state->moved_to, moved_to) != moved_to;
        state->incarnation = incarnation;
        state->proc_incarnation = proc_incarnation;
        group->respawns++;
    }
    lock_drop(&group->job->lock);
}

covey_ref members_ref(const member_group *group, uint32_t rank)
{
    if (group->kind == MEMBERS_HOSTS)
        return group->agents[rank];
    const rank_state *state = &group->ranks[rank];
    bool actors = group->kind == MEMBERS_ACTORS;
    const member_group *procs = actors ? group->base : group;
    uint32_t proc = actors ? members_place(group, rank) : rank;
    uint32_t host = members_host(group, rank); /* first, since it may be one that has just joined */
    covey_ref ref = members_hosts(group)->agents[host];
    ref.port |= PORT_OF_AGENT;
    ref.process = proc_id(procs->id, proc, actors ? state->proc_incarnation : state->incarnation);
    ref.actor = actors ? group->id + 1 + state->incarnation : ROOT_ACTOR;
    return ref;
}
