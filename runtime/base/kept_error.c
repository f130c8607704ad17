#include "base/kept_error.h"

#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void kept_set(kept_error *kept, covey_status status, const char *format, ...)
{
    if (kept->status != COVEY_OK)
        return;
    kept->status = status == COVEY_OK || status == COVEY_PENDING ? COVEY_FAILED : status;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&kept->text, format, arguments) < 0)
        kept->text = NULL;
    va_end(arguments);
}

void kept_catch(kept_error *kept, covey_status status)
{
    if (status != COVEY_OK)
        kept_set(kept, status, "%s", error_for(status));
}

const char *kept_text(const kept_error *kept)
{
    return kept->text ? kept->text : covey_status_name(kept->status);
}

covey_status kept_raise(const kept_error *kept)
{
    return kept->status == COVEY_OK ? COVEY_OK : fail(kept->status, "%s", kept_text(kept));
}

void kept_clear(kept_error *kept)
{
    free(kept->text);
    *kept = (kept_error){0};
}

covey_status kept_hand_over(kept_error *kept)
{
    covey_status status = kept_raise(kept);
    kept_clear(kept);
    return status;
}
