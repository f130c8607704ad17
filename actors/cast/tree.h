/*
 * The tree of agents that a cast passes through. Its size grows with the number of hosts, so from
 * its second use each agent that relays to others keeps its subtree under a name, and later casts
 * carry only that. It is kept until the tree above is freed, or the link that it came by is lost.
 */
#pragma once

#include "actors/cast/history.h"
#include "wire/job.pb-c.h"

/* Evenly spaced ranks of one host, with consecutive result indices. A node's `runs` lists these. */
typedef struct {
    uint32_t first_rank, step, count, first_index;
} rank_run;

#define RANK_RUN_NUMBERS (sizeof(rank_run) / sizeof(uint32_t))

static inline rank_run *node_runs(const Wire__TreeNode *node)
{
    return (rank_run *)node->runs;
}

static inline size_t node_run_count(const Wire__TreeNode *node)
{
    return node->n_runs / RANK_RUN_NUMBERS;
}

typedef struct {
    _Atomic size_t references;
    const Wire__TreeNode *top;
    arena memory;

    /* The loop's, until the last reference goes. */
    uint64_t casts; /* that have left by it */
    uint64_t name;
    uint64_t origin; /* the process that sends those casts */
    id_map keepers;  /* by process: the peers that have their subtree */

    /* If it is kept for a process above. */
    list_node kept;
    uint64_t key;
    const net_peer *from;
} cast_tree;

/* An empty one, with one reference; NULL if there is no memory. */
cast_tree *tree_create(void);

/* Any thread. Both accept NULL. */
cast_tree *tree_retain(cast_tree *tree);
void tree_release(cast_tree *tree);

/* Refuses a node from the wire that claims more ranks than a host or a mesh can have. */
covey_status tree_check(const Wire__TreeNode *node);

/* On the loop, as are the rest: puts a node of `tree` (may be NULL) in a header that goes `to`. */
void tree_write(cast_tree *tree, const Wire__TreeNode *node, net_peer *to, Wire__Cast *header);

/* Keeps, or finds, the subtree that a header names. `encoded` is the header as it came. */
covey_status tree_read(local_job *job, const net_peer *from, const Wire__Cast *header,
                       const message_view *encoded, cast_tree **tree);

void tree_forget(local_job *job, const net_peer *from, uint64_t name);
void tree_forget_all(local_job *job, const net_peer *from);
