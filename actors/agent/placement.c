#include "actors/agent/placement.h"

#include "base/cpu_quota.h"
#include "base/status.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define THREADS_ENV "OMP_NUM_THREADS="

/* ---- GPUs ---- */

/*
 * Device files, since /proc also lists the GPUs that a container was not given. A device cgroup
 * leaves the files in place and denies their use, which access() sees without waking the GPU.
 */
static uint64_t gpus_installed(const placement_host *host)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/dev", host->root);
    DIR *directory = opendir(path);
    if (!directory)
        return 0;
    uint64_t count = 0;
    for (struct dirent *entry; (entry = readdir(directory));)
        count += strncmp(entry->d_name, "nvidia", 6) == 0 && isdigit((uint8_t)entry->d_name[6]) &&
                 faccessat(dirfd(directory), entry->d_name, R_OK | W_OK, 0) == 0;
    closedir(directory);
    return count;
}

/* The length of the list's next entry, or 0 at the end: as for CUDA, one that names no GPU. */
static int gpu_next(const char **list)
{
    *list += strspn(*list, ", ");
    bool valid = isdigit((uint8_t)(*list)[0]) || strncmp(*list, "GPU-", 4) == 0 ||
                 strncmp(*list, "MIG-", 4) == 0;
    return valid ? (int)strcspn(*list, ", ") : 0;
}

static uint64_t gpus_listed(const char *list)
{
    uint64_t count = 0;
    for (int length; (length = gpu_next(&list)); list += length)
        count++;
    return count;
}

uint32_t placement_gpu_count(void)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    return (uint32_t)(list ? gpus_listed(list) : gpus_installed(&(placement_host){.root = ""}));
}

static covey_status gpus_choose(const placement_host *host, const Wire__StartProcs *recipe,
                                uint32_t local_rank, proc_placement *plan)
{
    const char *list = host->visible_gpus;
    uint64_t have = list ? gpus_listed(list) : gpus_installed(host);
    if (have < (uint64_t)recipe->gpus * recipe->per_host)
        return fail(COVEY_UNAVAILABLE,
                    "too few GPUs for %u proc%s with %u each: %s %lu; ask for fewer, or %s",
                    recipe->per_host, recipe->per_host == 1 ? "" : "s", recipe->gpus,
                    list ? "CUDA_VISIBLE_DEVICES lists" : "this host has", (unsigned long)have,
                    list ? "list more" : "list them in CUDA_VISIBLE_DEVICES if there are more");

    char *at = stpcpy(plan->gpu_env, "CUDA_VISIBLE_DEVICES=");
    uint64_t first = (uint64_t)local_rank * recipe->gpus;
    for (uint64_t gpu = 0; gpu < first + recipe->gpus; gpu++) {
        int length = list ? gpu_next(&list) : 0;
        if (gpu >= first) {
            size_t room = (size_t)(plan->gpu_env + sizeof plan->gpu_env - at);
            const char *comma = gpu > first ? "," : "";
            int used = list ? snprintf(at, room, "%s%.*s", comma, length, list)
                            : snprintf(at, room, "%s%lu", comma, (unsigned long)gpu);
            if ((size_t)used >= room)
                return fail(COVEY_LIMIT, "the names of a proc's GPUs take more than %zu bytes",
                            sizeof plan->gpu_env);
            at += used;
        }
        if (list)
            list += length;
    }
    return COVEY_OK;
}

/* ---- CPUs and NUMA nodes ---- */

/*
 * Reads a list such as "0-3,8" from under /sys/devices/system. A missing file is an empty set. The
 * C library has no call for this, and hwloc or libnuma would be needed on every host and in the
 * wheel.
 */
__attribute__((format(printf, 2, 3))) static cpu_set_t set_read(const placement_host *host,
                                                                const char *format, ...)
{
    char path[PATH_MAX], name[96], text[4096] = "";
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    (void)snprintf(path, sizeof path, "%s/sys/devices/system/%s", host->root, name);
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(text, sizeof text, file))
            text[0] = '\0';
        (void)fclose(file);
    }
    cpu_set_t set;
    CPU_ZERO(&set);
    for (char *at = text; isdigit((uint8_t)*at); at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10);
        unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (unsigned long member = first; member <= last && member < CPU_SETSIZE; member++)
            CPU_SET(member, &set);
    }
    return set;
}

/* Takes `count` of the pool after skipping `skip`, core by core, so that few cores are shared. */
static cpu_set_t cpus_take(const placement_host *host, cpu_set_t pool, uint64_t skip,
                           uint64_t count)
{
    cpu_set_t taken;
    CPU_ZERO(&taken);
    uint64_t seen = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE && seen < skip + count; cpu++) {
        if (!CPU_ISSET(cpu, &pool))
            continue;
        cpu_set_t core = set_read(host, "cpu/cpu%d/topology/thread_siblings_list", cpu);
        CPU_SET(cpu, &core);
        CPU_AND(&core, &core, &pool);
        CPU_XOR(&pool, &pool, &core);
        for (int thread = cpu; thread < CPU_SETSIZE && seen < skip + count; thread++) {
            if (CPU_ISSET(thread, &core) && seen++ >= skip)
                CPU_SET(thread, &taken);
        }
    }
    return taken;
}

/*
 * A quota below the CPUs that it may run on means that the job shares them with other containers.
 * Those would all pin their procs to the same first cores, so the kernel is left to place them.
 */
static bool cpus_are_shared(const placement_host *host)
{
    return cpu_quota(host->root) < (unsigned)CPU_COUNT(&host->cpus);
}

static covey_status quota_share(const placement_host *host, const Wire__StartProcs *recipe,
                                proc_placement *plan)
{
    unsigned quota = cpu_quota(host->root);
    if (quota < (uint64_t)recipe->cpus * recipe->per_host)
        return fail(
            COVEY_UNAVAILABLE,
            "too few CPUs for %u proc%s with %u each: the job's CPU quota allows %u on this "
            "host; ask for fewer, or raise the quota",
            recipe->per_host, recipe->per_host == 1 ? "" : "s", recipe->cpus, quota);
    for (size_t i = 0; i < recipe->n_env; i++) {
        if (strncmp(recipe->env[i], THREADS_ENV, strlen(THREADS_ENV)) == 0)
            return COVEY_OK;
    }
    (void)snprintf(plan->threads_env, sizeof plan->threads_env, THREADS_ENV "%u", recipe->cpus);
    return COVEY_OK;
}

/* Gives the proc at `index` of `procs` its share of a pool. */
static covey_status cpus_share(const placement_host *host, const cpu_set_t *pool, const char *where,
                               uint32_t each, uint64_t procs, uint64_t index, proc_placement *plan)
{
    if ((uint64_t)CPU_COUNT(pool) < procs * each)
        return fail(COVEY_UNAVAILABLE,
                    "too few CPUs for %lu proc%s with %u each: the job may use %d on %s; ask for "
                    "fewer, or allocate more",
                    (unsigned long)procs, procs == 1 ? "" : "s", each, CPU_COUNT(pool), where);
    if (index < procs) {
        plan->has_cpus = true;
        plan->cpus =
            each && !cpus_are_shared(host) ? cpus_take(host, *pool, index * each, each) : *pool;
    }
    return COVEY_OK;
}

static cpu_set_t node_cpus(const placement_host *host, int node)
{
    cpu_set_t cpus = set_read(host, "node/node%d/cpulist", node);
    CPU_AND(&cpus, &cpus, &host->cpus);
    return cpus;
}

/* The nodes on which the job has CPUs. */
static cpu_set_t nodes_usable(const placement_host *host)
{
    cpu_set_t nodes = set_read(host, "node/online");
    for (int node = 0; node < CPU_SETSIZE; node++) {
        if (!CPU_ISSET(node, &nodes))
            continue;
        cpu_set_t cpus = node_cpus(host, node);
        if (!CPU_COUNT(&cpus))
            CPU_CLR(node, &nodes);
    }
    return nodes;
}

/* Neighbouring ranks share a node, as neighbouring GPUs usually do. */
static covey_status nodes_share(const placement_host *host, const cpu_set_t *nodes,
                                const Wire__StartProcs *recipe, uint32_t local_rank,
                                proc_placement *plan)
{
    cpu_set_t with_memory = set_read(host, "node/has_memory");
    uint64_t count = (uint64_t)CPU_COUNT(nodes), passed = 0, first = 0;
    for (int node = 0; node < CPU_SETSIZE; node++) {
        if (!CPU_ISSET(node, nodes))
            continue;
        uint64_t end = (++passed * recipe->per_host + count - 1) / count;
        bool mine = local_rank >= first && local_rank < end;
        cpu_set_t pool = node_cpus(host, node);
        char where[32];
        (void)snprintf(where, sizeof where, "NUMA node %d", node);
        COVEY_TRY(cpus_share(host, &pool, where, recipe->cpus, end - first,
                             mine ? local_rank - first : UINT64_MAX, plan));
        if (mine && CPU_ISSET(node, &with_memory))
            plan->numa_node = node;
        first = end;
    }
    return COVEY_OK;
}

covey_status placement_plan_on(const placement_host *host, const Wire__StartProcs *recipe,
                               uint32_t local_rank, proc_placement *plan)
{
    if (local_rank >= recipe->per_host)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no local rank %u among %u procs", local_rank,
                    recipe->per_host);
    *plan = (proc_placement){.numa_node = -1};
    if (recipe->gpus)
        COVEY_TRY(gpus_choose(host, recipe, local_rank, plan));
    if (recipe->cpus && cpus_are_shared(host))
        COVEY_TRY(quota_share(host, recipe, plan));
    if (recipe->numa) {
        cpu_set_t nodes = nodes_usable(host);
        if (CPU_COUNT(&nodes)) /* a kernel without NUMA lists none */
            return nodes_share(host, &nodes, recipe, local_rank, plan);
    }
    if (!recipe->cpus)
        return COVEY_OK;
    return cpus_share(host, &host->cpus, "this host", recipe->cpus, recipe->per_host, local_rank,
                      plan);
}

covey_status placement_plan(const Wire__StartProcs *recipe, uint32_t local_rank,
                            proc_placement *plan)
{
    placement_host host = {.root = "", .visible_gpus = getenv("CUDA_VISIBLE_DEVICES")};
    if ((recipe->cpus || recipe->numa) &&
        sched_getaffinity(getpid(), sizeof host.cpus, &host.cpus) != 0)
        return fail_errno(errno, "cannot place procs on a host with more than %d CPUs",
                          CPU_SETSIZE);
    return placement_plan_on(&host, recipe, local_rank, plan);
}
