/*
 * What people type. The first character says what the rest is:
 *   f  a host file     l, p  a list of hosts, with slots or with ports     a  an address
 *   n  an agent's announcement     s  the value of every setting     t  text for a terminal
 *   c  scontrol's output     q  /proc/self/cgroup, and after a '|' the quota's file
 *   e  the environment of `covey exec`, a variable on each line, and its flags, likewise
 */
#include "base/text.h"

#include "actors/agent/environment.h"
#include "actors/agent/wrapper.h"
#include "base/cpu_quota.h"
#include "base/settings.h"
#include "conn/address.h"
#include "launcher/commands/exec.h"
#include "launcher/launch/allocation.h"
#include "launcher/support/hostlist.h"
#include "launcher/support/session.h"
#include "launcher/support/slurm.h"
#include "rdma/backends/verbs/nic.h"
#include "tests/fuzz/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_LINES 32
#define SCONTROL_LINES 6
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

/* Each name goes into srun's command. A line may stand for megabytes of nodes, so few are read. */
static bool allocation_read(char *text)
{
    allocation nodes = {0};
    size_t length = 0;
    for (int line = 0; line < SCONTROL_LINES && text[length]; line++)
        length += strcspn(text + length + 1, "\n") + 1;
    FILE *output = fmemopen(text, length + 1, "r");
    bool sound = taken(allocation_parse(output, 7, &nodes)) && nodes.count;
    fclose(output);
    for (const allocated_node *node = nodes.items; node && node < nodes.items + nodes.count; node++)
        expect(*node->name != '-' && !node->name[strspn(node->name, NAME_CHARACTERS ":")]);
    free(nodes.items);
    return sound;
}

static bool quota_read(const char *text)
{
    static const char *const directories[] = {"proc", "proc/self", "sys", "sys/fs",
                                              "sys/fs/cgroup"};
    for (size_t i = 0; i < sizeof directories / sizeof *directories; i++)
        mkdir(scratch_path(directories[i]), 0700);
    const char *bar = strchrnul(text, '|'), *quota = bar + (*bar != '\0');
    scratch_write("proc/self/cgroup", text, (size_t)(bar - text));
    scratch_write("sys/fs/cgroup/cpu.max", quota, strlen(quota));
    unsigned cpus = cpu_quota(scratch_path(""));
    expect(cpus > 0);
    return cpus != UINT_MAX;
}

static bool torchrun_read(int count, char **arguments)
{
    torchrun_words words = {0};
    torchrun_flags flags;
    struct option table[MOST_OPTIONS] = {0};
    torchrun_options_list(&words, table);
    optind = opterr = 0;
    for (int option; (option = getopt_long(count, arguments, TORCHRUN_LETTERS, table, NULL)) != -1;)
        torchrun_option_take(&words, option, optarg);
    if (!taken(torchrun_flags_read(&words, &flags)))
        return false;
    expect(flags.least_nodes <= flags.most_nodes && !flags.least_nodes == !flags.most_nodes);
    expect((flags.master_port | flags.endpoint_port) <= UINT16_MAX);
    expect((streams_of(flags.tee, 1) | streams_of(flags.redirects, 0)) <= 3);
    return !flags.shown_ranks || ranks_include(flags.shown_ranks, 0);
}

/* From the spawner's settings to one proc's command and variables. */
static bool recipe_read(void)
{
    arena memory = {0};
    child_options child = {0};
    Wire__StartProcs recipe = WIRE__START_PROCS__INIT;
    recipe.count = recipe.per_host = 8;
    recipe.command = (char *[]){"program"};
    recipe.n_command = 1;
    bool sound = taken(wrapper_describe(&memory, &recipe)) &&
                 taken(wrapper_apply(&recipe, 1, "path", &memory, &child)) &&
                 taken(environment_describe(NULL, &memory, &recipe)) &&
                 taken(environment_apply(&recipe, (char *[]){NULL}, &memory, &child));
    for (size_t i = 0; i < recipe.n_wrapped; i++)
        expect(recipe.wrapped[i] < recipe.count);
    arena_clear(&memory);
    return sound;
}

static bool launch_read(char *text)
{
    char *variables[MOST_LINES + 1] = {0}, *arguments[MOST_LINES + 2] = {"exec"}, **real = environ;
    int variable_count = 0, count = 1;
    for (char *line; variable_count + count <= MOST_LINES && (line = strsep(&text, "\n"));)
        *(*line == '-' ? &arguments[count++] : &variables[variable_count++]) = line;
    environ = variables;
    port_range ports = {0};
    bool sound = taken(settings_check()) && taken(setting_ports(&ports));
    expect(ports.first + ports.count <= UINT16_MAX + 1);
    sound &= torchrun_read(count, arguments);
    sound &= recipe_read();
    sound &= nic_is_wanted(setting_text(SETTING_VERBS_DEVICES), "mlx5_0", 1);
    sound &= taken(nic_is_assigned(setting_text(SETTING_VERBS_GPU_NICS), &(nic){.name = "mlx5_0:1"},
                                   "0000:3b:00.0", &(bool){0}));
    slurm_place place = slurm_place_find();
    expect(place.spans || !place.stands_by);
    environ = real;
    return sound;
}

static bool text_read(char kind, char *text)
{
    host_list list = {.colon_is_port = kind == 'p'};
    announcement said;
    if (kind == 'a')
        return address_read(text);
    if (kind == 's')
        return settings_read(text);
    if (kind == 'c')
        return allocation_read(text);
    if (kind == 'q')
        return quota_read(text);
    if (kind == 'e')
        return launch_read(text);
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
