/* Stand-ins for what glibc 2.28 lacks. That is the oldest C library that the wheel runs on. */
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <sys/types.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/* The kernel's id of the calling thread. */
pid_t thread_id(void);

/* A descriptor that is readable once the process has ended; -1 on failure, as before Linux 5.3. */
int process_fd_open(pid_t pid);

/* A condition variable whose timed waits take instants of CLOCK_MONOTONIC. */
void monotonic_cond_init(pthread_cond_t *cond);

/* Such as "TERM"; NULL for a real-time signal. Safe in a signal handler. */
const char *signal_name(int signal);
