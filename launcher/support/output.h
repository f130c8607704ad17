/* Where ranks' output ends up: labelled on our own streams, in files, or both. */
#pragma once

#include "launcher/support/log_directory.h"
#include "wire/launch.pb-c.h"

#include <stdatomic.h>

/* The way of one stream of one rank. */
typedef struct {
    char label[32];
    bool shown;          /* on our own stream */
    char file[PATH_MAX]; /* one that it is written to, besides that of --output; or empty */
} output_route;

/* Lets a subcommand change the routes. */
typedef struct output_router {
    void (*choose)(const struct output_router *self, int stream, output_route *route);
} output_router;

typedef struct {
    log_directory logs; /* its path is NULL without --output */
    const output_router *router;
    unsigned failures_told;
    bool has_logs;                 /* a rank has written to a file of --output */
    bool failed;                   /* some output was lost, which has been said */
    bool reader_gone;              /* SIGPIPE has been sent to this process */
    _Atomic int64_t writing_since; /* the instant at which the write under way began, or 0 */
} output_sink;

/* Both `directory` and `router` are borrowed, and may be NULL. */
covey_status sink_open(output_sink *sink, const char *directory, const output_router *router);

/* One thread at a time; it may block. */
void sink_write(output_sink *sink, const Wire__AgentNews__Output *output);

/* Any thread: whether a write has been blocked for seconds. If so, says that output is lost. */
bool sink_give_up(output_sink *sink);

/* If the job has failed and no rank's log has been named, says where the logs are. */
void sink_close(output_sink *sink, bool job_failed);
