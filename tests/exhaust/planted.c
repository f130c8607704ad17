/* Scenarios that each mishandle a refused allocation in one way, which the sweep must find. */
#include "tests/exhaust/scenario.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void *volatile stale;

static bool is_refused(void)
{
    void *volatile block = malloc(1);
    bool refused = !block;
    free(block);
    return refused;
}

static covey_status keeps_memory(void)
{
    if (is_refused())
        stale = malloc(1);
    return COVEY_OK;
}

static covey_status keeps_a_mapping(void)
{
    if (is_refused())
        stale = mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return COVEY_OK;
}

static covey_status keeps_a_descriptor(void)
{
    return !is_refused() || dup(STDERR_FILENO) >= 0 ? COVEY_OK : COVEY_IO;
}

static void *thread_end(void *arg)
{
    return arg;
}

static covey_status keeps_a_thread(void)
{
    pthread_t thread;
    return !is_refused() || pthread_create(&thread, NULL, thread_end, NULL) == 0 ? COVEY_OK
                                                                                 : COVEY_IO;
}

static covey_status keeps_a_file(void)
{
    return !is_refused() || close(creat(scratch_path("half"), 0600)) == 0 ? COVEY_OK : COVEY_IO;
}

static covey_status writes_late(void)
{
    if (is_refused()) {
        free(stale = malloc(1));
        *(char *)stale = 0;
    }
    return COVEY_OK;
}

static covey_status crashes(void)
{
    *(char *)(stale = malloc(1)) = 0;
    free(stale);
    return COVEY_OK;
}

static covey_status remembers(void)
{
    static bool refused;
    refused |= is_refused();
    return refused ? COVEY_NO_MEMORY : COVEY_OK;
}

const scenario planted_scenarios[] = {
    {"planted", {"memory"}, .attempt = keeps_memory, .planted = "never freed"},
    {"planted", {"mapping"}, .attempt = keeps_a_mapping, .planted = "never unmapped"},
    {"planted", {"descriptor"}, .attempt = keeps_a_descriptor, .planted = "never closed"},
    {"planted", {"thread"}, .attempt = keeps_a_thread, .planted = "never joined"},
    {"planted", {"file"}, .attempt = keeps_a_file, .planted = "left behind"},
    {"planted", {"write"}, .attempt = writes_late, .planted = "written after"},
    {"planted", {"crash"}, .attempt = crashes, .planted = "SIGSEGV"},
    {"planted", {"refusal"}, .attempt = remembers, .planted = "still fails"},
    {0},
};
