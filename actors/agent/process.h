/* Starting a child process so that neither it nor its own children can outlive this one. */
#pragma once

#include "actors/agent/placement.h"
#include "base/decode.h"

#include <sys/types.h>

typedef struct {
    char *const *command;
    const char *directory; /* kept as it is if this does not exist here */
    char *const *env;      /* over this process's; later entries win; ends in NULL */
    int bootstrap;         /* inherited */
    const proc_placement *placement;
} process_recipe;

typedef struct {
    pid_t pid;
    int pidfd; /* -1 where the kernel has none */
    int out, err;
    int guard[2];
} child_process;

/* The calling thread must outlive the child, which is killed when that thread ends. */
covey_status process_start(const process_recipe *recipe, child_process *child);

/* Signals the child's whole process group. Only until it is reaped. */
void process_signal(const child_process *child, int signal);

/*
 * If the child has ended: kills what is left of its group, reaps it, closes `pidfd` and the guard,
 * and gives its exit code or its signal.
 */
bool process_reap(child_process *child, int *exit_code, int *signal);

/* This process's program and arguments. */
covey_status process_own_command(arena *memory, char ***command, size_t *count);
