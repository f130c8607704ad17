/* Meshes that travel in messages. */
#include "actor/call.h"
#include "actors/mesh/mesh.h"

#include <string.h>

/* A handle caches its encoding until a respawn. Older ones stay: messages may point to them. */
typedef struct mesh_encoding {
    struct mesh_encoding *next;
    uint32_t respawns;
    size_t length;
    uint8_t bytes[];
} mesh_encoding;

void mesh_encodings_free(covey_mesh *mesh)
{
    for (mesh_encoding *encoding = mesh->encodings, *next; encoding; encoding = next) {
        next = encoding->next;
        free(encoding);
    }
}

/* As in a wire.Members. Ranks that restart together are neighbours, so few runs cover many. */
typedef struct {
    uint32_t first, count, incarnation, proc_incarnation, moved_to;
} respawned_run;

#define RUN_NUMBERS (sizeof(respawned_run) / sizeof(uint32_t))

static bool run_continues(const respawned_run *run, const respawned_run *next)
{
    return run->first + run->count == next->first && run->incarnation == next->incarnation &&
           run->proc_incarnation == next->proc_incarnation && run->moved_to == next->moved_to;
}

static covey_status members_to_wire(const member_group *group, arena *memory,
                                    Wire__Members *message)
{
    wire__members__init(message);
    message->id = group->id;
    message->name = group->name;
    message->per_place = group->per_place;
    message->respawned = arena_alloc(memory, group->count * sizeof(respawned_run));
    if (!message->respawned)
        return fail_no_memory();
    respawned_run *runs = (respawned_run *)message->respawned;
    size_t count = 0;
    for (uint32_t rank = 0; rank < group->count; rank++) {
        const rank_state *state = &group->ranks[rank];
        respawned_run own = {rank, 1, state->incarnation, state->proc_incarnation, state->moved_to};
        if (count && run_continues(&runs[count - 1], &own))
            runs[count - 1].count++;
        else if (own.incarnation || own.proc_incarnation || own.moved_to)
            runs[count++] = own;
    }
    message->n_respawned = count * RUN_NUMBERS;
    return view_to_wire(&group->placed_on, memory, &message->placed_on);
}

static covey_status mesh_encode(const covey_mesh *mesh, arena *memory, mesh_encoding **encoded)
{
    Wire__Mesh message = WIRE__MESH__INIT;
    Wire__Members parts[3];
    member_group *group = mesh->group;
    for (; group->base; group = group->base) {
        group->travelled = true;
        *(group->kind == MEMBERS_ACTORS ? &message.actors : &message.procs) = &parts[group->kind];
        COVEY_TRY(members_to_wire(group, memory, &parts[group->kind]));
    }
    group = members_hosts(group);
    message.tree = group->id;
    message.fan_out = group->fan_out;
    message.n_hosts = group->count;
    message.hosts = arena_alloc(memory, group->count * sizeof *message.hosts);
    Covey__Ref *hosts = arena_alloc(memory, group->count * sizeof *hosts);
    if (!message.hosts || !hosts)
        return fail_no_memory();
    for (uint32_t i = 0; i < group->count; i++)
        covey_ref_to_message(group->agents[i], message.hosts[i] = &hosts[i]);
    COVEY_TRY(view_to_wire(&mesh->shape, memory, &message.view));

    size_t length = wire__mesh__get_packed_size(&message);
    if (!(*encoded = malloc(sizeof **encoded + length)))
        return fail_no_memory();
    (*encoded)->length = wire__mesh__pack(&message, (*encoded)->bytes);
    return COVEY_OK;
}

covey_status covey_mesh_to_message(const covey_mesh *shared, Covey__Mesh *message)
{
    COVEY_TRY(mesh_check(shared, ~0U, "encode"));
    COVEY_TRY(output_check(message, "the covey.Mesh"));
    covey_mesh *mesh = (covey_mesh *)shared;
    uint32_t respawns = mesh->group->respawns;
    mesh_encoding *encoding = mesh->encodings;
    if (!encoding || encoding->respawns != respawns) {
        arena memory = {0};
        covey_status status = mesh_encode(mesh, &memory, &encoding);
        arena_clear(&memory);
        COVEY_TRY(status);
        encoding->respawns = respawns;
        encoding->next = mesh->encodings;
        while (!atomic_compare_exchange_weak(&mesh->encodings, &encoding->next, encoding)) {
        }
    }
    covey__mesh__init(message);
    message->encoded = (ProtobufCBinaryData){encoding->length, encoding->bytes};
    return COVEY_OK;
}

covey_status mesh_to_message_in(const covey_mesh *mesh, arena *memory, Covey__Mesh *message)
{
    mesh_encoding *encoding;
    COVEY_TRY(mesh_encode(mesh, memory, &encoding));
    covey__mesh__init(message);
    message->encoded.len = encoding->length;
    if ((message->encoded.data = arena_alloc(memory, encoding->length)))
        memcpy(message->encoded.data, encoding->bytes, encoding->length);
    free(encoding);
    return message->encoded.data ? COVEY_OK : fail_no_memory();
}

static covey_status malformed(void)
{
    return fail(COVEY_CORRUPT, "the covey.Mesh is malformed");
}

static covey_status hosts_from_wire(local_job *job, const Wire__Mesh *message, arena *memory,
                                    member_group **hosts)
{
    if (!message->n_hosts || message->n_hosts > MESH_RANKS || message->fan_out < 2)
        return malformed();
    covey_ref *agents = arena_alloc(memory, message->n_hosts * sizeof *agents);
    if (!agents)
        return fail_no_memory();
    for (size_t i = 0; i < message->n_hosts; i++)
        agents[i] = covey_ref_from_message(message->hosts[i]);
    COVEY_TRY(members_of_hosts(job, NULL, agents, (uint32_t)message->n_hosts, hosts));
    (*hosts)->id = message->tree;
    (*hosts)->fan_out = message->fan_out;
    return COVEY_OK;
}

/* Replaces `*group` by the members that are placed on it. */
static covey_status members_from_wire(const Wire__Members *message, member_group **group)
{
    view placed_on;
    member_group *base = *group, *made;
    COVEY_TRY(view_from_wire(message->placed_on, base->count, &placed_on));
    bool actors = base->kind == MEMBERS_PROCS;
    bool is_key = message->id & MESH_ACTOR_BIT && message->id % MESH_ACTOR_INCARNATIONS == 0;
    if (!message->per_place || message->per_place > PROCS_PER_HOST ||
        message->per_place > MESH_RANKS / view_size(&placed_on) || !message->id ||
        (actors && (message->per_place != 1 || !is_key)))
        return malformed();
    COVEY_TRY(members_on(base, &placed_on, message->per_place, message->id, message->name, &made));
    if (!actors)
        hosts_note_newer(made->base, base);
    members_release(base);
    *group = made;
    const respawned_run *runs = (const respawned_run *)message->respawned;
    uint32_t rank = 0; /* it only rises, so runs that overlap cost no more than one pass */
    for (size_t i = 0; i < message->n_respawned / RUN_NUMBERS; i++) {
        const respawned_run *run = &runs[i];
        for (rank = rank > run->first ? rank : run->first;
             rank < made->count && rank - run->first < run->count; rank++)
            members_note_respawn(made, rank, run->incarnation, run->proc_incarnation,
                                 run->moved_to);
    }
    return COVEY_OK;
}

static covey_status mesh_decode(covey_ctx *ctx, const Covey__Mesh *encoded, arena *memory,
                                member_group **group, covey_mesh **mesh)
{
    local_job *job;
    const Wire__Mesh *message;
    COVEY_TRY(job_of(ctx->runtime, &job));
    if (!encoded)
        return fail(COVEY_INVALID, "the covey.Mesh is absent");
    COVEY_TRY(decode_message(&wire__mesh__descriptor, encoded->encoded.data, encoded->encoded.len,
                             memory, &message));
    if (message->actors && !message->procs)
        return malformed();
    COVEY_TRY(hosts_from_wire(job, message, memory, group));
    if (message->procs)
        COVEY_TRY(members_from_wire(message->procs, group));
    if (message->actors)
        COVEY_TRY(members_from_wire(message->actors, group));
    covey_mesh like = {.owner = actor_slot_id(ctx), .sender = ctx->id};
    COVEY_TRY(view_from_wire(message->view, (*group)->count, &like.shape));
    return mesh_create(&like, *group, &like.shape, mesh);
}

covey_status covey_mesh_from_message(covey_ctx *ctx, const Covey__Mesh *message, covey_mesh **mesh)
{
    arena memory = {0};
    member_group *group = NULL;
    covey_status status = mesh_decode(ctx, message, &memory, &group, mesh);
    members_release(group);
    arena_clear(&memory);
    return status;
}

covey_status mesh_note_moved(covey_runtime *runtime, const Covey__Mesh *message)
{
    covey_mesh *mesh;
    COVEY_TRY(covey_mesh_from_message(runtime->root, message, &mesh));
    covey_status status = members_keep(mesh->group);
    mesh_drop(mesh);
    return status;
}

covey_status mesh_serve_moved(covey_runtime *runtime, request *req)
{
    arena memory = {0};
    const Covey__Mesh *message;
    covey_status status = decode_message(&covey__mesh__descriptor, req->content.data,
                                         req->content.length, &memory, &message);
    if (status == COVEY_OK)
        status = mesh_note_moved(runtime, message);
    arena_clear(&memory);
    if (status == COVEY_OK)
        (void)call_end(req->call, COVEY_OK, NULL, NULL);
    return status;
}
