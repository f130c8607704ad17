#pragma once

#include "rdma/engine/transport.h"

/* Starts watching for silent peers, if it has stopped for lack of any. */
void heartbeat_start(covey_transport *transport);
