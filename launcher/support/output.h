/* Where ranks' output ends up: labelled on our own streams, or in a file for each rank. */
#pragma once

#include <covey/status.h>

typedef struct {
    const char *directory; /* NULL for our own streams */
    struct json_t *begun;  /* the labels whose files this run has emptied */
    bool failed;           /* some output was lost, which has been said */
} output_sink;

covey_status sink_open(output_sink *sink, const char *directory);

/* Takes a line, or a part of a long one. One thread at a time; it may block. */
void sink_write(output_sink *sink, const char *label, int stream, const char *text, size_t length);

void sink_close(output_sink *sink);
