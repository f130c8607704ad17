#include "rdma/backends/verbs/wire.h"

#include "base/decode.h"
#include "base/status.h"
#include "base/text.h"
#include "wire/verbs.pb-c.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A port's message, with the room for its parts. */
typedef struct {
    Wire__VerbsPort message;
    Wire__VerbsGid gids[GID_LIST_MAX], *gid_pointers[GID_LIST_MAX];
} port_message;

static covey_status malformed(void)
{
    return fail(COVEY_CORRUPT, "the peer's verbs backend sent a malformed message");
}

static covey_status parcel_pack(covey_parcel *parcel, const ProtobufCMessage *message)
{
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + 1);
    if (!bytes)
        return fail_no_memory();
    covey_status status = covey_parcel_add(parcel, bytes, protobuf_c_message_pack(message, bytes));
    free(bytes);
    return status;
}

static Wire__VerbsPort *port_write(const nic_port *port, port_message *out)
{
    wire__verbs_port__init(&out->message);
    out->message.name = (char *)port->name;
    out->message.needs_grh = port->needs_grh;
    out->message.lid = port->lid;
    out->message.mtu = port->mtu;
    out->message.message_bytes = port->message_bytes;
    out->message.reads = port->reads;
    out->message.n_gids = port->gids.count;
    out->message.gids = out->gid_pointers;
    for (size_t i = 0; i < port->gids.count; i++) {
        const gid_address *address = &port->gids.entries[i];
        wire__verbs_gid__init(&out->gids[i]);
        out->gids[i].gid = (ProtobufCBinaryData){sizeof address->gid, (uint8_t *)address->gid.raw};
        out->gids[i].index = address->index;
        out->gids[i].kind = address->kind;
        out->gid_pointers[i] = &out->gids[i];
    }
    return &out->message;
}

static covey_status port_read(const Wire__VerbsPort *message, nic_port *port)
{
    if (!message || message->n_gids > GID_LIST_MAX || message->lid > UINT16_MAX ||
        message->mtu < IBV_MTU_256 || message->message_bytes < sizeof(uint64_t) || !message->reads)
        return malformed();
    *port = (nic_port){
        .needs_grh = message->needs_grh,
        .lid = (uint16_t)message->lid,
        .mtu = message->mtu < IBV_MTU_4096 ? message->mtu : IBV_MTU_4096,
        .message_bytes = message->message_bytes,
        .reads = message->reads,
    };
    text_printable(message->name, strlen(message->name), port->name, sizeof port->name);
    for (size_t i = 0; i < message->n_gids; i++) {
        const Wire__VerbsGid *given = message->gids[i];
        gid_address *address = &port->gids.entries[port->gids.count++];
        if (given->gid.len != sizeof address->gid)
            return malformed();
        memcpy(address->gid.raw, given->gid.data, sizeof address->gid);
        address->index = given->index;
        address->kind = given->kind < GID_UNUSED ? given->kind : GID_UNUSED;
    }
    return COVEY_OK;
}

covey_status greeting_write(const host_ports *host, covey_parcel *parcel)
{
    port_message ports[NIC_MAX];
    Wire__VerbsPort *pointers[NIC_MAX];
    for (size_t i = 0; i < host->count; i++)
        pointers[i] = port_write(&host->ports[i], &ports[i]);
    Wire__VerbsGreeting message = WIRE__VERBS_GREETING__INIT;
    message.n_ports = host->count;
    message.ports = pointers;
    message.pairing = host->mode;
    message.queue_pairs = host->queue_pairs;
    return parcel_pack(parcel, &message.base);
}

static covey_status greeting_take(const Wire__VerbsGreeting *message, host_ports *host)
{
    if (!message->n_ports || message->n_ports > NIC_MAX)
        return malformed();
    host->count = message->n_ports;
    host->mode = message->pairing < PAIRING_ALL ? message->pairing : PAIRING_ALL;
    host->queue_pairs = MIN(MAX(message->queue_pairs, 1), MOST_QUEUE_PAIRS);
    /* One odd port must not cost the host its others. */
    for (size_t i = 0; i < host->count; i++)
        if (port_read(message->ports[i], &host->ports[i]) != COVEY_OK)
            host->ports[i] = (nic_port){0};
    return COVEY_OK;
}

covey_status greeting_read(const covey_parcel *parcel, host_ports *host)
{
    arena memory = {0};
    Wire__VerbsGreeting *message;
    covey_status status = decode_message(&wire__verbs_greeting__descriptor, parcel->bytes,
                                         parcel->length, &memory, &message);
    if (status == COVEY_OK)
        status = greeting_take(message, host);
    arena_clear(&memory);
    return status;
}

covey_status offer_write(const lane_offer *offer, covey_parcel *parcel)
{
    port_message port;
    Wire__VerbsOffer message = WIRE__VERBS_OFFER__INIT;
    message.port = port_write(&offer->port, &port);
    message.queue_number = offer->queue_number;
    message.first_packet = offer->first_packet;
    message.probe_address = offer->probe_address;
    message.probe_key = offer->probe_key;
    message.ece_vendor = offer->ece.vendor_id;
    message.ece_options = offer->ece.options;
    return parcel_pack(parcel, &message.base);
}

covey_status offer_read(const covey_parcel *parcel, lane_offer *offer)
{
    arena memory = {0};
    Wire__VerbsOffer *message;
    covey_status status = decode_message(&wire__verbs_offer__descriptor, parcel->bytes,
                                         parcel->length, &memory, &message);
    if (status == COVEY_OK) {
        offer->queue_number = message->queue_number;
        offer->first_packet = message->first_packet;
        offer->probe_address = message->probe_address;
        offer->probe_key = message->probe_key;
        offer->ece = (struct ibv_ece){message->ece_vendor, message->ece_options, 0};
        status = port_read(message->port, &offer->port);
    }
    arena_clear(&memory);
    return status;
}

covey_status keys_write(const region *self, const nic_set *nics, const void *data,
                        covey_parcel *parcel)
{
    uint32_t distances[NIC_MAX];
    region_distances(self, distances);
    Wire__VerbsKeys message = WIRE__VERBS_KEYS__INIT;
    message.address = (uintptr_t)data;
    message.origin = self->local.origin;
    message.segment_bytes = self->local.segment_bytes;
    message.n_distances = nics->count;
    message.distances = distances;
    message.atomic_ports = region_atomic_nics(self, nics);
    message.n_keys = nics->count * self->local.segments;
    message.keys = calloc(message.n_keys, sizeof *message.keys);
    if (!message.keys)
        return fail_no_memory();
    for (size_t i = 0; i < message.n_keys; i++)
        if (distances[i / self->local.segments] != DISTANCE_UNREACHABLE)
            message.keys[i] = self->registered[i]->rkey;
    covey_status status = parcel_pack(parcel, &message.base);
    free(message.keys);
    return status;
}

static covey_status keys_take(const Wire__VerbsKeys *message, size_t nic_count, uint64_t bytes,
                              remote_keys **keys)
{
    uint64_t end;
    size_t segments = message->n_keys / nic_count;
    if (message->n_distances != nic_count || message->n_keys % nic_count || !segments ||
        !message->segment_bytes || message->address < message->origin ||
        __builtin_add_overflow(message->address, bytes, &end) ||
        (bytes && (end - 1 - message->origin) / message->segment_bytes >= segments))
        return malformed();
    remote_keys *self = malloc(sizeof *self + message->n_keys * sizeof(uint32_t));
    if (!self)
        return fail_no_memory();
    *self = (remote_keys){
        .table = {message->origin, message->segment_bytes, segments, (uint32_t *)(self + 1), {0}},
        .address = message->address,
        .atomic_nics = message->atomic_ports,
    };
    memcpy(self->table.keys, message->keys, message->n_keys * sizeof(uint32_t));
    memcpy(self->table.distances, message->distances, nic_count * sizeof(uint32_t));
    *keys = self;
    return COVEY_OK;
}

covey_status keys_read(const covey_parcel *parcel, size_t nic_count, uint64_t bytes,
                       remote_keys **keys)
{
    arena memory = {0};
    Wire__VerbsKeys *message;
    covey_status status = decode_message(&wire__verbs_keys__descriptor, parcel->bytes,
                                         parcel->length, &memory, &message);
    if (status == COVEY_OK)
        status = keys_take(message, nic_count, bytes, keys);
    arena_clear(&memory);
    return status;
}
