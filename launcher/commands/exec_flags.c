/* torchrun's flags: each is honoured, accepted as needless, or refused with what to do instead. */
#include "launcher/commands/exec.h"

#include "actors/shape/local_job.h"
#include "base/status.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define OPTION_TORCHRUN (2 * OPTION_OWN)
#define MOST_NODES (1 << 20)

typedef covey_status flag_reader(const char *name, const char *value, torchrun_flags *flags);

/* Reads a whole number of at most `most`, and moves `text` past it. */
static bool number_take(const char **text, uint32_t most, uint32_t *number)
{
    char *end;
    unsigned long long value = strtoull(*text, &end, 10);
    if (!isdigit((uint8_t)(*text)[0]) || value > most)
        return false;
    *text = end;
    *number = (uint32_t)value;
    return true;
}

static covey_status number_read(const char *name, const char *value, uint32_t most,
                                uint32_t *number)
{
    const char *rest = value;
    if (!number_take(&rest, most, number) || *rest)
        return fail(COVEY_INVALID, "%s takes a number from 0 to %u, not \"%s\"", name, most, value);
    return COVEY_OK;
}

/* `choices` are between blanks. */
static bool is_one_of(const char *choices, const char *word, size_t length)
{
    for (size_t each; (each = strcspn(choices += strspn(choices, " "), " ")); choices += each) {
        if (each == length && strncmp(choices, word, length) == 0)
            return true;
    }
    return false;
}

/* ---- Nodes and ranks ---- */

static covey_status nodes_read(const char *name, const char *value, torchrun_flags *flags)
{
    const char *rest = value;
    bool valid = number_take(&rest, MOST_NODES, &flags->least_nodes);
    flags->most_nodes = flags->least_nodes;
    if (valid && *rest == ':') {
        rest++;
        valid = number_take(&rest, MOST_NODES, &flags->most_nodes);
    }
    if (!valid || *rest || !flags->least_nodes || flags->least_nodes > flags->most_nodes)
        return fail(COVEY_INVALID, "%s takes a number from 1, or MIN:MAX, not \"%s\"", name, value);
    return COVEY_OK;
}

static covey_status procs_read(const char *name, const char *value, torchrun_flags *flags)
{
    flags->procs_rule = strcmp(value, "gpu") == 0    ? PROCS_PER_GPU
                        : strcmp(value, "cpu") == 0  ? PROCS_PER_CPU
                        : strcmp(value, "auto") == 0 ? PROCS_AUTO
                                                     : PROCS_GIVEN;
    if (flags->procs_rule == PROCS_GIVEN &&
        count_parse(name, value, PROCS_PER_HOST, &flags->procs) != COVEY_OK)
        return fail(COVEY_INVALID, "%s takes gpu, cpu, auto or a number from 1 to %d, not \"%s\"",
                    name, PROCS_PER_HOST, value);
    return COVEY_OK;
}

static covey_status node_rank_read(const char *name, const char *value, torchrun_flags *flags)
{
    flags->has_node_rank = true;
    return number_read(name, value, MOST_NODES, &flags->node_rank);
}

static covey_status restarts_read(const char *name, const char *value, torchrun_flags *flags)
{
    return number_read(name, value, INT32_MAX, &flags->max_restarts);
}

static covey_status shutdown_read(const char *name, const char *value, torchrun_flags *flags)
{
    flags->has_shutdown_seconds = true;
    return number_read(name, value, 86400, &flags->shutdown_seconds);
}

/* ---- Rendezvous ---- */

/* Copies a host's name or address, without the brackets of IPv6. */
static bool host_copy(const char *text, size_t length, char host[256])
{
    bool bracketed = length > 2 && text[0] == '[' && text[length - 1] == ']';
    snprintf(host, 256, "%.*s", (int)length - 2 * bracketed, text + bracketed);
    return length && length < 256 && !strpbrk(host, " /[]");
}

static covey_status master_address_read(const char *name, const char *value, torchrun_flags *flags)
{
    if (!host_copy(value, strlen(value), flags->master_address))
        return fail(COVEY_INVALID, "%s takes a host's name or address, not \"%s\"", name, value);
    return COVEY_OK;
}

static covey_status master_port_read(const char *name, const char *value, torchrun_flags *flags)
{
    return number_read(name, value, UINT16_MAX, &flags->master_port);
}

static covey_status endpoint_read(const char *name, const char *value, torchrun_flags *flags)
{
    if (!*value)
        return COVEY_OK;
    const char *colon = strrchr(value, ':');
    colon = colon && !strchr(colon, ']') ? colon : NULL;
    if (!host_copy(value, colon ? (size_t)(colon - value) : strlen(value), flags->endpoint_host) ||
        (colon && number_read(name, colon + 1, UINT16_MAX, &flags->endpoint_port) != COVEY_OK))
        return fail(COVEY_INVALID, "%s takes HOST or HOST:PORT, not \"%s\"", name, value);
    return COVEY_OK;
}

/* ---- Output ---- */

/* Goes through the whole of `choice`. Returns whether it is well formed. */
static bool streams_find(stream_choice choice, uint32_t local_rank, uint32_t *streams)
{
    if (!strchr(choice, ':'))
        return number_take(&choice, 3, streams) && !*choice;
    do {
        uint32_t rank, its_streams;
        if (!number_take(&choice, PROCS_PER_HOST, &rank) || *choice++ != ':' ||
            !number_take(&choice, 3, &its_streams))
            return false;
        *streams = rank == local_rank ? its_streams : *streams;
    } while (*choice++ == ',');
    return !choice[-1];
}

unsigned streams_of(stream_choice choice, uint32_t local_rank)
{
    uint32_t streams = 0;
    return choice && streams_find(choice, local_rank, &streams) ? streams : 0;
}

static covey_status streams_read(const char *name, const char *value, stream_choice *choice)
{
    uint32_t ignored = 0;
    if (!streams_find(value, 0, &ignored))
        return fail(COVEY_INVALID,
                    "%s takes 1 for stdout, 2 for stderr or 3 for both, or such a number for each "
                    "local rank, as in 0:3,1:2; not \"%s\"",
                    name, value);
    *choice = strcmp(value, "0") == 0 ? NULL : value;
    return COVEY_OK;
}

static covey_status redirects_read(const char *name, const char *value, torchrun_flags *flags)
{
    return streams_read(name, value, &flags->redirects);
}

static covey_status tee_read(const char *name, const char *value, torchrun_flags *flags)
{
    return streams_read(name, value, &flags->tee);
}

/* As streams_find(). */
static bool ranks_find(const char *list, uint32_t local_rank, bool *found)
{
    do {
        uint32_t rank;
        list += strspn(list, " ");
        if (!number_take(&list, UINT32_MAX, &rank))
            return false;
        *found |= rank == local_rank;
    } while (*list++ == ',');
    return !list[-1];
}

bool ranks_include(const char *list, uint32_t local_rank)
{
    bool found = false;
    return ranks_find(list, local_rank, &found) && found;
}

static covey_status filter_read(const char *name, const char *value, torchrun_flags *flags)
{
    bool ignored = false;
    if (*value && !ranks_find(value, 0, &ignored))
        return fail(COVEY_INVALID, "%s takes local ranks, as in 0,2; not \"%s\"", name, value);
    flags->shown_ranks = *value ? value : NULL;
    return COVEY_OK;
}

/* ---- Flags that change nothing ---- */

static covey_status seconds_check(const char *name, const char *value, torchrun_flags *flags)
{
    (void)flags;
    char *end;
    if (!(strtod(value, &end) >= 0) || end == value || *end)
        return fail(COVEY_INVALID, "%s takes a number of seconds, not \"%s\"", name, value);
    return COVEY_OK;
}

static covey_status signals_check(const char *name, const char *value, torchrun_flags *flags)
{
    (void)flags;
    static const char known[] = "SIGTERM SIGINT SIGHUP SIGQUIT SIGUSR1 SIGUSR2";
    for (size_t length; (length = strcspn(value += strspn(value, ", "), ", ")); value += length) {
        if (!is_one_of(known, value, length))
            return fail(COVEY_INVALID, "%s: %.*s is not passed on to ranks; use SIGUSR1 or SIGUSR2",
                        name, (int)length, value);
    }
    return COVEY_OK;
}

/* ---- The table ---- */

#define SWITCH(field) .is_switch = true, .offset = offsetof(torchrun_flags, field) + 1
#define TEXT(field) .offset = offsetof(torchrun_flags, field) + 1

static const struct flag_row {
    const char *name;
    char letter;
    flag_reader *read;
    bool is_switch;
    size_t offset;       /* of the field that gets the value as it is, plus 1 */
    const char *choices; /* if there is a remedy: the values that need none */
    const char *remedy;
    bool lacks_variable;
} rows[] = {
    {"nnodes", .read = nodes_read},
    {"nproc-per-node", .read = procs_read},
    {"standalone", SWITCH(standalone)},
    {"node-rank", .read = node_rank_read},
    {"master-addr", .read = master_address_read},
    {"master-port", .read = master_port_read},
    {"local-addr", TEXT(local_address)},
    {"rdzv-endpoint", .read = endpoint_read},
    {"rdzv-id", TEXT(run_id)},
    {"rdzv-conf", .read = NULL},
    {"rdzv-backend", TEXT(backend), .choices = "static c10d etcd etcd-v2",
     .remedy = "Covey loads no rendezvous plug-in; leave it out, and give the hosts with --hosts"},
    {"max-restarts", .read = restarts_read},
    {"shutdown-timeout", .read = shutdown_read},
    {"role", TEXT(role)},
    {"module", 'm', SWITCH(module)},
    {"no-python", SWITCH(no_python)},
    {"run-path", SWITCH(run_path)},
    {"virtual-local-rank", SWITCH(virtual_local_rank)},
    {"log-dir", TEXT(log_directory)},
    {"redirects", 'r', .read = redirects_read},
    {"tee", 't', .read = tee_read},
    {"local-ranks-filter", .read = filter_read},
    {"monitor-interval", .read = seconds_check},
    {"exit-barrier-timeout", .read = seconds_check},
    {"signals-to-handle", .read = signals_check},
    {"start-method", .choices = "spawn fork forkserver",
     .remedy = "leave it out, since each rank is a new process"},
    {"event-log-handler", .choices = "null",
     .remedy = "Covey loads no event handler; `covey ps --json` tells a job's state"},
    {"logs-specs", .choices = "default", .lacks_variable = true,
     .remedy = "Covey loads no logging plug-in; use --log-dir with --tee, or --output"},
    {"log-line-prefix-template", .choices = "",
     .remedy = "lines always start with [RANK]; change that with a pipe through sed"},
    {"duplicate-stdout-filters", .choices = "", .remedy = "use grep on the logs of --tee"},
    {"duplicate-stderr-filters", .choices = "", .remedy = "use grep on the logs of --tee"},
    {"numa-binding", .choices = "", .lacks_variable = true,
     .remedy = "use --numa, or --cpus-per-rank, which place ranks in the order of their numbers"},
};

#define ROWS (sizeof rows / sizeof *rows)
_Static_assert(ROWS <= MOST_TORCHRUN_FLAGS, "torchrun_words is too small");

void torchrun_options_list(torchrun_words *words, struct option *end)
{
    for (size_t i = 0; i < ROWS; i++) {
        struct option option = {rows[i].name, rows[i].is_switch ? no_argument : required_argument,
                                NULL, OPTION_TORCHRUN + (int)i};
        *end++ = option;
        char *other = words->underscored[i];
        snprintf(other, sizeof words->underscored[i], "%s", rows[i].name);
        for (char *at = other; (at = strchr(at, '-'));)
            *at = '_';
        option.name = other;
        if (strchr(other, '_'))
            *end++ = option;
    }
}

void torchrun_option_take(torchrun_words *words, int option, const char *value)
{
    for (size_t i = 0; i < ROWS; i++) {
        if (option == OPTION_TORCHRUN + (int)i || option == rows[i].letter)
            words->values[i] = rows[i].is_switch ? "1" : value;
    }
}

/* `name` is the flag or the variable that the value came from. */
static covey_status row_read(const struct flag_row *row, const char *name, const char *value,
                             torchrun_flags *flags)
{
    if (row->remedy && *value && !is_one_of(row->choices, value, strlen(value)))
        return fail(COVEY_INVALID, "%s %s cannot be honoured: %s", name, value, row->remedy);
    void *field = (char *)flags + row->offset - (row->offset > 0);
    uint32_t on = 0;
    if (row->is_switch) {
        COVEY_TRY(number_read(name, value, 1, &on));
        *(bool *)field = on;
    } else if (row->offset) {
        *(const char **)field = *value ? value : NULL;
    }
    /* --master-port serves any command, so it is no sign that the operand is a Python script. */
    flags->any_given |= row->read != master_port_read;
    return row->read ? row->read(name, value, flags) : COVEY_OK;
}

covey_status torchrun_flags_read(const torchrun_words *words, torchrun_flags *flags)
{
    *flags = (torchrun_flags){0};
    for (size_t i = 0; i < ROWS; i++) {
        char name[48];
        const char *value = words->values[i];
        snprintf(name, sizeof name, value ? "--%s" : "PET_%s",
                 value ? rows[i].name : words->underscored[i]);
        if (!value && !rows[i].lacks_variable) {
            for (char *at = name; *at; at++)
                *at = (char)toupper(*at);
            value = getenv(name);
        }
        if (value)
            COVEY_TRY(row_read(&rows[i], name, value, flags));
    }
    if (flags->module && flags->no_python)
        return fail(COVEY_INVALID, "-m runs a module by Python, so it cannot go with --no-python");
    return COVEY_OK;
}
