#pragma once

#include <covey/log.h>

/* Leaves errno and covey_error() as they were. */
void log_write(covey_log_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
