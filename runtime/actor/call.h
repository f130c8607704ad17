/*
 * A call is a future with a reply. The caller sees the future, and the callee sees the same object
 * as its token. For a remote call each process has one, and when either ends, the network ends the
 * other.
 */
#pragma once

#include "actor/actor.h"
#include "actor/open_calls.h"
#include "base/future.h"

/* A reply, and the messages that have been made from it. */
typedef struct reply_slot {
    envelope *mail;
    struct opened_reply *_Atomic opened;
} reply_slot;

void reply_clear(reply_slot *reply);

/* Takes the reply out of a future that has succeeded; NULL if it has none. */
envelope *call_take_reply(covey_future *future);

/* A call is *parked* when it is on one of an actor's lists, so that the actor's end can end it. */
enum {
    PARKED_KEPT = 1, /* by covey_keep() */
    PARKED_TIMER = 2,
    PARKED_MONITOR = 4,
    PARKED_KILLER = 8,
    PARKED_OWNER = 16, /* a mesh actor's owner: ends at the failure, not only after the cleanup */
    PARKED_FOR_ROOM = 32,
    PARKED_READER = 64, /* of a port */
    PARKED_DELAY = 128, /* of a reserved actor's start, which a stop or a kill cuts short */
    PARKED_ANY = 255,
};

struct covey_token {
    covey_future future;
    covey_runtime *runtime;
    _Atomic bool claimed; /* by whoever ends it */
    bool timed, counted;
    bool shared; /* many wait on it, so none may cancel it */
    uint8_t role;
    uint8_t shard; /* of its reference to the runtime */
    reply_slot reply;
    size_t rank;
    covey_future *whole; /* retained: the call that this is one result of, or NULL */
    loop_timer timer;
    covey_duration timeout;
    covey_ctx *_Atomic parked_at;
    list_node parked;

    /* For a call that an actor of this process waits on. */
    open_call open;
    uint64_t caller;
    covey_ref callee;
    char type[48];
};

/* A user's timeout, with the default for 0. call_create() and call_open() apply it. */
covey_duration call_timeout(const covey_runtime *runtime, covey_duration timeout);

/* With one reference, the caller's. NULL, with covey_error() set, if memory has run out. */
covey_token *call_create(covey_runtime *runtime, covey_duration timeout);

/* The same for a call by `ctx`, which counts towards COVEY_OPEN_CALLS and shows in `covey ps`. */
covey_status call_open(covey_ctx *ctx, const covey_ref *callee, const char *type,
                       covey_duration timeout, covey_token **opened);

/* Whether the future is a call, a monitor or the like that this actor made. */
bool call_is_by(const covey_future *future, const covey_ctx *actor);

static inline covey_token *call_retain(covey_token *call)
{
    covey_future_retain(&call->future);
    return call;
}

static inline void call_release(covey_token *call)
{
    covey_future_release(call ? &call->future : NULL);
}

/* Ends the call and takes over `reply`; or returns false, and leaves it, if the call had ended. */
bool call_end(covey_token *call, covey_status status, const char *message, envelope *reply);

/* Ends the call with a copy of `content`, or with the lack of memory for one. */
void call_answer(covey_token *call, const message_view *content);

/* call_end() with no reply, and call_release(). */
void call_settle(covey_token *call, covey_status status, const char *message);

/*
 * A handler's status as its caller gets it. COVEY_FULL and COVEY_NOT_DELIVERED promise that no
 * handler ran, so a handler that passes one on must not be taken at its word.
 */
static inline covey_status status_once_handled(covey_status status)
{
    return status == COVEY_FULL            ? COVEY_FAILED
           : status == COVEY_NOT_DELIVERED ? COVEY_PEER_LOST
                                           : status;
}

/* The call's future, failed with covey_error() unless `status` is COVEY_OK. Accepts NULL. */
covey_future *call_started(covey_token *call, covey_status status);

/* Under the actor's lock: keeps a reference in `list` until the call ends or is unparked. */
void call_park(covey_ctx *actor, list_node *list, covey_token *call, uint8_t role);

/* Takes the lock, and the oldest call with one of `roles`, whose reference is then the caller's. */
covey_token *call_unpark(covey_ctx *actor, list_node *list, unsigned roles);

/* Unparks the call, if it is parked. The caller holds a reference of its own. */
void call_leave_actor(covey_token *call);

/* Copies a user's message, flat if it can be. */
covey_status envelope_make(covey_runtime *runtime, const ProtobufCMessage *message, uint64_t sender,
                           envelope **mail);
