/* What the launcher's tests share. The build defines COVEY, SUBJECT and WEIGHT_SYNC as paths. */
#pragma once

#include "tests/support/support.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A suite's set-up: keeps the test's jobs apart from everybody else's. */
void jobs_isolate(void);

/* The same for a suite that needs node1 to node3 of scripts/with-cluster. */
void cluster_require(void);

/* Runs a program, which must succeed. */
const char *output_of(const char *const *argv);

/* On the test hosts: whether every job's processes have gone. */
bool nothing_remains(void);

size_t count_of(const char *text, const char *part);

/* The number that follows `prefix`, once the program has printed it. */
long await_number(test_program *program, const char *prefix);

typedef struct {
    pid_t proc, agent, child;
} rank_pids;

/* Of the subject, once it is ready. */
rank_pids await_rank(test_program *subject, size_t rank);

/* Waits for the pumping subject to finish a later round than its latest, with so many ranks. */
void await_round(test_program *subject, size_t well);

/* Tells it to end, and checks that it ended well with so many ranks. */
void pump_finish(test_program *subject, const char *stop_file, size_t well);

/* That a rank's line of each round has come, once and in order. */
void assert_whole_output(const test_program *subject, size_t rank);

typedef struct {
    size_t connected, listening_count;
    uint16_t listening[16];
} tcp_sockets;

tcp_sockets sockets_of(pid_t pid);
