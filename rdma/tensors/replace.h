/* Putting a new file in the place of an old one, all or nothing. */
#pragma once

#include <covey/status.h>
#include <stdio.h>

typedef covey_status file_write_fn(FILE *file, void *arg);

/*
 * `path` gets all that `fill` writes, flushed to disk, or stays as it was. First removes what
 * killed calls have left in its directory. A symbolic link is replaced, not followed: in a Hugging
 * Face cache its target is shared.
 */
covey_status file_replace(const char *path, file_write_fn *fill, void *arg);
