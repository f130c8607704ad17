/*
 * The handshake, from both sides. Steps:
 *   d, l BYTES        a stranger answers a dialer, or calls a listener
 *   x PIECE AT MASK   two sides meet, in pieces of that size, and a byte is flipped on the way
 *   D, L BYTES        the same stranger, once TLS has begun
 *   t PIECE AT MASK   two sides meet by TLS and each sends a word, with a byte flipped likewise
 *   s BYTES           a secret file
 */
#include "conn/handshake.h"

#include "conn/tls.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <string.h>
#include <unistd.h>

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
    for (size_t at = 0, count; sound && at < step->length && handshake_missing(&side);
         at += count) {
        count = least(1 + step->bytes[at], least(step->length - at, handshake_missing(&side)));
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

/* ---- TLS ---- */

/* A stream, and the other end of its socket. */
typedef struct {
    conn_stream *stream;
    int wire;
    covey_status status;
    bool heard;
} tls_side;

static tls_side tls_side_open(bool dialer)
{
    int ends[2];
    tls_side side = {.status = COVEY_PENDING};
    expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    expect_ok(conn_stream_create(ends[0], &side.stream));
    expect_ok(tls_start(side.stream, &secret, dialer));
    side.wire = ends[1];
    return side;
}

static void tls_side_close(const tls_side *side)
{
    conn_stream_close(side->stream);
    close(side->wire);
}

/* Once it is in, it says its word. It may hear nothing but the same. */
static void tls_side_step(tls_side *side)
{
    char word[] = "word", heard[64];
    int error;
    if (side->status == COVEY_PENDING &&
        (side->status = tls_shake(side->stream, &error)) == COVEY_OK)
        (void)conn_stream_write(side->stream, &(struct iovec){word, sizeof word}, 1, STREAM_NO_FD);
    if (side->status != COVEY_OK)
        return;
    ssize_t count = conn_stream_read(side->stream, &(struct iovec){heard, sizeof heard}, 1, NULL);
    expect(count < 0 ||
           (!side->heard && count == sizeof word && !memcmp(heard, word, sizeof word)));
    side->heard |= count > 0;
}

static bool stranger_speaks_tls(const script *step, bool to_dialer)
{
    tls_side side = tls_side_open(to_dialer);
    (void)send(side.wire, step->bytes, step->length, MSG_NOSIGNAL);
    tls_side_step(&side);
    expect(side.status != COVEY_OK);
    tls_side_close(&side);
    return side.status == COVEY_PENDING;
}

/* A flip may be harmless, since TLS ignores the version in the headers of its first records. */
static bool sides_meet_by_tls(size_t piece, uint64_t flipped, uint8_t mask)
{
    tls_side sides[2] = {tls_side_open(true), tls_side_open(false)};
    uint64_t passed = 0;
    for (size_t turn = 0, idle = 0; idle < 3; turn++) {
        uint8_t bytes[100];
        tls_side_step(&sides[turn % 2]);
        ssize_t count = recv(sides[turn % 2].wire, bytes, piece, 0);
        idle = count > 0 ? 0 : idle + 1;
        if (count <= 0)
            continue;
        if (flipped - passed < (size_t)count)
            bytes[flipped - passed] ^= mask;
        passed += (size_t)count;
        (void)send(sides[1 - turn % 2].wire, bytes, (size_t)count, MSG_NOSIGNAL);
    }
    bool talked = sides[0].heard && sides[1].heard;
    expect(talked || (mask && flipped < passed));
    tls_side_close(&sides[0]);
    tls_side_close(&sides[1]);
    return talked;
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
        else if (step.command == 't')
            sound &= sides_meet_by_tls(1 + script_number(&step, 0) % 100, script_number(&step, 1),
                                       (uint8_t)script_number(&step, 2));
        else if (step.command == 'D' || step.command == 'L')
            sound &= stranger_speaks_tls(&step, step.command == 'D');
        else if (step.command == 's')
            sound &= secret_read(&step);
        else
            sound &= stranger_speaks(&step, step.command == 'd');
    }
    return sound;
}
