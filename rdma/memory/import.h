/*
 * What this side holds of a peer's memory.
 *
 * An *attachment* has a buffer's keys, for each backend that was tried, and lasts until the owner
 * recalls it. A *permit* has a grant's spans. Transfers through a grant use both, so a revoke
 * leaves the mapping in place for the next grant.
 *
 * An attachment's `access` is what the buffer's own handle allows. That is nothing for a buffer
 * that is `grants_only`, whose keys are then of use only together with a permit.
 */
#pragma once

#include "rdma/engine/spans.h"
#include "rdma/link/link.h"

#define BUFFER_GENERATION 1

/* What attachments and permits share. */
typedef struct {
    anchor anchor;
    peer *owner;
    uint64_t id, generation;
    covey_access access;
    bool recalled;    /* the owner waits to hear that it has been given back */
    unsigned awaited; /* answers that the owner has yet to give, and imports in progress */
} import;

typedef enum {
    KEYS_UNASKED,
    KEYS_WANTED,
    KEYS_ASKED,
    KEYS_IMPORTED,
    KEYS_REFUSED,
} keys_state;

typedef struct {
    keys_state state;
    int backend;
    list_node wanted;
    void *object;
    char *direct; /* the buffer's address here, if the CPU can reach it */
    kept_error refusal;
} attached_keys;

typedef struct {
import base;
    bool described; /* keys were imported, so the next three are known */
    uint64_t bytes;
    covey_device device;
    uint32_t misalignment;
    int usual_backend; /* the one last chosen freely for host memory */
    work_item releasing;
    attached_keys keys[MOST_BACKENDS];
} attachment;

typedef struct {
import base;
    span_set spans; /* known once nothing is awaited */
} permit;

/* These find or make it, and the peer is not lost. A new permit is asked for at once. */
covey_status attachment_get(peer *owner, uint64_t id, attachment **found);
covey_status permit_get(peer *owner, uint64_t id, uint64_t generation, permit **found);

/* A route has let go. Frees it if it is unused and unknown to the owner, who never recalls it. */
void attachment_put(attachment *remote);

/* COVEY_OK once the keys are imported, COVEY_PENDING until then (it asks), or the refusal. */
covey_status attachment_keys(attachment *remote, peer_link *link);

/* Records what the owner says that the buffer's own handle allows. Once given, that stays. */
void attachment_allow(attachment *remote, covey_access access);

/* attachment_keys() asks for those again. */
void attachment_forget_refusals(attachment *remote);

/* The peer is lost. */
void imports_close(peer *owner);

inbound_fn attach_on_keys, attach_on_permit, attach_on_recall;
