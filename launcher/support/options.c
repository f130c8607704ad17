#include "launcher/support/options.h"

#include "base/settings.h"
#include "base/status.h"

#include <stdlib.h>
#include <string.h>

enum {
    OPTION_HOSTS = 256,
    OPTION_HOSTFILE,
    OPTION_SLURM,
    OPTION_MPI,
    OPTION_AGENTS,
    OPTION_SECRET_FILE,
    OPTION_OUTPUT,
    OPTION_TRACE,
    OPTION_SEND_PROGRAM,
    OPTION_WRAP,
    OPTION_WRAP_RANKS,
};

static const struct option host_options[] = {
    {"hosts", required_argument, NULL, OPTION_HOSTS},
    {"hostfile", required_argument, NULL, OPTION_HOSTFILE},
    {"slurm", optional_argument, NULL, OPTION_SLURM},
    {"mpi", optional_argument, NULL, OPTION_MPI},
    {"agents", required_argument, NULL, OPTION_AGENTS},
    {"nodes", required_argument, NULL, 'N'},
    {"secret-file", required_argument, NULL, OPTION_SECRET_FILE},
    {"env", required_argument, NULL, 'x'},
    {0},
};

static const struct option rank_options[] = {
    {"output", required_argument, NULL, OPTION_OUTPUT},
    {"trace", required_argument, NULL, OPTION_TRACE},
    {"send-program", no_argument, NULL, OPTION_SEND_PROGRAM},
    {"wrap", required_argument, NULL, OPTION_WRAP},
    {"wrap-ranks", required_argument, NULL, OPTION_WRAP_RANKS},
    {0},
};

static const char host_help[] =
    "\n"
    "Hosts (default: this machine; for run and exec, the Slurm allocation if there is one):\n"
    "  --hosts LIST         start agents through ssh: a,b or node[1-4] or user@a\n"
    "  --hostfile FILE      the same, from a host file as MPI takes it\n"
    "  --slurm[=OPTIONS]    start them through srun, in this allocation or else one from salloc\n"
    "  --mpi[=OPTIONS]      start them through mpirun\n"
    "  -N, --nodes COUNT    how many hosts --slurm or --mpi uses\n"
    "  --agents LIST        use running `covey agent`s: a,b:7601 or node[1-4]\n"
    "  --secret-file FILE   the job's secret, which --agents needs (default: COVEY_SECRET_FILE,\n"
    "                       or else a random one)\n"
    "  -x, --env NAME[=VALUE]  give a variable to every process of the job\n";

static const char rank_help[] =
    "\n"
    "Ranks:\n"
    "  --send-program       send the program to hosts that lack it, or have another build\n"
    "  --wrap COMMAND       run ranks under a tool, such as 'gdb -batch -ex run -ex bt --args'\n"
    "  --wrap-ranks LIST    only those with these labels, such as 0,3 (default: all)\n"
    "  --output DIRECTORY   write each rank's output to a file of its own\n"
    "  --trace FILE         write a timeline for https://ui.perfetto.dev\n";

bool is_host_option(const char *argument)
{
    if (strncmp(argument, "--", 2) != 0)
        return false;
    size_t length = strcspn(argument + 2, "=");
    for (const struct option *option = host_options; option->name; option++) {
        if (strlen(option->name) == length && strncmp(argument + 2, option->name, length) == 0)
            return true;
    }
    return false;
}

static covey_status share_variable(launch_options *options, const char *text)
{
    char *name = strndup(text, strcspn(text, "="));
    if (!name || ARRAY_ADD(&options->shared, name) != COVEY_OK) {
        free(name);
        return fail_no_memory();
    }
    const char *equals = strchr(text, '=');
    if (equals && setenv(name, equals + 1, true) != 0)
        return fail(COVEY_INVALID, "--env takes NAME or NAME=VALUE, not \"%s\"", text);
    if (!getenv(name))
        return fail(COVEY_INVALID, "--env %s: that variable is not set here", name);
    return COVEY_OK;
}

/* For the options that are settings of the controller. */
static covey_status setting_give(setting_id id, const char *value)
{
    return setenv(setting_rows[id].variable, value, true) == 0 ? COVEY_OK : fail_no_memory();
}

static covey_status choose_source(launch_options *options, host_source source)
{
    if (options->source != HOSTS_HERE && options->source != source)
        return fail(COVEY_INVALID, "give only one of --slurm, --mpi and --agents");
    options->source = source;
    return COVEY_OK;
}

static covey_status list_hosts(launch_options *options, int option, const char *value)
{
    host_list *list = &options->hosts;
    if (list->listed.count && list->colon_is_port != (option == OPTION_AGENTS))
        return fail(COVEY_INVALID,
                    "--agents lists the hosts itself: give no --hosts or --hostfile");
    list->colon_is_port = option == OPTION_AGENTS;
    if (option == OPTION_HOSTFILE)
        return host_list_add_file(list, value);
    COVEY_TRY(host_list_add(list, value));
    if (!list->listed.count)
        return fail(COVEY_INVALID, "the list of hosts is empty");
    return option == OPTION_AGENTS ? choose_source(options, HOSTS_BY_DAEMONS) : COVEY_OK;
}

typedef struct {
    const launch_syntax *syntax;
    launch_options *options;
} parsing;

static covey_status take(void *arg, int option, const char *value)
{
    const launch_syntax *syntax = ((parsing *)arg)->syntax;
    launch_options *options = ((parsing *)arg)->options;
    switch (option) {
    case OPTION_HOSTS:
    case OPTION_HOSTFILE:
    case OPTION_AGENTS:
        return list_hosts(options, option, value);
    case OPTION_SLURM:
    case OPTION_MPI:
        options->starter_options = value;
        return choose_source(options, option == OPTION_MPI ? HOSTS_BY_MPI : HOSTS_BY_SLURM);
    case 'N':
        return count_parse("--nodes", value, (uint32_t)setting_number(SETTING_LAUNCH_HOSTS),
                           &options->nodes);
    case 'x':
        return share_variable(options, value);
    case OPTION_SECRET_FILE:
        options->secret_file = value;
        return COVEY_OK;
    case OPTION_OUTPUT:
        options->output_directory = value;
        return COVEY_OK;
    case OPTION_SEND_PROGRAM:
        return setting_give(SETTING_PROGRAM, "send");
    case OPTION_WRAP:
    case OPTION_WRAP_RANKS:
        return setting_give(option == OPTION_WRAP ? SETTING_WRAP : SETTING_WRAP_RANKS, value);
    case OPTION_TRACE:
        options->trace_file = value;
        return COVEY_OK;
    default:
        return syntax->take(syntax->arg, option, value);
    }
}

/* Only ssh can log in as another user, or at another port. */
static covey_status logins_check(const launch_options *options)
{
    bool daemons = options->source == HOSTS_BY_DAEMONS;
    for (size_t i = 0; options->source != HOSTS_BY_SSH && i < options->hosts.listed.count; i++) {
        const listed_host *host = &options->hosts.listed.items[i];
        if (*host->user || (host->port && !daemons))
            return fail(COVEY_INVALID, "%s is listed with a %s, which is for ssh: %s takes none",
                        host->name, *host->user ? "user" : "port",
                        daemons                           ? "--agents"
                        : options->source == HOSTS_BY_MPI ? "--mpi"
                                                          : "--slurm");
    }
    return COVEY_OK;
}

static covey_status settle(launch_options *options)
{
    if (options->source == HOSTS_HERE && options->hosts.listed.count)
        options->source = HOSTS_BY_SSH;
    if (!options->secret_file && *setting_text(SETTING_SECRET_FILE))
        options->secret_file = setting_text(SETTING_SECRET_FILE);
    if (options->nodes && options->source != HOSTS_BY_SLURM && options->source != HOSTS_BY_MPI)
        return fail(COVEY_INVALID, "--nodes goes with --slurm or --mpi");
    if (options->source == HOSTS_BY_DAEMONS && !options->secret_file)
        return fail(COVEY_INVALID, "--agents needs the --secret-file that the agents were given");
    return logins_check(options);
}

int launch_options_parse(const launch_syntax *syntax, int argc, char **argv,
                         launch_options *options)
{
    *options = (launch_options){.this_host_only = !syntax->runs_ranks};
    struct option table[MOST_OPTIONS] = {0};
    options_append(options_append(options_append(table, host_options), syntax->own),
                   syntax->runs_ranks ? rank_options : NULL);
    char letters[32];
    snprintf(letters, sizeof letters, "N:x:%s", syntax->letters ? syntax->letters : "");
    command_syntax whole = {
        .help = {syntax->help, host_help, syntax->runs_ranks ? rank_help : NULL},
        .letters = letters,
        .options = table,
        .take = take,
        .arg = &(parsing){syntax, options},
        .most_operands = ANY_COMMAND};
    int result = command_parse(&whole, argc, argv);
    if (result == KEEP_GOING && settle(options) != COVEY_OK)
        result = usage_error(argv[0], "%s", covey_error());
    if (result != KEEP_GOING)
        launch_options_clear(options);
    return result;
}

launch_options launch_options_placed(const launch_options *options)
{
    launch_options placed = *options;
    slurm_place place = slurm_place_find();
    if (placed.source == HOSTS_HERE && !placed.this_host_only && place.spans)
        placed.source = HOSTS_BY_SLURM;
    if (placed.source == HOSTS_BY_SLURM)
        placed.slurm = place;
    return placed;
}

void launch_options_clear(launch_options *options)
{
    host_list_clear(&options->hosts);
    for (size_t i = 0; i < options->shared.count; i++)
        free(options->shared.items[i]);
    free(options->shared.items);
}
