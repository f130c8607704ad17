/*
 * Channels: an ordered stream of bytes each way between two ends, built on one-sided writes.
 *
 * Each end creates a channel, carries covey_channel_bind()'s bytes to the other, and connects with
 * the other's. Sends and receives need not match in size. An end has at most one send or put, one
 * drain, one receive and one wait for a signal open at a time; each may be on its own thread.
 * covey/device.cuh gives kernels the same calls.
 *
 * A timeout of 0 means COVEY_TRANSFER_TIMEOUT, and with a negative one an operation times out where
 * it would wait. One that times out having moved part of its bytes aborts the channel, as does a
 * drain; any other leaves it usable.
 */
#ifndef COVEY_CHANNEL_H
#define COVEY_CHANNEL_H

#include <covey/transport.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Opening and closing ---- */

typedef struct covey_channel covey_channel;

#define COVEY_CHANNEL_BIND_BYTES 1024

/** The four numbers are powers of two, and must be the same at both ends. */
typedef struct covey_channel_options {
    size_t size;
    uint64_t ring_bytes;   /**< Default: COVEY_CHANNEL_RING_BYTES. */
    uint64_t signal_bytes; /**< The most announced at once. Default: COVEY_CHANNEL_SIGNAL_BYTES. */
    uint32_t depth;        /**< Slots in the ring. Default: COVEY_CHANNEL_DEPTH. */
    uint32_t lanes;        /**< Data-ready counters. Default: COVEY_CHANNEL_LANES. */
    covey_buffer *window;  /**< Where the peer's puts land; must outlive the channel. */
    covey_device ring_device; /**< Where this end's ring is. Only kernels receive from a GPU. */
} covey_channel_options;

/** The caller owns the channel, whose close must end before `transport` does. Any thread. */
COVEY_API covey_status covey_channel_create(covey_transport *transport,
                                            const covey_channel_options *options,
                                            covey_channel **channel);

/**
 * A channel that an actor's handler makes on covey_transport_of() is aborted, reclaimed and freed
 * if that actor fails; calls on it then give COVEY_CANCELLED. After this call it is not, and
 * somebody else must close it.
 */
COVEY_API void covey_channel_disown(covey_channel *channel);

/**
 * Writes the bytes that the other end needs for covey_channel_connect(). They hold the transport's
 * secret if it made its own, and never a secret that it was given, such as a job's. Any thread.
 */
COVEY_API covey_status covey_channel_bind(covey_channel *channel,
                                          uint8_t bytes[COVEY_CHANNEL_BIND_BYTES], size_t *length);

/**
 * Connects to the end that made `bytes`, without waiting for it to connect in turn. The channel is
 * usable once the future succeeds. If the bytes themselves are refused (malformed, or made with
 * other settings) it may connect again; after any other failure it can only be closed. Any thread.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_channel_connect(covey_channel *channel,
                                                             const void *bytes, size_t length,
                                                             covey_duration timeout);

/** Makes operations at both ends fail, kernels' too, with COVEY_CANCELLED. Any thread. */
COVEY_API void covey_channel_abort(covey_channel *channel);

/**
 * Gives up the channel, with no other call on it running. The future succeeds once everything sent
 * is in the peer's ring; past those bytes the peer gets COVEY_STOPPED. However it ends, no source
 * is read afterwards. Blocks only to abort and reclaim a channel that is still lent. Accepts NULL.
 */
COVEY_API COVEY_MUST_USE covey_future *covey_channel_close(covey_channel *channel,
                                                           covey_duration timeout);

/* ---- Blocking forms. A pool worker may not call them: there they give COVEY_INVALID. ---- */

/** Staged send of host memory, which is free again on return. */
COVEY_API covey_status covey_channel_send(covey_channel *channel, const void *data, uint64_t bytes,
                                          covey_duration timeout);

/**
 * Sends straight from host or GPU memory, and drains: `source` is free on any return. Here and in a
 * put, a source on a GPU follows the default stream.
 */
COVEY_API covey_status covey_channel_send_registered(covey_channel *channel, covey_view source,
                                                     covey_duration timeout);

/**
 * Writes `source` to `offset` in the peer's window, and drains. Once this and all earlier puts have
 * landed, the peer's signal becomes `signal`, which starts at 0 and may not go down. An empty view
 * only signals. Puts are not ordered with the stream, nor are the bytes of undrained puts.
 */
COVEY_API covey_status covey_channel_put(covey_channel *channel, covey_view source, uint64_t offset,
                                         uint64_t signal, covey_duration timeout);

/** Waits until the sources of all sends and puts so far are free. They are on failure too. */
COVEY_API covey_status covey_channel_drain(covey_channel *channel, covey_duration timeout);

/** Fills host memory with the stream's next `bytes`. */
COVEY_API covey_status covey_channel_receive(covey_channel *channel, void *data, uint64_t bytes,
                                             covey_duration timeout);

/** Waits until the peer's puts have raised this end's signal to at least `signal`. */
COVEY_API covey_status covey_channel_wait_signal(covey_channel *channel, uint64_t signal,
                                                 covey_duration timeout);

/* ---- Resumable forms. They never wait, so any thread may call them. ---- */

/** Part of its channel, lent from an init until a progress call fails or gives a last step. */
typedef struct covey_channel_op covey_channel_op;

typedef int32_t covey_step;

/** COVEY_STEP_DONE and those above it are last steps. */
enum {
    COVEY_STEP_WAITING = 0,    /**< Nothing could move. */
    COVEY_STEP_PROGRESSED = 1, /**< Something moved, and more is left. */
    COVEY_STEP_DONE = 2,       /**< Ends a staged send, a receive or a wait for a signal. */
    COVEY_STEP_POSTED = 3,     /**< Ends a registered-source send or a put: the next may start. */
    COVEY_STEP_DRAINED = 4,    /**< Ends a drain: sources posted before its init may change. */
};

/** Each init starts the call of the same name. `data` is in use until the operation has ended. */
COVEY_API covey_status covey_channel_send_init(covey_channel *channel, const void *data,
                                               uint64_t bytes, covey_duration timeout,
                                               covey_channel_op **op);

/** `source` is in use until a later drain has ended, even if this operation fails. */
COVEY_API covey_status covey_channel_send_registered_init(covey_channel *channel, covey_view source,
                                                          covey_duration timeout,
                                                          covey_channel_op **op);

/** `source` is in use until a later drain has ended, even if this operation fails. */
COVEY_API covey_status covey_channel_put_init(covey_channel *channel, covey_view source,
                                              uint64_t offset, uint64_t signal,
                                              covey_duration timeout, covey_channel_op **op);

/** Covers the sends and puts that have been posted so far. */
COVEY_API covey_status covey_channel_drain_init(covey_channel *channel, covey_duration timeout,
                                                covey_channel_op **op);

/** `data` is in use until the operation has ended. */
COVEY_API covey_status covey_channel_receive_init(covey_channel *channel, void *data,
                                                  uint64_t bytes, covey_duration timeout,
                                                  covey_channel_op **op);

/** Ends once this end's signal is at least `signal`. */
COVEY_API covey_status covey_channel_wait_signal_init(covey_channel *channel, uint64_t signal,
                                                      covey_duration timeout,
                                                      covey_channel_op **op);

/** Moves at most `signal_bytes` of a send or a receive. One thread at a time for each `op`. */
COVEY_API covey_status covey_channel_progress(covey_channel_op *op, covey_step *step);

/**
 * Ends `op` before its last step, and returns how many of its bytes have moved. The channel stays
 * usable, and the stream goes on after those bytes. Gives 0 if `op` is NULL or has ended.
 */
COVEY_API uint64_t covey_channel_cancel(covey_channel_op *op);

/** Blocks until `op` has taken its last step. If a pool worker calls it, `op` stays open. */
COVEY_API covey_status covey_channel_finish(covey_channel_op *op);

/* ---- Lending an end to kernels ---- */

/** An end as kernels see it, in GPU memory. Pass the pointer to covey/device.cuh's calls. */
typedef struct covey_device_channel covey_device_channel;

#define COVEY_CHANNEL_MAX_SOURCES 16

typedef struct covey_lend_options {
    size_t size;
    covey_buffer *const *sources; /**< What kernels may send or put from; kept until the reclaim. */
    size_t source_count;
    covey_duration timeout; /**< For earlier writes to land, and for mapping the peer. */
    bool proxy;             /**< Use the proxy even where direct stores would work. */
} covey_lend_options;

/**
 * Hands a connected end with no open operation to kernels on the GPU `device`. Until the reclaim
 * the host may only abort or close it. Lend before launching kernels that wait. Blocks.
 */
COVEY_API covey_status covey_channel_lend(covey_channel *channel, covey_device device,
                                          const covey_lend_options *options,
                                          covey_device_channel **lent);

/** Whether the end is lent, and its kernels store straight into the peer. The lender's thread. */
COVEY_API bool covey_channel_direct(const covey_channel *channel);

/**
 * Waits for all of this process's work on that GPU, and takes the end back at the place in the
 * stream where kernels left it. Fails with the cause if the channel has failed, and takes it back
 * all the same. Afterwards no source is in use. Blocks.
 */
COVEY_API covey_status covey_channel_reclaim(covey_channel *channel);

#ifdef __cplusplus
}
#endif
#endif
