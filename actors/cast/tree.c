#include "actors/cast/tree.h"

#include "actors/shape/view.h"
#include "base/random.h"

cast_tree *tree_create(void)
{
    cast_tree *tree = malloc(sizeof *tree);
    if (tree)
        *tree = (cast_tree){.references = 1};
    return tree;
}

cast_tree *tree_retain(cast_tree *tree)
{
    if (tree)
        atomic_fetch_add_explicit(&tree->references, 1, memory_order_relaxed);
    return tree;
}

void tree_release(cast_tree *tree)
{
    if (!tree || atomic_fetch_sub_explicit(&tree->references, 1, memory_order_acq_rel) != 1)
        return;
    MAP_FOR_EACH (entry, &tree->keepers) {
        Wire__Cast header = WIRE__CAST__INIT;
        header.tree_name = tree->name;
        header.kind = WIRE__CAST__KIND__FORGET;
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
static bool node_is_sound(const Wire__TreeNode *node, uint64_t *total)
{
    uint64_t own = 0;
    bool sound = node->agent && node->n_runs % RANK_RUN_NUMBERS == 0;
    for (size_t i = 0; sound && i < node_run_count(node); i++) {
        const rank_run *run = &node_runs(node)[i];
        uint64_t count = run->count; /* so that the sums below cannot wrap */
        own += count;
        sound = count && own <= PROCS_PER_HOST &&
                run->first_rank + (count - 1) * run->step < MESH_RANKS &&
                run->first_index + count <= MESH_RANKS;
    }
    *total += own;
    for (size_t i = 0; sound && i < node->n_below; i++)
        sound = node_is_sound(node->below[i], total);
    return sound && *total <= MESH_RANKS;
}

covey_status tree_check(const Wire__TreeNode *node)
{
    return node_is_sound(node, &(uint64_t){0})
               ? COVEY_OK
               : fail(COVEY_CORRUPT, "a cast's route is malformed, or has too many ranks");
}

/* The whole node goes, unnamed, if it is small, may be used only once, or cannot be noted. */
void tree_write(cast_tree *tree, const Wire__TreeNode *node, net_peer *to, Wire__Cast *header)
{
    header->node = (Wire__TreeNode *)node;
    header->tree_name = 0;
    if (!tree || !node || !node->n_below || (!tree->from && tree->casts < 2))
        return;
    net_peer *keeper = map_get(&tree->keepers, to->root.process);
    if (keeper == to) {
        header->node = NULL;
    } else if ((tree->name || random_id(&tree->name) == COVEY_OK) &&
               map_put(&tree->keepers, to->root.process, to) == COVEY_OK) {
        net_peer_retain(to);
        net_peer_release(keeper);
        tree->origin = header->sender->process;
    } else {
        return;
    }
    header->tree_name = tree->name;
}

static uint64_t key_of(const net_peer *from, uint64_t name)
{
    return from->root.process ^ name;
}

static void kept_drop(local_job *job, cast_tree *tree)
{
    (void)map_remove(&job->relays->kept_trees_by_key, tree->key);
    list_remove(&tree->kept);
    tree_release(tree);
}

void tree_forget(local_job *job, const net_peer *from, uint64_t name)
{
    cast_tree *tree = map_get(&job->relays->kept_trees_by_key, key_of(from, name));
    if (tree)
        kept_drop(job, tree);
}

void tree_forget_all(local_job *job, const net_peer *from)
{
    LIST_FOR_EACH (node, &job->relays->kept_trees) {
        if (CONTAINER_OF(node, cast_tree, kept)->from == from)
            kept_drop(job, CONTAINER_OF(node, cast_tree, kept));
    }
}

/* The header is decoded once more, into memory that outlives its cast. */
static covey_status tree_keep(local_job *job, const net_peer *from, uint64_t name,
                              const message_view *encoded)
{
    tree_forget(job, from, name);
    cast_tree *tree = tree_create();
    if (!tree)
        return fail_no_memory();
    const Wire__Cast *header;
    covey_status status = decode_message(&wire__cast__descriptor, encoded->data, encoded->length,
                                         &tree->memory, &header);
    if (status == COVEY_OK)
        status = map_put(&job->relays->kept_trees_by_key, key_of(from, name), tree);
    if (status != COVEY_OK) {
        tree_release(tree);
        return status;
    }
    tree->top = header->node;
    tree->key = key_of(from, name);
    tree->from = from;
    list_append(&job->relays->kept_trees, &tree->kept);
    return COVEY_OK;
}

covey_status tree_read(local_job *job, const net_peer *from, const Wire__Cast *header,
                       const message_view *encoded, cast_tree **tree)
{
    if (header->node)
        COVEY_TRY(tree_keep(job, from, header->tree_name, encoded));
    *tree = tree_retain(map_get(&job->relays->kept_trees_by_key, key_of(from, header->tree_name)));
    return *tree ? COVEY_OK : fail(COVEY_CORRUPT, "a cast names a tree that was never sent");
}
