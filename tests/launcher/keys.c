#include "launcher/support/keys.h"

#include "tests/launcher/jobs.h"

static shared_secret derived(const key_pair *own, const key_pair *launcher, const key_pair *agent,
                             const shared_secret *known)
{
    shared_secret key;
    assert_ok(session_key_derive(own, &launcher->public, &agent->public, known, &key));
    return key;
}

static bool same(shared_secret one, shared_secret other)
{
    return memcmp(&one, &other, sizeof one) == 0;
}

Test(keys, only_the_two_ends_derive_a_session_key)
{
    key_pair launcher, agent, stranger;
    assert_ok(key_pair_create(&launcher));
    assert_ok(key_pair_create(&agent));
    assert_ok(key_pair_create(&stranger));
    shared_secret key = derived(&launcher, &launcher, &agent, NULL), secret = {{1}};
    cr_assert(same(key, derived(&agent, &launcher, &agent, NULL)));
    cr_assert_not(same(key, derived(&stranger, &launcher, &agent, NULL)));
    cr_assert_not(same(key, derived(&stranger, &launcher, &stranger, NULL)));

    /* With a known secret, putting one's own key in an announcement is not enough. */
    key = derived(&launcher, &launcher, &stranger, &secret);
    cr_assert_not(same(key, derived(&stranger, &launcher, &stranger, NULL)));
    cr_assert(same(key, derived(&stranger, &launcher, &stranger, &secret)));

    /* This key would make the shared value zero. */
    assert_fails(session_key_derive(&launcher, &launcher.public, &(public_key){0}, NULL, &key),
                 COVEY_FAILED, "derive");
    key_pair_clear(&launcher);
    key_pair_clear(&agent);
    key_pair_clear(&stranger);
}
