/*
 * One process's part in one cast: passing it on (branch.h), and passing its results back
 * (report.h). The sender, each agent on the way and each proc at the end have a relay. It tells its
 * parent when all its branches are queued, and ends when all are done. All on the loop.
 *
 * When an agent is lost, its parent fails that host's ranks and sends every open cast again, in
 * order, to the agents below it. They know by the sequence number which they have had (history.h),
 * and for those only take the new parent. So the other hosts lose no request, and see none twice.
 * Replies that were inside the lost agent are gone: those ranks ran, yet get COVEY_PEER_LOST.
 * tests/model/cast.pml checks this.
 */
#pragma once

#include "actors/cast/branch.h"
#include "actors/cast/report.h"
#include "actors/cast/tree.h"

/* Takes the place of a parent at the sender. */
typedef void relay_sink_fn(void *arg, const Wire__Report *report, const message_view *payload);

/*
 * RUNNING -> CANCELLED    the sender has given up: the calls below are cancelled, but still report
 * either  -> ABANDONED    there is no parent, and none will come: results go nowhere
 *
 * A relay whose parent is lost keeps its state, with a NULL `parent`, until an agent further up
 * sends the cast again or `orphan_timer` abandons it.
 */
typedef enum {
    RELAY_RUNNING,
    RELAY_CANCELLED,
    RELAY_ABANDONED,
} relay_state;

struct cast_relay {
    list_node listed;
    local_job *job;
    uint64_t id;
    relay_state state;
    Wire__Cast *header;
    cast_tree *tree;      /* holds the header's node, unless that is in `memory` */
    message_view payload; /* until every branch is queued */
    arena memory;
    loop_timer orphan_timer, slow_timer;

    /* At the sender. */
    relay_sink_fn *sink;
    void *sink_arg;

    /* Elsewhere. */
    cast_origin *origin;
    net_peer *parent;
    frame_header parent_header;
    uint32_t depth;         /* of the parent */
    int64_t successor_from; /* when the header's `successor_after` is over; 0 if it has none */

    relay_branches down;
    relay_reports up;
};

/* If the sender's own proc is a target, the sender has delivered the cast there itself. */
typedef struct {
    covey_token *call; /* NULL if it is not a target */
    uint32_t index;
    bool filled; /* the mailbox was at its limit */
} own_delivery;

typedef struct {
    const Wire__Cast *header; /* copied, but what it points to must last until a report says done */
    cast_tree *tree;          /* the top node stands for the sender */
    const message_view *payload; /* shared */
    relay_sink_fn *sink;
    void *arg;
    own_delivery own; /* its call is taken over */
} relay_options;

/* The sink is called later, never from here. NULL, with `own.call` left, if there is no memory. */
cast_relay *relay_begin(local_job *job, const relay_options *options);

void relay_cancel(cast_relay *relay);
void relay_free(cast_relay *relay);

/*
 * Tells a proc directly that this cast is over for it, and so are those before it. A copy that a
 * lost agent still holds is then skipped as a repeat, and cannot follow later direct messages.
 */
void relay_fence(const cast_relay *relay, net_peer *proc);

void relays_init(relay_tables *relays);

/* The network's events. `arg` is the job, here and below. */
void relays_receive(void *arg, net_peer *from, const frame *content);
void relays_lose(local_job *job, net_peer *gone);

/*
 * This process is leaving a job that may go on without it: it delivers and relays no more casts,
 * and abandons those that it has. A proc resigns when a signal ends it alone; an agent, with its
 * lease.
 */
void relays_resign(void *arg);

/* This proc has been told to end, alone or not: its messages must not wait at resigned procs. */
void relays_note_ending(void *arg);

/* Once every peer is lost: lets go of the casts that wait for a new parent. */
void relays_close(void *arg);
void relays_free(local_job *job);
