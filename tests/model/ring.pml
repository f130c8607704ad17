/*
 * One direction of a stream that moves from its socket to a ring: runtime/conn/ring_stream.c and
 * ring.c, under the polls of runtime/base/loop_memory.c. Each inline has the name of the function
 * that it follows, and each statement is one access to shared memory or one system call.
 *
 * The writer sends the bytes 1 to BYTES, may offer a ring on the way and withdraw it, and may die
 * between any two writes. The reader may be unable to take the offer. Either may stop polling at
 * any time. The reader must get every byte that was written, in order, before it reports the end,
 * and nobody may sleep for good. Each -DWITHOUT_* removes one rule, and must make the check fail.
 */
#define BYTES 5
#define RING 2
#define BELL 0
#define WITH_OFFER 128

#define OPEN 0
#define ACCEPTED 1
#define WITHDRAWN 2

/* The socket. Back from the reader come only bells. */
chan socket = [BYTES + 2] of { byte };
bool socket_closed, room_bell;

/* Shared memory. */
byte bytes[RING], written, origin, consumed, offer, socket_bytes;
bool in_use, reader_wants_bell = true, writer_wants_bell;

/* Stores that their threads have made, and that nobody else sees yet. */
byte written_buffered;
bool flag_buffered;

byte sent; /* by either way */

active proctype store_buffers()
{
end:
    do
    :: atomic { written_buffered -> written = written_buffered; written_buffered = 0 }
    :: atomic { flag_buffered -> flag_buffered = false; reader_wants_bell = true }
    od
}

/* ---- The writer ---- */

inline sharing_begin()
{
    shared = true;
    socket_bytes = sent;
    in_use = true
}

inline offer_withdraw()
{
#ifdef WITHOUT_OFFER_SWAP
    if :: offer == OPEN -> offer = WITHDRAWN; offered = false :: else -> sharing_begin() fi
#else
    if
    :: atomic { offer == OPEN -> offer = WITHDRAWN; offered = false }
    :: offer == ACCEPTED -> sharing_begin()
    fi
#endif
}

inline write_to_socket()
{
    if
    :: atomic { !offered && offer == OPEN -> offered = true; sent++; socket ! sent + WITH_OFFER }
    :: atomic { sent++; socket ! sent }
    fi
}

/* carrier_await_room(), and poll_rest() for that poll. */
inline room_await()
{
    if
    :: consumed != seen
    :: writer_wants_bell = true;
       if
#ifndef WITHOUT_ROOM_LOOK
       :: consumed != seen
       :: else ->
#else
       ::
#endif
          atomic { room_bell -> room_bell = false }
       fi;
       writer_wants_bell = false
    fi
}

inline write_to_ring()
{
    if :: seen = consumed :: own_written - seen < RING fi; /* consumed_load() */
    if /* restart_if_empty() */
#ifndef WITHOUT_EMPTY_CHECK
    :: seen == own_written -> origin = own_written
#else
    :: origin = own_written
#endif
    :: skip
    fi;
    if
    :: own_written - seen == RING -> room_await()
    :: else ->
        bytes[(own_written - origin) % RING] = sent + 1;
#ifdef WITHOUT_WRITER_FENCE
        atomic { !written_buffered -> sent++; own_written++; written_buffered = own_written }
#else
        atomic { sent++; own_written++; written = own_written }
#endif
        if /* ring_bell_is_due() */
        :: atomic { reader_wants_bell -> reader_wants_bell = false }
           if :: nfull(socket) -> socket ! BELL :: full(socket) fi
        :: else
        fi
    fi
}

active proctype carrier_write()
{
    bool offered, shared;
    byte own_written, seen;
    do
    :: sent < BYTES ->
        if :: offered && !shared && offer == ACCEPTED -> sharing_begin() :: else fi;
        if :: offered && !shared -> offer_withdraw() :: skip fi;
        if :: shared -> write_to_ring() :: else -> write_to_socket() fi
    :: !written_buffered -> socket_closed = true; break /* it dies */
    :: break                                            /* it has no more to say */
    od
}

/* ---- The reader ---- */

inline deliver(value)
{
    received++;
    assert(value == received)
}

inline read_from_socket()
{
#ifdef WITHOUT_LATE_LOOK
    moved = accepted && in_use;
#endif
    atomic {
        if
        :: socket ? got -> came = true
        :: empty(socket) -> came = false; ended = socket_closed
        fi
    }
    if
    :: came && got >= WITH_OFFER ->
        got = got - WITH_OFFER;
        if :: atomic { offer == OPEN -> offer = ACCEPTED; accepted = true } :: skip fi
    :: else
    fi;
    assert(!accepted || offer == ACCEPTED); /* or each end would think the other had moved */
#ifndef WITHOUT_LATE_LOOK
    moved = accepted && in_use;
#endif
    atomic {
        if :: came && (!moved || received < socket_bytes) -> deliver(got) :: else fi;
#ifdef WITHOUT_SOCKET_COUNT
        reads_memory = moved;
#else
        reads_memory = moved && received == socket_bytes;
#endif
        polls = reads_memory;
        got = 0; came = false; moved = false
    }
}

inline ring_read()
{
    if
    :: written != own_consumed ->
        got = origin;
        atomic { deliver(bytes[(own_consumed + RING * BYTES - got) % RING]); got = 0 }
        atomic { own_consumed++; consumed = own_consumed }
#ifndef WITHOUT_ROOM_BELL
        if :: atomic { writer_wants_bell -> writer_wants_bell = false }; room_bell = true :: else fi
#endif
    :: else -> is_empty = true
    fi
}

inline carrier_read()
{
    is_empty = false;
    if :: !reads_memory -> read_from_socket() :: else fi;
    if :: reads_memory -> ring_read() :: else -> is_empty = true fi
#ifdef WITHOUT_DRAIN
    ; is_empty = true
#endif
}

inline carrier_socket_ready()
{
    atomic {
        if :: socket ? _ :: empty(socket) -> ended = socket_closed fi;
        polls = true
    }
    if :: !flag_buffered -> reader_wants_bell = false :: else fi /* loop_poll_start() */
}

inline poll_rest()
{
#ifdef WITHOUT_READER_FENCE
    flag_buffered = true;
#else
    reader_wants_bell = true;
#endif
#ifdef WITHOUT_SECOND_LOOK
    polls = false
#else
    if :: written == own_consumed -> polls = false :: else -> reader_wants_bell = false fi
#endif
}

byte received;

active proctype reader_loop()
{
    bool accepted, moved, came, ended, reads_memory, polls, is_empty, favoured;
    byte got, own_consumed;
end:
    do
    :: !(ended && is_empty) && (len(socket) > 0 || socket_closed) ->
        if :: reads_memory -> carrier_socket_ready() :: else fi;
        carrier_read()
    :: atomic { !reads_memory && !favoured -> favoured = true }; carrier_read() /* loop_favour() */
    :: !(ended && is_empty) && polls && written != own_consumed -> carrier_read()
    :: !(ended && is_empty) && polls && written == own_consumed -> poll_rest()
    od
}

active proctype judge()
{
    atomic { timeout -> assert(received == sent) }
}
