/*
 * Calling OpenSSL without disturbing a program that uses it too.
 *
 * Covey has a library context of its own, so the providers that the program or openssl.cnf choose
 * do not apply to it. OpenSSL's queue of errors belongs to the thread, which may be the program's,
 * so every use stands between crypto_enter() and crypto_leave().
 */
#pragma once

#include <covey/status.h>
#include <openssl/types.h>

#define CRYPTO_QUEUED_ERRORS 16 /* all that OpenSSL's queue holds */

typedef struct {
    size_t error_count;
    struct {
        unsigned long code;
        char *text;
    } errors[CRYPTO_QUEUED_ERRORS];
} crypto_scope;

/* Loads and starts libcrypto at the first call, in a few milliseconds. Never freed. Any thread. */
covey_status crypto_library(OSSL_LIB_CTX **library);

/* After crypto_library() has succeeded once: sets this thread's errors aside. */
void crypto_enter(crypto_scope *scope);

/* Drops the errors that have come since, and puts the earlier ones back. */
void crypto_leave(crypto_scope *scope);

/* In a scope, after a call has failed: why, as an OpenSSL error code; 0 for a lack of memory. */
unsigned long crypto_cause(void);

/* The same as a status, with the message "cannot <action>: <why>". Never COVEY_OK. */
covey_status crypto_fail(const char *action);
