/* What /proc tells of the processes of this machine. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct {
    char state; /* as ps shows it: 't' in a debugger, 'T' stopped, 'Z' ended */
    pid_t parent;
    uint32_t umask;
    uint64_t taken; /* the signals that it catches, or blocks to wait for them: bit 0 is signal 1 */
} process_status;

/* False if there is no such process. Pid 0 is this one. */
bool process_status_read(pid_t pid, process_status *status);

/* Whether the signal would reach code of that process, rather than end it. */
bool process_takes_signal(pid_t pid, int signal);

/* Calls `visit` for every process that can be seen. False, with errno set, if none can. */
bool processes_visit(void (*visit)(pid_t pid, void *arg), void *arg);
