#pragma once

#include <stdbool.h>

/*
 * Whether `byte` can be stored to, or else loaded. One system call tries the aligned four bytes
 * around it, and gets EFAULT where an access from here would kill the process.
 */
bool page_allows(const char *byte, bool store);
