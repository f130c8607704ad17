/* The backend's parcels, to and from proto/wire/verbs.proto. Reading checks every field. */
#pragma once

#include "rdma/backends/verbs/region.h"

/* One end of a lane. */
typedef struct {
    nic_port port;
    uint32_t queue_number;
    uint32_t first_packet;
    uint64_t probe_address;
    uint32_t probe_key;
    struct ibv_ece ece; /* all zero if the NIC offers no options */
} lane_offer;

covey_status greeting_write(const host_ports *host, covey_parcel *parcel);
covey_status greeting_read(const covey_parcel *parcel, host_ports *host);

covey_status offer_write(const lane_offer *offer, covey_parcel *parcel);
covey_status offer_read(const covey_parcel *parcel, lane_offer *offer);

/* `data` is where the buffer starts within the region. */
covey_status keys_write(const region *self, const nic_set *nics, const void *data,
                        covey_parcel *parcel);

/* For a buffer of `bytes`, whose owner has `nic_count` NICs. The caller frees the result. */
covey_status keys_read(const covey_parcel *parcel, size_t nic_count, uint64_t bytes,
                       remote_keys **keys);
