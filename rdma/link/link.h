/*
 * A link is one backend between two transports. Each end first sends the backend's *greeting*. A
 * backend that has a network then opens *lanes* as they are needed: connections or queue pairs,
 * which fail and are reopened one by one.
 *
 * A lane's *epoch* is odd while it is open and even while it is closed. An end raises the epoch
 * only after it has really closed or opened its side, and then tells the peer. So once `peer_epoch`
 * is above the epoch in which a batch was sent, no byte of that batch can still land, and it is
 * safe to send it again. Its failure may be reported as soon as this end has closed; later batches
 * then wait for the peer's end (`awaited_epoch`).
 *
 * Connecting a queue pair sends no packet, so it proves nothing about the fabric. If the backend
 * has a `probe`, each end sends one before it counts the lane as up. choice.h says which lanes are
 * opened, and for how long they are waited for.
 */
#pragma once

#include "rdma/link/backends.h"
#include "rdma/peer/peer.h"

typedef enum {
    LANE_CLOSED,
    LANE_WANTED, /* closed, and the setup thread is to open it */
    LANE_OPENING,
    LANE_UNPROVED, /* it was up when another failed, and the setup thread is to probe it again */
    LANE_PROBING,
    LANE_UP,     /* without a probe, the backend may still be connecting */
    LANE_BROKEN, /* the setup thread is to close it */
} link_lane_state;

/* The fields that are atomic are also read without the lock, by lane_take_fast(). */
typedef struct {
    _Atomic link_lane_state state;
    void *object;
    bool opened, connected; /* lane_open and lane_connect have succeeded */
    bool connecting;        /* lane_connect is with the `connectors` */
    bool peer_connected;
    bool has_worked; /* it has been up at some time */
    bool deliberate; /* its last close was an abort, a cut or a bad batch: no fault */
    uint64_t epoch, peer_epoch;
    uint64_t awaited_epoch; /* until `peer_epoch` reaches it, a write that was given up may land */
    _Atomic uint32_t batches; /* lane_reserve() raises it, also without the lock */
    uint32_t submitting;
    uint64_t bytes;           /* in flight */
    _Atomic unsigned faults;  /* since a batch last got through */
    _Atomic int64_t retry_at; /* after a fault the lane *rests* until then */
    int64_t failed_at;
    int64_t silent_since; /* when it began to connect, or to probe; 0 before that, and once up */
} link_lane;

typedef enum {
    LINK_GREETING,
    LINK_OPEN,
    LINK_REFUSED,
} link_state;

typedef struct peer_link {
    peer_view view; /* `view.pair` is what the backend is given */
    peer *remote;
    int backend;
    const covey_backend *table;
    link_state state;
    kept_error refusal;
    bool greeted, opened;
    void *object;
    covey_link_limits limits;
    link_lane *lanes;
    _Atomic bool fast;   /* see link_set_fast() */
    bool worked;         /* a lane has been up */
    bool aborted;        /* link_abort has returned */
    int64_t rests_until; /* see link_rest() */
    unsigned rests;
    loop_timer timer;                  /* see link_wake_at(); holds the peer while it runs */
    int64_t wake_at;                   /* of the timer, or 0 */
    kept_error last_fault, peer_fault; /* the latest of any lane: here, and at the peer */
    work_item update;
    bool update_due;

    /* For the layers above: transfer/batch.c, and memory/import.c for `wanted` and `asked`. */
    step pump;
    list_node small, bulk; /* peer transfers that have more to send */
    list_node failed;      /* batches that wait for their lane to close, or for a retry */
    list_node wanted;      /* imported_keys that wait for `asked` to fall */
    unsigned asked;        /* requests for keys that the peer has not answered */
    uint64_t bytes_written, bytes_read, lanes_opened;
} peer_link;

static inline bool link_has_lanes(const peer_link *link)
{
    return link->table->lane_open != NULL;
}

/* The link, which starts greeting if it is new. */
covey_status link_get(peer *remote, int backend, peer_link **found);

/* The link of the backend that a peer names, or NULL. */
peer_link *link_named(peer *remote, const char *name);

/* Wakes what waits for the link or for one of its lanes. */
void link_changed(peer_link *link);

/* Calls link_changed() at that instant, or earlier. */
void link_wake_at(peer_link *link, int64_t when);

/* Has the setup thread send the greeting, if it has not yet, and call lanes_update(). */
void link_post_update(peer_link *link);

/* Without the lock. */
void links_free(peer *remote);

/* ---- lane.c ---- */

/* Needs no lock. Takes a place for one batch, unless the lane has `depth` of them. */
static inline bool lane_reserve(link_lane *lane, uint32_t depth)
{
    for (uint32_t batches = lane->batches; batches < depth;) {
        if (atomic_compare_exchange_weak(&lane->batches, &batches, batches + 1))
            return true;
    }
    return false;
}

/*
 * Says whether the link's lanes may take batches without the lock (transfer/shortcut.h). If that
 * ends now, returns true once all such batches count as if they had been sent under the lock.
 */
bool link_set_fast(peer_link *link, bool fast);

/*
 * A write that was sent in `epoch` has been given up, and may land until the peer closes the lane.
 * Until then link_awaits_peer() holds back every batch to that peer.
 */
void lane_await_peer(peer_link *link, link_lane *lane, uint64_t epoch);

/*
 * Needs no lock. Whether a write that was given up could still land on top of a new one. All the
 * peer's links count, since a transfer whose lanes have failed goes on by another backend.
 */
static inline bool link_awaits_peer(const peer_link *link)
{
    return atomic_load_explicit(&link->remote->awaited_lanes, memory_order_relaxed) > 0;
}

/*
 * A fabric may carry probes and still lose data. So once a batch has failed on lane after lane, a
 * link that has probes *rests*: new paths avoid it if they can, although its lanes are up.
 */
void link_rest(peer_link *link);
bool link_rests(const peer_link *link);

/* Has the setup thread close the lane. `fault` is NULL for a deliberate close. */
void lane_break(peer_link *link, int index, const char *fault);

/*
 * Marks the lane's last close as deliberate: it causes no backoff, and uses up no batch's attempt.
 */
void lane_mark_deliberate(link_lane *lane);

/* Closes every open lane. On the setup thread, as is the next; they drop the lock meanwhile. */
void link_cut(peer_link *link);

/* The same for every link of a peer that is lost. A link without lanes is aborted, if it can be. */
void links_cut(peer *remote);

/* Closes, opens and probes the lanes that are due. On the setup thread; unlocks meanwhile. */
void lanes_update(peer_link *link);

inbound_fn link_on_greeting, link_on_lane;

/* Fails with `what`, and the latest faults that the two ends saw. */
covey_status lanes_fail(const peer_link *link, const char *what);
