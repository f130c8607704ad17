#include "rdma/memory/export.h"

#include "base/log.h"
#include "rdma/engine/transport_op.h"
#include "rdma/gpu/memory.h"
#include "rdma/memory/buffer.h"

#include <stdlib.h>

typedef struct {
    list_node node;
    exportable *item;
    peer *importer;
    uint32_t backends; /* a bit for each backend whose keys the importer has */
    void *keys_object[MOST_BACKENDS];
} peer_export;

/* A drop's or a revoke's future. */
typedef struct drop_op {
    transport_op op;
    exportable *item;
    work_item cutting;
} drop_op;

static bool is_buffer(const exportable *item)
{
    return item->handle.generation == BUFFER_GENERATION;
}

static uint64_t key_of(uint64_t id, uint64_t generation)
{
    return generation == BUFFER_GENERATION ? id : generation;
}

static uint64_t item_key(const exportable *item)
{
    return key_of(item->handle.id, item->handle.generation);
}

/* ---- Exports ---- */

static covey_status export_get(exportable *item, peer *importer, peer_export **found)
{
    peer_export *exported = map_get(&importer->memory->exports, item_key(item));
    if (!exported) {
        if (!(exported = malloc(sizeof *exported)))
            return fail_no_memory();
        *exported = (peer_export){.item = item, .importer = importer};
        if (map_put(&importer->memory->exports, item_key(item), exported) != COVEY_OK) {
            free(exported);
            return fail_no_memory();
        }
        list_append(&item->exports, &exported->node);
        peer_hold(importer);
    }
    *found = exported;
    return COVEY_OK;
}

static void keys_withdraw(peer_export *exported, int backend)
{
    if (!(exported->backends >> backend & 1))
        return;
    exported->backends &= ~(1U << backend);
    const peer_link *link = exported->importer->links[backend];
    if (!link->table->keys_withdraw)
        return;
    transport_unlock(exported->item->transport);
    link->table->keys_withdraw(link->object, exported->keys_object[backend]);
    transport_lock(exported->item->transport);
}

static void export_end(peer_export *exported)
{
    assert_on_setup(exported->item->transport);
    covey_transport *transport = exported->item->transport;
    for (int i = 0; i < MOST_BACKENDS; i++)
        keys_withdraw(exported, i);
    list_remove(&exported->node);
    (void)map_remove(&exported->importer->memory->exports, item_key(exported->item));
    step_schedule(transport, &exported->item->dependency.step);
    peer_unhold(exported->importer);
    free(exported);
}

/* The backends by which the importer can reach the item. A grant uses the keys of its buffer. */
static uint32_t export_backends(const peer_export *exported)
{
    const peer_export *of_buffer =
        map_get(&exported->importer->memory->exports, exported->item->handle.id);
    return of_buffer ? of_buffer->backends : 0;
}

/*
 * Whether the importer has no access left once its lanes are closed. If it has keys of a backend
 * without lanes, that link must have been aborted, or the importer be fenced.
 */
static bool export_can_be_cut(const peer_export *exported)
{
    for (int i = 0; i < MOST_BACKENDS; i++) {
        const peer_link *link = exported->importer->links[i];
        if ((export_backends(exported) >> i & 1) && !link_has_lanes(link) && !link->aborted)
            return exported->importer->fenced;
    }
    return true;
}

void exports_reclaim(peer *importer)
{
    /*
     * Collect first: export_end() changes the table and drops the lock. A lost peer gets no new
     * exports meanwhile.
     */
    list_node ending;
    list_init(&ending);
    MAP_FOR_EACH (entry, &importer->memory->exports) {
        peer_export *exported = entry->value;
        if (!export_can_be_cut(exported))
            continue;
        exported->item->holds++;
        list_remove(&exported->node);
        list_append(&ending, &exported->node);
    }
    for (list_node *node; (node = list_shift(&ending));) {
        peer_export *exported = CONTAINER_OF(node, peer_export, node);
        exportable *item = exported->item;
        export_end(exported);
        exportable_unhold(item);
    }
}

void exports_abandon(peer *importer)
{
    bool any = false;
    MAP_FOR_EACH (entry, &importer->memory->exports) {
        peer_export *exported = entry->value;
        exported->item->abandoned |= !export_can_be_cut(exported);
        any |= exported->item->abandoned;
    }
    if (any)
        log_write(COVEY_LOG_WARNING, "%s is stalled, so the memory lent to it is never released",
                  importer->name);
    if (importer->memory->exports.count)
        peer_mark_fenced(importer);
}

/* ---- Peers' messages ---- */

covey_status exportable_find(const peer *asker, uint64_t id, uint64_t generation,
                             exportable **found)
{
    exportable *item = map_get(&asker->transport->exportables->by_key, key_of(id, generation));
    if (!item || dependency_closed(&item->dependency) || item->handle.id != id ||
        item->handle.generation != generation)
        return fail(COVEY_STALE, "the handle is stale: %s",
                    generation == BUFFER_GENERATION ? "its buffer was dropped"
                                                    : "its grant was revoked");
    if (!is_buffer(item) && CONTAINER_OF(item, covey_grant, base)->peer != asker->pair.peer)
        return fail(COVEY_DENIED, "the grant was lent to another peer");
    *found = item;
    return COVEY_OK;
}

/* A peer's request for a buffer's keys, which may have to wait for the buffer's registration. */
typedef struct {
    peer_link *link;
    covey_buffer *buffer;
    registration_reach reach;
    dependency_use use;
    step step;
    kept_error refusal;
    work_item answering;
} attach_request;

/* Fills in `keys` and what else `answer` says of the buffer. May drop the lock. */
static covey_status buffer_export(const attach_request *request, Wire__TransportKeys *answer,
                                  covey_parcel *keys)
{
    covey_buffer *buffer = request->buffer;
    const peer_link *link = request->link;
    covey_transport *transport = buffer->base.transport;
    peer_export *exported;
    COVEY_TRY(exportable_find(link->remote, answer->id, BUFFER_GENERATION, &(exportable *){NULL}));
    /* Before the lock is dropped below, so that a drop meanwhile waits for this peer. */
    COVEY_TRY(export_get(&buffer->base, link->remote, &exported));
    COVEY_TRY(kept_raise(&request->refusal));
    answer->bytes = buffer->memory.bytes;
    answer->access = buffer_own_access(buffer);
    answer->device = buffer->memory.device;
    answer->misalignment = (uintptr_t)buffer->memory.data % sizeof(uint64_t);
    if (!buffer->memory.bytes)
        return COVEY_OK;
    if (exported->backends >> link->backend & 1 && request->reach != REGISTERED_WIDE)
        return fail(COVEY_INVALID, "its keys were given already");
    void *region = buffer->regions[link->backend].object, *keys_object = NULL;
    transport_unlock(transport);
    answer->needs_flush = link->table->flags & COVEY_BACKEND_FLUSH_GPU &&
                          answer->device != COVEY_HOST && gpu_needs_flush(answer->device);
    covey_status status =
        link->table->keys_export
            ? link->table->keys_export(link->object, &buffer->memory, region, keys, &keys_object)
            : COVEY_OK;
    transport_lock(transport);
    COVEY_TRY(status);
    exported->backends |= 1U << link->backend;
    exported->keys_object[link->backend] = keys_object;
    return COVEY_OK;
}

static void keys_refuse(peer *asker, uint64_t id, const char *backend, covey_status status)
{
    Wire__TransportKeys answer = WIRE__TRANSPORT_KEYS__INIT;
    answer.id = id;
    answer.backend = (char *)backend;
    answer.status = status;
    answer.why = (char *)error_for(status);
    peer_send(asker, WIRE_MESSAGE(KEYS, keys, &answer), NULL);
}

static void attach_answer(const attach_request *request)
{
    peer *asker = request->link->remote;
    Wire__TransportKeys answer = WIRE__TRANSPORT_KEYS__INIT;
    answer.id = request->buffer->base.handle.id;
    answer.backend = (char *)request->link->table->name;
    covey_parcel keys = {0};
    covey_status status = buffer_export(request, &answer, &keys);
    answer.parcel = (ProtobufCBinaryData){keys.length, (uint8_t *)keys.bytes};
    if (status != COVEY_OK)
        keys_refuse(asker, answer.id, answer.backend, status);
    else
        peer_send(asker, WIRE_MESSAGE(KEYS, keys, &answer), &keys);
    parcel_clear(&keys);
}

static void answer_on_setup(work_item *work)
{
    attach_request *request = CONTAINER_OF(work, attach_request, answering);
    peer *asker = request->link->remote;
    covey_transport *transport = asker->transport;
    transport_lock(transport);
    if (!peer_is_lost(asker))
        attach_answer(request);
    dependency_use_drop(transport, &request->use);
    step_cancel(&request->step);
    peer_unhold(asker);
    transport_unlock(transport);
    kept_clear(&request->refusal);
    free(request);
}

static void attach_step(step *work)
{
    attach_request *request = CONTAINER_OF(work, attach_request, step);
    if (request->answering.run)
        return;
    covey_status status = request->refusal.status;
    if (status == COVEY_OK)
        status = region_ready(request->buffer, request->link->backend, request->reach);
    if (status == COVEY_PENDING)
        return;
    kept_catch(&request->refusal, status);
    work_post(&request->link->remote->transport->setup, &request->answering, answer_on_setup);
}

static covey_status attach_begin(peer *asker, const Wire__TransportItem *ask)
{
    peer_link *link = link_named(asker, ask->backend);
    exportable *item;
    COVEY_TRY(exportable_find(asker, ask->id, BUFFER_GENERATION, &item));
    if (link && link->state == LINK_REFUSED)
        return kept_raise(&link->refusal);
    if (!link || link->state != LINK_OPEN)
        return fail(COVEY_UNAVAILABLE, "the backend is not open");
    attach_request *request = malloc(sizeof *request);
    if (!request)
        return fail_no_memory();
    *request = (attach_request){.link = link,
                                .buffer = CONTAINER_OF(item, covey_buffer, base),
                                .reach = ask->wide && link->table->region_widen ? REGISTERED_WIDE
                                                                                : REGISTERED_NEAR};
    step_init(&request->step, attach_step);
    /* It cannot fail: exportable_find() has seen that the buffer is open. */
    (void)dependency_use_take(&request->use, &item->dependency, &request->step, &request->refusal);
    /* The peer remembers a refusal too, so it asks only when it means to try again. */
    regions_forget_refusals(request->buffer);
    peer_hold(asker);
    step_schedule(asker->transport, &request->step);
    return COVEY_OK;
}

void export_on_attach(inbound *in)
{
    const Wire__TransportItem *ask = in->message->attach;
    covey_status status = attach_begin(in->from, ask);
    if (status != COVEY_OK)
        keys_refuse(in->from, ask->id, ask->backend, status);
}

void export_on_declined(inbound *in)
{
    int backend = backend_find(in->from->transport, in->message->declined->backend);
    peer_export *exported = map_get(&in->from->memory->exports, in->message->declined->id);
    if (exported && backend != NO_BACKEND)
        keys_withdraw(exported, backend);
}

void export_on_ask_grant(inbound *in)
{
    const Wire__TransportItem *ask = in->message->ask_grant;
    Wire__TransportGrant answer = WIRE__TRANSPORT_GRANT__INIT;
    answer.generation = ask->generation;
    exportable *item = NULL;
    peer_export *exported;
    answer.status = ask->generation == BUFFER_GENERATION
                        ? fail(COVEY_INVALID, "that is no grant")
                        : exportable_find(in->from, ask->id, ask->generation, &item);
    if (answer.status == COVEY_OK)
        answer.status = export_get(item, in->from, &exported);
    if (answer.status == COVEY_OK) {
        const covey_grant *grant = CONTAINER_OF(item, covey_grant, base);
        answer.access = item->handle.access;
        answer.spans = (uint64_t *)grant->spans.spans;
        answer.n_spans = 2 * grant->spans.count;
    } else {
        answer.why = (char *)covey_error();
    }
    peer_send(in->from, WIRE_MESSAGE(GRANT, grant, &answer), NULL);
}

void export_on_invalidate_ack(inbound *in)
{
    const Wire__TransportItem *item = in->message->invalidate_ack;
    peer_export *exported = map_get(&in->from->memory->exports, key_of(item->id, item->generation));
    if (!exported)
        return;
    if (peer_is_lost(in->from))
        links_cut(in->from);
    export_end(exported);
}

/* ---- Closing ---- */

static void exportable_step(step *work)
{
    exportable *item = CONTAINER_OF(work, exportable, dependency.step);
    if (!dependency_released(&item->dependency) || item->holds || !list_empty(&item->exports) ||
        !item->finish)
        return;
    void (*finish)(exportable *) = item->finish;
    item->finish = NULL;
    (void)map_remove(&item->transport->exportables->by_key, item_key(item));
    finish(item);
}

covey_status exportable_add(exportable *item, covey_transport *transport, bool is_grant)
{
    COVEY_TRY(transport_check_open(transport));
    item->transport = transport;
    item->owned = resource_make(&exportable_kind, transport);
    if (is_grant) {
        item->handle.generation = ++transport->serial;
    } else {
        item->handle.id = ++transport->serial;
        item->handle.generation = BUFFER_GENERATION;
    }
    dependency_init(&item->dependency, exportable_step);
    list_init(&item->exports);
    COVEY_TRY(map_put(&transport->exportables->by_key, item_key(item), item));
    transport->exportables->count++;
    return COVEY_OK;
}

void exportable_unhold(exportable *item)
{
    if (--item->holds == 0 && dependency_closed(&item->dependency))
        step_schedule(item->transport, &item->dependency.step);
}

void exportable_close(exportable *item)
{
    assert_locked(&item->transport->lock);
    if (dependency_closed(&item->dependency))
        return;
    kept_set(&item->dependency.closed, COVEY_STALE, "the local buffer was dropped");
    item->is_closed = true;
    transport_await_shards(item->transport);
    LIST_FOR_EACH (node, &item->exports) {
        item_send(CONTAINER_OF(node, peer_export, node)->importer,
                  WIRE__TRANSPORT_MESSAGE__BODY_INVALIDATE, item->handle.id,
                  item->handle.generation, "");
    }
    dependency_changed(item->transport, &item->dependency);
}

void exportables_close(covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->exportables->by_key) {
        exportable_close(entry->value);
    }
}

static void drop_end(exportable *item)
{
    if (item->drop)
        transport_op_end(&item->drop->op);
    item->drop = NULL;
}

void exportable_finished(exportable *item)
{
    if (item->drop && item->abandoned)
        kept_set(&item->drop->op.result, COVEY_STOPPED,
                 "the transport was destroyed while a stalled peer held the memory");
    drop_end(item);
    step_cancel(&item->dependency.step);
    item->transport->exportables->count--;
}

/*
 * `invalidate` was sent before the lanes close here. So a stalled peer that wakes up reads it, and
 * stops using the keys, before it can reopen a lane.
 */
static void export_cut(peer_export *exported)
{
    peer *importer = exported->importer;
    for (int i = 0; i < MOST_BACKENDS; i++)
        if (export_backends(exported) >> i & 1)
            link_cut(importer->links[i]);
    export_end(exported);
}

/* A drop's deadline has passed: cuts off the peers that have not answered, or fails the drop. */
static void drop_overdue_on_setup(work_item *work)
{
    drop_op *drop = CONTAINER_OF(work, drop_op, cutting);
    exportable *item = drop->item;
    covey_transport *transport = item->transport;
    transport_lock(transport);
    const peer_export *stalled = NULL;
    size_t stalled_count = 0;
    LIST_FOR_EACH (node, &item->exports) {
        peer_export *exported = CONTAINER_OF(node, peer_export, node);
        if (export_can_be_cut(exported)) {
            export_cut(exported);
        } else {
            stalled = exported;
            stalled_count++;
        }
    }
    if (stalled) {
        kept_set(&drop->op.result, COVEY_DEADLINE,
                 "cannot %s: %s%s has not let go of the memory; resume or kill it",
                 is_buffer(item) ? "drop the buffer" : "revoke the grant", stalled->importer->name,
                 stalled_count > 1 ? ", among others," : "");
        drop_end(item);
    }
    exportable_unhold(item);
    transport_unlock(transport);
}

/* A drop cannot be cancelled. Only its deadline has an effect. */
static void drop_abort(transport_op *op, covey_status status)
{
    drop_op *drop = CONTAINER_OF(op, drop_op, op);
    if (status != COVEY_DEADLINE || list_empty(&drop->item->exports) || drop->cutting.run)
        return;
    drop->item->holds++;
    work_post(&op->transport->setup, &drop->cutting, drop_overdue_on_setup);
}

static const transport_op_kind drop_kind = {.future = {TRANSPORT_OP_FUTURE}, .abort = drop_abort};

static covey_future *exportable_drop(resource *owned, covey_duration timeout)
{
    exportable *item = CONTAINER_OF(owned, exportable, owned);
    covey_transport *transport = item->transport;
    drop_op *made = calloc(1, sizeof *made);
    transport_lock(transport);
    bool again = dependency_closed(&item->dependency);
    if (made && !again) {
        made->item = item;
        item->drop = made;
        transport_op_begin(&made->op, transport, &drop_kind, timeout ? timeout : transport->lease);
    }
    exportable_close(item);
    transport_unlock(transport);
    if (made && !again)
        return &made->op.future;
    free(made);
    return future_ended(again ? fail(COVEY_INVALID, "it is being given up already")
                              : fail_no_memory());
}

static void exportable_destroy(resource *owned)
{
    exportable *item = CONTAINER_OF(owned, exportable, owned);
    kept_clear(&item->dependency.closed);
    free(item);
}

const resource_kind exportable_kind = {exportable_drop, exportable_destroy};
