#include "actors/cast/route.h"

#include "base/search.h"

#include <string.h>

typedef struct {
    arena *memory;
    Wire__TreeNode *top;
    const member_group *hosts;
    uint32_t count; /* of ranks, so no node has more than that below it */
    id_map by_host;
} tree_builder;

/* Gives the host's node, adding it and those above it if they are new. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree
static Wire__TreeNode *node_of(tree_builder *builder, uint32_t host)
{
    Wire__TreeNode *node = map_get(&builder->by_host, host);
    if (node)
        return node;
    uint32_t fan_out = builder->hosts->fan_out;
    Wire__TreeNode *parent = host < fan_out ? builder->top : node_of(builder, host / fan_out - 1);
    if (parent && !parent->below) {
        uint32_t most = fan_out < builder->count ? fan_out : builder->count;
        parent->below = arena_alloc(builder->memory, most * sizeof *parent->below);
    }
    node = parent && parent->below ? arena_alloc(builder->memory, sizeof *node + sizeof(Covey__Ref))
                                   : NULL;
    if (!node || map_put(&builder->by_host, host, node) != COVEY_OK)
        return NULL;
    wire__tree_node__init(node);
    node->agent = (Covey__Ref *)(node + 1);
    covey_ref_to_message(builder->hosts->agents[host], node->agent);
    parent->below[parent->n_below++] = node;
    return node;
}

static bool run_add(Wire__TreeNode *node, arena *memory, uint32_t rank, uint32_t index)
{
    size_t count = node_run_count(node);
    rank_run *last = count ? &node_runs(node)[count - 1] : NULL;
    if (last && index == last->first_index + last->count &&
        (last->count == 1 || rank == last->first_rank + last->step * last->count)) {
        last->step = (rank - last->first_rank) / last->count;
        last->count++;
        return true;
    }
    if (!(count & (count - 1))) { /* the list is full at 0, and at each power of two */
        uint32_t *more = arena_alloc(memory, (count ? 2 * count : 1) * sizeof(rank_run));
        if (!more)
            return false;
        node->runs = last ? memcpy(more, node->runs, count * sizeof(rank_run)) : more;
    }
    node_runs(node)[count] =
        (rank_run){.first_rank = rank, .step = 1, .count = 1, .first_index = index};
    node->n_runs += RANK_RUN_NUMBERS;
    return true;
}

static covey_status tree_build(const cast_route *route, const uint32_t *indices,
                               tree_builder *builder)
{
    if (!(builder->top = arena_alloc(builder->memory, sizeof *builder->top)))
        return fail_no_memory();
    wire__tree_node__init(builder->top);
    for (uint32_t i = 0; i < builder->count; i++) {
        uint32_t index = indices ? indices[i] : i;
        Wire__TreeNode *node = node_of(builder, route->rank_hosts[index]);
        if (!node || !run_add(node, builder->memory, route->proc_ranks[index], index))
            return fail_no_memory();
    }
    return COVEY_OK;
}

covey_status route_build_tree(const cast_route *route, const uint32_t *indices, uint32_t count,
                              cast_tree **made)
{
    cast_tree *tree = tree_create();
    if (!tree)
        return fail_no_memory();
    tree_builder builder = {
        .memory = &tree->memory, .hosts = members_hosts(route->group), .count = count};
    covey_status status = tree_build(route, indices, &builder);
    map_clear(&builder.by_host);
    tree->top = builder.top;
    if (status == COVEY_OK)
        *made = tree;
    else
        tree_release(tree);
    return status;
}

/* `host` is where all of its ranks are to be found, or NULL for where they are now. */
static covey_status route_make(member_group *group, const view *shape, const uint32_t *host,
                               cast_route **made)
{
    uint32_t count = view_size(shape);
    cast_route *route = malloc(sizeof *route + 3 * count * sizeof(uint32_t));
    if (!route)
        return fail_no_memory();
    member_group *procs = group->kind == MEMBERS_ACTORS ? group->base : group;
    *route = (cast_route){.references = 1,
                          .group = members_retain(group),
                          .procs = procs->base ? procs : NULL,
                          .hosts = members_hosts(group)->id,
                          .moves = group->moves,
                          .count = count,
                          .ranks = (uint32_t *)(route + 1),
                          .proc_ranks = (uint32_t *)(route + 1) + count,
                          .rank_hosts = (uint32_t *)(route + 1) + 2 * (size_t)count};
    for (uint32_t i = 0; i < count; i++) {
        route->ranks[i] = view_resolve(shape, i);
        route->proc_ranks[i] =
            procs == group ? route->ranks[i] : members_place(group, route->ranks[i]);
        route->rank_hosts[i] = host ? *host : members_host(group, route->ranks[i]);
    }
    covey_status status = route_build_tree(route, NULL, count, &route->tree);
    if (status == COVEY_OK)
        *made = route;
    else
        route_release(route);
    return status;
}

covey_status route_to_view(member_group *group, const view *shape, cast_route **made)
{
    return route_make(group, shape, NULL, made);
}

covey_status route_to_rank_on(member_group *group, uint32_t rank, uint32_t host, cast_route **made)
{
    return route_make(group, &(view){.depth = 1, .levels[0].offset = rank}, &host, made);
}

covey_status route_to_rank(member_group *group, uint32_t rank, cast_route **made)
{
    return route_to_rank_on(group, rank, members_host(group, rank), made);
}

cast_route *route_retain(cast_route *route)
{
    atomic_fetch_add_explicit(&route->references, 1, memory_order_relaxed);
    return route;
}

void route_release(cast_route *route)
{
    if (!route || atomic_fetch_sub_explicit(&route->references, 1, memory_order_acq_rel) != 1)
        return;
    tree_release(route->tree);
    members_release(route->group);
    free(route);
}

bool route_find(const cast_route *route, uint32_t proc, uint32_t *index)
{
    *index = (uint32_t)PARTITION_POINT(i, route->count, route->proc_ranks[i] < proc);
    return *index < route->count && route->proc_ranks[*index] == proc;
}

bool route_find_process(const void *scope, uint64_t process, uint32_t *index)
{
    const cast_route *route = scope;
    uint32_t rank;
    return route->procs && proc_rank(route->procs->id, process, &rank) &&
           route_find(route, rank, index);
}
