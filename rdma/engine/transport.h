/*
 * The transport's own state, and the rules that every folder of rdma/ keeps.
 *
 * One lock guards everything, and functions here expect it held unless they say otherwise. It is
 * never held across a backend's entry (bar those that only compute), user code or a bulk copy.
 *
 * An object does not call into another's state machine. It schedules the other's *step*, and steps
 * run one after another just before the lock is dropped, so none is ever entered twice. What must
 * run without the lock is *deferred* to just after, or posted to a thread:
 *
 *   setup     one thread, in order: backends' set-up, and the messages that must not overtake it
 *   cleanup   one thread: releases, which may wait on a GPU and so must not hold up set-up
 *   copiers   batches that copy on the calling thread, and those that were cut on the loop
 *   callbacks one thread: subscriptions
 */
#pragma once

#include "base/future.h"
#include "base/kept_error.h"
#include "base/map.h"
#include "base/status.h"
#include "base/work_queue.h"
#include "conn/dialer.h"
#include "rdma/engine/owner.h"
#include "rdma/engine/services.h"
#include "rdma/peer/liveness_page.h"

#include <covey/backend.h>

#define MOST_BACKENDS 8
#define NO_BACKEND (-1)
#define MACHINE_TEXT_BYTES 96

typedef struct peer peer;

/* Idempotent work under the lock. */
typedef struct step {
    list_node node;
    void (*run)(struct step *step);
} step;

typedef struct {
    covey_backend table;
    covey_future *done; /* the result of every transfer that ends within its call */
    bool opened;        /* this and the rest belong to the setup thread */
    kept_error refusal;
    covey_parcel greeting;
    void *state;
} backend_slot;

struct covey_transport {
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a submit returned, a callback ended, or something was freed */
    list_node steps, deferred;
    _Atomic size_t references; /* to this memory; futures and plans outlive the transport */
    bool closing;

    covey_peer id;
    shared_secret secret;
    bool secret_given;
    bool of_job;
    net_address address;
    char machine[MACHINE_TEXT_BYTES];
    char *only_backend;
    covey_duration lease, transfer_timeout, spin;
    uint32_t note_window;
    uint64_t staging_bytes;

    event_loop *loop;
    net_listener *listener, *local_listener;
    loop_timer heartbeat;
    bool heartbeat_running;
    liveness_holder liveness;
    work_queue setup, cleanup, copiers, callbacks;
    struct gpu_queue *gpu;

    backend_slot backends[MOST_BACKENDS];
    _Atomic int backend_count; /* its store publishes the slot's table */

    id_map peers;       /* by id: the connection that new work uses */
    id_map connections; /* by serial: those and the ones that are leaving */
    id_map records;     /* by id: how to dial, and whether the last connection was lost */
    list_node lost_records;
    size_t lost_record_count;
    list_node pending_conns; /* on the loop only */
    id_map data_sockets;     /* on the loop only; by token */

    uint64_t serial; /* the last number given to a buffer, grant, connection or request */
    id_map exportables;
    id_map tensors;
    size_t exportable_count; /* with those being closed */
    id_map tags;
    list_node abandoned_tags; /* oldest first */
    size_t leftover_charge;   /* their leftovers, and the writers of which they lack some */
    list_node operations;
    transfer_observer_fn *observer;
    void *observer_arg;

    owner_find_fn *owner_find; /* NULL outside a job, where the next two are unused */
    void *owner_arg;
    list_node dropped_resources;
};

/* Without the lock. */
covey_transport *transport_retain(covey_transport *transport);
void transport_release(covey_transport *transport);

static inline void transport_lock(covey_transport *transport)
{
    pthread_mutex_lock(&transport->lock);
}

/* Runs the steps, drops the lock, and runs what was deferred. May change covey_error(). */
void transport_unlock(covey_transport *transport);

/* Unlocks and returns `status`, with this thread's message kept. */
covey_status transport_unlock_with(covey_transport *transport, covey_status status);

void transport_defer(covey_transport *transport, work_item *work, void (*run)(work_item *work));

/* Fails once the transport is being destroyed. */
covey_status transport_check_open(const covey_transport *transport);

static inline void step_init(step *work, void (*run)(step *work))
{
    list_init(&work->node);
    work->run = run;
}

static inline void step_schedule(covey_transport *transport, step *work)
{
    if (list_empty(&work->node))
        list_append(&transport->steps, &work->node);
}

static inline void step_cancel(step *work)
{
    list_remove(&work->node);
}
