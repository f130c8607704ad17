/* What the director has done lately. */
#include "tests/chaos/director/stage.h"

#include <stdarg.h>

#define EVENTS_KEPT 60

static char events[EVENTS_KEPT][160];
static size_t event_count;

void event(const char *format, ...)
{
    static int64_t first;
    first = first ? first : time_now();
    char *text = events[event_count++ % EVENTS_KEPT];
    int used = snprintf(text, sizeof *events, "%9.3f s  ", (double)(time_now() - first) / 1e9);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, sizeof *events - (size_t)used, format, arguments);
    va_end(arguments);
    dprintf(stage.log, "director: %s\n", text);
}

void events_print(size_t most)
{
    most = most < EVENTS_KEPT ? most : EVENTS_KEPT;
    for (size_t i = event_count > most ? event_count - most : 0; i < event_count; i++)
        printf("%s\n", events[i % EVENTS_KEPT]);
}
