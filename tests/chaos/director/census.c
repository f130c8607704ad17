/*
 * Leaks. What a process holds at rest depends on how many peers it has, and not on how many it has
 * had. So each resource has a ceiling, which one leak for each fault passes within a job.
 */
#include "tests/chaos/director/stage.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true /* their own memory hides Covey's */
#else
#define SANITIZED false
#endif

/* On one host each proc also maps every other member's inbox, which counts in all their sizes. */
#define INBOX_KIB (16 << 10)
#define MOST_WORKING_KIB ((192U << 10) + board->one_host * rank_count() * INBOX_KIB)

enum {
    DESCRIPTORS,
    THREADS,
    MAPPINGS,
    SHARED_MAPPINGS,
    RINGS,
    RESIDENT_KIB,
    RESOURCES,
};

typedef enum {
    OF_PROC,
    OF_AGENT,
    OF_CONTROLLER,
    OF_LONE_CONTROLLER,
    OWNERS,
} owner;

static const char *const resource_names[RESOURCES] = {
    "descriptors", "threads", "mappings", "mapped buffers", "rings", "KiB of private memory"};
static const char *const owner_names[OWNERS] = {"a proc", "an agent", "the controller",
                                                "a controller that is its own agent"};
static const size_t ceilings[OWNERS][RESOURCES] = {
    [OF_PROC] = {90, 28, 240, 28, MOST_RANKS + 1, 40 << 10},
    [OF_AGENT] = {58, 10, 140, 0, PROCS_PER_HOST + 1, 24 << 10},
    [OF_CONTROLLER] = {40, 10, 140, 0, 1, 32 << 10},
    [OF_LONE_CONTROLLER] = {90, 14, 160, 0, MOST_RANKS, 48 << 10},
};
static size_t peaks[OWNERS][RESOURCES];

static size_t ceiling_of(owner whose, size_t what)
{
    /* Soft-RoCE maps each queue of each lane, and `verbs` has threads to register and connect. */
    static const size_t for_verbs[RESOURCES] = {[THREADS] = 20, [MAPPINGS] = 280};
    if (!board->softroce)
        return ceilings[whose][what];
    /* The guest's hosts are all one to the kernel, so a busy link to any process gets a ring. */
    if (what == RINGS)
        return rank_count() + board->hosts + 1;
    return ceilings[whose][what] + (whose == OF_PROC ? for_verbs[what] : 0);
}

static size_t status_number(pid_t pid, const char *label)
{
    FILE *file = process_file(pid, "status");
    size_t number = 0;
    for (char line[256]; file && fgets(line, sizeof line, file);) {
        if (strncmp(line, label, strlen(label)) == 0)
            number = strtoull(line + strlen(label), NULL, 10);
    }
    if (file)
        fclose(file);
    return number;
}

static size_t count_files(const char *pattern)
{
    glob_t found = {0};
    size_t files = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return files;
}

static void process_measure(pid_t pid, size_t held[RESOURCES])
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/fd/*", pid);
    held[DESCRIPTORS] = count_files(line);
    held[THREADS] = status_number(pid, "Threads:");
    held[RESIDENT_KIB] = SANITIZED ? 0 : status_number(pid, "RssAnon:");
    FILE *maps = process_file(pid, "maps");
    while (maps && fgets(line, sizeof line, maps)) {
        held[MAPPINGS] += !SANITIZED;
        if (strstr(line, "memfd:"))
            held[strstr(line, "covey-ring") ? RINGS : SHARED_MAPPINGS]++;
    }
    if (maps)
        fclose(maps);
}

/* The job's living processes. */
static size_t processes_list(pid_t pids[], owner owners[])
{
    size_t listed = 0;
    owner controller = board->one_host ? OF_LONE_CONTROLLER : OF_CONTROLLER;
    for (uint32_t i = 0; i <= MOST_RANKS + MOST_HOSTS; i++) {
        process each =
            i <= CONTROLLER ? stage.ranks[i].proc : stage.hosts[i - CONTROLLER - 1].agent;
        owners[listed] = i < CONTROLLER ? OF_PROC : i == CONTROLLER ? controller : OF_AGENT;
        pids[listed] = each.pid;
        listed += process_lives(each);
    }
    return listed;
}

void census_of_memory(void)
{
    pid_t pids[MOST_RANKS + MOST_HOSTS + 1];
    owner owners[MOST_RANKS + MOST_HOSTS + 1];
    for (size_t i = SANITIZED ? 0 : processes_list(pids, owners); i--;) {
        size_t kib = status_number(pids[i], "VmHWM:");
        if (kib > MOST_WORKING_KIB)
            breach("promise 3: %s, pid %d, has grown to %zu KiB", owner_names[owners[i]], pids[i],
                   kib);
    }
}

const char *census_of_leaks(void)
{
    static char excess[128];
    pid_t pids[MOST_RANKS + MOST_HOSTS + 1];
    owner owners[MOST_RANKS + MOST_HOSTS + 1];
    size_t held[MOST_RANKS + MOST_HOSTS + 1][RESOURCES] = {0},
                                          listed = processes_list(pids, owners);
    for (size_t i = 0; i < listed; i++) {
        process_measure(pids[i], held[i]);
        for (size_t what = 0; what < RESOURCES; what++) {
            if (held[i][what] <= ceiling_of(owners[i], what))
                continue;
            snprintf(excess, sizeof excess, "%s, pid %d, has %zu %s at rest",
                     owner_names[owners[i]], pids[i], held[i][what], resource_names[what]);
            return excess;
        }
    }
    if (count_files("/dev/shm/*covey*"))
        return "there is a file of Covey's in /dev/shm";
    for (size_t i = 0; i < listed; i++) {
        for (size_t what = 0; what < RESOURCES; what++) {
            size_t *peak = &peaks[owners[i]][what];
            *peak = held[i][what] > *peak ? held[i][what] : *peak;
        }
        board->tallies[TALLY_RINGS] += held[i][RINGS];
        count(TALLY_CENSUSES);
    }
    return NULL;
}

void census_print(void)
{
    for (owner whose = 0; whose < OWNERS; whose++) {
        printf("  %s:", owner_names[whose]);
        for (size_t what = 0; what < RESOURCES; what++)
            printf(" %zu %s%s", peaks[whose][what], resource_names[what],
                   what + 1 < RESOURCES ? "," : "\n");
    }
}
