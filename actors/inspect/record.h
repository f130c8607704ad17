/*
 * How a user's running jobs are found on this machine. Each controller keeps a file, with its
 * secret, in a directory that only the user can enter. It holds a lock on the file: one without a
 * lock is stale, and the lock tells the controller's pid even across PID namespaces.
 */
#pragma once

#include "conn/handshake.h"

#include <covey/actor.h>
#include <sys/types.h>

typedef struct job_record job_record;

/* A job runs without its record: on failure this logs the cause and gives NULL. */
job_record *job_record_create(const shared_secret *secret, covey_ref controller);

/* Accepts NULL. */
void job_record_remove(job_record *record);

typedef struct {
    pid_t pid; /* 0 if it is in a PID namespace that cannot be seen from here */
    shared_secret secret;
    covey_ref controller;
    int64_t started;
    char program[64];
} running_job;

/* Those of other processes, oldest first. The caller frees the list. It deletes stale records. */
covey_status job_records_list(running_job **jobs, size_t *count);
