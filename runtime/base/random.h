/* Random numbers from the kernel. */
#pragma once

#include <covey/status.h>

/* Up to 256 bytes. */
covey_status random_bytes(void *bytes, size_t count);

/* A number that is not 0. */
covey_status random_id(uint64_t *id);
