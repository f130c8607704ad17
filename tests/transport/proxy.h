/* A forwarded port on loopback, which flips one bit and from then on takes no new connection. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    unsigned connection; /* counted from 0, as they are accepted */
    bool from_dialer;
    uint64_t offset;
} bit_flip;

typedef struct proxy proxy;

proxy *proxy_start(uint16_t to_port, bit_flip flip, uint16_t *port);

bool proxy_has_flipped(const proxy *self);

/* Whether an end of that connection has hung up since. */
bool proxy_saw_hang_up(const proxy *self);

/* Ends its connections too. */
void proxy_finish(proxy *self);
