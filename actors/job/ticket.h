#pragma once

#include "actors/job/job.h"
#include "base/decode.h"

/* Takes the ticket that this process was started with; NULL if it has none, or that is taken. */
covey_status ticket_take(arena *memory, const Wire__Ticket **ticket);
