/*
 * Carries a stream's bytes in TLS records.
 *
 * A read gives only bytes whose record has been authenticated: OpenSSL decrypts in a buffer of its
 * own, and copies them out after it has checked the tag. A record that fails the check gives
 * STREAM_ALTERED, and shuts the socket.
 *
 * Encrypting a byte cannot be undone, and the socket may then take only part of its record. Such a
 * write keeps the rest, and counts *one byte fewer* than it encrypted. So its caller waits for room
 * and offers that byte again, and the write that finishes the record counts it. As with a bare
 * socket, then, all is in the kernel once every byte has been counted, and a close loses nothing.
 *
 * There is no closing alert, since a process that dies could send none. The socket's end is
 * STREAM_ENDED between records and ECONNRESET within one. Anyone on the path can bring about
 * either, so no protocol may take the end of a stream as a sign of success.
 *
 * A quiet stream holds no buffer: it allocates them for each read and write. A busy one keeps them.
 * OpenSSL still makes small allocations of its own for each record.
 */
#pragma once

#include "conn/handshake.h"
#include "conn/stream.h"

/* Makes TLS the carrier of a stream that has none. tls_shake() must then succeed before its use. */
covey_status tls_start(conn_stream *stream, const shared_secret *key, bool dialer);

/*
 * Takes the handshake as far as it goes without waiting. Returns COVEY_PENDING if the socket
 * stopped it, and sets `error` to why: EAGAIN if it awaits input.
 */
covey_status tls_shake(conn_stream *stream, int *error);

/*
 * Lets the stream keep its buffers while it is busy. A timer on `loop` frees them afterwards. Call
 * this once, before other threads have the stream; any of them may then use it and close it.
 * It does nothing to a stream that TLS does not carry.
 */
void tls_keep_buffers(conn_stream *stream, event_loop *loop);

bool tls_carries(const conn_stream *stream);
