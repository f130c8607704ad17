/*
 * A cast is one request to many ranks: a mesh's send or call, and also its spawn, stop and monitor.
 * It travels down a tree of the hosts' agents, and *reports* travel back up:
 *
 *     sender --> agent --> its procs
 *                  `-----> more agents --> ...
 *
 * The life of one covey_mesh_call():
 *
 * 1. route.c    The mesh handle has a cast_route: its ranks, and the tree of agents that leads to
 *               them. A rank's position in the route is its *index*, by which results go.
 * 2. sender.c   cast_issue(), on the caller's thread, checks the window (flow.c) and copies the
 *               message. It asks which earlier direct messages are still on their way, and raises a
 *               barrier so that later ones wait (net/barrier.h). If the caller's own proc is a
 *               target, it gets the message here. The rest, but for handlers, runs on the loops.
 * 3. order.c    The cast leaves once earlier casts have left and earlier direct messages have
 *               arrived. After a moment it leaves without the ranks that are still behind: each of
 *               those is *delayed*, and sent later as a *subcast* of its own.
 * 4. relay.c    relay_begin() gives each subcast a sequence number. Each process that it reaches
 *               makes a relay, which sends it on or puts it in the actor's mailbox (branch.c).
 * 5. report.c   Each relay gathers what comes from below (gather.c, subtotals.c), and tells its
 *               parent: results, "queued" once every mailbox below has the message, and "done" at
 *               the end.
 * 6. flow.c     At the sender, "queued" frees the window and lowers the barrier,
 * 7. results.c  and the last result ends the future.
 *
 * So a sender's messages reach an actor in order, by whichever path. Casts keep their order because
 * they take the same links, and a repeat is known by its sequence number; the barrier orders them
 * with direct messages. relay.h tells what happens when an agent is lost.
 */
#pragma once

#include "actor/call.h"
#include "actors/cast/route.h"

/* Hears each rank's result once, on the loop, before the future does. NULL is a success. */
typedef void cast_result_fn(void *arg, uint32_t rank, const Wire__RankFailure *failure);

typedef struct {
    cast_route *route;
    operation operation;
    uint64_t sender;
    message_view content;
    covey_duration timeout;
    bool one_way;
    covey_reduction reduction;
    size_t only_rank;   /* for a call to one rank: the caller's number for it, plus one */
    uint64_t successor; /* as in wire.Cast, as is the next */
    covey_duration successor_after;
    cast_result_fn *on_result;
    void *arg;
} cast_spec;

/* Any thread. On failure nothing was sent. `future` may be NULL. */
covey_status cast_issue(const cast_spec *spec, covey_future **future);

/* The same, with a failure to start in the future. */
covey_future *cast_call(const cast_spec *spec);

/* Ends `call` when a message on the route is worth trying again. */
covey_status cast_await_room(cast_route *route, covey_token *call);

/* An open mesh call, for `covey ps`. */
typedef struct {
    uint64_t caller;
    const char *type;
    int64_t began;
    uint32_t count, waiting;
    covey_ref first_waiting;
} cast_summary;

/* On the loop, within open_calls_visit(), for one that `is_cast`. */
cast_summary cast_summarize(const open_call *open);
