/* Channel ends for tests, in this process or in a child. */
#pragma once

#include "tests/support/support.h"

#include <covey/channel.h>

#define PATIENCE COVEY_SECONDS(60)
#define MOMENT COVEY_MILLISECONDS(20)

/* A small ring, so that a little data goes round it often. */
#define SLOT ((uint64_t)4096)
#define RING (4 * SLOT)
#define MEMORY (8 * RING)
#define WINDOW ((uint64_t)8192)

#define EDGE_SIZES                                                                                 \
    {                                                                                              \
        0, 1, 7, 15, 16, 17, SLOT - 1, SLOT, SLOT + 1, RING, 5 * RING + 3                          \
    }

/* Plain data, so that a child can be given a copy. */
typedef struct {
    char backend[16]; /* empty for the best */
    covey_channel_options options;
} end_setup;

typedef struct {
    covey_transport *transport;
    covey_channel *channel;
    covey_buffer *window, *memory;
    uint8_t *data; /* MEMORY bytes, of `memory` */
    uint64_t sent, received;
} test_end;

/* Defines a test for each backend that moves host memory. The body has `end_setup setup`. */
#define EACH_BACKEND(name)                                                                         \
    static void name##_body(end_setup setup);                                                      \
    Test(shm, name)                                                                                \
    {                                                                                              \
        name##_body(setup_for("shm"));                                                             \
    }                                                                                              \
    Test(tcp, name)                                                                                \
    {                                                                                              \
        name##_body(setup_for("tcp"));                                                             \
    }                                                                                              \
    Test(verbs, name)                                                                              \
    {                                                                                              \
        name##_body(setup_for("verbs"));                                                           \
    }                                                                                              \
    static void name##_body(end_setup setup)

/* Skips the test if the backend cannot run here. */
end_setup setup_for(const char *backend);

test_end end_create(const end_setup *setup);
covey_status end_connect_to(test_end *end, test_end *other);
void ends_open(const end_setup *setup, test_end *a, test_end *b);

/* Creates an end and connects it with the one that the process `other` opens. */
test_end end_open(const end_setup *setup, test_child *other);

/* Closes the channel, and returns how that ended, with its message. */
covey_status end_close(test_end *end);

/* Closes the channel if it is open, however that ends, and destroys the transport. */
void end_destroy(test_end *end);

void pattern_fill(uint8_t *data, uint64_t position, uint64_t bytes);
void pattern_check(const uint8_t *data, uint64_t position, uint64_t bytes);

/* Puts the stream's next `bytes` at `at` in the end's memory, and counts them as sent. */
covey_view end_produce(test_end *end, uint64_t at, uint64_t bytes);

/* Sends or receives and checks the stream's next bytes, which may be more than MEMORY. */
void end_send(test_end *end, uint64_t bytes);
void end_receive(test_end *end, uint64_t bytes);

/* A child that opens an end and does nothing with it until the test is over. Takes an end_setup. */
void idle_peer(test_child *parent, void *setup);

/* Calls progress until it gives anything but COVEY_STEP_PROGRESSED, and returns that. */
covey_step progress_far(covey_channel_op *op);
