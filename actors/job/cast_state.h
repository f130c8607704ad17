/* What the three files of a cast share. cast.c says how it works. */
#pragma once

#include "actor/values.h"
#include "actors/job/cast.h"
#include "actors/job/relay.h"

typedef struct {
    _Atomic bool known;
    covey_status status;
    char *cause;
    reply_slot reply;
    uint32_t arrival; /* not of this rank: the index of the result that came in this place */
} rank_result;

typedef struct {
    covey_future future;
    job *job;
    cast_request asked;
    Wire__Cast header;
    Covey__Ref sender;
    relay_origin origin;
    int64_t began;
    list_node unsent, unqueued, open; /* the job's lists */
    size_t charge;
    bool counted, overtaken, bounced;
    bool *reached;   /* once it is slow: which ranks have it; under the job's lock */
    uint64_t number; /* in the order of issue */

    future_watcher synced;
    loop_task start, cancel;
    _Atomic bool cancel_posted;
    loop_timer deadline;

    /* The loop's. */
    relay *relay;
    covey_status first_status;
    char *first_cause;
    values_total total;
    reply_slot reduced;

    /* Under the future's lock, for covey_mesh_next(). */
    uint32_t arrived, taken;
    list_node takers;

    char type[NAME_BYTES + 1];
    rank_result results[];
} cast;

static inline bool cast_is_large(const cast_request *asked)
{
    return asked->content.length > SMALL_MESSAGE_BYTES;
}

/* cast_room.c. The first is under the job's lock, and the rest on the loop. */
bool cast_has_room(const route *way, bool large);
void cast_note_full(cast *sent, uint32_t index);
void cast_note_progress(cast *sent, const Wire__Report *report);

/* cast_future.c, on the loop. */
extern const reply_kind cast_kind;
void cast_fill_results(cast *sent, covey_status status, const char *cause);
void cast_on_report(void *arg, const Wire__Report *report, const parcel *payload);
void cast_on_cancel(loop_task *task);
void cast_on_deadline(loop_timer *timer);
