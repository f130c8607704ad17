/*
 * Frames over one authenticated stream. A link never stops reading, so that two ends which both
 * have much to send cannot block each other.
 *
 * Small frames leave in the order sent. A large one goes in fragments, and small ones pass it
 * unless they have the same order key.
 */
#pragma once

#include "conn/stream.h"
#include "net/frame.h"

#define ORDER_NONE ((uint64_t)0)
#define ORDER_ALL UINT64_MAX

typedef struct net_link net_link;

/* Both run on the loop, and may close the link. */
typedef struct {
    void (*received)(void *arg, const frame *content);
    void (*broken)(void *arg, const char *cause);
} link_events;

/* On the loop. Takes over `stream`, even on failure. */
covey_status link_open(event_loop *loop, conn_stream *stream, const link_events *events, void *arg,
                       net_link **opened);

/* On the loop, when no other thread can be sending. What has not been written is lost. */
void link_close(net_link *link);

/* Any thread. Fails only for memory, with nothing sent. A large payload should be shared. */
covey_status link_send(net_link *link, const frame *content, uint64_t order);

/* On the loop: reads once if bytes are waiting, and says whether they were. */
bool link_read_waiting(net_link *link);
