#include "actors/cast/cast_tree.h"

#include "actors/shape/view.h"
#include "base/random.h"

stop_tree *stops_create(void)
{
    stop_tree *tree = malloc(sizeof *tree);
    if (tree)
        *tree = (stop_tree){.references = 1};
    return tree;
}

stop_tree *stops_retain(stop_tree *tree)
{
    if (tree)
        atomic_fetch_add_explicit(&tree->references, 1, memory_order_relaxed);
    return tree;
}

void stops_release(stop_tree *tree)
{
    if (!tree || atomic_fetch_sub_explicit(&tree->references, 1, memory_order_acq_rel) != 1)
        return;
    MAP_FOR_EACH (entry, &tree->keepers) {
        Wire__Cast header = WIRE__CAST__INIT;
        header.stop_name = tree->name;
        header.forget = true;
        /* With the casts' own order key, so that it passes none of them. */
        net_peer_send(entry->value,
                      &(frame){.header.kind = FRAME_CAST, .meta = message_view_wrap(&header.base)},
                      tree->origin, false);
        net_peer_release(entry->value);
    }
    map_clear(&tree->keepers);
    arena_clear(&tree->memory);
    free(tree);
}

/* Adds its ranks, and those below it, to `total`. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static bool stop_is_sound(const Wire__Stop *stop, uint64_t *total)
{
    uint64_t own = 0;
    bool sound = stop->agent && stop->n_runs % 4 == 0;
    for (size_t at = 0; sound && at < stop->n_runs; at += 4) {
        const uint64_t first = stop->runs[at], step = stop->runs[at + 1];
        const uint64_t count = stop->runs[at + 2], index = stop->runs[at + 3];
        own += count;
        sound = count && own <= PROCS_PER_HOST && first + (count - 1) * step < MESH_RANKS &&
                index + count <= MESH_RANKS;
    }
    *total += own;
    for (size_t i = 0; sound && i < stop->n_below; i++)
        sound = stop_is_sound(stop->below[i], total);
    return sound && *total <= MESH_RANKS;
}

covey_status stop_check(const Wire__Stop *stop)
{
    return stop_is_sound(stop, &(uint64_t){0})
               ? COVEY_OK
               : fail(COVEY_CORRUPT, "a cast's route is malformed, or has too many ranks");
}

/* The whole stop goes, unnamed, if it is small, may be used only once, or cannot be noted. */
void stops_write(stop_tree *tree, const Wire__Stop *stop, net_peer *to, Wire__Cast *header)
{
    header->stop = (Wire__Stop *)stop;
    header->stop_name = 0;
    if (!tree || !stop || !stop->n_below || (!tree->from && tree->casts < 2))
        return;
    net_peer *keeper = map_get(&tree->keepers, to->root.process);
    if (keeper == to) {
        header->stop = NULL;
    } else if ((tree->name || random_id(&tree->name) == COVEY_OK) &&
               map_put(&tree->keepers, to->root.process, to) == COVEY_OK) {
        net_peer_retain(to);
        net_peer_release(keeper);
        tree->origin = header->sender->process;
    } else {
        return;
    }
    header->stop_name = tree->name;
}

static uint64_t key_of(const net_peer *from, uint64_t name)
{
    return from->root.process ^ name;
}

static void kept_drop(job_state *job, stop_tree *tree)
{
    (void)map_remove(&job->relays->kept_stops_by_key, tree->key);
    list_remove(&tree->node);
    stops_release(tree);
}

void stops_forget(job_state *job, const net_peer *from, uint64_t name)
{
    stop_tree *tree = map_get(&job->relays->kept_stops_by_key, key_of(from, name));
    if (tree)
        kept_drop(job, tree);
}

void stops_forget_all(job_state *job, const net_peer *from)
{
    LIST_FOR_EACH (node, &job->relays->kept_stops) {
        if (CONTAINER_OF(node, stop_tree, node)->from == from)
            kept_drop(job, CONTAINER_OF(node, stop_tree, node));
    }
}

/* The header is decoded once more, into memory that outlives its cast. */
static covey_status stop_keep(job_state *job, const net_peer *from, uint64_t name,
                              const message_view *encoded)
{
    stops_forget(job, from, name);
    stop_tree *tree = stops_create();
    if (!tree)
        return fail_no_memory();
    const Wire__Cast *header;
    covey_status status = decode_message(&wire__cast__descriptor, encoded->data, encoded->length,
                                         &tree->memory, &header);
    if (status == COVEY_OK)
        status = map_put(&job->relays->kept_stops_by_key, key_of(from, name), tree);
    if (status != COVEY_OK) {
        stops_release(tree);
        return status;
    }
    tree->top = header->stop;
    tree->key = key_of(from, name);
    tree->from = from;
    list_append(&job->relays->kept_stops, &tree->node);
    return COVEY_OK;
}

covey_status stops_read(job_state *job, const net_peer *from, const Wire__Cast *header,
                        const message_view *encoded, stop_tree **tree)
{
    if (header->stop)
        COVEY_TRY(stop_keep(job, from, header->stop_name, encoded));
    *tree = stops_retain(map_get(&job->relays->kept_stops_by_key, key_of(from, header->stop_name)));
    return *tree ? COVEY_OK : fail(COVEY_CORRUPT, "a cast names a stop that was never sent");
}
