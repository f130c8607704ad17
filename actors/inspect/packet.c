#include "actors/inspect/packet.h"

#include "base/clock.h"
#include "base/status.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

int poll_timeout(int64_t until)
{
    if (until == COVEY_FOREVER)
        return -1;
    int64_t left = (until - clock_now() + COVEY_MILLISECONDS(1) - 1) / COVEY_MILLISECONDS(1);
    return left < 0 ? 0 : left > INT_MAX ? INT_MAX : (int)left;
}

static covey_status move_all(int fd, short direction, uint8_t *bytes, size_t length, int64_t until)
{
    while (length) {
        ssize_t count = direction == POLLOUT ? send(fd, bytes, length, MSG_NOSIGNAL | MSG_DONTWAIT)
                                             : recv(fd, bytes, length, MSG_DONTWAIT);
        if (count > 0) {
            bytes += count;
            length -= (size_t)count;
        } else if (count == 0 || errno != EAGAIN) {
            return fail(COVEY_PEER_LOST, "%s",
                        count ? strerrordesc_np(errno) : "the connection was closed");
        } else if (poll(&(struct pollfd){fd, direction, 0}, 1, poll_timeout(until)) == 0) {
            return fail(COVEY_DEADLINE, "no answer in time");
        }
    }
    return COVEY_OK;
}

covey_status packet_length(const uint8_t header[PACKET_HEADER_BYTES], size_t *length)
{
    uint32_t word;
    memcpy(&word, header, sizeof word);
    *length = ntohl(word);
    if (*length > PACKET_MOST_BYTES)
        return fail(COVEY_CORRUPT, "a message claims to be %zu bytes long", *length);
    return COVEY_OK;
}

covey_status packet_send(int fd, const ProtobufCMessage *message, int64_t until)
{
    size_t length = protobuf_c_message_get_packed_size(message);
    if (length > PACKET_MOST_BYTES)
        return fail(COVEY_LIMIT, "a message of %zu bytes is too long to send", length);
    uint8_t *bytes = malloc(PACKET_HEADER_BYTES + length);
    if (!bytes)
        return fail_no_memory();
    uint32_t header = htonl((uint32_t)length);
    memcpy(bytes, &header, sizeof header);
    protobuf_c_message_pack(message, bytes + sizeof header);
    covey_status status = move_all(fd, POLLOUT, bytes, sizeof header + length, until);
    free(bytes);
    return status;
}

covey_status packet_receive(int fd, const ProtobufCMessageDescriptor *descriptor, int64_t until,
                            arena *memory, void *message)
{
    uint8_t header[PACKET_HEADER_BYTES];
    size_t length;
    COVEY_TRY(move_all(fd, POLLIN, header, sizeof header, until));
    COVEY_TRY(packet_length(header, &length));
    uint8_t *bytes = arena_alloc(memory, length + 1);
    if (!bytes)
        return fail_no_memory();
    COVEY_TRY(move_all(fd, POLLIN, bytes, length, until));
    return decode_message(descriptor, bytes, length, memory, message);
}
