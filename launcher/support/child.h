/* The command's own children: controllers, agent processes, ssh, srun and mpirun. */
#pragma once

#include <covey/status.h>
#include <signal.h>

/* Where a child finds the descriptor that it was given beside its standard streams. */
#define CHILD_EXTRA_FD 3

typedef struct {
    char *const *argv;
    int fds[CHILD_EXTRA_FD + 1]; /* what it gets as 0 to 3; 0 leaves one as it is */
    int keep;                    /* a close-on-exec descriptor to pass under its own number, or 0 */
    bool detached;               /* in a session of its own, which a Ctrl-C does not reach */
    int death_signal;            /* what it gets when the calling thread ends */
} child_options;

/* Searches PATH. Fails with COVEY_NOT_FOUND if the program does not exist. */
covey_status child_spawn(const child_options *options, pid_t *pid);

/* Why a program cannot be run, and the exit status that a shell gives for that. */
covey_status fail_to_run(const char *program, int error);
int cannot_run_status(covey_status status);

/* Fails as child_spawn() would for a program that is missing or not executable. */
covey_status program_check(const char *program);

#define ENDING_BYTES 64

/* "exited with status 3" or "was killed by SIGKILL", from waitpid()'s status. Returns `text`. */
char *ending_text(int wait_status, char text[ENDING_BYTES]);

/* Blocks the signals that ask for a stop and `others`, which end in 0, and gives their signalfd. */
covey_status signals_capture(const int *others, int *fd);
