/* The command's own children: controllers, agent processes, ssh, srun and mpirun. */
#pragma once

#include "base/child.h"

#include <covey/status.h>
#include <signal.h>

/* child_launch(), with its error in words. Fails with COVEY_NOT_FOUND if the program does not
 * exist. */
covey_status child_spawn(const child_options *options, pid_t *pid);

/* Why a program cannot be run, and the exit status that a shell gives for that. */
covey_status fail_to_run(const char *program, int error);
int cannot_run_status(covey_status status);

/*
 * Fails as child_spawn() would for a program that is missing or not executable, so that a typing
 * mistake shows before a job has waited in a queue. The C library searches PATH only to exec.
 */
covey_status program_check(const char *program);

#define ENDING_BYTES 64

/* "exited with status 3" or "was killed by SIGKILL", from waitpid()'s status. Returns `text`. */
char *ending_text(int wait_status, char text[ENDING_BYTES]);

/* Blocks the signals that ask for a stop and `others`, which end in 0, and gives their signalfd. */
covey_status signals_capture(const int *others, int *fd);
