#include "tests/chaos/director/steady.h"

#include "tests/chaos/board.h"

#include <err.h>
#include <pthread.h>
#include <sched.h>

#define STEP COVEY_MILLISECONDS(10)
#define MOST_WITNESSES 8
#define SECONDS_KEPT 256

static _Atomic int64_t steps[MOST_WITNESSES];
static size_t witnesses;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    int64_t second, count;
    covey_duration longest, total;
} stalls[SECONDS_KEPT];

void stall_note(covey_duration length)
{
    int64_t second = time_now() / COVEY_SECONDS(1);
    size_t slot = (size_t)second % SECONDS_KEPT;
    pthread_mutex_lock(&lock);
    if (stalls[slot].second != second)
        stalls[slot] = (typeof(*stalls)){.second = second};
    if (stalls[slot].longest < length)
        stalls[slot].longest = length;
    stalls[slot].total += length > 0 ? length : 0;
    stalls[slot].count++;
    pthread_mutex_unlock(&lock);
}

stall_report stalls_lately(covey_duration span)
{
    int64_t now = time_now() / COVEY_SECONDS(1), first = now - span / COVEY_SECONDS(1);
    stall_report worst = {0};
    pthread_mutex_lock(&lock);
    for (size_t slot = 0; slot < SECONDS_KEPT; slot++) {
        if (!stalls[slot].count || stalls[slot].second < first)
            continue;
        covey_duration usual = stalls[slot].total / stalls[slot].count;
        if (stalls[slot].longest > worst.longest)
            worst.longest = stalls[slot].longest;
        if (stalls[slot].second < now && usual > worst.usual)
            worst.usual = usual;
    }
    pthread_mutex_unlock(&lock);
    return worst;
}

static void *witness_run(void *own_steps)
{
    for (int64_t before = time_now();;) {
        time_pass(STEP);
        int64_t now = time_now();
        stall_note(now - before - STEP);
        before = now;
        ++*(_Atomic int64_t *)own_steps;
    }
    return NULL;
}

void steady_start(void)
{
    cpu_set_t allowed, one;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        err(2, "cannot list the CPUs");
    for (int cpu = 0; cpu < CPU_SETSIZE && witnesses < MOST_WITNESSES; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        pthread_t thread;
        if (pthread_create(&thread, NULL, witness_run, &steps[witnesses++]) != 0 ||
            pthread_setaffinity_np(thread, sizeof one, &one) != 0)
            errx(2, "cannot start a thread on CPU %d", cpu);
    }
}

int64_t steady_now(void)
{
    int64_t least = steps[0];
    for (size_t i = 1; i < witnesses; i++)
        least = steps[i] < least ? steps[i] : least;
    return least * STEP;
}
