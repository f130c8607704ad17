/*
 * The way up from a relay: what it tells its parent, and when. All on the loop.
 *
 * A result that there is no memory for is left out, and the sender counts it as lost at the end.
 * A one-way cast has no results to count, so a failure of one that is left out is logged.
 */
#pragma once

#include "actors/cast/gather.h"
#include "net/peer.h"

typedef struct cast_relay cast_relay;

/* relay_review() moves it down this list, and sending the report back to the top. */
typedef enum {
    FLUSH_IDLE,
    FLUSH_TIMED,  /* there is news that can wait for more, and `timer` runs */
    FLUSH_POSTED, /* `task` will send it, and free the relay if that was the last */
} flush_state;

typedef struct {
    gathered_results gathered; /* not yet sent */
    gathered_results endings;  /* a spawn's or a monitor's results, kept to tell a new parent */
    flush_state flush;
    loop_task task;
    loop_timer timer;
    bool told_queued; /* the present parent knows that every branch is queued */
    bool slow;        /* so reports list the ranks that have the cast */
} relay_reports;

/* These add to the next report. */
void relay_add_full(cast_relay *relay, uint32_t index);
void relay_add_failure(cast_relay *relay, uint32_t index, covey_status status, const char *cause,
                       const Wire__Death *death);
void relay_add_reply(cast_relay *relay, uint32_t index, const message_view *reply);
void relay_add_report(cast_relay *relay, const Wire__Report *report, const message_view *payload);

/* Follows every change to a relay, and schedules a report if one is due. */
void relay_review(cast_relay *relay);

/* Sends what has been gathered now, unless that is about to happen. */
void relay_flush(cast_relay *relay);

/* Tells a new parent what may have been lost with the old one. */
void relay_report_again(cast_relay *relay);

/* Answers the FRAME_CAST whose header is `of_cast`. */
void report_send(net_peer *to, const frame_header *of_cast, const Wire__Report *report,
                 const message_view *payload);

/* That cast is cancelled: drops its large replies that are still waiting on the link. */
void reports_withdraw(net_peer *to, const frame_header *of_cast);
