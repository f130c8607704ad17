/*
 * The tensor transport: registered memory, and one-sided writes and reads between processes.
 *
 * It needs no actors. Inside a job, covey_transport_of() gives the process's transport and every
 * handle of the job works at once; outside one, the two sides exchange covey_transport_bind()'s
 * bytes first. Every function may be called from any thread, and only covey_transport_destroy()
 * waits for a peer. The caller owns each future. A `timeout` of 0 means COVEY_TRANSFER_TIMEOUT, or
 * COVEY_LEASE for a drop or a revoke; a negative one has already passed.
 */
#ifndef COVEY_TRANSPORT_H
#define COVEY_TRANSPORT_H

#include <covey/future.h>
#include <covey/layout.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Transports and peers ---- */

typedef struct covey_transport covey_transport;

/** Names one transport, for as long as it lives. Never 0. */
typedef uint64_t covey_peer;

#define COVEY_SECRET_BYTES 32
#define COVEY_BIND_BYTES 256

typedef struct covey_transport_options {
    size_t size;
    const char *bind;      /**< Address to listen on, port optional. Default: loopback. */
    const char *advertise; /**< Address that peers dial. Default: `bind`'s. */
    const uint8_t *secret; /**< COVEY_SECRET_BYTES shared by a job. Default: a random one. */
    const char *backend;   /**< Use only this backend. Default: the best that works, per pair. */
    /** Lets this process and its descendants write to registered memory where Yama forbids it. */
    int32_t ptracer;
} covey_transport_options;

/** The caller owns the transport, which listens from now on. */
COVEY_API covey_status covey_transport_create(const covey_transport_options *options,
                                              covey_transport **transport);

/**
 * Aborts its transfers, frees its buffers, grants and subscriptions, and ends its threads. Its
 * futures and plans stay the caller's. Gives slow peers 2 s to let go of memory. Blocks, so it is
 * not for a callback of the transport. Accepts NULL.
 */
COVEY_API void covey_transport_destroy(covey_transport *transport);

/** The name by which peers, grants and notifications know this transport. */
COVEY_API covey_peer covey_transport_id(const covey_transport *transport);

/**
 * Only writes out what a peer needs for covey_transport_connect(): the address and the secret. A
 * job's transport leaves the secret out, since its holder could run commands on the job's hosts.
 */
COVEY_API covey_status covey_transport_bind(covey_transport *transport,
                                            uint8_t bytes[COVEY_BIND_BYTES], size_t *length);

/**
 * Connects to the transport that made `bytes`, and names it in `peer` (may be NULL) at once. The
 * connection serves both sides. If it is lost, this side's next transfer dials again. The other
 * side's can do so only with this one's secret: give both one `secret`, or connect both ways.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_transport_connect(covey_transport *transport,
                                                               const void *bytes, size_t length,
                                                               covey_duration timeout,
                                                               covey_peer *peer);

/** Whether an authenticated connection to `peer` is up now. */
COVEY_API bool covey_transport_connected(covey_transport *transport, covey_peer peer);

/**
 * Fails with COVEY_PEER_LOST when the connection to `peer` is lost, at once if it has been, and
 * never succeeds; cancel it when done. A peer that never connected cannot be seen to die.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_transport_monitor(covey_transport *transport,
                                                               covey_peer peer);

/* ---- Buffers and handles ---- */

typedef struct covey_buffer covey_buffer;

/** What peers may do with a buffer. In options, 0 means both, unless the memory is read-only. */
typedef uint32_t covey_access;

enum {
    COVEY_READ = 1,
    COVEY_WRITE = 2,
};

/** Told once that nothing can touch the memory any more. Runs on any thread; must not block. */
typedef void covey_release_fn(void *arg);

typedef struct covey_buffer_options {
    size_t size;
    covey_device device; /**< Where to allocate. Registering finds that out itself. */
    covey_access access;
    const covey_layout *layout; /**< Copied into the handle. Default: plain bytes. */
    covey_release_fn *release;  /**< Not called if the registration fails. */
    void *release_arg;
    /** Peers reach it only through grants: its own handle gives COVEY_DENIED, even if made up. */
    bool grants_only;
} covey_buffer_options;

/** Names a buffer or a grant. A plain value that holds no keys; copy it and send it anywhere. */
typedef struct covey_handle {
    covey_peer owner;
    uint8_t host[16]; /**< The owner's address, as IPv6. */
    uint32_t port;
    covey_access access;
    uint64_t id;
    uint64_t generation;
    uint64_t bytes;
    covey_device device;
    covey_layout layout;
} covey_handle;

/**
 * Allocates zeroed memory that peers reach fastest. The caller owns the buffer until it drops it or
 * the transport ends, either of which frees the memory. A buffer or grant that an actor's handler
 * makes on covey_transport_of() belongs to that actor: if the actor fails or is killed, those that
 * are left after its cleanup are dropped. A clean stop leaves them.
 */
COVEY_API covey_status covey_buffer_alloc(covey_transport *transport, uint64_t bytes,
                                          const covey_buffer_options *options,
                                          covey_buffer **buffer);

/** The same for the caller's host or GPU memory, which must stay valid until it is released. */
COVEY_API covey_status covey_buffer_register(covey_transport *transport, void *data, uint64_t bytes,
                                             const covey_buffer_options *options,
                                             covey_buffer **buffer);

/**
 * Lets the buffer outlive the failure of the actor that made it. The grants that are made of it
 * from now on belong to no actor either. Somebody else must drop it, and revoke those.
 */
COVEY_API void covey_buffer_disown(covey_buffer *buffer);

/** Ends the `grants_only` option for good, so that the buffer's own handle works. */
COVEY_API covey_status covey_buffer_share(covey_buffer *buffer);

/**
 * COVEY_STALE if registered GPU memory has been freed or mapped anew since, even at the same
 * address. Peers would still reach the old memory, so drop the buffer and register again. Every
 * transfer that starts in this process checks its local buffers so.
 */
COVEY_API covey_status covey_buffer_check(const covey_buffer *buffer);

/** The buffer's first byte; a device address for GPU memory. */
COVEY_API void *covey_buffer_data(const covey_buffer *buffer);

/** The buffer's handle, whose `bytes` is its size. Lent until the buffer is dropped. */
COVEY_API const covey_handle *covey_buffer_handle(const covey_buffer *buffer);

/**
 * Gives up the buffer. Once the future succeeds no byte lands, and its handles give COVEY_STALE.
 * A peer that has not let go within `timeout` (0: one lease) has its connections closed. Where that
 * cannot stop it, as on `shm`, the drop fails and names the peer; the memory then stays registered
 * until the release callback runs. It cannot be cancelled. Accepts NULL.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_buffer_drop(covey_buffer *buffer,
                                                         covey_duration timeout);

typedef struct Covey__Handle Covey__Handle;

/**
 * Initialises and fills a `covey.Handle` message (covey/transport.pb-c.h), which then points into
 * `handle`. A NULL handle gives an empty message.
 */
COVEY_API void covey_handle_to_message(const covey_handle *handle, Covey__Handle *message);

/** Copies the handle out. COVEY_INVALID for a NULL message, COVEY_CORRUPT for a malformed one. */
COVEY_API covey_status covey_handle_from_message(const Covey__Handle *message,
                                                 covey_handle *handle);

#define COVEY_HANDLE_BYTES 320

/** The handle as an encoded `covey.Handle`, for carriers that know nothing of protobuf. */
COVEY_API covey_status covey_handle_to_bytes(const covey_handle *handle,
                                             uint8_t bytes[COVEY_HANDLE_BYTES], size_t *length);

/** The reverse. COVEY_CORRUPT if the bytes are not a handle. */
COVEY_API covey_status covey_handle_from_bytes(const void *bytes, size_t length,
                                               covey_handle *handle);

/* ---- DLPack tensors ---- */

struct DLManagedTensor;

/**
 * Registers a tensor's memory, with its dtype, shape and strides as the layout. On success Covey
 * owns `tensor`, and calls its deleter (if any) just before the release callback. A tensor is known
 * by that pointer: registering it twice is COVEY_INVALID, while tensors that overlap or share an
 * allocation are separate buffers. Covey only reads `dl_tensor` during this call.
 */
COVEY_API covey_status covey_tensor_register(covey_transport *transport,
                                             struct DLManagedTensor *tensor,
                                             const covey_buffer_options *options,
                                             covey_buffer **buffer);

/** covey_buffer_drop() for the tensor's buffer; COVEY_NOT_FOUND if it has none. */
COVEY_API COVEY_MUST_USE covey_future *covey_tensor_deregister(covey_transport *transport,
                                                               struct DLManagedTensor *tensor,
                                                               covey_duration timeout);

/* ---- Grants ---- */

typedef struct covey_grant covey_grant;

typedef struct covey_span {
    uint64_t offset, bytes;
} covey_span;

/**
 * Lends `spans` of a buffer, which are copied and may overlap, to one peer. The grant's handle
 * takes the buffer's own offsets. `access` is at most the buffer's, which 0 stands for. The caller
 * must revoke the grant, even after dropping the buffer.
 */
COVEY_API covey_status covey_grant_create(covey_buffer *buffer, covey_peer peer,
                                          const covey_span *spans, size_t count,
                                          covey_access access, covey_grant **grant);

/** The grant's handle, lent until it is revoked. */
COVEY_API const covey_handle *covey_grant_handle(const covey_grant *grant);

/**
 * Gives up the grant. Once the future succeeds no byte lands through it. If a stalled peer prevents
 * that within `timeout`, it fails and names the peer, and the spans are not safe to reuse; with
 * COVEY_FOREVER it ends when they are. It cannot be cancelled. Accepts NULL.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_grant_revoke(covey_grant *grant,
                                                          covey_duration timeout);

/* ---- Transfers ---- */

/** A range of a local buffer. It is checked against the buffer when it is used. */
typedef struct covey_view {
    covey_buffer *buffer;
    uint64_t offset;
    uint64_t bytes;
    covey_access access; /**< COVEY_READ for a view that may only be a source; 0 for both. */
} covey_view;

/** A view of the whole buffer. */
COVEY_API covey_view covey_buffer_view(covey_buffer *buffer);

/** `bytes` of `view`, from `offset` in it, with the same access. */
COVEY_API covey_status covey_view_slice(covey_view view, uint64_t offset, uint64_t bytes,
                                        covey_view *slice);

#define COVEY_PAYLOAD_BYTES 64

/**
 * Tells the target that a write is whole. The write succeeds only once the target's transport has
 * this, so the writer may then exit. A write that fails may still notify, if every byte has landed.
 */
typedef struct covey_notification {
    uint64_t tag;
    covey_peer sender; /**< Filled in on arrival. */
    uint32_t length;
    uint8_t payload[COVEY_PAYLOAD_BYTES];
} covey_notification;

/** As `after_stream`: the memory is ready, so wait for no stream. */
#define COVEY_NO_STREAM ((void *)3)

/**
 * Like cudaMemcpy(), a transfer whose local memory is on a GPU follows the work that is queued in
 * the default stream. `after_stream` and `after_event` name other work to follow instead.
 */
typedef struct covey_transfer_options {
    size_t size;
    covey_duration timeout;           /**< Default: COVEY_TRANSFER_TIMEOUT. */
    const char *backend;              /**< Fail rather than use another backend. */
    const covey_notification *notify; /**< Writes only; copied. Goes to each peer written. */
    void *after_stream; /**< A CUstream whose work so far must end first, or COVEY_NO_STREAM. */
    void *after_event;  /**< A CUevent that must end first. */
} covey_transfer_options;

/**
 * Writes `source` to `offset` in `target`, which is copied. The future ends only when Covey no
 * longer touches `source`. On success every byte is visible at the target; after a failure the
 * target range is undefined until it is written again from here, or its grant revoked or its buffer
 * dropped. A write of 8 aligned bytes to host memory is one store with release order on `tcp`, and
 * on `shm` if covey_buffer_alloc() made the target.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_write(covey_view source, const covey_handle *target,
                                                   uint64_t offset,
                                                   const covey_transfer_options *options);

/** Fills `target` from `offset` in `source`. Ends as covey_write() does. */
COVEY_API COVEY_MUST_USE covey_future *covey_read(covey_view target, const covey_handle *source,
                                                  uint64_t offset,
                                                  const covey_transfer_options *options);

/** The backend that carried result `index` of a finished transfer, or NULL. Static text. */
COVEY_API const char *covey_transfer_backend(const covey_future *transfer, size_t index);

/**
 * How that result travelled: "direct" or "staged", then why faster ways were passed over. NULL if
 * no way was found. Lent for as long as the future lives.
 */
COVEY_API const char *covey_transfer_path(const covey_future *transfer, size_t index);

/* ---- Atomics ---- */

/**
 * Adds to the 64-bit word at `offset`, whose address must be a multiple of 8, in a buffer that may
 * be read and written. It is done at most once. `options` give the timeout and the backend.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_fetch_add(covey_transport *transport,
                                                       const covey_handle *target, uint64_t offset,
                                                       uint64_t addend,
                                                       const covey_transfer_options *options);

/** Likewise stores `desired` if the word is `expected`. It succeeds whether or not it was. */
COVEY_API COVEY_MUST_USE covey_future *
covey_compare_swap(covey_transport *transport, const covey_handle *target, uint64_t offset,
                   uint64_t expected, uint64_t desired, const covey_transfer_options *options);

/** What the word held before an atomic that has succeeded. */
COVEY_API covey_status covey_atomic_result(covey_future *atomic, uint64_t *previous);

/* ---- Notifications ---- */

/**
 * Returns at once, with a future that claims `count` notifications of `tag`, those that have
 * already come first. `writers` is copied, and may be NULL for anybody. Otherwise only theirs
 * count, each up to its share: `count / writer_count`, rounded up. The wait fails if one is lost
 * before it has sent that.
 *
 * Unclaimed notifications queue. When a sender has COVEY_NOTIFICATIONS of them here, of whatever
 * tags, its next notifying write waits for room.
 *
 * If a wait fails or is cancelled, what it had claimed becomes *leftovers*, and so does what it
 * lacked if that arrives with no wait open for it. A wait that finds leftovers on its tag fails at
 * once with COVEY_STALE, and takes nothing. Leftovers never hold their sender back. Instead, above
 * COVEY_NOTIFICATIONS of them in all, kept or not, the oldest tag's are discarded with a warning.
 */
COVEY_API COVEY_MUST_USE covey_future *
covey_wait_for_write(covey_transport *transport, uint64_t tag, size_t count,
                     const covey_peer *writers, size_t writer_count, covey_duration timeout);

/** Notification `index` of a wait that has succeeded, in order of arrival, or NULL. Lent. */
COVEY_API const covey_notification *covey_future_notification(const covey_future *wait,
                                                              size_t index);

/** Throws away the tag's unclaimed notifications, leftovers or not, and returns how many. */
COVEY_API size_t covey_notifications_discard(covey_transport *transport, uint64_t tag);

/**
 * Lets waits claim the tag's leftovers, those yet to arrive too, so that a failed wait can be tried
 * again. It covers a wait on which covey_future_cancel() has returned, ended or not.
 */
COVEY_API void covey_notifications_keep(covey_transport *transport, uint64_t tag);

/**
 * Undoes a wait whose result nobody will read, so that the next wait gets its notifications. One
 * that is open is cancelled, and one that has failed has its tag's leftovers kept. One that has
 * succeeded gives its notifications back as kept leftovers, and no longer lends them. The caller
 * still releases `wait`. Does nothing to another future or NULL. Fails only for lack of memory.
 */
COVEY_API covey_status covey_notifications_return(covey_future *wait);

typedef struct covey_subscription covey_subscription;

/**
 * Runs on a thread of the transport, one call at a time and in order of arrival, and must not
 * block. COVEY_FULL keeps the notification queued, and pauses until covey_subscription_resume().
 * Any other error is logged, and uses the notification up.
 */
typedef covey_status covey_notified_fn(void *arg, const covey_notification *notification);

/**
 * Gives `notified` each notification of `tag` that no wait claims. A tag has one subscription,
 * which the caller owns. The failure of the actor that made it ends it, as it drops a buffer.
 */
COVEY_API covey_status covey_subscribe(covey_transport *transport, uint64_t tag,
                                       covey_notified_fn *notified, void *arg,
                                       covey_subscription **subscription);

/** Lets it outlive the failure of the actor that made it. Somebody else must unsubscribe. */
COVEY_API void covey_subscription_disown(covey_subscription *subscription);

/** Offers again what `notified` refused with COVEY_FULL. Harmless if it is not paused. */
COVEY_API void covey_subscription_resume(covey_subscription *subscription);

/** Frees it. Waits for a call in progress on another thread; none follows. Accepts NULL. */
COVEY_API void covey_unsubscribe(covey_subscription *subscription);

#ifdef __cplusplus
}
#endif
#endif
