/* A cast where it begins: admission, its place in the sender's order, and its future. */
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
    size_t only_rank; /* plus one: how the caller numbers a lone rank */
    cast_result_fn *on_result;
    void *arg;
} cast_request;

/* Any thread. On failure nothing was sent. `future` may be NULL. */
covey_status cast_issue(const cast_request *asked, covey_future **future);

/* The same, with a failure to start in the future. */
covey_future *cast_call(const cast_request *asked);

/* Ends `call` when a message on the route is worth trying again. */
covey_status cast_await_room(cast_route *route, covey_token *call);

/* An open mesh call, for `covey ps`. */
typedef struct {
    uint64_t caller;
    const char *mesh, *type;
    int64_t began;
    uint32_t count, waiting;
    covey_ref first_waiting;
} cast_summary;

/* On the loop. `visit` runs under the job's lock. */
void casts_visit(job_state *job, void (*visit)(const cast_summary *call, void *arg), void *arg);
