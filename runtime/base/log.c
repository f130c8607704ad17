#include "base/log.h"

#include "base/settings.h"
#include "base/status.h"
#include "base/text.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *const level_names[] = {"error", "warning", "info", "debug"};

static pthread_mutex_t sink_lock = PTHREAD_MUTEX_INITIALIZER;
static covey_log_fn *sink;
static void *sink_arg;

void covey_log_set(covey_log_fn *callback, void *arg)
{
    pthread_mutex_lock(&sink_lock);
    sink = callback;
    sink_arg = arg;
    pthread_mutex_unlock(&sink_lock);
}

static covey_log_level threshold(void)
{
    const char *name = setting_text(SETTING_LOG);
    for (covey_log_level level = COVEY_LOG_ERROR; level <= COVEY_LOG_DEBUG; level++) {
        if (strcasecmp(name, level_names[level]) == 0)
            return level;
    }
    return COVEY_LOG_WARNING;
}

void log_write(covey_log_level level, const char *format, ...)
{
    if (level > threshold())
        return;
    int saved_errno = errno;
    char raw[2 * ERROR_MESSAGE_BYTES], text[2 * ERROR_MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    if (vsnprintf(raw, sizeof raw, format, args) < 0)
        raw[0] = '\0';
    va_end(args);
    text_printable(raw, strlen(raw), text, sizeof text);

    pthread_mutex_lock(&sink_lock);
    if (sink)
        sink(sink_arg, level, text);
    else
        (void)fprintf(stderr, "covey: %s: %s\n", level_names[level], text);
    pthread_mutex_unlock(&sink_lock);
    errno = saved_errno;
}
