/* Makes the buffers, grants and sets that an actor creates belong to it. */
#pragma once

#include "actors/job/state.h"

/* For the job's new transport. */
void resources_track(job *within);
