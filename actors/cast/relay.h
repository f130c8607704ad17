/* One process's part in a cast: passing it on, and passing its results back. All on the loop. */
#pragma once

#include "actors/cast/tree.h"

typedef struct cast_relay cast_relay;

/* Hears of a cast where it began. */
typedef void relay_sink_fn(void *arg, const Wire__Report *report, const message_view *payload);

typedef struct {
    const Wire__Cast *header; /* copied, but what it points to is lent until a report says done */
    cast_tree *tree;          /* the top one stands for the sender */
    const message_view *payload; /* shared */
    relay_sink_fn *sink;
    void *arg;

    /* If the sender's own proc is a target: the call that it has delivered itself. Taken over. */
    covey_token *own_call;
    uint32_t own_index;
    bool own_filled;
} relay_origin;

/* The sink is called later, never from here. NULL, with `own_call` left, if there is no memory. */
cast_relay *relay_begin(job_state *job, const relay_origin *origin);

void relay_cancel(cast_relay *relay);

/*
 * Tells a proc directly that this cast is over for it, and so are those before it. One that a lost
 * agent still holds is then skipped as a repeat, and cannot arrive after later direct messages.
 */
void relay_fence(const cast_relay *relay, net_peer *proc);

/* The network's events. */
void relays_receive(job_state *job, net_peer *from, const frame *content);
void relays_lose(job_state *job, net_peer *gone);

/* Once every peer is lost: lets go of the casts that wait for a new parent. */
void relays_close(job_state *job);
void relays_free(job_state *job);
