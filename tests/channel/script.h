/* A list of calls for one thread block to make, on a GPU or on threads that stand in for one. */
#pragma once

#include <covey/channel.h>

typedef enum {
    DO_FILL,  /* with the pattern from `value` */
    DO_CHECK, /* likewise; COVEY_CORRUPT if it differs */
    DO_SPOIL,
    DO_SEND,
    DO_SEND_REGISTERED,
    DO_POST, /* a registered-source send, up to its last step */
    DO_DRAIN,
    DO_PEEK_DRAIN, /* opens a drain and calls progress once */
    DO_FINISH,     /* that drain */
    DO_RECEIVE,
    DO_PUT,
    DO_WAIT_SIGNAL,
} script_action;

typedef struct {
    script_action action;
    uint8_t *data;
    uint64_t bytes;
    uint64_t value; /* a place in the pattern, or a signal */
    uint64_t offset;
    covey_duration timeout;
    covey_status expected, status;
    covey_step step;
} script_line;

#define SCRIPT_LINES 256

/* It lies in host memory that the kernel reaches. */
typedef struct {
    uint64_t count;
    uint64_t done; /* released after each line */
    script_line lines[SCRIPT_LINES];
} script;

/* NULL, or why kernels cannot run here. */
const char *script_obstacle(void);

/* How many scripts can run at once. */
int script_most_blocks(void);

/* covey_channel_reclaim() waits for its end. */
void script_launch(covey_device_channel *channel, script *lines);
