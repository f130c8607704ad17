#include "tests/exhaust/scenario.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_HELD 128
#define RELIEF_SECONDS 2

/* The next attempt may still meet an error from another thread, or a lane that rests. */
#define MOST_RETRIES 9
#define FIRST_PAUSE_MICROSECONDS 5000

static struct {
    void (*release)(void *);
    void *object;
    int party;
} held[MOST_HELD];
static size_t held_count;
static sem_t imposed, attempted;

void *holding(void (*release)(void *), void *object)
{
    EXPECT(held_count < MOST_HELD);
    held[held_count].release = release;
    held[held_count].object = object;
    held[held_count++].party = party;
    return object;
}

void *taking(void *object)
{
    for (size_t i = 0; i < held_count; i++)
        held[i].release = held[i].object == object ? NULL : held[i].release;
    return object;
}

static void release_down_to(size_t count)
{
    step_begin("giving things up");
    while (held_count > count) {
        party = held[--held_count].party;
        if (held[held_count].release)
            held[held_count].release(held[held_count].object);
    }
    party = FIRST;
}

void future_release(void *future)
{
    covey_future_release(future);
}

void variable_set(const char *name, const char *value)
{
    heap_exempt = true; /* the environment is never freed */
    EXPECT(setenv(name, value, true) == 0);
    heap_exempt = false;
}

void step_begin(const char *text)
{
    (void)snprintf(ledger->step, sizeof ledger->step, "%s", text);
}

covey_status step_end(covey_status status)
{
    if (status == COVEY_OK)
        return status;
    (void)snprintf(ledger->error, sizeof ledger->error, "%s: %s: %s", ledger->step,
                   covey_status_name(status), covey_error());
    if (!*covey_error() || strcmp(covey_error(), covey_status_name(COVEY_OK)) == 0)
        finding(NULL, "an error has no message");
    if (status == COVEY_DEADLINE)
        finding(NULL, "only its deadline ended an operation");
    return status;
}

static covey_status attempt(const scenario *what)
{
    size_t prepared = held_count;
    party = FIRST;
    covey_status status = what->attempt();
    release_down_to(prepared);
    return status;
}

static void attempt_again(const scenario *what)
{
    ledger->armed = false;
    limits_lift();
    for (int retries = 1; attempt(what) != COVEY_OK; retries++) {
        if (retries == MOST_RETRIES)
            finding(&(call_stack){0}, "it still fails after the shortage");
        usleep(FIRST_PAUSE_MICROSECONDS << retries);
    }
}

static void *run_on_thread(void *arg)
{
    const scenario *what = arg;
    if (what->prepare && what->prepare() != COVEY_OK)
        finding(NULL, "it cannot be prepared");
    ledger->armed = true;
    if (ledger->victim == FIRST)
        limits_impose();
    sem_post(&imposed);
    covey_status status = attempt(what);
    sem_post(&attempted);
    if (status != COVEY_OK && ledger->lacking >= SHORT_OF_DESCRIPTORS)
        ledger->reached = true;
    if (status != COVEY_OK && !ledger->reached)
        finding(&(call_stack){0}, "it fails with nothing refused");
    if (ledger->reached && !ledger->lasts)
        attempt_again(what);
    release_down_to(0);
    ledger->armed = false;
    return NULL;
}

/* Whoever dials a listener that has no descriptor waits for it, and must go on once it has one. */
static void descriptors_relieve(void)
{
    struct timespec until;
    (void)sem_wait(&imposed);
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec += RELIEF_SECONDS;
    if (sem_clockwait(&attempted, CLOCK_MONOTONIC, &until) != 0) {
        ledger->reached = true;
        limits_lift();
    }
}

void scenario_run(const scenario *what)
{
    process_watch();
    EXPECT(sem_init(&imposed, 0, 0) == 0 && sem_init(&attempted, 0, 0) == 0);
    pthread_t thread; /* whose end frees what Covey keeps for a thread */
    EXPECT(pthread_create(&thread, NULL, run_on_thread, (void *)what) == 0);
    if (ledger->lacking == SHORT_OF_DESCRIPTORS)
        descriptors_relieve();
    pthread_join(thread, NULL);
    process_audit();
}
