/* One runtime: its actors, its pool and its loop, and the places where the layers above plug in. */
#pragma once

#include "actor/mesh_actor_table.h"
#include "actor/open_calls.h"
#include "actor/pause.h"
#include "actor/request.h"
#include "actor/scheduler.h"
#include "base/random.h"

/* Answers a request, on whatever thread it came by; see request_deliver(). */
typedef covey_status service_fn(covey_runtime *runtime, request *req);

/* Told, on the thread concerned, of each span that has just ended. */
typedef struct {
    void (*handler)(covey_ctx *actor, const char *name, int64_t began);
    void (*call)(covey_runtime *runtime, const char *type, int64_t began, covey_status status);
} tracer;

struct covey_runtime {
    /* Fixed once the runtime has joined a job. */
    covey_ref self; /* the root's reference */
    covey_ctx *root;
    covey_future *ended;   /* when the root has */
    covey_future *outcome; /* the same, or sooner with the first failure that nobody handles */
    event_loop *loop;
    size_t message_bytes, mailbox_bytes;
    covey_duration lease, call_timeout;
    const covey_actor_type **types; /* ends in NULL */
    const covey_actor_type *(*find_type)(void *arg, const char *name);
    void *find_type_arg;
    service_fn *remote;
    service_fn *services[OPERATION_TOTAL];
    struct network *network;
    struct local_job *job;
    const tracer *_Atomic tracer; /* once set, it stays */

    /* The job's part in the end: once the actors have gone, and when the memory goes. */
    void (*leave)(covey_runtime *runtime);
    void (*dispose)(covey_runtime *runtime);

    /* For a failure that reaches the root and is not handled; covey_error() describes it. */
    void (*unhandled)(void);

    /* Made on first use, with or without a job (actors/job/transport.c). */
    struct {
        pthread_mutex_t lock;
        covey_transport *instance;
        bool closed;
    } transport;

    scheduler pool;
    _Alignas(64) pause_table pauses;

    sharded_references references;
    open_call_table calls;

    _Alignas(64) small_lock threads_lock;
    list_node finished_threads;
    _Atomic uint32_t running_threads;
    _Atomic bool misused;     /* a "handler only" call has been refused */
    _Atomic bool lost_bounce; /* a sender could not be told of an undelivered message */
    small_lock hook_lock;
    covey_failure_fn *hook;
    void *hook_arg;
    void *allocation;
    mesh_actor_table mesh_actors;
    slot_table slots;
};

/*
 * A reference keeps only the memory: futures, tokens and handles may outlive the destroy. What is
 * made for each message takes its reference from this thread's shard, and remembers which that was.
 */
static inline covey_runtime *runtime_retain_in(covey_runtime *runtime, unsigned shard)
{
    references_take(&runtime->references, shard);
    return runtime;
}

void runtime_release_in(covey_runtime *runtime, unsigned shard);

static inline covey_runtime *runtime_retain(covey_runtime *runtime)
{
    return runtime_retain_in(runtime, 0);
}

static inline void runtime_release(covey_runtime *runtime)
{
    runtime_release_in(runtime, 0);
}

static inline covey_ref runtime_ref(const covey_runtime *runtime, uint64_t actor)
{
    covey_ref ref = runtime->self;
    ref.actor = actor;
    return ref;
}

static inline const tracer *runtime_tracer(covey_runtime *runtime)
{
    return atomic_load_explicit(&runtime->tracer, memory_order_acquire);
}
