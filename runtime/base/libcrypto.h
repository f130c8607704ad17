/*
 * OpenSSL's libcrypto, loaded at first use. Call it as `libcrypto.EVP_Q_mac(...)`. Its macros work
 * that way too, if the function that they stand for is listed here. See crypto.h before you do.
 */
#pragma once

#include "base/library.h"

#include <openssl/bio.h>
#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/kdf.h>
#include <openssl/params.h>
#include <openssl/x509_vfy.h>

/* scripts/wheel gives its copies these names, so that no other user of OpenSSL gets them. */
#if BUNDLED_OPENSSL
#define OPENSSL_SONAME(name) name "-covey.so"
#else
#define OPENSSL_SONAME(name) name ".so." OPENSSL_MSTR(OPENSSL_SHLIB_VERSION)
#endif

#define LIBCRYPTO_CALLS(X)                                                                         \
    X(BIO_clear_flags)                                                                             \
    X(BIO_free)                                                                                    \
    X(BIO_get_data)                                                                                \
    X(BIO_meth_free)                                                                               \
    X(BIO_meth_new)                                                                                \
    X(BIO_meth_set_ctrl)                                                                           \
    X(BIO_meth_set_read_ex)                                                                        \
    X(BIO_meth_set_write_ex)                                                                       \
    X(BIO_new_ex)                                                                                  \
    X(BIO_new_socket)                                                                              \
    X(BIO_set_data)                                                                                \
    X(BIO_set_flags)                                                                               \
    X(BIO_set_init)                                                                                \
    X(CRYPTO_memcmp)                                                                               \
    X(ERR_clear_error)                                                                             \
    X(ERR_error_string_n)                                                                          \
    X(ERR_get_error)                                                                               \
    X(ERR_get_error_all)                                                                           \
    X(ERR_new)                                                                                     \
    X(ERR_peek_error)                                                                              \
    X(ERR_reason_error_string)                                                                     \
    X(ERR_set_error)                                                                               \
    X(EVP_KDF_CTX_free)                                                                            \
    X(EVP_KDF_CTX_new)                                                                             \
    X(EVP_KDF_derive)                                                                              \
    X(EVP_KDF_fetch)                                                                               \
    X(EVP_KDF_free)                                                                                \
    X(EVP_MAC_CTX_free)                                                                            \
    X(EVP_MAC_CTX_new)                                                                             \
    X(EVP_MAC_fetch)                                                                               \
    X(EVP_MAC_final)                                                                               \
    X(EVP_MAC_free)                                                                                \
    X(EVP_MAC_init)                                                                                \
    X(EVP_MAC_update)                                                                              \
    X(EVP_PKEY_CTX_free)                                                                           \
    X(EVP_PKEY_CTX_new_from_pkey)                                                                  \
    X(EVP_PKEY_Q_keygen)                                                                           \
    X(EVP_PKEY_derive)                                                                             \
    X(EVP_PKEY_derive_init)                                                                        \
    X(EVP_PKEY_derive_set_peer)                                                                    \
    X(EVP_PKEY_free)                                                                               \
    X(EVP_PKEY_get_raw_public_key)                                                                 \
    X(EVP_PKEY_new_raw_public_key_ex)                                                              \
    X(EVP_Q_digest)                                                                                \
    X(EVP_Q_mac)                                                                                   \
    X(OPENSSL_buf2hexstr_ex)                                                                       \
    X(OPENSSL_hexstr2buf_ex)                                                                       \
    X(OPENSSL_init_crypto)                                                                         \
    X(OSSL_LIB_CTX_free)                                                                           \
    X(OSSL_LIB_CTX_new)                                                                            \
    X(OSSL_PARAM_construct_end)                                                                    \
    X(OSSL_PARAM_construct_octet_string)                                                           \
    X(OSSL_PARAM_construct_utf8_string)                                                            \
    X(X509_STORE_CTX_set_error)

typedef struct {
    LIBCRYPTO_CALLS(LIBRARY_FIELD)
} libcrypto_calls;

/* Filled in once libcrypto_load() has succeeded. */
extern libcrypto_calls libcrypto;

/* As library_load(). */
covey_status libcrypto_load(void);
