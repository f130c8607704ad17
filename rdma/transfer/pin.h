/* Direct loads and stores to a peer's buffer. */
#pragma once

#include <covey/transport.h>

typedef struct remote_pin remote_pin;

/* The owner wants its buffer back, or is lost. Runs at most once, on any thread; must be brief. */
typedef void pin_invalidated_fn(void *arg);

/*
 * Attaches `remote` and gives its address for loads, or with COVEY_WRITE for stores too, by the
 * device of `local`; or fails with COVEY_UNAVAILABLE. The address stays valid until remote_unpin(),
 * whatever the owner does; the owner's drop, the drop of `local` and this transport's destruction
 * wait for that. Blocks.
 */
covey_status remote_pin_create(covey_buffer *local, const covey_handle *remote, covey_access access,
                               const covey_transfer_options *options,
                               pin_invalidated_fn *invalidated, void *arg, remote_pin **made);

void *remote_pin_address(const remote_pin *pin);

/* The name of the backend that maps it. */
const char *remote_pin_backend(const remote_pin *pin);

/* Waits for a call of `invalidated` on another thread; none follows. Accepts NULL. */
void remote_unpin(remote_pin *pin);
