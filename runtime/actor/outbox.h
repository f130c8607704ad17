/* An actor's messages that wait for room at their receivers. */
#pragma once

#include "actor/request.h"

typedef struct outbox_target outbox_target;

/* How messages reach one kind of target. */
typedef struct {
    /* Of the request, `from`, `sender_type` and `content` are set. */
    covey_status (*send)(covey_runtime *runtime, const outbox_target *to, request *req);
    covey_future *(*room)(covey_ctx *ctx, const outbox_target *to);
    void (*release)(const outbox_target *to); /* may be NULL */
} outbox_way;

struct outbox_target {
    const outbox_way *way;
    covey_ref ref;    /* for a mesh, only `actor`: the key of its actors */
    covey_mesh *mesh; /* NULL for one actor */
};

/* covey_send_when_room() to either kind. It releases the target, at once or later. */
covey_future *outbox_send(covey_ctx *ctx, const outbox_target *to, const ProtobufCMessage *message);
