/*
 * The agents on a cast's way. A tree of stops is as large as its hosts are many, so one that is
 * used again is left with the agents below under a name, and later casts carry only that. An agent
 * keeps it until the tree above is freed, or the link that it came by is lost.
 */
#pragma once

#include "actors/cast/cast_tables.h"
#include "wire/job.pb-c.h"

typedef struct {
    _Atomic size_t references;
    const Wire__Stop *top;
    arena memory;

    /* The loop's, until the last reference goes. */
    uint64_t casts; /* that have left by it */
    uint64_t name, origin;
    id_map keepers; /* by process: the peers that have their part of it */

    /* If it is kept for a process above. */
    list_node node;
    uint64_t key;
    const net_peer *from;
} stop_tree;

/* An empty one, with one reference; NULL if there is no memory. */
stop_tree *stops_create(void);

/* Any thread. Both accept NULL. */
stop_tree *stops_retain(stop_tree *tree);
void stops_release(stop_tree *tree);

/* Refuses a stop from the wire that claims more ranks than a host or a mesh can have. */
covey_status stop_check(const Wire__Stop *stop);

/* On the loop, as are the rest: puts a stop of `tree` (may be NULL) in a header that goes `to`. */
void stops_write(stop_tree *tree, const Wire__Stop *stop, net_peer *to, Wire__Cast *header);

/* Keeps, or finds, the stop that a header names. `encoded` is the header as it came. */
covey_status stops_read(job_state *job, const net_peer *from, const Wire__Cast *header,
                        const message_view *encoded, stop_tree **tree);

void stops_forget(job_state *job, const net_peer *from, uint64_t name);
void stops_forget_all(job_state *job, const net_peer *from);
