/* From a checkpoint's path to its files: one file, those of an index, or a directory's. */
#pragma once

#include "rdma/tensors/checkpoint.h"

#include <limits.h>

/*
 * Leaves the entries sorted, and those of one name alike in dtype and whole shape, and not
 * overlapping. Close it after a failure too.
 */
covey_status checkpoint_open(const char *path, checkpoint *source);

bool path_is_index(const char *path);
covey_status path_join(const char *directory, const char *name, char path[PATH_MAX]);
