/* Settings, addresses, messages and text that come from outside. */
#include "base/decode.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/text.h"
#include "conn/address.h"
#include "conn/handshake.h"
#include "tests/support/support.h"
#include "wire/job.pb-c.h"

#include <covey/log.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

Test(settings, read_numbers_as_people_type_them)
{
    static const struct {
        setting_kind kind;
        const char *text;
        int64_t value;
    } good[] = {
        {SETTING_IS_DURATION, "10", COVEY_SECONDS(10)},
        {SETTING_IS_DURATION, " 1.5 s\r\n", COVEY_MILLISECONDS(1500)},
        {SETTING_IS_DURATION, "250MS", COVEY_MILLISECONDS(250)},
        {SETTING_IS_BYTES, "64MiB", 64 << 20},
        {SETTING_IS_BYTES, "2 kb", 2000},
        {SETTING_IS_COUNT, "-1", -1},
    };
    int64_t value;
    for (size_t i = 0; i < sizeof good / sizeof *good; i++) {
        assert_ok(setting_parse(good[i].kind, good[i].text, &value));
        cr_assert_eq(value, good[i].value);
    }
    static const char *const bad[] = {"", "s", "1,5", "1e3", "10 parsecs", "99999999999h", "1.2.3"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        assert_status(setting_parse(SETTING_IS_DURATION, bad[i], &value), COVEY_INVALID);

    assert_ok(settings_check());
    setenv("COVEY_FAN_OUT", "1", 1);
    assert_fails(settings_check(), COVEY_INVALID,
                 "COVEY_FAN_OUT: 1 is outside the range 2 to 1024");
    cr_assert_eq(setting_number(SETTING_FAN_OUT), 16);
}

Test(settings, give_a_choice_in_lower_case_however_it_was_typed)
{
    setenv("COVEY_PROGRESS", "OFF", 1);
    setenv("COVEY_VERBS_PAIRS", " Rails ", 1);
    setenv("COVEY_SECRET_FILE", "OFF", 1);
    assert_ok(settings_check());
    cr_assert_str_eq(setting_text(SETTING_PROGRESS), "off");
    cr_assert_str_eq(setting_text(SETTING_VERBS_PAIRS), "rails");
    cr_assert_str_eq(setting_text(SETTING_SECRET_FILE), "OFF");
    setenv("COVEY_PROGRESS", "Of", 1);
    assert_fails(settings_check(), COVEY_INVALID, "\"Of\" is not one of auto|on|off");
}

Test(settings, read_the_same_from_a_file_that_windows_saved)
{
    setenv("COVEY_LOG", "info\r", 1);
    setenv("COVEY_SECRET_FILE", " /a b/secret \r\n", 1);
    setenv("COVEY_FAN_OUT", "\xef\xbb\xbf 4\r", 1);
    setenv("COVEY_LEASE", "\r", 1);
    assert_ok(settings_check());
    cr_assert_str_eq(setting_text(SETTING_LOG), "info");
    cr_assert_str_eq(setting_text(SETTING_SECRET_FILE), "/a b/secret");
    cr_assert_eq(setting_number(SETTING_FAN_OUT), 4);
    cr_assert_eq(setting_number(SETTING_LEASE), COVEY_SECONDS(10));
}

static shared_secret secret_of(const char *text)
{
    shared_secret secret;
    assert_ok(secret_load(test_secret_file(text), &secret));
    return secret;
}

Test(secret, is_the_same_however_an_editor_saves_it)
{
    shared_secret clean = secret_of("0123456789\nabcdefgh\n");
    shared_secret saved = secret_of("\xef\xbb\xbf 0123456789 \r\n\r\n\tabcdefgh\r\n");
    shared_secret other = secret_of("0123456789\nabcdefgH\n");
    cr_assert_arr_eq(&clean, &saved, sizeof clean);
    cr_assert_arr_neq(&clean, &other, sizeof clean);
}

Test(secret, is_refused_if_every_user_may_read_it)
{
    const char *path = test_secret_file("0123456789abcdefgh");
    assert_true(chmod(path, 0640) == 0);
    assert_ok(secret_load(path, &(shared_secret){0}));
    assert_true(chmod(path, 0604) == 0);
    assert_fails(secret_load(path, &(shared_secret){0}), COVEY_DENIED, "`chmod o-r` it");
}

Test(options, take_older_and_newer_structs)
{
    struct {
        size_t size, first, second;
    } newer = {sizeof newer, 5, 0}, ours;
    assert_ok(options_copy(&newer, 2 * sizeof(size_t), &ours));
    newer.second = 1;
    assert_status(options_copy(&newer, 2 * sizeof(size_t), &ours), COVEY_INCOMPATIBLE);
    newer.size = 2 * sizeof(size_t);
    assert_ok(options_copy(&newer, sizeof ours, &ours));
    cr_assert(ours.first == 5 && ours.second == 0);
}

Test(address, reads_both_families_and_refuses_the_rest)
{
    static const char *const good[][2] = {{"127.0.0.1", "127.0.0.1:7"},
                                          {"127.0.0.2:80", "127.0.0.2:80"},
                                          {"::1", "[::1]:7"},
                                          {"[::1]:65535", "[::1]:65535"}};
    net_address address;
    char text[ADDRESS_TEXT_BYTES];
    for (size_t i = 0; i < sizeof good / sizeof *good; i++) {
        assert_ok(address_parse(good[i][0], 7, &address));
        cr_assert_str_eq(address_format(&address, text), good[i][1]);
        cr_assert(address_is_loopback(&address));
    }
    static const char *const bad[] = {
        "", ":80", "127.0.0.1:", "127.0.0.1:65536", "127.0.0.1:8o", "[::1]80"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        assert_status(address_parse(bad[i], 7, &address), COVEY_INVALID);
}

static covey_status decode(const ProtobufCMessageDescriptor *descriptor, const void *bytes,
                           size_t length)
{
    arena memory = {0};
    ProtobufCMessage *message;
    covey_status status = decode_message(descriptor, bytes, length, &memory, &message);
    arena_clear(&memory);
    return status;
}

/* A wire.TreeNode inside itself, `depth` deep, with every length in three bytes. */
static covey_status decode_nested(size_t depth)
{
    size_t length = 4 * (depth - 1);
    uint8_t *bytes = malloc(length);
    for (size_t at = 0, left; at < length; at += 4) {
        left = length - at - 4;
        memcpy(bytes + at,
               (uint8_t[]){0x1a, 0x80 | (left & 0x7f), 0x80 | (left >> 7 & 0x7f), left >> 14}, 4);
    }
    covey_status status = decode(&wire__tree_node__descriptor, bytes, length);
    free(bytes);
    return status;
}

Test(decode, bounds_depth_and_memory)
{
    assert_ok(decode_nested(32));
    assert_fails(decode_nested(33), COVEY_CORRUPT, "32 deep");
    assert_fails(decode_nested(100000), COVEY_CORRUPT, "32 deep");
    assert_fails(decode(&wire__death__descriptor, "\x1a\x02x\0", 4), COVEY_CORRUPT, "NUL");
    assert_fails(decode(&wire__death__descriptor, "\x1a\xff\xff\xff\xff\x0f", 6), COVEY_CORRUPT,
                 "cut short");

    enum {
        LENGTH = 1 << 20
    };
    uint8_t *empties = calloc(1, LENGTH);
    for (size_t at = 0; at < LENGTH; at += 2)
        empties[at] = 0x1a;
    assert_fails(decode(&wire__report__descriptor, empties, LENGTH), COVEY_LIMIT,
                 "32 times its size");
    free(empties);
}

Test(text, cannot_drive_a_terminal)
{
    char out[64];
    const char *text = "é\t\033[2J\xc2\x9b\xff\xed\xa0\x80\n";
    cr_assert_str_eq(text_printable(text, strlen(text), out, sizeof out),
                     "é\t\\x1b[2J\\xc2\\x9b\\xff\\xed\\xa0\\x80\n");
    cr_assert_str_eq(text_printable("abé", 4, out, 4), "ab");
}
