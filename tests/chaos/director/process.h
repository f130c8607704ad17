/* The director's hold on processes. It signals through a pidfd, so a reused pid is never hit. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

/* All zero is no process. */
typedef struct {
    pid_t pid;
    int fd;
} process;

/* No process, unless `pid` has `word` among its arguments. */
process process_find(pid_t pid, const char *word);

/* Any process that has `word` among its arguments. */
process process_search(const char *word);

process process_copy(process original);
void process_forget(process *known);
bool process_lives(process known);
bool process_signal(process known, int signal);

/* Opens /proc/PID/NAME; NULL if the process has gone. */
FILE *process_file(pid_t pid, const char *name);

/* Starts a child that writes to `output`, and is killed when this process ends. */
process process_start(const char *const *argv, int output);

/* Runs a command to its end, and returns whether it succeeded. */
bool command_run(const char *const *argv);

#define ARGS(...) ((const char *const[]){__VA_ARGS__, NULL})
