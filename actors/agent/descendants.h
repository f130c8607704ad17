/*
 * Finding and killing what a proc has started, even if that has left the proc's process group or
 * session, or has cleared its environment.
 *
 * Each proc starts with a *tag* as its soft RLIMIT_LOCKS. Linux has ignored that limit since 2.4,
 * every descendant inherits it, and any process of the same user can read it. When a proc ends, the
 * agent kills whatever has its tag. If the agent is killed itself, the *sweeper* does that: a shell
 * that sleeps until a pipe from the agent closes. A subreaper would not do, because it has to be
 * an ancestor, and the agent is often the user's own process.
 */
#pragma once

#include "base/map.h"

#include <sys/types.h>

/* All zero has no sweeper yet. For one thread at a time. */
typedef struct {
    uint64_t prefix; /* of this agent's tags */
    uint32_t last;
    pid_t sweeper;
    int pipe;
} descendant_tags;

/* A tag for a new proc. The first call starts the sweeper. */
covey_status descendants_tag(descendant_tags *tags, uint64_t *tag);

/* Kills every process whose tag is a key of `ended`. */
void descendants_kill(const id_map *ended);

/* Signals the topmost processes with those tags that take the signal: the programs in wrappers. */
void descendants_warn(const id_map *tags, int signal);

/* Once every proc's descendants have been killed: ends the sweeper. */
void descendants_close(descendant_tags *tags);
