/* What casts keep for the whole process. */
#pragma once

#include "actors/shape/job_state.h"

/* The casts that this process has issued. Under the job's lock. */
typedef struct cast_lists {
    list_node unsent; /* that have not left yet, in order */
    list_node open;   /* mesh calls */
} cast_lists;

/* The casts that pass through this process. The loop's; see relay.c, tree.h and history.h. */
typedef struct relay_tables {
    list_node all, kept_trees, idle_origins, ended_residents;
    id_map relays_by_id, kept_trees_by_key, origins, spawns, dead_agents;
    size_t ended_resident_count, inquiries;
    uint64_t last_relay, last_sequence;
    bool resigned; /* an agent that is out of the job, and relays nothing while it ends */
} relay_tables;

/* Both start as all zero. */
static inline void cast_tables_init(cast_lists *casts, relay_tables *relays)
{
    list_init(&casts->unsent);

    list_init(&casts->open);
    list_init(&relays->all);
    list_init(&relays->kept_trees);
    list_init(&relays->idle_origins);
    list_init(&relays->ended_residents);
}
