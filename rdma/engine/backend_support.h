/* What the built-in backends may use of the transport, beyond <covey/backend.h>. */
#pragma once

#include "conn/stream.h"
#include "rdma/engine/copy.h"
#include "rdma/engine/shared.h"
#include "rdma/engine/spans.h"

#include <covey/backend.h>
#include <stdatomic.h>
#include <string.h>

extern const covey_backend cuda_backend, shm_backend, verbs_backend, tcp_backend;

/* How many lanes `tcp` asks for, to each peer. */
uint32_t tcp_stream_count(void);

/* An extra authenticated TCP connection between the two transports of a pair. */
typedef struct data_socket data_socket;

/* Runs once, on the loop. Takes over `stream`; or it is NULL and covey_error() says why. */
typedef void data_socket_ready_fn(void *arg, conn_stream *stream);

/*
 * Both ends call this with the same token. The end that is not `pair->first` must call it earlier,
 * because the other end dials at once. Not on the loop.
 */
covey_status data_socket_open(const covey_pair *pair, uint64_t token, data_socket_ready_fn *ready,
                              void *arg, data_socket **request);

/* Frees the request, after which `ready` does not run. Not on the loop. Accepts NULL. */
void data_socket_close(data_socket *request);

/*
 * An address in a peer on this host that is writable while its transport lives, and almost surely
 * unmapped in any other process. Put it first in process_vm_writev(): if the pid has been reused,
 * the call then fails before it touches another process's memory.
 */
uint64_t pair_guard_address(const covey_pair *pair);

/* memmove(), but an aligned word is loaded and stored whole, so that it can serve as a counter. */
static inline void word_or_bytes_copy(void *to, const void *from, size_t bytes)
{
    uint64_t word;
    if (bytes != sizeof word) {
        memmove(to, from, bytes);
        return;
    }
    if ((uintptr_t)from % sizeof word)
        memcpy(&word, from, sizeof word);
    else
        word = atomic_load_explicit((const _Atomic uint64_t *)from, memory_order_acquire);
    if ((uintptr_t)to % sizeof word)
        memcpy(to, &word, sizeof word);
    else
        atomic_store_explicit((_Atomic uint64_t *)to, word, memory_order_release);
}
