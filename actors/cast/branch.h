/*
 * The way down from a relay. It has a *branch* for each agent below it, each proc of its own host,
 * and each delivery in its own process. All on the loop.
 *
 * A message for an actor that has failed, and that its owner will restart, goes to its *successor*.
 * The proc keeps it in the mailbox of that actor until it is spawned. If the proc has died too, the
 * branch first waits in the agent for the order to start a new one.
 */
#pragma once

#include "actor/call.h"
#include "actors/cast/history.h"
#include "wire/job.pb-c.h"

typedef struct cast_relay cast_relay;

/* A branch only moves down this list, and may skip states. The first three travel on the wire. */
typedef enum {
    BRANCH_SENT,   /* this is the only copy, so ranks that it cannot reach are "not delivered" */
    BRANCH_RESENT, /* a copy went through an agent that is lost, so their outcome is unknown */
    BRANCH_QUEUED, /* each rank has it in its mailbox, or never will: no payload is sent again */
    BRANCH_DONE,   /* each rank's result has come */
} branch_state;

typedef struct {
    list_node listed;
    cast_relay *relay;
    uint32_t number;
    branch_state state;
    net_peer *next; /* NULL for a delivery, and while it waits for a restart */

    /* To an agent. */
    const Wire__TreeNode *node;
    bool bypassed; /* the agent is lost, and new branches lead to those below it */

    /* To a proc, or a delivery. */
    uint32_t index, rank;
    spawn_record *spawned; /* if the cast spawns an actor there */
    uint64_t successor;    /* if it is for that incarnation, which is yet to be spawned */
    loop_timer patience;   /* for the restart */
    covey_token *call;     /* of a delivery */
    future_watcher watcher;
    loop_task ended;
} relay_branch;

typedef struct {
    list_node open; /* those that are not done */
    id_map by_number;
    uint32_t unqueued;
    id_map skipped; /* causes, by agent: a relay below went around it, so a resend must too */
    bool detoured;  /* some go around a lost agent */
} relay_branches;

/* Sends the cast to the node's agent; or, if that is this one, to its procs and those below. */
void relay_reach(cast_relay *relay, const Wire__TreeNode *node, branch_state state);
void relay_reach_below(cast_relay *relay, const Wire__TreeNode *above, branch_state state);

/* Hands the cast to an actor of this process, or to the agent. */
void relay_deliver(cast_relay *relay, uint32_t index, uint32_t rank);

/* Adds a branch for a delivery that has been made. Takes over `call`. */
void relay_await(cast_relay *relay, uint32_t index, uint32_t rank, covey_token *call);

/* Reports the ranks of the node, and all below it, as lost. */
void relay_fail_all(cast_relay *relay, const Wire__TreeNode *node, const char *cause);

void branch_advance(relay_branch *branch, branch_state state);

/*
 * Its peer is lost, or is an agent that has resigned: fails that proc's or that host's ranks, and
 * resends to the agents below.
 */
void branch_lose(relay_branch *branch, const char *cause);

/* Marks a message's sender as ending, and tells the branches that have not queued it yet. */
void branches_note_ending(cast_relay *relay);

/* Tells each open branch that the relay has been cancelled or abandoned. */
void branches_cancel(cast_relay *relay);

/* Adds the ranks of the queued branches to the next report. */
void branches_note_reached(cast_relay *relay);
