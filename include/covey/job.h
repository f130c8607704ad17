/* Runtimes and jobs: how a program becomes a controller or a proc, and meets other services. */
#ifndef COVEY_JOB_H
#define COVEY_JOB_H

#include <covey/actor.h>
#include <covey/transport.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The controller's program. It runs on the main thread, and may wait on futures. */
typedef covey_status covey_drive_fn(covey_ctx *ctx, int argc, char **argv);

/**
 * The whole of `main`: runs `drive` in the controller, and in a proc serves the actors that meshes
 * spawn there, whose types must be in `types` (a list ending in NULL). Whatever `main` does before
 * it is done again in every proc. It owns the process, and catches signals as covey_catch_signals()
 * says. On a failure that nobody handles, or a stop signal, it prints the cause once, gives the job
 * COVEY_STOP_TIMEOUT to save, and exits. Returns main's exit status.
 */
COVEY_API int covey_main(int argc, char **argv, covey_drive_fn *drive,
                         const covey_actor_type *const *types);

/**
 * Gives the root its failure hook, with `arg` as the state; call it before the first spawn, from
 * any thread. The hook runs on the root's own thread, not the controller's. It may wait on futures,
 * and later failures wait for it. One that it does not handle ends covey_main(), or else is logged
 * and ends covey_runtime_ended().
 */
COVEY_API covey_status covey_supervise(covey_ctx *root, covey_failure_fn *hook, void *arg);

/**
 * Hears of a signal, on a thread of its own and one at a time, and may wait on futures. After a
 * stop signal the job goes on until the hook returns, for COVEY_STOP_TIMEOUT at most. It may return
 * COVEY_PENDING to leave the end to the controller, within that same time. After SIGUSR1 or SIGUSR2
 * the job goes on, unless the hook returns an error.
 */
typedef covey_status covey_signal_fn(covey_ctx *root, void *arg, int signal);

/**
 * Sets the signal hook, which may be NULL, and has Covey catch each of these that the program has
 * left at its default action. covey_main() does that much itself.
 *
 * - SIGTERM, SIGINT and SIGHUP run the controller's hook, and then kill every actor and terminate
 *   every proc, so that cleanups run. covey_runtime_ended() gives COVEY_STOPPED. A second one ends
 *   the process at once.
 * - So does SIGPIPE in the controller, as under `| head`, but it never counts as a second one.
 * - SIGUSR1 and SIGUSR2 go to the hook, and from the controller to every proc.
 * - SIGTSTP (Ctrl-Z) to the controller suspends every proc too.
 *
 * After the join, from any thread. One runtime of a process can catch signals at a time.
 */
COVEY_API covey_status covey_catch_signals(covey_ctx *root, covey_signal_fn *hook, void *arg);

/* ---- For programs that own main ---- */

typedef struct covey_runtime covey_runtime;

typedef struct covey_runtime_options {
    size_t size;
    const covey_actor_type *const *types; /**< What meshes may spawn here; ends in NULL. Copied. */
    uint32_t workers;                     /**< Default: COVEY_WORKERS. */

    /**
     * Gives a type that is not in `types`, when a mesh spawns it here; NULL if there is none. This
     * runs on Covey's own threads, so it must be brief and must not call Covey.
     */
    const covey_actor_type *(*find_type)(void *arg, const char *name);
    void *find_type_arg;
} covey_runtime_options;

/**
 * The caller owns it. Until it joins a job it has local actors, and no sockets unless
 * covey_transport_of() is called. Any thread.
 */
COVEY_API covey_status covey_runtime_create(const covey_runtime_options *options,
                                            covey_runtime **runtime);

/**
 * Stops everything that the root owns, and waits for it. From a handler or a hook it only logs an
 * error. Accepts NULL.
 */
COVEY_API void covey_runtime_destroy(covey_runtime *runtime);

/** The root actor, which any thread may send, call and spawn as. Lent until the destroy. */
COVEY_API covey_ctx *covey_runtime_root(covey_runtime *runtime);

/** Both apply to a controller that `covey run` did not start. */
typedef struct covey_join_options {
    size_t size;
    const char *address;     /**< Where other hosts reach this job. Default: COVEY_ADDRESS. */
    const char *secret_file; /**< Default: COVEY_SECRET_FILE, or else a random secret. */
} covey_join_options;

/**
 * Joins the job that started this process, or starts one on this host. Call it once, before any
 * spawn or covey_transport_of(), and while no other thread uses the runtime. A proc then waits for
 * covey_runtime_ended() and destroys the runtime. `is_proc` may be NULL.
 */
COVEY_API covey_status covey_runtime_join(covey_runtime *runtime, const covey_join_options *options,
                                          bool *is_proc);

/**
 * Fails with the first failure that nobody handles; the other actors go on until the runtime is
 * destroyed. Otherwise it ends when the root has: in a proc, when the job has stopped it or is
 * lost. The future may outlive the destroy, and then also tells of a failure while stopping. Any
 * thread.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_runtime_ended(covey_runtime *runtime);

/* ---- Tensors. Any thread. ---- */

/**
 * The process's transport, made at first use and lent until the runtime ends. Buffers, grants and
 * sets that an actor other than the root makes on it are dropped if that actor fails or is killed.
 * A clean stop leaves them to the program: drop them in the actor's cleanup.
 *
 * A runtime that has joined no job, as in a unit test, gets one that listens on loopback with a
 * random secret. It can then no longer join.
 */
COVEY_API covey_status covey_transport_of(covey_ctx *ctx, covey_transport **transport);

/** From now until it ends, this actor gets a `covey.Written` for each notification of `tag`. */
COVEY_API covey_status covey_receive_writes(covey_ctx *ctx, uint64_t tag);

/*
 * ---- Services: jobs started apart, with the same secret file ----
 *
 * Any thread. The caller releases the futures, and a `timeout` of 0 is COVEY_CALL_TIMEOUT.
 */

/** Also accepts connections at "host:port". `port`, which may be NULL, gets the port in use. */
COVEY_API covey_status covey_listen(covey_ctx *ctx, const char *address, uint16_t *port);

/** Gives an actor a name in this process, in place of any that had it. */
COVEY_API covey_status covey_publish(covey_ctx *ctx, const char *name, covey_ref actor);

/**
 * Waits for a service to listen at `address`, whose name is looked up before this returns. The
 * reply is a `covey.Ref` to its root. Its death ends calls and monitors, and fails nobody.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_connect(covey_ctx *ctx, const char *address,
                                                     covey_duration timeout);

/** Waits for the process of `service` to publish `name`. The reply is a `covey.Ref`. */
COVEY_API COVEY_MUST_USE covey_future *covey_lookup(covey_ctx *ctx, covey_ref service,
                                                    const char *name, covey_duration timeout);

#ifdef __cplusplus
}
#endif
#endif
