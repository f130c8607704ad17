/* What `covey exec` needs of a spawn, beyond the public options. */
#pragma once

#include "wire/job.pb-c.h"

#include <covey/mesh.h>

/* covey_procs_spawn(), with other numbers in the procs' variables if `numbers` is not NULL. */
covey_status procs_spawn_numbered(const covey_mesh *hosts, const char *per_host,
                                  const covey_procs_options *given, Wire__RankNumbers *numbers,
                                  covey_procs **procs);
