/* How a relay reaches the agents below it, its own procs, and actors in this process. */
#include "actors/cast/relay_state.h"

#include "actors/agent/agent.h"

#include <stdio.h>

static const Wire__Death unknown_death = WIRE__DEATH__INIT;

static branch *branch_add(relay *cast, uint32_t index, uint32_t rank)
{
    branch *way = arena_alloc(&cast->memory, sizeof *way);
    if (!way || map_put(&cast->by_number, cast->branch_count, way) != COVEY_OK)
        return NULL;
    *way = (branch){.cast = cast, .number = cast->branch_count++, .index = index, .rank = rank};
    list_append(&cast->branches, &way->node);
    cast->unqueued++;
    cast->undone++;
    return way;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static void stop_reached(relay *cast, const Wire__Stop *stop)
{
    for (size_t at = 0; at + 4 <= stop->n_runs; at += 4) {
        const uint32_t *run = stop->runs + at;
        (void)gather_range(&cast->batch, &cast->batch.reached, run[3], run[3] + run[2]);
    }
    for (size_t i = 0; i < stop->n_below; i++)
        stop_reached(cast, stop->below[i]);
}

static void branch_reached(const branch *way)
{
    gathered *batch = &way->cast->batch;
    if (way->stop && !way->bypassed)
        stop_reached(way->cast, way->stop);
    else if (!way->stop)
        (void)gather_range(batch, &batch->reached, way->index, way->index + 1);
}

void relay_on_slow(loop_timer *timer)
{
    relay *cast = CONTAINER_OF(timer, relay, slow_timer);
    if (!cast->unqueued)
        return;
    cast->slow = true;
    MAP_FOR_EACH (entry, &cast->by_number) {
        if (((branch *)entry->value)->queued)
            branch_reached(entry->value);
    }
    if (!cast->flush_posted)
        relay_flush(cast);
}

void branch_advance(branch *way, bool queued, bool done)
{
    relay *cast = way->cast;
    if (cast->slow && !way->queued && (queued || done))
        branch_reached(way);
    cast->unqueued -= !way->queued && (queued || done);
    way->queued |= queued || done;
    if (!done)
        return;
    way->done = true;
    cast->undone--;
    list_remove(&way->node);
    net_peer_release(way->next);
    call_release(way->call);
    resident_ended(cast->job, way->spawned);
}

void branch_send(branch *way)
{
    relay *cast = way->cast;
    Wire__Cast header = *cast->header;
    stops_write(cast->stops, way->stop, way->next, &header);
    header.index = way->index;
    header.resent = way->reached;
    header.queued = way->queued;
    header.orphaned = cast->abandoned && way->stop;
    header.cancelled = cast->cancelled && !header.orphaned;
    header.depth = cast->sink ? 0 : cast->depth + 1;
    frame content = {.header = {.kind = FRAME_CAST, .target = way->number, .call = cast->id},
                     .meta = message_view_wrap(&header.base)};
    if (!way->queued)
        content.payload = cast->payload;
    net_peer_send(way->next, &content, header.sender->process, false);
}

static void on_delivery_ended(loop_task *task)
{
    branch *way = CONTAINER_OF(task, branch, ended);
    relay *cast = way->cast;
    covey_future *outcome = &way->call->future;
    message_view reply = envelope_message_view(way->call->reply.mail);
    const proc_ending *ending =
        cast->header->actor ? NULL : agent_ending(cast->job->agent, cast->header->procs, way->rank);
    if (future_status(outcome) != COVEY_OK)
        relay_add_failure(cast, way->index, future_status(outcome), future_message(outcome),
                          ending ? &ending->death : NULL);
    else if (!cast->header->one_way)
        relay_add_reply(cast, way->index, &reply);
    branch_advance(way, true, true);
    relay_review(cast);
}

static void on_delivery_end(future_watcher *watcher, covey_future *future)
{
    (void)future;
    branch *way = CONTAINER_OF(watcher, branch, watcher);
    loop_post(way->cast->job->loop, &way->ended);
}

/* Takes over `call`. */
void relay_await(relay *cast, uint32_t index, uint32_t rank, covey_token *call)
{
    branch *way = branch_add(cast, index, rank);
    if (!way) {
        covey_status status = future_status(&call->future);
        if (status != COVEY_OK && status != COVEY_PENDING)
            relay_add_failure(cast, index, status, future_message(&call->future), NULL);
        call_settle(call, COVEY_NO_MEMORY, NULL);
        return;
    }
    way->call = call;
    way->watcher.fire = on_delivery_end;
    way->ended.run = on_delivery_ended;
    branch_advance(way, true, false);
    future_watch(&call->future, &way->watcher);
}

void relay_deliver(relay *cast, uint32_t index, uint32_t rank)
{
    const Wire__Cast *header = cast->header;
    covey_runtime *runtime = cast->job->runtime;
    request asked = {.operation = header->operation,
                     .to = runtime_ref(runtime, header->actor),
                     .from = covey_ref_from_message(header->sender),
                     .content = cast->payload,
                     .call = header->one_way ? NULL : call_create(runtime, COVEY_FOREVER),
                     .arrived = true,
                     .index = index};
    asked.content.type = header->type;
    covey_status status = asked.call || header->one_way ? COVEY_OK : COVEY_NO_MEMORY;
    if (status == COVEY_OK && header->procs && !header->actor)
        status = agent_serve(cast->job->agent, header->procs, rank, &asked);
    else if (status == COVEY_OK)
        status = request_deliver(runtime, &asked);
    if (asked.filled)
        relay_add_full(cast, index);
    if (asked.call)
        relay_await(cast, index, rank, (covey_token *)call_started(asked.call, status));
    else if (status != COVEY_OK)
        relay_add_failure(cast, index, status, covey_error(), NULL);
}

/* Whoever spawned an actor on a proc that has gone hears of it as a loss, or as its own kill. */
void relay_fail_proc(relay *cast, uint32_t index, uint32_t rank, bool reached, const char *cause)
{
    const proc_ending *ending = agent_ending(cast->job->agent, cast->header->procs, rank);
    covey_status status = reached ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED;
    operation what = cast->header->operation;
    if (what == OPERATION_SPAWN || what == OPERATION_MONITOR)
        status = ending && ending->status == COVEY_KILLED ? COVEY_KILLED : COVEY_PEER_LOST;
    if (what == OPERATION_KILL || (what == OPERATION_STOP && !reached))
        relay_add_reply(cast, index, &(message_view){0});
    else
        relay_add_failure(cast, index, status, cause, ending ? &ending->death : &unknown_death);
}

/* A sender has delivered to its own rank, whatever becomes of its agent, or takes its place. */
static bool is_senders_own(const Wire__Cast *header, uint32_t rank)
{
    uint32_t own;
    return header->actor && proc_rank(header->procs, header->sender->process, &own) && own == rank;
}

/* NULL if there is nothing to wait for. */
static branch *proc_reach(relay *cast, uint32_t index, uint32_t rank, const covey_ref *proc)
{
    job_state *job = cast->job;
    const Wire__Cast *header = cast->header;
    if (is_senders_own(cast->header, rank))
        return NULL; /* it has delivered this to itself */
    const proc_ending *ending = agent_ending(job->agent, header->procs, rank);
    const char *obstacle = ending ? ending->cause : NULL;
    net_peer *next = NULL;
    if (resident_is_elsewhere(job, header->actor + rank, proc->process))
        obstacle = "it died with its proc, and has not been respawned";
    else if (!obstacle && net_peer_get(job->net, proc, &next) != COVEY_OK)
        obstacle = covey_error();
    if (obstacle) {
        relay_fail_proc(cast, index, rank, false, obstacle);
        return NULL;
    }
    branch *way = branch_add(cast, index, rank);
    if (!way) {
        relay_add_failure(cast, index, COVEY_NO_MEMORY, "its agent is out of memory", NULL);
        net_peer_release(next);
        return NULL;
    }
    way->next = next;
    branch_send(way);
    return way;
}

static void rank_reach(relay *cast, uint32_t index, uint32_t rank)
{
    job_state *job = cast->job;
    const Wire__Cast *header = cast->header;
    if (!header->actor) {
        relay_deliver(cast, index, rank);
        return;
    }
    covey_ref proc = agent_proc(job, header->procs, rank);
    if (header->operation == OPERATION_STOP || header->operation == OPERATION_KILL)
        agent_hasten(job->agent, header->procs, rank);
    resident *spawned = header->operation == OPERATION_SPAWN
                            ? resident_spawned(job, header->actor + rank, proc.process)
                            : NULL;
    branch *way = proc_reach(cast, index, rank, &proc);
    if (way)
        way->spawned = spawned;
    else
        resident_ended(job, spawned);
}

/* Reaches each of the stop's own ranks; or, given a `cause`, fails them. */
static void ranks_visit(relay *cast, const Wire__Stop *stop, covey_status status, const char *cause)
{
    Wire__Death death = unknown_death;
    if (status == COVEY_NOT_DELIVERED)
        death.skipped = covey_ref_from_message(stop->agent).process;
    for (size_t at = 0; at + 4 <= stop->n_runs; at += 4) {
        const uint32_t *run = stop->runs + at;
        for (uint32_t i = 0; i < run[2]; i++) {
            uint32_t rank = run[0] + i * run[1];
            if (!cause)
                rank_reach(cast, run[3] + i, rank);
            else if (!is_senders_own(cast->header, rank))
                relay_add_failure(cast, run[3] + i, status, cause, &death);
        }
    }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
void relay_fail_all(relay *cast, const Wire__Stop *stop, const char *cause)
{
    ranks_visit(cast, stop, COVEY_PEER_LOST, cause);
    for (size_t i = 0; i < stop->n_below; i++)
        relay_fail_all(cast, stop->below[i], cause);
}

/* Goes around an agent that is lost. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
void relay_bypass(relay *cast, const Wire__Stop *stop, bool reached, bool queued, const char *cause)
{
    char text[ERROR_MESSAGE_BYTES];
    (void)snprintf(text, sizeof text, "its host is lost: %s", cause);
    bool spawn = cast->header->operation == OPERATION_SPAWN;
    cast->detoured |= stop->n_below > 0;
    if (!(cast->header->one_way && queued))
        ranks_visit(cast, stop, reached || spawn ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED, text);
    relay_reach_below(cast, stop, reached, queued);
}

// NOLINTNEXTLINE(misc-no-recursion)
void relay_reach(relay *cast, const Wire__Stop *stop, bool reached, bool queued)
{
    job_state *job = cast->job;
    covey_ref root = covey_ref_from_message(stop->agent);
    const char *dead = agent_burial(job, root.process);
    dead = dead ? dead : map_get(&cast->skipped, root.process);
    net_peer *next;
    branch *way;
    bool is_here = root.process == job->runtime->self.process;
    if (is_here && queued) { /* an agent above went round this one, and is now lost itself */
        relay_bypass(cast, stop, reached, queued, "it was cut off when this was sent");
    } else if (is_here) {
        relay_reach_below(cast, stop, reached, queued);
        ranks_visit(cast, stop, COVEY_OK, NULL);
    } else if (dead || net_peer_get(job->net, &root, &next) != COVEY_OK) {
        relay_bypass(cast, stop, reached, queued, dead ? dead : covey_error());
    } else if ((way = branch_add(cast, 0, 0))) {
        way->next = next;
        way->stop = stop;
        way->reached = reached;
        branch_advance(way, queued, false);
        branch_send(way);
    } else {
        if (!(cast->header->one_way && queued))
            relay_fail_all(cast, stop, "there was no memory to pass it on");
        net_peer_release(next);
    }
}

// NOLINTNEXTLINE(misc-no-recursion)
void relay_reach_below(relay *cast, const Wire__Stop *above, bool reached, bool queued)
{
    for (size_t i = 0; i < above->n_below; i++)
        relay_reach(cast, above->below[i], reached, queued);
}
