/*
 * The table through which the transport uses a way of moving bytes. docs/backends.md explains it.
 *
 * The transport checks bounds and access, cuts transfers into batches, spreads and retries them,
 * keeps deadlines and sends notifications. A backend only moves pieces, in any order.
 *
 * An entry that fails sets a message with covey_fail(). Entries are called from several threads at
 * once, never from the event loop, and nothing is closed or released while a call or a batch uses
 * it. `write`, `read`, `atomic`, `run`, `pointer` and `poll` may be called on the user's thread and
 * must not wait for a peer; the others run on the transport's own and may block briefly. But
 * `serves`, `usable_lanes`, `best_lanes`, `lane_costs` and `region_path` run anywhere, with the
 * transport locked: they must only compute.
 *
 * Every entry may be NULL. A missing operation answers COVEY_NOT_IMPLEMENTED; a missing set-up
 * entry succeeds with a NULL object.
 */
#ifndef COVEY_BACKEND_H
#define COVEY_BACKEND_H

#include <covey/transport.h>

#ifdef __cplusplus
extern "C" {
#endif

/** A minor version only appends to structs that start with their size. Another major is refused. */
#define COVEY_BACKEND_MAJOR 1
#define COVEY_BACKEND_MINOR 1

/** The most lanes of a link; and of one whose backend has `lane_costs`. */
#define COVEY_BACKEND_LANES 64
#define COVEY_BACKEND_COSTED_LANES 8192

/** The cost of a lane that does not reach a buffer. */
#define COVEY_LANE_UNUSABLE UINT32_MAX

/* ---- Setting up ---- */

/** Bytes, and on one host descriptors, for the same backend in the peer. */
typedef struct covey_parcel {
    const void *bytes;
    size_t length;
    const int *fds; /**< Closed when the entry that receives them returns. */
    size_t fd_count;
} covey_parcel;

/** Copies `length` more bytes into an outgoing parcel, which holds up to 1 MiB. */
COVEY_API covey_status covey_parcel_add(covey_parcel *parcel, const void *bytes, size_t length);

/** Adds a duplicate of `fd` to an outgoing parcel; the caller keeps its own. */
COVEY_API covey_status covey_parcel_add_fd(covey_parcel *parcel, int fd);

/** The two transports of a connection. Valid until `link_close` returns. */
typedef struct covey_pair {
    size_t size;
    covey_peer self, peer; /**< Equal when a transport reaches its own buffers. */
    bool first;            /**< True at exactly one end. */
    bool same_host;        /**< The same boot, and the same network and PID namespaces. */
    bool same_process;
    int32_t pid; /**< The peer's, if it is on the same host. */
} covey_pair;

/** What `link_open` says about a link. It comes filled with the defaults. */
typedef struct covey_link_limits {
    size_t size;
    uint32_t lanes;        /**< Both ends must give the same number. Default 1. */
    uint32_t depth;        /**< Batches in flight on a lane. Default 4. */
    uint64_t batch_bytes;  /**< Default 1 MiB; longer rows are split. */
    uint64_t batch_pieces; /**< Default 256. */
    uint64_t batch_rows;   /**< Over all pieces of a batch. Default: no limit. */
} covey_link_limits;

/** A local buffer. Valid until `region_close` returns. */
typedef struct covey_region {
    size_t size;
    void *data;
    uint64_t bytes; /**< Never 0. */
    covey_device device;
    covey_access access; /**< For peers. Without COVEY_WRITE the memory may be mapped read-only. */
    int fd;              /**< The memfd that starts at `data`, if Covey allocated it; else -1. */
} covey_region;

/** Reports a lane as broken, between its open and its close. Sets off a rebuild. Any thread. */
COVEY_API void covey_lane_failed(const covey_pair *pair, uint32_t index, const char *why);

/* ---- Moving bytes ---- */

/** `rows` runs of `bytes` each; neither is 0. Already checked against both buffers. */
typedef struct covey_piece {
    void *local;     /**< The address of the first row. */
    void *region;    /**< From `region_open`. */
    void *remote;    /**< From `keys_import`. */
    uint64_t offset; /**< Of the first row in the remote buffer. */
    uint64_t bytes;
    uint64_t rows;
    uint64_t local_stride, remote_stride;
} covey_piece;

/** Which prepared pieces to move. Already checked, and valid until the batch ends. */
typedef struct covey_selection {
    size_t count;
    const uint32_t *indices; /**< Moves `count` pieces by number; or NULL. */
    /** Or, in every piece, moves row local_rows[i] with remote_rows[i], for i below `count`. */
    const uint32_t *local_rows, *remote_rows;
} covey_selection;

typedef enum covey_atomic_kind {
    COVEY_FETCH_ADD,
    COVEY_COMPARE_SWAP,
} covey_atomic_kind;

/**
 * One piece of work on a lane. The entry that takes it returns how it ended, or COVEY_PENDING and
 * calls `done` once, from any thread. Success means that every byte is visible where it went.
 * COVEY_IO says that the lane is at fault: it is rebuilt, and the batch goes again on another
 * (an atomic never does). Any other failure ends that one transfer. If such a batch takes its lane
 * down with it, end it within `lane_close`: that close then counts against neither the lane nor the
 * other batches.
 */
typedef struct covey_batch {
    size_t size;
    const covey_piece *pieces; /**< All between the same two devices. */
    size_t count;
    uint64_t bytes;          /**< In this batch. */
    uint64_t transfer_bytes; /**< In the whole transfer, as a hint. */
    covey_device local_device;
    covey_device remote_device; /**< By the owner's ordinal. */

    /** An atomic has one aligned piece of 8 bytes, with no local side. */
    covey_atomic_kind atomic;
    uint64_t operand, expected, previous;

    /** Takes this thread's message on failure. It may submit more, so hold no lock. */
    void (*done)(struct covey_batch *batch, covey_status status);

    /** Set, atomically, when the transfer is given up. A long batch should then end early. */
    bool aborted;

    uint64_t scratch[32]; /**< The backend's, until it ends the batch. Not cleared. */
} covey_batch;

enum {
    /** `write` and `read` copy on the calling thread; the transport lends a thread to each lane. */
    COVEY_BACKEND_COPIES = 1,
    /** The owner's transport does the atomics that would be COVEY_NOT_IMPLEMENTED. */
    COVEY_BACKEND_OWNER_ATOMICS = 2,
    /** Writes reach a GPU from a NIC, so the owner flushes them before the transfer ends. */
    COVEY_BACKEND_FLUSH_GPU = 4,
    /** No byte crosses a network in clear. COVEY_ENCRYPTION=required passes over the others. */
    COVEY_BACKEND_CONFIDENTIAL = 8,
    /** Only host memory needs `region_open`. GPU memory's region is NULL, and is not closed. */
    COVEY_BACKEND_HOST_REGIONS = 16,
    /** `region_open`, `region_widen` and `lane_connect` may take seconds, and run side by side. */
    COVEY_BACKEND_SLOW_SETUP = 32,
    /** The next backend is far slower, so passing over this one where it `serves` is logged. */
    COVEY_BACKEND_WARN_FALLBACK = 64,
};

/**
 * A failure of any entry from `serves` to `keys_import` is a reason to pass over the backend: the
 * transport tries the next, then staging for GPU memory, and reports the reasons.
 */
typedef struct covey_backend {
    size_t size;
    uint32_t major, minor;
    const char *name;
    int32_t rank; /**< Highest first: cuda 400, shm 300, verbs 200, tcp 100. */
    uint32_t flags;

    /** Whether to try at all. Opens nothing. Default: host memory only. */
    covey_status (*serves)(const covey_pair *pair, covey_device local, covey_device remote);

    /** Once for each transport, at first need. `greeting` goes to every peer. */
    covey_status (*open)(covey_parcel *greeting, void **backend);
    void (*close)(void *backend);

    /** Once for each connection, at both ends. */
    covey_status (*link_open)(void *backend, const covey_pair *pair, const covey_parcel *greeting,
                              covey_link_limits *limits, void **link);
    void (*link_close)(void *link);

    /**
     * Lanes carry batches both ways. Each end opens one, and connects it with the other's `offer`;
     * batches come only when both have. After a fault both ends close it and open it anew.
     * `lane_close` is final: it ends the lane's batches with COVEY_IO, and when it returns the lane
     * touches no local memory, for this side or for the peer. That is also how a transfer is
     * aborted and a silent peer cut off. Without lanes, a drop waits for the peer, for its exit
     * on this host, or for `link_abort`.
     */
    covey_status (*lane_open)(void *link, uint32_t index, covey_parcel *offer, void **lane);
    covey_status (*lane_connect)(void *lane, const covey_parcel *offer);
    void (*lane_close)(void *lane);

    /**
     * A bit for each lane that reaches both buffers; no batch goes on another. If a transfer's
     * buffers have none in common, the backend is passed over. `region` is NULL for an atomic.
     */
    uint64_t (*usable_lanes)(void *link, void *region, void *remote);

    /** The same for the lanes that are closest. The other usable ones serve when those are down. */
    uint64_t (*best_lanes)(void *link, void *region, void *remote);

    /** Once for each local buffer, at its first use by this side or a peer. */
    covey_status (*region_open)(void *backend, const covey_region *memory, void **region);
    void (*region_close)(void *backend, void *region);

    /** At the owner, once for each buffer and peer. Withdrawn when the peer is done or cut off. */
    covey_status (*keys_export)(void *link, const covey_region *memory, void *region,
                                covey_parcel *keys, void **exported);
    void (*keys_withdraw)(void *link, void *exported);

    /** At the peer. `handle` has the owner's true size, device and access, and is not kept. */
    covey_status (*keys_import)(void *link, const covey_handle *handle, const covey_parcel *keys,
                                void **remote);
    void (*keys_release)(void *link, void *remote);

    /** The buffer's address for plain loads and stores by `device`, or NULL if it has none. */
    void *(*pointer)(void *link, void *remote, covey_device device);

    /** `lane` is NULL for a backend without lanes. */
    covey_status (*write)(void *link, void *lane, covey_batch *batch);
    covey_status (*read)(void *link, void *lane, covey_batch *batch);
    covey_status (*atomic)(void *link, void *lane, covey_batch *batch);

    /**
     * A plan's pieces, kept so that `run` moves any of them as one batch, whose `pieces` are all of
     * them. They stay valid until `discard`. A NULL selection means all. In a paged plan a piece's
     * `rows` is its number of local pages. If `prepare` fails, `write` and `read` serve the plan.
     */
    covey_status (*prepare)(void *link, bool writes, const covey_batch *all, void **prepared);
    covey_status (*run)(void *link, void *prepared, const covey_selection *selection,
                        covey_batch *batch);
    void (*discard)(void *link, void *prepared);

    /** Ends the batches that are ready, without waiting. A thread that waits calls it in a spin. */
    void (*poll)(void *link);

    /** A word or two on how a region is reached, such as "dma-buf", or NULL. Static text. */
    const char *(*region_path)(void *region);

    /**
     * Grades the lanes more finely than `best_lanes`: sets costs[i] for every lane i. Batches take
     * the cheapest lanes that work.
     */
    void (*lane_costs)(void *link, void *region, void *remote, uint32_t *costs);

    /**
     * Sends something of the backend's own over a connected lane, in both directions, and ends
     * `batch`, which has no pieces, with the result. The lane gets no other batch until that has
     * succeeded. If no lane works, transfers go on by the next backend.
     */
    covey_status (*probe)(void *link, void *lane, covey_batch *batch);

    /**
     * For a `region_open` that registers memory only for its cheapest lanes: registers it for the
     * others, when none of those works. Batches may be using the region. `keys_export` and
     * `keys_import` then run a second time, so such a backend cannot have `keys_withdraw`.
     */
    covey_status (*region_widen)(void *backend, void *region);

    /**
     * For a backend without lanes: the peer is lost, and no more batches will come. Ends those that
     * are left, and returns once the link touches no local memory, for this side or for the peer.
     */
    void (*link_abort)(void *link);
} covey_backend;

/** The start of a table's initialiser. */
#define COVEY_BACKEND_HEAD                                                                         \
    .size = sizeof(covey_backend), .major = COVEY_BACKEND_MAJOR, .minor = COVEY_BACKEND_MINOR

/** What a shared library defines to be a backend. */
COVEY_API const covey_backend *covey_backend_entry(void);

/**
 * Offers a backend to this transport's transfers; each peer must add it too. The table is copied,
 * and its name and functions must last as long as the process. Any thread.
 */
COVEY_API covey_status covey_backend_add(covey_transport *transport, const covey_backend *backend);

/** Adds the backend of a shared library, which stays loaded. COVEY_BACKEND_LIBRARIES does too. */
COVEY_API covey_status covey_backend_load(covey_transport *transport, const char *path);

#ifdef __cplusplus
}
#endif
#endif
