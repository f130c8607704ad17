/*
 * Lost hosts, and the hosts that stand in for them. All that was on a lost host moves to the same
 * stand-in, so ranks that shared a host still do. Any thread.
 */
#pragma once

#include "actors/shape/local_job.h"

/* Hosts go by the process id of their agent. Without memory, the note is not made. */
void host_note_lost(local_job *job, uint64_t agent);
bool host_is_lost(local_job *job, uint64_t agent);

void host_note_stand_in(local_job *job, uint64_t lost, uint64_t stand_in);

/* The live host that took this lost one's ranks, perhaps by way of others; or 0. */
uint64_t host_stand_in(local_job *job, uint64_t lost);
