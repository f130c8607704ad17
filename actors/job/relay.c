/*
 * A relay has a *branch* for each agent below it, each of its own procs, and each delivery in this
 * process. It tells its parent once all are queued, and ends once all are done.
 *
 * When an agent is lost, its parent fails that host's ranks and sends every open cast again, in
 * order, to the agents below it. They know by the sequence number which they have had, and just
 * take the new parent for those. So the other hosts lose no message, and see none twice.
 *
 * A result that there is no memory for is left out: the sender counts it as lost at the end.
 */
#include "actors/job/relay.h"

#include "actor/call.h"
#include "actors/job/agent.h"
#include "actors/job/gather.h"
#include "base/clock.h"

#include <stdio.h>
#include <string.h>

/* How long replies wait for others to share a report. */
#define GATHER_TIME COVEY_MILLISECONDS(1)
#define GATHER_BYTES ((size_t)256 << 10)

/* The casts of one process over one tree. */
typedef struct {
    uint64_t last_sequence;
    id_map open;
} cast_origin;

typedef struct {
    list_node node;
    relay *cast;
    uint32_t number;
    bool queued, done;
    net_peer *next;
    const Wire__Stop *stop; /* of an agent */
    uint32_t index, rank;   /* of a proc or a delivery */
    covey_token *call;      /* of a delivery */
    future_watcher watcher;
    loop_task ended;
} branch;

struct relay {
    list_node node;
    job *job;
    uint64_t id;
    const Wire__Cast *header;
    parcel payload; /* until every branch is queued */
    arena memory;
    list_node branches;
    id_map by_number;
    uint32_t branch_count, unqueued, undone;
    bool cancelled, told_queued, flush_posted, flush_timed, abandoned;

    relay_sink_fn *sink;
    void *sink_arg;
    cast_origin *origin;
    net_peer *parent;
    frame_header parent_header;
    uint32_t depth; /* of the parent */

    gathered batch;
    gathered endings; /* a spawn's results, kept to tell a new parent */
    loop_task flush;
    loop_timer flush_timer, orphan_timer;
};

static const Wire__Death unknown_death = WIRE__DEATH__INIT;

/* ---- Reporting ---- */

static void relay_free(relay *cast)
{
    job *within = cast->job;
    list_remove(&cast->node);
    (void)map_remove(&within->relays_by_id, cast->id);
    if (cast->origin)
        (void)map_remove(&cast->origin->open, cast->header->sequence);
    (void)loop_timer_stop(within->loop, &cast->flush_timer);
    (void)loop_timer_stop(within->loop, &cast->orphan_timer);
    net_peer_release(cast->parent);
    blob_release(cast->payload.shared);
    map_clear(&cast->by_number);
    gather_clear(&cast->batch);
    gather_clear(&cast->endings);
    arena_clear(&cast->memory);
    free(cast);
}

static void report_send(net_peer *to, const frame_header *of_cast, const Wire__Report *report,
                        const parcel *payload)
{
    frame content = {
        .header = {.kind = FRAME_REPORT, .target = of_cast->target, .call = of_cast->call},
        .meta = parcel_wrap(&report->base),
        .payload = payload ? *payload : (parcel){0}};
    net_peer_send(to, &content, of_cast->call, false);
}

static void report_pass(relay *cast, const Wire__Report *report, const parcel *payload)
{
    if (cast->sink)
        cast->sink(cast->sink_arg, report, payload);
    else if (cast->parent)
        report_send(cast->parent, &cast->parent_header, report, payload);
}

static void relay_flush(relay *cast)
{
    if (!cast->sink && !cast->parent && !cast->abandoned)
        return; /* until it has a parent again */
    Wire__Report report = gather_report(&cast->batch);
    cast->told_queued = !cast->unqueued;
    report.queued = cast->told_queued;
    report.done = !cast->undone;
    report_pass(cast, &report, NULL);
    gather_clear(&cast->batch);
    if (report.done)
        relay_free(cast);
}

static void on_flush_task(loop_task *task)
{
    relay *cast = CONTAINER_OF(task, relay, flush);
    cast->flush_posted = false;
    relay_flush(cast);
}

static void on_flush_timer(loop_timer *timer)
{
    relay *cast = CONTAINER_OF(timer, relay, flush_timer);
    cast->flush_timed = false;
    if (!cast->flush_posted)
        relay_flush(cast);
}

/* Only a running call's news may wait: usually the call is done before the timer is. */
static void relay_review(relay *cast)
{
    if (!cast->unqueued && cast->payload.shared) {
        blob_release(cast->payload.shared);
        cast->payload = (parcel){0};
    }
    const gathered *batch = &cast->batch;
    bool news = batch->result_count || batch->reduced_count || batch->full_count ||
                (!cast->unqueued && !cast->told_queued);
    bool urgent = cast->sink || batch->full_count || batch->bytes > GATHER_BYTES ||
                  cast->header->operation != OPERATION_MESSAGE;
    if (cast->flush_posted) {
        return;
    } else if (!cast->undone || (news && urgent)) {
        cast->flush_posted = true;
        loop_post(cast->job->loop, &cast->flush);
    } else if (news && !cast->flush_timed) {
        cast->flush_timed = true;
        loop_timer_start(cast->job->loop, &cast->flush_timer, clock_after(GATHER_TIME));
    }
}

static void failure_add(relay *cast, uint32_t index, covey_status status, const char *cause,
                        const Wire__Death *death)
{
    Wire__Result result = WIRE__RESULT__INIT;
    result.index = index;
    result.status = status;
    result.text = (char *)cause;
    result.death = (Wire__Death *)death;
    (void)gather_result(&cast->batch, &result);
    if (cast->header->operation == OPERATION_SPAWN && !cast->sink)
        (void)gather_result(&cast->endings, &result);
}

static void reply_add(relay *cast, uint32_t index, const parcel *reply)
{
    if (cast->header->reduction) {
        covey_status status =
            values_fold_parcel(&cast->batch.total, cast->header->reduction, reply);
        if (status == COVEY_OK)
            (void)gather_reduced(&cast->batch, &index, 1);
        else
            failure_add(cast, index, status, covey_error(), NULL);
        return;
    }
    Wire__Result result = WIRE__RESULT__INIT, *only = &result;
    result.index = index;
    result.text = (char *)(reply->type ? reply->type : "");
    if (reply->length > SMALL_MESSAGE_BYTES) {
        Wire__Report report = WIRE__REPORT__INIT;
        report.n_results = 1;
        report.results = &only;
        report_pass(cast, &report, reply);
        return;
    }
    uint8_t encoded[SMALL_MESSAGE_BYTES];
    parcel_write(reply, encoded);
    result.data = (ProtobufCBinaryData){reply->length, encoded};
    (void)gather_result(&cast->batch, &result);
    if (cast->header->operation == OPERATION_SPAWN && !cast->sink)
        (void)gather_result(&cast->endings, &result);
}

/* ---- Branches ---- */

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

static void branch_advance(branch *way, bool queued, bool done)
{
    relay *cast = way->cast;
    cast->unqueued -= !way->queued && (queued || done);
    way->queued |= queued || done;
    if (!done)
        return;
    way->done = true;
    cast->undone--;
    list_remove(&way->node);
    net_peer_release(way->next);
    call_release(way->call);
}

static void branch_send(branch *way)
{
    relay *cast = way->cast;
    Wire__Cast header = *cast->header;
    header.stop = (Wire__Stop *)way->stop;
    header.index = way->index;
    header.cancelled = cast->cancelled;
    header.depth = cast->sink ? 0 : cast->depth + 1;
    frame content = {.header = {.kind = FRAME_CAST, .target = way->number, .call = cast->id},
                     .meta = parcel_wrap(&header.base)};
    if (!way->queued)
        content.payload = cast->payload;
    net_peer_send(way->next, &content, header.sender->process, false);
}

static void on_delivery_ended(loop_task *task)
{
    branch *way = CONTAINER_OF(task, branch, ended);
    relay *cast = way->cast;
    covey_future *outcome = &way->call->future;
    parcel reply = letter_parcel(way->call->reply.mail);
    bool for_proc = cast->header->procs && !cast->header->actor;
    if (future_status(outcome) != COVEY_OK)
        failure_add(cast, way->index, future_status(outcome), future_message(outcome),
                    for_proc ? agent_death(cast->job->agent, cast->header->procs, way->rank)
                             : NULL);
    else if (!cast->header->one_way)
        reply_add(cast, way->index, &reply);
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
static void delivery_await(relay *cast, uint32_t index, uint32_t rank, covey_token *call)
{
    branch *way = branch_add(cast, index, rank);
    if (!way) {
        call_settle(call, COVEY_NO_MEMORY, NULL);
        return;
    }
    way->call = call;
    way->watcher.fire = on_delivery_end;
    way->ended.run = on_delivery_ended;
    branch_advance(way, true, false);
    future_watch(&call->future, &way->watcher);
}

static void deliver(relay *cast, uint32_t index, uint32_t rank)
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
        (void)gather_full(&cast->batch, index);
    if (asked.call)
        delivery_await(cast, index, rank, (covey_token *)call_started(asked.call, status));
    else if (status != COVEY_OK)
        failure_add(cast, index, status, covey_error(), NULL);
}

/* Whoever spawned an actor on a proc that has gone hears of it as a loss, or as its own kill. */
static void proc_fail(relay *cast, uint32_t index, uint32_t rank, bool reached, const char *cause)
{
    struct agent *host = cast->job->agent;
    const Wire__Death *death = agent_death(host, cast->header->procs, rank);
    covey_status status = reached ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED;
    operation what = cast->header->operation;
    bool killed = agent_has_killed(host, cast->header->procs, rank);
    if (what == OPERATION_SPAWN || what == OPERATION_MONITOR)
        status = killed ? COVEY_KILLED : COVEY_PEER_LOST;
    if (what == OPERATION_KILL || (what == OPERATION_STOP && !reached))
        reply_add(cast, index, &(parcel){0});
    else
        failure_add(cast, index, status, cause, death ? death : &unknown_death);
}

static void rank_reach(relay *cast, uint32_t index, uint32_t rank)
{
    const Wire__Cast *header = cast->header;
    if (!header->actor) {
        deliver(cast, index, rank);
        return;
    }
    covey_ref proc = agent_proc(cast->job, header->procs, rank);
    net_peer *next;
    if (proc.process == header->sender->process)
        return; /* it has delivered this to itself */
    if (net_peer_get(cast->job->net, &proc, &next) != COVEY_OK) {
        proc_fail(cast, index, rank, false, covey_error());
        return;
    }
    branch *way = branch_add(cast, index, rank);
    if (!way) {
        net_peer_release(next);
        return;
    }
    way->next = next;
    branch_send(way);
}

/* Reaches each of the stop's own ranks; or, given a `cause`, fails them. */
static void ranks_visit(relay *cast, const Wire__Stop *stop, covey_status status, const char *cause)
{
    for (size_t at = 0; at + 4 <= stop->n_runs; at += 4) {
        const uint32_t *run = stop->runs + at;
        for (uint32_t i = 0; i < run[2] && i < 1U << 20; i++) {
            if (cause)
                failure_add(cast, run[3] + i, status, cause, &unknown_death);
            else
                rank_reach(cast, run[3] + i, run[0] + i * run[1]);
        }
    }
}

static void stops_reach(relay *cast, const Wire__Stop *above, bool queued);

/* Goes around an agent that is lost. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static void stop_bypass(relay *cast, const Wire__Stop *stop, bool reached, bool queued,
                        const char *cause)
{
    char text[ERROR_MESSAGE_BYTES];
    (void)snprintf(text, sizeof text, "its host is lost: %s", cause);
    bool spawn = cast->header->operation == OPERATION_SPAWN;
    if (!(cast->header->one_way && queued))
        ranks_visit(cast, stop, reached || spawn ? COVEY_PEER_LOST : COVEY_NOT_DELIVERED, text);
    stops_reach(cast, stop, queued);
}

// NOLINTNEXTLINE(misc-no-recursion)
static void stop_reach(relay *cast, const Wire__Stop *stop, bool queued)
{
    job *within = cast->job;
    covey_ref root = covey_ref_from_message(stop->agent);
    const char *dead = map_get(&within->dead_agents, root.process);
    net_peer *next;
    branch *way;
    if (root.process == within->runtime->self.process) {
        stops_reach(cast, stop, queued);
        ranks_visit(cast, stop, COVEY_OK, NULL);
    } else if (dead || net_peer_get(within->net, &root, &next) != COVEY_OK) {
        stop_bypass(cast, stop, queued, queued, dead ? dead : covey_error());
    } else if ((way = branch_add(cast, 0, 0))) {
        way->next = next;
        way->stop = stop;
        branch_advance(way, queued, false);
        branch_send(way);
    } else {
        net_peer_release(next);
    }
}

// NOLINTNEXTLINE(misc-no-recursion)
static void stops_reach(relay *cast, const Wire__Stop *above, bool queued)
{
    for (size_t i = 0; i < above->n_below; i++)
        stop_reach(cast, above->below[i], queued);
}

/* ---- Beginning and cancelling ---- */

void relay_cancel(relay *cast)
{
    if (cast->cancelled)
        return;
    cast->cancelled = true;
    /* A cancel follows the cast itself down each link, so it needs no payload. */
    parcel payload = cast->payload;
    cast->payload = (parcel){0};
    LIST_FOR_EACH (node, &cast->branches) {
        branch *way = CONTAINER_OF(node, branch, node);
        if (way->call)
            covey_future_cancel(&way->call->future);
        else
            branch_send(way);
    }
    cast->payload = payload;
}

static void relay_abandon(relay *cast)
{
    cast->abandoned = true;
    relay_cancel(cast);
    relay_review(cast);
}

static void on_orphaned(loop_timer *timer)
{
    relay_abandon(CONTAINER_OF(timer, relay, orphan_timer));
}

static relay *relay_create(job *within)
{
    enum {
        SPACE = 1536
    };
    relay *cast = malloc(sizeof *cast + SPACE);
    if (!cast || map_put(&within->relays_by_id, within->last_relay + 1, cast) != COVEY_OK) {
        free(cast);
        return NULL;
    }
    *cast = (relay){.job = within,
                    .id = ++within->last_relay,
                    .memory = {.cursor = (char *)(cast + 1), .left = SPACE},
                    .flush.run = on_flush_task,
                    .flush_timer.fire = on_flush_timer,
                    .orphan_timer.fire = on_orphaned};
    list_init(&cast->branches);
    list_append(&within->relays, &cast->node);
    return cast;
}

relay *relay_begin(job *within, const relay_origin *origin)
{
    relay *cast = relay_create(within);
    if (!cast)
        return NULL;
    cast->header = origin->header;
    cast->payload = *origin->payload;
    blob_retain(cast->payload.shared);
    cast->sink = origin->sink;
    cast->sink_arg = origin->arg;
    if (origin->own_filled)
        (void)gather_full(&cast->batch, origin->own_index);
    if (origin->own_call)
        delivery_await(cast, origin->own_index, 0, origin->own_call);
    stops_reach(cast, cast->header->stop, false);
    relay_review(cast);
    return cast;
}

/* ---- Frames ---- */

static void parent_take(relay *cast, net_peer *from, const frame *content, uint32_t depth)
{
    net_peer_release(cast->parent);
    cast->parent = net_peer_retain(from);
    cast->parent_header = content->header;
    cast->depth = depth;
}

/* A cast that has been here before: a cancel, or a new parent, which is always further up. */
static void cast_resume(cast_origin *origin, net_peer *from, const frame *content,
                        const Wire__Cast *header)
{
    relay *cast = map_get(&origin->open, header->sequence);
    if (!cast) {
        Wire__Report report = WIRE__REPORT__INIT;
        report.queued = report.done = true;
        report_send(from, &content->header, &report, NULL);
        return;
    }
    if (from != cast->parent && (!cast->parent || header->depth < cast->depth)) {
        parent_take(cast, from, content, header->depth);
        (void)loop_timer_stop(cast->job->loop, &cast->orphan_timer);
        cast->told_queued = false;
        Wire__Report earlier = gather_report(&cast->endings);
        report_pass(cast, &earlier, NULL);
    }
    if (header->cancelled)
        relay_cancel(cast);
    relay_review(cast);
}

static cast_origin *origin_of(job *within, const Wire__Cast *header)
{
    uint64_t key = header->sender->process ^ header->tree;
    cast_origin *origin = map_get(&within->origins, key);
    if (origin)
        return origin;
    origin = calloc(1, sizeof *origin);
    if (origin && map_put(&within->origins, key, origin) == COVEY_OK)
        return origin;
    free(origin);
    return NULL;
}

static covey_status cast_receive(job *within, net_peer *from, const frame *content)
{
    relay *cast = relay_create(within);
    if (!cast)
        return fail_no_memory();
    covey_status status = decode_message(&wire__cast__descriptor, content->meta.data,
                                         content->meta.length, &cast->memory, &cast->header);
    const Wire__Cast *header = cast->header;
    if (status == COVEY_OK && (!header->sender || (header->stop && !within->agent)))
        status = fail(COVEY_CORRUPT, "a cast lacks its sender, or is for an agent");
    cast_origin *origin = status == COVEY_OK ? origin_of(within, header) : NULL;
    if (origin && header->sequence <= origin->last_sequence) {
        cast_resume(origin, from, content, header);
        relay_free(cast);
        return COVEY_OK;
    }
    if (!origin || parcel_share(&content->payload, &cast->payload) != COVEY_OK ||
        map_put(&origin->open, header->sequence, cast) != COVEY_OK) {
        relay_free(cast);
        return status == COVEY_OK ? fail_no_memory() : status;
    }
    cast->origin = origin;
    origin->last_sequence = header->sequence;
    parent_take(cast, from, content, header->depth);
    if (header->stop)
        stop_reach(cast, header->stop, false);
    else
        deliver(cast, header->index, within->rank);
    if (header->cancelled)
        relay_cancel(cast);
    relay_review(cast);
    return COVEY_OK;
}

static void report_take(relay *cast, const Wire__Report *report, const parcel *payload)
{
    for (size_t i = 0; i < report->n_results; i++) {
        const Wire__Result *result = report->results[i];
        parcel reply = payload->length
                           ? *payload
                           : (parcel){.data = result->data.data, .length = result->data.len};
        reply.type = result->text;
        if (result->status == COVEY_OK)
            reply_add(cast, result->index, &reply);
        else
            failure_add(cast, result->index, result->status, result->text, result->death);
    }
    for (size_t i = 0; i < report->n_full; i++)
        (void)gather_full(&cast->batch, report->full[i]);
    if (!report->total)
        return;
    covey_status status = values_fold(&cast->batch.total, cast->header->reduction, report->total);
    if (status == COVEY_OK)
        (void)gather_reduced(&cast->batch, report->reduced, report->n_reduced);
    for (size_t i = 0; status != COVEY_OK && i < report->n_reduced; i++)
        failure_add(cast, report->reduced[i], status, covey_error(), NULL);
}

static covey_status report_receive(job *within, net_peer *from, const frame *content)
{
    relay *cast = map_get(&within->relays_by_id, content->header.call);
    branch *way = cast ? map_get(&cast->by_number, content->header.target) : NULL;
    if (!way || way->done || way->next != from)
        return COVEY_OK;
    uint64_t space[256];
    arena memory = ARENA_ON(space);
    const Wire__Report *report;
    covey_status status = decode_message(&wire__report__descriptor, content->meta.data,
                                         content->meta.length, &memory, &report);
    if (status == COVEY_OK) {
        report_take(cast, report, &content->payload);
        branch_advance(way, report->queued, report->done);
        relay_review(cast);
    }
    arena_clear(&memory);
    return status;
}

void relays_receive(job *within, net_peer *from, const frame *content)
{
    covey_status status = content->header.kind == FRAME_CAST
                              ? cast_receive(within, from, content)
                              : report_receive(within, from, content);
    if (status != COVEY_OK) /* skipping it would leave the peer waiting for good */
        net_peer_lose(from, covey_error());
}

/* ---- Loss ---- */

static void agent_bury(job *within, uint64_t process, const char *cause)
{
    char *copy = map_get(&within->dead_agents, process) ? NULL : strdup(cause);
    if (copy && map_put(&within->dead_agents, process, copy) != COVEY_OK)
        free(copy);
}

static void parent_lose(relay *cast)
{
    bool was_origin = cast->parent->root.process == cast->header->sender->process;
    net_peer_release(cast->parent);
    cast->parent = NULL;
    if (was_origin || !cast->header->stop)
        relay_abandon(cast);
    else /* each relay above may take a lease to find the next one silent */
        loop_timer_start(cast->job->loop, &cast->orphan_timer,
                         clock_after(cast->job->runtime->lease * (cast->depth + 1)));
}

void relays_lose(job *within, net_peer *gone)
{
    const char *cause = gone->cause ? gone->cause : "it is lost";
    LIST_FOR_EACH (each, &within->relays) {
        relay *cast = CONTAINER_OF(each, relay, node);
        LIST_FOR_EACH (node, &cast->branches) {
            branch *way = CONTAINER_OF(node, branch, node);
            if (way->next != gone)
                continue;
            if (way->stop) {
                agent_bury(within, gone->root.process, cause);
                stop_bypass(cast, way->stop, gone->was_linked, way->queued, cause);
            } else {
                proc_fail(cast, way->index, way->rank, gone->was_linked, cause);
            }
            branch_advance(way, true, true);
            relay_review(cast);
            break;
        }
        if (cast->parent == gone)
            parent_lose(cast);
    }
}

void relays_close(job *within)
{
    LIST_FOR_EACH (node, &within->relays)
        relay_abandon(CONTAINER_OF(node, relay, node));
}

void relays_free(job *within)
{
    MAP_FOR_EACH (entry, &within->origins) {
        map_clear(&((cast_origin *)entry->value)->open);
        free(entry->value);
    }
    MAP_FOR_EACH (entry, &within->dead_agents)
        free(entry->value);
    map_clear(&within->origins);
    map_clear(&within->dead_agents);
    map_clear(&within->relays_by_id);
}
