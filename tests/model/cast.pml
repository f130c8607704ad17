/*
 * Casts through relays that are lost: actors/cast/relay.c, branch.c and report.c, with the barrier
 * of runtime/net/barrier.c. Each inline has the name of the function that it follows, and each
 * `d_step` is one turn of a process's loop.
 *
 * The sender reaches one actor, at the leaf, through two agents. It sends a direct message, two
 * mesh calls and another direct message. The actor answers the first call when the last message
 * comes, and never answers the second, which the sender cancels. The direct link may be given up
 * with the first message in it. Either agent, or both, may be lost at any time, and what they had
 * written may still arrive.
 *
 * The actor gets each call exactly once, and everything in the order sent; and both calls end, in
 * every process that is left. Each -DWITHOUT_* removes one rule, and must make the check fail.
 */
#define SENDER 0
#define LEAF 3
#define NOBODY 4
#define LINK(from, to) ((to) * ((to) - 1) / 2 + (from))

typedef relay {
    bool open, cancelled, queued, done, told_queued;
    byte parent, level /* `depth` in the code; spin has taken that name */
}

relay relays[8];
#define R(sequence) relays[2 * self + (sequence) - 1]

chan down[6] = [3] of { byte, bool, byte }; /* sequence, CANCEL, depth */
chan up[6] = [5] of { byte, bool };         /* sequence, done; each report says "queued" */

byte next[3] = { 1, 2, 3 }; /* where each process's branches lead */
byte last_sequence[4];
bool lost[4];

/* 1 is the first direct message, 2 and 3 are the calls, and 4 is the last direct message. */
byte handled;
bool in_flight = true, epoch, passed_epoch;

hidden byte sequence, flag, level, each; /* scratch, within a d_step */

inline handle(message)
{
    assert(message > handled && (message <= 2 || message == handled + 1));
    handled = message
}

inline branch_send(n, is_cancel)
{
    if
    :: !lost[next[self]] ->
        each = (self == SENDER -> 0 : R(n).level + 1);
        down[LINK(self, next[self])] ! n, is_cancel, each
    :: else
    fi
}

inline relay_cancel(n)
{
    if
    :: !R(n).cancelled && !R(n).done ->
        R(n).cancelled = true;
        if
        :: self == LEAF -> R(n).done = true
        :: else -> branch_send(n, true)
        fi
    :: else
    fi
}

inline report_send(to, n, is_done)
{
    if
    :: !lost[to] -> up[LINK(to, self)] ! n, is_done
    :: else
    fi
}

inline relay_free(n)
{
    R(n).open = false; R(n).cancelled = false; R(n).queued = false;
    R(n).done = false; R(n).told_queued = false; R(n).parent = 0; R(n).level = 0
}

#define HAS_NEWS(n) \
    (R(n).open && R(n).parent != NOBODY && \
     (R(n).done || (R(n).queued && !R(n).told_queued)))

inline relay_flush(n)
{
    R(n).told_queued = true;
    report_send(R(n).parent, n, R(n).done);
    if :: R(n).done -> relay_free(n) :: else fi
}

#ifdef WITHOUT_DEPTH
#define IS_NEARER true
#else
#define IS_NEARER (R(sequence).parent == NOBODY || level < R(sequence).level)
#endif

inline repeat_take(from)
{
    if
    :: !R(sequence).open ->
#ifndef WITHOUT_CLOSED_ANSWER
        report_send(from, sequence, true)
#endif
    :: else ->
        if
        :: from != R(sequence).parent && IS_NEARER ->
            R(sequence).parent = from;
            R(sequence).level = level;
#ifndef WITHOUT_REPORT_AGAIN
            R(sequence).told_queued = false
#endif
        :: else
        fi;
        if :: flag && from == R(sequence).parent -> relay_cancel(sequence) :: else fi
    fi
}

#ifdef WITHOUT_SEQUENCE
#define IS_REPEAT R(sequence).open
#else
#define IS_REPEAT (sequence <= last_sequence[self])
#endif

inline cast_receive(from)
{
    down[LINK(from, self)] ? sequence, flag, level;
#ifndef WITHOUT_EPOCH
    if :: self == LEAF -> passed_epoch = epoch :: else fi;
#endif
    if
    :: IS_REPEAT -> repeat_take(from)
    :: else ->
        last_sequence[self] = sequence;
        R(sequence).open = true;
        R(sequence).parent = from;
        R(sequence).level = level;
        if
        :: self == LEAF -> handle(sequence + 1); R(sequence).queued = true
        :: else -> branch_send(sequence, false)
        fi;
        if :: flag -> relay_cancel(sequence) :: else fi
    fi
}

inline report_receive()
{
    up[LINK(self, next[self])] ? sequence, flag;
    if
    :: R(sequence).open && !R(sequence).done -> R(sequence).queued = true; R(sequence).done = flag
    :: else
    fi
}

inline branch_start(n)
{
    if
    :: R(n).open && !R(n).done ->
#ifdef WITHOUT_CANCEL_RESEND
        branch_send(n, false)
#else
        branch_send(n, R(n).cancelled)
#endif
    :: else
    fi
}

/* relays_lose(), where the lost agent is below. */
inline branch_lose()
{
    do :: up[LINK(self, next[self])] ? _, _ :: empty(up[LINK(self, next[self])]) -> break od;
    next[self]++;
#ifdef WITHOUT_RESEND_ORDER
    branch_start(2); branch_start(1)
#else
    branch_start(1); branch_start(2)
#endif
}

/* The same where it is above. The new parent is taken to come before orphan_timer fires. */
inline parent_lose(from)
{
    do :: down[LINK(from, self)] ? _, _, _ :: empty(down[LINK(from, self)]) -> break od;
    for (each : 1 .. 2) {
        if :: R(each).open && R(each).parent == from -> R(each).parent = NOBODY :: else fi
    }
}

#define HAS_CAST(from) (from < self && len(down[LINK(from, self)]) > 0)
#define HAS_REPORT (self < LEAF && len(up[LINK(self, next[self])]) > 0)
#define IS_BELOW(from) \
    (from < self && lost[from] && (HAS_CAST(from) || R(1).parent == from || R(2).parent == from))

proctype process(byte self)
{
end:
    do
    :: d_step { !lost[self] && HAS_CAST(0) -> cast_receive(0) }
    :: d_step { !lost[self] && HAS_CAST(1) -> cast_receive(1) }
    :: d_step { !lost[self] && HAS_CAST(2) -> cast_receive(2) }
    :: d_step { !lost[self] && HAS_REPORT -> report_receive() }
    :: d_step { self != SENDER && HAS_NEWS(1) -> relay_flush(1) }
    :: d_step { self != SENDER && HAS_NEWS(2) -> relay_flush(2) }
    :: d_step { !lost[self] && self < LEAF && lost[next[self]] -> branch_lose(); skip }
    :: d_step { !lost[self] && IS_BELOW(1) -> parent_lose(1); skip }
    :: d_step { !lost[self] && IS_BELOW(2) -> parent_lose(2); skip }
    od
}

proctype loss(byte self)
{
    if
    :: d_step { lost[self] = true; relay_free(1); relay_free(2) }
    :: skip
    fi
}

/* request_receive(), for the first direct message, whose stamp is 0. */
active proctype network()
{
    d_step {
        if :: !passed_epoch -> handle(1) :: else fi;
        in_flight = false
    }
}

inline relay_begin(n)
{
    d_step { R(n).open = true; branch_send(n, false) }
}

init
{
    byte self = SENDER;
    atomic { run process(0); run process(1); run process(2); run process(3) }
    atomic { run loss(1); run loss(2) }

    /* barrier_prepare(): the sync is answered, or barrier_peer_leave() runs. */
    if
    :: !in_flight
    :: epoch = true
    fi;
    relay_begin(1);
    relay_begin(2);
    d_step { relay_cancel(2) }

    /* barrier_lower() lets the last message go, and the actor answers the first call. */
#ifndef WITHOUT_BARRIER
    R(1).queued && R(2).queued;
#endif
    d_step { handle(4); relays[2 * LEAF].done = true }
    R(1).done && R(2).done;
    timeout;
    d_step { for (each : 2 .. 7) { assert(!relays[each].open) }; skip }
}
