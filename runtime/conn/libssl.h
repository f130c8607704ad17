/* OpenSSL's libssl, loaded at first use, and called as base/libcrypto.h says. */
#pragma once

#include "base/libcrypto.h"

#include <openssl/ssl.h>

/* Some are here only for bench/floor_tls.c, which measures OpenSSL alone. */
#define LIBSSL_CALLS(X)                                                                            \
    X(SSL_CIPHER_find)                                                                             \
    X(SSL_CTX_clear_options)                                                                       \
    X(SSL_CTX_ctrl)                                                                                \
    X(SSL_CTX_free)                                                                                \
    X(SSL_CTX_new)                                                                                 \
    X(SSL_CTX_new_ex)                                                                              \
    X(SSL_CTX_set_block_padding)                                                                   \
    X(SSL_CTX_set_cert_verify_callback)                                                            \
    X(SSL_CTX_set_ciphersuites)                                                                    \
    X(SSL_CTX_set_default_read_buffer_len)                                                         \
    X(SSL_CTX_set_max_early_data)                                                                  \
    X(SSL_CTX_set_num_tickets)                                                                     \
    X(SSL_CTX_set_options)                                                                         \
    X(SSL_CTX_set_psk_client_callback)                                                             \
    X(SSL_CTX_set_psk_find_session_callback)                                                       \
    X(SSL_CTX_set_psk_server_callback)                                                             \
    X(SSL_CTX_set_psk_use_session_callback)                                                        \
    X(SSL_CTX_set_recv_max_early_data)                                                             \
    X(SSL_CTX_set_security_level)                                                                  \
    X(SSL_CTX_set_verify)                                                                          \
    X(SSL_SESSION_free)                                                                            \
    X(SSL_SESSION_new)                                                                             \
    X(SSL_SESSION_set1_master_key)                                                                 \
    X(SSL_SESSION_set_cipher)                                                                      \
    X(SSL_SESSION_set_protocol_version)                                                            \
    X(SSL_accept)                                                                                  \
    X(SSL_connect)                                                                                 \
    X(SSL_do_handshake)                                                                            \
    X(SSL_free)                                                                                    \
    X(SSL_free_buffers)                                                                            \
    X(SSL_get_error)                                                                               \
    X(SSL_get_rbio)                                                                                \
    X(SSL_has_pending)                                                                             \
    X(SSL_in_init)                                                                                 \
    X(SSL_key_update)                                                                              \
    X(SSL_new)                                                                                     \
    X(SSL_peek)                                                                                    \
    X(SSL_pending)                                                                                 \
    X(SSL_read)                                                                                    \
    X(SSL_read_ex)                                                                                 \
    X(SSL_rstate_string)                                                                           \
    X(SSL_session_reused)                                                                          \
    X(SSL_set_accept_state)                                                                        \
    X(SSL_set_bio)                                                                                 \
    X(SSL_set_connect_state)                                                                       \
    X(SSL_set_verify)                                                                              \
    X(SSL_write)                                                                                   \
    X(SSL_write_ex)                                                                                \
    X(TLS_method)

typedef struct {
    LIBSSL_CALLS(LIBRARY_FIELD)
} libssl_calls;

/* Filled in once libssl_load() has succeeded. */
extern libssl_calls libssl;

/* As library_load(), and loads libcrypto too. */
covey_status libssl_load(void);
