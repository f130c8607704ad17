#include "actors/cast/relay.h"

#include "actors/agent/agent.h"
#include "base/clock.h"
#include "net/connection.h"

/*
 * A cast that is not queued everywhere by then reports which ranks have it, so that a slow proc
 * holds back neither the others' direct messages nor their window. Most casts are over sooner.
 */
#define SLOW_TIME COVEY_MILLISECONDS(10)

/* Allocated with a relay, and enough for the header and a few branches. */
#define RELAY_ARENA_BYTES 1536

/* ---- Beginning and ending ---- */

void relay_cancel(cast_relay *relay)
{
    if (relay->state != RELAY_RUNNING)
        return;
    relay->state = RELAY_CANCELLED;
    branches_cancel(relay);
}

/*
 * An agent that loses its LEASE cast is leaving the job, and will kill its procs. Abandon every
 * relay first, or those kills would be reported as the ranks' own failures.
 */
// NOLINTNEXTLINE(misc-no-recursion): once
static void relay_abandon(cast_relay *relay)
{
    local_job *job = relay->job;
    net_peer_release(relay->parent);
    relay->parent = NULL;
    relay->state = RELAY_ABANDONED;
    branches_cancel(relay);
    relay_review(relay);
    if (relay->header->operation == OPERATION_LEASE && !relay->sink)
        relays_resign(job);
}

/*
 * An agent that has resigned ignores casts. Usually it exits at once, and whoever sent one then
 * goes around it. But if it has also been pre-empted, it stays until its procs have saved, and a
 * cleanup may be waiting for such a cast. So then it asks to be gone around now.
 */
static void resignation_report(local_job *job, net_peer *parent, const frame_header *of_cast)
{
    if (!parent || !job->agent || !agent_is_preempted(job->agent))
        return;
    Wire__Report report = WIRE__REPORT__INIT;
    report.resigned = true;
    report_send(parent, of_cast, &report, &(message_view){0});
}

// NOLINTNEXTLINE(misc-no-recursion): once
void relays_resign(void *arg)
{
    local_job *job = arg;
    if (job->net->resigned)
        return;
    job->net->resigned = true;
    LIST_FOR_EACH (item, &job->relays->all) {
        cast_relay *other = CONTAINER_OF(item, cast_relay, listed);
        if (other->sink || other->state == RELAY_ABANDONED)
            continue;
        resignation_report(job, other->parent, &other->parent_header);
        relay_abandon(other);
    }
}

void relays_note_ending(void *arg)
{
    local_job *job = arg;
    LIST_FOR_EACH (item, &job->relays->all) {
        cast_relay *relay = CONTAINER_OF(item, cast_relay, listed);
        if (relay->sink)
            branches_note_ending(relay);
    }
}

static void on_orphaned(loop_timer *timer)
{
    relay_abandon(CONTAINER_OF(timer, cast_relay, orphan_timer));
}

static void on_slow(loop_timer *timer)
{
    cast_relay *relay = CONTAINER_OF(timer, cast_relay, slow_timer);
    if (!relay->down.unqueued)
        return;
    relay->up.slow = true;
    branches_note_reached(relay);
    relay_flush(relay);
}

/* Call it once the relay's branches are made. */
static void relay_run(cast_relay *relay)
{
    if (relay->down.unqueued)
        loop_timer_start(relay->job->loop, &relay->slow_timer, clock_after(SLOW_TIME));
    relay_review(relay);
}

static cast_relay *relay_create(local_job *job)
{
    cast_relay *relay = malloc(sizeof *relay + RELAY_ARENA_BYTES);
    if (!relay || map_put(&job->relays->by_id, job->relays->last_id + 1, relay) != COVEY_OK) {
        free(relay);
        return NULL;
    }
    *relay = (cast_relay){.job = job,
                          .id = ++job->relays->last_id,
                          .memory = {.cursor = (char *)(relay + 1), .left = RELAY_ARENA_BYTES},
                          .slow_timer.fire = on_slow,
                          .orphan_timer.fire = on_orphaned};
    list_init(&relay->down.open);
    list_init(&relay->listed);
    return relay;
}

void relay_free(cast_relay *relay)
{
    local_job *job = relay->job;
    list_remove(&relay->listed);
    (void)map_remove(&job->relays->by_id, relay->id);
    if (relay->origin)
        origin_close(job, relay->origin, relay->header->sequence);
    (void)loop_timer_stop(job->loop, &relay->up.timer);
    (void)loop_timer_stop(job->loop, &relay->orphan_timer);
    (void)loop_timer_stop(job->loop, &relay->slow_timer);
    net_peer_release(relay->parent);
    blob_release(relay->payload.shared);
    tree_release(relay->tree);
    map_clear(&relay->down.by_number);
    map_clear(&relay->down.skipped);
    gather_clear(&relay->up.gathered);
    gather_clear(&relay->up.endings);
    arena_clear(&relay->memory);
    free(relay);
}

static bool detour_is_under_way(const local_job *job)
{
    LIST_FOR_EACH (item, &job->relays->all) {
        const cast_relay *relay = CONTAINER_OF(item, cast_relay, listed);
        if (relay->down.detoured && relay->down.unqueued)
            return true;
    }
    return false;
}

cast_relay *relay_begin(local_job *job, const relay_options *options)
{
    assert_on_loop(job->loop);
    if (job->relays->inquiries && !detour_is_under_way(job))
        dead_agents_review(job);
    cast_relay *relay = relay_create(job);
    if (!relay)
        return NULL;
    list_append(&job->relays->all, &relay->listed);
    relay->header = arena_alloc(&relay->memory, sizeof *relay->header); /* cannot fail */
    *relay->header = *options->header;
    relay->header->sequence = ++job->relays->last_sequence;
    relay->header->sender_ending =
        job->own_agent && job->stop_signal && relay->header->operation == OPERATION_MESSAGE;
    relay->tree = tree_retain(options->tree);
    relay->tree->casts++;
    relay->payload = *options->payload;
    blob_retain(relay->payload.shared);
    relay->sink = options->sink;
    relay->sink_arg = options->arg;
    if (options->own.filled)
        relay_add_full(relay, options->own.index);
    if (options->own.call)
        relay_await(relay, options->own.index, 0, options->own.call);
    relay_reach_below(relay, relay->tree->top, BRANCH_SENT);
    relay_run(relay);
    return relay;
}

void relay_fence(const cast_relay *relay, net_peer *proc)
{
    Wire__Cast header = WIRE__CAST__INIT;
    header.sender = relay->header->sender;
    header.hosts = relay->header->hosts;
    header.sequence = relay->header->sequence;
    header.one_way = true;
    header.state = BRANCH_QUEUED;
    header.depth = UINT32_MAX; /* so that a copy which did arrive keeps its parent */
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

/* Reports the cast as done, with whatever failures have been added. */
static void scratch_report(cast_relay *scratch, net_peer *from, const frame *content)
{
    message_view payload;
    Wire__Report report = gather_report(&scratch->up.gathered, &payload);
    report.queued = report.done = true;
    report_send(from, &content->header, &report, &payload);
}

/*
 * Answers a repeat of a cast that has ended here, and whose results may have been lost with a
 * relay. The sender counts missing results as lost once the whole cast is done. A spawn or a
 * monitor is done only when every actor has ended, which is too late, so their ranks are failed
 * now.
 */
static void closed_cast_answer(cast_relay *scratch, net_peer *from, const frame *content)
{
    const Wire__Cast *header = scratch->header;
    if (header->node && header->state != BRANCH_SENT && header->kind == WIRE__CAST__KIND__REQUEST &&
        (header->operation == OPERATION_SPAWN || header->operation == OPERATION_MONITOR))
        relay_fail_all(scratch, header->node, "it has ended, and the cause was lost with a relay");
    scratch_report(scratch, from, content);
}

/*
 * A proc that has resigned ignores casts, so that its agent can resend them to its replacement once
 * it has exited. But it fails a message whose sender is ending too, since an unanswered cast also
 * holds back that sender's later messages. Two cleanups that call each other would never return.
 */
static void resigned_proc_answer(cast_relay *scratch, net_peer *from, const frame *content)
{
    const Wire__Cast *header = scratch->header;
    if (!header->sender_ending)
        return;
    bool is_new =
        header->kind == WIRE__CAST__KIND__REQUEST; /* otherwise it may have been handled */
    relay_add_failure(scratch, header->index, is_new ? COVEY_NOT_DELIVERED : COVEY_PEER_LOST,
                      "its proc is ending", NULL);
    scratch_report(scratch, from, content);
}

/*
 * Takes a cast that has been here before: a cancel, or a resend. A resend makes its sender the
 * parent only if that is nearer the root, since a late frame from a lost agent must not win the
 * cast back.
 */
static void repeat_take(cast_origin *origin, cast_relay *scratch, net_peer *from,
                        const frame *content)
{
    const Wire__Cast *header = scratch->header;
    if (header->kind != WIRE__CAST__KIND__REQUEST)
        reports_withdraw(from, &content->header);
    cast_relay *relay = map_get(&origin->open, header->sequence);
    if (!relay || relay->state == RELAY_ABANDONED) {
        closed_cast_answer(scratch, from, content);
        return;
    }
    if (header->kind == WIRE__CAST__KIND__ABANDON) {
        if (from == relay->parent)
            parent_lose(relay);
        return;
    }
    if (from != relay->parent && (!relay->parent || header->depth < relay->depth)) {
        parent_take(relay, from, content, header->depth);
        (void)loop_timer_stop(relay->job->loop, &relay->orphan_timer);
        relay_report_again(relay);
    }
    if (header->kind == WIRE__CAST__KIND__CANCEL && from == relay->parent)
        relay_cancel(relay);
    relay_review(relay);
}

static covey_status header_read(cast_relay *relay, net_peer *from, const frame *content)
{
    COVEY_TRY(decode_message(&wire__cast__descriptor, content->meta.data, content->meta.length,
                             &relay->memory, &relay->header));
    Wire__Cast *header = relay->header;
    if (header->kind == WIRE__CAST__KIND__FORGET)
        return COVEY_OK;
    if (!header->sender || header->state > BRANCH_QUEUED ||
        ((header->node || header->tree_name) && !relay->job->agent))
        return fail(COVEY_CORRUPT, "a cast is malformed, or is for an agent");
    if (header->node)
        COVEY_TRY(tree_check(header->node));
    if (header->tree_name) {
        COVEY_TRY(tree_read(relay->job, from, header, &content->meta, &relay->tree));
        header->node = (Wire__TreeNode *)relay->tree->top;
    }
    return COVEY_OK;
}

/* Sets the relay's `origin` if the frame is a new cast. Otherwise the relay is scratch space. */
static covey_status cast_open(cast_relay *relay, net_peer *from, const frame *content)
{
    COVEY_TRY(header_read(relay, from, content));
    const Wire__Cast *header = relay->header;
    if (header->kind == WIRE__CAST__KIND__FORGET) {
        tree_forget(relay->job, from, header->tree_name);
        return COVEY_OK;
    }
    if (relay->job->net->resigned) {
        resigned_proc_answer(relay, from, content);
        return COVEY_OK;
    }
    if (!header->node)
        barrier_pass(relay->job->net, header->sender->process, header->epoch);
    cast_origin *origin = origin_get(relay->job, header->sender->process ^ header->hosts);
    if (!origin)
        return fail_no_memory();
    if (header->kind == WIRE__CAST__KIND__ENDING) {
        cast_relay *open = map_get(&origin->open, header->sequence);
        if (open)
            branches_note_ending(open);
        return COVEY_OK;
    }
    if (header->sequence <= origin->last_sequence) {
        repeat_take(origin, relay, from, content);
        return COVEY_OK;
    }
    COVEY_TRY(message_view_share(&content->payload, &relay->payload));
    COVEY_TRY(origin_open(relay->job, origin, header->sequence, relay));
    relay->origin = origin;
    return COVEY_OK;
}

static covey_status cast_receive(local_job *job, net_peer *from, const frame *content)
{
    if (job->net->resigned && !job->own_agent) {
        resignation_report(job, from, &content->header);
        return COVEY_OK;
    }
    if (job->progress && !job->net->resigned && from->root.process == job->own_agent &&
        content->header.call >= atomic_load_explicit(job->progress, memory_order_relaxed))
        atomic_store_explicit(job->progress, content->header.call + 1, memory_order_relaxed);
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
    if (header->successor_after > 0)
        relay->successor_from = clock_after(header->successor_after);
    if (header->node)
        relay_reach(relay, header->node, header->state);
    else if (header->state != BRANCH_QUEUED)
        relay_deliver(relay, header->index, job->rank);
    if (header->kind == WIRE__CAST__KIND__CANCEL)
        relay_cancel(relay);
    relay_run(relay);
    return COVEY_OK;
}

/* Marks as dead the agent whose own result has that index. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the decoded tree
static void lost_host_note(local_job *job, const Wire__TreeNode *node,
                           const Wire__RankFailure *failure)
{
    if (node_run_count(node) && node_runs(node)->first_index == failure->index)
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
    for (size_t i = 0; branch->state < BRANCH_QUEUED && i < report->n_failures; i++) {
        const Wire__Death *death = report->failures[i]->death;
        if (death && death->skipped)
            COVEY_TRY(map_put(&branch->relay->down.skipped, death->skipped,
                              "a relay has gone around it"));
    }
    return COVEY_OK;
}

static void branches_lose(cast_relay *relay, const net_peer *gone, const char *cause)
{
    LIST_FOR_EACH (item, &relay->down.open) {
        relay_branch *branch = CONTAINER_OF(item, relay_branch, listed);
        if (branch->next == gone)
            branch_lose(branch, cause);
    }
}

/* All the open casts at once and oldest first, so that the hosts below get them in order. */
static void resignation_take(local_job *job, const net_peer *agent)
{
    LIST_FOR_EACH (each, &job->relays->all)
        branches_lose(CONTAINER_OF(each, cast_relay, listed), agent, "its agent has left the job");
}

static covey_status report_receive(local_job *job, net_peer *from, const frame *content)
{
    cast_relay *relay = map_get(&job->relays->by_id, content->header.call);
    relay_branch *branch = relay ? map_get(&relay->down.by_number, content->header.target) : NULL;
    if (!branch || branch->state == BRANCH_DONE || branch->next != from)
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
    if (status == COVEY_OK && report->resigned && branch->node) {
        resignation_take(job, from);
    } else if (status == COVEY_OK) {
        lost_hosts_note(branch, report);
        relay_add_report(relay, report, &content->payload);
        answers_pass_pause(from, relay->header->sender->process);
        if (report->queued || report->done)
            branch_advance(branch, report->done ? BRANCH_DONE : BRANCH_QUEUED);
        relay_review(relay);
    }
    arena_clear(&memory);
    return status;
}

void relays_receive(void *arg, net_peer *from, const frame *content)
{
    local_job *job = arg;
    assert_on_loop(job->loop);
    covey_status status = content->header.kind == FRAME_CAST ? cast_receive(job, from, content)
                                                             : report_receive(job, from, content);
    if (status != COVEY_OK) /* skipping it would leave the peer waiting for good */
        net_peer_lose(from, covey_error());
}

/* ---- Loss ---- */

/*
 * A relay that loses an agent below, and has itself nearly lost the one above, is likely the one
 * that was cut off or stopped. It gives up its own host, so that the hosts behind it stay.
 * Returns the parent, retained, in that case.
 */
static net_peer *resign_if_at_fault(local_job *job, const net_peer *gone)
{
    LIST_FOR_EACH (each, &job->relays->all) {
        cast_relay *relay = CONTAINER_OF(each, cast_relay, listed);
        if (relay->header->operation != OPERATION_LEASE || !relay->parent ||
            !net_peer_nearly_expired(relay->parent))
            continue;
        LIST_FOR_EACH (item, &relay->down.open) {
            if (CONTAINER_OF(item, relay_branch, listed)->next != gone)
                continue;
            net_peer *above = net_peer_retain(relay->parent);
            relay_abandon(relay);
            return above; // NOLINT(clang-analyzer-unix.Malloc): it was retained
        }
    }
    return NULL;
}

void relays_lose(local_job *job, net_peer *gone)
{
    assert_on_loop(job->loop);
    net_peer *above = resign_if_at_fault(job, gone);
    LIST_FOR_EACH (each, &job->relays->all) {
        cast_relay *relay = CONTAINER_OF(each, cast_relay, listed);
        if (job->net->closed && !relay->sink && relay->state != RELAY_ABANDONED)
            relay_abandon(relay); /* it is this process that goes, so it blames no other */
        branches_lose(relay, gone, net_peer_cause(gone));
        if (relay->parent == gone)
            parent_lose(relay);
    }
    tree_forget_all(job, gone);
    if (above) /* so that it goes around this agent at once */
        net_peer_lose(above, "this host was cut off or stopped for too long");
    net_peer_release(above);
}

void relays_init(relay_tables *relays)
{
    list_init(&relays->all);
    list_init(&relays->kept_trees);
    bounded_init(&relays->origins, SIZE_MAX); /* origin_get() prunes it by age */
    bounded_init(&relays->spawns, SPAWNS_KEPT);
}

void relays_close(void *arg)
{
    local_job *job = arg;
    LIST_FOR_EACH (item, &job->relays->all) {
        cast_relay *relay = CONTAINER_OF(item, cast_relay, listed);
        if (relay->state != RELAY_ABANDONED)
            relay_abandon(relay);
    }
    dead_agents_free(job); /* an inquiry's future would keep the runtime's memory */
}

void relays_free(local_job *job)
{
    history_free(job);
    map_clear(&job->relays->kept_trees_by_key);
    map_clear(&job->relays->by_id);
}
