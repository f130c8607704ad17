/* Ending a process whose other threads are still running. */
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

/*
 * Does what _exit() does, and is as safe in a signal handler. But ThreadSanitizer intercepts
 * _exit(), and reports every finished thread as a leak, although there is no time to join them.
 */
static inline _Noreturn void process_exit_now(int status)
{
    for (;;)
        (void)syscall(SYS_exit_group, status);
}
