/*
 * Every rank runs the job's own program, on every host and after every respawn.
 *
 * A recipe names the program by its path and by a digest of its bytes. The spawner and each agent
 * keep such files open, so one that is rebuilt or deleted can still be run, or sent to a host that
 * lacks it. A command that is found through PATH, or under /usr or /bin, is each host's own.
 */
#pragma once

#include "actors/shape/local_job.h"
#include "wire/job.pb-c.h"

#include <limits.h>
#include <sys/stat.h>

#define PROGRAMS_KEPT 32

typedef struct {
    uint64_t digest; /* 0 if the place is empty */
    int fd;
    struct stat about; /* as it was when it was digested */
    uint64_t used;
} kept_program;

typedef struct program_table {
    pthread_mutex_t lock;
    kept_program kept[PROGRAMS_KEPT];
    uint64_t uses;
} program_table;

/* In the spawner: gives the recipe its digest. With `own`, the program is this process's. */
covey_status program_describe(local_job *job, bool own, Wire__StartProcs *recipe);

typedef struct {
    char path[PATH_MAX];
    int fd; /* -1, or what `path` goes through: close it once the proc has started */
} found_program;

/* In the agent; may block. `search` is the proc's PATH, or NULL. */
covey_status program_find(local_job *job, const Wire__StartProcs *recipe, covey_ref spawner,
                          const char *search, found_program *found);

/* Answers a wire.ProgramPart with the bytes at its offset. */
service_fn program_serve;

void programs_close(program_table *table);
