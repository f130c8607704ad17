/* torchrun's flags to `covey exec`. tests/torchrun compares the two commands, with PyTorch. */
#include "tests/launcher/jobs.h"

#include "base/thread.h"

#include <glob.h>
#include <sys/stat.h>

#define TWO_HOSTS "--hosts", "127.0.0.1,127.0.0.2"
#define THREE_HOSTS "--hosts", "127.0.0.[1-3]"
#define EXEC(...) ARGS(COVEY, "exec", __VA_ARGS__)

#define PLACE "echo $RANK/$WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR"

static void enter_own_directory(void)
{
    jobs_isolate();
    assert_true(chdir(test_directory()) == 0);
}

TestSuite(torchrun, .init = enter_own_directory);

static void script_write(const char *path, const char *text, mode_t mode)
{
    test_write_file(path, text, strlen(text));
    assert_true(chmod(path, mode) == 0);
}

/* The contents of the one file that matches, or NULL if none does. */
static const char *only_file(const char *pattern)
{
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0)
        return NULL;
    cr_assert_eq(found.gl_pathc, 1);
    const char *text = test_read_file(found.gl_pathv[0], NULL);
    globfree(&found);
    return text;
}

Test(torchrun, takes_both_spellings_and_variables_which_flags_override)
{
    const char *script = "echo $WORLD_SIZE $ROLE_NAME $TORCHELASTIC_RUN_ID "
                         "$TORCHELASTIC_MAX_RESTARTS $MASTER_PORT $COVEY_STOP_TIMEOUT";
    assert_contains(
        output_of(ARGS("env", "PET_NPROC_PER_NODE=bad", "PET_MAX_RESTARTS=4", "PET_NO_PYTHON=1",
                       COVEY, "exec", "--nproc_per_node=2", "--role", "a \"b\"", "--rdzv_id", "7",
                       "--rdzv-endpoint", "localhost:1234", "--rdzv-conf", "timeout=9",
                       "--monitor-interval", ".5", "--start_method", "fork", "--signals-to-handle",
                       "SIGTERM,SIGUSR1", "--shutdown-timeout", "90", "sh", "-c", script)),
        "[1] 2 a \"b\" 7 4 1234 90s\n");
}

Test(torchrun, gives_scripts_and_modules_to_python)
{
    assert_true(mkdir("bin", 0700) == 0);
    script_write("bin/python3", "#!/bin/sh\necho python \"$@\"", 0700);
    script_write("plain.py", "", 0600);
    script_write("plain", "", 0600);
    script_write("own.py", "#!/bin/sh\necho itself", 0700);
    setenv("PATH", test_format("bin:%s", getenv("PATH")), true);
    cr_assert_str_eq(output_of(EXEC("plain.py", "--tee", "-m")),
                     "[0] python -u plain.py --tee -m\n");
    cr_assert_str_eq(output_of(EXEC("-m", "a.b", "-x")), "[0] python -u -m a.b -x\n");
    cr_assert_str_eq(output_of(EXEC("--standalone", "plain")), "[0] python -u plain\n");
    cr_assert_str_eq(output_of(EXEC("--standalone", "./own.py")), "[0] python -u ./own.py\n");
    cr_assert_str_eq(output_of(EXEC("--run-path", "./own.py")), "[0] python -u ./own.py\n");
    cr_assert_str_eq(output_of(EXEC("--", "./own.py")), "[0] itself\n");
    cr_assert_str_eq(output_of(EXEC("--no-python", "./own.py")), "[0] itself\n");
    setenv("PYTHON_EXEC", "printf", true);
    cr_assert_str_eq(output_of(EXEC("plain.py")), "[0] -u\n");
}

Test(torchrun, counts_the_hosts_gpus_or_cpus)
{
    setenv("CUDA_VISIBLE_DEVICES", "4,5,6", true);
    assert_contains(output_of(EXEC("--nproc-per-node", "gpu", "printenv", "WORLD_SIZE")), "[2] 3");
    assert_contains(output_of(EXEC("--nproc-per-node", "auto", "--virtual-local-rank", "sh", "-c",
                                   "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES")),
                    "[2] 0 6\n");
    setenv("CUDA_VISIBLE_DEVICES", "", true);
    cr_assert_eq(count_of(output_of(EXEC("--nproc-per-node", "auto", "echo")), "\n"),
                 thread_cpu_count());
    test_program *job = program_start(EXEC("--nproc-per-node", "gpu", "true"));
    assert_exits(job, 1);
    assert_contains(job->err, "finds no NVIDIA GPU on localhost");
}

Test(torchrun, checks_the_nodes_against_the_hosts)
{
    const char *out = output_of(EXEC(THREE_HOSTS, "--nnodes", "2", "--rdzv-backend", "c10d",
                                     "--rdzv-endpoint", "localhost:1", "sh", "-c", PLACE));
    assert_contains(out, "[1] 1/2 1/2 127.0.0.1\n");
    cr_assert_eq(count_of(out, "\n"), 2);
    assert_contains(output_of(EXEC(TWO_HOSTS, "--nnodes", "1:4", "sh", "-c", PLACE)), "1/2 1/2");
    test_program *job = program_start(EXEC(TWO_HOSTS, "--nnodes", "3", "true"));
    assert_exits(job, 1);
    assert_contains(job->err, "--nnodes asks for 3 hosts, but the job has 2");
}

Test(torchrun, runs_one_nodes_share)
{
    const char *script = PLACE ":$MASTER_PORT $LOCAL_RANK $ROLE_RANK/$ROLE_WORLD_SIZE";
    const char *out = output_of(EXEC("--nnodes", "3", "--node-rank", "2", "--nproc-per-node", "2",
                                     "--master-addr", "localhost", "sh", "-c", script));
    assert_contains(out, "[4] 4/6 2/3 localhost:29500 0 4/6\n");
    assert_contains(out, "[5] 5/6 2/3 localhost:29500 1 5/6\n");
    for (int node = 0; node < 2; node++)
        output_of(EXEC("--nnodes=2", test_format("--node_rank=%d", node), "--rdzv-endpoint",
                       "[::1]:7", "--output", "logs", "sh", "-c", script));
    cr_assert_str_eq(only_file("logs/node-0/rank-0.log"), "0/2 0/2 ::1:7 0 0/2\n");
    cr_assert_str_eq(only_file("logs/node-1/rank-1.log"), "1/2 1/2 ::1:7 0 1/2\n");
}

Test(torchrun, refuses_with_a_remedy)
{
    static const char *const cases[][2] = {
        {"--nnodes 2", "with its --node-rank and the first node's --master-addr"},
        {"--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint localhost", "with --hosts"},
        {"--nnodes 2 --node-rank 1 --master-addr localhost --max-restarts 1",
         "run one `covey exec`"},
        {"--nnodes 2:3 --node-rank 1 --master-addr localhost", "MIN:MAX needs"},
        {"--nnodes 2 --node-rank 2 --master-addr localhost", "less than --nnodes"},
        {"--hosts localhost --nnodes 2 --node-rank 1", "would start a second job"},
        {"--standalone --hosts localhost", "this machine alone"},
        {"--nnodes 3:2", "MIN:MAX"},
        {"--nnodes 0", "from 1"},
        {"--nproc-per-node xpu", "gpu, cpu, auto or a number"},
        {"--nproc-per-node 2 --mesh gpus=8", "give one"},
        {"--max-restarts -1", "from 0"},
        {"--tee 4", "3 for both"},
        {"-r 0:1,", "3 for both"},
        {"--local-ranks-filter a", "as in 0,2"},
        {"--rdzv-endpoint localhost:http", "HOST:PORT"},
        {"--rdzv-backend mine", "--hosts"},
        {"--numa-binding node", "use --numa"},
        {"--duplicate_stderr_filters loss", "use grep"},
        {"--signals-to-handle SIGTERM,SIGALRM", "SIGALRM is not passed on"},
        {"-m --no-python", "cannot go with"},
        {"--standalone echo '${local_rank}'", "LOCAL_RANK"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        test_program *job = program_start(
            ARGS("sh", "-c", test_format("exec \"$0\" exec %s true", cases[i][0]), COVEY));
        assert_exits(job, 2);
        assert_contains(job->err, cases[i][1]);
    }
    assert_contains(program_run(ARGS("env", "PET_TEE=all", COVEY, "exec", "true"))->err, "PET_TEE");
}

Test(torchrun, tees_redirects_and_filters)
{
    const char *script = "echo out; echo err >&2";
    test_program *job = program_start(EXEC(TWO_HOSTS, "--nproc-per-node", "3", "--rdzv-id", "a/b",
                                           "--log-dir", "logs", "-t", "0:1,2:3", "-r", "0:2",
                                           "--local-ranks-filter", "0,1", "sh", "-c", script));
    assert_exits(job, 0);
    cr_assert_eq(count_of(job->out, "out\n"), 4, "%s", job->out);
    cr_assert(!strstr(job->out, "[2]") && !strstr(job->out, "[5]"), "%s", job->out);
    cr_assert_eq(count_of(job->err, "\n"), 2, "%s", job->err);
    assert_contains(job->err, "[4] err\n");
    cr_assert_str_eq(only_file("logs/a-b_*/attempt_0/3/stdout.log"), "out\n");
    cr_assert_str_eq(only_file("logs/a-b_*/attempt_0/3/stderr.log"), "err\n");
    cr_assert_str_eq(only_file("logs/a-b_*/attempt_0/5/stderr.log"), "err\n");
    cr_assert_null(only_file("logs/a-b_*/attempt_0/1/*"));

    job = program_start(ARGS("env", "TMPDIR=scratch", COVEY, "exec", "-r", "3", "sh", "-c",
                             "echo broken >&2; exit 5"));
    assert_exits(job, 5);
    assert_contains(job->err, "/attempt_0/0/stderr.log, and its stderr ends:\ncovey: | broken\n");
    cr_assert_str_eq(only_file("scratch/covey_*/attempt_0/0/stderr.log"), "broken\n");
}

/* Rank 0 takes its time to save, and the next attempt finds that it has. */
Test(torchrun, restarts_all_ranks_once_the_old_ones_have_saved)
{
    const char *script =
        "n=$TORCHELASTIC_RESTART_COUNT; echo attempt $n: $(cat saved 2>/dev/null); "
        "[ $n = 2 ] && exit; "
        "[ $RANK = 1 ] && { until [ -e up$n ]; do sleep 0.02; done; exit 3; }; "
        "trap 'sleep 1.2; echo $n >>saved; exit 1' TERM; touch up$n; while :; do sleep 0.02; done";
    test_program *job = program_start(
        EXEC(TWO_HOSTS, "--max-restarts", "2", "--tee", "1", "--log-dir", ".", "sh", "-c", script));
    assert_exits(job, 0);
    assert_contains(job->out, "[1] attempt 1: 0\n");
    assert_contains(job->out, "[0] attempt 2: 0 1\n");
    cr_assert_eq(count_of(job->err, "rank 1 failed"), 2, "%s", job->err);
    cr_assert_eq(count_of(job->err, "failed"), 2, "%s", job->err);
    cr_assert_str_eq(only_file("*/attempt_1/0/stdout.log"), "attempt 1: 0\n");
}

/* Rank 0 of the first attempt kills its host's agent. */
Test(torchrun, restarts_without_a_lost_host)
{
    const char *script =
        "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec echo $RANK/$WORLD_SIZE $PPID; "
        "[ $RANK = 0 ] && { echo $PPID >lost; kill -9 $PPID; }; exec sleep 600";
    const char *out =
        output_of(EXEC(THREE_HOSTS, "--nnodes", "2", "--max-restarts", "1", "sh", "-c", script));
    assert_contains(out, "[0] 0/2 ");
    assert_contains(out, "[1] 1/2 ");
    cr_assert_null(strstr(out, test_format(" %s", only_file("lost"))), "%s", out);

    out =
        output_of(EXEC(THREE_HOSTS, "--nnodes", "2:3", "--max-restarts", "1", "sh", "-c", script));
    assert_contains(out, "[1] 1/2 ");

    test_program *job = program_start(EXEC(TWO_HOSTS, "--max-restarts", "1", "sh", "-c", script));
    assert_exits(job, 1);
    assert_contains(job->err, "they need 2 hosts, and 1 of the job's are left");
}

Test(torchrun, gives_the_last_attempts_status)
{
    assert_exits(program_start(EXEC("--max-restarts", "1", "sh", "-c",
                                    "exit $((5 + TORCHELASTIC_RESTART_COUNT))")),
                 6);
}

Test(torchrun, restarts_nothing_after_a_signal)
{
    const char *script =
        "trap 'echo saved; exit 1' TERM; echo started; while :; do sleep 0.02; done";
    test_program *job = program_start(EXEC("--max-restarts", "5", "sh", "-c", script));
    program_await(job, "started");
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    cr_assert_str_eq(job->out, "[0] started\n[0] saved\n");
    cr_assert_null(strstr(job->err, "restart"), "%s", job->err);
}
