/* A packet is one protobuf message in one frame: hellos, the launcher's sessions and traces. */
#pragma once

#include "base/decode.h"
#include "conn/framer.h"

#define LONGEST_PACKET ((size_t)4 << 20)

/* Both block, and give COVEY_DEADLINE at the instant `until`. With 0 a send does not block. */
covey_status packet_send(conn_stream *stream, const ProtobufCMessage *message, int64_t until);
covey_status packet_receive(conn_stream *stream, const ProtobufCMessageDescriptor *type,
                            int64_t until, arena *memory, void *message);

/*
 * Reads towards one packet, gathering it in `in`, and gives COVEY_PENDING until it is whole. It
 * reads no byte beyond the packet, so the stream can then pass to another reader.
 */
covey_status packet_poll(framer *in, conn_stream *stream, size_t longest,
                         const ProtobufCMessageDescriptor *type, arena *memory, void *message);

/* Reads a stream's packets on a loop. */
typedef struct packet_reader {
    /* Set these, and zero the rest. */
    const ProtobufCMessageDescriptor *type;
    void (*take)(struct packet_reader *reader, const void *message);
    void (*ended)(struct packet_reader *reader, const char *fault); /* closed; NULL if no fault */

    conn_stream *stream; /* NULL unless it is open */
    framer in;
} packet_reader;

/* Takes over the stream, even on failure. */
covey_status packet_reader_open(packet_reader *reader, event_loop *loop, conn_stream *stream);

/* Takes the packets that have come so far. */
void packet_reader_drain(packet_reader *reader);

/* Not from `take`. It need not be open. */
void packet_reader_close(packet_reader *reader);
