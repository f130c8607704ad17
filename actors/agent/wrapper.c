#include "actors/agent/wrapper.h"

#include "base/settings.h"
#include "base/status.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    unsigned long mesh, first, last;
} label_range;

/* Reads [MESH.]FIRST[-LAST], and returns what follows; or NULL. */
static const char *range_parse(const char *text, label_range *range)
{
    char *end;
    *range = (label_range){.first = strtoul(text, &end, 10)};
    if (*end == '.' && isdigit((uint8_t)end[1])) {
        range->mesh = range->first;
        range->first = strtoul(end + 1, &end, 10);
    }
    bool has_last = *end == '-' && isdigit((uint8_t)end[1]);
    range->last = has_last ? strtoul(end + 1, &end, 10) : range->first;
    return isdigit((uint8_t)*text) && range->first <= range->last && strchr(", ", *end) ? end
                                                                                        : NULL;
}

covey_status wrapper_describe(arena *memory, Wire__StartProcs *recipe)
{
    const char *labels = setting_text(SETTING_WRAP_RANKS);
    if (!(recipe->wrapped = arena_alloc(memory, (strlen(labels) + 2) * sizeof *recipe->wrapped)))
        return fail_no_memory();
    /* Under `covey exec` each attempt is a mesh, which may be one host's share of the ranks. */
    const Wire__RankNumbers *numbers = recipe->numbers;
    uint32_t mesh = numbers ? 0 : recipe->ordinal;
    uint32_t count = numbers ? numbers->hosts * recipe->per_host : recipe->count;
    if (!*labels) {
        recipe->wrapped[recipe->n_wrapped++] = 0;
        recipe->wrapped[recipe->n_wrapped++] = count - 1;
    } else if (!*setting_text(SETTING_WRAP)) {
        return fail(COVEY_INVALID, "--wrap-ranks (COVEY_WRAP_RANKS) needs a --wrap");
    }
    for (const char *at = labels; *(at += strspn(at, ", "));) {
        label_range range;
        if (!(at = range_parse(at, &range)))
            return fail(COVEY_INVALID, "--wrap-ranks takes labels such as 0,4-7,1.3, not \"%s\"",
                        labels);
        if (range.mesh != mesh)
            continue;
        if (range.last >= count)
            return fail(COVEY_OUT_OF_BOUNDS, "--wrap-ranks names rank %lu, but there are %u",
                        range.last, count);
        recipe->wrapped[recipe->n_wrapped++] = (uint32_t)range.first;
        recipe->wrapped[recipe->n_wrapped++] = (uint32_t)range.last;
    }
    recipe->wrapper = (char *)setting_text(SETTING_WRAP);
    return COVEY_OK;
}

static bool is_wrapped(const Wire__StartProcs *recipe, uint32_t rank)
{
    rank += recipe->numbers ? recipe->numbers->first_host * recipe->per_host : 0;
    for (size_t at = 0; *recipe->wrapper && at + 1 < recipe->n_wrapped; at += 2) {
        if (rank >= recipe->wrapped[at] && rank <= recipe->wrapped[at + 1])
            return true;
    }
    return false;
}

/* A wrapper is shell text. The command's own words are the shell's $@, and stay as they are. */
covey_status wrapper_apply(const Wire__StartProcs *recipe, uint32_t rank, char *path, arena *memory,
                           child_options *options)
{
    size_t script_bytes = strlen(recipe->wrapper) + sizeof "exec  \"$@\"";
    char **argv = arena_alloc(memory, (recipe->n_command + 5) * sizeof *argv);
    char *script = arena_alloc(memory, script_bytes);
    if (!argv || !script)
        return fail_no_memory();
    (void)snprintf(script, script_bytes, "exec %s \"$@\"", recipe->wrapper);
    memcpy(argv, (char *[]){"/bin/sh", "-c", script, "COVEY_WRAP"}, 4 * sizeof *argv);
    memcpy(argv + 4, recipe->command, recipe->n_command * sizeof *argv);
    argv[4 + recipe->n_command] = NULL;
    bool wrapped = is_wrapped(recipe, rank);
    if (wrapped)
        argv[4] = path;
    options->argv = wrapped ? argv : argv + 4;
    options->program = wrapped ? NULL : path;
    return COVEY_OK;
}
