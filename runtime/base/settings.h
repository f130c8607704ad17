/* The COVEY_* variables of settings.def. Each look reads the environment: keep what you read. */
#pragma once

#include <covey/status.h>

typedef enum {
#define SETTING(name, kind, fallback, least, most, meaning) SETTING_##name,
#include "base/settings.def"
#undef SETTING
    SETTING_TOTAL
} setting_id;

typedef enum {
    SETTING_IS_TEXT,
    SETTING_IS_CHOICE,
    SETTING_IS_COUNT,
    SETTING_IS_BYTES,
    SETTING_IS_DURATION,
    SETTING_IS_LIMIT,
} setting_kind;

typedef struct {
    const char *variable;
    setting_kind kind;
    const char *fallback, *least, *most, *meaning;
} setting_row;

extern const setting_row setting_rows[SETTING_TOTAL];

/*
 * Fails, naming the variable, if a value is malformed or out of range; warns once a process about
 * COVEY_* variables that are no setting. Whatever creates a runtime or a transport calls it first.
 */
covey_status settings_check(void);

/*
 * The variable's text without the blanks around it, or the default if that leaves nothing. A choice
 * comes in lower case, however it was typed.
 */
const char *setting_text(setting_id id);

/* A count, bytes or nanoseconds. A value that settings_check() refuses reads as the default. */
int64_t setting_number(setting_id id);

/* Whether `entry`, as NAME=VALUE, is a setting that a job passes on to its hosts' agents. */
bool setting_is_shared(const char *entry);

typedef struct {
    unsigned first, count;
} port_range;

/* COVEY_PORTS, with a count of 0 if it is not set. */
covey_status setting_ports(port_range *ports);

/* Reads a number of a kind from text that a user typed, such as "1.5 GiB" or "250ms". */
covey_status setting_parse(setting_kind kind, const char *text, int64_t *value);
