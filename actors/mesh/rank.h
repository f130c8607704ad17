/* A mesh's actor, in its proc. */
#pragma once

#include "actor/runtime.h"

/* Starts the actor that a wire.SpawnActors asks for. The call ends as the actor does. */
service_fn rank_spawn;
