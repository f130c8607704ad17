/*
 * The failure detector: a process that has been silent for a lease counts as dead.
 *
 * Each established connection has a watch. The watches on one remote process, on whatever loops,
 * share their evidence and their verdict: bytes on any of their connections count for all, and when
 * one finds the process silent, all report it. Time in a debugger is not silence (witness.h).
 */
#pragma once

#include "conn/witness.h"

#include <limits.h>

/* A connection that is silent for this many leases is given up alone, even if its process lives. */
#define STREAM_LEASES 3

typedef struct liveness_watch liveness_watch;

/* All run on the watch's loop, with no lock held. */
typedef struct {
    /* Sends a heartbeat. Returns false while nothing is expected from the other end. */
    bool (*beat)(liveness_watch *watch);

    /* The verdict, which covey_error() puts in words. No event follows it. */
    void (*silent)(liveness_watch *watch);

    /* A probe has got through, and is about to be closed. May be NULL. */
    void (*probed)(liveness_watch *watch, conn_stream *probe);
} liveness_events;

typedef struct {
    event_loop *loop;
    const liveness_events *events;
    conn_stream *stream;
    const Wire__Identity *identity; /* from the other end's hello; read only by the start */
    covey_duration lease;           /* the shorter of the two ends' sets the pace of heartbeats */
    bool same_host;

    /* Where to probe; with no secret, this end does not. Both must outlive the watch. */
    const net_address *address;
    const shared_secret *secret;
    port_purpose purpose;
} liveness_options;

/* All zero is stopped. Its fields are liveness.c's. */
struct liveness_watch {
    liveness_options options;
    uint64_t process;
    char host_name[HOST_NAME_MAX + 1]; /* of that process; its owner may read this */
    Wire__Testimony question;          /* about that process */
    net_address witness;               /* its port is 0 if there is none */
    bool may_be_suspended;

    /* Under the lock of the process's table of watches. */
    liveness_watch *next;
    bool listed;
    bool condemned;  /* another watch has found the process silent */
    int64_t proven;  /* when a probe last got through */
    int64_t vouched; /* when the process was last known to be in a debugger */

    /* The loop's. */
    loop_timer timer;
    net_dial *probe;
    witness_inquiry inquiry;
    covey_duration interval;
    int64_t last_beat, due;
    bool expecting;
    covey_duration process_silence, stream_silence; /* not counting this process's own stalls */
    int64_t last_close_call;
};

/* Call it before the first liveness_identify(). The child of a fork must call it again. */
covey_status liveness_init(void);

typedef struct {
    Wire__Identity message;
    Wire__Address witness;
    char host_name[HOST_NAME_MAX + 1];
} own_identity;

/* What this process says of itself in a hello. Returns the message in `own`. */
Wire__Identity *liveness_identify(covey_duration lease, own_identity *own);

/*
 * This process can ask the witnesses of the job with this secret, and `witness` (may be NULL)
 * answers for it. With `is_controller`, its child processes wait for it while it is stopped.
 */
void liveness_join_job(const shared_secret *secret, const Wire__Address *witness,
                       bool is_controller);

/* While the job is suspended, nobody's silence counts. */
void liveness_suspend(bool suspended);

/* On the loop. */
void liveness_start(liveness_watch *watch, const liveness_options *options);

/* On the loop, before the stream is closed. The watch need not have started. */
void liveness_stop(liveness_watch *watch);

/* Any thread: ends the events, except one that is under way. liveness_stop() must follow. */
void liveness_withdraw(liveness_watch *watch);

/* Any thread: a probe from the other end has arrived. */
void liveness_prove(liveness_watch *watch);

/* On the loop: whether the other end was lately silent, or this stalled, for most of a lease. */
bool liveness_nearly_expired(const liveness_watch *watch);
