#include "conn/handshake.h"

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define SHORTEST_SECRET 16
#define LONGEST_SECRET 4096

enum {
    PREAMBLE_VERSION = 4,
    PREAMBLE_PURPOSE = 5,
    PREAMBLE_RELEASE = 8, /* text, padded with zeros */
    PREAMBLE_NONCE = 24,
};

enum {
    VERSION_WITHOUT_RELEASE = 1, /* only Covey 0.1.0 sends it */
    VERSION_WITH_RELEASE = 2,
};

static const char release[PREAMBLE_NONCE - PREAMBLE_RELEASE] = PROJECT_VERSION;
_Static_assert(sizeof PROJECT_VERSION <= sizeof release,
               "the release's name must fit in a preamble");

static const uint8_t magic[4] = {'C', 'O', 'V', 'Y'};

covey_status secret_generate(shared_secret *secret)
{
    return random_bytes(secret->bytes, sizeof secret->bytes);
}

covey_status secret_load(const char *path, shared_secret *secret)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail_errno(errno, "cannot open the secret file %s", path);
    struct stat about;
    if (fstat(fileno(file), &about) == 0 && S_ISREG(about.st_mode) && about.st_mode & S_IROTH)
        log_write(COVEY_LOG_WARNING,
                  "every user may read the secret file %s, and so run commands as you: "
                  "`chmod o-r` it",
                  path);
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
    crypto_hash_sha256(secret->bytes, content, length);
    sodium_memzero(content, sizeof content);
    return COVEY_OK;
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

static void proof_make(const handshake *state, bool of_dialer, uint8_t *proof)
{
    uint8_t transcript[1 + 2 * HANDSHAKE_PREAMBLE_BYTES] = {of_dialer};
    memcpy(transcript + 1, state->dialer ? state->out : state->in, HANDSHAKE_PREAMBLE_BYTES);
    memcpy(transcript + 1 + HANDSHAKE_PREAMBLE_BYTES, state->dialer ? state->in : state->out,
           HANDSHAKE_PREAMBLE_BYTES);
    crypto_auth_hmacsha256(proof, transcript, sizeof transcript, state->secret.bytes);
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

static covey_status preamble_check(const handshake *state)
{
    if (memcmp(state->in, magic, sizeof magic) != 0)
        return fail(COVEY_DENIED, "the other side is not Covey");
    COVEY_TRY(release_check(state->in));
    if (state->in[PREAMBLE_PURPOSE] != state->out[PREAMBLE_PURPOSE])
        return fail(COVEY_DENIED, "that is a Covey port of another kind");
    return COVEY_OK;
}

covey_status handshake_advance(handshake *state, size_t count)
{
    bool had_preamble = state->received >= HANDSHAKE_PREAMBLE_BYTES;
    state->received += count;
    if (!had_preamble && state->received >= HANDSHAKE_PREAMBLE_BYTES) {
        COVEY_TRY(preamble_check(state));
        if (state->dialer) {
            proof_make(state, true, state->out + HANDSHAKE_PREAMBLE_BYTES);
            state->ready = sizeof state->out;
        }
    }
    if (state->received < sizeof state->in)
        return COVEY_OK;

    uint8_t expected[HANDSHAKE_PROOF_BYTES];
    proof_make(state, !state->dialer, expected);
    bool right = crypto_verify_32(expected, state->in + HANDSHAKE_PREAMBLE_BYTES) == 0;
    /* After a wrong proof the listener sends zeros, so the dialer too finds the secrets differ. */
    if (right && !state->dialer)
        proof_make(state, false, state->out + HANDSHAKE_PREAMBLE_BYTES);
    state->ready = sizeof state->out;
    return right ? COVEY_OK : fail(COVEY_DENIED, "the two sides have different secrets");
}
