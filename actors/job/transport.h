/* The process's transport, made on first use. What an actor creates in it belongs to that actor. */
#pragma once

#include "actors/shape/local_job.h"

/* Destroys the transport, and refuses to make another. */
void runtime_transport_close(covey_runtime *runtime);
