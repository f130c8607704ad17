/* What the harness's own files share. */
#pragma once

#include "bench/bench.h"

typedef struct {
    unsigned repeats;
    bool quick, json;
} bench_settings;

/* Runs a workload in this process and prints its figures. */
covey_status bench_run(const bench_workload *workload, const bench_settings *settings);

/* Runs the entry named by argv[0], and returns the exit status. */
int bench_run_entry(int argc, char **argv);
