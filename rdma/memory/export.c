#include "rdma/memory/export.h"

#include "base/log.h"
#include "rdma/engine/operation.h"
#include "rdma/engine/parcel.h"
#include "rdma/link/backends.h"
#include "rdma/memory/buffer.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    list_node node;
    lendable *item;
    peer *borrower;
    uint32_t backends; /* a bit for each that it has keys for */
    void *exported[MOST_BACKENDS];
} loan;

/* A drop's or a revoke's future. */
typedef struct closing {
    operation op;
    lendable *item;
    work_item cutting;
} closing;

static bool is_buffer(const lendable *item)
{
    return item->handle.generation == BUFFER_GENERATION;
}

static uint64_t key_of(uint64_t id, uint64_t generation)
{
    return generation == BUFFER_GENERATION ? id : generation;
}

static uint64_t item_key(const lendable *item)
{
    return key_of(item->handle.id, item->handle.generation);
}

/* ---- Loans ---- */

static void recall_send(const loan *lent)
{
    Wire__TransportItem item = WIRE__TRANSPORT_ITEM__INIT;
    item.id = lent->item->handle.id;
    item.generation = lent->item->handle.generation;
    if (!peer_is_lost(lent->borrower))
        peer_send(lent->borrower, WIRE_MESSAGE(RECALL, recall, &item), NULL);
}

static covey_status loan_get(lendable *item, peer *borrower, loan **found)
{
    loan *lent = map_get(&borrower->loans, item_key(item));
    if (!lent) {
        if (!(lent = malloc(sizeof *lent)))
            return fail_no_memory();
        *lent = (loan){.item = item, .borrower = borrower};
        if (map_put(&borrower->loans, item_key(item), lent) != COVEY_OK) {
            free(lent);
            return fail_no_memory();
        }
        list_append(&item->loans, &lent->node);
    }
    *found = lent;
    return COVEY_OK;
}

static void keys_withdraw(loan *lent, int backend)
{
    if (!(lent->backends >> backend & 1))
        return;
    lent->backends &= ~(1U << backend);
    const peer_link *link = lent->borrower->links[backend];
    if (!link->table->keys_withdraw)
        return;
    transport_unlock(lent->item->transport);
    link->table->keys_withdraw(link->object, lent->exported[backend]);
    transport_lock(lent->item->transport);
}

static void loan_end(loan *lent)
{
    covey_transport *transport = lent->item->transport;
    for (int i = 0; i < MOST_BACKENDS; i++)
        keys_withdraw(lent, i);
    list_remove(&lent->node);
    (void)map_remove(&lent->borrower->loans, item_key(lent->item));
    step_schedule(transport, &lent->item->anchor.step);
    step_schedule(transport, &lent->borrower->anchor.step);
    free(lent);
}

/* The backends through which the borrower can reach the item's memory. */
static uint32_t loan_backends(const loan *lent)
{
    const loan *of_buffer = map_get(&lent->borrower->loans, lent->item->handle.id);
    return of_buffer ? of_buffer->backends : 0;
}

static bool loan_can_be_cut(const loan *lent)
{
    for (int i = 0; i < MOST_BACKENDS; i++)
        if ((loan_backends(lent) >> i & 1) && !link_has_lanes(lent->borrower->links[i]))
            return lent->borrower->harmless;
    return true;
}

void loans_reclaim(peer *borrower)
{
    /* The table changes as loans end, but a lost peer gets no new ones. */
    list_node ending;
    list_init(&ending);
    MAP_FOR_EACH (entry, &borrower->loans) {
        loan *lent = entry->value;
        if (!loan_can_be_cut(lent))
            continue;
        lent->item->busy++;
        list_remove(&lent->node);
        list_append(&ending, &lent->node);
    }
    for (list_node *node; (node = list_shift(&ending));) {
        loan *lent = CONTAINER_OF(node, loan, node);
        lendable *item = lent->item;
        loan_end(lent);
        lendable_unbusy(item);
    }
}

void loans_abandon(peer *borrower)
{
    bool any = false;
    MAP_FOR_EACH (entry, &borrower->loans) {
        loan *lent = entry->value;
        lent->item->abandoned |= !loan_can_be_cut(lent);
        any |= lent->item->abandoned;
    }
    if (any)
        log_write(COVEY_LOG_WARNING, "%s is stalled, so the memory lent to it is never released",
                  borrower->name);
    if (borrower->loans.count)
        peer_mark_harmless(borrower);
}

/* ---- Peers' messages ---- */

covey_status lendable_find(const peer *asker, uint64_t id, uint64_t generation, lendable **found)
{
    lendable *item = map_get(&asker->transport->lendables, key_of(id, generation));
    if (!item || anchor_closed(&item->anchor) || item->handle.id != id ||
        item->handle.generation != generation)
        return fail(COVEY_STALE, "the handle is stale: %s",
                    generation == BUFFER_GENERATION ? "its buffer was dropped"
                                                    : "its grant was revoked");
    if (!is_buffer(item) && CONTAINER_OF(item, covey_grant, base)->peer != asker->pair.peer)
        return fail(COVEY_DENIED, "the grant was lent to another peer");
    *found = item;
    return COVEY_OK;
}

/* Without the lock. */
static covey_status keys_export(covey_buffer *buffer, const peer_link *link, covey_parcel *keys,
                                void **exported)
{
    if (!link->table->keys_export)
        return COVEY_OK;
    return link->table->keys_export(link->object, &buffer->memory,
                                    buffer->regions[link->backend].object, keys, exported);
}

static covey_status buffer_lend(covey_buffer *buffer, peer_link *link, covey_parcel *keys)
{
    covey_transport *transport = buffer->base.transport;
    loan *lent;
    COVEY_TRY(loan_get(&buffer->base, link->remote, &lent));
    if (!buffer->memory.bytes)
        return COVEY_OK;
    if (lent->backends >> link->backend & 1)
        return fail(COVEY_INVALID, "its keys were given already");
    COVEY_TRY(region_open_now(buffer, link->backend));
    kept_error refusal = {0};
    void *exported = NULL;
    transport_unlock(transport);
    kept_catch(&refusal, keys_export(buffer, link, keys, &exported));
    transport_lock(transport);
    if (refusal.status == COVEY_OK) {
        lent->backends |= 1U << link->backend;
        lent->exported[link->backend] = exported;
    }
    return kept_hand_over(&refusal);
}

void loan_on_attach(inbound *in)
{
    const Wire__TransportItem *ask = in->message->attach;
    int backend = backend_find(in->from->transport, ask->backend);
    peer_link *link = backend == NO_BACKEND ? NULL : in->from->links[backend];
    Wire__TransportKeys answer = WIRE__TRANSPORT_KEYS__INIT;
    answer.id = ask->id;
    answer.backend = ask->backend;
    covey_parcel keys = {0};
    lendable *item = NULL;
    answer.status = lendable_find(in->from, ask->id, BUFFER_GENERATION, &item);
    if (answer.status == COVEY_OK && (!link || link->state != LINK_OPEN))
        answer.status = link && link->state == LINK_REFUSED
                            ? kept_raise(&link->refusal)
                            : fail(COVEY_UNAVAILABLE, "the backend is not open");
    if (answer.status == COVEY_OK) {
        covey_buffer *buffer = CONTAINER_OF(item, covey_buffer, base);
        answer.bytes = item->handle.bytes;
        answer.access = buffer_own_access(buffer);
        answer.device = item->handle.device;
        answer.misalignment = (uintptr_t)buffer->memory.data % sizeof(uint64_t);
        answer.status = buffer_lend(buffer, link, &keys);
    }
    if (answer.status == COVEY_OK)
        answer.parcel = (ProtobufCBinaryData){keys.length, (uint8_t *)keys.bytes};
    else
        answer.why = (char *)error_for(answer.status);
    if (!peer_is_lost(in->from))
        peer_send(in->from, WIRE_MESSAGE(KEYS, keys, &answer),
                  answer.status == COVEY_OK ? &keys : NULL);
    parcel_clear(&keys);
}

void loan_on_declined(inbound *in)
{
    int backend = backend_find(in->from->transport, in->message->declined->backend);
    loan *lent = map_get(&in->from->loans, in->message->declined->id);
    if (lent && backend != NO_BACKEND)
        keys_withdraw(lent, backend);
}

void loan_on_ask_permit(inbound *in)
{
    const Wire__TransportItem *ask = in->message->ask_permit;
    Wire__TransportPermit answer = WIRE__TRANSPORT_PERMIT__INIT;
    answer.generation = ask->generation;
    lendable *item = NULL;
    loan *lent;
    answer.status = ask->generation == BUFFER_GENERATION
                        ? fail(COVEY_INVALID, "that is no grant")
                        : lendable_find(in->from, ask->id, ask->generation, &item);
    if (answer.status == COVEY_OK)
        answer.status = loan_get(item, in->from, &lent);
    if (answer.status == COVEY_OK) {
        const covey_grant *grant = CONTAINER_OF(item, covey_grant, base);
        answer.access = item->handle.access;
        answer.spans = (uint64_t *)grant->spans.spans;
        answer.n_spans = 2 * grant->spans.count;
    } else {
        answer.why = (char *)covey_error();
    }
    peer_send(in->from, WIRE_MESSAGE(PERMIT, permit, &answer), NULL);
}

void loan_on_returned(inbound *in)
{
    const Wire__TransportItem *item = in->message->returned;
    loan *lent = map_get(&in->from->loans, key_of(item->id, item->generation));
    if (!lent)
        return;
    if (peer_is_lost(in->from))
        links_cut(in->from);
    loan_end(lent);
}

/* ---- Closing ---- */

static void lendable_step(step *work)
{
    lendable *item = CONTAINER_OF(work, lendable, anchor.step);
    if (!anchor_free(&item->anchor) || item->busy || !list_empty(&item->loans) || !item->finish)
        return;
    void (*finish)(lendable *) = item->finish;
    item->finish = NULL;
    (void)map_remove(&item->transport->lendables, item_key(item));
    finish(item);
}

covey_status lendable_add(lendable *item, covey_transport *transport, bool is_grant)
{
    COVEY_TRY(transport_check_open(transport));
    item->transport = transport;
    if (is_grant) {
        item->handle.generation = ++transport->serial;
    } else {
        item->handle.id = ++transport->serial;
        item->handle.generation = BUFFER_GENERATION;
    }
    anchor_init(&item->anchor, lendable_step);
    list_init(&item->loans);
    COVEY_TRY(map_put(&transport->lendables, item_key(item), item));
    transport->lendable_count++;
    return COVEY_OK;
}

void lendable_unbusy(lendable *item)
{
    if (--item->busy == 0 && anchor_closed(&item->anchor))
        step_schedule(item->transport, &item->anchor.step);
}

void lendable_close(lendable *item)
{
    if (anchor_closed(&item->anchor))
        return;
    kept_set(&item->anchor.closed, COVEY_STALE, "the local buffer was dropped");
    LIST_FOR_EACH (node, &item->loans) {
        recall_send(CONTAINER_OF(node, loan, node));
    }
    anchor_changed(item->transport, &item->anchor);
}

void lendables_close(covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->lendables) {
        lendable_close(entry->value);
    }
}

static void closing_end(lendable *item)
{
    if (item->closing)
        operation_end(&item->closing->op);
    item->closing = NULL;
}

void lendable_finished(lendable *item)
{
    if (item->closing && item->abandoned)
        kept_set(&item->closing->op.result, COVEY_STOPPED,
                 "the transport was destroyed while a stalled peer held the memory");
    closing_end(item);
    step_cancel(&item->anchor.step);
    item->transport->lendable_count--;
}

/*
 * The recall went out before the lanes close, so a peer that wakes reads it before it can open them
 * again.
 */
static void loan_cut(loan *lent)
{
    peer *borrower = lent->borrower;
    for (int i = 0; i < MOST_BACKENDS; i++)
        if (loan_backends(lent) >> i & 1)
            link_cut(borrower->links[i]);
    loan_end(lent);
}

static void cut_on_setup(work_item *work)
{
    closing *late = CONTAINER_OF(work, closing, cutting);
    lendable *item = late->item;
    covey_transport *transport = item->transport;
    transport_lock(transport);
    const loan *stalled = NULL;
    size_t stalled_count = 0;
    LIST_FOR_EACH (node, &item->loans) {
        loan *lent = CONTAINER_OF(node, loan, node);
        if (loan_can_be_cut(lent)) {
            loan_cut(lent);
        } else {
            stalled = lent;
            stalled_count++;
        }
    }
    if (stalled) {
        kept_set(&late->op.result, COVEY_DEADLINE,
                 "cannot %s: %s%s has not let go of the memory; resume or kill it",
                 is_buffer(item) ? "drop the buffer" : "revoke the grant", stalled->borrower->name,
                 stalled_count > 1 ? ", among others," : "");
        closing_end(item);
    }
    lendable_unbusy(item);
    transport_unlock(transport);
}

static void closing_abort(operation *op, covey_status status)
{
    closing *late = CONTAINER_OF(op, closing, op);
    if (status != COVEY_DEADLINE || list_empty(&late->item->loans) || late->cutting.run)
        return;
    late->item->busy++;
    work_post(&op->transport->setup, &late->cutting, cut_on_setup);
}

static const operation_kind closing_kind = {.future = {OPERATION_FUTURE}, .abort = closing_abort};

covey_future *lendable_close_within(lendable *item, covey_duration timeout)
{
    covey_transport *transport = item->transport;
    closing *made = calloc(1, sizeof *made);
    transport_lock(transport);
    bool again = anchor_closed(&item->anchor);
    if (made && !again) {
        made->item = item;
        item->closing = made;
        operation_begin(&made->op, transport, &closing_kind, timeout ? timeout : transport->lease);
    }
    lendable_close(item);
    transport_unlock(transport);
    if (made && !again)
        return &made->op.future;
    free(made);
    return future_ended(again ? fail(COVEY_INVALID, "it is being given up already")
                              : fail_no_memory());
}
