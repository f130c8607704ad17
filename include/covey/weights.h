/*
 * Sets of tensors behind actors: buffer actors, and weight sync from trainers to generators.
 *
 * Every function may be called from any thread, with an actor's `ctx` or the root's, and none
 * blocks. What is spawned or opened here is a child of `ctx`, and ends with it.
 */
#ifndef COVEY_WEIGHTS_H
#define COVEY_WEIGHTS_H

#include <covey/actor.h>
#include <covey/tensors.h>
#include <covey/tensors.pb-c.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Buffer actors ---- */

/**
 * The static type of the actor that answers the requests of covey/tensors.proto. In a mesh it
 * starts from a `covey.LoadTensors`.
 */
COVEY_API const covey_actor_type *covey_buffer_actor_type(void);

/**
 * Starts a buffer actor with its own reference to `tensors`, a set of covey_transport_of(). Keep
 * yours to use the values, but do not change them during a transfer; a drop needs it given up.
 */
COVEY_API covey_status covey_buffer_actor_spawn(covey_ctx *ctx, covey_tensors *tensors,
                                                covey_ref *actor);

/* ---- Weight sync ---- */

/**
 * Starts the hub at which publishers and subscribers meet. No tensor byte passes through it. Send
 * them its reference, or name it with covey_publish() for other services.
 */
COVEY_API covey_status covey_weights_hub_spawn(covey_ctx *ctx, covey_ref *hub);

/**
 * Waits until every rank of `model` (NULL: the unnamed one) has a publisher. The reply is a
 * `covey.Tensors` with one block for each of their tensors: its name, dtype and whole shape. A
 * `timeout` of 0 is COVEY_WEIGHTS_TIMEOUT.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_weights_catalog(covey_ctx *ctx, covey_ref hub, const char *model, covey_duration timeout);

/** One rank's end: a publisher or a subscriber. It has one request open at a time. */
typedef struct covey_weights covey_weights;

/** Whether a subscriber that holds the version before gets only the elements that have changed. */
typedef int32_t covey_delta;

enum {
    COVEY_DELTA_AUTO = 0, /**< As the other end insists; otherwise only on `tcp` between hosts. */
    COVEY_DELTA_ALWAYS = 1,
    COVEY_DELTA_NEVER = 2,
};

/** Where covey_connect() and covey_lookup() find a hub, and so also its successor. */
typedef struct covey_hub_address {
    const char *address; /**< "host:port". */
    const char *name;
} covey_hub_address;

typedef struct covey_publisher_options {
    size_t size;
    size_t rank, ranks; /**< Default: covey_rank() of covey_rank_count(). */
    const char *model;  /**< Which of the hub's models. Default: the unnamed one. */
    /** Copied. The end looks for a hub there whenever it has none, so `hub` may be all zero. */
    const covey_hub_address *reconnect;
    covey_delta delta;
} covey_publisher_options;

typedef struct covey_subscriber_options {
    size_t size;
    const char *group;  /**< Ranks with this name switch versions together. Default: alone. */
    size_t rank, ranks; /**< In the group. Default: covey_rank() of covey_rank_count(). */
    /** A second set of the same blocks, filled in the background. Default: update in place. */
    covey_tensors *spare;
    const char *backend; /**< Fail rather than use another backend. */
    const char *model;   /**< These three are as for a publisher. */
    const covey_hub_address *reconnect;
    covey_delta delta;
} covey_subscriber_options;

/**
 * Each takes its own references to the sets, which are of covey_transport_of(). The caller must
 * close `weights`, also after `ctx` has ended. A subscriber replaces any that had its rank in the
 * group. A publisher is refused while another has its rank and is neither closed nor dead: at once
 * if that one is in this process, and otherwise by its first publish.
 */
COVEY_API covey_status covey_weights_publisher(covey_ctx *ctx, covey_ref hub,
                                               covey_tensors *tensors,
                                               const covey_publisher_options *options,
                                               covey_weights **weights);
COVEY_API covey_status covey_weights_subscriber(covey_ctx *ctx, covey_ref hub,
                                                covey_tensors *tensors,
                                                const covey_subscriber_options *options,
                                                covey_weights **weights);

/**
 * Gives an end other sets, or none for now (NULL), while it keeps its place at the hub. Use it when
 * the weights move, or before their memory is freed. A set that it has already keeps its version;
 * an offer is withdrawn. `spare` is for an end that was opened with one. The future ends once the
 * end has let go of the old sets, and no publish or update may be open until then.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_weights_replace(covey_weights *weights, covey_tensors *tensors, covey_tensors *spare);

/** Frees the end. The future ends once it has let go of its sets. Accepts NULL. */
COVEY_API COVEY_MUST_USE covey_future *covey_weights_close(covey_weights *weights);

/** `after_stream` and `after_event` are as for a transfer: GPU memory follows the default stream.
 */
typedef struct covey_sync_options {
    size_t size;
    covey_duration timeout; /**< Default: COVEY_WEIGHTS_TIMEOUT. */
    void *after_stream;     /**< A CUstream whose work so far must end first. */
    void *after_event;      /**< A CUevent that must end first. */
    size_t subscribers; /**< Publish only: wait for at least so many ranks to hold the version. */
    bool keep;          /**< Publish only: stay on offer to latecomers until withdrawn. */
} covey_sync_options;

/**
 * Offers the set's values as `version`, which is above every earlier one; each rank calls it. The
 * future ends when every subscriber holds the version, has died, or has let the timeout pass.
 * However it ends, the values may then change. With `keep`, a latecomer that reads changed
 * values finds that out by their digest, and its update fails.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_weights_publish(covey_weights *publisher,
                                                             uint64_t version,
                                                             const covey_sync_options *options);

/**
 * Publishes a `version` that need not be above the earlier ones, for a trainer that has resumed
 * from an older checkpoint. Subscribers move back to it, and their versions from there on are void.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_weights_roll_back(covey_weights *publisher,
                                                               uint64_t version,
                                                               const covey_sync_options *options);

/** Ends an offer that was kept, or is still open. On return the values may change. */
COVEY_API void covey_weights_withdraw(covey_weights *publisher);

/**
 * Moves to the newest version that the whole group can have, and waits for one if that is below
 * `at_least` or there is none. Each rank calls it between two steps, and all get the same version.
 * The program must not use the weights until the future ends. With a spare it moves no bytes.
 * A rollback to below the served version also ends a wait for one above it.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_weights_update(covey_weights *subscriber,
                                                            uint64_t at_least,
                                                            const covey_sync_options *options);

/** The version that an update gave, from its future once that has succeeded. */
COVEY_API covey_status covey_weights_update_result(covey_future *update, uint64_t *version);

/**
 * The set to serve from, lent and unchanging until the next update, and its `version` (may be
 * NULL). NULL and 0 before the first update has succeeded, or after one failed part-way in place.
 * The program may change its values, which are then passed on to no other subscriber.
 */
COVEY_API covey_tensors *covey_weights_current(covey_weights *subscriber, uint64_t *version);

/**
 * Compares the served set with the digests that were taken of its version at the publishers. It
 * asks no other process. The future fails with COVEY_CORRUPT, and names the tensors, if any differ.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_weights_verify(covey_weights *subscriber,
                                                            const covey_sync_options *options);

/**
 * How many of the publisher's blocks had a name that no subscriber took, at its last publish that
 * every subscriber got. `indices` gets the numbers of the first `capacity` of them.
 */
COVEY_API size_t covey_weights_untaken(covey_weights *publisher, size_t *indices, size_t capacity);

typedef struct covey_weights_report {
    size_t size;            /**< Set it to this struct's size before the call. */
    size_t holders, missed; /**< Publisher: subscribers that got its version, and that did not. */
    uint64_t bytes;         /**< What crossed the link: to a subscriber, or from a publisher. */
    covey_duration time;
    const char *backend; /**< Static text; "" if no byte has moved. */
    bool relayed;        /**< It came from another subscriber. */
    bool delta;          /**< Only what had changed was moved. */
} covey_weights_report;

/** What the end's last publish, or its last update that succeeded, did. Zeros before the first. */
COVEY_API covey_status covey_weights_last(covey_weights *weights, covey_weights_report *report);

#ifdef __cplusplus
}
#endif
#endif
