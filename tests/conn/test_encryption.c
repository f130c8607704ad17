/* Which connections are encrypted, and with whom TLS will not speak. */
#include "conn/dialer.h"
#include "conn/tls.h"
#include "tests/conn/tls_pair.h"

#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

#define TERMS_OFFSET 6

Test(encryption, follows_both_settings_and_the_farther_reach)
{
    /* By reach, then by each side's policy: clear, encrypted or refused. */
    static const char *const expected[][4] = {[REACH_UNIX] = {"ccce", "ccce", "ccce", "eeee"},
                                              [REACH_LOOPBACK] = {"ccee", "ccre", "eree", "eeee"},
                                              [REACH_NETWORK] = {"eree", "rcre", "eree", "eeee"}};
    for (unsigned i = 0; i < 4 * 3 * 4 * 3; i++) {
        encryption_terms ours = {i % 4, i / 4 % 3}, theirs = {i / 12 % 4, i / 48};
        bool encrypts;
        covey_status status = encryption_agree(ours, theirs, &encrypts);
        int reach = ours.reach > theirs.reach ? ours.reach : theirs.reach;
        cr_assert_eq(status == COVEY_INCOMPATIBLE ? 'r'
                     : encrypts                   ? 'e'
                                                  : 'c',
                     expected[reach][ours.policy][theirs.policy], "case %u", i);
    }
}

Test(encryption, takes_only_loopback_for_this_host)
{
    const char *addresses[] = {"127.0.0.1", "127.0.1.1",  "::1",     "::ffff:127.0.0.1",
                               "10.0.0.1",  "172.17.0.2", "fd77::2", "::ffff:10.0.0.1"};
    for (size_t i = 0; i < 8; i++) {
        net_address address;
        assert_ok(address_parse(addresses[i], 1, &address));
        dial_target target = dial_target_tcp(&address);
        cr_assert_eq(reach_of(&target.address), i < 4 ? REACH_LOOPBACK : REACH_NETWORK);
    }
}

/* Each of two sides wants encryption, and is told that the other has other terms than it has. */
Test(encryption, is_not_given_up_for_an_altered_preamble)
{
    for (uint8_t forged = 0; forged < 5 * 4; forged++) {
        handshake sides[2];
        for (int i = 0; i < 2; i++) {
            assert_ok(handshake_begin(&sides[i], &tls_test_key, PURPOSE_ACTORS, i));
            handshake_set_terms(&sides[i], (encryption_terms){ENCRYPTION_AUTO, REACH_NETWORK});
        }
        bool refused = false;
        for (int i = 0; i < 2; i++) {
            memcpy(sides[i].in, sides[!i].out, HANDSHAKE_PREAMBLE_BYTES);
            memcpy(sides[i].in + TERMS_OFFSET, (uint8_t[]){forged % 5, forged / 5}, 2);
            bool taken = handshake_advance(&sides[i], HANDSHAKE_PREAMBLE_BYTES) == COVEY_OK;
            cr_assert(sides[i].ready == HANDSHAKE_PREAMBLE_BYTES && sides[i].encrypts == taken);
            refused |= !taken;
        }
        bool agree = !refused && memcmp(&sides[0].key, &sides[1].key, SECRET_BYTES) == 0;
        cr_assert_eq(agree, forged % 5 == ENCRYPTION_AUTO && forged / 5 == REACH_NETWORK);
    }
}

/* ---- Against plain OpenSSL ---- */

static SSL *stranger_make(SSL_CTX *context, const conn_stream *stream, bool dials)
{
    SSL *session = SSL_new(context);
    assert_true(session && SSL_set_fd(session, stream->fd));
    (dials ? SSL_set_connect_state : SSL_set_accept_state)(session);
    SSL_CTX_free(context);
    return session;
}

static covey_status stranger_meet(SSL *stranger, conn_stream *ours)
{
    assert_ok(tls_start(ours, &tls_test_key, SSL_is_server(stranger)));
    covey_status status = COVEY_PENDING;
    for (int turn = 0, error; turn < 4 && status == COVEY_PENDING; turn++) {
        if (SSL_do_handshake(stranger) == 1 && SSL_is_server(stranger))
            (void)SSL_write(stranger, "w", 1);
        status = tls_shake(ours, &error);
    }
    return status;
}

Test(encryption, refuses_a_certificate_in_place_of_the_secret)
{
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "ED25519");
    X509 *certificate = X509_new();
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    assert_true(X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
                X509_gmtime_adj(X509_getm_notAfter(certificate), 3600) &&
                X509_set_pubkey(certificate, key) && X509_sign(certificate, key, NULL) &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
                SSL_CTX_set1_groups_list(context, "X25519") &&
                SSL_CTX_use_cert_and_key(context, certificate, key, NULL, 1));
    tls_pair pair = tls_pair_bare();
    SSL *stranger = stranger_make(context, pair.listener, false);
    assert_fails(stranger_meet(stranger, pair.dialer), COVEY_DENIED, "showed a certificate");
    SSL_free(stranger);
    X509_free(certificate);
    EVP_PKEY_free(key);
    tls_pair_close(&pair);
}

static unsigned key_offer(SSL *session, const char *hint, char *identity, unsigned longest,
                          unsigned char *key, unsigned most)
{
    (void)session, (void)hint, (void)most;
    (void)snprintf(identity, longest, "covey");
    memcpy(key, &tls_test_key, SECRET_BYTES);
    return SECRET_BYTES;
}

/* Whether a listener lets in a dialer that has the key, and offers only this. */
static bool admits(int version, const char *suites, const char *groups)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    SSL_CTX_set_psk_client_callback(context, key_offer);
    (void)SSL_CTX_set_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
    assert_true(SSL_CTX_set_max_proto_version(context, version) &&
                SSL_CTX_set_ciphersuites(context, suites) &&
                SSL_CTX_set1_groups_list(context, groups));
    tls_pair pair = tls_pair_bare();
    SSL *stranger = stranger_make(context, pair.dialer, true);
    bool admitted = stranger_meet(stranger, pair.listener) == COVEY_OK;
    assert_true(!admitted || (SSL_read(stranger, &(char){0}, 1) == 1 &&
                              !SSL_SESSION_has_ticket(SSL_get_session(stranger))));
    SSL_free(stranger);
    tls_pair_close(&pair);
    return admitted;
}

static void strangers_try(test_child *parent, void *arg)
{
    (void)parent, (void)arg;
    assert_true(admits(TLS1_3_VERSION, "TLS_AES_128_GCM_SHA256", "X25519"));
    assert_true(!admits(TLS1_3_VERSION, "TLS_AES_128_GCM_SHA256", "P-256")); /* no ECDHE, then */
    assert_true(!admits(TLS1_3_VERSION, "TLS_AES_128_CCM_8_SHA256", "X25519"));
    assert_true(!admits(TLS1_2_VERSION, "TLS_AES_128_GCM_SHA256", "X25519"));
    tls_pair pair = tls_pair_open();
    tls_pair_close(&pair);
}

Test(encryption, is_not_weakened_by_the_systems_configuration)
{
    static const char weak[] = "openssl_conf = start\n[start]\nssl_conf = ssl\n"
                               "[ssl]\nsystem_default = weak\n[weak]\n"
                               "MinProtocol = TLSv1\nMaxProtocol = TLSv1.2\n"
                               "CipherString = ALL:@SECLEVEL=0\nGroups = P-256\nNumTickets = 4\n"
                               "Ciphersuites = TLS_AES_128_CCM_8_SHA256\nOptions = AllowNoDHEKEX\n";
    const char *path = test_format("%s/openssl.cnf", test_directory());
    test_write_file(path, weak, strlen(weak));
    setenv("OPENSSL_CONF", path, true);
    test_child child = child_start(strangers_try, "", 1);
    child_finish(&child);
}
