#include "actors/agent/placement.h"

#include "tests/launcher/jobs.h"

static void put(const placement_host *host, const char *name, const char *text)
{
    const char *path = test_format("%s/%s", host->root, name);
    assert_exits(program_start(ARGS("install", "-D", "/dev/null", path)), 0);
    test_write_file(path, text, strlen(text));
}

/* Two nodes of two cores of two threads, a node of memory alone, and four GPUs. */
static placement_host two_sockets(void)
{
    placement_host host = {.root = test_directory()};
    put(&host, "sys/devices/system/node/online", "0-2\n");
    put(&host, "sys/devices/system/node/has_memory", "0-2\n");
    put(&host, "sys/devices/system/node/node0/cpulist", "0-1,4-5\n");
    put(&host, "sys/devices/system/node/node1/cpulist", "2-3,6-7\n");
    for (int cpu = 0; cpu < 8; cpu++) {
        CPU_SET(cpu, &host.cpus);
        put(&host, test_format("sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu),
            test_format("%d,%d\n", cpu % 4, cpu % 4 + 4));
    }
    const char *devices[] = {"nvidia0", "nvidia1", "nvidia4", "nvidia5", "nvidiactl", "nvidia-uvm"};
    for (size_t i = 0; i < 6; i++)
        put(&host, test_format("dev/%s", devices[i]), "");
    return host;
}

/* As "GPU_ENV|CPUS|NODE". */
static const char *planned(const placement_host *host, Wire__StartProcs request, uint32_t rank)
{
    proc_placement plan;
    assert_ok(placement_plan_on(host, &request, rank, &plan));
    const char *cpus = "";
    for (int cpu = 0; plan.has_cpus && cpu < CPU_SETSIZE; cpu++)
        cpus = CPU_ISSET(cpu, &plan.cpus) ? test_format("%s%d", cpus, cpu) : cpus;
    return test_format("%s|%s|%d", plan.gpu_env, cpus, plan.numa_node);
}

#define REQUEST(...) ((Wire__StartProcs){__VA_ARGS__})

Test(placement, shares_out_the_gpus_that_the_agent_sees)
{
    placement_host host = two_sockets();
    proc_placement plan;
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 2), 1), "||-1");
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 2, .gpus = 2), 1),
                     "CUDA_VISIBLE_DEVICES=2,3||-1");
    assert_fails(placement_plan_on(&host, &REQUEST(.per_host = 5, .gpus = 1), 0, &plan),
                 COVEY_UNAVAILABLE, "this host has 4");
    host.visible_gpus = "3, GPU-8f2a,-1,0";
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 2, .gpus = 1), 1),
                     "CUDA_VISIBLE_DEVICES=GPU-8f2a||-1");
    assert_fails(placement_plan_on(&host, &REQUEST(.per_host = 3, .gpus = 1), 0, &plan),
                 COVEY_UNAVAILABLE, "CUDA_VISIBLE_DEVICES lists 2");
}

Test(placement, gives_whole_cores_and_keeps_to_nodes)
{
    placement_host host = two_sockets();
    proc_placement plan;
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 4, .cpus = 2), 1), "|15|-1");
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 4, .numa = true), 1), "|0145|0");
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 4, .numa = true, .cpus = 2), 3), "|37|1");
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 1, .numa = true), 0), "|0145|0");
    CPU_CLR(7, &host.cpus);
    assert_fails(
        placement_plan_on(&host, &REQUEST(.per_host = 4, .numa = true, .cpus = 2), 0, &plan),
        COVEY_UNAVAILABLE, "may use 3 on NUMA node 1");
    assert_fails(placement_plan_on(&host, &REQUEST(.per_host = 8, .cpus = 1), 0, &plan),
                 COVEY_UNAVAILABLE, "may use 7 on this host");
}

Test(placement, leaves_out_a_gpu_that_the_job_may_not_open)
{
    placement_host host = two_sockets();
    proc_placement plan;
    /* A mode would not stop root, as a device cgroup does. */
    cr_assert_eq(symlink("denied", test_format("%s/dev/nvidia6", host.root)), 0);
    assert_fails(placement_plan_on(&host, &REQUEST(.per_host = 5, .gpus = 1), 0, &plan),
                 COVEY_UNAVAILABLE, "this host has 4");
}

Test(placement, pins_to_no_cores_that_other_containers_share)
{
    placement_host host = two_sockets();
    proc_placement plan;
    put(&host, "proc/self/cgroup", "0::/\n");
    put(&host, "sys/fs/cgroup/cpu.max", "400000 100000\n");
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 2, .cpus = 2), 1), "|01234567|-1");
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 2, .cpus = 2, .numa = true), 1), "|2367|1");
    assert_ok(placement_plan_on(&host, &REQUEST(.per_host = 2, .cpus = 2), 0, &plan));
    cr_assert_str_eq(plan.threads_env, "OMP_NUM_THREADS=2");
    char *chosen = "OMP_NUM_THREADS=7";
    assert_ok(placement_plan_on(
        &host, &REQUEST(.per_host = 2, .cpus = 2, .n_env = 1, .env = &chosen), 0, &plan));
    cr_assert_str_empty(plan.threads_env);
    assert_fails(placement_plan_on(&host, &REQUEST(.per_host = 3, .cpus = 2), 0, &plan),
                 COVEY_UNAVAILABLE, "CPU quota allows 4");
    put(&host, "sys/fs/cgroup/cpu.max", "800000 100000\n"); /* the CPUs are the job's alone */
    cr_assert_str_eq(planned(&host, REQUEST(.per_host = 4, .cpus = 2), 1), "|15|-1");
}
