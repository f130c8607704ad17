/* A cast in the process that issued it. cast.h follows one from start to end. */
#pragma once

#include "actors/cast/cast.h"
#include "actors/cast/results.h"

/*
 * Where the message is. A cast only moves down this list, and on the loop. Its future is apart from
 * this: it ends with the last result, or earlier if the caller gives up. Giving up neither
 * withdraws the message nor lowers its barrier.
 */
typedef enum {
    CAST_ISSUED,  /* admitted, but the loop has not seen it */
    CAST_WAITING, /* for the casts before it to leave, and briefly for direct messages */
    CAST_SENT,    /* each rank is on its way, or delayed */
    CAST_QUEUED,  /* each rank has it in its mailbox, or never will; the payload is freed */
} cast_state;

struct mesh_cast {
    covey_future future;
    local_job *job;
    cast_state state;
    cast_spec spec;
    Wire__Cast header;
    Covey__Ref sender;
    char type[NAME_BYTES + 1];
    loop_timer deadline; /* holds a reference while it runs */
    open_call open;      /* listed only if it is a user's call */
    size_t charge;       /* against the window */
    arena memory;

    own_delivery own;
    bool withdrawn; /* `own` failed, so cast_issue() did: it has a place in line, but is not sent */

    cast_order order;
    cast_results results;
};

static inline bool cast_is_large(const cast_spec *spec)
{
    return spec->content.length > SMALL_MESSAGE_BYTES;
}

/* A user's call counts towards COVEY_OPEN_CALLS, has a deadline, and shows in `covey ps`. */
static inline bool cast_is_call(const mesh_cast *cast)
{
    return cast->spec.operation == OPERATION_MESSAGE && !cast->spec.one_way;
}

/* Back-pressure (flow.c). Under members_lock(). */
bool cast_has_room(const cast_route *route, bool large);

/* On the loop, as are the rest: refuses casts to that rank until its mailbox has room. */
void cast_note_full(mesh_cast *cast, uint32_t index);

/* Ranks, or all, have the cast: gives back its charge, and frees the direct messages behind it. */
void cast_note_progress(subcast *sub, const Wire__Report *report);
void cast_note_queued(mesh_cast *cast);
