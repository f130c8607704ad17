#include "base/libcrypto.h"

libcrypto_calls libcrypto;

covey_status libcrypto_load(void)
{
#define LIBCRYPTO_CALL(name) {#name, NULL, &libcrypto.name},
    static const library_call calls[] = {LIBCRYPTO_CALLS(LIBCRYPTO_CALL)};
    static lazy_library library = {
        .soname = OPENSSL_SONAME("libcrypto"),
        .need = "Covey needs OpenSSL 3 (the package libssl3 or openssl-libs)",
        .calls = calls,
        .call_count = sizeof calls / sizeof *calls,
        .bundled = BUNDLED_OPENSSL,
    };
    return library_load(&library);
}
