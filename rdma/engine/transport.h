/*
 * The state that every layer of a transport shares, and the rules that they all keep.
 *
 * One lock guards everything. Functions in rdma/engine to rdma/transfer expect it held, unless they
 * say otherwise. It is never held across user code, a bulk copy, or a call to a backend that could
 * block. Only repeated small transfers do without it (transfer/shortcut.h).
 *
 * An object's state machine advances in its *step*, which nobody calls directly. Others may change
 * its state and schedule the step. transport_unlock() runs the steps one after another before it
 * releases the lock, so none is ever re-entered. What must run without the lock is *deferred* until
 * just after that, or posted to a thread:
 *
 *   setup      One thread, in order. Backends' set-up, and messages that must not overtake it.
 *   registrars, connectors
 *              Several threads each, for the set-up calls of a COVEY_BACKEND_SLOW_SETUP backend.
 *   cleanup    One thread. Releases, which may wait on a GPU and so must not hold up `setup`.
 *   copiers    Batches that are long copies, and batches that the loop would otherwise submit.
 *   callbacks  One thread. Calls to subscriptions and pins.
 *
 * The loop reads the control connections, and runs the timers.
 */
#pragma once

#include "base/future.h"
#include "base/kept_error.h"
#include "base/loop.h"
#include "base/map.h"
#include "base/pool.h"
#include "base/shard.h"
#include "base/status.h"
#include "base/work_queue.h"
#include "conn/dialer.h"
#include "rdma/engine/owner.h"

#include <covey/backend.h>

/*
 * Advances one object's state machine, under the lock. It must tolerate running with nothing to do.
 */
typedef struct step {
    list_node node;
    void (*run)(struct step *step);
} step;

/* One thread's share of transfer/shortcut.h. Its lock may be taken under the transport's. */
typedef struct {
    _Alignas(CACHE_LINE) small_lock lock;
    id_map shortcuts;
    list_node fast_transfers;
} transport_shard;

struct covey_transport {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a submit returned, a callback ended, or something was freed */
    list_node steps, deferred;
    bool closing;
    uint64_t serial;      /* the last number given to a buffer, grant, connection or request */
    list_node operations; /* every transport_op that has not ended */
    list_node shortcuts;  /* oldest first */
    size_t shortcut_count;

    /* Constant once the transport has started, so these need no lock. */
    _Alignas(CACHE_LINE) covey_peer id;
    net_address address;
    char *only_backend;
    covey_duration lease, transfer_timeout, spin;
    bool direct_only; /* COVEY_DIRECT=required */
    uint32_t note_window;
    uint64_t staging_bytes;

    event_loop *loop; /* stops when the transport is destroyed */
    work_queue setup, registrars, connectors, cleanup, copiers, callbacks;
    struct gpu_queue *gpu;

    owner_find_fn *owner_find; /* NULL outside a job, where the next two are unused */
    void *owner_arg;
    list_node dropped_resources;

    /* The state of the layers above. rdma/transport.c allocates it together with this struct. */
    struct peer_table *peers;             /* peer/peer.h */
    struct backend_registry *backends;    /* link/backends.h */
    struct exportable_table *exportables; /* memory/export.h */
    struct tag_table *tags;               /* transfer/tags.h */
    struct transfer_observer *observer;   /* transfer/transfer.h */

    sharded_references references; /* to this memory; futures and plans outlive the transport */
    transport_shard shards[SHARDS];
};

#define assert_on_setup(transport)                                                                 \
    assert(pthread_equal(pthread_self(), (transport)->setup.threads[0]))

/* These need no lock. They keep the memory, not the connections or the threads. */
covey_transport *transport_retain(covey_transport *transport);
void transport_release(covey_transport *transport);

/* The same for a reference that was taken from a shard; and for the creator's. */
void transport_release_in(covey_transport *transport, unsigned shard);
void transport_release_creator(covey_transport *transport);

/* Returns once each thread that held a shard's lock has dropped it. */
void transport_await_shards(covey_transport *transport);

static inline void transport_lock(covey_transport *transport)
{
    pthread_mutex_lock(&transport->lock);
}

/* Runs the steps, drops the lock, and runs what was deferred. May change covey_error(). */
void transport_unlock(covey_transport *transport);

/* Unlocks and returns `status`. The steps may change covey_error(), so this restores it. */
covey_status transport_unlock_with(covey_transport *transport, covey_status status);

/* Has this thread run `work` just after it drops the lock. */
void transport_defer(covey_transport *transport, work_item *work, void (*run)(work_item *work));

/* Fails once the transport is being destroyed. */
covey_status transport_check_open(const covey_transport *transport);

/* Needs no lock. Frees what covey_parcel_add() has filled, and closes its descriptors. */
void parcel_clear(covey_parcel *parcel);

static inline void step_init(step *work, void (*run)(step *work))
{
    list_init(&work->node);
    work->run = run;
}

static inline void step_schedule(covey_transport *transport, step *work)
{
    assert_locked(&transport->lock);
    if (list_empty(&work->node))
        list_append(&transport->steps, &work->node);
}

static inline void step_cancel(step *work)
{
    list_remove(&work->node);
}
