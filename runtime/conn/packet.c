#include "conn/packet.h"

#include "base/status.h"

#include <poll.h>

#define READ_BYTES ((size_t)64 << 10)

static covey_status stream_failure(int error)
{
    if (error == ENOMEM)
        return fail_no_memory();
    if (error == EAGAIN)
        return fail(COVEY_DEADLINE, "no answer in time");
    return fail(COVEY_PEER_LOST, "%s", conn_stream_error_text(error));
}

covey_status packet_send(conn_stream *stream, const ProtobufCMessage *message, int64_t until)
{
    size_t length = protobuf_c_message_get_packed_size(message);
    if (length > LONGEST_PACKET)
        return fail(COVEY_LIMIT, "a message of %zu bytes is too long to send", length);
    framer out = {0};
    COVEY_TRY(framer_add_message(&out, message, NULL, 0));
    int error = framer_send(&out, stream);
    while (error == EAGAIN && conn_stream_wait(stream, POLLOUT, until))
        error = framer_send(&out, stream);
    framer_clear(&out);
    return error ? stream_failure(error) : COVEY_OK;
}

static covey_status packet_next(framer *in, size_t longest, const ProtobufCMessageDescriptor *type,
                                arena *memory, void *message)
{
    const uint8_t *body;
    size_t length;
    COVEY_TRY(framer_next(in, longest, &body, &length));
    return decode_message(type, body, length, memory, message);
}

covey_status packet_poll(framer *in, conn_stream *stream, size_t longest,
                         const ProtobufCMessageDescriptor *type, arena *memory, void *message)
{
    covey_status status;
    while ((status = packet_next(in, longest, type, memory, message)) == COVEY_PENDING) {
        int error = framer_receive(in, stream, framer_missing(in), NULL);
        if (error)
            return error == EAGAIN ? COVEY_PENDING : stream_failure(error);
    }
    return status;
}

covey_status packet_receive(conn_stream *stream, const ProtobufCMessageDescriptor *type,
                            int64_t until, arena *memory, void *message)
{
    framer in = {0};
    covey_status status;
    do
        status = packet_poll(&in, stream, LONGEST_PACKET, type, memory, message);
    while (status == COVEY_PENDING && conn_stream_wait(stream, POLLIN, until));
    framer_clear(&in);
    return status == COVEY_PENDING ? stream_failure(EAGAIN) : status;
}

/* ---- Reading on a loop ---- */

/* Returns whether there may be more to read at once. */
static bool reader_step(packet_reader *reader)
{
    int error = framer_receive(&reader->in, reader->stream, READ_BYTES, NULL);
    if (error == EAGAIN)
        return false;
    covey_status status = error ? stream_failure(error) : COVEY_OK;
    while (status == COVEY_OK) {
        arena memory = {0};
        ProtobufCMessage *message;
        status = packet_next(&reader->in, LONGEST_PACKET, reader->type, &memory, &message);
        if (status == COVEY_OK)
            reader->take(reader, message);
        arena_clear(&memory);
    }
    if (status == COVEY_PENDING)
        return true;
    packet_reader_close(reader);
    if (reader->ended)
        reader->ended(reader, error == STREAM_ENDED ? NULL : covey_error());
    return false;
}

static void on_readable(void *arg)
{
    (void)reader_step(arg);
}

covey_status packet_reader_open(packet_reader *reader, event_loop *loop, conn_stream *stream)
{
    reader->stream = stream;
    covey_status status = conn_stream_watch(stream, loop, on_readable, NULL, reader);
    if (status != COVEY_OK)
        packet_reader_close(reader);
    return status;
}

void packet_reader_drain(packet_reader *reader)
{
    while (reader->stream && reader_step(reader))
        continue;
}

void packet_reader_close(packet_reader *reader)
{
    conn_stream_close(reader->stream);
    reader->stream = NULL;
    framer_clear(&reader->in);
}
