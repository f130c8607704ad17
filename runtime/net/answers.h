/*
 * Back-pressure on *answers*: replies, and the reports of casts. An answer is never refused, since
 * its handler has run. So when more than a window of them waits on a link, it is the process that
 * they are for that is paused (actor/pause.h), until half of that has left. The answer that is
 * being sent does not count, so a caller that waits for each reply is never paused.
 *
 * An agent makes no replies, but passes on those of its procs. When it gets one for a process that
 * is paused, it sends FRAME_PAUSE back, and FRAME_RESUME when that pause ends.
 *
 * This cannot deadlock. A link is read whatever the actors behind it are doing, and a pause ends
 * with its link's queue, with a pause that is older, or with the loss of the peer.
 */
#pragma once

#include "base/map.h"
#include "net/frame.h"

typedef struct net_peer net_peer;

/* Under the peer's lock. The tables are by the process that is paused. */
typedef struct {
    size_t unchecked; /* bytes since the link's queue was last seen to be short */
    id_map congested; /* pauses for which this link's queue is the cause */
    id_map obeyed;    /* pauses that the peer has asked for */
    id_map requested; /* of the peer */
} peer_answers;

/* As net_peer_send(), for an answer to `caller`. The second is under the peer's lock. */
void answer_send(net_peer *to, const frame *answer, uint64_t order, uint64_t caller);
void answer_send_locked(net_peer *to, const frame *answer, uint64_t order, bool ordered,
                        uint64_t caller);

/* On the loop, as are the rest. Drops what still waits of the answers with that header. */
void answers_withdraw(net_peer *to, const frame_header *answer);

/* An answer for `caller` has come, to be passed on: pauses its source, if `caller` is paused. */
void answers_pass_pause(net_peer *from, uint64_t caller);

/* Takes FRAME_PAUSE and FRAME_RESUME. */
void answers_receive(net_peer *from, const frame_header *header);

/* The link's queue has become short. */
void answers_drained(net_peer *to);

/* Once the peer is marked as lost. */
void answers_lost(net_peer *gone);
