/* An error that outlives the call which met it, to be reported later or on another thread. */
#pragma once

#include <covey/status.h>

/* All zero is success. */
typedef struct {
    covey_status status;
    char *text; /* NULL if memory ran out */
} kept_error;

/* Keeps the first failure only. */
void kept_set(kept_error *kept, covey_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Keeps `status`, if it is a failure, with this thread's message. */
void kept_catch(kept_error *kept, covey_status status);
const char *kept_text(const kept_error *kept);

/* Returns the status, with this thread's message set if it is a failure. */
covey_status kept_raise(const kept_error *kept);
void kept_clear(kept_error *kept);

/* Raises it and clears it. */
covey_status kept_hand_over(kept_error *kept);
