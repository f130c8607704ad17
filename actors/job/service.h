/* Names that a process publishes. */
#pragma once

#include "actors/shape/local_job.h"

typedef struct name_service {
    small_lock lock;
    bool closed;
    list_node published, lookups;
} name_service;

service_fn names_serve_lookup;
void names_close(name_service *names);
