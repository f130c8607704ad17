/*
 * Messages on a socket that is no link, for threads that may block: each is its length in four
 * bytes, most significant first, and then its encoding.
 */
#pragma once

#include "base/decode.h"

#define PACKET_HEADER_BYTES 4
#define PACKET_MOST_BYTES (4 << 20)

/* Both work on non-blocking sockets, and give COVEY_DEADLINE at the instant `until`. */
covey_status packet_send(int fd, const ProtobufCMessage *message, int64_t until);
covey_status packet_receive(int fd, const ProtobufCMessageDescriptor *descriptor, int64_t until,
                            arena *memory, void *message);

covey_status packet_length(const uint8_t header[PACKET_HEADER_BYTES], size_t *length);

/* The time left until an instant, as poll() takes it. */
int poll_timeout(int64_t until);
