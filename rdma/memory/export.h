/*
 * The owner's side of memory. A buffer or a grant is an *exportable*, and an *export* records that
 * one peer has been given its keys or spans. import.h is the other side.
 *
 * One drop, or one revoke, goes like this:
 *
 *   1. covey_buffer_drop() reaches exportable_close(). From now on, a peer that asks for the
 *      buffer gets COVEY_STALE. Each peer that has an export is sent `invalidate`, and the local
 *      paths that use the buffer break (engine/dependency.h), which fails their transfers.
 *   2. At each such peer, import_on_invalidate() breaks the paths that use its remote_buffer. When
 *      their batches have come back and their pins are gone, it releases the keys, and only then
 *      sends `invalidate_ack`.
 *   3. export_on_invalidate_ack() withdraws the keys and ends the export. That runs on the setup
 *      thread, so it follows the closing of any lane that the peer closed before it answered.
 *   4. When no export, path or hold is left, exportable_step() calls `finish`. For a buffer,
 *      free_on_cleanup() deregisters the memory and frees or releases it. Then the future ends.
 *
 * If a peer has not answered by the drop's deadline, drop_overdue_on_setup() closes the lanes to
 * it, which ends its access and so its export. A backend without lanes, such as shm, cannot be cut.
 * The drop then fails with COVEY_DEADLINE, and the memory stays until the peer answers or is
 * *fenced*: it has said `drained`, or has exited. A lost peer's exports end by the same rule, or
 * when the backend's `link_abort` has ended its access.
 *
 * tests/model/drop.pml checks this protocol.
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
    resource owned; /* plans and owners keep references beyond the drop */
    covey_handle handle;
    dependency dependency;
    _Atomic bool is_closed; /* as `dependency` is; for copies that do without the lock */
    list_node exports;
    size_t holds;   /* work items and GPU jobs that use its memory */
    bool abandoned; /* the transport was destroyed while a stalled peer could still touch it */
    struct drop_op *drop;
    void (*finish)(exportable *item); /* nothing uses it any more; calls exportable_finished() */
};

/* Enters it under a new number: a buffer's id, or a grant's generation. */
covey_status exportable_add(exportable *item, covey_transport *transport, bool is_grant);

/* The open buffer or grant that a peer names. */
covey_status exportable_find(const peer *asker, uint64_t id, uint64_t generation,
                             exportable **found);

void exportable_unhold(exportable *item);

/* Step 1 above. Does nothing a second time. */
void exportable_close(exportable *item);

/* Its `drop` is exportable_close() with a future, which fails if an export outlasts the timeout. */
extern const resource_kind exportable_kind;

/* Ends the drop's future. `finish` calls this once the memory has been released. */
void exportable_finished(exportable *item);

void exportables_close(covey_transport *transport);

/* On the setup thread, after links_cut(): ends the exports that a lost peer can no longer use. */
void exports_reclaim(peer *importer);

/*
 * For a transport's destruction: stops waiting for a lost peer, and leaks what it can still touch.
 */
void exports_abandon(peer *importer);

inbound_fn export_on_attach, export_on_declined, export_on_ask_grant, export_on_invalidate_ack;
