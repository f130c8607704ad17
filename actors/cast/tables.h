/* What casts keep for the whole process. */
#pragma once

#include "actors/shape/job_state.h"

/* Ended actors are many more than ended procs, and their records are small. */
#define SPAWNS_KEPT ((size_t)16 * ENDINGS_KEPT)

/* The casts that this process has issued. Under the job's lock. */
typedef struct cast_lists {
    list_node unsent; /* that have not left yet, in order */
    list_node open;   /* mesh calls */
} cast_lists;

/* The casts that pass through this process. The loop's. */
typedef struct relay_tables {
    list_node all; /* oldest first, which is the order in which they are resent */
    id_map by_id;
    uint64_t last_id, last_sequence;
    list_node kept_trees; /* tree.h */
    id_map kept_trees_by_key;
    bounded_table origins, spawns; /* history.h */
    id_map dead_agents;            /* dead_agents.h */
    size_t inquiries;
    bool resigned; /* an agent that is out of the job, and relays nothing while it ends */
} relay_tables;

/* Both start as all zero. */
static inline void cast_tables_init(cast_lists *casts, relay_tables *relays)
{
    list_init(&casts->unsent);
    list_init(&casts->open);
    list_init(&relays->all);
    list_init(&relays->kept_trees);
    bounded_init(&relays->origins, SIZE_MAX); /* origin_get() prunes it by age */
    bounded_init(&relays->spawns, SPAWNS_KEPT);
}
