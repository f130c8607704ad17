/* What covey_transport_bind() reveals of a job's secret. */
#pragma once

#include <covey/transport.h>

/* Before first use: the secret is a job's, and covey_transport_bind() must leave it out. */
void transport_guard_secret(covey_transport *transport);

/* As covey_transport_bind(), but a secret that was given, and so is shared already, is left out. */
covey_status transport_bind_in_job(covey_transport *transport, uint8_t bytes[COVEY_BIND_BYTES],
                                   size_t *length);
