/* A cast's future, with a result for each rank. On the loop, except where it says otherwise. */
#pragma once

#include "actors/cast/order.h"

typedef struct {
    _Atomic bool known; /* its store publishes the next three */
    covey_status status;
    char *cause;
    reply_slot reply;
    uint32_t arrival; /* not about this rank: element n has the index of the nth result to come */
} rank_result;

typedef struct {
    rank_result *ranks; /* none for a one-way cast */
    uint32_t known;
    bool hold_memory; /* some rank has a cause or a reply to free */
    bool bounced;     /* a large message comes back with its first failure only */
    covey_status first_status;
    char *first_cause;
    subtotal_set subtotals;
    reply_slot reduced;

    /* A cancel or a deadline ends the future at once. The cast is still sent, to keep its order. */
    bool given_up;
    _Atomic bool cancel_posted;
    loop_task cancel;

    /* Whoever sets one of these then reads the other, so one of the two cancels the rest. */
    _Atomic bool fails_fast, has_failed;

    /* For covey_mesh_next(), under the future's lock. */
    uint32_t arrived, taken;
    list_node takers;
} cast_results;

extern const future_kind cast_kind;

/* Takes a report for the subcast `arg`. The last one may free the cast. */
relay_sink_fn results_take_report;

/* Ends a subcast that there is no memory to send. */
void results_fail_unsent(subcast *sub);

/* Fails the ranks that have no result yet, and cancels their calls. */
void results_give_up(mesh_cast *cast, covey_status status, const char *cause);
