#include "rdma/transfer/path.h"

#include "rdma/link/backends.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Anchors ---- */

void anchor_changed(covey_transport *transport, anchor *changed)
{
    LIST_FOR_EACH (node, &changed->uses) {
        route *way = CONTAINER_OF(node, anchor_use, node)->route;
        if (anchor_closed(changed))
            kept_set(&way->broken, changed->closed.status, "%s", kept_text(&changed->closed));
        if (anchor_closed(changed) || way->state == ROUTE_CHOOSING)
            step_schedule(transport, &way->step);
    }
    if (anchor_closed(changed))
        step_schedule(transport, &changed->step);
}

static covey_status use_take(route *way, anchor_use *use, anchor *used)
{
    COVEY_TRY(kept_raise(&used->closed));
    use->anchor = used;
    use->route = way;
    list_append(&used->uses, &use->node);
    return COVEY_OK;
}

static void use_drop(covey_transport *transport, anchor_use *use)
{
    if (!use->anchor)
        return;
    list_remove(&use->node);
    if (anchor_free(use->anchor))
        step_schedule(transport, &use->anchor->step);
}

static covey_buffer *route_local(const route *way, size_t index)
{
    return CONTAINER_OF(way->locals[index].anchor, covey_buffer, base.anchor);
}

/* ---- Choosing a backend. These return COVEY_PENDING to be called again after a change. ---- */

static covey_status access_check(const route *way, const import *held)
{
    covey_access missing = way->plan->access & ~held->access;
    if (!missing)
        return COVEY_OK;
    return fail(COVEY_DENIED, "the buffer of %s may not be %s", way->remote->name,
                missing & COVEY_WRITE ? "written" : "read");
}

static covey_status grants_check(route *way)
{
    for (; way->settled < way->remote_count; way->settled++) {
        const permit *grant = route_permit(way, way->settled);
        if (grant && grant->base.awaited)
            return COVEY_PENDING;
        if (grant)
            COVEY_TRY(access_check(way, &grant->base));
    }
    for (size_t i = 0; i < way->leg->pieces.count && !way->plan->paged; i++) {
        const plan_piece *piece = PLAN_ITEM(way->leg->pieces, plan_piece, i);
        const permit *grant = route_permit(way, piece->remote);
        if (grant)
            COVEY_TRY(spans_check(&grant->spans, piece->remote_offset, piece->bytes, piece->rows,
                                  piece->remote_stride));
    }
    return COVEY_OK;
}

static covey_status backend_suits(const route *way, const covey_backend *table)
{
    covey_device local = way->leg->local_device, remote = way->leg->remote_device;
    error_clear();
    if (table->serves)
        COVEY_TRY(table->serves(&way->remote->pair, local, remote));
    else if (local != COVEY_HOST || remote != COVEY_HOST)
        return fail(COVEY_UNAVAILABLE, "it moves only host memory");
    if (way->plan->access == COVEY_WRITE && !table->write)
        return fail(COVEY_NOT_IMPLEMENTED, "write is not implemented");
    if (way->plan->access == COVEY_READ && !table->read)
        return fail(COVEY_NOT_IMPLEMENTED, "read is not implemented");
    if (way->plan->access == (COVEY_READ | COVEY_WRITE) && !table->atomic &&
        !(table->flags & COVEY_BACKEND_OWNER_ATOMICS))
        return fail(COVEY_NOT_IMPLEMENTED, "atomics are not implemented");
    return COVEY_OK;
}

static covey_status end_ready(route *way, peer_link *link, size_t index)
{
    if (index < way->local_count)
        return region_ready(route_local(way, index), link->backend);
    return attachment_keys(route_attachment(way, index - way->local_count), link);
}

static void pieces_fill(route *way, const peer_link *link)
{
    const plan_leg *leg = way->leg;
    covey_piece *pieces = (covey_piece *)way->all.pieces;
    for (size_t i = 0; i < leg->pieces.count; i++) {
        const plan_piece *from = PLAN_ITEM(leg->pieces, plan_piece, i);
        covey_buffer *local = way->local_count ? route_local(way, from->local) : NULL;
        pieces[i] = (covey_piece){.region = local,
                                  .remote = &way->remotes[from->remote],
                                  .offset = from->remote_offset,
                                  .bytes = from->bytes,
                                  .rows = from->rows,
                                  .local_stride = from->local_stride,
                                  .remote_stride = from->remote_stride};
        if (local)
            pieces[i].local = (char *)local->memory.data + from->local_offset;
        if (local && link)
            pieces[i].region = local->regions[link->backend].object;
        if (link)
            pieces[i].remote = route_attachment(way, from->remote)->keys[link->backend].object;
    }
}

static covey_status lanes_find(route *way, const peer_link *link)
{
    const covey_backend *table = link->table;
    const covey_piece *pieces = way->all.pieces;
    lane_set lanes = {UINT64_MAX >> (COVEY_BACKEND_LANES - link->limits.lanes), UINT64_MAX};
    for (size_t i = 0; table->usable_lanes && i < way->all.count; i++)
        if (!i || pieces[i].region != pieces[i - 1].region ||
            pieces[i].remote != pieces[i - 1].remote)
            lanes.usable &= table->usable_lanes(link->object, pieces[i].region, pieces[i].remote);
    if (!lanes.usable)
        return fail(COVEY_UNAVAILABLE, "no lane reaches all the buffers; see `covey doctor`");
    if (table->best_lanes && way->all.count)
        lanes.best = table->best_lanes(link->object, pieces->region, pieces->remote);
    way->lanes = lanes;
    return COVEY_OK;
}

static covey_status backend_try(route *way, int backend)
{
    const covey_backend *table = backend_table(way->remote->transport, backend);
    size_t ends = way->local_count + way->remote_count;
    peer_link *link;
    COVEY_TRY(backend_suits(way, table));
    COVEY_TRY(link_get(way->remote, backend, &link));
    if (link->state != LINK_OPEN)
        return link_ready(link, way->lanes);
    if (way->trying != backend) {
        way->trying = backend;
        way->settled = 0;
        for (size_t i = 0; i < ends; i++)
            (void)end_ready(way, link, i);
    }
    for (; way->settled < ends; way->settled++)
        COVEY_TRY(end_ready(way, link, way->settled));
    pieces_fill(way, link);
    COVEY_TRY(lanes_find(way, link));
    COVEY_TRY(link_ready(link, way->lanes));
    way->link = link;
    return COVEY_OK;
}

static int backend_next(const route *way)
{
    const covey_transport *transport = way->remote->transport;
    int best = NO_BACKEND;
    for (int i = 0; i < transport->backend_count; i++) {
        if ((way->tried >> i & 1) || (way->required != NO_BACKEND && way->required != i))
            continue;
        if (best == NO_BACKEND ||
            backend_table(transport, i)->rank > backend_table(transport, best)->rank)
            best = i;
    }
    return best;
}

static void backend_pass_over(route *way, int backend, covey_status status)
{
    const covey_backend *table = backend_table(way->remote->transport, backend);
    way->tried |= 1U << backend;
    way->refusal = status;
    way->link = NULL; /* a backend that was ready can fail while attachments_check() waits */
    char *longer;
    if (asprintf(&longer, "%s%s%s: %s", way->reasons ? way->reasons : "", way->reasons ? "; " : "",
                 table->name, error_for(status)) < 0)
        return;
    free(way->reasons);
    way->reasons = longer;
}

static void on_access(request *asked, const kept_error *fault, uint64_t access)
{
    route *way = CONTAINER_OF(asked, route, asked);
    kept_catch(&way->broken, kept_raise(fault));
    if (fault->status == COVEY_OK)
        attachment_allow(route_attachment(way, way->checked), (covey_access)access);
    step_schedule(way->remote->transport, &way->step);
}

/* What the owner said of its buffers, against what the handles claimed. */
static covey_status attachments_check(route *way)
{
    if (way->asked.number)
        return COVEY_PENDING;
    for (; way->checked < way->remote_count; way->checked++) {
        attachment *remote = route_attachment(way, way->checked);
        if (remote->base.access) {
            COVEY_TRY(access_check(way, &remote->base));
        } else if (!route_permit(way, way->checked)) {
            /* The keys may be older than a covey_buffer_share(), so only the owner can refuse. */
            way->asked.answered = on_access;
            COVEY_TRY(request_access(way->remote, &way->asked, remote->base.id));
            return COVEY_PENDING;
        }
        if (way->remotes[way->checked].named.reach > remote->bytes)
            return fail(COVEY_OUT_OF_BOUNDS, "the buffer of %s has only %" PRIu64 " bytes",
                        way->remote->name, remote->bytes);
        if (remote->device != way->leg->remote_device)
            return fail(COVEY_INVALID, "the handle names the wrong device");
        if (way->required == NO_BACKEND && way->leg->local_device == COVEY_HOST && way->local_count)
            remote->usual_backend = way->link->backend;
    }
    return COVEY_OK;
}

static bool route_can_stage(const route *way)
{
    if (way->leg->local_device == COVEY_HOST && way->leg->remote_device == COVEY_HOST)
        return false;
    const covey_backend *table =
        way->required == NO_BACKEND ? NULL : backend_table(way->remote->transport, way->required);
    return !table || !table->serves ||
           table->serves(&way->remote->pair, COVEY_HOST, COVEY_HOST) == COVEY_OK;
}

/* Links are greeted once. If a shortage has left none open, only a new connection can do better. */
static bool links_are_starved(const peer *remote)
{
    bool starved = false;
    for (int i = 0; i < MOST_BACKENDS; i++) {
        const peer_link *link = remote->links[i];
        if (link && link->state != LINK_REFUSED)
            return false;
        starved |= link && link->refusal.status == COVEY_NO_MEMORY;
    }
    return starved;
}

/* A refusal may have come of a shortage that passes, so the next route asks anew. */
static covey_status route_give_up(route *way)
{
    for (size_t i = 0; i < way->local_count; i++)
        regions_forget_refusals(route_local(way, i));
    for (size_t i = 0; i < way->remote_count; i++)
        attachment_forget_refusals(route_attachment(way, i));
    kept_set(&way->broken, way->required == NO_BACKEND ? COVEY_UNAVAILABLE : way->refusal,
             "no backend reaches the buffer of %s: %s", way->remote->name,
             way->reasons ? way->reasons : "out of memory");
    if (links_are_starved(way->remote))
        peer_lose(way->remote, fail(COVEY_PEER_LOST, "%s", kept_text(&way->broken)));
    return kept_raise(&way->broken);
}

static covey_status route_choose(route *way)
{
    if (way->remote->state != PEER_UP)
        return COVEY_PENDING;
    if (!way->tried && way->trying == NO_BACKEND)
        COVEY_TRY(grants_check(way));
    for (int backend; (backend = backend_next(way)) != NO_BACKEND;) {
        covey_status status = backend_try(way, backend);
        if (status == COVEY_OK)
            return attachments_check(way);
        if (status == COVEY_PENDING)
            return status;
        backend_pass_over(way, backend, status);
    }
    if (!route_can_stage(way))
        return route_give_up(way);
    pieces_fill(way, NULL);
    return COVEY_OK;
}

static void path_describe(route *way)
{
    const covey_backend *table = way->link ? way->link->table : NULL;
    const char *how = table && table->region_path && way->all.count && way->all.pieces->region
                          ? table->region_path(way->all.pieces->region)
                          : NULL;
    if (table && !how && !way->reasons)
        return;
    if (asprintf(&way->path, "%s%s%s%s%s%s", table ? "direct" : "staged", how ? " by " : "",
                 how ? how : "", way->reasons ? " (not " : "", way->reasons ? way->reasons : "",
                 way->reasons ? ")" : "") < 0)
        way->path = NULL;
}

/* ---- Its life ---- */

static void riders_wake(route *way)
{
    LIST_FOR_EACH (node, &way->riders) {
        step_schedule(way->remote->transport, &CONTAINER_OF(node, rider, node)->step);
    }
}

static void prepare_on_setup(work_item *work)
{
    route *way = CONTAINER_OF(work, route, work);
    covey_transport *transport = way->remote->transport;
    const peer_link *link = way->link;
    covey_status status =
        link->table->prepare(link->object, way->writes, &way->all, &way->prepared);
    transport_lock(transport);
    way->is_prepared = status == COVEY_OK;
    way->state = ROUTE_READY;
    riders_wake(way);
    step_schedule(transport, &way->step);
    transport_unlock(transport);
}

static void route_free(route *way)
{
    covey_transport *transport = way->remote->transport;
    for (size_t i = 0; i < way->local_count; i++)
        use_drop(transport, &way->locals[i]);
    for (size_t i = 0; i < way->remote_count; i++) {
        use_drop(transport, &way->remotes[i].buffer);
        use_drop(transport, &way->remotes[i].grant);
        if (way->remotes[i].buffer.anchor)
            attachment_put(route_attachment(way, i));
    }
    if (way->asked.number)
        request_withdraw(way->remote, &way->asked);
    use_drop(transport, &way->connection);
    step_cancel(&way->step);
    kept_clear(&way->broken);
    free(way->reasons);
    free(way->path);
    free(way);
}

static void discard_on_cleanup(work_item *work)
{
    route *way = CONTAINER_OF(work, route, work);
    covey_transport *transport = way->remote->transport;
    way->link->table->discard(way->link->object, way->prepared);
    transport_lock(transport);
    route_free(way);
    transport_unlock(transport);
}

static void route_advance(route *way)
{
    covey_status status = route_choose(way);
    if (status != COVEY_OK) {
        if (status != COVEY_PENDING)
            kept_catch(&way->broken, status);
        return;
    }
    path_describe(way);
    const covey_backend *table = way->link ? way->link->table : NULL;
    if (table && table->prepare && table->run && way->plan->kept && way->all.count) {
        way->state = ROUTE_PREPARING;
        work_post(&way->remote->transport->setup, &way->work, prepare_on_setup);
    } else {
        way->state = ROUTE_READY;
        riders_wake(way);
    }
}

static void route_step(step *work)
{
    route *way = CONTAINER_OF(work, route, step);
    if (way->state == ROUTE_CHOOSING && way->broken.status == COVEY_OK && !list_empty(&way->riders))
        route_advance(way);
    if (way->broken.status != COVEY_OK) {
        riders_wake(way);
        if (way->kept)
            way->leg->route = NULL;
        way->kept = false;
    }
    if (way->kept || !list_empty(&way->riders) || way->state == ROUTE_PREPARING ||
        way->state == ROUTE_DISCARDING)
        return;
    if (!way->is_prepared || !way->link->table->discard) {
        route_free(way);
        return;
    }
    way->state = ROUTE_DISCARDING;
    work_post(&way->remote->transport->cleanup, &way->work, discard_on_cleanup);
}

static covey_status anchors_take(route *way)
{
    COVEY_TRY(use_take(way, &way->connection, &way->remote->anchor));
    for (size_t i = 0; i < way->local_count; i++) {
        covey_buffer *local = *PLAN_ITEM(way->leg->locals, covey_buffer *, i);
        COVEY_TRY(use_take(way, &way->locals[i], &local->base.anchor));
    }
    for (size_t i = 0; i < way->remote_count; i++) {
        route_remote *end = &way->remotes[i];
        end->named = *PLAN_ITEM(way->leg->remotes, plan_remote, i);
        attachment *buffer;
        COVEY_TRY(attachment_get(way->remote, end->named.id, &buffer));
        COVEY_TRY(use_take(way, &end->buffer, &buffer->base.anchor));
        if (end->named.generation == BUFFER_GENERATION)
            continue;
        permit *grant;
        COVEY_TRY(permit_get(way->remote, end->named.id, end->named.generation, &grant));
        COVEY_TRY(use_take(way, &end->grant, &grant->base.anchor));
    }
    return COVEY_OK;
}

static covey_status route_create(const covey_plan *plan, const plan_peer *owner, plan_leg *leg,
                                 int required)
{
    peer *remote;
    COVEY_TRY(peer_get(plan->transport, owner->id, &owner->address, &remote));
    route *way = calloc(1, sizeof *way + leg->remotes.count * sizeof(route_remote) +
                               leg->locals.count * sizeof(anchor_use) +
                               leg->pieces.count * sizeof(covey_piece));
    if (!way)
        return fail_no_memory();
    way->remote = remote;
    way->plan = plan;
    way->leg = leg;
    way->required = required;
    way->trying = NO_BACKEND;
    way->writes = plan->access == COVEY_WRITE;
    way->local_count = leg->locals.count;
    way->remote_count = leg->remotes.count;
    way->locals = (anchor_use *)&way->remotes[way->remote_count];
    way->all = (covey_batch){.size = sizeof way->all,
                             .pieces = (covey_piece *)&way->locals[way->local_count],
                             .count = leg->pieces.count,
                             .bytes = leg->bytes,
                             .transfer_bytes = leg->bytes,
                             .local_device = leg->local_device,
                             .remote_device = leg->remote_device};
    list_init(&way->riders);
    step_init(&way->step, route_step);
    covey_status status = anchors_take(way);
    if (status != COVEY_OK) {
        route_free(way);
        return status;
    }
    way->kept = true;
    leg->route = way;
    return COVEY_OK;
}

covey_status route_board(const covey_plan *plan, const plan_peer *owner, plan_leg *leg,
                         int required, rider *boarding, route **boarded)
{
    if (leg->route && (leg->route->required != required || leg->route->broken.status != COVEY_OK))
        route_forget(leg);
    if (!leg->route)
        COVEY_TRY(route_create(plan, owner, leg, required));
    route *way = *boarded = leg->route;
    list_append(&way->riders, &boarding->node);
    if (way->state == ROUTE_CHOOSING)
        step_schedule(plan->transport, &way->step);
    step_schedule(plan->transport, &boarding->step);
    return COVEY_OK;
}

void route_leave(route *way, rider *leaving)
{
    list_remove(&leaving->node);
    if (!way->kept && list_empty(&way->riders))
        step_schedule(way->remote->transport, &way->step);
}

void route_forget(plan_leg *leg)
{
    route *way = leg->route;
    if (!way)
        return;
    leg->route = NULL;
    way->kept = false;
    step_schedule(way->remote->transport, &way->step);
}
