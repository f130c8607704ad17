/* What the files of a cast share. order.c says how it leaves. */
#pragma once

#include "actor/values.h"
#include "actors/cast/cast.h"
#include "actors/cast/relay.h"

typedef struct mesh_cast mesh_cast;

typedef struct {
    _Atomic bool known;
    covey_status status;
    char *cause;
    reply_slot reply;
    uint32_t arrival; /* not of this rank: the index of the result that came in this place */
} rank_result;

/* Ranks of a cast that leave together. Most casts have one leg. */
typedef struct {
    list_node node;
    mesh_cast *cast;
    const uint32_t *indices; /* NULL: all of the route's */
    uint32_t count;
    uint32_t epoch; /* if it differs from the barrier's */
    bool queued;
    cast_relay *relay;
} subcast;

static inline uint32_t subcast_index(const subcast *sub, uint32_t at)
{
    return sub->indices ? sub->indices[at] : at;
}

struct mesh_cast {
    covey_future future;
    job_state *job;
    cast_request asked;
    Wire__Cast header;
    Covey__Ref sender;
    int64_t began;
    list_node unsent, open; /* the job's lists */
    size_t charge;
    bool counted;
    net_barrier barrier; /* once the cast is slow, `lifted` says which ranks have it */
    arena memory;

    /* If the sender's own proc is a target: the call that it has delivered itself. */
    covey_token *own_call;
    uint32_t own_index;
    bool own_filled;
    bool withdrawn; /* it has been refused since it took its place in the order, and goes nowhere */

    loop_task start, cancel;
    _Atomic bool cancel_posted;
    loop_timer deadline;

    /* The loop's, for leaving. */
    struct direct_wait *wait;
    uint32_t awaited_mail;
    bool ready, forced;
    loop_timer patience;
    subcast first;
    list_node held, under_way; /* legs */
    uint32_t unqueued, undone;

    /* The loop's, for results. */
    uint32_t known;
    bool queued, bounced, given_up, results_hold_memory;
    covey_status first_status;
    char *first_cause;
    values_total total;
    reply_slot reduced;

    /* Under the future's lock, for covey_mesh_next(). */
    uint32_t arrived, taken;
    list_node takers;

    char type[NAME_BYTES + 1];
    rank_result results[];
};

static inline bool cast_is_large(const cast_request *asked)
{
    return asked->content.length > SMALL_MESSAGE_BYTES;
}

/* order.c: notes what the cast must follow; and, once it is admitted, lets it leave. */
covey_status cast_find_direct_mail(mesh_cast *cast);
void cast_drop_direct_mail(mesh_cast *cast);
void cast_start(mesh_cast *cast);

/* flow.c. The first is under the job's lock, and the rest on the loop. */
bool cast_has_room(const cast_route *route, bool large);
void cast_note_full(mesh_cast *cast, uint32_t index);
void cast_note_progress(subcast *sub, const Wire__Report *report);
void cast_note_queued(mesh_cast *cast);

/* results.c, on the loop. */
extern const reply_kind cast_kind;
relay_sink_fn subcast_on_report;
void subcast_fail_short(subcast *sub); /* ends one that has no memory to leave */
void cast_on_cancel(loop_task *task);
void cast_on_deadline(loop_timer *timer);
