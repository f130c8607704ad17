/*
 * When a cast may leave the sender. For each proc it must follow the earlier casts, and the direct
 * messages that were sent before it; net/barrier.h says when those have arrived.
 *
 * Casts to one mesh of procs leave in the order of issue, and each waits only a moment for direct
 * messages. Then it leaves without the procs that are behind. Each of those ranks is *delayed* in a
 * queue for its proc, and leaves by itself in its turn. So a slow proc keeps no other waiting.
 */
#pragma once

#include "actors/cast/relay.h"

typedef struct mesh_cast mesh_cast;

/* Ranks of a cast that leave together, through one relay. Most casts have only one. */
typedef struct {
    list_node node;
    mesh_cast *cast;
    const uint32_t *indices; /* NULL: all of the route's */
    uint32_t count;
    bool link_lost; /* to its one proc, with direct messages that it was to follow */
    bool queued;
    cast_relay *relay;
} subcast;

static inline uint32_t subcast_index(const subcast *sub, uint32_t at)
{
    return sub->indices ? sub->indices[at] : at;
}

/* The loop's, once the cast has started. */
typedef struct {
    net_barrier barrier; /* holds later direct messages, until the cast is queued */
    list_node unsent;    /* in members_domain()'s list, under its lock */
    bool urgent;         /* it waits for no direct message and no delayed rank */
    loop_task start;

    struct direct_wait *waits;
    uint32_t blocking; /* how many of them the whole cast waits for, until `patience` fires */
    loop_timer patience;

    subcast first;                /* the ranks that are not delayed */
    list_node delayed, under_way; /* subcasts */
    uint32_t unqueued, undone;    /* of both */
} cast_order;

/* On the issuing thread: notes the direct messages that the cast must follow. */
covey_status order_prepare(mesh_cast *cast);

/* After order_prepare(), even a failed one: the first if the cast is refused, else the second. */
void order_discard(mesh_cast *cast);
void order_start(mesh_cast *cast);

/* On the loop: the cast waits no longer. */
void order_force(mesh_cast *cast);
