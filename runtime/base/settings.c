#include "base/settings.h"

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const setting_row setting_rows[SETTING_TOTAL] = {
#define SETTING(name, kind, fallback, least, most, meaning)                                        \
    {"COVEY_" #name, SETTING_IS_##kind, fallback, least, most, meaning},
#include "base/settings.def"
#undef SETTING
};

static const struct {
    setting_kind kind;
    const char *suffix;
    int64_t scale;
} units[] = {
    {SETTING_IS_COUNT, "", 1},
    {SETTING_IS_BYTES, "", 1},
    {SETTING_IS_BYTES, "B", 1},
    {SETTING_IS_BYTES, "K", 1 << 10},
    {SETTING_IS_BYTES, "KB", 1000},
    {SETTING_IS_BYTES, "KiB", 1 << 10},
    {SETTING_IS_BYTES, "M", 1 << 20},
    {SETTING_IS_BYTES, "MB", 1000000},
    {SETTING_IS_BYTES, "MiB", 1 << 20},
    {SETTING_IS_BYTES, "G", 1 << 30},
    {SETTING_IS_BYTES, "GB", 1000000000},
    {SETTING_IS_BYTES, "GiB", 1 << 30},
    {SETTING_IS_DURATION, "us", 1000},
    {SETTING_IS_DURATION, "ms", COVEY_MILLISECONDS(1)},
    {SETTING_IS_DURATION, "", COVEY_SECONDS(1)},
    {SETTING_IS_DURATION, "s", COVEY_SECONDS(1)},
    {SETTING_IS_DURATION, "m", COVEY_SECONDS(60)},
    {SETTING_IS_DURATION, "min", COVEY_SECONDS(60)},
    {SETTING_IS_DURATION, "h", COVEY_SECONDS(3600)},
};

/* Skips a byte-order mark and the blanks at both ends, and gives the length of what is left. */
static const char *trim(const char *text, size_t *length)
{
    text += strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    text += strspn(text, " \t\r\n");
    *length = strlen(text);
    while (*length && isspace((unsigned char)text[*length - 1]))
        --*length;
    return text;
}

/* Digits are read by hand because strtod follows the embedding program's locale. */
covey_status setting_parse(setting_kind kind, const char *text, int64_t *value)
{
    size_t length;
    const char *at = trim(text, &length);
    bool negative = *at == '-';
    at += negative;
    __int128 digits = 0, divisor = 1;
    size_t count = 0;
    for (bool fraction = false; count < 19; at++) {
        if (*at == '.' && !fraction && kind != SETTING_IS_COUNT) {
            fraction = true;
            continue;
        }
        if (!isdigit((unsigned char)*at))
            break;
        digits = digits * 10 + (*at - '0');
        divisor *= fraction ? 10 : 1;
        count++;
    }
    at = trim(at, &length);
    for (size_t i = 0; count && i < sizeof units / sizeof *units; i++) {
        __int128 scaled = digits * units[i].scale / divisor;
        if (units[i].kind == kind && strlen(units[i].suffix) == length &&
            strncasecmp(at, units[i].suffix, length) == 0 && scaled <= INT64_MAX) {
            *value = (int64_t)(negative ? -scaled : scaled);
            return COVEY_OK;
        }
    }
    return fail(COVEY_INVALID, "\"%s\" is not %s", text,
                kind == SETTING_IS_DURATION ? "a duration, such as 10s or 250ms"
                : kind == SETTING_IS_BYTES  ? "a size, such as 4096 or 64MiB"
                                            : "a whole number");
}

/* Callers keep the text, so a copy is never freed. NULL if memory has run out. */
static const char *lasting_copy(setting_id id, const char *text, size_t length)
{
    static struct copy {
        struct copy *earlier;
        char text[];
    } * _Atomic latest[SETTING_TOTAL];
    struct copy *kept = latest[id];
    if (kept && strncmp(kept->text, text, length) == 0 && !kept->text[length])
        return kept->text;
    if (!(kept = calloc(1, sizeof *kept + length + 1)))
        return NULL;
    memcpy(kept->text, text, length);
    kept->earlier = atomic_exchange(&latest[id], kept);
    return kept->text;
}

/* Where the row's list of choices has that word, whatever its case; or NULL. */
static const char *choice_find(const setting_row *row, const char *text, size_t length)
{
    for (const char *word = row->least; *word; word += *word == '|') {
        size_t each = strcspn(word, "|");
        if (each == length && strncasecmp(word, text, length) == 0)
            return word;
        word += each;
    }
    return NULL;
}

const char *setting_text(setting_id id)
{
    const setting_row *row = &setting_rows[id];
    const char *text = row->kind == SETTING_IS_LIMIT ? NULL : getenv(row->variable);
    size_t length = 0;
    if (text)
        text = trim(text, &length);
    if (!length)
        return row->fallback;
    const char *choice = row->kind == SETTING_IS_CHOICE ? choice_find(row, text, length) : NULL;
    const char *wanted = choice ? choice : text;
    bool differs = text[length] || strncmp(wanted, text, length) != 0;
    const char *copy = differs ? lasting_copy(id, wanted, length) : NULL;
    return copy ? copy : text;
}

static covey_status number_read(setting_id id, int64_t *value)
{
    const setting_row *row = &setting_rows[id];
    int64_t least, most;
    COVEY_TRY(setting_parse(row->kind, row->least, &least));
    COVEY_TRY(setting_parse(row->kind, row->most, &most));
    if (setting_parse(row->kind, setting_text(id), value) != COVEY_OK)
        return fail(COVEY_INVALID, "%s: %s", row->variable, covey_error());
    if (*value < least || *value > most)
        return fail(COVEY_INVALID, "%s: %s is outside the range %s to %s", row->variable,
                    setting_text(id), row->least, row->most);
    return COVEY_OK;
}

int64_t setting_number(setting_id id)
{
    const setting_row *row = &setting_rows[id];
    int64_t value = 0;
    if (row->kind == SETTING_IS_LIMIT)
        (void)setting_parse(SETTING_IS_BYTES, row->fallback, &value);
    else if (number_read(id, &value) != COVEY_OK)
        (void)setting_parse(row->kind, row->fallback, &value);
    return value;
}

covey_status setting_ports(port_range *ports)
{
    const char *text = setting_text(SETTING_PORTS);
    char *at;
    unsigned long first = strtoul(text, &at, 10), last = *at == '-' ? strtoul(at + 1, &at, 10) : 0;
    if (*text && (*at || !first || first > last || last > UINT16_MAX))
        return fail(COVEY_INVALID,
                    "COVEY_PORTS: \"%s\" is not a range of ports from 1 to 65535, such as "
                    "20000-20999",
                    text);
    *ports = (port_range){(unsigned)first, *text ? (unsigned)(last - first + 1) : 0};
    return COVEY_OK;
}

static covey_status choice_check(setting_id id)
{
    const setting_row *row = &setting_rows[id];
    const char *text = setting_text(id);
    if (choice_find(row, text, strlen(text)))
        return COVEY_OK;
    return fail(COVEY_INVALID, "%s: \"%s\" is not one of %s", row->variable, text, row->least);
}

static void warn_if_unknown(const char *name, size_t length)
{
    const char *nearest = NULL;
    size_t least = 4;
    for (size_t id = 0; id < SETTING_TOTAL; id++) {
        const char *known = setting_rows[id].variable;
        if (setting_rows[id].kind == SETTING_IS_LIMIT)
            continue;
        if (strlen(known) == length && memcmp(known, name, length) == 0)
            return;
        size_t distance = text_distance(name, length, known);
        if (distance < least) {
            least = distance;
            nearest = known;
        }
    }
    log_write(COVEY_LOG_WARNING, "%.*s is not a setting, and is ignored%s%s", (int)length, name,
              nearest ? "; the nearest is " : "", nearest ? nearest : "");
}

static void warn_of_unknown(void)
{
    if (getenv("COVEY_TICKET_FD"))
        return; /* whoever started this process has warned */
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, "COVEY_", 6) == 0)
            warn_if_unknown(*entry, strcspn(*entry, "="));
    }
}

covey_status settings_check(void)
{
    static pthread_once_t warned = PTHREAD_ONCE_INIT;
    pthread_once(&warned, warn_of_unknown);
    for (setting_id id = 0; id < SETTING_TOTAL; id++) {
        int64_t value;
        setting_kind kind = setting_rows[id].kind;
        if (kind == SETTING_IS_CHOICE)
            COVEY_TRY(choice_check(id));
        else if (kind != SETTING_IS_TEXT && kind != SETTING_IS_LIMIT)
            COVEY_TRY(number_read(id, &value));
    }
    return setting_ports(&(port_range){0});
}

bool setting_is_shared(const char *entry)
{
    size_t length = strcspn(entry, "=");
    for (setting_id id = 0; id < SETTING_TOTAL; id++) {
        const char *name = setting_rows[id].variable;
        if (strlen(name) == length && strncmp(entry, name, length) == 0)
            return id != SETTING_ADDRESS && id != SETTING_SECRET_FILE && id != SETTING_TICKET_FD;
    }
    return false;
}
