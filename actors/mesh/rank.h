/* What rank.c offers beside covey/mesh.h. */
#pragma once

#include "actors/mesh/mesh.h"

/* The actor that spawned this one's mesh. All zero if it is in none. */
covey_ref rank_owner(const covey_ctx *ctx);
