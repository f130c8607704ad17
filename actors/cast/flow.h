/*
 * Back-pressure on casts, as for direct messages: a window for each mesh, and a list of full ranks.
 * A cast is charged to the window until it is queued; a slow one, only to the ranks that lag.
 */
#pragma once

#include "actors/cast/order.h"
#include "actors/cast/route.h"

/* Under the job's lock. */
bool cast_has_room(const cast_route *route, bool large);

/* On the loop, as are the rest: refuses casts to that rank until its mailbox has room. */
void cast_note_full(mesh_cast *cast, uint32_t index);

/* Ranks, or all, have the cast: gives back its charge, and frees the direct messages behind it. */
void cast_note_progress(subcast *sub, const Wire__Report *report);
void cast_note_queued(mesh_cast *cast);
