#include "launcher/support/hostlist.h"

#include "base/settings.h"
#include "base/status.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r\n\v\f"
#define DIGITS "0123456789"
/* Bounds the time: a few bytes of overlapping ranges can name the same hosts billions of times. */
#define REPEATS_PER_HOST 2

static bool is_number(const char *text)
{
    return *text && !text[strspn(text, DIGITS)];
}

static bool is_ipv6(const char *text)
{
    struct in6_addr address;
    return inet_pton(AF_INET6, text, &address) == 1;
}

/* Such a name is safe as an argument of ssh: it is no option, and means nothing to a shell. */
static bool is_name(const char *text)
{
    for (const char *at = text; *at; at++) {
        if (!isalnum((unsigned char)*at) && !strchr(at == text ? "_" : "_.-", *at))
            return false;
    }
    return *text;
}

static covey_status port_parse(const char *text, uint16_t *port)
{
    unsigned long value = is_number(text) ? strtoul(text, NULL, 10) : 0;
    if (value < 1 || value > UINT16_MAX)
        return fail(COVEY_INVALID, "\"%s\" is not a port", text);
    *port = (uint16_t)value;
    return COVEY_OK;
}

#define KEY_BYTES (sizeof(listed_host){0}.name + 8)

static char *key_make(const char *name, uint16_t port, char key[KEY_BYTES])
{
    snprintf(key, KEY_BYTES, "%s %u", name, port);
    for (char *at = key; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return key;
}

bool host_list_has(const host_list *list, const char *name)
{
    char key[KEY_BYTES];
    return json_object_get(list->seen, key_make(name, 0, key));
}

static covey_status add_one(host_list *list, const listed_host *host)
{
    size_t most = (size_t)setting_number(SETTING_LAUNCH_HOSTS);
    if (!is_ipv6(host->name) && (!is_name(host->name) || is_number(host->name)))
        return fail(COVEY_INVALID, "\"%s\" is not a host name or address", host->name);
    char key[KEY_BYTES];
    bool repeat = json_object_get(list->seen, key_make(host->name, host->port, key));
    if (!repeat && list->listed.count == most)
        return fail(COVEY_LIMIT, "too many hosts are listed; the limit is %zu", most);
    if (++list->mentions > list->words + most * (1 + REPEATS_PER_HOST))
        return fail(COVEY_LIMIT, "the ranges name the same hosts too often: list each once");
    list->usable += !host->drained;
    if (repeat || host->drained)
        return COVEY_OK;

    if (!list->seen)
        list->seen = json_object();
    if (json_object_set_new(list->seen, key, json_true()) != 0)
        return fail_no_memory();
    return ARRAY_ADD(&list->listed, *host);
}

/* Reads "7" or "01-04", and the comma or bracket after it. NULL if that is not what is there. */
static const char *range_parse(const char *at, long *first, long *last, int *width)
{
    char *end;
    *width = (int)strspn(at, DIGITS);
    *last = *first = strtol(at, &end, 10);
    if (*end == '-' && isdigit((unsigned char)end[1]))
        *last = strtol(end + 1, &end, 10);
    bool good = *width && *first <= *last && *last < INT32_MAX && (*end == ',' || *end == ']');
    return good ? end + 1 : NULL;
}

/* Adds each name that `pattern` stands for, after the first `used` bytes of the host's name. */
static covey_status expand(host_list *list, listed_host *host, size_t used, const char *pattern)
{
    int plain = (int)strcspn(pattern, "[");
    if (used + (size_t)plain >= sizeof host->name)
        return fail(COVEY_INVALID, "a host's name is over %zu bytes long", sizeof host->name - 1);
    used += (size_t)sprintf(host->name + used, "%.*s", plain, pattern);
    if (!pattern[plain])
        return add_one(list, host);

    const char *close = strchr(pattern + plain, ']'), *at = pattern + plain + 1;
    do {
        long first, last;
        int width;
        if (!close || !(at = range_parse(at, &first, &last, &width)))
            return fail(COVEY_INVALID, "\"%s\" has a bad range: write node[1-4,7]", pattern);
        for (long number = first; number <= last; number++) {
            int length =
                snprintf(host->name + used, sizeof host->name - used, "%0*ld", width, number);
            COVEY_TRY(expand(list, host, used + (size_t)length, close + 1));
        }
    } while (at <= close);
    return COVEY_OK;
}

/* Takes apart [USER@]HOST[:NUMBER], where MPICH allows further fields after the number. */
static covey_status add_word(host_list *list, char *word, listed_host host)
{
    char *at = strrchr(word, '@');
    if (at) {
        *at = '\0';
        snprintf(host.user, sizeof host.user, "%s", word);
        word = at + 1;
    }
    if ((at || *host.user) && (!is_name(host.user) || strlen(host.user) + 1 == sizeof host.user))
        return fail(COVEY_INVALID, "\"%s\" is not a user name", host.user);

    char *rest = is_ipv6(word) ? NULL : strchr(word, ':'), *close = strchr(word, ']');
    if (*word == '[' && close && rest && rest < close && (!close[1] || close[1] == ':')) {
        word++;
        *close = '\0';
        rest = close[1] ? close + 1 : NULL;
    }
    if (rest && list->colon_is_port) {
        COVEY_TRY(port_parse(rest + 1, &host.port));
    } else if (rest) {
        size_t digits = strspn(rest + 1, DIGITS);
        if (!digits || (rest[1 + digits] && !strchr(rest, '=')))
            return fail(COVEY_INVALID, "\"%s\" is not a host name or address", word);
        host.drained |= strspn(rest + 1, "0") == digits;
    }
    if (rest)
        *rest = '\0';
    return expand(list, &host, 0, word);
}

/* `model` has the user and port that the hosts get unless they name their own. */
static covey_status add_words(host_list *list, const char *text, const listed_host *model)
{
    while (*(text += strspn(text, "," BLANKS))) {
        size_t length = 0;
        for (bool inside = false; text[length] && (inside || !strchr("," BLANKS, text[length]));
             length++)
            inside = text[length] == '[' || (inside && text[length] != ']');
        char *word = strndup(text, length);
        list->words++;
        covey_status status = word ? add_word(list, word, *model) : fail_no_memory();
        free(word);
        COVEY_TRY(status);
        text += length;
    }
    return COVEY_OK;
}

covey_status host_list_add(host_list *list, const char *text)
{
    return add_words(list, text, &(listed_host){0});
}

/* ---- Files ---- */

/* Removes the blanks around each '=' and ',', so that blanks alone part the fields. */
static void line_tighten(char *line)
{
    char *to = line;
    for (const char *from = line; *from;) {
        size_t blanks = strspn(from, BLANKS);
        from += blanks;
        if (!*from)
            break;
        if (blanks && to > line && !strchr("=,", *from) && !strchr("=,", to[-1]))
            *to++ = ' ';
        *to++ = *from++;
    }
    *to = '\0';
}

/* A line is hosts, then fields such as slots=4 or port=2222, or a bare count of slots. */
static covey_status add_line(host_list *list, char *line)
{
    line[strcspn(line, "#")] = '\0';
    line_tighten(line);
    char *rest, *hosts = strtok_r(line, " ", &rest);
    listed_host model = {0};
    for (char *field; hosts && (field = strtok_r(NULL, " ", &rest));) {
        if (strncasecmp(field, "port=", 5) == 0)
            COVEY_TRY(port_parse(field + 5, &model.port));
        else if (strncasecmp(field, "user=", 5) == 0 || strncasecmp(field, "username=", 9) == 0)
            snprintf(model.user, sizeof model.user, "%s", strchr(field, '=') + 1);
        else if (is_number(field) || (strncasecmp(field, "slots=", 6) == 0 && is_number(field + 6)))
            model.drained = strtoul(field + strcspn(field, DIGITS), NULL, 10) == 0;
        else if (!strchr(field, '='))
            return fail(COVEY_INVALID,
                        "\"%s\" follows \"%s\": put each host on a line of its own, and # before "
                        "a comment",
                        field, hosts);
    }
    return hosts ? add_words(list, hosts, &model) : COVEY_OK;
}

/* Windows saves UTF-16, after a byte-order mark. Replaces such a text with its UTF-8. */
static covey_status utf16_convert(const char *path, char **text, size_t *length)
{
    if (*length < 2 || (memcmp(*text, "\xff\xfe", 2) != 0 && memcmp(*text, "\xfe\xff", 2) != 0))
        return COVEY_OK;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return fail_errno(errno, "cannot read %s, which is UTF-16", path);
    size_t room = *length / 2 * 3;
    char *converted = calloc(room + 1, 1), *from = *text, *to = converted;
    covey_status status = converted ? COVEY_OK : fail_no_memory();
    /* EINVAL is half a character at the end, as when `echo >>` has added a newline. */
    if (converted && iconv(converter, &from, length, &to, &room) == (size_t)-1 && errno != EINVAL)
        status = fail(COVEY_INVALID, "%s is not a text file", path);
    iconv_close(converter);
    free(*text);
    *text = converted;
    *length = (size_t)(to - converted);
    return status;
}

/* Byte-order marks and no-break spaces come from editors and web pages, and cannot be seen. */
static void blank_invisibles(char *text)
{
    static const char *const invisibles[] = {"\xef\xbb\xbf", "\xc2\xa0", "\xe2\x80\x8b", "\x1a"};
    for (size_t i = 0; i < sizeof invisibles / sizeof *invisibles; i++) {
        for (char *at = text; (at = strstr(at, invisibles[i]));)
            memset(at, ' ', strlen(invisibles[i]));
    }
}

static covey_status add_text(host_list *list, const char *path, char *text, size_t length)
{
    if (strlen(text) != length)
        return fail(COVEY_INVALID, "%s is not a text file", path);
    blank_invisibles(text);
    size_t before = list->usable, mentioned = list->mentions;
    for (size_t number = 1; *text; number++) {
        char *end = text + strcspn(text, "\r\n");
        char *next = end + (*end != '\0') + (end[0] == '\r' && end[1] == '\n');
        *end = '\0';
        covey_status status = add_line(list, text);
        if (status != COVEY_OK)
            return fail(status, "%s:%zu: %s", path, number, covey_error());
        text = next;
    }
    if (list->usable == before)
        return fail(COVEY_INVALID, "%s lists no hosts%s", path,
                    list->mentions > mentioned ? " with slots" : "");
    return COVEY_OK;
}

covey_status host_list_add_file(host_list *list, const char *path)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail_errno(errno, "cannot open the host file %s", path);
    size_t most = (size_t)setting_number(SETTING_HOST_FILE_BYTES);
    char *text = calloc(most + 1, 1);
    size_t length = text ? fread(text, 1, most + 1, file) : 0;
    covey_status status;
    if (!text)
        status = fail_no_memory();
    else if (ferror(file))
        status = fail_errno(errno, "cannot read the host file %s", path);
    else if (length > most)
        status = fail(COVEY_LIMIT, "the host file %s is over %s", path,
                      setting_text(SETTING_HOST_FILE_BYTES));
    else if ((status = utf16_convert(path, &text, &length)) == COVEY_OK)
        status = add_text(list, path, text, length);
    free(text);
    fclose(file);
    return status;
}

void host_list_clear(host_list *list)
{
    free(list->listed.items);
    json_decref(list->seen);
    *list = (host_list){0};
}
