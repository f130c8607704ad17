/* What the three files of a relay share. relay.c says how it works. */
#pragma once

#include "actor/call.h"
#include "actors/cast/dead_agents.h"
#include "actors/cast/gather.h"
#include "actors/cast/history.h"
#include "actors/cast/relay.h"

typedef struct {
    list_node listed;
    cast_relay *relay;
    uint32_t number;
    bool queued, done, bypassed;
    bool reached; /* the cast may have got there through an agent that is lost */
    net_peer *next;
    const Wire__TreeNode *node; /* of an agent */
    uint32_t index, rank;       /* of a proc or a delivery */
    covey_token *call;          /* of a delivery */
    spawn_record *spawned;      /* of a spawn in a proc */
    future_watcher watcher;
    loop_task ended;
} relay_branch;

struct cast_relay {
    list_node listed;
    job_state *job;
    uint64_t id;
    Wire__Cast *header;
    cast_tree *tree;      /* holds the header's stop, unless that is in `memory` */
    message_view payload; /* until every branch is queued */
    arena memory;
    list_node branches;
    id_map by_number;
    id_map skipped; /* agents that a relay below went around, and that a resend must too: why */
    uint32_t branch_count, unqueued, undone;
    bool cancelled, told_queued, flush_posted, flush_timed, abandoned, slow;
    bool detoured; /* it has gone around an agent to those below */

    relay_sink_fn *sink;
    void *sink_arg;
    cast_origin *origin;
    net_peer *parent;
    frame_header parent_header;
    uint32_t depth; /* of the parent */

    report_batch batch;
    report_batch endings; /* a spawn's or a monitor's results, kept to tell a new parent */
    loop_task flush;
    loop_timer flush_timer, orphan_timer, slow_timer;
};

/* report.c: the way up. relay_review() follows every change, and may free the relay later. */
void relay_free(cast_relay *relay);
void relay_report_to(net_peer *to, const frame_header *of_cast, const Wire__Report *report,
                     const message_view *payload);
void relay_report(cast_relay *relay, const Wire__Report *report, const message_view *payload);
void relay_flush(cast_relay *relay);
void relay_on_flush_task(loop_task *task);
void relay_on_flush_timer(loop_timer *timer);
void relay_review(cast_relay *relay);
void relay_add_full(cast_relay *relay, uint32_t index);
void relay_add_failure(cast_relay *relay, uint32_t index, covey_status status, const char *cause,
                       const Wire__Death *death);
void relay_add_reply(cast_relay *relay, uint32_t index, const message_view *reply);

/* branch.c: the way down. */
void relay_on_slow(loop_timer *timer);
void branch_advance(relay_branch *branch, bool queued, bool done);
void branch_send(relay_branch *branch);
void relay_await(cast_relay *relay, uint32_t index, uint32_t rank, covey_token *call);
void relay_deliver(cast_relay *relay, uint32_t index, uint32_t rank);
void relay_fail_proc(cast_relay *relay, uint32_t index, uint32_t rank, bool reached,
                     const char *cause);
void relay_fail_all(cast_relay *relay, const Wire__TreeNode *node, const char *cause);
void relay_bypass(cast_relay *relay, const Wire__TreeNode *node, bool reached, bool queued,
                  const char *cause);
void relay_reach(cast_relay *relay, const Wire__TreeNode *node, bool reached, bool queued);
void relay_reach_below(cast_relay *relay, const Wire__TreeNode *above, bool reached, bool queued);
