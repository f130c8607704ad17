#include "conn/libssl.h"

libssl_calls libssl;

covey_status libssl_load(void)
{
#define LIBSSL_CALL(name) {#name, NULL, &libssl.name},
    static const library_call calls[] = {LIBSSL_CALLS(LIBSSL_CALL)};
    static lazy_library library = {
        .soname = OPENSSL_SONAME("libssl"),
        .need = "Covey needs OpenSSL 3 (the package libssl3 or openssl-libs)",
        .calls = calls,
        .call_count = sizeof calls / sizeof *calls,
        .bundled = BUNDLED_OPENSSL,
    };
    COVEY_TRY(libcrypto_load());
    return library_load(&library);
}
