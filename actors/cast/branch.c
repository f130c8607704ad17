#include "actors/cast/branch.h"

#include "actors/agent/agent.h"
#include "actors/cast/relay.h"
#include "base/clock.h"

#include <stdio.h>

/* The order to restart may be held up by a silent relay. It never comes if the owner has gone. */
#define LEASES_TO_RESTART 4

static const Wire__Death unknown_death = WIRE__DEATH__INIT;

static relay_branch *branch_add(cast_relay *relay, uint32_t index, uint32_t rank)
{
    uint32_t number = (uint32_t)relay->down.by_number.count;
    relay_branch *branch = arena_alloc(&relay->memory, sizeof *branch);
    if (!branch || map_put(&relay->down.by_number, number, branch) != COVEY_OK)
        return NULL;
    *branch = (relay_branch){.relay = relay, .number = number, .index = index, .rank = rank};
    list_append(&relay->down.open, &branch->listed);
    relay->down.unqueued++;
    return branch;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static void node_reached(cast_relay *relay, const Wire__TreeNode *node)
{
    for (size_t i = 0; i < node_run_count(node); i++) {
        const rank_run *run = &node_runs(node)[i];
        (void)gather_range(&relay->up.gathered.reached, run->first_index,
                           run->first_index + run->count);
    }
    for (size_t i = 0; i < node->n_below; i++)
        node_reached(relay, node->below[i]);
}

static void branch_reached(const relay_branch *branch)
{
    gathered_results *gathered = &branch->relay->up.gathered;
    if (branch->node && !branch->bypassed)
        node_reached(branch->relay, branch->node);
    else if (!branch->node)
        (void)gather_range(&gathered->reached, branch->index, branch->index + 1);
}

void branches_note_reached(cast_relay *relay)
{
    MAP_FOR_EACH (entry, &relay->down.by_number) {
        if (((relay_branch *)entry->value)->state >= BRANCH_QUEUED)
            branch_reached(entry->value);
    }
}

void branch_advance(relay_branch *branch, branch_state state)
{
    cast_relay *relay = branch->relay;
    assert(state >= branch->state && branch->state != BRANCH_DONE);
    if (branch->state < BRANCH_QUEUED && state >= BRANCH_QUEUED) {
        relay->down.unqueued--;
        if (relay->up.slow)
            branch_reached(branch);
    }
    branch->state = state;
    if (state != BRANCH_DONE)
        return;
    list_remove(&branch->listed);
    if (branch->successor)
        (void)loop_timer_stop(relay->job->loop, &branch->patience);
    net_peer_release(branch->next);
    call_release(branch->call);
    spawn_record_close(relay->job, branch->spawned);
}

static void branch_send(relay_branch *branch, Wire__Cast__Kind kind, bool with_payload)
{
    cast_relay *relay = branch->relay;
    Wire__Cast header = *relay->header;
    tree_write(relay->tree, branch->node, branch->next, &header);
    header.index = branch->index;
    header.actor = branch->successor ? branch->successor : header.actor;
    header.kind = kind;
    header.state = branch->state;
    header.depth = relay->sink ? 0 : relay->depth + 1;
    frame content = {.header = {.kind = FRAME_CAST, .target = branch->number, .call = relay->id},
                     .meta = message_view_wrap(&header.base)};
    if (with_payload)
        content.payload = relay->payload;
    net_peer_send(branch->next, &content, header.sender->process, false);
}

/* A relay that is cancelled still resends the cast, because later casts must not overtake it. */
static void branch_start(relay_branch *branch)
{
    bool running = branch->relay->state == RELAY_RUNNING;
    branch_send(branch, running ? WIRE__CAST__KIND__REQUEST : WIRE__CAST__KIND__CANCEL,
                branch->state != BRANCH_QUEUED);
}

/* These frames follow the cast itself down each link, so they need no payload. */
void branches_cancel(cast_relay *relay)
{
    LIST_FOR_EACH (item, &relay->down.open) {
        relay_branch *branch = CONTAINER_OF(item, relay_branch, listed);
        if (branch->call) {
            covey_future_cancel(&branch->call->future);
        } else if (!branch->next) { /* it has got nowhere, so it can end at once */
            loop_timer_start(relay->job->loop, &branch->patience, 0);
        } else if (branch->node && relay->state == RELAY_ABANDONED) {
            /* Not a cancel: the sender may yet reach that agent by going around this one. */
            branch_send(branch, WIRE__CAST__KIND__ABANDON, false);
            branch_advance(branch, BRANCH_DONE);
        } else {
            branch_send(branch, WIRE__CAST__KIND__CANCEL, false);
        }
    }
}

void branches_note_ending(cast_relay *relay)
{
    if (relay->header->operation != OPERATION_MESSAGE || relay->header->sender_ending)
        return;
    relay->header->sender_ending = true;
    LIST_FOR_EACH (item, &relay->down.open) {
        relay_branch *branch = CONTAINER_OF(item, relay_branch, listed);
        if (branch->next && branch->state < BRANCH_QUEUED)
            branch_send(branch, WIRE__CAST__KIND__ENDING, false);
    }
}

/* For a spawn whose actor has just ended: the incarnation that its messages wait for, or 0. */
static uint64_t successor_now(const cast_relay *relay)
{
    return clock_now() >= relay->successor_from ? relay->header->successor : 0;
}

static void on_delivery_ended(loop_task *task)
{
    relay_branch *branch = CONTAINER_OF(task, relay_branch, ended);
    cast_relay *relay = branch->relay;
    covey_future *outcome = &branch->call->future;
    message_view reply = envelope_message_view(branch->call->reply.mail);
    const proc_ending *ending =
        relay->header->actor ? NULL
                             : agent_ending(relay->job->agent, relay->header->procs, branch->rank);
    if (relay->successor_from && !successor_now(relay))
        spawn_expect(relay->job, relay->header->actor + branch->rank, relay->id, 0);
    if (future_status(outcome) != COVEY_OK)
        relay_add_failure(relay, branch->index, future_status(outcome), future_message(outcome),
                          ending ? &ending->death : NULL);
    else if (!relay->header->one_way)
        relay_add_reply(relay, branch->index, &reply);
    branch_advance(branch, BRANCH_DONE);
    relay_review(relay);
}

static void on_delivery_end(future_watcher *watcher, covey_future *future)
{
    (void)future;
    relay_branch *branch = CONTAINER_OF(watcher, relay_branch, watcher);
    loop_post(branch->relay->job->loop, &branch->ended);
}

void relay_await(cast_relay *relay, uint32_t index, uint32_t rank, covey_token *call)
{
    relay_branch *branch = branch_add(relay, index, rank);
    if (!branch) {
        covey_status status = future_status(&call->future);
        if (status != COVEY_OK && status != COVEY_PENDING)
            relay_add_failure(relay, index, status, future_message(&call->future), NULL);
        call_settle(call, COVEY_NO_MEMORY, NULL);
        return;
    }
    branch->call = call;
    branch->watcher.fire = on_delivery_end;
    branch->ended.run = on_delivery_ended;
    branch_advance(branch, BRANCH_QUEUED);
    future_watch(&call->future, &branch->watcher);
}

/* Keeps track of which actor a rank's messages will be for, should the present one fail. */
static void successor_note(const cast_relay *relay, uint32_t rank)
{
    local_job *job = relay->job;
    const Wire__Cast *header = relay->header;
    uint64_t key = header->actor + rank;
    if (header->operation == OPERATION_SPAWN) {
        spawn_record_close(job, spawn_record_open(job, key, 0, relay->id));
        spawn_expect(job, key, relay->id, header->successor); /* but see on_delivery_ended() */
    } else if (header->operation == OPERATION_STOP || header->operation == OPERATION_KILL) {
        spawn_expect_none(job, key);
    }
}

/* For a message that an actor of this process has refused because it has ended. */
static covey_status successor_deliver(local_job *job, request *req, uint32_t rank)
{
    uint64_t successor = spawn_expected(job, req->to.actor + rank);
    covey_future *life = successor ? mesh_actor_life(job->runtime, req->to.actor) : NULL;
    covey_status end = life ? future_status(life) : COVEY_OK;
    covey_future_release(life);
    if (end == COVEY_OK || end == COVEY_PENDING || end == COVEY_KILLED)
        return COVEY_NOT_DELIVERED;
    req->to.actor = successor;
    return request_deliver(job->runtime, req);
}

void relay_deliver(cast_relay *relay, uint32_t index, uint32_t rank)
{
    const Wire__Cast *header = relay->header;
    covey_runtime *runtime = relay->job->runtime;
    request req = {.operation = header->operation,
                   .to = runtime_ref(runtime, header->actor),
                   .from = covey_ref_from_message(header->sender),
                   .content = relay->payload,
                   .call = header->one_way ? NULL : call_create(runtime, COVEY_FOREVER),
                   .arrived = true,
                   .index = index};
    req.content.type = header->type;
    covey_status status = req.call || header->one_way ? COVEY_OK : COVEY_NO_MEMORY;
    if (status == COVEY_OK && header->procs && !header->actor)
        status = agent_serve(relay->job->agent, header->procs, rank, &req);
    else if (status == COVEY_OK)
        status = request_deliver(runtime, &req);
    if (header->actor && header->operation != OPERATION_MESSAGE)
        successor_note(relay, rank);
    else if (header->actor && status == COVEY_NOT_DELIVERED)
        status = successor_deliver(relay->job, &req, rank);
    if (req.filled)
        relay_add_full(relay, index);
    if (req.call)
        relay_await(relay, index, rank, (covey_token *)call_started(req.call, status));
    else if (status != COVEY_OK)
        relay_add_failure(relay, index, status, covey_error(), NULL);
}

/*
 * Gives the result of a rank whose proc has gone; `reached` if the cast may have got there. A kill
 * has then done its work, and so has a stop that came too late.
 */
static void relay_fail_proc(cast_relay *relay, uint32_t index, uint32_t rank, bool reached,
                            const char *cause)
{
    const proc_ending *ending = agent_ending(relay->job->agent, relay->header->procs, rank);
    covey_status status = reached ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED;
    operation what = relay->header->operation;
    if (what == OPERATION_SPAWN || what == OPERATION_MONITOR)
        status = ending && ending->on_purpose ? COVEY_KILLED : COVEY_PEER_LOST;
    if (what == OPERATION_SPAWN && status != COVEY_KILLED && !agent_is_halting(relay->job->agent))
        spawn_expect(relay->job, relay->header->actor + rank, relay->id, successor_now(relay));
    if (what == OPERATION_KILL || (what == OPERATION_STOP && !reached))
        relay_add_reply(relay, index, &(message_view){0});
    else
        relay_add_failure(relay, index, status, cause, ending ? &ending->death : &unknown_death);
}

/*
 * The sender has delivered to its own rank itself. So agents neither fail that rank nor deliver to
 * it, even if a new proc has taken the sender's place.
 */
static bool is_senders_own(const Wire__Cast *header, uint32_t rank)
{
    uint32_t own;
    return header->actor && proc_rank(header->procs, header->sender->process, &own) && own == rank;
}

/* Sends a waiting branch to the rank's new proc, or fails it if there is none. */
static void branch_resume(relay_branch *branch)
{
    cast_relay *relay = branch->relay;
    local_job *job = relay->job;
    const proc_ending *ending = agent_ending(job->agent, relay->header->procs, branch->rank);
    covey_ref proc = agent_proc(job, relay->header->procs, branch->rank);
    (void)loop_timer_stop(job->loop, &branch->patience);
    if (!ending && job->agent && net_peer_get(job->net, &proc, &branch->next) == COVEY_OK) {
        branch_start(branch);
        return;
    }
    relay_fail_proc(relay, branch->index, branch->rank, false,
                    ending ? ending->cause : "its proc has died");
    branch_advance(branch, BRANCH_DONE);
    relay_review(relay);
}

static void on_patience_over(loop_timer *timer)
{
    relay_branch *branch = CONTAINER_OF(timer, relay_branch, patience);
    cast_relay *relay = branch->relay;
    if (relay->state == RELAY_RUNNING)
        spawn_expect_none(relay->job, relay->header->actor + branch->rank);
    branch_resume(branch);
}

/* Oldest first, and before any later cast, so the new proc gets them in their senders' order. */
static void branches_resume(local_job *job, uint64_t procs, uint32_t rank)
{
    LIST_FOR_EACH (each, &job->relays->all) {
        cast_relay *relay = CONTAINER_OF(each, cast_relay, listed);
        if (relay->header->procs != procs || relay->header->operation != OPERATION_MESSAGE)
            continue;
        LIST_FOR_EACH (item, &relay->down.open) {
            relay_branch *branch = CONTAINER_OF(item, relay_branch, listed);
            if (branch->successor && !branch->next && branch->rank == rank)
                branch_resume(branch);
        }
    }
}

/* Whether the cast is a message for a rank that is to be restarted, and now has a branch for it. */
static bool successor_reach(cast_relay *relay, uint32_t index, uint32_t rank)
{
    local_job *job = relay->job;
    const Wire__Cast *header = relay->header;
    uint64_t successor = header->operation == OPERATION_MESSAGE && relay->state == RELAY_RUNNING
                             ? spawn_expected(job, header->actor + rank)
                             : 0;
    relay_branch *branch = successor ? branch_add(relay, index, rank) : NULL;
    if (!branch)
        return false;
    branch->successor = successor;
    branch->patience.fire = on_patience_over;
    if (agent_ending(job->agent, header->procs, rank))
        loop_timer_start(job->loop, &branch->patience,
                         clock_after(LEASES_TO_RESTART * job->runtime->lease));
    else
        branch_resume(branch);
    return true;
}

/* NULL if there is nothing to wait for. */
static relay_branch *proc_reach(cast_relay *relay, uint32_t index, uint32_t rank,
                                const covey_ref *proc)
{
    local_job *job = relay->job;
    const Wire__Cast *header = relay->header;
    if (is_senders_own(relay->header, rank))
        return NULL; /* it has delivered this to itself */
    const proc_ending *ending = agent_ending(job->agent, header->procs, rank);
    const char *obstacle = ending ? ending->cause : NULL;
    net_peer *next = NULL;
    bool elsewhere = spawn_was_elsewhere(job, header->actor + rank, proc->process);
    if ((ending || elsewhere) && successor_reach(relay, index, rank))
        return NULL;
    if (elsewhere)
        obstacle = "it died with its proc, and has not been respawned";
    else if (!obstacle && net_peer_get(job->net, proc, &next) != COVEY_OK)
        obstacle = covey_error();
    if (obstacle) {
        relay_fail_proc(relay, index, rank, false, obstacle);
        return NULL;
    }
    relay_branch *branch = branch_add(relay, index, rank);
    if (!branch) {
        relay_add_failure(relay, index, COVEY_NO_MEMORY, "its agent is out of memory", NULL);
        net_peer_release(next);
        return NULL;
    }
    branch->next = next;
    branch_start(branch);
    return branch;
}

static void rank_reach(cast_relay *relay, uint32_t index, uint32_t rank)
{
    local_job *job = relay->job;
    const Wire__Cast *header = relay->header;
    if (!header->actor) {
        bool had_ended = header->procs && agent_ending(job->agent, header->procs, rank);
        relay_deliver(relay, index, rank);
        if (had_ended && header->operation != OPERATION_MONITOR)
            branches_resume(job, header->procs, rank);
        return;
    }
    covey_ref proc = agent_proc(job, header->procs, rank);
    if (header->operation == OPERATION_STOP || header->operation == OPERATION_KILL) {
        agent_hasten(job->agent, header->procs, rank);
        spawn_expect_none(job, header->actor + rank);
    }
    spawn_record *spawned =
        header->operation == OPERATION_SPAWN
            ? spawn_record_open(job, header->actor + rank, proc.process, relay->id)
            : NULL;
    relay_branch *branch = proc_reach(relay, index, rank, &proc);
    if (branch)
        branch->spawned = spawned;
    else
        spawn_record_close(job, spawned);
}

/* Sends to each of the node's own ranks; or, given a `cause`, fails them. */
static void ranks_visit(cast_relay *relay, const Wire__TreeNode *node, covey_status status,
                        const char *cause, bool host_lost)
{
    Wire__Death death = unknown_death;
    if (host_lost)
        death.lost_agent = covey_ref_from_message(node->agent).process;
    if (status == COVEY_NOT_DELIVERED)
        death.skipped = covey_ref_from_message(node->agent).process;
    for (size_t at = 0; at < node_run_count(node); at++) {
        const rank_run *run = &node_runs(node)[at];
        for (uint32_t i = 0; i < run->count; i++) {
            uint32_t rank = run->first_rank + i * run->step, index = run->first_index + i;
            if (!cause)
                rank_reach(relay, index, rank);
            else if (!is_senders_own(relay->header, rank))
                relay_add_failure(relay, index, status, cause, &death);
        }
    }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
void relay_fail_all(cast_relay *relay, const Wire__TreeNode *node, const char *cause)
{
    ranks_visit(relay, node, COVEY_PEER_LOST, cause, false);
    for (size_t i = 0; i < node->n_below; i++)
        relay_fail_all(relay, node->below[i], cause);
}

static bool node_is_dead(local_job *job, const Wire__TreeNode *node)
{
    return dead_agent_cause(job, covey_ref_from_message(node->agent).process);
}

/* Goes around an agent that is lost. A send that its ranks have queued has not failed. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static void relay_bypass(cast_relay *relay, const Wire__TreeNode *node, branch_state state,
                         const char *cause)
{
    char text[ERROR_MESSAGE_BYTES];
    (void)snprintf(text, sizeof text, "its host is lost: %s", cause);
    bool spawn = relay->header->operation == OPERATION_SPAWN;
    relay->down.detoured |= node->n_below > 0;
    if (!(relay->header->one_way && state == BRANCH_QUEUED))
        ranks_visit(relay, node,
                    state != BRANCH_SENT || spawn ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED, text,
                    node_is_dead(relay->job, node));
    relay_reach_below(relay, node, state);
}

// NOLINTNEXTLINE(misc-no-recursion)
void relay_reach(cast_relay *relay, const Wire__TreeNode *node, branch_state state)
{
    local_job *job = relay->job;
    covey_ref root = covey_ref_from_message(node->agent);
    const char *dead = dead_agent_cause(job, root.process);
    dead = dead ? dead : map_get(&relay->down.skipped, root.process);
    net_peer *next;
    relay_branch *branch;
    bool is_here = root.process == job->runtime->self.process;
    if (is_here && state == BRANCH_QUEUED) {
        /* It was queued without this agent: one above went around it, and is now lost too. */
        relay_bypass(relay, node, state, "it was cut off when this was sent");
    } else if (is_here) {
        relay_reach_below(relay, node, state);
        ranks_visit(relay, node, COVEY_OK, NULL, false);
    } else if (dead || net_peer_get(job->net, &root, &next) != COVEY_OK) {
        relay_bypass(relay, node, state, dead ? dead : covey_error());
    } else if ((branch = branch_add(relay, 0, 0))) {
        branch->next = next;
        branch->node = node;
        branch_advance(branch, state);
        branch_start(branch);
    } else {
        if (!(relay->header->one_way && state == BRANCH_QUEUED))
            relay_fail_all(relay, node, "there was no memory to pass it on");
        net_peer_release(next);
    }
}

// NOLINTNEXTLINE(misc-no-recursion)
void relay_reach_below(cast_relay *relay, const Wire__TreeNode *above, branch_state state)
{
    for (size_t i = 0; i < above->n_below; i++)
        relay_reach(relay, above->below[i], state);
}

void branch_lose(relay_branch *branch, const char *cause)
{
    cast_relay *relay = branch->relay;
    bool was_linked = branch->next->connection.was_linked;
    if (branch->node) {
        branch->bypassed = true;
        dead_agent_add(relay->job, covey_ref_from_message(branch->node->agent), cause);
        relay_bypass(relay, branch->node,
                     branch->state == BRANCH_SENT && was_linked ? BRANCH_RESENT : branch->state,
                     cause);
    } else {
        const proc_ending *ending =
            agent_ending(relay->job->agent, relay->header->procs, branch->rank);
        bool untaken = ending && ending->untaken_from && relay->id >= ending->untaken_from;
        bool reached = was_linked && !untaken;
        if (reached || !successor_reach(relay, branch->index, branch->rank))
            relay_fail_proc(relay, branch->index, branch->rank, reached, cause);
    }
    branch_advance(branch, BRANCH_DONE);
    relay_review(relay);
}
