#pragma once

#include "actors/job/job.h"
#include "base/decode.h"

/* Takes the bootstrap that this process was started with; NULL if it has none, or that is taken. */
covey_status bootstrap_take(arena *memory, const Wire__Bootstrap **bootstrap);
