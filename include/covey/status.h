/* Statuses, error messages, durations and option structs: what every other header builds on. */
#ifndef COVEY_STATUS_H
#define COVEY_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COVEY_API __attribute__((visibility("default")))
#define COVEY_MUST_USE __attribute__((warn_unused_result))

/*
 * Starts the declaration of a function whose status must be looked at; a cast to void says that you
 * mean to ignore it. GCC honours that cast only for the standard attribute, which __extension__
 * admits in older dialects.
 */
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= (defined(__cplusplus) ? 7 : 11)
#define COVEY_NODISCARD __extension__ [[__nodiscard__]]
#else
#define COVEY_NODISCARD COVEY_MUST_USE
#endif

#ifdef __cplusplus
extern "C" {
#endif

/** The result of anything that can fail. The numbers travel on the wire and never change. */
typedef int32_t covey_status;

enum {
    COVEY_OK = 0,
    COVEY_FAILED = 1,         /**< The program's own error, or a fault with no closer status. */
    COVEY_INVALID = 2,        /**< A bad argument or setting, or a call that is not allowed now. */
    COVEY_NO_MEMORY = 3,      /**< Out of memory, locked memory or descriptors. */
    COVEY_LIMIT = 4,          /**< Past a stated limit; trying again will not help. */
    COVEY_FULL = 5,           /**< No room at present; nothing was sent. */
    COVEY_PENDING = 6,        /**< The future has not ended yet. */
    COVEY_DEADLINE = 7,       /**< The deadline passed; the outcome is unknown. */
    COVEY_CANCELLED = 8,      /**< Cancelled; the outcome is unknown. */
    COVEY_NOT_DELIVERED = 9,  /**< The receiver certainly did not handle the message. */
    COVEY_PEER_LOST = 10,     /**< The peer died or was cut off; the outcome is unknown. */
    COVEY_NO_REPLY = 11,      /**< The handler dropped its reply token. */
    COVEY_NOT_FOUND = 12,     /**< Nothing has that name. */
    COVEY_DENIED = 13,        /**< A wrong secret, or access that was not given. */
    COVEY_OUT_OF_BOUNDS = 14, /**< A range or index lies outside its object. */
    COVEY_STALE = 15,         /**< The buffer was dropped or the grant revoked. */
    COVEY_NOT_IMPLEMENTED = 16, /**< This backend or actor lacks the operation. */
    COVEY_UNAVAILABLE = 17,     /**< The device, driver or path does not exist here. */
    COVEY_IO = 18,              /**< A file, socket or device reported an error. */
    COVEY_CORRUPT = 19,         /**< A file or message is malformed. */
    COVEY_INCOMPATIBLE = 20,    /**< The two sides' versions do not work together. */
    COVEY_STOPPED = 21,         /**< It was stopped, or has ended, in good order. */
    COVEY_KILLED = 22,          /**< It was killed on request. */
};

/** The status in words, such as "not delivered". Static text; any thread. */
COVEY_API const char *covey_status_name(covey_status status);

/** The message for this thread's latest failure. Valid until the thread's next Covey call. */
COVEY_API const char *covey_error(void);

/**
 * Sets this thread's message and returns `status`, so that a handler can `return covey_fail(...)`.
 * covey_error() may be among the arguments. Messages are cut at 4 KiB. Any thread.
 */
COVEY_API covey_status covey_fail(covey_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/** The library's version, such as "0.1.0". Static text; any thread. */
COVEY_API const char *covey_version(void);

/** Returns from the calling function if `expression` fails. */
#define COVEY_TRY(expression)                                                                      \
    do {                                                                                           \
        covey_status covey_try_status = (expression);                                              \
        if (covey_try_status != COVEY_OK)                                                          \
            return covey_try_status;                                                               \
    } while (0)

/**
 * Nanoseconds. As the `timeout` of any operation, 0 asks for its default (COVEY_CALL_TIMEOUT for
 * calls), a negative one has already passed, and COVEY_FOREVER never does.
 */
typedef int64_t covey_duration;

#define COVEY_FOREVER INT64_MAX
#define COVEY_SECONDS(n) ((covey_duration)((n) * (covey_duration)1000000000))
#define COVEY_MILLISECONDS(n) ((covey_duration)((n) * (covey_duration)1000000))

/**
 * A pointer to an option struct with its size filled in: `COVEY_OPTIONS(type, .field = value)`.
 * A zero field, like a NULL pointer for the whole struct, means the default. A default that is
 * named COVEY_SOMETHING is that environment variable. In C++, set `size` yourself.
 */
#define COVEY_OPTIONS(type, ...) (&(const type){.size = sizeof(type), __VA_ARGS__})

#ifdef __cplusplus
}
#endif
#endif
