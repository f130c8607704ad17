/*
 * The directory of --output. Each run keeps its logs in a subdirectory of its own, run-1, run-2 and
 * so on, and rank-N.log beside those is a link into the latest. A run claims its number with
 * mkdir(), so jobs that share the directory need no lock, which cluster file systems often lack.
 */
#pragma once

#include <covey/status.h>
#include <limits.h>

typedef struct {
    const char *path;
    unsigned long run;
    bool links_failed; /* which has been said */
} log_directory;

/* Makes the directory and this run's, and takes away the links to earlier runs. Borrows `path`. */
covey_status log_directory_open(log_directory *logs, const char *path);

/* The file for a rank's label, or with an empty label, the run's directory. */
void log_directory_file(const log_directory *logs, const char *label, char path[PATH_MAX]);

/* Links rank-N.log to that file, unless a later run has begun. */
void log_directory_link(log_directory *logs, const char *label);

/* As `mkdir -p`, and checks that the directory can be written. */
covey_status directory_make(const char *path);
