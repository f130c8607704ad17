#include "base/status.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The text is on the heap because a library that is dlopen'ed gets little static TLS. */
static _Thread_local char *message;
_Thread_local covey_status error_status;
static pthread_key_t message_key;
static bool message_key_made;
static pthread_once_t message_once = PTHREAD_ONCE_INIT;

static void message_free(void *text)
{
    message = NULL;
    free(text);
}

static void message_key_make(void)
{
    message_key_made = pthread_key_create(&message_key, message_free) == 0;
}

const char *covey_status_name(covey_status status)
{
    static const char *const names[] = {
        [COVEY_OK] = "ok",
        [COVEY_FAILED] = "failed",
        [COVEY_INVALID] = "invalid",
        [COVEY_NO_MEMORY] = "no memory",
        [COVEY_LIMIT] = "past a limit",
        [COVEY_FULL] = "full",
        [COVEY_PENDING] = "pending",
        [COVEY_DEADLINE] = "deadline passed",
        [COVEY_CANCELLED] = "cancelled",
        [COVEY_NOT_DELIVERED] = "not delivered",
        [COVEY_PEER_LOST] = "peer lost",
        [COVEY_NO_REPLY] = "no reply",
        [COVEY_NOT_FOUND] = "not found",
        [COVEY_DENIED] = "denied",
        [COVEY_OUT_OF_BOUNDS] = "out of bounds",
        [COVEY_STALE] = "stale",
        [COVEY_NOT_IMPLEMENTED] = "not implemented",
        [COVEY_UNAVAILABLE] = "unavailable",
        [COVEY_IO] = "I/O error",
        [COVEY_CORRUPT] = "corrupt",
        [COVEY_INCOMPATIBLE] = "version mismatch",
        [COVEY_STOPPED] = "stopped",
        [COVEY_KILLED] = "killed",
    };
    bool known = status >= 0 && (size_t)status < sizeof names / sizeof *names;
    return known ? names[status] : "unknown status";
}

const char *covey_version(void)
{
    return PROJECT_VERSION;
}

const char *covey_error(void)
{
    return error_for(error_status);
}

const char *error_for(covey_status status)
{
    bool explained = message && status != COVEY_OK && status == error_status;
    return explained ? message : covey_status_name(status);
}

covey_status covey_fail(covey_status status, const char *format, ...)
{
    int saved_errno = errno;
    char text[ERROR_MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    if (vsnprintf(text, sizeof text, format, args) < 0)
        text[0] = '\0';
    va_end(args);

    if (!message) {
        pthread_once(&message_once, message_key_make);
        message = malloc(ERROR_MESSAGE_BYTES);
        if (message && message_key_made)
            (void)pthread_setspecific(message_key, message);
    }
    if (message)
        memcpy(message, text, strlen(text) + 1);
    error_status = status;
    errno = saved_errno;
    return status;
}

covey_status status_from_errno(int error, const char *format, ...)
{
    char text[ERROR_MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    if (vsnprintf(text, sizeof text, format, args) < 0)
        text[0] = '\0';
    va_end(args);

    covey_status status = COVEY_IO;
    if (error == ENOMEM || error == EMFILE || error == ENFILE || error == ENOBUFS)
        status = COVEY_NO_MEMORY;
    else if (error == ENOENT)
        status = COVEY_NOT_FOUND;
    else if (error == EACCES || error == EPERM)
        status = COVEY_DENIED;
    char words[128];
    return covey_fail(status, "%s: %s%s", text, strerror_r(error, words, sizeof words),
                      error == EMFILE ? " (raise the limit with `ulimit -n`)" : "");
}

covey_status options_copy(const void *given, size_t size, void *options)
{
    memset(options, 0, size);
    if (!given)
        return COVEY_OK;
    size_t given_size = *(const size_t *)given;
    if (given_size < sizeof given_size || given_size > 4096)
        return fail(COVEY_INVALID,
                    "the options' size field is %zu: set it to sizeof the struct, "
                    "or use COVEY_OPTIONS",
                    given_size);
    for (size_t i = size; i < given_size; i++) {
        if (((const char *)given)[i])
            return fail(COVEY_INCOMPATIBLE, "an option is set that Covey %s does not have",
                        covey_version());
    }
    memcpy(options, given, given_size < size ? given_size : size);
    return COVEY_OK;
}
