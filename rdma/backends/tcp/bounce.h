/*
 * Moves registered memory to and from an encrypted stream.
 *
 * The program may unmap or protect that memory at any time. A bare socket then fails with EFAULT,
 * but OpenSSL would touch the page itself and kill the process. So the bytes pass through a mapped
 * memfd: the kernel copies between it and the registered memory, and OpenSSL sees only the mapping.
 */
#pragma once

#include "conn/stream.h"

#define BOUNCE_BYTES ((size_t)64 << 10) /* the most that a call's parts may hold */

typedef struct bounce_buffer bounce_buffer;

covey_status bounce_create(bounce_buffer **made);

/* Accepts NULL. */
void bounce_destroy(bounce_buffer *bounce);

/* As conn_stream_write(). It stops before a bad page, or gives -EFAULT at one. Any thread. */
ssize_t bounce_write(bounce_buffer *bounce, conn_stream *stream, const struct iovec *parts,
                     size_t count);

/*
 * As conn_stream_read(), from one thread only. At a bad page it sets `bad_page`, and the bytes that
 * it could not store are counted but lost. It may shorten `parts`.
 */
ssize_t bounce_read(bounce_buffer *bounce, conn_stream *stream, struct iovec *parts, size_t count,
                    bool *bad_page);
