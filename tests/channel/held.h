/* A backend within one process whose writes wait until the test lets them land, in any order. */
#pragma once

#include "tests/channel/ends.h"

/* Two connected ends on that backend. From then on writes are held. */
void held_open(end_setup setup, test_end *a, test_end *b);

/* How many writes are held. */
size_t held_count(void);

/* Reads the source of the write at `index`, oldest first, lands it, and ends it with `status`. */
void held_land(size_t index, covey_status status);

/* Lands every write, now and from now on. */
void held_release(void);
