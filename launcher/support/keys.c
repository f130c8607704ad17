#include "launcher/support/keys.h"

#include "base/crypto.h"
#include "base/libcrypto.h"
#include "base/status.h"

#include <openssl/core_names.h>
#include <string.h>

covey_status key_pair_create(key_pair *keys)
{
    OSSL_LIB_CTX *library;
    COVEY_TRY(crypto_library(&library));
    crypto_scope scope;
    crypto_enter(&scope);
    key_pair made = {.pair = libcrypto.EVP_PKEY_Q_keygen(library, NULL, "X25519")};
    covey_status status =
        made.pair && libcrypto.EVP_PKEY_get_raw_public_key(made.pair, made.public.bytes,
                                                           &(size_t){PUBLIC_KEY_BYTES})
            ? COVEY_OK
            : crypto_fail("make an X25519 key");
    crypto_leave(&scope);
    if (status == COVEY_OK)
        *keys = made;
    else
        key_pair_clear(&made);
    return status;
}

void key_pair_clear(key_pair *keys)
{
    if (keys->pair)
        libcrypto.EVP_PKEY_free(keys->pair);
    keys->pair = NULL;
}

static bool agree(OSSL_LIB_CTX *library, const key_pair *own, const public_key *other,
                  shared_secret *value)
{
    EVP_PKEY *peer = libcrypto.EVP_PKEY_new_raw_public_key_ex(library, "X25519", NULL, other->bytes,
                                                              sizeof other->bytes);
    EVP_PKEY_CTX *context =
        peer ? libcrypto.EVP_PKEY_CTX_new_from_pkey(library, own->pair, NULL) : NULL;
    bool agreed =
        context && libcrypto.EVP_PKEY_derive_init(context) > 0 &&
        libcrypto.EVP_PKEY_derive_set_peer(context, peer) > 0 &&
        libcrypto.EVP_PKEY_derive(context, value->bytes, &(size_t){sizeof value->bytes}) > 0;
    libcrypto.EVP_PKEY_CTX_free(context);
    libcrypto.EVP_PKEY_free(peer);
    return agreed;
}

covey_status session_key_derive(const key_pair *own, const public_key *launcher,
                                const public_key *agent, const shared_secret *known,
                                shared_secret *key)
{
    OSSL_LIB_CTX *library;
    COVEY_TRY(crypto_library(&library));
    struct {
        char label[16];
        public_key launcher, agent;
    } info = {"covey session", *launcher, *agent};
    shared_secret value, salt = known ? *known : (shared_secret){0};
    OSSL_PARAM inputs[] = {
        libcrypto.OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, "SHA256", 0),
        libcrypto.OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, &value, sizeof value),
        libcrypto.OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_SALT, &salt, sizeof salt),
        libcrypto.OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, &info, sizeof info),
        libcrypto.OSSL_PARAM_construct_end(),
    };
    bool is_launcher = memcmp(&own->public, launcher, sizeof *launcher) == 0;
    crypto_scope scope;
    crypto_enter(&scope);
    EVP_KDF *hkdf = libcrypto.EVP_KDF_fetch(library, OSSL_KDF_NAME_HKDF, NULL);
    EVP_KDF_CTX *context = hkdf ? libcrypto.EVP_KDF_CTX_new(hkdf) : NULL;
    bool derived = context && agree(library, own, is_launcher ? agent : launcher, &value) &&
                   libcrypto.EVP_KDF_derive(context, key->bytes, sizeof key->bytes, inputs) > 0;
    covey_status status = derived ? COVEY_OK : crypto_fail("derive a session's key");
    libcrypto.EVP_KDF_CTX_free(context);
    libcrypto.EVP_KDF_free(hkdf);
    explicit_bzero(&value, sizeof value);
    explicit_bzero(&salt, sizeof salt);
    crypto_leave(&scope);
    return status;
}
