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

covey_status members_on(member_group *base, const view *placed_on, uint32_t per_place, uint64_t id,
                        const char *name, member_group **group)
{
    local_job *job = base->job;
    members_kind kind = base->kind == MEMBERS_HOSTS ? MEMBERS_PROCS : MEMBERS_ACTORS;
    uint32_t count = view_size(placed_on) * per_place;
    member_group *made = members_create(job, kind, count);
    if (!made || !(made->ranks = calloc(count, sizeof *made->ranks)) ||
        !(made->name = strdup(name))) {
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
    lock_take(&group->job->lock);
    group->references++;
    lock_drop(&group->job->lock);
    return group;
}

void members_release(member_group *group)
{
    while (group) {
        local_job *job = group->job;
        lock_take(&job->lock);
        bool last = --group->references == 0;
        if (last && map_get(&job->members, group->id) == group)
            (void)map_remove(&job->members, group->id);
        lock_drop(&job->lock);
        if (!last)
            return;
        member_group *base = group->base;
        map_clear(&group->full);
        map_clear(&group->holds);
        free(group->agents);
        free(group->ranks);
        free(group->name);
        free(group);
        runtime_release(job->runtime);
        group = base;
    }
}

covey_ref members_ref(const member_group *group, uint32_t rank)
{
    if (group->kind == MEMBERS_HOSTS)
        return group->agents[rank];
    const rank_state *state = &group->ranks[rank];
    bool actors = group->kind == MEMBERS_ACTORS;
    const member_group *procs = actors ? group->base : group;
    uint32_t proc = actors ? members_place(group, rank) : rank;
    covey_ref ref = procs->base->agents[members_place(procs, proc)];
    ref.port |= PORT_OF_AGENT;
    ref.process = proc_id(procs->id, proc, actors ? state->proc_incarnation : state->incarnation);
    ref.actor = actors ? group->id + 1 + state->incarnation : ROOT_ACTOR;
    return ref;
}
