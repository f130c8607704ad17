/*
 * One direction of a channel: covey/channel_protocol.h's arithmetic under rdma/channel/sender.c's
 * rules, on a network that lands writes in any order and reads each source as late as it can.
 *
 * Byte n of the stream has the value n + 1. The receiver must see exactly those values, all of
 * them, and then the end; and nobody may wait for ever. Each -DWITHOUT_* removes one rule, and must
 * make the check fail.
 */
#define RING 4
#define SLOT 2
#define SIGNAL 2
#define LANES 2
#define WRITES 3
#define TOTAL 9

#define CREDIT LANES
#define COUNTERS (LANES + 1)
#define LANE(cursor) ((cursor) / SLOT % LANES)
#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define PIECE(cursor, limit, wanted) MIN(MIN(SIGNAL - (cursor) % SIGNAL, (limit) - (cursor)), wanted)

#ifdef WITHOUT_CREDIT_WAIT
#define LIMIT TOTAL
#else
#define LIMIT MIN(TOTAL, counter[CREDIT] + RING)
#endif

#ifdef WITHOUT_FLUSH
#define FLUSHED true
#else
#define FLUSHED (counter[0] == due[0] && counter[1] == due[1])
#endif

typedef Write { byte start; byte bytes; bool registered; bool landed }

byte ring[RING], staging[RING];
byte source_reused_below;  /* the user has overwritten registered sources below this cursor */
byte sent, received;
Write writes[WRITES];
byte posted, retired;

byte counter[COUNTERS];    /* as the reader sees it */
byte due[COUNTERS], started[COUNTERS];
byte flying[2 * COUNTERS]; /* counter writes in flight; the rules leave the second place empty */
bool ended;

hidden byte i, j, value, blocked;

active proctype sender()
{
    do
    :: atomic {
        sent < LIMIT && posted - retired < WRITES ->
        if :: writes[posted % WRITES].bytes = 1 :: writes[posted % WRITES].bytes = 2 fi;
        if :: writes[posted % WRITES].registered = true :: skip fi;
        d_step {
            value = PIECE(sent, LIMIT, writes[posted % WRITES].bytes);
            writes[posted % WRITES].start = sent;
            writes[posted % WRITES].bytes = value;
            for (i : 1 .. value) {
                staging[sent % RING] =
                    (writes[posted % WRITES].registered -> staging[sent % RING] : sent + 1);
                sent++
            }
#ifdef WITHOUT_DATA_FIRST
            due[LANE(sent - 1)] = sent;
#endif
#ifdef WITHOUT_DRAIN
            source_reused_below = sent;
#endif
            posted++
        }
    }
    :: atomic { sent == TOTAL && retired == posted && FLUSHED -> ended = true; break }
    od
}

/* A write lands and completes: its lane's counter is due up to the lane's first open write. */
inline land(w)
{
    for (i : writes[w].start .. writes[w].start + writes[w].bytes - 1) {
        ring[i % RING] = (writes[w].registered -> (i < source_reused_below -> 0 : i + 1)
                                               : staging[i % RING])
    }
    writes[w].landed = true;
    blocked = false;
    for (i : retired .. posted - 1) {
        j = i % WRITES;
        if
        :: LANE(writes[j].start) == LANE(writes[w].start) ->
#ifndef WITHOUT_LANE_ORDER
            blocked = blocked || !writes[j].landed;
#endif
            value = writes[j].start + writes[j].bytes;
            if
            :: !blocked && writes[j].landed && value > due[LANE(writes[j].start)] ->
                due[LANE(writes[j].start)] = value
            :: else
            fi
        :: else
        fi
    }
    do
    :: retired < posted && writes[retired % WRITES].landed ->
        j = retired % WRITES;
#ifndef WITHOUT_DRAIN
        source_reused_below = writes[j].start + writes[j].bytes;
#endif
        writes[j].start = 0; writes[j].bytes = 0;
        writes[j].registered = false; writes[j].landed = false;
        retired++
    :: else -> break
    od;
    skip
}

#define OPEN(w) (writes[w].bytes && !writes[w].landed)

active proctype data_writes()
{
end:
    do
    :: d_step { OPEN(0) -> land(0) }
    :: d_step { OPEN(1) -> land(1) }
    :: d_step { OPEN(2) -> land(2) }
    od
}

/* Comes after the two processes above, hence the 2. */
#define C (_pid - 2)

active [COUNTERS] proctype counter_writes()
{
end:
    do
    :: d_step { due[C] > started[C] && !flying[2 * C] -> started[C] = due[C]; flying[2 * C] = due[C] }
    :: d_step { flying[2 * C] -> counter[C] = flying[2 * C]; flying[2 * C] = 0 }
#ifdef WITHOUT_COUNTER_ORDER
    :: d_step {
        due[C] > started[C] && !flying[2 * C + 1] -> started[C] = due[C]; flying[2 * C + 1] = due[C]
    }
    :: d_step { flying[2 * C + 1] -> counter[C] = flying[2 * C + 1]; flying[2 * C + 1] = 0 }
#endif
    od
}

inline take(wanted)
{
    value = PIECE(received, counter[LANE(received)], wanted);
    for (i : 1 .. value) {
        assert(ring[received % RING] == received + 1);
        received++
    }
    due[CREDIT] = (received % SLOT == 0 -> received : due[CREDIT])
}

active proctype receiver()
{
    do
    :: d_step { counter[LANE(received)] > received -> take(1) }
    :: d_step { counter[LANE(received)] > received -> take(2) }
    :: atomic { ended && counter[LANE(received)] <= received -> assert(received == TOTAL); break }
    od
}
