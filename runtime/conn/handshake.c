#include "conn/handshake.h"

#include "base/crypto.h"
#include "base/libcrypto.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SHORTEST_SECRET 16
#define LONGEST_SECRET 4096

enum {
    PREAMBLE_VERSION = 4,
    PREAMBLE_PURPOSE = 5,
    PREAMBLE_POLICY = 6,
    PREAMBLE_REACH = 7,
    PREAMBLE_RELEASE = 8, /* text, padded with zeros */
    PREAMBLE_NONCE = 24,
};

enum {
    VERSION_WITHOUT_RELEASE = 1, /* only Covey 0.1.0 sends it */
    VERSION_WITH_RELEASE = 2,
};

#define PURPOSE_WITH_PASS 0x80 /* added to its purpose by a dialer that will show a pass */

/* What an HMAC of the preambles is for. None tells anything of another. */
typedef enum {
    PROOF_OF_LISTENER,
    PROOF_OF_DIALER,
    KEY_OF_TLS,
} hmac_use;

static const char release[PREAMBLE_NONCE - PREAMBLE_RELEASE] = PROJECT_VERSION;
_Static_assert(sizeof PROJECT_VERSION <= sizeof release,
               "the release's name must fit in a preamble");

static const uint8_t magic[4] = {'C', 'O', 'V', 'Y'};

/* Starts a random secret, so that whoever is handed one can tell. That leaves it 192 bits. */
static const uint8_t random_mark[8] = {'b', 'y', 'c', 'h', 'a', 'n', 'c', 'e'};

covey_status secret_generate(shared_secret *secret)
{
    memcpy(secret->bytes, random_mark, sizeof random_mark);
    return random_bytes(secret->bytes + sizeof random_mark, SECRET_BYTES - sizeof random_mark);
}

bool secret_is_random(const shared_secret *secret)
{
    return memcmp(secret->bytes, random_mark, sizeof random_mark) == 0;
}

static covey_status secret_hash(const uint8_t *content, size_t length, shared_secret *secret)
{
    OSSL_LIB_CTX *library;
    COVEY_TRY(crypto_library(&library));
    crypto_scope scope;
    crypto_enter(&scope);
    covey_status status =
        libcrypto.EVP_Q_digest(library, "SHA256", NULL, content, length, secret->bytes, NULL)
            ? COVEY_OK
            : crypto_fail("hash the secret");
    crypto_leave(&scope);
    return status;
}

covey_status secret_load(const char *path, shared_secret *secret)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail_errno(errno, "cannot open the secret file %s", path);
    struct stat about;
    if (fstat(fileno(file), &about) == 0 && S_ISREG(about.st_mode) && about.st_mode & S_IROTH) {
        (void)fclose(file);
        return fail(COVEY_DENIED,
                    "every user may read the secret file %s, and so could run commands as you: "
                    "`chmod o-r` it, and replace the secret if others may have seen it",
                    path);
    }
    uint8_t content[LONGEST_SECRET + 1];
    size_t end = fread(content, 1, sizeof content, file);
    int error = ferror(file) ? errno : 0;
    (void)fclose(file);
    if (error)
        return fail_errno(error, "cannot read the secret file %s", path);
    if (end > LONGEST_SECRET)
        return fail(COVEY_LIMIT, "the secret file %s is over %d bytes", path, LONGEST_SECRET);

    size_t length = 0;
    for (size_t at = end >= 3 && memcmp(content, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; at < end; at++) {
        if (!content[at] || !strchr(" \t\n\v\f\r", content[at]))
            content[length++] = content[at];
    }
    if (length < SHORTEST_SECRET)
        return fail(COVEY_INVALID,
                    "the secret file %s holds under %d bytes; make one with "
                    "`(umask 077; head -c 32 /dev/urandom | base64 >FILE)`",
                    path, SHORTEST_SECRET);
    covey_status status = secret_hash(content, length, secret);
    explicit_bzero(content, sizeof content);
    return status;
}

covey_status handshake_begin(handshake *state, const shared_secret *secret, port_purpose purpose,
                             bool dialer)
{
    *state = (handshake){.secret = *secret, .dialer = dialer, .ready = HANDSHAKE_PREAMBLE_BYTES};
    memcpy(state->out, magic, sizeof magic);
    state->out[PREAMBLE_VERSION] = VERSION_WITH_RELEASE;
    state->out[PREAMBLE_PURPOSE] = (uint8_t)purpose;
    memcpy(state->out + PREAMBLE_RELEASE, release, sizeof release);
    return random_bytes(state->out + PREAMBLE_NONCE, HANDSHAKE_PREAMBLE_BYTES - PREAMBLE_NONCE);
}

void handshake_set_terms(handshake *state, encryption_terms terms)
{
    state->out[PREAMBLE_POLICY] = terms.policy;
    state->out[PREAMBLE_REACH] = terms.reach;
}

void handshake_set_pass(handshake *state, const local_pass *pass)
{
    state->pass = pass;
    if (state->dialer)
        state->out[PREAMBLE_PURPOSE] |= PURPOSE_WITH_PASS;
}

static encryption_terms terms_in(const uint8_t *preamble)
{
    return (encryption_terms){preamble[PREAMBLE_POLICY], preamble[PREAMBLE_REACH]};
}

static covey_status hmac_make(const handshake *state, hmac_use use, uint8_t *hmac)
{
    uint8_t transcript[1 + 2 * HANDSHAKE_PREAMBLE_BYTES] = {(uint8_t)use};
    memcpy(transcript + 1, state->dialer ? state->out : state->in, HANDSHAKE_PREAMBLE_BYTES);
    memcpy(transcript + 1 + HANDSHAKE_PREAMBLE_BYTES, state->dialer ? state->in : state->out,
           HANDSHAKE_PREAMBLE_BYTES);
    OSSL_LIB_CTX *library;
    COVEY_TRY(crypto_library(&library));
    crypto_scope scope;
    crypto_enter(&scope);
    covey_status status = libcrypto.EVP_Q_mac(library, "HMAC", NULL, "SHA256", NULL,
                                              state->secret.bytes, SECRET_BYTES, transcript,
                                              sizeof transcript, hmac, HANDSHAKE_PROOF_BYTES, NULL)
                              ? COVEY_OK
                              : crypto_fail("prove the secret");
    crypto_leave(&scope);
    return status;
}

static bool uses_pass(const handshake *state)
{
    const uint8_t *dialers = state->dialer ? state->out : state->in;
    return state->pass && dialers[PREAMBLE_PURPOSE] & PURPOSE_WITH_PASS;
}

static covey_status proof_make(const handshake *state, hmac_use use, uint8_t *proof)
{
    if (!uses_pass(state))
        return hmac_make(state, use, proof);
    memcpy(proof, use == PROOF_OF_DIALER ? state->pass->dialer : state->pass->listener,
           HANDSHAKE_PROOF_BYTES);
    return COVEY_OK;
}

static covey_status release_check(const uint8_t *preamble)
{
    const char *theirs = preamble[PREAMBLE_VERSION] == VERSION_WITHOUT_RELEASE
                             ? "0.1.0"
                             : (const char *)preamble + PREAMBLE_RELEASE;
    if (strncmp(theirs, release, sizeof release) == 0)
        return COVEY_OK;
    char text[4 * sizeof release + 1];
    return fail(COVEY_INCOMPATIBLE,
                "the other side is Covey %s, and this is %s: use the same release for both",
                text_printable(theirs, strnlen(theirs, sizeof release), text, sizeof text),
                release);
}

static covey_status preamble_take(handshake *state)
{
    if (memcmp(state->in, magic, sizeof magic) != 0)
        return fail(COVEY_DENIED, "the other side is not Covey");
    COVEY_TRY(release_check(state->in));
    if ((state->in[PREAMBLE_PURPOSE] ^ state->out[PREAMBLE_PURPOSE]) &
        ~(state->pass ? PURPOSE_WITH_PASS : 0))
        return fail(COVEY_DENIED, "that is a Covey port of another kind");
    COVEY_TRY(encryption_agree(terms_in(state->out), terms_in(state->in), &state->encrypts));
    if (state->encrypts)
        return hmac_make(state, KEY_OF_TLS, state->key.bytes);
    if (state->dialer) {
        COVEY_TRY(proof_make(state, PROOF_OF_DIALER, state->out + HANDSHAKE_PREAMBLE_BYTES));
        state->ready = sizeof state->out;
    }
    return COVEY_OK;
}

static covey_status proof_take(handshake *state)
{
    uint8_t expected[HANDSHAKE_PROOF_BYTES];
    COVEY_TRY(proof_make(state, state->dialer ? PROOF_OF_LISTENER : PROOF_OF_DIALER, expected));
    /* A pass comes only from this user, who has no need to guess it by timing memcmp(). */
    int (*compare)(const void *, const void *, size_t) =
        uses_pass(state) ? memcmp : libcrypto.CRYPTO_memcmp;
    bool right = compare(expected, state->in + HANDSHAKE_PREAMBLE_BYTES, sizeof expected) == 0;
    /* After a wrong proof the listener sends zeros, so the dialer too finds the secrets differ. */
    if (right && !state->dialer)
        COVEY_TRY(proof_make(state, PROOF_OF_LISTENER, state->out + HANDSHAKE_PREAMBLE_BYTES));
    state->ready = sizeof state->out;
    return right ? COVEY_OK : fail(COVEY_DENIED, "the two sides have different secrets");
}

size_t handshake_missing(const handshake *state)
{
    if (state->received < HANDSHAKE_PREAMBLE_BYTES)
        return HANDSHAKE_PREAMBLE_BYTES - state->received;
    return state->encrypts ? 0 : sizeof state->in - state->received;
}

covey_status handshake_advance(handshake *state, size_t count)
{
    bool had_preamble = state->received >= HANDSHAKE_PREAMBLE_BYTES;
    state->received += count;
    if (!had_preamble && state->received >= HANDSHAKE_PREAMBLE_BYTES)
        COVEY_TRY(preamble_take(state));
    return state->encrypts || state->received < sizeof state->in ? COVEY_OK : proof_take(state);
}
