/* COVEY_WRAP: running chosen ranks under a debugger or another tool. */
#pragma once

#include "base/child.h"
#include "base/decode.h"
#include "wire/job.pb-c.h"

/* In the spawner, once the recipe has its counts and its ordinal: reads the two settings. */
covey_status wrapper_describe(arena *memory, Wire__StartProcs *recipe);

/* In the agent: gives `options` the program at `path`, and its arguments, wrapped or not. */
covey_status wrapper_apply(const Wire__StartProcs *recipe, uint32_t rank, char *path, arena *memory,
                           child_options *options);
