/* Names that a process publishes. */
#pragma once

#include "actors/job/state.h"

service_fn names_serve_lookup;
void names_close(job *within);
