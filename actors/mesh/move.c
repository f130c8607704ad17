#include "actors/mesh/move.h"

#include "actors/cast/cast.h"
#include "actors/mesh/supervisor.h"
#include "actors/shape/spares.h"
#include "base/log.h"

static uint64_t agent_of(const member_group *procs, uint32_t rank)
{
    uint32_t host = members_host(procs, rank);
    return members_hosts(procs)->agents[host].process;
}

/*
 * Adds to `busy` the agents that have running procs of the group. An actor's failure may tell of
 * its proc's death before the proc's own result has come.
 */
static covey_status busy_hosts_add(const member_group *procs, id_map *busy)
{
    for (uint32_t rank = 0; procs->kind == MEMBERS_PROCS && rank < procs->count; rank++) {
        if (procs->ranks[rank].life == RANK_RUNNING && !procs->ranks[rank].told)
            COVEY_TRY(map_put(busy, agent_of(procs, rank), busy));
    }
    return COVEY_OK;
}

/* Two hosts' worth of one mesh must not share a host: they would be given the same GPUs. */
static bool has_other_ranks(const member_group *procs, uint32_t rank, uint64_t agent)
{
    for (uint32_t other = 0; other < procs->count; other++) {
        if (other / procs->per_place != rank / procs->per_place && agent_of(procs, other) == agent)
            return true;
    }
    return false;
}

/* Whether a rank that began on the same host as this one has moved to a live host, and which. */
static bool neighbour_find(const member_group *procs, uint32_t rank, uint32_t *host)
{
    uint32_t first = rank - rank % procs->per_place;
    for (uint32_t other = first; other < first + procs->per_place; other++) {
        if (!host_is_lost(procs->job, agent_of(procs, other))) {
            *host = members_host(procs, other);
            return true;
        }
    }
    return false;
}

static covey_status spare_find(const member_group *procs, uint32_t rank, const id_map *busy,
                               uint32_t *host)
{
    local_job *job = procs->job;
    const member_group *hosts = members_hosts(procs);
    uint64_t lost = agent_of(procs, rank), stand_in = host_stand_in(job, lost);
    uint32_t best = hosts->count;
    for (uint32_t each = hosts->count; each-- > 0;) { /* programs take their hosts from the front */
        uint64_t agent = hosts->agents[each].process;
        bool is_spare = best == hosts->count && !map_get(busy, agent) && !host_is_lost(job, agent);
        if ((agent == stand_in || is_spare) && !has_other_ranks(procs, rank, agent))
            best = each;
    }
    if (best == hosts->count)
        return fail(COVEY_UNAVAILABLE,
                    "proc %u of %s cannot be respawned: its host is lost, and the job has no spare "
                    "one",
                    rank, procs->name);
    if (!stand_in) {
        host_note_stand_in(job, lost, hosts->agents[best].process);
        log_write(COVEY_LOG_WARNING, "host %u takes over the procs of a lost host", best);
    }
    *host = best;
    return COVEY_OK;
}

covey_status move_choose_host(const member_group *procs, uint32_t rank, uint32_t *host)
{
    *host = members_host(procs, rank);
    if (!host_is_lost(procs->job, agent_of(procs, rank)) || neighbour_find(procs, rank, host))
        return COVEY_OK;
    id_map busy = {0};
    covey_status status = COVEY_OK;
    LIST_FOR_EACH (node, &procs->job->supervisors->all)
        if (status == COVEY_OK)
            status = busy_hosts_add(CONTAINER_OF(node, owned_mesh, node)->mesh->group, &busy);
    if (status == COVEY_OK)
        status = spare_find(procs, rank, &busy, host);
    map_clear(&busy);
    return status;
}

void move_announce(const covey_mesh *moved)
{
    if (!moved->group->travelled)
        return;
    Covey__Mesh message;
    arena memory = {0};
    covey_status status = mesh_to_message_in(moved, &memory, &message);
    LIST_FOR_EACH (node, &moved->group->job->supervisors->all) {
        const covey_mesh *told = CONTAINER_OF(node, owned_mesh, node)->mesh;
        cast_spec spec = {.operation = OPERATION_MOVED,
                          .content = message_view_wrap(&message.base),
                          .timeout = COVEY_FOREVER};
        if (status == COVEY_OK && told->group->kind == MEMBERS_ACTORS &&
            (status = mesh_route(told, &spec.route)) == COVEY_OK)
            status = cast_issue(&spec, NULL);
    }
    arena_clear(&memory);
    if (status != COVEY_OK)
        log_write(COVEY_LOG_WARNING, "cannot tell other procs that a rank of %s has moved: %s",
                  moved->group->name, covey_error());
}

covey_status moves_describe(const local_job *job, arena *memory, Wire__SpawnActors *spawn)
{
    size_t most = 0;
    LIST_FOR_EACH (node, &job->supervisors->all)
        most += CONTAINER_OF(node, owned_mesh, node)->mesh->group->moves != 0;
    if (!most)
        return COVEY_OK;
    Covey__Mesh *messages = arena_alloc(memory, most * sizeof *messages);
    if (!messages || !(spawn->moved = arena_alloc(memory, most * sizeof *spawn->moved)))
        return fail_no_memory();
    LIST_FOR_EACH (node, &job->supervisors->all) {
        const covey_mesh *mesh = CONTAINER_OF(node, owned_mesh, node)->mesh;
        if (!mesh->group->moves || !mesh->group->travelled || spawn->n_moved == most)
            continue;
        COVEY_TRY(mesh_to_message_in(mesh, memory, messages));
        spawn->moved[spawn->n_moved++] = messages++;
    }
    return COVEY_OK;
}
