/* Memory that peers on this host can map. */
#pragma once

#include <covey/status.h>

/* A memfd, mapped whole with its pages in place. The caller unmaps and closes it. */
covey_status shared_make(const char *name, uint64_t bytes, int *fd, void **data);

/* Maps a peer's memfd, and faults its pages in now: during a transfer that is ten times slower. */
covey_status shared_map(int fd, uint64_t bytes, int protection, void **data);
