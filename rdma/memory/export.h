/*
 * The owner's side: buffers and grants are *exportable*, and an *export* records that one peer has
 * one.
 *
 * Closing an exportable invalidates its exports. Each ends when the peer returns it, when the
 * peer's lanes are cut (if every backend that it has keys for has lanes), or when the peer is
 * fenced. Exports end only on the setup thread, behind any lane that the peer closed before it
 * answered.
 */
#pragma once

#include "rdma/memory/import.h"

/* The transport's state for this layer. */
typedef struct exportable_table {
    id_map by_key;  /* by a buffer's id, or a grant's generation */
    id_map tensors; /* the buffers of covey_tensor_register(), by the tensor's address */
    size_t count;   /* those in `by_key`, and those whose memory is being released */
} exportable_table;

typedef struct exportable exportable;

/* The first member of a covey_buffer and of a covey_grant. */
struct exportable {
    covey_transport *transport;
    resource owned;
    _Atomic size_t references; /* to the struct only, which plans and owners keep beyond the drop */
    covey_handle handle;
    dependency dependency;
    list_node exports;
    size_t holds;   /* jobs that use its memory */
    bool abandoned; /* a stalled peer may still touch it, and the transport cannot wait */
    struct drop_op *drop;
    void (*finish)(exportable *item); /* nothing uses it any more; calls exportable_finished() */
};

/* Enters it under a new number: a buffer's id, or a grant's generation. */
covey_status exportable_add(exportable *item, covey_transport *transport, bool is_grant);

/* The open buffer or grant that a peer names. */
covey_status exportable_find(const peer *asker, uint64_t id, uint64_t generation,
                             exportable **found);

void exportable_unhold(exportable *item);

/* Starts closing. Does nothing a second time. */
void exportable_close(exportable *item);

/* Its `drop` is exportable_close() with a future, which fails if an export outlasts the timeout. */
extern const resource_kind exportable_kind;

/* These need no lock. */
void exportable_retain(exportable *item);
void exportable_release(exportable *item);

/* Ends that future. The caller may then free the item. */
void exportable_finished(exportable *item);

void exportables_close(covey_transport *transport);

/* On the setup thread: ends those exports of a lost peer, whose lanes are cut, that can be ended.
 */
void exports_reclaim(peer *importer);

/* Gives up waiting for a lost peer. */
void exports_abandon(peer *importer);

inbound_fn export_on_attach, export_on_declined, export_on_ask_grant, export_on_invalidate_ack;
