/*
 * A *shortcut* lets a thread repeat a small write or read without the transport's lock, and without
 * malloc(). It keeps the path of an ordinary transfer, in the shard of the thread that started it.
 * The next transfer between those buffers finds it under that shard's lock, and goes one of two
 * ways:
 *
 *   - Up to TINY_BYTES of mapped memory are copied at once, under the shard's lock. Such a shortcut
 *     serves any local buffer.
 *   - Anything else is a *fast transfer*: a transfer and its one batch, made as the ordinary steps
 *     would have left them, but listed only in the shard. It takes a place on a lane that is
 *     up, and its thread submits it. If the backend reports success, it ends there.
 *
 * Whatever else befalls a fast transfer, it is first *adopted*: entered in the transport's lists
 * and counts, under both locks. From then on it is an ordinary transfer, so failures, retries,
 * deadlines and cancels have no code of their own here. Two rules make that sound:
 *
 *   - A shortcut is a user of its path, so no buffer, keys or connection go before it has. When the
 *     path breaks, it leaves its shard and has its fast transfers adopted before it lets go.
 *   - A lane stops being up, and the link's fast transfers are adopted, before it is closed. The
 *     link stops being `fast` likewise, before any batch must wait for room or an abandoned write.
 *
 * tests/model/shortcut.pml checks this.
 */
#pragma once

#include "rdma/transfer/transfer.h"

#define TINY_BYTES 8192

/*
 * `required` is the backend that the caller named, or NO_BACKEND.
 * `access` and `required` are apart: GCC would load them as one word, and stall on their stores.
 */
typedef struct {
    covey_access access;
    covey_peer owner;
    uint64_t id, generation;
    const covey_buffer *local; /* NULL for a copy to or from mapped memory */
    int required;
} shortcut_key;

/* All but the last three fields are constant, or under the transport's lock. */
typedef struct shortcut {
    shortcut_key key;
    covey_plan *plan;
    transfer_path *path;
    path_user user;
    list_node listed; /* in the transport's, until it is unwanted */
    transport_shard *shard;
    int backend_count; /* when the path was chosen; a backend that is added may be better */
    uint64_t remote_bytes;
    const span_set *spans; /* NULL unless it goes through a grant */
    char *mapped;

    /* Under the shard's lock. */
    uint64_t bytes;   /* moved, and not yet added to the link's count */
    unsigned pollers; /* threads that poll its link, and so keep it */
    bool retired;
} shortcut;

/* ---- shortcut.c ---- */

/* The transfer's one path is ready: keeps it for the thread that started the transfer. */
void shortcut_add(const struct transfer *transfer);

/*
 * Without the lock, for a small range of host memory whose local end has been checked. NULL leaves
 * it to an ordinary transfer, which also reports any error.
 */
covey_future *shortcut_move(const covey_range *range, covey_access access, int required,
                            covey_duration timeout);

/* Adds the bytes that shortcuts have moved to their links' counts. */
void shortcuts_count(covey_transport *transport);

/* ---- fast_transfer.c ---- */

/* Under the shard's lock only. NULL if no lane has room, or memory has run out. */
struct transfer *fast_transfer_begin(shortcut *way, const covey_range *range,
                                     covey_duration timeout);

/* Follows that, under no lock. */
void fast_transfer_submit(struct transfer *transfer);

/* Makes it an ordinary transfer, if it is a fast one. False if it has ended as a fast one. */
bool fast_transfer_adopt(struct transfer *transfer);

/* Adopts those of a shortcut; of a link; or all. */
void fast_transfers_adopt_shortcut(const shortcut *way);
void fast_transfers_adopt_link(peer_link *link);
void fast_transfers_adopt_all(covey_transport *transport);

/*
 * Without the lock, around polling for a fast transfer. The first keeps its shortcut, and so its
 * link; it gives NULL if the transfer is fast no longer, or its backend is not polled.
 */
shortcut *fast_transfer_poll_begin(struct transfer *transfer);
void fast_transfer_poll_end(shortcut *way);
