/*
 * What names a peer's memory, and reaches Covey by the user's own way. Steps:
 *   h BYTES     a handle
 *   b BYTES     a transport's bind bytes
 *   c BYTES     a channel's
 *   t MESSAGE   a covey.Tensors, to plan a transfer with
 *   k AT MASK ...   a snapshot's ticket, with those of its words of eight bytes changed
 */
#include "base/decode.h"
#include "rdma/tensors/reshard.h"
#include "tests/fuzz/exits.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <covey/channel.h>
#include <covey/snapshot.h>
#include <stdlib.h>
#include <string.h>

static bool handle_read(const script *step)
{
    covey_handle handle, again;
    if (!taken(covey_handle_from_bytes(step->bytes, step->length, &handle)))
        return false;
    uint64_t needed;
    expect_ok(covey_layout_bytes(&handle.layout, &needed));
    expect(needed <= handle.bytes);
    uint8_t first[COVEY_HANDLE_BYTES], second[COVEY_HANDLE_BYTES];
    size_t first_length, second_length;
    expect_ok(covey_handle_to_bytes(&handle, first, &first_length));
    expect_ok(covey_handle_from_bytes(first, first_length, &again));
    expect_ok(covey_handle_to_bytes(&again, second, &second_length));
    expect(first_length == second_length && memcmp(first, second, first_length) == 0);
    return true;
}

/* Sound bytes get as far as the dial, which always fails. */
static bool dial_fails(covey_future *connecting)
{
    covey_status status = covey_finish(connecting);
    expect(!taken(status));
    return status == COVEY_PEER_LOST;
}

static bool channel_offer_read(covey_transport *transport, const script *step)
{
    covey_channel *channel;
    expect_ok(covey_channel_create(transport,
                                   COVEY_OPTIONS(covey_channel_options, .ring_bytes = 65536,
                                                 .signal_bytes = 4096, .depth = 4, .lanes = 1),
                                   &channel));
    bool sound =
        dial_fails(covey_channel_connect(channel, step->bytes, step->length, COVEY_FOREVER));
    taken(covey_finish(covey_channel_close(channel, COVEY_FOREVER)));
    return sound;
}

static bool description_plan(covey_transport *transport, const Covey__Tensors *other)
{
    static const covey_block blocks[] = {
        {.name = "w", .layout = {.dtype = COVEY_F32, .dims = 2, .shape = {4, 6}}},
        {.name = "part",
         .layout = {.dtype = COVEY_U8, .dims = 3, .shape = {2, 3, 4}},
         .whole = {4, 3, 8},
         .start = {1, 0, 2}},
        {.name = "one", .layout = {.dtype = COVEY_F32}},
    };
    covey_tensors *local;
    expect_ok(
        covey_tensors_create(transport, blocks, sizeof blocks / sizeof *blocks, NULL, &local));
    reshard moves = {0};
    reshard_request request = {
        .direction = COVEY_READ, .others = &other, .other_count = 1, .where = "there"};
    bool sound = taken(reshard_create(local, &request, &moves)) && moves.bytes;
    expect(moves.bytes <= covey_tensors_bytes(local));
    reshard_clear(&moves);
    covey_tensors_release(local);
    return sound;
}

static bool description_read(covey_transport *transport, const script *step)
{
    arena memory = {0};
    const Covey__Tensors *other;
    bool sound = taken(decode_message(&covey__tensors__descriptor, step->bytes, step->length,
                                      &memory, &other)) &&
                 description_plan(transport, other);
    arena_clear(&memory);
    return sound;
}

/* The pool's memory is all that there is to reach, and only a stamp in it lets a fetch succeed. */
static bool ticket_use(covey_transport *transport, const script *step)
{
    char sent[100] = "snapshot", *received = calloc(1, sizeof sent);
    covey_snapshot_pool *pool;
    union {
        covey_ticket ticket;
        uint64_t words[sizeof(covey_ticket) / sizeof(uint64_t)];
    } as;
    exits_open_to(transport);
    expect_ok(covey_snapshot_pool_create(transport, &pool));
    covey_future *held =
        covey_snapshot_take(pool, &(covey_extent){sent, sizeof sent}, 1,
                            COVEY_OPTIONS(covey_snapshot_options, .readers = 1), &as.ticket);
    const covey_ticket real = as.ticket;
    for (size_t i = 0; i < step->length / sizeof(uint64_t); i += 2)
        as.words[script_number(step, i) % (sizeof as / sizeof(uint64_t))] ^=
            script_number(step, i + 1);
    bool sound = taken(covey_finish(covey_snapshot_fetch(
        transport, &as.ticket, &(covey_extent){received, sizeof sent}, 1, NULL)));
    expect(!sound || as.ticket.memory.id != real.memory.id || as.ticket.offset != real.offset ||
           memcmp(sent, received, sizeof sent) == 0);
    sound &= taken(covey_finish(covey_snapshot_release(pool, &as.ticket)));
    covey_snapshot_pool_destroy(pool);
    expect(covey_wait_for(held, COVEY_FOREVER) == COVEY_OK || covey_wait(held) == COVEY_CANCELLED);
    covey_future_release(held);
    free(received);
    return sound;
}

bool fuzz_handles(const char *input, size_t size)
{
    covey_transport *transport = NULL;
    bool sound = true;
    for (script step = script_open(input, size); script_next(&step);) {
        if (!transport && step.command && strchr("bckt", step.command))
            expect_ok(covey_transport_create(NULL, &transport));
        if (step.command == 'b')
            sound &= dial_fails(
                covey_transport_connect(transport, step.bytes, step.length, COVEY_FOREVER, NULL));
        else if (step.command == 'c')
            sound &= channel_offer_read(transport, &step);
        else if (step.command == 'k')
            sound &= ticket_use(transport, &step);
        else if (step.command == 't')
            sound &= description_read(transport, &step);
        else
            sound &= handle_read(&step);
    }
    covey_transport_destroy(transport);
    return sound;
}
