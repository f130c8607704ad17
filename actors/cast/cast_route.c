#include "actors/cast/cast_route.h"

typedef struct stop_node {
    Wire__Stop stop;
    Covey__Ref agent;
    Wire__Stop *parent;
    struct stop_node *next;
} stop_node;

typedef struct {
    arena *memory;
    Wire__Stop *top;
    const members *hosts;
    id_map by_host;
    stop_node *first, **end;
} builder;

/* Adds the stops on the way to `host`, and gives its own. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree
static Wire__Stop *stop_of(builder *tree, uint32_t host)
{
    stop_node *node = map_get(&tree->by_host, host);
    if (node)
        return &node->stop;
    uint32_t fan_out = tree->hosts->fan_out;
    Wire__Stop *parent = host < fan_out ? tree->top : stop_of(tree, host / fan_out - 1);
    node = parent ? arena_alloc(tree->memory, sizeof *node) : NULL;
    if (!node || map_put(&tree->by_host, host, node) != COVEY_OK)
        return NULL;
    *node = (stop_node){.stop = WIRE__STOP__INIT, .parent = parent};
    covey_ref_to_message(tree->hosts->agents[host], &node->agent);
    node->stop.agent = &node->agent;
    parent->n_below++;
    *tree->end = node;
    tree->end = &node->next;
    return &node->stop;
}

/* A host's ranks come one after another, so its runs are the last in `runs`. */
static void run_add(Wire__Stop *stop, uint32_t **runs, uint32_t rank, uint32_t index)
{
    uint32_t *last = stop->n_runs ? stop->runs + stop->n_runs - 4 : NULL;
    if (last && index == last[3] + last[2] &&
        (last[2] == 1 || rank == last[0] + last[1] * last[2])) {
        last[1] = (rank - last[0]) / last[2];
        last[2]++;
        return;
    }
    uint32_t *run = *runs;
    *runs += 4;
    stop->runs = last ? stop->runs : run;
    stop->n_runs += 4;
    run[0] = rank, run[1] = 1, run[2] = 1, run[3] = index;
}

static covey_status stops_build(const route *way, const uint32_t *indices, uint32_t count,
                                builder *tree)
{
    uint32_t *runs = arena_alloc(tree->memory, (size_t)count * 4 * sizeof *runs);
    if (!runs || !(tree->top = arena_alloc(tree->memory, sizeof *tree->top)))
        return fail_no_memory();
    wire__stop__init(tree->top);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t index = indices ? indices[i] : i, rank = way->proc_ranks[index];
        Wire__Stop *stop = stop_of(tree, way->procs ? members_place(way->procs, rank) : rank);
        if (!stop)
            return fail_no_memory();
        run_add(stop, &runs, rank, index);
    }
    for (stop_node *node = tree->first; node; node = node->next) {
        Wire__Stop *parent = node->parent;
        if (!parent->below) {
            parent->below = arena_alloc(tree->memory, parent->n_below * sizeof *parent->below);
            parent->n_below = 0;
        }
        if (!parent->below)
            return fail_no_memory();
        parent->below[parent->n_below++] = &node->stop;
    }
    return COVEY_OK;
}

static const members *hosts_under(const members *group)
{
    while (group->base)
        group = group->base;
    return group;
}

covey_status route_stops(const route *way, const uint32_t *indices, uint32_t count,
                         stop_tree **built)
{
    stop_tree *stops = stops_create();
    if (!stops)
        return fail_no_memory();
    builder tree = {.memory = &stops->memory, .hosts = hosts_under(way->group), .end = &tree.first};
    covey_status status = stops_build(way, indices, count, &tree);
    map_clear(&tree.by_host);
    stops->top = tree.top;
    if (status == COVEY_OK)
        *built = stops;
    else
        stops_release(stops);
    return status;
}

covey_status route_to_view(members *group, const view *shape, route **built)
{
    uint32_t count = view_size(shape);
    route *way = malloc(sizeof *way + 2 * count * sizeof(uint32_t));
    if (!way)
        return fail_no_memory();
    members *procs = group->kind == MEMBERS_ACTORS ? group->base : group;
    *way = (route){.references = 1,
                   .group = members_retain(group),
                   .procs = procs->base ? procs : NULL,
                   .tree = hosts_under(group)->id,
                   .count = count,
                   .ranks = (uint32_t *)(way + 1),
                   .proc_ranks = (uint32_t *)(way + 1) + count};
    for (uint32_t i = 0; i < count; i++) {
        way->ranks[i] = view_resolve(shape, i);
        way->proc_ranks[i] = procs == group ? way->ranks[i] : members_place(group, way->ranks[i]);
    }
    covey_status status = route_stops(way, NULL, count, &way->stops);
    if (status == COVEY_OK)
        *built = way;
    else
        route_release(way);
    return status;
}

covey_status route_to_rank(members *group, uint32_t rank, route **built)
{
    return route_to_view(group, &(view){.depth = 1, .levels[0].offset = rank}, built);
}

route *route_retain(route *way)
{
    atomic_fetch_add_explicit(&way->references, 1, memory_order_relaxed);
    return way;
}

void route_release(route *way)
{
    if (!way || atomic_fetch_sub_explicit(&way->references, 1, memory_order_acq_rel) != 1)
        return;
    stops_release(way->stops);
    members_release(way->group);
    free(way);
}

bool route_find(const route *way, uint32_t proc, uint32_t *index)
{
    for (uint32_t low = 0, high = way->count; low < high;) {
        *index = low + (high - low) / 2;
        uint32_t found = way->proc_ranks[*index];
        if (found == proc)
            return true;
        if (found < proc)
            low = *index + 1;
        else
            high = *index;
    }
    return false;
}

bool route_find_process(const void *scope, uint64_t process, uint32_t *index)
{
    const route *way = scope;
    uint32_t rank;
    return way->procs && proc_rank(way->procs->id, process, &rank) && route_find(way, rank, index);
}
