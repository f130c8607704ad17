/*
 * Lets a stream on a Unix socket move to shared memory once it is busy, so that only busy pairs of
 * processes pay for it. Bytes keep their order across the move. If either end is short of memory or
 * descriptors, the stream stays on its socket.
 */
#pragma once

#include "conn/stream.h"

/*
 * On the loop. Both ends must call it at the same point in their bytes. The stream then carries no
 * descriptors, and is read, awaited and closed only on `loop`, where it must stay watched.
 */
covey_status ring_stream_enable(conn_stream *stream, event_loop *loop);
