/* Processes of different releases refuse each other, whatever the port is for and whoever dials. */
#include "conn/handshake.h"
#include "tests/support/support.h"

#include <string.h>

#define RELEASE_OFFSET 8

static const shared_secret secret = {{1, 2, 3}};

/* Writes out the preamble's layout, which must be the same in every release. */
static void preamble_make(uint8_t version, port_purpose purpose, const char *release,
                          uint8_t *preamble)
{
    memset(preamble, 0xa5, HANDSHAKE_PREAMBLE_BYTES);
    memcpy(preamble, (uint8_t[]){'C', 'O', 'V', 'Y', version, (uint8_t)purpose, 0, 0},
           RELEASE_OFFSET);
    if (release)
        (void)strncpy((char *)preamble + RELEASE_OFFSET, release, 16);
}

static void assert_refused(uint8_t version, const char *release, const char *named)
{
    for (port_purpose purpose = PURPOSE_ACTORS; purpose <= PURPOSE_TRACE; purpose++) {
        for (int dialer = 0; dialer < 2; dialer++) {
            handshake side;
            assert_ok(handshake_begin(&side, &secret, purpose, dialer));
            preamble_make(version, purpose, release, side.in);
            assert_fails(handshake_advance(&side, HANDSHAKE_PREAMBLE_BYTES), COVEY_INCOMPATIBLE,
                         test_format("is Covey %s, and this is %s:", named, covey_version()));
            cr_assert_eq(side.ready, HANDSHAKE_PREAMBLE_BYTES, "it would send a proof");
        }
    }
}

Test(handshake, names_both_releases_when_they_differ)
{
    assert_refused(2, "17.4.1", "17.4.1");
    assert_refused(3, "17.4.1", "17.4.1");
    assert_refused(2, PROJECT_VERSION "-rc1", PROJECT_VERSION "-rc1");
    assert_refused(2, "0123456789abcde\x1b", "0123456789abcde\\x1b");
}

Test(handshake, names_the_first_release_whose_preamble_has_no_name)
{
    assert_refused(1, NULL, "0.1.0");
}

/* 0.1.0 waits for 40 bytes, and then refuses any version but 1. */
Test(handshake, sends_a_preamble_that_every_release_can_refuse)
{
    handshake side;
    uint8_t expected[HANDSHAKE_PREAMBLE_BYTES];
    assert_ok(handshake_begin(&side, &secret, PURPOSE_ACTORS, true));
    preamble_make(2, PURPOSE_ACTORS, covey_version(), expected);
    cr_assert_eq(side.ready, 40);
    cr_assert_arr_eq(side.out, expected, RELEASE_OFFSET + 16);
}

/* ---- Passes ---- */

static const local_pass pass = {{4}, {5}};

/* Gives the first failure. The listener's secret is `secret`; either pass may be NULL. */
static covey_status shake(const shared_secret *dialers_secret, const local_pass *shown,
                          const local_pass *taken)
{
    handshake sides[2];
    assert_ok(handshake_begin(&sides[0], &secret, PURPOSE_ACTORS_LOCAL, false));
    assert_ok(handshake_begin(&sides[1], dialers_secret, PURPOSE_ACTORS_LOCAL, true));
    if (taken)
        handshake_set_pass(&sides[0], taken);
    if (shown)
        handshake_set_pass(&sides[1], shown);
    for (int turn = 0; turn < 4; turn++) {
        handshake *to = &sides[turn % 2], *from = &sides[1 - turn % 2];
        size_t count = handshake_missing(to);
        assert_true(count && to->received + count <= from->ready);
        memcpy(to->in + to->received, from->out + to->received, count);
        COVEY_TRY(handshake_advance(to, count));
    }
    return COVEY_OK;
}

Test(handshake, takes_a_pass_or_the_secret)
{
    const shared_secret other = {{9}};
    assert_ok(shake(&other, &pass, &pass));
    assert_ok(shake(&secret, NULL, &pass));
    assert_status(shake(&other, NULL, &pass), COVEY_DENIED);
}

Test(handshake, refuses_a_pass_that_either_side_does_not_share)
{
    assert_status(shake(&secret, &(local_pass){{6}, {5}}, &pass), COVEY_DENIED);
    assert_status(shake(&secret, &(local_pass){{4}, {6}}, &pass), COVEY_DENIED);
    assert_status(shake(&secret, &pass, NULL), COVEY_DENIED);
}
