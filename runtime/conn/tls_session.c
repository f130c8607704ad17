#include "conn/tls_session.h"

#include "base/crypto.h"
#include "base/status.h"
#include "conn/libssl.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define SECURITY_LEVEL 2

static const uint8_t key_identity[] = {'c', 'o', 'v', 'e', 'y'};
static const uint8_t aes_128_gcm_sha256[] = {0x13, 0x01};

/* What all sessions share. Never freed. */
typedef struct {
    SSL_CTX *context;
    BIO_METHOD *in_memory;
} tls_shared;

/* ---- Records in memory ---- */

bool tls_records_reserve(tls_records *records, size_t count)
{
    if (records->capacity - records->end >= count)
        return true;
    uint8_t *bytes = realloc(records->bytes, records->end + count);
    if (!bytes)
        return false;
    records->bytes = bytes;
    records->capacity = records->end + count;
    return true;
}

void tls_records_clear(tls_records *records)
{
    free(records->bytes);
    *records = (tls_records){0};
}

static int memory_read(BIO *bio, char *to, size_t most, size_t *count)
{
    tls_records *in = ((tls_session_io *)libcrypto.BIO_get_data(bio))->in;
    *count = in->end - in->start < most ? in->end - in->start : most;
    if (!*count) {
        libcrypto.BIO_set_retry_read(bio);
        return 0;
    }
    libcrypto.BIO_clear_retry_flags(bio);
    memcpy(to, in->bytes + in->start, *count);
    in->start += *count;
    return 1;
}

static int memory_write(BIO *bio, const char *from, size_t length, size_t *count)
{
    tls_records *out = ((tls_session_io *)libcrypto.BIO_get_data(bio))->out;
    libcrypto.BIO_clear_retry_flags(bio);
    if (out && !tls_records_reserve(out, length))
        return 0;
    if (out) {
        memcpy(out->bytes + out->end, from, length);
        out->end += length;
    }
    *count = length;
    return 1;
}

static long memory_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

/* ---- The key ---- */

static int key_wrap(SSL *session, SSL_SESSION **wrapped)
{
    const shared_secret *key =
        &((tls_session_io *)libcrypto.BIO_get_data(libssl.SSL_get_rbio(session)))->key;
    const SSL_CIPHER *cipher = libssl.SSL_CIPHER_find(session, aes_128_gcm_sha256);
    SSL_SESSION *made = cipher ? libssl.SSL_SESSION_new() : NULL;
    if (!made || !libssl.SSL_SESSION_set1_master_key(made, key->bytes, sizeof key->bytes) ||
        !libssl.SSL_SESSION_set_cipher(made, cipher) ||
        !libssl.SSL_SESSION_set_protocol_version(made, TLS1_3_VERSION)) {
        libssl.SSL_SESSION_free(made);
        return 0;
    }
    *wrapped = made;
    return 1;
}

static int key_offer(SSL *session, const EVP_MD *digest, const unsigned char **identity,
                     size_t *length, SSL_SESSION **wrapped)
{
    (void)digest;
    *identity = key_identity;
    *length = sizeof key_identity;
    return key_wrap(session, wrapped);
}

static int key_find(SSL *session, const unsigned char *identity, size_t length,
                    SSL_SESSION **wrapped)
{
    (void)identity, (void)length; /* there is only one key */
    return key_wrap(session, wrapped);
}

static int certificate_refuse(X509_STORE_CTX *chain, void *arg)
{
    (void)arg;
    libcrypto.X509_STORE_CTX_set_error(chain, X509_V_ERR_APPLICATION_VERIFICATION);
    return 0;
}

/* ---- Sessions ---- */

/* SSL_CTX_new_ex() has applied openssl.cnf, so this sets even what is OpenSSL's default. */
static bool context_configure(SSL_CTX *context)
{
    (void)libssl.SSL_CTX_clear_options(context, UINT64_MAX); /* among them, a key without ECDHE */
    (void)libssl.SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_COMPRESSION);
    (void)libssl.SSL_CTX_set_mode(context, SSL_MODE_AUTO_RETRY);
    (void)libssl.SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    libssl.SSL_CTX_set_security_level(context, SECURITY_LEVEL);
    libssl.SSL_CTX_set_verify(context, SSL_VERIFY_NONE, NULL);
    libssl.SSL_CTX_set_cert_verify_callback(context, certificate_refuse, NULL);
    libssl.SSL_CTX_set_psk_use_session_callback(context, key_offer);
    libssl.SSL_CTX_set_psk_find_session_callback(context, key_find);
    return libssl.SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           libssl.SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
           libssl.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
           libssl.SSL_CTX_set1_groups_list(context, "X25519") &&
           libssl.SSL_CTX_set_num_tickets(context, 0) &&
           libssl.SSL_CTX_set_max_early_data(context, 0) &&
           libssl.SSL_CTX_set_recv_max_early_data(context, 0) &&
           libssl.SSL_CTX_set_block_padding(context, 0);
}

static void shared_free(tls_shared *shared)
{
    libssl.SSL_CTX_free(shared->context);
    libcrypto.BIO_meth_free(shared->in_memory);
    free(shared);
}

/* NULL on failure. Of two threads that race to make it, one frees what it made. */
static const tls_shared *shared_get(OSSL_LIB_CTX *library)
{
    static tls_shared *_Atomic kept;
    tls_shared *made, *first = atomic_load(&kept);
    if (first || !(made = malloc(sizeof *made)))
        return first;
    *made = (tls_shared){libssl.SSL_CTX_new_ex(library, NULL, libssl.TLS_method()),
                         libcrypto.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "covey")};
    if (made->context && made->in_memory && context_configure(made->context) &&
        libcrypto.BIO_meth_set_read_ex(made->in_memory, memory_read) &&
        libcrypto.BIO_meth_set_write_ex(made->in_memory, memory_write) &&
        libcrypto.BIO_meth_set_ctrl(made->in_memory, memory_control) &&
        atomic_compare_exchange_strong(&kept, &first, made))
        return made;
    shared_free(made);
    return first;
}

covey_status tls_session_create(OSSL_LIB_CTX *library, tls_session_io *io, bool dialer,
                                SSL **session)
{
    const tls_shared *shared = shared_get(library);
    SSL *made = shared ? libssl.SSL_new(shared->context) : NULL;
    BIO *bio = made ? libcrypto.BIO_new_ex(library, shared->in_memory) : NULL;
    if (!bio) {
        libssl.SSL_free(made);
        return crypto_fail("set up TLS");
    }
    libcrypto.BIO_set_data(bio, io);
    libcrypto.BIO_set_init(bio, 1);
    libssl.SSL_set_bio(made, bio, bio);
    if (dialer) {
        /* A listener may ignore the key and show a certificate: certificate_refuse() must count. */
        libssl.SSL_set_verify(made, SSL_VERIFY_PEER, NULL);
        libssl.SSL_set_connect_state(made);
    } else {
        libssl.SSL_set_accept_state(made);
    }
    *session = made;
    return COVEY_OK;
}

static covey_status shake_failure(void)
{
    unsigned long cause = crypto_cause();
    if (!cause)
        return fail_no_memory();
    const char *reason = libcrypto.ERR_reason_error_string(cause);
    reason = reason ? reason : "no reason given";
    switch (ERR_GET_LIB(cause) == ERR_LIB_SSL ? ERR_GET_REASON(cause) : 0) {
    case SSL_R_BINDER_DOES_NOT_VERIFY:
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:     /* a listener's word for a wrong key */
    case SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER: /* the same, from OpenSSL's earlier releases */
        return fail(COVEY_DENIED, "the two sides have different secrets");
    case SSL_R_CERTIFICATE_VERIFY_FAILED:
        return fail(COVEY_DENIED, "the other side showed a certificate in place of the secret");
    default:
        return fail(COVEY_PEER_LOST, "the TLS handshake failed: %s", reason);
    }
}

covey_status tls_session_shake(SSL *session)
{
    int result = libssl.SSL_do_handshake(session);
    if (result != 1)
        return libssl.SSL_get_error(session, result) == SSL_ERROR_WANT_READ ? COVEY_PENDING
                                                                            : shake_failure();
    return libssl.SSL_session_reused(session) /* OpenSSL's name for "the pre-shared key was used" */
               ? COVEY_OK
               : fail(COVEY_DENIED, "the other side did not prove the secret");
}
