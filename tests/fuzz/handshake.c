/*
 * The handshake, from both sides. Steps:
 *   d, l BYTES        a stranger answers a dialer, or calls a listener
 *   x PIECE AT MASK   two sides meet, in pieces of that size, and a byte is flipped on the way
 *   s BYTES           a secret file
 */
#include "conn/handshake.h"

#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <string.h>

static const shared_secret secret = {{1, 2, 3}};

static size_t least(size_t first, size_t second)
{
    return first < second ? first : second;
}

/* A stranger gets no proof from a listener, and is never let in. */
static bool stranger_speaks(const script *step, bool to_dialer)
{
    handshake side;
    expect_ok(handshake_begin(&side, &secret, PURPOSE_ACTORS, to_dialer));
    bool sound = true;
    for (size_t at = 0, count; sound && at < least(step->length, sizeof side.in); at += count) {
        count = least(1 + step->bytes[at], least(step->length, sizeof side.in) - at);
        memcpy(side.in + side.received, step->bytes + at, count);
        sound = taken(handshake_advance(&side, count));
    }
    static const uint8_t zeros[HANDSHAKE_PROOF_BYTES];
    expect(!sound || side.received < sizeof side.in);
    expect(to_dialer || memcmp(side.out + HANDSHAKE_PREAMBLE_BYTES, zeros, sizeof zeros) == 0);
    return sound;
}

static bool sides_meet(size_t piece, uint64_t flipped, uint8_t mask)
{
    handshake sides[2];
    bool sound[2] = {true, true}, harmed = false;
    for (int i = 0; i < 2; i++)
        expect_ok(handshake_begin(&sides[i], &secret, PURPOSE_ACTORS, i == 0));
    for (size_t turn = 0; turn < 4 * sizeof sides->in; turn++) {
        handshake *to = &sides[turn % 2], *from = &sides[1 - turn % 2];
        size_t count = sound[turn % 2] ? least(piece, from->ready - to->received) : 0;
        memcpy(to->in + to->received, from->out + to->received, count);
        uint64_t at = flipped - turn % 2 * sizeof to->in;
        if (at - to->received < count && mask) {
            to->in[at] ^= mask;
            harmed = true;
        }
        if (count)
            sound[turn % 2] = taken(handshake_advance(to, count));
    }
    bool dialer_is_in = sound[0] && sides[0].received == sizeof sides->in;
    expect(dialer_is_in == !harmed);
    return dialer_is_in;
}

static bool secret_read(const script *step)
{
    shared_secret loaded;
    return taken(secret_load(scratch_write("secret", step->bytes, step->length), &loaded));
}

bool fuzz_handshake(const char *input, size_t size)
{
    bool sound = true;
    for (script step = script_open(input, size); script_next(&step);) {
        if (step.command == 'x')
            sound &= sides_meet(1 + script_number(&step, 0) % 100, script_number(&step, 1),
                                (uint8_t)script_number(&step, 2));
        else if (step.command == 's')
            sound &= secret_read(&step);
        else
            sound &= stranger_speaks(&step, step.command == 'd');
    }
    return sound;
}
