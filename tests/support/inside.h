/* What the support library's own files share. */
#pragma once

#include "tests/support/support.h"

#include <errno.h>
#include <string.h>

#define CHILD_FLAG "--test-child"
#define ROOT_VARIABLE "TEST_DIRECTORY_ROOT"
#define SANITIZER_MARK "sanitizer-report"

/* For a call that sets errno. */
#define require(condition)                                                                         \
    ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, "%s: %s", #condition, strerror(errno)))

extern bool test_in_child;

/* The `main` of a process made by child_start(). */
int child_main(void);

/* Before sending to another process, and after hearing from one. */
void order_through_peer(void);

/* Zeroed memory that lives as long as the test. Any thread. */
void *test_allocate(size_t size);
