/*
 * The harness behind `covey bench`. A workload sets up, measures in a loop and tears down:
 *
 *     BENCH_WORKLOAD(write_shm, "GB/s", "256 MiB into Covey-allocated memory")
 *     {
 *         ...
 *         while (bench_next(run)) {
 *             int64_t start = clock_now();
 *             COVEY_TRY(...);
 *             bench_record(run, bench_gbps(bytes, start));
 *         }
 *         ... check the result ...
 *         return COVEY_OK;
 *     }
 *
 * Each workload has a process to itself. One that cannot run here returns COVEY_UNAVAILABLE, with
 * the reason in covey_error(). The functions that take `run` are for one thread at a time.
 */
#pragma once

#include "base/clock.h"

#include <covey/status.h>
#include <sys/types.h>

/* `covey bench`; argv[0] is "bench". Returns the exit status. */
int bench_main(int argc, char **argv);

/* ---- Workloads ---- */

typedef struct bench bench;

typedef struct bench_workload {
    const char *name, *unit, *what;
    covey_status (*function)(bench *run);
    bool on_request;
    struct bench_workload *next;
} bench_workload;

void bench_add_workload(bench_workload *workload);

/* Defines and registers a workload. The body follows, and has `bench *run`. */
#define BENCH_WORKLOAD(name, unit, what) BENCH_DEFINE(name, unit, what, false)

/* The same for a long or special one, which runs only by name or with --all. */
#define BENCH_EXTRA_WORKLOAD(name, unit, what) BENCH_DEFINE(name, unit, what, true)

#define BENCH_DEFINE(name, unit, what, on_request)                                                 \
    static covey_status workload_##name(bench *run);                                               \
    __attribute__((constructor)) static void add_workload_##name(void)                             \
    {                                                                                              \
        static bench_workload workload = {#name, unit, what, workload_##name, on_request, NULL};   \
        bench_add_workload(&workload);                                                             \
    }                                                                                              \
    static covey_status workload_##name(bench *run)

/* Whether to do another repeat. The first is a warm-up, whose figures are thrown away. */
bool bench_next(bench *run);

/* This repeat's figure; the median is reported. What can be measured only once needs no loop. */
void bench_record(bench *run, double value);

/* A further figure, whose median is reported as WORKLOAD_`suffix`. The texts must be static. */
void bench_record_extra(bench *run, const char *suffix, double value, const char *unit);

/* One operation's time. Those of all repeats give WORKLOAD_p50 and WORKLOAD_p99, in ns. */
void bench_latency(bench *run, covey_duration time);

/* A count or size: `usual`, or 1/64 of it (at least 1) under --quick, which only tests the code. */
uint64_t bench_scale(const bench *run, uint64_t usual);

static inline double bench_gbps(uint64_t bytes, int64_t start)
{
    return (double)bytes / (double)(clock_now() - start);
}

static inline double bench_ns_each(uint64_t count, int64_t start)
{
    return (double)(clock_now() - start) / (double)count;
}

/* ---- Other processes: this executable, run again ---- */

typedef struct bench_entry {
    const char *name;
    int (*function)(int argc, char **argv);
    char *command[5];
    struct bench_entry *next;
} bench_entry;

void bench_add_entry(bench_entry *entry);

/* Defines another `main` for this executable, such as a mesh's proc. The body has argc and argv. */
#define BENCH_ENTRY(entry_name)                                                                    \
    static int entry_##entry_name(int argc, char **argv);                                          \
    __attribute__((constructor)) static void add_entry_##entry_name(void)                          \
    {                                                                                              \
        static bench_entry entry = {.name = #entry_name, .function = entry_##entry_name};          \
        bench_add_entry(&entry);                                                                   \
    }                                                                                              \
    static int entry_##entry_name(__attribute__((unused)) int argc,                                \
                                  __attribute__((unused)) char **argv)

/*
 * The argument list that runs an entry or peer: static and NULL-terminated; NULL for an unknown
 * name. Arguments added to a copy reach the entry from argv[1] on.
 */
char *const *bench_command(const char *entry_name);

/* One end of the socket between a workload and its peer, and the process at the other end. */
typedef struct {
    pid_t pid;
    int socket;
} bench_peer;

int bench_peer_main(covey_status (*function)(bench_peer *parent));

/* Defines a peer. The body has `bench_peer *parent` and returns a status; a failure is printed. */
#define BENCH_PEER(name)                                                                           \
    static covey_status peer_##name(bench_peer *parent);                                           \
    BENCH_ENTRY(name)                                                                              \
    {                                                                                              \
        return bench_peer_main(peer_##name);                                                       \
    }                                                                                              \
    static covey_status peer_##name(bench_peer *parent)

/* Starts the peer `name`, which is killed when the calling thread ends. */
covey_status bench_peer_start(const char *name, bench_peer *peer);

/* Closes the socket and waits for the peer to exit. Fails if the peer did. */
covey_status bench_peer_finish(bench_peer *peer);

/* Exactly `size` bytes. COVEY_PEER_LOST if the other end has closed. */
covey_status bench_send(bench_peer *peer, const void *bytes, size_t size);
covey_status bench_receive(bench_peer *peer, void *bytes, size_t size);
