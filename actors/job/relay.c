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
#include "actors/job/relay_state.h"

#include "base/clock.h"

#include <string.h>

/* A cast that is not queued everywhere by then says where it is, so that those procs need not wait.
 */
#define SLOW_TIME COVEY_MILLISECONDS(10)

/* ---- Beginning and cancelling ---- */

/* Of an abandoned cast, the agents below are only let go: the origin may still reach them. */
void relay_cancel(relay *cast)
{
    if (cast->cancelled && !cast->abandoned)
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
        if (cast->abandoned && way->stop)
            branch_advance(way, true, true);
    }
    cast->payload = payload;
}

static void relay_abandon(relay *cast)
{
    net_peer_release(cast->parent);
    cast->parent = NULL;
    cast->abandoned = true;
    relay_cancel(cast);
    relay_review(cast);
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
                    .flush.run = relay_on_flush_task,
                    .flush_timer.fire = relay_on_flush_timer,
                    .slow_timer.fire = relay_on_slow,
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
        relay_await(cast, origin->own_index, 0, origin->own_call);
    relay_reach_below(cast, cast->header->stop, false);
    relay_run(cast);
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

/* A cast that has been here before: a cancel, or a new parent, which is always further up. */
static void cast_resume(cast_origin *origin, net_peer *from, const frame *content,
                        const Wire__Cast *header)
{
    relay *cast = map_get(&origin->open, header->sequence);
    if (!cast || cast->abandoned) {
        Wire__Report report = WIRE__REPORT__INIT;
        report.queued = report.done = true;
        relay_report_to(from, &content->header, &report, NULL);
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
        Wire__Report earlier = gather_report(&cast->endings);
        relay_report(cast, &earlier, NULL);
    }
    if (header->cancelled && from == cast->parent)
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
        relay_reach(cast, header->stop, false);
    else
        relay_deliver(cast, header->index, within->rank);
    if (header->cancelled)
        relay_cancel(cast);
    relay_run(cast);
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
            relay_add_reply(cast, result->index, &reply);
        else
            relay_add_failure(cast, result->index, result->status, result->text, result->death);
    }
    for (size_t i = 0; i < report->n_full; i++)
        (void)gather_full(&cast->batch, report->full[i]);
    for (size_t i = 0; i < report->n_reached; i++)
        (void)gather_reached(&cast->batch, report->reached[i]);
    if (!report->total)
        return;
    covey_status status = values_fold(&cast->batch.total, cast->header->reduction, report->total);
    if (status == COVEY_OK)
        (void)gather_reduced(&cast->batch, report->reduced, report->n_reduced);
    for (size_t i = 0; status != COVEY_OK && i < report->n_reduced; i++)
        relay_add_failure(cast, report->reduced[i], status, covey_error(), NULL);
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

void relays_lose(job *within, net_peer *gone)
{
    const char *cause = gone->cause ? gone->cause : "it is lost";
    LIST_FOR_EACH (each, &within->relays) {
        relay *cast = CONTAINER_OF(each, relay, node);
        if (within->net->closed && !cast->sink && !cast->abandoned)
            relay_abandon(cast); /* it is this process that goes, so it blames no other */
        LIST_FOR_EACH (node, &cast->branches) {
            branch *way = CONTAINER_OF(node, branch, node);
            if (way->next != gone)
                continue;
            if (way->stop) {
                way->bypassed = true;
                agent_bury(within, gone->root.process, cause);
                relay_bypass(cast, way->stop, gone->was_linked, way->queued, cause);
            } else {
                relay_fail_proc(cast, way->index, way->rank, gone->was_linked, cause);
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
    LIST_FOR_EACH (node, &within->relays) {
        relay *cast = CONTAINER_OF(node, relay, node);
        if (!cast->abandoned)
            relay_abandon(cast);
    }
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
    map_clear(&within->spawned_in);
    map_clear(&within->relays_by_id);
}
