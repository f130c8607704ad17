/*
 * A relay has a *branch* for each agent below it, each of its own procs, and each delivery in this
 * process. It tells its parent once all are queued, and ends once all are done.
 *
 * When an agent is lost, its parent fails that host's ranks and sends every open cast again, in
 * order, to the agents below it. They know by the sequence number which they have had, and just
 * take the new parent for those. So the other hosts lose no message, and see none twice.
 *
 * A result that there is no memory for is left out: the sender counts it as lost at the end.
 * A send has no results to count, so a failure of one that is left out is logged.
 */
#include "actors/cast/relay_state.h"

#include "base/clock.h"
#include "net/liveness.h"

/* A cast that is not queued everywhere by then says where it is, so that those procs go on. */
#define SLOW_TIME COVEY_MILLISECONDS(10)

/* ---- Beginning and cancelling ---- */

/* Of an abandoned cast, the agents below are only let go: the origin may still reach them. */
void relay_cancel(relay *cast)
{
    if (cast->cancelled && !cast->abandoned)
        return;
    cast->cancelled = true;
    /* A cancel follows the cast itself down each link, so it needs no payload. */
    message_view payload = cast->payload;
    cast->payload = (message_view){0};
    LIST_FOR_EACH (node, &cast->branches) {
        branch *way = CONTAINER_OF(node, branch, node);
        if (way->call)
            covey_future_cancel(&way->call->future);
        else
            branch_send(way);
        if (cast->abandoned && way->stop)
            branch_advance(way, true, true);
    }
    cast->payload = payload;
}

/* With the lease goes every other cast: what an agent that is ending saw would mislead senders. */
// NOLINTNEXTLINE(misc-no-recursion): once
static void relay_abandon(relay *cast)
{
    job_state *job = cast->job;
    net_peer_release(cast->parent);
    cast->parent = NULL;
    cast->abandoned = true;
    relay_cancel(cast);
    relay_review(cast);
    if (cast->header->operation != OPERATION_LEASE || cast->sink || job->relays->resigned)
        return;
    job->relays->resigned = true;
    LIST_FOR_EACH (node, &job->relays->all) {
        relay *other = CONTAINER_OF(node, relay, node);
        if (!other->sink && !other->abandoned)
            relay_abandon(other);
    }
}

static void on_orphaned(loop_timer *timer)
{
    relay_abandon(CONTAINER_OF(timer, relay, orphan_timer));
}

/* Once its branches are made. */
static void relay_run(relay *cast)
{
    if (cast->unqueued)
        loop_timer_start(cast->job->loop, &cast->slow_timer, clock_after(SLOW_TIME));
    relay_review(cast);
}

static relay *relay_create(job_state *job)
{
    enum {
        SPACE = 1536
    };
    relay *cast = malloc(sizeof *cast + SPACE);
    if (!cast ||
        map_put(&job->relays->relays_by_id, job->relays->last_relay + 1, cast) != COVEY_OK) {
        free(cast);
        return NULL;
    }
    *cast = (relay){.job = job,
                    .id = ++job->relays->last_relay,
                    .memory = {.cursor = (char *)(cast + 1), .left = SPACE},
                    .flush.run = relay_on_flush_task,
                    .flush_timer.fire = relay_on_flush_timer,
                    .slow_timer.fire = relay_on_slow,
                    .orphan_timer.fire = on_orphaned};
    list_init(&cast->branches);
    list_init(&cast->node); /* one that only reads a frame is freed at once, and must go unseen */
    return cast;
}

static bool detour_is_under_way(const job_state *job)
{
    LIST_FOR_EACH (node, &job->relays->all) {
        const relay *cast = CONTAINER_OF(node, relay, node);
        if (cast->detoured && cast->unqueued)
            return true;
    }
    return false;
}

relay *relay_begin(job_state *job, const relay_origin *origin)
{
    if (job->relays->inquiries && !detour_is_under_way(job))
        burials_review(job);
    relay *cast = relay_create(job);
    if (!cast)
        return NULL;
    list_append(&job->relays->all, &cast->node);
    cast->header = arena_alloc(&cast->memory, sizeof *cast->header); /* from its own space */
    *cast->header = *origin->header;
    cast->header->sequence = ++job->relays->last_sequence;
    cast->stops = stops_retain(origin->stops);
    cast->stops->casts++;
    cast->payload = *origin->payload;
    blob_retain(cast->payload.shared);
    cast->sink = origin->sink;
    cast->sink_arg = origin->arg;
    if (origin->own_filled)
        relay_add_full(cast, origin->own_index);
    if (origin->own_call)
        relay_await(cast, origin->own_index, 0, origin->own_call);
    relay_reach_below(cast, cast->stops->top, false, false);
    relay_run(cast);
    return cast;
}

void relay_fence(const relay *cast, net_peer *proc)
{
    Wire__Cast header = WIRE__CAST__INIT;
    header.sender = cast->header->sender;
    header.tree = cast->header->tree;
    header.sequence = cast->header->sequence;
    header.queued = header.one_way = true;
    header.depth = UINT32_MAX; /* so that it takes over no cast that did arrive */
    net_peer_send(proc,
                  &(frame){.header.kind = FRAME_CAST, .meta = message_view_wrap(&header.base)},
                  ORDER_NONE, false);
}

/* ---- Frames ---- */

static void parent_take(relay *cast, net_peer *from, const frame *content, uint32_t depth)
{
    net_peer_release(cast->parent);
    cast->parent = net_peer_retain(from);
    cast->parent_header = content->header;
    cast->depth = depth;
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

/*
 * Answers for a cast that is over here. Its results may have been lost with a relay, and an owner
 * cannot wait to hear of these ranks until all its others have ended too.
 */
static void cast_disown(relay *reader, net_peer *from, const frame *content)
{
    const Wire__Cast *header = reader->header;
    if (header->stop && header->resent && !header->cancelled && !header->orphaned &&
        (header->operation == OPERATION_SPAWN || header->operation == OPERATION_MONITOR))
        relay_fail_all(reader, header->stop, "it has ended, and the cause was lost with a relay");
    message_view payload;
    Wire__Report report = gather_report(&reader->batch, &payload);
    report.queued = report.done = true;
    relay_report_to(from, &content->header, &report, &payload);
}

/* A cast that has been here before: a cancel, or a new parent, which is always further up. */
static void cast_resume(cast_origin *origin, relay *reader, net_peer *from, const frame *content)
{
    const Wire__Cast *header = reader->header;
    relay *cast = map_get(&origin->open, header->sequence);
    if (!cast || cast->abandoned) {
        cast_disown(reader, from, content);
        return;
    }
    if (header->orphaned && from == cast->parent)
        parent_lose(cast);
    if (header->orphaned)
        return;
    if (from != cast->parent && (!cast->parent || header->depth < cast->depth)) {
        parent_take(cast, from, content, header->depth);
        (void)loop_timer_stop(cast->job->loop, &cast->orphan_timer);
        cast->told_queued = false;
        message_view payload;
        Wire__Report earlier = gather_report(&cast->endings, &payload);
        relay_report(cast, &earlier, &payload);
    }
    if (header->cancelled && from == cast->parent)
        relay_cancel(cast);
    relay_review(cast);
}

static covey_status header_read(relay *cast, net_peer *from, const frame *content)
{
    COVEY_TRY(decode_message(&wire__cast__descriptor, content->meta.data, content->meta.length,
                             &cast->memory, &cast->header));
    Wire__Cast *header = cast->header;
    if (header->forget)
        return COVEY_OK;
    if (!header->sender || ((header->stop || header->stop_name) && !cast->job->agent))
        return fail(COVEY_CORRUPT, "a cast lacks its sender, or is for an agent");
    if (header->stop)
        COVEY_TRY(stop_check(header->stop));
    if (header->stop_name) {
        COVEY_TRY(stops_read(cast->job, from, header, &content->meta, &cast->stops));
        header->stop = (Wire__Stop *)cast->stops->top;
    }
    return COVEY_OK;
}

/* Gives the relay its origin if the frame is a new cast. Otherwise the relay only reads it. */
static covey_status cast_open(relay *cast, net_peer *from, const frame *content)
{
    COVEY_TRY(header_read(cast, from, content));
    const Wire__Cast *header = cast->header;
    if (header->forget) {
        stops_forget(cast->job, from, header->stop_name);
        return COVEY_OK;
    }
    if (!header->stop)
        barrier_pass(cast->job->net, header->sender->process, header->epoch);
    cast_origin *origin = origin_get(cast->job, header->sender->process ^ header->tree);
    if (!origin)
        return fail_no_memory();
    if (header->sequence <= origin->last_sequence) {
        cast_resume(origin, cast, from, content);
        return COVEY_OK;
    }
    COVEY_TRY(message_view_share(&content->payload, &cast->payload));
    COVEY_TRY(origin_open(origin, header->sequence, cast));
    cast->origin = origin;
    return COVEY_OK;
}

static covey_status cast_receive(job_state *job, net_peer *from, const frame *content)
{
    if (job->relays->resigned) /* the sender takes another way once this process has gone */
        return COVEY_OK;
    relay *cast = relay_create(job);
    if (!cast)
        return fail_no_memory();
    covey_status status = cast_open(cast, from, content);
    if (!cast->origin) {
        relay_free(cast);
        return status;
    }
    const Wire__Cast *header = cast->header;
    list_append(&job->relays->all, &cast->node);
    parent_take(cast, from, content, header->depth);
    if (header->stop)
        relay_reach(cast, header->stop, header->resent, header->queued);
    else if (!header->queued)
        relay_deliver(cast, header->index, job->rank);
    if (header->cancelled)
        relay_cancel(cast);
    relay_run(cast);
    return COVEY_OK;
}

static void total_take(relay *cast, const Wire__Report *report)
{
    gathered *batch = &cast->batch;
    covey_status status = values_fold(&batch->total, cast->header->reduction, report->total);
    if (status == COVEY_OK)
        (void)gather_ranges(batch, &batch->reduced, report->reduced, report->n_reduced);
    for (size_t at = 0; status != COVEY_OK && at + 2 <= report->n_reduced; at += 2) {
        for (uint32_t i = report->reduced[at]; i < report->reduced[at + 1]; i++)
            relay_add_failure(cast, i, status, covey_error(), NULL);
    }
}

static void report_take(relay *cast, const Wire__Report *report, const message_view *payload)
{
    if (cast->sink) { /* there is no further hop to gather for */
        Wire__Report news = *report;
        news.queued = news.done = false;
        relay_report(cast, &news, payload);
        return;
    }
    for (size_t i = 0; i < report->n_failures; i++) {
        const Wire__RankFailure *failure = report->failures[i];
        relay_add_failure(cast, failure->index, failure->status, failure->cause, failure->death);
    }
    uint32_t index;
    message_view reply;
    for (reply_reader reader = {report, payload, 0, 0}; reply_next(&reader, &index, &reply);)
        relay_add_reply(cast, index, &reply);
    gathered *batch = &cast->batch;
    (void)gather_ranges(batch, &batch->full, report->full, report->n_full);
    (void)gather_ranges(batch, &batch->reached, report->reached, report->n_reached);
    if (report->total)
        total_take(cast, report);
}

/* Buries the agent whose own result has that index. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static void stop_bury(job_state *job, const Wire__Stop *stop, const Wire__RankFailure *failure)
{
    if (stop->n_runs >= 4 && stop->runs[3] == failure->index)
        agent_bury(job, covey_ref_from_message(stop->agent), failure->cause);
    for (size_t i = 0; i < stop->n_below; i++)
        stop_bury(job, stop->below[i], failure);
}

/* A host that has been given up must not be taken on again when the relay above it is lost. */
static void lost_hosts_bury(const branch *way, const Wire__Report *report)
{
    if (way->cast->header->operation != OPERATION_LEASE || !way->stop)
        return;
    for (size_t i = 0; i < report->n_failures; i++)
        stop_bury(way->cast->job, way->stop, report->failures[i]);
}

/* "Not delivered" must stay true if this branch's agent is lost, and the cast is sent again. */
static covey_status skipped_hosts_note(const branch *way, const Wire__Report *report)
{
    for (size_t i = 0; !way->queued && i < report->n_failures; i++) {
        const Wire__Death *death = report->failures[i]->death;
        if (death && death->skipped)
            COVEY_TRY(map_put(&way->cast->skipped, death->skipped, "a relay has gone around it"));
    }
    return COVEY_OK;
}

static covey_status report_receive(job_state *job, net_peer *from, const frame *content)
{
    relay *cast = map_get(&job->relays->relays_by_id, content->header.call);
    branch *way = cast ? map_get(&cast->by_number, content->header.target) : NULL;
    if (!way || way->done || way->next != from)
        return COVEY_OK;
    uint64_t space[256];
    arena memory = ARENA_ON(space);
    const Wire__Report *report;
    covey_status status = decode_message(&wire__report__descriptor, content->meta.data,
                                         content->meta.length, &memory, &report);
    if (status == COVEY_OK)
        status = report_check(report, &content->payload);
    if (status == COVEY_OK)
        status = skipped_hosts_note(way, report);
    if (status == COVEY_OK) {
        lost_hosts_bury(way, report);
        report_take(cast, report, &content->payload);
        branch_advance(way, report->queued, report->done);
        relay_review(cast);
    }
    arena_clear(&memory);
    return status;
}

void relays_receive(job_state *job, net_peer *from, const frame *content)
{
    covey_status status = content->header.kind == FRAME_CAST ? cast_receive(job, from, content)
                                                             : report_receive(job, from, content);
    if (status != COVEY_OK) /* skipping it would leave the peer waiting for good */
        net_peer_lose(from, covey_error());
}

/* ---- Loss ---- */

/*
 * A relay that loses an agent below, and has itself nearly lost the one above, is likely the one
 * that was cut off or stopped. It gives up its own host, so that the hosts behind it stay.
 */
static net_peer *own_fault_admit(job_state *job, const net_peer *gone)
{
    LIST_FOR_EACH (each, &job->relays->all) {
        relay *cast = CONTAINER_OF(each, relay, node);
        if (cast->header->operation != OPERATION_LEASE || !cast->parent ||
            !liveness_was_faint(cast->parent))
            continue;
        LIST_FOR_EACH (node, &cast->branches) {
            if (CONTAINER_OF(node, branch, node)->next != gone)
                continue;
            net_peer *above = net_peer_retain(cast->parent);
            relay_abandon(cast);
            return above;
        }
    }
    return NULL;
}

void relays_lose(job_state *job, net_peer *gone)
{
    const char *cause = gone->cause ? gone->cause : "it is lost";
    net_peer *above = own_fault_admit(job, gone);
    LIST_FOR_EACH (each, &job->relays->all) {
        relay *cast = CONTAINER_OF(each, relay, node);
        if (job->net->closed && !cast->sink && !cast->abandoned)
            relay_abandon(cast); /* it is this process that goes, so it blames no other */
        LIST_FOR_EACH (node, &cast->branches) {
            branch *way = CONTAINER_OF(node, branch, node);
            if (way->next != gone)
                continue;
            if (way->stop) {
                way->bypassed = true;
                agent_bury(job, covey_ref_from_message(way->stop->agent), cause);
                relay_bypass(cast, way->stop, way->reached || gone->connection.was_linked,
                             way->queued, cause);
            } else {
                relay_fail_proc(cast, way->index, way->rank, gone->connection.was_linked, cause);
            }
            branch_advance(way, true, true);
            relay_review(cast);
        }
        if (cast->parent == gone)
            parent_lose(cast);
    }
    stops_forget_all(job, gone);
    if (above) /* so that it goes around this agent at once */
        net_peer_lose(above, "this host was cut off or stopped for too long");
    net_peer_release(above);
}

void relays_close(job_state *job)
{
    LIST_FOR_EACH (node, &job->relays->all) {
        relay *cast = CONTAINER_OF(node, relay, node);
        if (!cast->abandoned)
            relay_abandon(cast);
    }
    burials_free(job); /* an inquiry's future would keep the runtime's memory */
}

void relays_free(job_state *job)
{
    recall_free(job);
    burials_free(job);
    map_clear(&job->relays->kept_stops_by_key);
    map_clear(&job->relays->relays_by_id);
}
