#include "actors/agent/environment.h"

#include "base/process_status.h"
#include "base/settings.h"
#include "base/status.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Variables of a machine, a login or a scheduler's task. docs/launching.md lists them. */
static const char host_variables[] =
    "HOSTNAME HOST HOME USER LOGNAME TMPDIR DISPLAY XAUTHORITY XDG_RUNTIME_DIR XDG_SESSION_* "
    "DBUS_SESSION_BUS_ADDRESS KRB5CCNAME SSH_* CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES "
    "ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL SLURM_* SLURMD_* OMPI_* PMI_* PMIX_* PRTE_* "
    "JOB_COMPLETION_INDEX";

/*
 * Locked memory and the number of processes are missing on purpose: they follow a machine's size,
 * and a head node's would starve the others.
 */
static const struct {
    int resource;
    char flag;  /* of ulimit */
    bool exact; /* a host that allows less is an error; otherwise it gives what it allows */
} shared_limits[] = {
    {RLIMIT_STACK, 's', true}, {RLIMIT_CORE, 'c', true},  {RLIMIT_NOFILE, 'n', false},
    {RLIMIT_AS, 'v', false},   {RLIMIT_DATA, 'd', false}, {RLIMIT_FSIZE, 'f', false},
    {RLIMIT_CPU, 't', false},
};

#define SHARED_LIMITS (sizeof shared_limits / sizeof *shared_limits)

static size_t list_length(const char *const *list)
{
    size_t count = 0;
    while (list && list[count])
        count++;
    return count;
}

/* `patterns` are as in a shell, between blanks or commas. */
static bool name_matches(const char *patterns, const char *name)
{
    for (size_t length; *(patterns += strspn(patterns, ", ")); patterns += length) {
        char pattern[128];
        length = strcspn(patterns, ", ");
        if (*patterns != *name && !strchr("*?[", *patterns)) /* as most are, for every proc */
            continue;
        (void)snprintf(pattern, sizeof pattern, "%.*s", (int)length, patterns);
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

static bool is_hosts_own(const char *entry, const char *users_patterns)
{
    char name[128];
    (void)snprintf(name, sizeof name, "%.*s", (int)strcspn(entry, "="), entry);
    return name_matches(host_variables, name) || name_matches(users_patterns, name);
}

/* ---- The spawner ---- */

static covey_status variables_describe(const char *const *additions, arena *memory,
                                       Wire__StartProcs *recipe)
{
    size_t inherited = list_length((const char *const *)environ), added = list_length(additions);
    if (!(recipe->env = arena_alloc(memory, (inherited + added) * sizeof *recipe->env)))
        return fail_no_memory();
    recipe->additions = (uint32_t)added;
    recipe->host_variables = (char *)setting_text(SETTING_HOST_VARIABLES);
    for (size_t i = 0; i < inherited; i++) {
        if (strchr(environ[i], '=') && !is_hosts_own(environ[i], recipe->host_variables))
            recipe->env[recipe->n_env++] = environ[i];
    }
    for (size_t i = 0; i < added; i++) {
        if (!strchr(additions[i], '=') || *additions[i] == '=')
            return fail(COVEY_INVALID, "\"%.200s\" in the procs' env is not NAME=VALUE",
                        additions[i]);
        recipe->env[recipe->n_env++] = (char *)additions[i];
    }
    return COVEY_OK;
}

covey_status environment_describe(const char *const *additions, arena *memory,
                                  Wire__StartProcs *recipe)
{
    COVEY_TRY(variables_describe(additions, memory, recipe));
    recipe->directory = arena_alloc(memory, PATH_MAX);
    recipe->limits = arena_alloc(memory, SHARED_LIMITS * sizeof *recipe->limits);
    if (!recipe->directory || !recipe->limits)
        return fail_no_memory();
    if (!getcwd(recipe->directory, PATH_MAX))
        return fail_errno(errno, "cannot tell procs this process's working directory");
    for (struct rlimit limit; recipe->n_limits < SHARED_LIMITS &&
                              getrlimit(shared_limits[recipe->n_limits].resource, &limit) == 0;)
        recipe->limits[recipe->n_limits++] = limit.rlim_cur;
    process_status own; /* umask() can read it only by changing it, under other threads' feet */
    recipe->umask = process_status_read(0, &own) ? own.umask : 022;
    return COVEY_OK;
}

/* ---- The agent ---- */

const char *environment_get(char *const *env, const char *name)
{
    size_t length = strlen(name);
    for (; *env; env++) {
        if (strncmp(*env, name, length) == 0 && (*env)[length] == '=')
            return *env + length + 1;
    }
    return NULL;
}

/* Adds "NAME=value" to a list that ends in NULL and has room, in the place of an earlier NAME. */
static void variable_set(char **env, char *entry)
{
    size_t length = strcspn(entry, "=") + 1;
    while (*env && (**env != *entry || strncmp(*env, entry, length) != 0))
        env++;
    *env = entry;
}

static covey_status variables_apply(const Wire__StartProcs *recipe, char *const *own, arena *memory,
                                    child_options *options)
{
    if (recipe->additions > recipe->n_env)
        return fail(COVEY_CORRUPT, "the order to start a proc is malformed");
    size_t inherited = list_length((const char *const *)environ);
    size_t bytes =
        (inherited + recipe->n_env + list_length((const char *const *)own) + 1) * sizeof(char *);
    char **env = arena_alloc(memory, bytes);
    if (!env)
        return fail_no_memory();
    memset(env, 0, bytes);
    for (size_t i = 0; i < inherited; i++) {
        if (is_hosts_own(environ[i], recipe->host_variables))
            variable_set(env, environ[i]);
    }
    size_t first_addition = recipe->n_env - recipe->additions;
    for (size_t i = 0; i < first_addition; i++)
        variable_set(env, recipe->env[i]);
    for (; *own; own++)
        variable_set(env, *own);
    for (size_t i = first_addition; i < recipe->n_env; i++)
        variable_set(env, recipe->env[i]);
    options->env = env;
    return COVEY_OK;
}

/* Leaves room for one more limit, the caller's. */
static covey_status limits_apply(const Wire__StartProcs *recipe, arena *memory,
                                 child_options *options)
{
    child_limit *limits = arena_alloc(memory, (SHARED_LIMITS + 1) * sizeof *limits);
    if (!(options->limits = limits))
        return fail_no_memory();
    /* srun has passed the limits on already, but for those that the site keeps from its nodes. */
    if (getenv("SLURM_STEP_ID"))
        return COVEY_OK;
    for (size_t i = 0; i < recipe->n_limits && i < SHARED_LIMITS; i++) {
        struct rlimit here;
        if (getrlimit(shared_limits[i].resource, &here) != 0)
            continue;
        if (shared_limits[i].exact && recipe->limits[i] > here.rlim_max)
            return fail(COVEY_LIMIT,
                        "this host allows `ulimit -%c %lu` at most, less than the job has where "
                        "it started; lower it there, or raise the hard limit here",
                        shared_limits[i].flag, (unsigned long)here.rlim_max / 1024);
        limits[options->limit_count++] =
            (child_limit){shared_limits[i].resource, recipe->limits[i]};
    }
    return COVEY_OK;
}

covey_status environment_apply(const Wire__StartProcs *recipe, char *const *own, arena *memory,
                               child_options *options)
{
    if (access(recipe->directory, X_OK) != 0)
        return fail(errno == ENOENT ? COVEY_NOT_FOUND : COVEY_DENIED,
                    "cannot enter the job's working directory %s (%s); start the job from one "
                    "that every host has",
                    recipe->directory, strerror(errno));
    options->directory = recipe->directory;
    options->umask = &recipe->umask;
    COVEY_TRY(variables_apply(recipe, own, memory, options));
    return limits_apply(recipe, memory, options);
}
