#include "rdma/peer/peer_record.h"

#include "rdma/engine/operation.h"
#include "rdma/engine/services.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_LOST_CONTACTS 16384

typedef struct {
    covey_peer id;
    list_node lost; /* oldest first */
    kept_error loss;
    bool has_secret;
    shared_secret secret;
    list_node connects;
} contact;

/* covey_transport_bind()'s bytes. Numbers are little-endian, and the secret may be left off. */
typedef struct __attribute__((packed)) {
    char magic[6];
    uint16_t port;
    uint64_t id;
    uint8_t host[16];
    shared_secret secret;
} bind_bytes;

static const char bind_magic[6] = {'c', 'o', 'v', 'e', 'y', 1};

/* A connect, or a watch. */
typedef struct {
    operation op;
    covey_peer id;
    list_node node;
} contact_wait;

static contact *contact_get(covey_transport *transport, covey_peer id)
{
    contact *known = map_get(&transport->contacts, id);
    if (known || !(known = calloc(1, sizeof *known)))
        return known;
    known->id = id;
    list_init(&known->lost);
    list_init(&known->connects);
    if (map_put(&transport->contacts, id, known) == COVEY_OK)
        return known;
    free(known);
    return NULL;
}

const shared_secret *contact_secret(const covey_transport *transport, covey_peer id)
{
    const contact *known = map_get(&transport->contacts, id);
    return known && known->has_secret ? &known->secret : &transport->secret;
}

const kept_error *contact_loss(const covey_transport *transport, covey_peer id)
{
    const contact *known = map_get(&transport->contacts, id);
    bool lost = known && known->loss.status != COVEY_OK && !map_get(&transport->peers, id);
    return lost ? &known->loss : NULL;
}

static void loss_forget(covey_transport *transport, contact *known)
{
    transport->lost_contact_count -= !list_empty(&known->lost);
    list_remove(&known->lost);
    kept_clear(&known->loss);
}

static void wait_end(contact_wait *wait)
{
    list_remove(&wait->node);
    operation_end(&wait->op);
}

void contact_connected(covey_transport *transport, covey_peer id)
{
    contact *known = map_get(&transport->contacts, id);
    if (!known)
        return;
    loss_forget(transport, known);
    LIST_FOR_EACH (node, &known->connects) {
        wait_end(CONTAINER_OF(node, contact_wait, node));
    }
}

void contact_lost(covey_transport *transport, const peer *lost)
{
    contact *known = contact_get(transport, lost->pair.peer);
    if (!known)
        return;
    loss_forget(transport, known);
    kept_set(&known->loss, COVEY_PEER_LOST, "%s", kept_text(&lost->anchor.closed));
    list_append(&transport->lost_contacts, &known->lost);
    if (++transport->lost_contact_count <= MOST_LOST_CONTACTS)
        return;
    contact *oldest = CONTAINER_OF(transport->lost_contacts.next, contact, lost);
    loss_forget(transport, oldest);
    if (list_empty(&oldest->connects))
        free(map_remove(&transport->contacts, oldest->id));
}

void contacts_clear(covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->contacts) {
        kept_clear(&((contact *)entry->value)->loss);
        free(entry->value);
    }
    map_clear(&transport->contacts);
}

static void wait_abort(operation *op, covey_status status)
{
    contact_wait *wait = CONTAINER_OF(op, contact_wait, op);
    kept_set(&op->result, status, "the wait for peer %016" PRIx64 " %s", wait->id,
             abort_words(status));
    wait_end(wait);
}

static void wait_peer_lost(operation *op, const peer *lost)
{
    contact_wait *wait = CONTAINER_OF(op, contact_wait, op);
    if (lost->pair.peer != wait->id)
        return;
    kept_catch(&op->result, kept_raise(&lost->anchor.closed));
    wait_end(wait);
}

static const operation_kind wait_kind = {
    .future = {OPERATION_FUTURE}, .abort = wait_abort, .peer_lost = wait_peer_lost};

static covey_status wait_begin(covey_transport *transport, covey_peer id, covey_duration timeout,
                               contact_wait **made)
{
    COVEY_TRY(transport_check_open(transport));
    contact_wait *wait = calloc(1, sizeof *wait);
    if (!wait)
        return fail_no_memory();
    wait->id = id;
    list_init(&wait->node);
    operation_begin(&wait->op, transport, &wait_kind, timeout);
    *made = wait;
    return COVEY_OK;
}

covey_future *covey_transport_monitor(covey_transport *transport, covey_peer id)
{
    if (!transport || !id)
        return future_ended(fail(COVEY_INVALID, "the transport is NULL, or the peer 0"));
    contact_wait *wait = NULL;
    transport_lock(transport);
    const kept_error *loss = contact_loss(transport, id);
    covey_status status = loss ? kept_raise(loss) : wait_begin(transport, id, COVEY_FOREVER, &wait);
    status = transport_unlock_with(transport, status);
    return wait ? &wait->op.future : future_ended(status);
}

static covey_status bind_write(covey_transport *transport, bool with_secret, uint8_t *bytes,
                               size_t *length)
{
    if (!transport || !bytes || !length)
        return fail(COVEY_INVALID, "an argument of covey_transport_bind() is NULL");
    bind_bytes bound = {.port = htole16(transport->address.port),
                        .id = htole64(transport->id),
                        .secret = transport->secret};
    memcpy(bound.magic, bind_magic, sizeof bind_magic);
    memcpy(bound.host, transport->address.host, sizeof bound.host);
    *length = with_secret ? sizeof bound : offsetof(bind_bytes, secret);
    memcpy(bytes, &bound, *length);
    return COVEY_OK;
}

covey_status covey_transport_bind(covey_transport *transport, uint8_t bytes[COVEY_BIND_BYTES],
                                  size_t *length)
{
    return bind_write(transport, transport && !transport->of_job, bytes, length);
}

void transport_guard_secret(covey_transport *transport)
{
    transport->of_job = true;
}

covey_status transport_bind_in_job(covey_transport *transport, uint8_t bytes[COVEY_BIND_BYTES],
                                   size_t *length)
{
    return bind_write(transport, !transport->secret_given, bytes, length);
}

static covey_status connect_begin(covey_transport *transport, const bind_bytes *bound,
                                  bool has_secret, covey_duration timeout, contact_wait **wait)
{
    covey_peer id = le64toh(bound->id);
    COVEY_TRY(transport_check_open(transport));
    contact *known = contact_get(transport, id);
    if (!known)
        return fail_no_memory();
    if (has_secret) {
        known->has_secret = true;
        known->secret = bound->secret;
    }
    net_address address = {.port = le16toh(bound->port)};
    memcpy(address.host, bound->host, sizeof address.host);
    peer *remote;
    COVEY_TRY(peer_get(transport, id, &address, &remote));
    if (remote->state == PEER_UP)
        return COVEY_OK;
    COVEY_TRY(wait_begin(transport, id, timeout, wait));
    list_append(&known->connects, &(*wait)->node);
    return COVEY_OK;
}

covey_future *covey_transport_connect(covey_transport *transport, const void *bytes, size_t length,
                                      covey_duration timeout, covey_peer *id)
{
    if (!transport)
        return future_ended(fail(COVEY_INVALID, "the transport is NULL"));
    bind_bytes bound = {0};
    if (bytes && (length == sizeof bound || length == offsetof(bind_bytes, secret)))
        memcpy(&bound, bytes, length);
    if (memcmp(bound.magic, bind_magic, sizeof bind_magic) != 0 || !bound.id)
        return future_ended(fail(
            COVEY_INVALID, "these %zu bytes did not come from covey_transport_bind()", length));
    timeout = timeout ? timeout : transport->transfer_timeout;
    if (id)
        *id = le64toh(bound.id);
    contact_wait *wait = NULL;
    transport_lock(transport);
    covey_status status = transport_unlock_with(
        transport, connect_begin(transport, &bound, length == sizeof bound, timeout, &wait));
    return wait ? &wait->op.future : future_ended(status);
}

bool covey_transport_connected(covey_transport *transport, covey_peer id)
{
    if (!transport)
        return false;
    transport_lock(transport);
    const peer *remote = map_get(&transport->peers, id);
    bool connected = remote && remote->state == PEER_UP && peer_seems_alive(remote);
    transport_unlock(transport);
    return connected;
}
