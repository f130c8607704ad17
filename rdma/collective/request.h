/* What request.c offers beside collective_init() and collective_clear(). */
#pragma once

#include "rdma/collective/collective.h"

#define HEADER_TEXT_BYTES 128

/* Such as "broadcast of 8 bytes from member 2". The header may be a peer's. */
const char *header_describe(const round_header *header, char text[HEADER_TEXT_BYTES]);
