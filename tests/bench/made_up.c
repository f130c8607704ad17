/* `covey bench` with workloads whose figures are known, for the harness's tests. */
#include "bench/bench.h"

#include <signal.h>

BENCH_WORKLOAD(known, "ns", "A huge warm-up, then five figures in no order")
{
    static const double figures[] = {1e9, 5, 1, 900, 2, 3};
    for (size_t repeat = 0; bench_next(run); repeat++) {
        bench_record(run, figures[repeat % 6]);
        bench_record_extra(run, "double", 2 * figures[repeat % 6], "B");
        for (int time = 0; time <= 100; time++)
            bench_latency(run, repeat ? time : 5000);
    }
    return COVEY_OK;
}

BENCH_WORKLOAD(absent, "ns", "Cannot run")
{
    (void)run;
    return covey_fail(COVEY_UNAVAILABLE, "no abacus here");
}

BENCH_EXTRA_WORKLOAD(crashing, "ns", "Dies")
{
    (void)run;
    return raise(SIGKILL);
}

BENCH_PEER(failing)
{
    (void)parent;
    return covey_fail(COVEY_CORRUPT, "a wrong byte");
}

BENCH_EXTRA_WORKLOAD(wrong, "ns", "Has a figure, but its peer fails")
{
    bench_peer peer;
    bench_record(run, 1);
    COVEY_TRY(bench_peer_start("failing", &peer));
    return bench_peer_finish(&peer);
}

int main(int argc, char **argv)
{
    return bench_main(argc - 1, argv + 1);
}
