/* The process's resource limits. */
#pragma once

#include <sys/resource.h>

/* Up to the hard limit. Only for code that owns the process, never for an embedded library. */
static inline void raise_descriptor_limit(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &files);
    }
}
