/* Everything that one actor can ask of another, in one form, wherever the other is. */
#pragma once

#include "actor/actor.h"

/* The numbers travel on the wire. */
typedef enum {
    OPERATION_MESSAGE = 0,
    OPERATION_BOUNCE = 1,
    OPERATION_MONITOR = 2,
    OPERATION_STOP = 3,
    OPERATION_KILL = 4,
    OPERATION_ROOM = 5,
    OPERATION_SYNC = 6, /* answered on arrival, and so after everything sent before it */

    /* The layers above answer the rest, through covey_runtime.services. */
    OPERATION_SPAWN = 7,
    OPERATION_LOOKUP = 8,
    OPERATION_LEASE = 9,
    OPERATION_OFFER_HOST = 10,
    OPERATION_INSPECT = 11,
    OPERATION_TERMINATE = 12,
    OPERATION_SIGNAL = 13,    /* passes one on */
    OPERATION_SIGNALLED = 14, /* reports one */
    OPERATION_PROGRAM = 15,
    OPERATION_MOVED = 16,
    OPERATION_SETTINGS = 17,
    OPERATION_GROUP = 18,
    OPERATION_TOTAL
} operation;

/* Whether it ends actors or procs, whose memory the caller may reuse once it has its answer. */
static inline bool operation_halts(operation what)
{
    return what == OPERATION_STOP || what == OPERATION_KILL || what == OPERATION_TERMINATE;
}

typedef struct {
    operation operation;
    covey_ref to, from;
    const covey_actor_type *sender_type; /* of a one-way message from this process */
    message_view content;
    covey_token *call; /* NULL if no answer is wanted. Borrowed: whoever keeps it retains it. */
    bool stream;       /* the answer must not overtake mail to `from` */
    bool arrived;      /* from another process, so that a full mailbox cannot refuse it */
    uint32_t index;    /* the rank's index among a cast's targets */
    bool filled;       /* out: the mailbox was at its limit already */
} request;

/* On failure nothing was sent, and the call is still open. */
covey_status request_route(covey_runtime *runtime, request *req);

/* The same for a request that is known to be for this process. */
covey_status request_deliver(covey_runtime *runtime, request *req);

/* Calls `to` for an operation. `message` may be NULL. */
covey_future *request_call(covey_ctx *ctx, covey_ref to, operation what,
                           const ProtobufCMessage *message, covey_duration timeout);

/*
 * Sends `sender` a covey.Undelivered about its message to `to`. `content` may be NULL. Returns
 * whether that is in the sender's mailbox, which cannot be known of another process.
 */
bool request_bounce(covey_runtime *runtime, covey_ref sender, covey_ref to, covey_status status,
                    const char *reason, const message_view *content);
