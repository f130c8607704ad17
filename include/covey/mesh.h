/*
 * Meshes: hosts hold procs, and procs hold actors. A `covey_mesh` is a view of one of the three,
 * with named dimensions and ranks numbered from 0 in row-major order.
 *
 * Every handle belongs to an actor, which owns whatever is spawned through it. A handle from a
 * spawn is freed when that actor ends (the root's, with the runtime), unless released sooner. The
 * caller releases a slice, and any other handle that it makes from a handle or a message.
 *
 * Every function may be called from any thread, and none blocks. Each copies what it is given, and
 * the caller releases the futures. A `timeout` of 0 is COVEY_CALL_TIMEOUT.
 */
#ifndef COVEY_MESH_H
#define COVEY_MESH_H

#include <covey/actor.h>

#ifdef __cplusplus
extern "C" {
#endif

/** A mesh whose ranks are procs. */
typedef covey_mesh covey_procs;

/**
 * The job's hosts, with the dimension "hosts"; in a proc, its own host. Lent until `ctx` ends, so
 * releasing it does nothing. NULL before the join or without memory, which a spawn then refuses.
 */
COVEY_API covey_mesh *covey_hosts(covey_ctx *ctx);

/**
 * Ends once `count` hosts have joined the job; ask covey_hosts() again to see them. Like a monitor
 * it has no deadline: to give up, use covey_wait_for() and then cancel it.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_hosts_wait(covey_ctx *ctx, size_t count);

/** The hosts that are not lost, in the same order. The caller releases the handle. */
COVEY_API covey_status covey_hosts_live(covey_ctx *ctx, covey_mesh **hosts);

/**
 * Whether this host, or the one that this proc or actor is on, is lost or about to leave. The
 * controller knows of every such host; another process, of those that have failed its own meshes.
 */
COVEY_API bool covey_mesh_host_lost(const covey_mesh *mesh, size_t rank);

/** Frees the handle. Its ranks go on until they are stopped or their owner ends. Accepts NULL. */
COVEY_API void covey_mesh_release(covey_mesh *mesh);

/* ---- Spawning. Pass NULL for the new mesh if you need no handle to it. ---- */

typedef struct covey_procs_options {
    size_t size;
    const char *const *command; /**< Program and arguments, ending in NULL. Default: this one's. */
    const char *const *env;     /**< NAME=VALUE additions, ending in NULL. */
    uint32_t gpus;              /**< Each proc sees only this many GPUs, its own. Default: all. */
    uint32_t cpus;              /**< Each proc runs on this many CPUs, its own. Default: all. */
    bool numa;                  /**< Spread the procs over NUMA nodes, each bound to its own. */
} covey_procs_options;

/**
 * Starts procs on each host, in the shape `per_host`, such as "gpus=8". The mesh is usable at once;
 * a failure to start arrives through the first call or through supervision. A command need not use
 * Covey: it finds RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE and GROUP_RANK in its environment.
 * On every host, procs get this process's environment, umask, limits and working directory.
 */
COVEY_API covey_status covey_procs_spawn(const covey_mesh *hosts, const char *per_host,
                                         const covey_procs_options *options, covey_procs **procs);

typedef struct covey_mesh_options {
    size_t size;
    const ProtobufCMessage *init; /**< For each rank's init, and again at each respawn. */
    uint64_t mailbox_bytes;       /**< Default: COVEY_MAILBOX_BYTES. */

    /** How often a failed rank is respawned before its owner hears of a failure. Default: never. */
    uint32_t restarts;
    /** The wait before a first restart, doubled for each of the next six. Default: 100 ms. */
    covey_duration backoff;
    /** The dimensions, such as "gpus", along which ranks restart together, in new procs. */
    const char *restart_group;
    /** `restarts` counts only those of this much time before the failure. Default: all. */
    covey_duration restart_window;
    /** The owner's failure hook also hears of each restart, with `restart` set in the failure. */
    bool report_restarts;
} covey_mesh_options;

/** Starts one actor on each proc, whose program must have listed `type`. Usable at once. */
COVEY_API covey_status covey_mesh_spawn(const covey_procs *procs, const covey_actor_type *type,
                                        const covey_mesh_options *options, covey_mesh **mesh);

/** The same by the type's name, for procs that run another program. */
COVEY_API covey_status covey_mesh_spawn_named(const covey_procs *procs, const char *type,
                                              const covey_mesh_options *options, covey_mesh **mesh);

/**
 * Replaces a rank's actor or proc with a new one; an actor's proc too, if that has died. The old
 * one is killed, and references to it fail. The mesh takes mail for the new one at once, which
 * starts when the old one has gone. If its host is lost, it moves to a spare: a host on which this
 * process has no running procs. With none, this gives COVEY_UNAVAILABLE. Only in the owner's
 * process.
 */
COVEY_API covey_status covey_mesh_respawn(const covey_mesh *mesh, size_t rank);

/** Ends when every rank's actor or proc has, with a result per rank as from covey_monitor(). */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_monitor(const covey_mesh *mesh);

/** Stops each actor or proc after its earlier mail; none is restarted. The future is a monitor's.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_stop(const covey_mesh *mesh);

/**
 * Ends procs ahead of their mail, but with COVEY_STOP_TIMEOUT to save: their actors are killed, so
 * cleanups run, and any other command gets SIGTERM. The future is a monitor's.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_terminate(const covey_procs *procs);

/** As covey_kill() for actors, and SIGKILL for procs. The future ends when all have gone. */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_kill(const covey_mesh *mesh);

/* ---- Shape ---- */

/** How many ranks it has; 0 for NULL. */
COVEY_API size_t covey_mesh_size(const covey_mesh *mesh);

/** The name of dimension `index`, lent, and its size; NULL past the last. `size` may be NULL. */
COVEY_API const char *covey_mesh_dimension(const covey_mesh *mesh, size_t index, size_t *size);

/** Where a rank is along one dimension of this view. */
COVEY_API covey_status covey_mesh_coordinate(const covey_mesh *mesh, size_t rank,
                                             const char *dimension, size_t *coordinate);

/**
 * Selects by "hosts=1" (which removes the dimension), "gpus=0:4" or "gpus=::2", with commas between
 * dimensions. "" gives a second handle to the same ranks.
 */
COVEY_API covey_status covey_mesh_slice(const covey_mesh *mesh, const char *selection,
                                        covey_mesh **slice);

/** Replaces a dimension by several, such as "dp=2,tp=4". */
COVEY_API covey_status covey_mesh_split(const covey_mesh *mesh, const char *dimension,
                                        const char *into, covey_mesh **split);

/** Replaces all dimensions by one. */
COVEY_API covey_status covey_mesh_flatten(const covey_mesh *mesh, const char *name,
                                          covey_mesh **flat);

/** Gives a dimension a new name. */
COVEY_API covey_status covey_mesh_rename(const covey_mesh *mesh, const char *dimension,
                                         const char *name, covey_mesh **renamed);

/** A rank's present actor, or proc's root; sends to it go direct. Past the end, it is all zero. */
COVEY_API covey_ref covey_mesh_ref(const covey_mesh *mesh, size_t rank);

/** Fills a `covey.Mesh` message, which then points into the handle. */
COVEY_API covey_status covey_mesh_to_message(const covey_mesh *mesh, Covey__Mesh *message);

/** A handle for `ctx` to the mesh in a message, which the caller releases. */
COVEY_API covey_status covey_mesh_from_message(covey_ctx *ctx, const Covey__Mesh *message,
                                               covey_mesh **mesh);

/**
 * The whole mesh that this actor was spawned in. Lent until `ctx` ends, so releasing it does
 * nothing. NULL, with covey_error() set, if the actor is in no mesh or memory has run out.
 *
 * Sends and calls through it or its slices reach each rank's present actor, also after a respawn or
 * a move. covey_mesh_ref() knows the ranks as they were when this actor was spawned, until this
 * process makes a handle from a newer `covey.Mesh`. So it may give an old reference for a sibling
 * that was respawned since, or together with this actor.
 */
COVEY_API covey_mesh *covey_own_mesh(covey_ctx *ctx);

/** This actor's place in the mesh that it was spawned in: rank 0 of 1 if there is none. */
COVEY_API size_t covey_rank(const covey_ctx *ctx);
COVEY_API size_t covey_rank_count(const covey_ctx *ctx);

/** How often this actor's rank has been restarted or respawned before it: 0 for the first. */
COVEY_API uint32_t covey_restart_count(const covey_ctx *ctx);

/** Where this actor is along one dimension of that mesh. */
COVEY_API covey_status covey_coordinate(const covey_ctx *ctx, const char *dimension,
                                        size_t *coordinate);

/* ---- Messages ---- */

/** Sends to every rank, or, with COVEY_FULL or another error, to none. */
COVEY_NODISCARD COVEY_API covey_status covey_mesh_send(covey_ctx *ctx, const covey_mesh *mesh,
                                                       const ProtobufCMessage *message);

/** Ends when a send or call that gave COVEY_FULL is worth trying again. */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_room(covey_ctx *ctx, const covey_mesh *mesh);

/** covey_send_when_room() for every rank, and in order with that. The handle may be released. */
COVEY_API COVEY_MUST_USE covey_future *
covey_mesh_send_when_room(covey_ctx *ctx, const covey_mesh *mesh, const ProtobufCMessage *message);

/**
 * Calls every rank. The future ends when each has a result, and fails if any of them did. To end it
 * at the first failure, pass it to covey_future_fail_fast().
 */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_call(covey_ctx *ctx, const covey_mesh *mesh,
                                                       const ProtobufCMessage *message,
                                                       covey_duration timeout);

/** Calls one rank. The future has one result. */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_call_one(covey_ctx *ctx, const covey_mesh *mesh,
                                                           size_t rank,
                                                           const ProtobufCMessage *message,
                                                           covey_duration timeout);

/** Calls the healthy rank that has the fewest of this process's mesh calls open. */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_choose(covey_ctx *ctx, const covey_mesh *mesh,
                                                         const ProtobufCMessage *message,
                                                         covey_duration timeout);

/**
 * Calls every rank and combines their `covey.Values` on the way back, into reply 0. They are
 * combined in pairs by rank, so the same replies give the same bits, whenever they arrive and on
 * whatever hosts. The first rank to fail ends the call, and the others are cancelled.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_reduce(covey_ctx *ctx, const covey_mesh *mesh,
                                                         const ProtobufCMessage *message,
                                                         covey_reduction reduction,
                                                         covey_duration timeout);

/**
 * Streams a mesh future's results in the order that they arrive: each call gives a future for one
 * more of them, whose covey_future_rank() says whose it is, and after the last, COVEY_STOPPED. A
 * rank's own COVEY_STOPPED comes as COVEY_FAILED. These futures cannot be cancelled; `call` can. If
 * that was refused whole, each fails with its cause, so take no more than covey_future_count().
 */
COVEY_API COVEY_MUST_USE covey_future *covey_mesh_next(covey_future *call);

#ifdef __cplusplus
}
#endif
#endif
