/*
 * Groups: collectives among the ranks of a mesh, which fail at once when a member dies.
 *
 * Every member makes the same collectives in the same order. They run in that order, one at a time,
 * whether or not anybody waits. The memory that one is given is Covey's until its future has ended.
 * It needs no registration, and no peer can reach it. After a failure, `to` is undefined.
 *
 * A group's members never change. When one dies or leaves, or one of its collectives is refused, is
 * cancelled or times out, the group has ended: each collective that needs that member fails on all
 * the others, with COVEY_PEER_LOST and its rank, or with COVEY_INVALID if the program was at fault.
 * A collective may succeed on some members and fail on others. Close the group and join again.
 *
 * Every function may be called from any thread, and none blocks. The caller releases the futures.
 */
#ifndef COVEY_GROUP_H
#define COVEY_GROUP_H

#include <covey/mesh.h>
#include <covey/snapshot.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct covey_group covey_group;

/** The most members that a group can have. Each exchanges a message with every other. */
#define COVEY_GROUP_MEMBERS 256

/* ---- Joining and leaving ---- */

typedef struct covey_group_options {
    size_t size;
    /** The dimensions, such as "gpus", along which the members differ. Default: the whole mesh. */
    const char *along;
    const char *name; /**< Tells apart groups that the same ranks join at the same time. */
    /** Forms without the ranks that have ended and are not restarted. Default: waits for them. */
    bool survivors;
    covey_device device;    /**< The GPU whose memory collectives may use, besides the host's. */
    const char *backend;    /**< Fail rather than use another backend. */
    covey_duration timeout; /**< For joining, and each collective. Default: COVEY_CALL_TIMEOUT. */
} covey_group_options;

/**
 * Joins the other ranks of this actor's own mesh. The future ends when all have joined, and the
 * group can be used. `group` is always set, to NULL if the options are refused; the caller must
 * close it even if the future fails. The group ends with `ctx`, before that actor's cleanup.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_group_join(covey_ctx *ctx, const covey_group_options *options, covey_group **group);

/**
 * Leaves, and frees the handle. Its open collectives fail. Those that it has finished still succeed
 * on the other members. The future ends when Covey is done with all memory. Accepts NULL.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_group_close(covey_group *group);

/**
 * Ends the group after the collectives that this member has made, as a refused one does. It is for
 * a member that cannot make the next. The others get `cause`, with COVEY_INVALID if that is the
 * `status`, and otherwise with COVEY_PEER_LOST. The group must still be closed. Accepts NULL.
 */
COVEY_API void covey_group_abort(covey_group *group, covey_status status, const char *cause);

/** This member's number, and how many there are: 0 of 0 until the join has succeeded. */
COVEY_API size_t covey_group_rank(const covey_group *group);
COVEY_API size_t covey_group_size(const covey_group *group);

/** A member's covey_rank() in the mesh, by which errors name it. SIZE_MAX past the last. */
COVEY_API size_t covey_group_mesh_rank(const covey_group *group, size_t member);

/* ---- Collectives. All their memory is the host's, on every member, or else the GPU's. ---- */

/** GPU memory is used after the work in the default stream, or that which these name instead. */
typedef struct covey_collective_options {
    size_t size;
    covey_duration timeout; /**< From when those before it have ended. Default: the group's. */
    void *after_stream;     /**< As in covey_transfer_options. */
    void *after_event;
} covey_collective_options;

/** Ends once every member has begun it. */
COVEY_API COVEY_MUST_USE covey_future *covey_group_barrier(covey_group *group,
                                                           const covey_collective_options *options);

/** Copies member `root`'s `data` over every other's. */
COVEY_API COVEY_MUST_USE covey_future *
covey_group_broadcast(covey_group *group, void *data, uint64_t bytes, size_t root,
                      const covey_collective_options *options);

/** `to` gets a block of `bytes` from each member. `from` may be this member's block in `to`. */
COVEY_API COVEY_MUST_USE covey_future *
covey_group_all_gather(covey_group *group, void *to, const void *from, uint64_t bytes,
                       const covey_collective_options *options);

/** Block i of `from` goes to member i, and block i of `to` comes from it. `to` may be `from`. */
COVEY_API COVEY_MUST_USE covey_future *
covey_group_all_to_all(covey_group *group, void *to, const void *from, uint64_t bytes,
                       const covey_collective_options *options);

enum {
    COVEY_MEAN = 4, /**< A covey_reduction, as COVEY_SUM, COVEY_MIN and COVEY_MAX are. */
};

/**
 * Combines the members' `count` elements, one by one, into every `to`, which may be `from`.
 *
 * Values are combined in the order of the members, so the bits are the same on every member, in
 * every run, and on a GPU. `dtype` is F64, F32, F16, BF16 or an integer type. F16 and BF16 are
 * combined as F32 and rounded once. A NaN gives a NaN, in a minimum or maximum too. A sum of
 * integers wraps; their mean does not, and is rounded towards zero.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_group_all_reduce(covey_group *group, void *to, const void *from, uint64_t count,
                       covey_dtype dtype, covey_reduction reduction,
                       const covey_collective_options *options);

/**
 * The same, but `from` has a block of `count` elements for each member, and `to` gets only this
 * member's. `to` may be that block of `from`.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_group_reduce_scatter(covey_group *group, void *to, const void *from, uint64_t count,
                           covey_dtype dtype, covey_reduction reduction,
                           const covey_collective_options *options);

/**
 * Gives every member the newest state: the `parts` and `*version` of the first member that has the
 * highest version. Call it after each join, for a replacement and for survivors that missed a step.
 * A member that has that version keeps its own state, unless the version is 0.
 *
 * The list is copied. Its parts may be in host or GPU memory, and their total size is the same on
 * every member. Each holds one more copy in host memory meanwhile, so that a failure changes
 * nothing.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_group_catch_up(covey_group *group, uint64_t *version, const covey_extent *parts, size_t count,
                     const covey_collective_options *options);

#ifdef __cplusplus
}
#endif
#endif
