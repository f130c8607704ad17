#include "rdma/peer/peer_record.h"

#include "rdma/engine/transport_op.h"
#include "rdma/peer/bind.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_LOST_RECORDS 16384

typedef struct {
    covey_peer id;
    list_node lost; /* oldest first */
    kept_error loss;
    bool has_secret;
    shared_secret secret;
    list_node connects;
} peer_record;

/* covey_transport_bind()'s bytes. Numbers are little-endian, and the secret may be left off. */
typedef struct __attribute__((packed)) {
    char magic[6];
    uint16_t port;
    uint64_t id;
    uint8_t host[16];
    shared_secret secret;
} bind_bytes;

static const char bind_magic[6] = {'c', 'o', 'v', 'e', 'y', 1};

/* The future of covey_transport_connect() or covey_transport_monitor(). */
typedef struct {
    transport_op op;
    covey_peer id;
    list_node node;
} peer_wait;

static peer_record *peer_record_get(covey_transport *transport, covey_peer id)
{
    peer_record *record = map_get(&transport->peers->records, id);
    if (record || !(record = calloc(1, sizeof *record)))
        return record;
    record->id = id;
    list_init(&record->lost);
    list_init(&record->connects);
    if (map_put(&transport->peers->records, id, record) == COVEY_OK)
        return record;
    free(record);
    return NULL;
}

const shared_secret *peer_record_secret(const covey_transport *transport, covey_peer id)
{
    const peer_record *record = map_get(&transport->peers->records, id);
    return record && record->has_secret ? &record->secret : &transport->peers->secret;
}

const kept_error *peer_record_loss(const covey_transport *transport, covey_peer id)
{
    const peer_record *record = map_get(&transport->peers->records, id);
    bool lost = record && record->loss.status != COVEY_OK && !map_get(&transport->peers->by_id, id);
    return lost ? &record->loss : NULL;
}

static void loss_forget(covey_transport *transport, peer_record *record)
{
    transport->peers->lost_record_count -= !list_empty(&record->lost);
    list_remove(&record->lost);
    kept_clear(&record->loss);
}

static void wait_end(peer_wait *wait)
{
    list_remove(&wait->node);
    transport_op_end(&wait->op);
}

void peer_record_connected(covey_transport *transport, covey_peer id)
{
    peer_record *record = map_get(&transport->peers->records, id);
    if (!record)
        return;
    loss_forget(transport, record);
    LIST_FOR_EACH (node, &record->connects) {
        wait_end(CONTAINER_OF(node, peer_wait, node));
    }
}

void peer_record_lost(covey_transport *transport, const peer *lost)
{
    peer_record *record = peer_record_get(transport, lost->pair.peer);
    if (!record)
        return;
    loss_forget(transport, record);
    kept_set(&record->loss, COVEY_PEER_LOST, "%s", kept_text(&lost->dependency.closed));
    list_append(&transport->peers->lost_records, &record->lost);
    if (++transport->peers->lost_record_count <= MOST_LOST_RECORDS)
        return;
    peer_record *oldest = CONTAINER_OF(transport->peers->lost_records.next, peer_record, lost);
    loss_forget(transport, oldest);
    if (list_empty(&oldest->connects))
        free(map_remove(&transport->peers->records, oldest->id));
}

void peer_records_clear(covey_transport *transport)
{
    MAP_FOR_EACH (entry, &transport->peers->records) {
        kept_clear(&((peer_record *)entry->value)->loss);
        free(entry->value);
    }
    map_clear(&transport->peers->records);
}

static void wait_abort(transport_op *op, covey_status status)
{
    peer_wait *wait = CONTAINER_OF(op, peer_wait, op);
    kept_set(&op->result, status, "the wait for peer %016" PRIx64 " %s", wait->id,
             abort_words(status));
    wait_end(wait);
}

static void wait_peer_lost(transport_op *op, covey_peer id, const kept_error *loss)
{
    peer_wait *wait = CONTAINER_OF(op, peer_wait, op);
    if (id != wait->id)
        return;
    kept_catch(&op->result, kept_raise(loss));
    wait_end(wait);
}

static const transport_op_kind wait_kind = {
    .future = {TRANSPORT_OP_FUTURE}, .abort = wait_abort, .peer_lost = wait_peer_lost};

static covey_status wait_begin(covey_transport *transport, covey_peer id, covey_duration timeout,
                               peer_wait **made)
{
    COVEY_TRY(transport_check_open(transport));
    peer_wait *wait = calloc(1, sizeof *wait);
    if (!wait)
        return fail_no_memory();
    wait->id = id;
    list_init(&wait->node);
    transport_op_begin(&wait->op, transport, &wait_kind, timeout);
    *made = wait;
    return COVEY_OK;
}

covey_future *covey_transport_monitor(covey_transport *transport, covey_peer id)
{
    if (!transport || !id)
        return future_ended(fail(COVEY_INVALID, "the transport is NULL, or the peer 0"));
    peer_wait *wait = NULL;
    transport_lock(transport);
    const kept_error *loss = peer_record_loss(transport, id);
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
                        .secret = transport->peers->secret};
    memcpy(bound.magic, bind_magic, sizeof bind_magic);
    memcpy(bound.host, transport->address.host, sizeof bound.host);
    *length = with_secret ? sizeof bound : offsetof(bind_bytes, secret);
    memcpy(bytes, &bound, *length);
    return COVEY_OK;
}

covey_status covey_transport_bind(covey_transport *transport, uint8_t bytes[COVEY_BIND_BYTES],
                                  size_t *length)
{
    return bind_write(transport, transport && !transport->peers->of_job, bytes, length);
}

void transport_guard_secret(covey_transport *transport)
{
    transport->peers->of_job = true;
}

covey_status transport_bind_in_job(covey_transport *transport, uint8_t bytes[COVEY_BIND_BYTES],
                                   size_t *length)
{
    return bind_write(transport, !transport->peers->secret_given, bytes, length);
}

static covey_status connect_begin(covey_transport *transport, const bind_bytes *bound,
                                  bool has_secret, covey_duration timeout, peer_wait **wait)
{
    covey_peer id = le64toh(bound->id);
    COVEY_TRY(transport_check_open(transport));
    peer_record *record = peer_record_get(transport, id);
    if (!record)
        return fail_no_memory();
    if (has_secret) {
        record->has_secret = true;
        record->secret = bound->secret;
    }
    net_address address = {.port = le16toh(bound->port)};
    memcpy(address.host, bound->host, sizeof address.host);
    peer *remote;
    COVEY_TRY(peer_get(transport, id, &address, &remote));
    if (remote->state == PEER_UP)
        return COVEY_OK;
    COVEY_TRY(wait_begin(transport, id, timeout, wait));
    list_append(&record->connects, &(*wait)->node);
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
    peer_wait *wait = NULL;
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
    const peer *remote = map_get(&transport->peers->by_id, id);
    bool connected = remote && remote->state == PEER_UP && peer_seems_alive(remote);
    transport_unlock(transport);
    return connected;
}
