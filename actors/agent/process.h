/* Starting a child process so that neither it nor its own children can outlive this one. */
#pragma once

#include "base/child.h"
#include "base/decode.h"

typedef struct {
    pid_t pid;
    int pidfd; /* -1 where the kernel has none */
    int out, err;
    int guard[2];
} child_process;

/* Sets the streams, the group and the death signal. The calling thread must outlive the child. */
covey_status process_start(child_options options, child_process *child);

/* Signals the child's whole process group. Only until it is reaped. */
void process_signal(const child_process *child, int signal);

/*
 * If the child has ended: kills what is left of its group, reaps it, closes `pidfd` and the guard,
 * and gives its exit code or its signal.
 */
bool process_reap(child_process *child, int *exit_code, int *signal);

/* This process's program and arguments. */
covey_status process_own_command(arena *memory, char ***command, size_t *count);
