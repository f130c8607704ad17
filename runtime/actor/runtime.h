/* One runtime: its actors, its pool and its loop, and the places where the layers above plug in. */
#pragma once

#include "actor/mesh_actor_table.h"
#include "actor/request.h"
#include "actor/scheduler.h"
#include "base/random.h"

/* Answers a request, on whatever thread it came by; see request_deliver(). */
typedef covey_status service_fn(covey_runtime *runtime, request *asked);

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
    size_t message_bytes, mailbox_bytes, most_calls;
    covey_duration lease, call_timeout;
    const covey_actor_type **types; /* ends in NULL */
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

    scheduler pool;

    _Alignas(64) _Atomic size_t references;
    small_lock calls_lock;
    list_node calls; /* covey_token.open */
    size_t call_count;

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

/* A reference keeps only the memory: futures, tokens and handles may outlive the destroy. */
static inline covey_runtime *runtime_retain(covey_runtime *runtime)
{
    atomic_fetch_add_explicit(&runtime->references, 1, memory_order_relaxed);
    return runtime;
}

void runtime_release(covey_runtime *runtime);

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

/* Counts a call towards COVEY_OPEN_CALLS, and lists it if `node` is not NULL. */
covey_status runtime_count_call(covey_runtime *runtime, list_node *node);
void runtime_uncount_call(covey_runtime *runtime, list_node *node);
