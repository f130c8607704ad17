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
void relay_cancel(cast_relay *relay)
{
    if (relay->cancelled && !relay->abandoned)
        return;
    relay->cancelled = true;
    /* A cancel follows the cast itself down each link, so it needs no payload. */
    message_view payload = relay->payload;
    relay->payload = (message_view){0};
    LIST_FOR_EACH (item, &relay->branches) {
        relay_branch *branch = CONTAINER_OF(item, relay_branch, listed);
        if (branch->call)
            covey_future_cancel(&branch->call->future);
        else
            branch_send(branch);
        if (relay->abandoned && branch->node)
            branch_advance(branch, true, true);
    }
    relay->payload = payload;
}

/* With the lease goes every other cast: what an agent that is ending saw would mislead senders. */
// NOLINTNEXTLINE(misc-no-recursion): once
static void relay_abandon(cast_relay *relay)
{
    job_state *job = relay->job;
    net_peer_release(relay->parent);
    relay->parent = NULL;
    relay->abandoned = true;
    relay_cancel(relay);
    relay_review(relay);
    if (relay->header->operation != OPERATION_LEASE || relay->sink || job->relays->resigned)
        return;
    job->relays->resigned = true;
    LIST_FOR_EACH (item, &job->relays->all) {
        cast_relay *other = CONTAINER_OF(item, cast_relay, listed);
        if (!other->sink && !other->abandoned)
            relay_abandon(other);
    }
}

static void on_orphaned(loop_timer *timer)
{
    relay_abandon(CONTAINER_OF(timer, cast_relay, orphan_timer));
}

/* Once its branches are made. */
static void relay_run(cast_relay *relay)
{
    if (relay->unqueued)
        loop_timer_start(relay->job->loop, &relay->slow_timer, clock_after(SLOW_TIME));
    relay_review(relay);
}

static cast_relay *relay_create(job_state *job)
{
    enum {
        SPACE = 1536
    };
    cast_relay *relay = malloc(sizeof *relay + SPACE);
    if (!relay ||
        map_put(&job->relays->relays_by_id, job->relays->last_relay + 1, relay) != COVEY_OK) {
        free(relay);
        return NULL;
    }
    *relay = (cast_relay){.job = job,
                          .id = ++job->relays->last_relay,
                          .memory = {.cursor = (char *)(relay + 1), .left = SPACE},
                          .flush.run = relay_on_flush_task,
                          .flush_timer.fire = relay_on_flush_timer,
                          .slow_timer.fire = relay_on_slow,
                          .orphan_timer.fire = on_orphaned};
    list_init(&relay->branches);
    list_init(
        &relay->listed); /* one that only reads a frame is freed at once, and must go unseen */
    return relay;
}

static bool detour_is_under_way(const job_state *job)
{
    LIST_FOR_EACH (item, &job->relays->all) {
        const cast_relay *relay = CONTAINER_OF(item, cast_relay, listed);
        if (relay->detoured && relay->unqueued)
            return true;
    }
    return false;
}

cast_relay *relay_begin(job_state *job, const relay_origin *origin)
{
    if (job->relays->inquiries && !detour_is_under_way(job))
        dead_agents_review(job);
    cast_relay *relay = relay_create(job);
    if (!relay)
        return NULL;
    list_append(&job->relays->all, &relay->listed);
    relay->header = arena_alloc(&relay->memory, sizeof *relay->header); /* from its own space */
    *relay->header = *origin->header;
    relay->header->sequence = ++job->relays->last_sequence;
    relay->tree = tree_retain(origin->tree);
    relay->tree->casts++;
    relay->payload = *origin->payload;
    blob_retain(relay->payload.shared);
    relay->sink = origin->sink;
    relay->sink_arg = origin->arg;
    if (origin->own_filled)
        relay_add_full(relay, origin->own_index);
    if (origin->own_call)
        relay_await(relay, origin->own_index, 0, origin->own_call);
    relay_reach_below(relay, relay->tree->top, false, false);
    relay_run(relay);
    return relay;
}

void relay_fence(const cast_relay *relay, net_peer *proc)
{
    Wire__Cast header = WIRE__CAST__INIT;
    header.sender = relay->header->sender;
    header.hosts = relay->header->hosts;
    header.sequence = relay->header->sequence;
    header.queued = header.one_way = true;
    header.depth = UINT32_MAX; /* so that it takes over no cast that did arrive */
    net_peer_send(proc,
                  &(frame){.header.kind = FRAME_CAST, .meta = message_view_wrap(&header.base)},
                  ORDER_NONE, false);
}

/* ---- Frames ---- */

static void parent_take(cast_relay *relay, net_peer *from, const frame *content, uint32_t depth)
{
    net_peer_release(relay->parent);
    relay->parent = net_peer_retain(from);
    relay->parent_header = content->header;
    relay->depth = depth;
}

static void parent_lose(cast_relay *relay)
{
    bool was_origin = relay->parent->root.process == relay->header->sender->process;
    net_peer_release(relay->parent);
    relay->parent = NULL;
    if (was_origin || !relay->header->node)
        relay_abandon(relay);
    else /* each relay above may take a lease to find the next one silent */
        loop_timer_start(relay->job->loop, &relay->orphan_timer,
                         clock_after(relay->job->runtime->lease * (relay->depth + 1)));
}

/*
 * Answers for a cast that is over here. Its results may have been lost with a relay, and an owner
 * cannot wait to hear of these ranks until all its others have ended too.
 */
static void closed_cast_answer(cast_relay *reader, net_peer *from, const frame *content)
{
    const Wire__Cast *header = reader->header;
    if (header->node && header->resent && !header->cancelled && !header->orphaned &&
        (header->operation == OPERATION_SPAWN || header->operation == OPERATION_MONITOR))
        relay_fail_all(reader, header->node, "it has ended, and the cause was lost with a relay");
    message_view payload;
    Wire__Report report = gather_report(&reader->batch, &payload);
    report.queued = report.done = true;
    relay_report_to(from, &content->header, &report, &payload);
}

/* A cast that has been here before: a cancel, or a new parent, which is always further up. */
static void repeat_take(cast_origin *origin, cast_relay *reader, net_peer *from,
                        const frame *content)
{
    const Wire__Cast *header = reader->header;
    cast_relay *relay = map_get(&origin->open, header->sequence);
    if (!relay || relay->abandoned) {
        closed_cast_answer(reader, from, content);
        return;
    }
    if (header->orphaned && from == relay->parent)
        parent_lose(relay);
    if (header->orphaned)
        return;
    if (from != relay->parent && (!relay->parent || header->depth < relay->depth)) {
        parent_take(relay, from, content, header->depth);
        (void)loop_timer_stop(relay->job->loop, &relay->orphan_timer);
        relay->told_queued = false;
        message_view payload;
        Wire__Report earlier = gather_report(&relay->endings, &payload);
        relay_report(relay, &earlier, &payload);
    }
    if (header->cancelled && from == relay->parent)
        relay_cancel(relay);
    relay_review(relay);
}

static covey_status header_read(cast_relay *relay, net_peer *from, const frame *content)
{
    COVEY_TRY(decode_message(&wire__cast__descriptor, content->meta.data, content->meta.length,
                             &relay->memory, &relay->header));
    Wire__Cast *header = relay->header;
    if (header->forget)
        return COVEY_OK;
    if (!header->sender || ((header->node || header->tree_name) && !relay->job->agent))
        return fail(COVEY_CORRUPT, "a cast lacks its sender, or is for an agent");
    if (header->node)
        COVEY_TRY(tree_check(header->node));
    if (header->tree_name) {
        COVEY_TRY(tree_read(relay->job, from, header, &content->meta, &relay->tree));
        header->node = (Wire__TreeNode *)relay->tree->top;
    }
    return COVEY_OK;
}

/* Gives the relay its origin if the frame is a new cast. Otherwise the relay only reads it. */
static covey_status cast_open(cast_relay *relay, net_peer *from, const frame *content)
{
    COVEY_TRY(header_read(relay, from, content));
    const Wire__Cast *header = relay->header;
    if (header->forget) {
        tree_forget(relay->job, from, header->tree_name);
        return COVEY_OK;
    }
    if (!header->node)
        barrier_pass(relay->job->net, header->sender->process, header->epoch);
    cast_origin *origin = origin_get(relay->job, header->sender->process ^ header->hosts);
    if (!origin)
        return fail_no_memory();
    if (header->sequence <= origin->last_sequence) {
        repeat_take(origin, relay, from, content);
        return COVEY_OK;
    }
    COVEY_TRY(message_view_share(&content->payload, &relay->payload));
    COVEY_TRY(origin_open(origin, header->sequence, relay));
    relay->origin = origin;
    return COVEY_OK;
}

static covey_status cast_receive(job_state *job, net_peer *from, const frame *content)
{
    if (job->relays->resigned) /* the sender takes another way once this process has gone */
        return COVEY_OK;
    cast_relay *relay = relay_create(job);
    if (!relay)
        return fail_no_memory();
    covey_status status = cast_open(relay, from, content);
    if (!relay->origin) {
        relay_free(relay);
        return status;
    }
    const Wire__Cast *header = relay->header;
    list_append(&job->relays->all, &relay->listed);
    parent_take(relay, from, content, header->depth);
    if (header->node)
        relay_reach(relay, header->node, header->resent, header->queued);
    else if (!header->queued)
        relay_deliver(relay, header->index, job->rank);
    if (header->cancelled)
        relay_cancel(relay);
    relay_run(relay);
    return COVEY_OK;
}

static void total_take(cast_relay *relay, const Wire__Report *report)
{
    report_batch *batch = &relay->batch;
    covey_status status = values_fold(&batch->total, relay->header->reduction, report->total);
    if (status == COVEY_OK)
        (void)gather_ranges(batch, &batch->reduced, report->reduced, report->n_reduced);
    for (size_t at = 0; status != COVEY_OK && at + 2 <= report->n_reduced; at += 2) {
        for (uint32_t i = report->reduced[at]; i < report->reduced[at + 1]; i++)
            relay_add_failure(relay, i, status, covey_error(), NULL);
    }
}

static void report_take(cast_relay *relay, const Wire__Report *report, const message_view *payload)
{
    if (relay->sink) { /* there is no further hop to gather for */
        Wire__Report news = *report;
        news.queued = news.done = false;
        relay_report(relay, &news, payload);
        return;
    }
    for (size_t i = 0; i < report->n_failures; i++) {
        const Wire__RankFailure *failure = report->failures[i];
        relay_add_failure(relay, failure->index, failure->status, failure->cause, failure->death);
    }
    uint32_t index;
    message_view reply;
    for (reply_reader reader = {report, payload, 0, 0}; reply_next(&reader, &index, &reply);)
        relay_add_reply(relay, index, &reply);
    report_batch *batch = &relay->batch;
    (void)gather_ranges(batch, &batch->full, report->full, report->n_full);
    (void)gather_ranges(batch, &batch->reached, report->reached, report->n_reached);
    if (report->total)
        total_take(relay, report);
}

/* Buries the agent whose own result has that index. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static void lost_host_note(job_state *job, const Wire__TreeNode *node,
                           const Wire__RankFailure *failure)
{
    if (node->n_runs >= 4 && node->runs[3] == failure->index)
        dead_agent_add(job, covey_ref_from_message(node->agent), failure->cause);
    for (size_t i = 0; i < node->n_below; i++)
        lost_host_note(job, node->below[i], failure);
}

/* A host that has been given up must not be taken on again when the relay above it is lost. */
static void lost_hosts_note(const relay_branch *branch, const Wire__Report *report)
{
    if (branch->relay->header->operation != OPERATION_LEASE || !branch->node)
        return;
    for (size_t i = 0; i < report->n_failures; i++)
        lost_host_note(branch->relay->job, branch->node, report->failures[i]);
}

/* "Not delivered" must stay true if this branch's agent is lost, and the cast is sent again. */
static covey_status skipped_hosts_note(const relay_branch *branch, const Wire__Report *report)
{
    for (size_t i = 0; !branch->queued && i < report->n_failures; i++) {
        const Wire__Death *death = report->failures[i]->death;
        if (death && death->skipped)
            COVEY_TRY(
                map_put(&branch->relay->skipped, death->skipped, "a relay has gone around it"));
    }
    return COVEY_OK;
}

static covey_status report_receive(job_state *job, net_peer *from, const frame *content)
{
    cast_relay *relay = map_get(&job->relays->relays_by_id, content->header.call);
    relay_branch *branch = relay ? map_get(&relay->by_number, content->header.target) : NULL;
    if (!branch || branch->done || branch->next != from)
        return COVEY_OK;
    uint64_t space[256];
    arena memory = ARENA_ON(space);
    const Wire__Report *report;
    covey_status status = decode_message(&wire__report__descriptor, content->meta.data,
                                         content->meta.length, &memory, &report);
    if (status == COVEY_OK)
        status = report_check(report, &content->payload);
    if (status == COVEY_OK)
        status = skipped_hosts_note(branch, report);
    if (status == COVEY_OK) {
        lost_hosts_note(branch, report);
        report_take(relay, report, &content->payload);
        branch_advance(branch, report->queued, report->done);
        relay_review(relay);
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
        cast_relay *relay = CONTAINER_OF(each, cast_relay, listed);
        if (relay->header->operation != OPERATION_LEASE || !relay->parent ||
            !liveness_was_faint(relay->parent))
            continue;
        LIST_FOR_EACH (item, &relay->branches) {
            if (CONTAINER_OF(item, relay_branch, listed)->next != gone)
                continue;
            net_peer *above = net_peer_retain(relay->parent);
            relay_abandon(relay);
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
        cast_relay *relay = CONTAINER_OF(each, cast_relay, listed);
        if (job->net->closed && !relay->sink && !relay->abandoned)
            relay_abandon(relay); /* it is this process that goes, so it blames no other */
        LIST_FOR_EACH (item, &relay->branches) {
            relay_branch *branch = CONTAINER_OF(item, relay_branch, listed);
            if (branch->next != gone)
                continue;
            if (branch->node) {
                branch->bypassed = true;
                dead_agent_add(job, covey_ref_from_message(branch->node->agent), cause);
                relay_bypass(relay, branch->node, branch->reached || gone->connection.was_linked,
                             branch->queued, cause);
            } else {
                relay_fail_proc(relay, branch->index, branch->rank, gone->connection.was_linked,
                                cause);
            }
            branch_advance(branch, true, true);
            relay_review(relay);
        }
        if (relay->parent == gone)
            parent_lose(relay);
    }
    tree_forget_all(job, gone);
    if (above) /* so that it goes around this agent at once */
        net_peer_lose(above, "this host was cut off or stopped for too long");
    net_peer_release(above);
}

void relays_close(job_state *job)
{
    LIST_FOR_EACH (item, &job->relays->all) {
        cast_relay *relay = CONTAINER_OF(item, cast_relay, listed);
        if (!relay->abandoned)
            relay_abandon(relay);
    }
    dead_agents_free(job); /* an inquiry's future would keep the runtime's memory */
}

void relays_free(job_state *job)
{
    history_free(job);
    dead_agents_free(job);
    map_clear(&job->relays->kept_trees_by_key);
    map_clear(&job->relays->relays_by_id);
}
