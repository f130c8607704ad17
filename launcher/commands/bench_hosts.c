/* `covey bench` with a host option: the workload `hosts`, as the controller of a launched job. */
#include "base/status.h"
#include "bench/actors/stage.h"
#include "launcher/commands/probe.h"
#include "launcher/launch/launch.h"
#include "launcher/support/cli.h"

#define WRITE_BYTES (256 << 20)

static const char help[] =
    "Usage: covey bench HOST-OPTION... [--json] [--quick] [--repeats N]\n"
    "\n"
    "Measures calls, and writes on each backend that both have, from the first host to the "
    "second.\n"
    "`covey bench --help` describes the other options, and the workloads for one machine.\n";

static covey_status path_time(covey_ctx *ctx, covey_mesh *probes, probe_plan plan, double *time)
{
    COVEY_AUTO covey_future *trial = probe_path(ctx, probes, 0, 1, &plan);
    covey_wait(trial);
    const Wire__Probed *result = COVEY_REPLY(trial, 0, Wire__Probed, wire__probed);
    if (!result)
        return fail(COVEY_FAILED, "%s: %s", plan.backend ? plan.backend : "calls", covey_error());
    *time = (double)result->time;
    return COVEY_OK;
}

static covey_status measure(bench *run, covey_ctx *ctx)
{
    if (covey_mesh_size(covey_hosts(ctx)) != 2)
        return fail(COVEY_UNAVAILABLE, "it needs two hosts: covey bench --hosts A,B");
    covey_mesh *probes;
    COVEY_TRY(probes_spawn(ctx, "probes=1", &probes));
    COVEY_AUTO covey_future *examined = probes_examine(ctx, probes);
    COVEY_TRY(covey_wait(examined));
    bool rdma = true, gpu = true;
    for (size_t host = 0; host < 2; host++) {
        const Wire__Findings *found = COVEY_REPLY(examined, host, Wire__Findings, wire__findings);
        rdma &= found && found->has_rdma;
        gpu &= found && found->gpus;
    }
    uint64_t bytes = bench_scale(run, WRITE_BYTES);
    const struct {
        const char *name;
        bool possible;
        probe_plan plan;
    } writes[] = {
        {"write_tcp", true, {"tcp", COVEY_HOST, bytes, 4}},
        {"write_verbs", rdma, {"verbs", COVEY_HOST, bytes, 4}},
        {"gpu_write_verbs", rdma && gpu, {"verbs", COVEY_GPU(0), bytes, 4}},
    };
    while (bench_next(run)) {
        double time;
        COVEY_TRY(path_time(ctx, probes, (probe_plan){.repeats = bench_scale(run, 10000)}, &time));
        bench_record(run, time);
        for (size_t i = 0; i < sizeof writes / sizeof *writes; i++) {
            if (!writes[i].possible)
                continue;
            COVEY_TRY(path_time(ctx, probes, writes[i].plan, &time));
            bench_record_extra(run, writes[i].name, (double)bytes / time, "GB/s");
        }
    }
    return COVEY_OK;
}

BENCH_EXTRA_WORKLOAD(hosts, "ns", "a call, and 256 MiB writes, between two --hosts")
{
    return with_runtime(run, true, measure);
}

enum {
    OPTION_JSON = OPTION_OWN,
    OPTION_QUICK,
    OPTION_REPEATS,
};

typedef struct {
    const char *json, *quick, *repeats;
} passed_on;

static covey_status take_option(void *arg, int option, const char *value)
{
    passed_on *own = arg;
    if (option == OPTION_JSON)
        own->json = "--json";
    else if (option == OPTION_QUICK)
        own->quick = "--quick";
    else
        own->repeats = value;
    return COVEY_OK;
}

int bench_hosts_main(int argc, char **argv)
{
    bool across_hosts = false;
    for (int i = 1; i < argc; i++)
        across_hosts |= is_host_option(argv[i]);
    if (!across_hosts)
        return bench_main(argc, argv);

    static const struct option own_options[] = {
        {"json", no_argument, NULL, OPTION_JSON},
        {"quick", no_argument, NULL, OPTION_QUICK},
        {"repeats", required_argument, NULL, OPTION_REPEATS},
        {0}};
    passed_on own = {0};
    launch_options options;
    int result = launch_options_parse(
        &(launch_syntax){.help = help, .own = own_options, .take = take_option, .arg = &own}, argc,
        argv, &options);
    if (result != KEEP_GOING)
        return result;
    const char *given[] = {own.json, own.quick, own.repeats ? "--repeats" : NULL, own.repeats};
    const char *words[8] = {"bench", "hosts"};
    for (size_t i = 0, used = 2; i < sizeof given / sizeof *given; i++) {
        if (given[i])
            words[used++] = given[i];
    }
    result = optind < argc
                 ? usage_error(argv[0], "the workload '%s' is for one machine", argv[optind])
                 : launch_self(&options, words, argv + argc);
    launch_options_clear(&options);
    return result;
}
