#include "base/crypto.h"

#include "base/libcrypto.h"
#include "base/status.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

void crypto_enter(crypto_scope *scope)
{
    scope->error_count = 0;
    const char *text;
    for (unsigned long code; scope->error_count < CRYPTO_QUEUED_ERRORS &&
                             (code = libcrypto.ERR_get_error_all(NULL, NULL, NULL, &text, NULL));) {
        scope->errors[scope->error_count].code = code;
        scope->errors[scope->error_count++].text = *text ? strdup(text) : NULL;
    }
}

void crypto_leave(crypto_scope *scope)
{
    if (libcrypto.ERR_peek_error())
        libcrypto.ERR_clear_error();
    for (size_t i = 0; i < scope->error_count; i++) {
        unsigned long code = scope->errors[i].code;
        char *text = scope->errors[i].text;
        libcrypto.ERR_new();
        libcrypto.ERR_set_error(ERR_GET_LIB(code), ERR_GET_REASON(code), text ? "%s" : NULL, text);
        free(text);
    }
}

/* The queue is empty if there was no memory even for that. */
unsigned long crypto_cause(void)
{
    unsigned long first = libcrypto.ERR_peek_error();
    for (unsigned long code; (code = libcrypto.ERR_get_error());) {
        if (ERR_GET_REASON(code) == ERR_R_MALLOC_FAILURE)
            first = 0;
    }
    return first;
}

covey_status crypto_fail(const char *action)
{
    unsigned long cause = crypto_cause();
    if (!cause)
        return fail_no_memory();
    char text[256];
    libcrypto.ERR_error_string_n(cause, text, sizeof text);
    return fail(COVEY_FAILED, "cannot %s: OpenSSL says %s", action, text);
}

static covey_status library_make(OSSL_LIB_CTX **library)
{
    COVEY_TRY(libcrypto_load());
    /*
     * OpenSSL would otherwise free its tables in exit(), under threads that are still using them.
     * A bundled copy would look for openssl.cnf in a folder of the machine that built it.
     */
    uint64_t flags = OPENSSL_INIT_NO_ATEXIT | (BUNDLED_OPENSSL ? OPENSSL_INIT_NO_LOAD_CONFIG : 0);
    if (!libcrypto.OPENSSL_init_crypto(flags, NULL))
        return fail(COVEY_FAILED, "cannot start OpenSSL: memory has run out, or this process is "
                                  "exiting");
    crypto_scope scope;
    crypto_enter(&scope);
    OSSL_LIB_CTX *made = libcrypto.OSSL_LIB_CTX_new();
    covey_status status = made ? COVEY_OK : fail_no_memory();
    crypto_leave(&scope);
    if (status == COVEY_OK)
        *library = made;
    return status;
}

/* No lock, which a fork could leave held: of two threads that race, one frees what it made. */
covey_status crypto_library(OSSL_LIB_CTX **library)
{
    static OSSL_LIB_CTX *_Atomic kept;
    OSSL_LIB_CTX *made, *first = atomic_load(&kept);
    if (!first) {
        COVEY_TRY(library_make(&made));
        if (atomic_compare_exchange_strong(&kept, &first, made))
            first = made;
        else
            libcrypto.OSSL_LIB_CTX_free(made);
    }
    *library = first;
    return COVEY_OK;
}
