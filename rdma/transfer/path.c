#include "rdma/transfer/path.h"

#include "base/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static covey_status use_take(transfer_path *path, dependency_use *use, dependency *used)
{
    return dependency_use_take(use, used, &path->step, &path->broken);
}

static covey_buffer *path_local(const transfer_path *path, size_t index)
{
    return CONTAINER_OF(path->locals[index].dependency, covey_buffer, base.dependency);
}

/* ---- Choosing a backend. These return COVEY_PENDING to be called again after a change. ---- */

static covey_status access_check(const transfer_path *path, const peer_import *imported)
{
    covey_access missing = path->plan->access & ~imported->access;
    if (!missing)
        return COVEY_OK;
    return fail(COVEY_DENIED, "the buffer of %s may not be %s", path->remote->name,
                missing & COVEY_WRITE ? "written" : "read");
}

static covey_status grants_check(transfer_path *path)
{
    for (; path->settled < path->remote_count; path->settled++) {
        const remote_grant *grant = path_remote_grant(path, path->settled);
        if (grant && grant->base.awaited)
            return COVEY_PENDING;
        if (grant)
            COVEY_TRY(access_check(path, &grant->base));
    }
    for (size_t i = 0; i < path->segment->pieces.count && !path->plan->paged; i++) {
        const plan_piece *piece = &path->segment->pieces.items[i];
        const remote_grant *grant = path_remote_grant(path, piece->remote);
        if (grant)
            COVEY_TRY(spans_check(&grant->spans, piece->remote_offset, piece->bytes, piece->rows,
                                  piece->remote_stride));
    }
    return COVEY_OK;
}

static covey_status backend_suits(const transfer_path *path, const covey_backend *table)
{
    covey_device local = path->segment->local_device, remote = path->segment->remote_device;
    error_clear();
    if (path->remote->transport->direct_only && path->required == NO_BACKEND &&
        strcmp(table->name, "tcp") == 0)
        return fail(COVEY_UNAVAILABLE, "COVEY_DIRECT is required");
    if (table->serves)
        COVEY_TRY(table->serves(&path->remote->pair, local, remote));
    else if (local != COVEY_HOST || remote != COVEY_HOST)
        return fail(COVEY_UNAVAILABLE, "it moves only host memory");
    if (path->plan->access == COVEY_WRITE && !table->write)
        return fail(COVEY_NOT_IMPLEMENTED, "write is not implemented");
    if (path->plan->access == COVEY_READ && !table->read)
        return fail(COVEY_NOT_IMPLEMENTED, "read is not implemented");
    if (path->plan->access == (COVEY_READ | COVEY_WRITE) && !table->atomic &&
        !(table->flags & COVEY_BACKEND_OWNER_ATOMICS))
        return fail(COVEY_NOT_IMPLEMENTED, "atomics are not implemented");
    return COVEY_OK;
}

static covey_status end_ready(transfer_path *path, peer_link *link, size_t index)
{
    if (index < path->local_count)
        return region_ready(path_local(path, index), link->backend, path->reach);
    return remote_buffer_keys(path_remote_buffer(path, index - path->local_count), link,
                              path->reach);
}

static void pieces_fill(transfer_path *path, const peer_link *link)
{
    const plan_segment *segment = path->segment;
    covey_piece *pieces = (covey_piece *)path->all.pieces;
    for (size_t i = 0; i < segment->pieces.count; i++) {
        const plan_piece *from = &segment->pieces.items[i];
        covey_buffer *local = path->local_count ? path_local(path, from->local) : NULL;
        pieces[i] = (covey_piece){.region = local,
                                  .remote = &path->remotes[from->remote],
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
            pieces[i].remote =
                remote_buffer_object(path_remote_buffer(path, from->remote), link->backend);
    }
}

static covey_status ends_ready(transfer_path *path, peer_link *link)
{
    for (; path->settled < path->local_count + path->remote_count; path->settled++)
        COVEY_TRY(end_ready(path, link, path->settled));
    return COVEY_OK;
}

/* Asks for all the registrations and keys at once; ends_ready() then waits for each in turn. */
static void ends_ask(transfer_path *path, peer_link *link, registration_reach reach)
{
    path->trying = link->backend;
    path->reach = reach;
    path->settled = 0;
    path->lanes.count = 0;
    for (size_t i = 0; i < path->local_count + path->remote_count; i++)
        (void)end_ready(path, link, i);
}

static bool path_can_widen(const transfer_path *path, const peer_link *link)
{
    return link->table->region_widen && path->reach != REGISTERED_WIDE;
}

static bool path_may_fall_back(const transfer_path *path)
{
    return path->required == NO_BACKEND && !path->remote->transport->direct_only;
}

/* A transfer waits for silent lanes only as long as it has nothing better to try. */
static covey_duration lanes_patience(const transfer_path *path, const peer_link *link)
{
    if (!link->table->probe)
        return COVEY_FOREVER;
    if (path_can_widen(path, link))
        return LANE_HEAD_START;
    return path_may_fall_back(path) ? LANE_PATIENCE : COVEY_FOREVER;
}

/* Waits until a lane can take the path's batches. */
static covey_status lanes_ready(transfer_path *path, peer_link *link)
{
    if (!path->lanes.count) {
        pieces_fill(path, link);
        COVEY_TRY(lanes_rank(link, path->all.pieces, path->all.count, lanes_patience(path, link),
                             &path->lanes));
    }
    /* Without probes, one lane that has been up shows that the backend reaches the peer. */
    if (!link->table->probe && link->worked)
        return COVEY_OK;
    /* A path of no pieces needs no lane. It ranks them all alike, so choosing would probe each. */
    if (link->table->probe && !path->all.count)
        return COVEY_OK;
    return lane_choose(link, &path->lanes, UINT32_MAX, &(int){0});
}

static covey_status backend_try(transfer_path *path, int backend)
{
    peer_link *link;
    COVEY_TRY(link_get(path->remote, backend, &link));
    if (link->state != LINK_OPEN)
        return link->state == LINK_GREETING ? COVEY_PENDING : kept_raise(&link->refusal);
    if (path_may_fall_back(path) && link_rests(link))
        return lanes_fail(link, "its lanes pass their probes, but lose data");
    if (path->trying != backend)
        ends_ask(path, link, REGISTERED_NEAR);
    COVEY_TRY(ends_ready(path, link));
    covey_status status = lanes_ready(path, link);
    if (status != COVEY_OK && status != COVEY_PENDING && path_can_widen(path, link)) {
        ends_ask(path, link, REGISTERED_WIDE);
        COVEY_TRY(ends_ready(path, link));
        status = lanes_ready(path, link);
    }
    COVEY_TRY(status);
    path->link = link;
    return COVEY_OK;
}

static int backend_next(const transfer_path *path)
{
    const covey_transport *transport = path->remote->transport;
    int best = NO_BACKEND;
    for (int i = 0; i < transport->backends->count; i++) {
        if ((path->tried >> i & 1) || (path->required != NO_BACKEND && path->required != i))
            continue;
        if (best == NO_BACKEND ||
            backend_table(transport, i)->rank > backend_table(transport, best)->rank)
            best = i;
    }
    return best;
}

static void backend_pass_over(transfer_path *path, int backend, covey_status status)
{
    const covey_backend *table = backend_table(path->remote->transport, backend);
    path->tried |= 1U << backend;
    path->refusal = status;
    path->link = NULL; /* a backend that was ready can fail while remote_buffers_check() waits */
    char *longer;
    if (asprintf(&longer, "%s%s%s: %s", path->reasons ? path->reasons : "",
                 path->reasons ? "; " : "", table->name, error_for(status)) < 0)
        return;
    free(path->reasons);
    path->reasons = longer;
}

/* For a backend that suits the devices, and still cannot be used. */
static void backend_note_failure(transfer_path *path, int backend, covey_status status)
{
    const covey_backend *table = backend_table(path->remote->transport, backend);
    if (status == COVEY_NO_MEMORY || status == COVEY_IO)
        path->expires_at = clock_after(REFUSAL_LIFE);
    /* COVEY_DENIED says that a setting rules the backend out, which needs no warning. */
    if (table->flags & COVEY_BACKEND_WARN_FALLBACK && status != COVEY_DENIED &&
        !backend_is_barred(table) && path->fallback.status == COVEY_OK) {
        kept_catch(&path->fallback, status);
        path->fallback_from = backend;
    }
}

static void fallback_log(const transfer_path *path)
{
    peer *remote = path->remote;
    if (path->fallback.status == COVEY_OK || remote->fallbacks_logged >> path->fallback_from & 1)
        return;
    remote->fallbacks_logged |= 1U << path->fallback_from;
    log_write(COVEY_LOG_WARNING,
              "transfers with %s go the slow way, %s%s, and not by %s: %s. `covey doctor` on these "
              "hosts names the remedy; COVEY_DIRECT=required makes such transfers fail",
              remote->name, path->link ? "by " : "staged through host memory",
              path->link ? path->link->table->name : "",
              backend_table(remote->transport, path->fallback_from)->name,
              kept_text(&path->fallback));
}

static void on_access(peer_request *request, const kept_error *fault, uint64_t access)
{
    transfer_path *path = CONTAINER_OF(request, transfer_path, request);
    kept_catch(&path->broken, kept_raise(fault));
    if (fault->status == COVEY_OK)
        remote_buffer_allow(path_remote_buffer(path, path->checked), (covey_access)access);
    step_schedule(path->remote->transport, &path->step);
}

/* Handles come from the user, so check them against what the owner said of its buffers. */
static covey_status remote_buffers_check(transfer_path *path)
{
    if (path->request.number)
        return COVEY_PENDING;
    for (; path->checked < path->remote_count; path->checked++) {
        remote_buffer *remote = path_remote_buffer(path, path->checked);
        if (remote->base.access) {
            COVEY_TRY(access_check(path, &remote->base));
        } else if (!path_remote_grant(path, path->checked)) {
            /* Ask again: the owner may have called covey_buffer_share() since it sent keys. */
            wire_request what = WIRE__TRANSPORT_REQUEST__INIT;
            what.kind = REQUEST_KIND(ACCESS);
            what.operand = remote->base.id;
            path->request.answered = on_access;
            COVEY_TRY(request_send(path->remote, &path->request, &what));
            return COVEY_PENDING;
        }
        if (path->remotes[path->checked].named.reach > remote->bytes)
            return fail(COVEY_OUT_OF_BOUNDS, "the buffer of %s has only %" PRIu64 " bytes",
                        path->remote->name, remote->bytes);
        if (remote->device != path->segment->remote_device)
            return fail(COVEY_INVALID, "the handle names the wrong device");
    }
    return COVEY_OK;
}

static bool path_can_stage(const transfer_path *path)
{
    if (path->segment->local_device == COVEY_HOST && path->segment->remote_device == COVEY_HOST)
        return false;
    /* An atomic that the owner does for us has no bytes to stage. */
    if (path->remote->transport->direct_only && path->plan->access != (COVEY_READ | COVEY_WRITE))
        return false;
    if (path->required == NO_BACKEND)
        return true;
    const covey_backend *table = backend_table(path->remote->transport, path->required);
    return !table->serves || table->serves(&path->remote->pair, COVEY_HOST, COVEY_HOST) == COVEY_OK;
}

/*
 * A refused link stays refused for as long as its connection. If all were refused, and one for lack
 * of memory, then the connection is given up, so that the next transfer can try a new one.
 */
static bool links_lack_memory(const peer *remote)
{
    bool lacking = false;
    for (int i = 0; i < MOST_BACKENDS; i++) {
        const peer_link *link = remote->links[i];
        if (link && link->state != LINK_REFUSED)
            return false;
        lacking |= link && link->refusal.status == COVEY_NO_MEMORY;
    }
    return lacking;
}

/*
 * Registration can fail for a while (ENOMEM, EMFILE), so clear the cached errors for the next path.
 */
static covey_status path_give_up(transfer_path *path)
{
    for (size_t i = 0; i < path->local_count; i++)
        regions_forget_refusals(path_local(path, i));
    for (size_t i = 0; i < path->remote_count; i++)
        remote_buffer_forget_refusals(path_remote_buffer(path, i));
    kept_set(&path->broken, path->required == NO_BACKEND ? COVEY_UNAVAILABLE : path->refusal,
             "no backend reaches the buffer of %s: %s%s", path->remote->name,
             path->reasons ? path->reasons : "out of memory",
             path->remote->transport->direct_only ? "; COVEY_DIRECT rules out staging" : "");
    if (links_lack_memory(path->remote))
        peer_lose(path->remote, fail(COVEY_PEER_LOST, "%s", kept_text(&path->broken)));
    return kept_raise(&path->broken);
}

static covey_status path_choose(transfer_path *path)
{
    if (path->remote->state != PEER_UP)
        return COVEY_PENDING;
    if (!path->tried && path->trying == NO_BACKEND)
        COVEY_TRY(grants_check(path));
    for (int backend; (backend = backend_next(path)) != NO_BACKEND;) {
        covey_status status = backend_suits(path, backend_table(path->remote->transport, backend));
        if (status == COVEY_OK) {
            status = backend_try(path, backend);
            if (status == COVEY_OK || status == COVEY_PENDING)
                return status == COVEY_OK ? remote_buffers_check(path) : status;
            backend_note_failure(path, backend, status);
        }
        backend_pass_over(path, backend, status);
    }
    if (!path_can_stage(path))
        return path_give_up(path);
    pieces_fill(path, NULL);
    return COVEY_OK;
}

static void path_describe(transfer_path *path)
{
    const covey_backend *table = path->link ? path->link->table : NULL;
    const char *how = table && table->region_path && path->all.count && path->all.pieces->region
                          ? table->region_path(path->all.pieces->region)
                          : NULL;
    if (table && !how && !path->reasons)
        return;
    char *text;
    if (asprintf(&text, "%s%s%s%s%s%s", table ? "direct" : "staged", how ? " by " : "",
                 how ? how : "", path->reasons ? " (not " : "", path->reasons ? path->reasons : "",
                 path->reasons ? ")" : "") < 0)
        return;
    size_t bytes = strlen(text) + 1;
    if ((path->description = malloc(sizeof *path->description + bytes))) {
        atomic_init(&path->description->references, 1);
        memcpy(path->description->text, text, bytes);
    }
    free(text);
}

path_description *description_retain(path_description *description)
{
    if (description)
        description->references++;
    return description;
}

void description_release(path_description *description)
{
    if (description && --description->references == 0)
        free(description);
}

/* ---- Its life ---- */

static void users_wake(transfer_path *path)
{
    LIST_FOR_EACH (node, &path->users) {
        step_schedule(path->remote->transport, &CONTAINER_OF(node, path_user, node)->step);
    }
}

static void prepare_on_setup(work_item *work)
{
    transfer_path *path = CONTAINER_OF(work, transfer_path, work);
    covey_transport *transport = path->remote->transport;
    const peer_link *link = path->link;
    covey_status status =
        link->table->prepare(link->object, path->writes, &path->all, &path->prepared);
    transport_lock(transport);
    path->is_prepared = status == COVEY_OK;
    path->state = PATH_READY;
    users_wake(path);
    step_schedule(transport, &path->step);
    transport_unlock(transport);
}

static void path_free(transfer_path *path)
{
    covey_transport *transport = path->remote->transport;
    for (size_t i = 0; i < path->local_count; i++)
        dependency_use_drop(transport, &path->locals[i]);
    for (size_t i = 0; i < path->remote_count; i++) {
        dependency_use_drop(transport, &path->remotes[i].buffer);
        dependency_use_drop(transport, &path->remotes[i].grant);
        if (path->remotes[i].buffer.dependency)
            remote_buffer_put(path_remote_buffer(path, i));
    }
    if (path->request.number)
        request_withdraw(path->remote, &path->request);
    dependency_use_drop(transport, &path->connection);
    step_cancel(&path->step);
    kept_clear(&path->broken);
    kept_clear(&path->fallback);
    free(path->lanes.ranked);
    free(path->reasons);
    description_release(path->description);
    free(path);
}

static void discard_on_cleanup(work_item *work)
{
    transfer_path *path = CONTAINER_OF(work, transfer_path, work);
    covey_transport *transport = path->remote->transport;
    path->link->table->discard(path->link->object, path->prepared);
    transport_lock(transport);
    path_free(path);
    transport_unlock(transport);
}

static void path_advance(transfer_path *path)
{
    covey_status status = path_choose(path);
    if (status != COVEY_OK) {
        if (status != COVEY_PENDING)
            kept_catch(&path->broken, status);
        return;
    }
    path_describe(path);
    fallback_log(path);
    const covey_backend *table = path->link ? path->link->table : NULL;
    for (size_t i = 0; i < path->remote_count && table && table->flags & COVEY_BACKEND_FLUSH_GPU;
         i++)
        path->flushes |= path->writes && path_remote_buffer(path, i)->needs_flush;
    if (table && table->prepare && table->run && path->plan->reusable && path->all.count) {
        path->state = PATH_PREPARING;
        work_post(&path->remote->transport->setup, &path->work, prepare_on_setup);
    } else {
        path->state = PATH_READY;
        users_wake(path);
    }
}

static void path_step(step *work)
{
    transfer_path *path = CONTAINER_OF(work, transfer_path, step);
    if (path->state == PATH_CHOOSING && path->broken.status == COVEY_OK &&
        !list_empty(&path->users))
        path_advance(path);
    if (path->broken.status != COVEY_OK) {
        users_wake(path);
        if (path->cached)
            path->segment->path = NULL;
        path->cached = false;
    }
    if (path->cached || !list_empty(&path->users) || path->state == PATH_PREPARING ||
        path->state == PATH_DISCARDING)
        return;
    if (!path->is_prepared || !path->link->table->discard) {
        path_free(path);
        return;
    }
    path->state = PATH_DISCARDING;
    work_post(&path->remote->transport->cleanup, &path->work, discard_on_cleanup);
}

static covey_status dependencies_take(transfer_path *path)
{
    COVEY_TRY(use_take(path, &path->connection, &path->remote->dependency));
    for (size_t i = 0; i < path->local_count; i++) {
        covey_buffer *local = path->segment->locals.items[i];
        COVEY_TRY(use_take(path, &path->locals[i], &local->base.dependency));
    }
    for (size_t i = 0; i < path->remote_count; i++) {
        path_remote *end = &path->remotes[i];
        end->named = path->segment->remotes.items[i];
        remote_buffer *buffer;
        COVEY_TRY(remote_buffer_get(path->remote, end->named.id, &buffer));
        COVEY_TRY(use_take(path, &end->buffer, &buffer->base.dependency));
        if (end->named.generation == BUFFER_GENERATION)
            continue;
        remote_grant *grant;
        COVEY_TRY(remote_grant_get(path->remote, end->named.id, end->named.generation, &grant));
        COVEY_TRY(use_take(path, &end->grant, &grant->base.dependency));
    }
    return COVEY_OK;
}

static covey_status path_create(const covey_plan *plan, const plan_peer *owner,
                                plan_segment *segment, int required)
{
    peer *remote;
    COVEY_TRY(peer_get(plan->transport, owner->id, &owner->address, &remote));
    transfer_path *path = calloc(1, sizeof *path + segment->remotes.count * sizeof(path_remote) +
                                        segment->locals.count * sizeof(dependency_use) +
                                        segment->pieces.count * sizeof(covey_piece));
    if (!path)
        return fail_no_memory();
    path->remote = remote;
    path->plan = plan;
    path->segment = segment;
    path->required = required;
    path->trying = NO_BACKEND;
    path->writes = plan->access == COVEY_WRITE;
    path->local_count = segment->locals.count;
    path->remote_count = segment->remotes.count;
    path->locals = (dependency_use *)&path->remotes[path->remote_count];
    path->all = (covey_batch){.size = sizeof path->all,
                              .pieces = (covey_piece *)&path->locals[path->local_count],
                              .count = segment->pieces.count,
                              .bytes = segment->bytes,
                              .transfer_bytes = segment->bytes,
                              .local_device = segment->local_device,
                              .remote_device = segment->remote_device};
    list_init(&path->users);
    step_init(&path->step, path_step);
    covey_status status = dependencies_take(path);
    if (status != COVEY_OK) {
        path_free(path);
        return status;
    }
    path->cached = true;
    segment->path = path;
    return COVEY_OK;
}

covey_status path_add_user(const covey_plan *plan, const plan_peer *owner, plan_segment *segment,
                           int required, path_user *joining, transfer_path **joined)
{
    assert_locked(&plan->transport->lock);
    if (segment->path &&
        (segment->path->required != required || segment->path->broken.status != COVEY_OK ||
         path_has_expired(segment->path)))
        path_forget(segment);
    if (!segment->path)
        COVEY_TRY(path_create(plan, owner, segment, required));
    transfer_path *path = *joined = segment->path;
    if (path->state == PATH_CHOOSING)
        step_schedule(plan->transport, &path->step);
    path_share(path, joining);
    return COVEY_OK;
}

void path_share(transfer_path *path, path_user *joining)
{
    list_append(&path->users, &joining->node);
    step_schedule(path->remote->transport, &joining->step);
}

void path_remove_user(transfer_path *path, path_user *leaving)
{
    list_remove(&leaving->node);
    if (!path->cached && list_empty(&path->users))
        step_schedule(path->remote->transport, &path->step);
}

void path_forget(plan_segment *segment)
{
    transfer_path *path = segment->path;
    if (!path)
        return;
    segment->path = NULL;
    path->cached = false;
    step_schedule(path->remote->transport, &path->step);
}
