/* Jobs across node1 to node3 of scripts/with-cluster. These tests run one at a time. */
#include "base/clock.h"
#include "launcher/support/session.h"
#include "tests/launcher/jobs.h"

#include <stdio.h>

#define THREE "--hosts=node[1-3]"

static const char *const starters[][2] = {
    {THREE, "-xSTARTER=ssh"}, {"--slurm", "-N3"}, {"--mpi", THREE}};

#define FOR_EACH_STARTER(each)                                                                     \
    for (const char *const(*each)[2] = starters; each < starters + 3; each++)
#define HOSTS(each) (*(each))[0], (*(each))[1]

TestSuite(cluster, .init = cluster_require);

static uint64_t bytes_received(const char *node)
{
    return strtoull(
        output_of(ARGS("cluster-exec", node, "cat", "/sys/class/net/eth0/statistics/rx_bytes")),
        NULL, 10);
}

/* Whichever hosts the generators are on, a whole model must have arrived at one of them. */
static void assert_weight_sync(const char *const *argv)
{
    const char *nodes[] = {"node1", "node2", "node3"};
    uint64_t crossed = 0;
    for (size_t i = 0; i < 3; i++)
        crossed -= bytes_received(nodes[i]);
    const char *out = output_of(argv);
    for (size_t i = 0; i < 3; i++)
        crossed += bytes_received(nodes[i]);
    assert_contains(out, "tcp");
    cr_assert_gt(crossed, 10 << 20, "only %lu bytes crossed the network: %s",
                 (unsigned long)crossed, out);
}

#define SYNC WEIGHT_SYNC, "--trainers", "3", "--generators", "3", "--steps", "2"

Test(cluster, weight_sync_runs_by_ssh_slurm_and_mpirun)
{
    FOR_EACH_STARTER (each)
        assert_weight_sync(ARGS(COVEY, "run", HOSTS(each), SYNC));
    assert_weight_sync(ARGS("salloc", "-N3", "-n6", COVEY, "run", "--slurm", SYNC));
    assert_eventually(nothing_remains());
}

/* The agents start late, as pods may. */
Test(cluster, weight_sync_runs_on_agents_started_apart)
{
    setenv("COVEY_SECRET_FILE", test_secret_file("the secret of three daemons"), true);
    test_program *daemons[3];
    for (int i = 0; i < 3; i++)
        daemons[i] = program_start(ARGS("cluster-exec", test_format("node%d", i + 1), "sh", "-c",
                                        "sleep 0.3; exec \"$0\" agent --once", COVEY));
    assert_weight_sync(ARGS(COVEY, "run", "--agents", "node[1-3]", SYNC));
    for (int i = 0; i < 3; i++)
        assert_exits(daemons[i], 0);
}

/* Debian gives a machine's own name a loopback address too. */
Test(cluster, an_agent_reached_over_loopback_is_reached_by_other_hosts)
{
    setenv("COVEY_SECRET_FILE", test_secret_file("the secret of two daemons"), true);
    test_program *here = program_start(ARGS(COVEY, "agent", "--once"));
    test_program *there = program_start(ARGS("cluster-exec", "node2", COVEY, "agent", "--once"));
    assert_contains(
        output_of(ARGS(COVEY, "exec", "--agents", "127.0.1.1,node2", "printenv", "MASTER_ADDR")),
        "[1] 10.77.0.254\n");
    assert_exits(here, 0);
    assert_exits(there, 0);
}

Test(cluster, arguments_reach_remote_ranks_unchanged)
{
    const char *hostfile = test_format("%s/host file", test_directory());
    const char lines[] = "node2 slots=2\r\n# node3\r\nroot@node1:4\r\n";
    test_write_file(hostfile, lines, strlen(lines));
    const char *odd = "a b'c\"d $HOME `id` ; \\ * \xff\xc3\xa9 --hosts";
    const char *out = output_of(ARGS(
        COVEY, "exec", "--hostfile", hostfile, "-x", test_format("ODD=%s", odd), "sh", "-c",
        "printf '%s<%s><%s><%s><%s>' $(hostname) \"$ODD\" \"$@\"", "sh", odd, "", "two\nlines"));
    assert_contains(out, test_format("[0] node2<%s><%s><><two\n", odd, odd));
    assert_contains(out, test_format("[1] node1<%s><%s><><two\n", odd, odd));
}

Test(cluster, a_host_that_fails_to_start_is_named_with_its_stderr)
{
    const char *wrapper = test_format("%s/it's covey", test_directory());
    const char *script =
        test_format("#!/bin/sh\n[ $(hostname) != node2 ] || { echo disk on fire >&2; "
                    "exit 3; }\nexec '%s' \"$@\"\n",
                    COVEY);
    test_write_file(wrapper, script, strlen(script));
    output_of(ARGS("chmod", "+x", wrapper));
    setenv("COVEY_REMOTE_PATH", wrapper, true);
    FOR_EACH_STARTER (each) {
        test_program *job = program_start(ARGS(COVEY, "run", HOSTS(each), SUBJECT, "once", "1"));
        assert_exits(job, 1);
        assert_contains(job->err, "cannot start an agent on node2");
        assert_contains(job->err, "disk on fire");
        assert_eventually(nothing_remains());
    }
}

Test(cluster, sigkill_of_any_process_leaves_nothing_behind)
{
    FOR_EACH_STARTER (each) {
        for (size_t victim = 0; victim < 4; victim++) {
            test_program *job =
                program_start(ARGS(COVEY, "run", HOSTS(each), SUBJECT, "hold", "2"));
            rank_pids rank = await_rank(job, 3);
            pid_t victims[] = {job->pid, (pid_t)await_number(job, "controller "), rank.agent,
                               rank.proc};
            kill(victims[victim], SIGKILL);
            cr_assert_neq(program_wait(job), 0);
            assert_eventually(nothing_remains());
        }
    }
    assert_eventually(!*output_of(ARGS("squeue", "--noheader")));
}

Test(cluster, the_secret_is_on_no_command_line_and_in_no_environment)
{
    const char *secret = "only-the-file-and-the-pipes-know-this";
    test_program *job = program_start(
        ARGS(COVEY, "run", THREE, "--secret-file", test_secret_file(secret), SUBJECT, "hold", "1"));
    pid_t agent = await_rank(job, 0).agent;
    cr_assert_null(strstr(output_of(ARGS("ps", "axeww")), secret));
    const char *word =
        strrchr(output_of(ARGS("ps", "-ww", "-o", "args=", test_format("%d", agent))), ' ');
    arena memory = {0};
    Wire__AgentStart *start;
    assert_ok(
        agent_start_decode(test_format("%.*s", (int)strlen(word) - 2, word + 1), &memory, &start));
    cr_assert_eq(wire__agent_start__get_packed_size(start), 4 + PUBLIC_KEY_BYTES, "%s", word);
    arena_clear(&memory);
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
}

static void cut_off(const char *const *argv, const char *stop, covey_duration lease)
{
    test_program *job = program_start(argv);
    await_round(job, 3);
    rank_pids cut = await_rank(job, 1);
    output_of(ARGS("cluster-cut", "node2"));
    int64_t since = clock_now();
    program_await(job, "lost 1: ");
    covey_duration reported = clock_now() - since;
    assert_eventually(!process_alive(cut.proc) && !process_alive(cut.agent));
    covey_duration ended = clock_now() - since;
    await_round(job, 2);
    pump_finish(job, stop, 2);
    printf("%s: reported after %.1f s, ended after %.1f s, launcher gone after %.1f s\n", argv[2],
           clock_seconds(reported), clock_seconds(ended), clock_seconds(clock_now() - since));
    covey_duration silence = lease + lease / 10; /* what COVEY_LEASE allows between hosts */
    cr_assert_leq(reported, silence + COVEY_SECONDS(2));
    assert_whole_output(job, 0);
    assert_whole_output(job, 2);
    assert_eventually(nothing_remains());
    output_of(ARGS("cluster-heal", "node2"));
    unlink(stop);
}

Test(cluster, a_host_cut_off_is_reported_within_the_default_lease)
{
    const char *stop = test_format("%s/stop", test_directory());
    cut_off(ARGS(COVEY, "run", THREE, SUBJECT, "pump", "1", stop), stop, COVEY_SECONDS(10));
}

/* Slurm is last: it needs a while to get over the cut. */
Test(cluster, with_mpirun_and_srun_the_rest_outlive_a_host_cut_off)
{
    const char *stop = test_format("%s/stop", test_directory());
    setenv("COVEY_LEASE", "2s", true);
    cut_off(ARGS(COVEY, "run", "--mpi", THREE, SUBJECT, "pump", "1", stop), stop, COVEY_SECONDS(2));
    cut_off(ARGS(COVEY, "run", "--slurm", "-N3", SUBJECT, "pump", "1", stop), stop,
            COVEY_SECONDS(2));
}

/* Long enough that TCP's own retries would come only after the lease. */
Test(cluster, a_cut_shorter_than_the_lease_loses_and_repeats_nothing)
{
    const char *stop = test_format("%s/stop", test_directory());
    test_program *job =
        program_start(ARGS(COVEY, "run", THREE, "-xSUBJECT_WRITES=1", SUBJECT, "pump", "1", stop));
    await_round(job, 3);
    output_of(ARGS("cluster-cut", "node2"));
    sleep(7);
    output_of(ARGS("cluster-heal", "node2"));
    await_round(job, 3);
    pump_finish(job, stop, 3);
    cr_assert(!strstr(job->out, "lost") && !strstr(job->out, "failed"), "%s", job->out);
    for (size_t rank = 0; rank < 3; rank++)
        assert_whole_output(job, rank);
}

/* The controller here is no Covey program, so it never holds the agents. */
Test(cluster, an_agent_that_no_controller_holds_ends_when_cut_off)
{
    setenv("COVEY_LEASE", "1s", true);
    test_program *job = program_start(
        ARGS(COVEY, "run", "--hosts", "node2", "sh", "-c", "echo started; exec sleep 600"));
    program_await(job, "started");
    pid_t agent =
        (pid_t)strtol(output_of(ARGS("pgrep", "-f", "^" COVEY " internal agent ")), NULL, 10);
    output_of(ARGS("cluster-cut", "node2"));
    assert_eventually(!process_alive(agent));
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    assert_eventually(nothing_remains());
    output_of(ARGS("cluster-heal", "node2"));
}

Test(cluster, ipv6_works)
{
    output_of(ARGS("ip", "address", "replace", "fd77::fe/64", "dev", "br0", "nodad"));
    for (int i = 1; i <= 2; i++)
        output_of(ARGS("ip", "-n", test_format("node%d", i), "address", "replace",
                       test_format("fd77::%d/64", i), "dev", "eth0", "nodad"));
    assert_contains(output_of(ARGS(COVEY, "run", "--hosts", "fd77::1,[fd77::2]",
                                   "-xSUBJECT_WRITES=1", SUBJECT, "once", "1")),
                    "round 0: 2 well");
    assert_contains(output_of(ARGS(COVEY, "exec", "--hosts", "fd77::2", "printenv", "MASTER_ADDR")),
                    "[0] fd77::2\n");
}

Test(cluster, doctor_finds_that_required_direct_transfers_have_no_way)
{
    test_program *doctor = program_run(ARGS(COVEY, "doctor", "--bytes=64KiB", "--hosts",
                                            "node1,node2", "-xCOVEY_DIRECT=required"));
    assert_exits(doctor, 1);
    assert_contains(doctor->out, "FAULT    node1 to node2, default: ");
    assert_contains(doctor->out, "Remedy: unset COVEY_DIRECT");
}

Test(cluster, doctor_and_bench_cross_the_network)
{
    const char *report = output_of(ARGS(COVEY, "doctor", THREE));
    assert_contains(report, "ok       node1 to node3, tcp: ");
    assert_contains(report, "a round trip, encrypted\n");
    assert_contains(report, "direct, encrypted\n");
    assert_contains(report, "faults: 0");
    assert_contains(output_of(ARGS(COVEY, "bench", "--hosts", "head,node2", "--quick", "--json")),
                    "\"hosts_write_tcp\"");

    /* Only the hosts' own path is broken: the launcher still reaches both. */
    output_of(ARGS("ip", "-n", "node1", "route", "add", "prohibit", "10.77.0.2"));
    test_program *doctor =
        program_run(ARGS("env", "COVEY_LEASE=2s", COVEY, "doctor", "--hosts", "node1,node2"));
    output_of(ARGS("ip", "-n", "node1", "route", "delete", "prohibit", "10.77.0.2"));
    assert_exits(doctor, 1);
    assert_contains(doctor->out, "FAULT    node1 to node2, calls: ");
    assert_contains(doctor->out, "Remedy: let these hosts reach");
}
