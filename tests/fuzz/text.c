/*
 * What people type. The first character says what the rest is:
 *   f  a host file     l, p  a list of hosts, with slots or with ports     a  an address
 *   n  an agent's announcement     s  the value of every setting     t  text for a terminal
 */
#include "base/text.h"

#include "base/settings.h"
#include "conn/address.h"
#include "launcher/support/hostlist.h"
#include "launcher/support/session.h"
#include "tests/fuzz/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

/* Names go into a shell's command, as arguments of ssh. */
static bool hosts_check(host_list *list, covey_status status)
{
    expect(list->listed.count <= (size_t)setting_number(SETTING_LAUNCH_HOSTS));
    for (size_t i = 0; i < list->listed.count; i++) {
        const listed_host *host = &list->listed.items[i];
        expect(*host->name && *host->name != '-' && *host->user != '-');
        expect(!host->name[strspn(host->name, NAME_CHARACTERS ":")]);
        expect(!host->user[strspn(host->user, NAME_CHARACTERS)]);
    }
    host_list_clear(list);
    return taken(status);
}

static bool address_read(const char *text)
{
    net_address address, again;
    char spelled[ADDRESS_TEXT_BYTES];
    if (!taken(address_parse(text, 1, &address)))
        return false;
    expect_ok(address_parse(address_format(&address, spelled), 2, &again));
    expect(memcmp(&address, &again, sizeof address) == 0);
    return true;
}

/* Whatever a variable holds, the setting has a value within its range. */
static bool setting_read(setting_id id, const char *text)
{
    const setting_row *row = &setting_rows[id];
    static char variable[512];
    snprintf(variable, sizeof variable, "%s=%s", row->variable, text);
    char *before = getenv(row->variable);
    if (before || row->kind == SETTING_IS_LIMIT)
        return false;
    putenv(variable);
    bool sound = taken(settings_check());
    int64_t least, most;
    if (row->kind != SETTING_IS_TEXT && row->kind != SETTING_IS_CHOICE) {
        expect_ok(setting_parse(row->kind, row->least, &least));
        expect_ok(setting_parse(row->kind, row->most, &most));
        expect(setting_number(id) >= least && setting_number(id) <= most);
    }
    unsetenv(row->variable);
    return sound;
}

static bool settings_read(const char *text)
{
    static const setting_id one_of_each_kind[] = {SETTING_LOG, SETTING_FAN_OUT,
                                                  SETTING_WINDOW_BYTES, SETTING_START_TIMEOUT};
    bool sound = false;
    for (size_t i = 0; i < sizeof one_of_each_kind / sizeof *one_of_each_kind; i++)
        sound |= setting_read(one_of_each_kind[i], text);
    return sound;
}

static bool printable_check(const char *text, size_t length)
{
    char once[64], twice[sizeof once];
    text_printable(text, length, once, sizeof once);
    expect(strcmp(text_printable(once, strlen(once), twice, sizeof twice), once) == 0);
    expect(!strpbrk(once, "\033\r\b\a\x7f"));
    return true;
}

static bool text_read(char kind, const char *text)
{
    host_list list = {.colon_is_port = kind == 'p'};
    announcement said;
    if (kind == 'a')
        return address_read(text);
    if (kind == 's')
        return settings_read(text);
    if (kind != 'n')
        return hosts_check(&list, host_list_add(&list, text));
    bool sound = announcement_parse(text, &said);
    expect(!sound || said.index < said.count);
    return sound;
}

bool fuzz_text(const char *input, size_t size)
{
    host_list list = {0};
    if (!size)
        return false;
    if (*input == 'f')
        return hosts_check(&list,
                           host_list_add_file(&list, scratch_write("hosts", input + 1, size - 1)));
    if (*input == 't')
        return printable_check(input + 1, size - 1);
    char *text = strndup(input + 1, size - 1);
    bool sound = text_read(*input, text);
    free(text);
    return sound;
}
