/* Which of a host's GPUs, CPUs and NUMA nodes a proc gets. */
#pragma once

#include "wire/job.pb-c.h"

#include <covey/status.h>
#include <sched.h>

typedef struct {
    char gpu_env[1024];   /* "CUDA_VISIBLE_DEVICES=...", or empty */
    char threads_env[32]; /* "OMP_NUM_THREADS=N" if nothing else bounds its threads, or empty */
    bool has_cpus;
    cpu_set_t cpus;
    int numa_node; /* to take memory from; -1 for any */
} proc_placement;

/*
 * Shares out what this process itself may use among the recipe's `per_host` procs. If that is too
 * little, it fails for every rank alike. It reads sysfs, and does not load CUDA.
 */
covey_status placement_plan(const Wire__StartProcs *recipe, uint32_t local_rank,
                            proc_placement *plan);

/* How many GPUs placement_plan() has to share out. */
uint32_t placement_gpu_count(void);

typedef struct {
    const char *root;         /* what /sys and /dev are under: "" but in tests */
    const char *visible_gpus; /* CUDA_VISIBLE_DEVICES, or NULL */
    cpu_set_t cpus;
} placement_host;

/* The same for a host that is described. */
covey_status placement_plan_on(const placement_host *host, const Wire__StartProcs *recipe,
                               uint32_t local_rank, proc_placement *plan);
