/* Handles and their shapes. */
#include "actors/mesh/mesh.h"

#include "actors/mesh/supervisor.h"
#include "actors/shape/spares.h"

#include <stdio.h>

covey_status output_check(const void *pointer, const char *what)
{
    return pointer ? COVEY_OK : fail(COVEY_INVALID, "the place for %s is NULL", what);
}

covey_status mesh_create(const covey_mesh *like, member_group *group, const view *shape,
                         covey_mesh **mesh)
{
    COVEY_TRY(output_check(mesh, "the new handle"));
    covey_mesh *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (covey_mesh){.references = 1,
                         .group = members_retain(group),
                         .shape = *shape,
                         .owner = like->owner,
                         .sender = like->sender};
    *mesh = made;
    return COVEY_OK;
}

covey_mesh *mesh_retain(covey_mesh *mesh)
{
    atomic_fetch_add_explicit(&mesh->references, 1, memory_order_relaxed);
    return mesh;
}

void mesh_drop(covey_mesh *mesh)
{
    if (!mesh || atomic_fetch_sub_explicit(&mesh->references, 1, memory_order_acq_rel) != 1)
        return;
    mesh_encodings_free(mesh);
    for (cast_route *route = mesh->route, *older; route; route = older) {
        older = route->older;
        route_release(route);
    }
    members_release(mesh->group);
    free(mesh);
}

static void on_owner_end(owned_resource *item)
{
    mesh_drop(CONTAINER_OF(item, covey_mesh, owned_resource));
}

covey_status mesh_give_to_owner(covey_mesh *mesh)
{
    mesh->owned_resource.release = on_owner_end;
    covey_status status = actor_own(mesh->group->job->runtime, mesh->owner, &mesh->owned_resource);
    if (status != COVEY_OK)
        mesh_drop(mesh);
    return status;
}

void covey_mesh_release(covey_mesh *mesh)
{
    if (!mesh || mesh->borrowed)
        return;
    if (mesh->owned_resource.release) {
        if (loop_is_inherited(mesh->group->job->loop))
            return;
        supervisor_let_go(mesh->group);
        if (!actor_disown(&mesh->owned_resource))
            return;
    }
    mesh_drop(mesh);
}

static covey_mesh *hosts_handle_find(covey_ctx *ctx, const member_group *hosts)
{
    covey_mesh *found = NULL;
    lock_take(&ctx->lock);
    actor_extra *extra = ctx->extra;
    for (list_node *node = extra ? extra->owned_resources.next : NULL;
         extra && node != &extra->owned_resources && !found; node = node->next) {
        owned_resource *item = CONTAINER_OF(node, owned_resource, node);
        covey_mesh *mesh =
            item->release == on_owner_end ? CONTAINER_OF(item, covey_mesh, owned_resource) : NULL;
        found = mesh && mesh->group == hosts ? mesh : NULL;
    }
    lock_drop(&ctx->lock);
    return found;
}

/* A handle to all of them. */
static covey_status hosts_handle_make(covey_ctx *ctx, member_group *hosts, covey_mesh **mesh)
{
    char text[32];
    (void)snprintf(text, sizeof text, "hosts=%u", hosts->count);
    covey_mesh like = {.owner = actor_slot_id(ctx), .sender = ctx->id};
    COVEY_TRY(view_make(NULL, text, &like.shape));
    return mesh_create(&like, hosts, &like.shape, mesh);
}

covey_mesh *covey_hosts(covey_ctx *ctx)
{
    local_job *job;
    if (job_of(ctx->runtime, &job) != COVEY_OK)
        return NULL;
    member_group *hosts = job_hosts(job);
    covey_mesh *mesh = hosts ? hosts_handle_find(ctx, hosts) : NULL;
    if (hosts && !mesh && hosts_handle_make(ctx, hosts, &mesh) == COVEY_OK) {
        mesh->borrowed = true;
        mesh = mesh_give_to_owner(mesh) == COVEY_OK ? mesh : NULL;
    }
    members_release(hosts);
    return mesh;
}

/* They get a tree of their own, since a view can leave out only evenly spaced hosts. */
static covey_status live_hosts_make(const member_group *all, member_group **live)
{
    covey_ref *agents = malloc(all->count * sizeof *agents);
    if (!agents)
        return fail_no_memory();
    uint32_t count = 0;
    for (uint32_t i = 0; i < all->count; i++) {
        if (!host_is_lost(all->job, all->agents[i].process))
            agents[count++] = all->agents[i];
    }
    covey_status status = count ? members_of_hosts(all->job, NULL, agents, count, live)
                                : fail(COVEY_UNAVAILABLE, "the job has lost all of its hosts");
    free(agents);
    return status;
}

covey_status covey_hosts_live(covey_ctx *ctx, covey_mesh **hosts)
{
    local_job *job;
    COVEY_TRY(job_of(ctx->runtime, &job));
    member_group *all = job_hosts(job), *live = NULL;
    covey_status status =
        all ? live_hosts_make(all, &live) : fail(COVEY_STOPPED, "the job has ended");
    if (status == COVEY_OK)
        status = hosts_handle_make(ctx, live->count == all->count ? all : live, hosts);
    members_release(live);
    members_release(all);
    return status;
}

bool covey_mesh_host_lost(const covey_mesh *mesh, size_t rank)
{
    if (rank >= covey_mesh_size(mesh))
        return false;
    uint32_t host = members_host(mesh->group, view_resolve(&mesh->shape, (uint32_t)rank));
    return host_is_lost(mesh->group->job, members_hosts(mesh->group)->agents[host].process);
}

covey_status mesh_check(const covey_mesh *mesh, unsigned kinds, const char *doing)
{
    static const char *const names[] = {"hosts", "procs", "actors"};
    if (!mesh)
        return fail(COVEY_INVALID,
                    "cannot %s: the mesh is NULL (covey_hosts() gives that until the "
                    "runtime has joined a job, and covey_own_mesh() outside a mesh)",
                    doing);
    if (!(kinds & 1U << mesh->group->kind))
        return fail(COVEY_INVALID, "cannot %s a mesh of %s", doing, names[mesh->group->kind]);
    return COVEY_OK;
}

covey_status mesh_check_rank(const covey_mesh *mesh, size_t rank)
{
    if (rank >= covey_mesh_size(mesh))
        return fail(COVEY_OUT_OF_BOUNDS, "there is no rank %zu: the mesh has %zu", rank,
                    covey_mesh_size(mesh));
    return COVEY_OK;
}

covey_status mesh_route(const covey_mesh *shared, cast_route **route)
{
    covey_mesh *mesh = (covey_mesh *)shared;
    for (cast_route *made; !(*route = mesh->route) || (*route)->moves != mesh->group->moves;) {
        COVEY_TRY(route_to_view(mesh->group, &mesh->shape, &made));
        made->older = *route;
        if (!atomic_compare_exchange_strong(&mesh->route, route, made))
            route_release(made);
    }
    return COVEY_OK;
}

size_t covey_mesh_size(const covey_mesh *mesh)
{
    return mesh ? view_size(&mesh->shape) : 0;
}

const char *covey_mesh_dimension(const covey_mesh *mesh, size_t index, size_t *size)
{
    if (!mesh || index >= view_top(&mesh->shape)->dims)
        return NULL;
    if (size)
        *size = view_top(&mesh->shape)->sizes[index];
    return mesh->shape.names[index];
}

covey_status covey_mesh_coordinate(const covey_mesh *mesh, size_t rank, const char *name,
                                   size_t *coordinate)
{
    uint32_t dimension;
    COVEY_TRY(output_check(coordinate, "the coordinate"));
    COVEY_TRY(mesh_check_rank(mesh, rank));
    COVEY_TRY(view_dimension(&mesh->shape, name, &dimension));
    *coordinate = view_coordinate(&mesh->shape, (uint32_t)rank, dimension);
    return COVEY_OK;
}

covey_ref covey_mesh_ref(const covey_mesh *mesh, size_t rank)
{
    if (rank >= covey_mesh_size(mesh))
        return (covey_ref){0};
    return members_ref(mesh->group, view_resolve(&mesh->shape, (uint32_t)rank));
}

covey_status covey_mesh_slice(const covey_mesh *mesh, const char *selection, covey_mesh **slice)
{
    COVEY_TRY(mesh_check(mesh, ~0U, "slice"));
    view shape = mesh->shape;
    COVEY_TRY(view_slice(&shape, selection));
    return mesh_create(mesh, mesh->group, &shape, slice);
}

covey_status covey_mesh_split(const covey_mesh *mesh, const char *dimension, const char *into,
                              covey_mesh **split)
{
    COVEY_TRY(mesh_check(mesh, ~0U, "split"));
    view shape = mesh->shape;
    COVEY_TRY(view_split(&shape, dimension, into));
    return mesh_create(mesh, mesh->group, &shape, split);
}

covey_status covey_mesh_flatten(const covey_mesh *mesh, const char *name, covey_mesh **flat)
{
    COVEY_TRY(mesh_check(mesh, ~0U, "flatten"));
    view shape = mesh->shape;
    COVEY_TRY(view_flatten(&shape, name));
    return mesh_create(mesh, mesh->group, &shape, flat);
}

covey_status covey_mesh_rename(const covey_mesh *mesh, const char *dimension, const char *name,
                               covey_mesh **renamed)
{
    COVEY_TRY(mesh_check(mesh, ~0U, "rename"));
    view shape = mesh->shape;
    COVEY_TRY(view_rename(&shape, dimension, name));
    return mesh_create(mesh, mesh->group, &shape, renamed);
}
