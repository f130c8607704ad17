/* scripts/coverage puts this before every file, so that _exit() does not lose a process's counts.
 */
#pragma once

#include <unistd.h>

void __gcov_dump(void);

#define _exit(status) (__gcov_dump(), _exit(status))
