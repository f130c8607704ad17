/*
 * Back-pressure on messages to another process. It has two parts.
 *
 * A *window* bounds the bytes on their way to a process. The receiver gives credit as they arrive,
 * whatever its actors are doing. Credit goes ahead of the reply, so a caller that waits for each
 * reply is never refused. Once it is full, Covey's own messages may use a *reserve* of the same
 * size, so that a program that streams to a process does not make its weight syncs with that one
 * fail.
 *
 * A message that finds a mailbox full brings back FRAME_FULL, ahead of any later credit, and the
 * sender then refuses that one actor until it has room. So for each sender a mailbox passes its
 * limit by little more than a window, and it holds no other actor up.
 */
#pragma once

#include "actor/call.h"
#include "base/map.h"
#include "net/frame.h"

typedef struct net_peer net_peer;

/* Small and large messages have a window each: index 0 and 1. */
typedef struct {
    /* As a sender, under the peer's lock. */
    uint64_t unacknowledged[2];
    uint64_t reserve_used;
    id_map full; /* its actors that take no more */
    list_node room_waiters;

    /* As a receiver, on the loop. */
    uint64_t uncredited[2];
    uint64_t last_full; /* the actor last reported since credit was given */
} peer_flow;

static inline bool frame_is_large(const frame *content)
{
    return content->payload.length > SMALL_MESSAGE_BYTES;
}

/* Under the peer's lock: fails with COVEY_FULL if the message must wait; counts a sent one. */
covey_status flow_check(const net_peer *to, const frame *message);
void flow_charge(net_peer *to, const frame *message);

/* Any thread. Ends `call` when a message to the actor is worth trying again. */
covey_status flow_await_room(net_peer *to, uint64_t actor, covey_token *call);

/* On the loop: a message has come; it found its mailbox full. */
void flow_give_credit(net_peer *from, const frame *message);
void flow_report_full(net_peer *from, uint64_t actor);

/* The sender's side of those. Marking is false if it changed nothing. */
void flow_take_credit(net_peer *to, const frame_header *credit);
bool flow_mark_full(net_peer *to, uint64_t actor);
void flow_unmark_full(net_peer *to, uint64_t actor);

/* Once the peer is marked as lost: wakes whoever waits for room. */
void flow_lost(net_peer *gone);
