/*
 * Frames over one authenticated stream. A link never stops reading, so that two ends which both
 * have much to send cannot block each other.
 *
 * Small frames leave in the order sent. A large one goes in fragments, and small ones pass it
 * unless they have the same order key. A link on a Unix socket moves to shared memory when it is
 * busy.
 */
#pragma once

#include "conn/stream.h"
#include "net/frame.h"

#define ORDER_NONE ((uint64_t)0)
#define ORDER_ALL UINT64_MAX

typedef struct net_link net_link;

/* These run on the loop. The first two may close the link. */
typedef struct {
    void (*received)(void *arg, const frame *content);
    void (*broken)(void *arg, const char *cause);
    void (*drained)(void *arg); /* see link_is_congested() */
} link_events;

/* On the loop. Takes over `stream`, even on failure. */
covey_status link_open(event_loop *loop, conn_stream *stream, const link_events *events, void *arg,
                       net_link **opened);

/* On the loop, when no other thread can be sending. What has not been written is lost. */
void link_close(net_link *link);

/* Any thread. Fails only for memory, with nothing sent. A large payload should be shared. */
covey_status link_send(net_link *link, const frame *content, uint64_t order);

/*
 * Any thread. Whether more than `limit` bytes of small frames and of answers wait, besides the
 * large frame that is being sent. If so, `drained` runs when half of that is left.
 */
bool link_is_congested(net_link *link, size_t limit);

/* Drops the large FRAME_WITHDRAWABLE frames with that kind, target and call, even if half sent. */
void link_withdraw(net_link *link, const frame_header *answer);

/* On the loop: reads once if bytes are waiting, and says whether they were. */
bool link_read_waiting(net_link *link);

typedef enum {
    LINK_TCP,
    LINK_UNIX,
    LINK_RING,
} link_kind;

/* How its input comes now. */
link_kind link_kind_of(const net_link *link);
