/*
 * What this side holds of a peer's memory. export.h is the owner's side, and describes a drop.
 *
 * A remote_buffer has a buffer's keys for each backend that was tried: `attach` asks for them, and
 * `keys` answers. It lasts until the owner invalidates it. A remote_grant has a grant's spans. A
 * transfer through a grant uses both, so a revoke leaves the mapping in place for the next grant.
 *
 * A remote_buffer's `access` is what the buffer's own handle allows. That is nothing if the buffer
 * is `grants_only`: its keys can then be used only together with a remote_grant.
 */
#pragma once

#include "rdma/engine/spans.h"
#include "rdma/link/link.h"

#define BUFFER_GENERATION 1

/* The lanes that a buffer's registration, or its keys, serve. See `region_widen` in backend.h. */
typedef enum {
    REGISTERED_NOT,
    REGISTERED_NEAR, /* all of them, for a backend that cannot widen */
    REGISTERED_WIDE,
} registration_reach;

/* Why a backend cannot use a buffer. If the cause is a shortage, it lasts only REFUSAL_LIFE. */
typedef struct {
    kept_error error;
    int64_t since;
} passing_refusal;

/* Raises the refusal, or clears it if it has expired. */
covey_status refusal_check(passing_refusal *refusal);

/* A peer's state for this layer. */
typedef struct peer_memory {
    id_map remote_buffers; /* by id */
    id_map remote_grants;  /* by generation */
    id_map exports;        /* what it holds of ours: by a buffer's id, or a grant's generation */
} peer_memory;

/* What remote buffers and remote grants share. */
typedef struct {
    dependency dependency;
    peer *owner;
    uint64_t id, generation; /* the second is BUFFER_GENERATION, or else identifies a grant */
    covey_access access;
    bool invalidated; /* import_free() owes the owner an `invalidate_ack` */
    unsigned awaited; /* unanswered requests and imports in progress; these delay the release */
} peer_import;

typedef enum {
    KEYS_IDLE,
    KEYS_QUEUED, /* in the link's `wanted` */
    KEYS_ASKED,
    KEYS_IMPORTING,
} keys_state;

typedef struct {
    keys_state state;
    int backend;
    list_node wanted;
    registration_reach reach, asked;
    void *objects[REGISTERED_WIDE + 1]; /* by reach; older paths go on using the near ones */
    bool imported[REGISTERED_WIDE + 1];
    char *direct;            /* the buffer's address here, if the CPU can reach it */
    passing_refusal refusal; /* to go beyond `reach` */
} imported_keys;

typedef struct {
    peer_import base;
    bool described; /* keys were imported, so `bytes`, `device` and `misalignment` are known */
    uint64_t bytes;
    covey_device device;
    uint32_t misalignment;
    bool needs_flush; /* after a NIC has written to it */
    work_item releasing;
    imported_keys keys[MOST_BACKENDS];
} remote_buffer;

typedef struct {
    peer_import base;
    span_set spans; /* known once nothing is awaited */
} remote_grant;

/* These find or create it. The peer must not be lost. A new remote_grant is asked for at once. */
covey_status remote_buffer_get(peer *owner, uint64_t id, remote_buffer **found);
covey_status remote_grant_get(peer *owner, uint64_t id, uint64_t generation, remote_grant **found);

/*
 * Call when a path lets go. If no keys were ever asked for, the owner will never send `invalidate`,
 * so this frees it once it is unused.
 */
void remote_buffer_put(remote_buffer *remote);

/* COVEY_OK once the keys are imported, COVEY_PENDING until then (it asks), or the refusal. */
covey_status remote_buffer_keys(remote_buffer *remote, peer_link *link, registration_reach reach);

/* The backend's object for the widest keys that have been imported. */
static inline void *remote_buffer_object(const remote_buffer *remote, int backend)
{
    return remote->keys[backend].objects[remote->keys[backend].reach];
}

/* Records what the owner says that the buffer's own handle allows. Once given, that stays. */
void remote_buffer_allow(remote_buffer *remote, covey_access access);

/* Clears cached errors, so that remote_buffer_keys() asks again. */
void remote_buffer_forget_refusals(remote_buffer *remote);

/* Closes everything that was imported from a peer that is lost. */
void imports_close(peer *owner);

/* Sends any of the messages whose body is a TransportItem, unless the peer is lost. */
void item_send(peer *remote, Wire__TransportMessage__BodyCase body, uint64_t id,
               uint64_t generation, const char *backend);

inbound_fn import_on_keys, import_on_grant, import_on_invalidate;
