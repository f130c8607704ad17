/*
 * What makes all ranks alike: a spawn's recipe carries the spawner's variables, umask, limits and
 * directory, and each agent gives those to its procs in place of its own.
 */
#pragma once

#include "base/child.h"
#include "base/decode.h"
#include "wire/job.pb-c.h"

/* In the spawner. `additions` are NAME=VALUE, end in NULL, and are borrowed; it may be NULL. */
covey_status environment_describe(const char *const *additions, arena *memory,
                                  Wire__StartProcs *recipe);

/*
 * In the agent: fills in the variables, umask, limits and directory of `options`, from `memory`.
 * `own` are the variables of this proc alone, and end in NULL. Fails if this host cannot give
 * what the recipe asks.
 */
covey_status environment_apply(const Wire__StartProcs *recipe, char *const *own, arena *memory,
                               child_options *options);

/* The value of a variable in a list that ends in NULL, or NULL. */
const char *environment_get(char *const *env, const char *name);
