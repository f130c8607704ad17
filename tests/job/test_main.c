/* Whole programs under covey_main(). */
#include "tests/job/rig.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Eight procs, and a process that one of them started. */
static pid_t pids[9];

static test_program *job_start(const char *ending, const char *gate)
{
    setenv("COVEY_STOP_TIMEOUT", *gate ? "200ms" : "30s", 0); /* ranks at a gate never stop */
    test_program *job = program_start(ARGS(PROC_PROGRAM, ending, gate));
    program_await(job, ".\n");
    char *at = strstr(job->out, "pids:") + strlen("pids:");
    for (size_t i = 0; i < 9; i++)
        cr_assert_gt(pids[i] = (pid_t)strtol(at, &at, 10), 0);
    return job;
}

/* The ranks that were stuck are named after it. */
static void assert_first_cause(const test_program *job, const char *cause)
{
    cr_assert_eq(strncmp(job->err, cause, strlen(cause)), 0, "%s", job->err);
    for (const char *line = job->err + strlen(cause); *line; line = strchr(line, '\n') + 1)
        assert_contains(test_format("%.*s", (int)strcspn(line, "\n"), line), "COVEY_STOP_TIMEOUT");
}

static void assert_nothing_is_left(void)
{
    for (size_t i = 0; i < 9; i++)
        assert_eventually(!process_alive(pids[i]));
}

Test(covey_main, runs_the_hello_example)
{
    test_program *hello = program_run(ARGS(HELLO_PROGRAM));
    assert_exits(hello, 0);
    assert_contains(hello->out, "0: 1.000000\n1: 0.500000\n");
    assert_contains(hello->out, "7: 0.125000\n");
    cr_assert_str_empty(hello->err);
}

Test(covey_main, runs_the_parameter_server_example)
{
    test_program *server = program_run(ARGS(SERVER_PROGRAM));
    assert_exits(server, 0);
    cr_assert_str_eq(server->out, "y = 3.000 x + 1.000\n");
}

Test(covey_main, runs_the_worker_pool_example_through_its_kills)
{
    test_program *pool = program_run(ARGS(POOL_PROGRAM));
    assert_exits(pool, 0);
    assert_contains(pool->out, "task 99 is sent again");
    assert_contains(pool->out, "add up to 338350\n");
    assert_contains(pool->err, "SIGKILL");
}

Test(covey_main, finishes_earlier_mail_and_labels_output_before_a_clean_exit)
{
    test_program *job = job_start("clean", "");
    assert_exits(job, 0);
    assert_contains(job->out, "[5] one\n");
    assert_contains(job->out, "[5] two\n");
    cr_assert_str_empty(job->err);
    assert_nothing_is_left();
}

Test(covey_main, prints_once_the_first_cause_while_other_ranks_wait)
{
    test_program *job = job_start("error", gate_create());
    assert_exits(job, 1);
    assert_first_cause(job, "proc: probe rank 3 failed: loss is NaN\n");
    assert_nothing_is_left();
}

Test(covey_main, fails_with_the_roots_own_failure)
{
    static const char *const ways[] = {"then", "exit"};
    for (size_t i = 0; i < 2; i++) {
        test_program *job = program_run(ARGS(PROC_PROGRAM, ways[i]));
        assert_exits(job, 1);
        cr_assert_str_eq(job->err, "proc: root failed: disk is full\n");
    }
}

Test(covey_main, warns_of_a_last_send_that_nothing_handles)
{
    test_program *job = program_run(ARGS(PROC_PROGRAM, "misdirect"));
    assert_exits(job, 0);
    assert_contains(job->err, "[0] covey: warning: a send was refused: probe has no handler for");
}

Test(covey_main, names_a_dead_procs_signal_after_its_last_words)
{
    test_program *job = job_start("crash", gate_create());
    assert_exits(job, 1);
    char host[256] = "";
    assert_true(gethostname(host, sizeof host - 1) == 0);
    assert_first_cause(job,
                       test_format("[3] last words\nproc: probe rank 3 failed: its proc (pid %d "
                                   "on %s) was ended by SIGKILL (Killed)\n",
                                   pids[4], host));
    assert_nothing_is_left();
}

Test(covey_main, fails_if_a_proc_does_not_stop_in_time)
{
    setenv("COVEY_STOP_TIMEOUT", "200ms", 1);
    test_program *job = job_start("return", gate_create());
    assert_exits(job, 1);
    assert_contains(job->err, "had not stopped after 0.2 s (COVEY_STOP_TIMEOUT)");
    assert_nothing_is_left();
}

Test(covey_main, leaves_nothing_behind_whichever_signal_ends_it)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGKILL};
    static const char *const told[] = {"proc: interrupted\n", "proc: terminated\n", ""};
    (void)signal(SIGINT, SIG_DFL);
    for (size_t i = 0; i < 3; i++) {
        const char *gate = gate_create();
        test_program *job = job_start("wait", gate);
        gate_await(gate, 7);
        cr_assert_eq(kill(job->pid, signals[i]), 0);
        assert_exits(job, 128 + signals[i]);
        assert_nothing_is_left();
        assert_first_cause(job, told[i]);
    }
}

Test(covey_main, ends_well_if_the_controller_returns_within_its_hooks_time)
{
    setenv("COVEY_STOP_TIMEOUT", "2s", 1);
    const char *gate = gate_create(), *file = test_format("%s.open", gate);
    test_program *job = program_start(ARGS(PROC_PROGRAM, "pending", file));
    program_await(job, "returning");
    usleep(2200000); /* the cleanup outlasts the hook's time */
    cr_assert_eq(fclose(fopen(file, "w")), 0);
    assert_exits(job, 0);
    cr_assert_str_empty(job->err);
}

Test(covey_main, prints_errors_as_text_and_checks_its_settings)
{
    test_program *job = program_run(ARGS("env", "COVEY_LAESE=1", PROC_PROGRAM));
    assert_exits(job, 1);
    assert_contains(job->err, "proc: usage: \\x1b[31mproc");
    assert_contains(job->err,
                    "COVEY_LAESE is not a setting, and is ignored; the nearest is COVEY_LEASE");
    job = program_run(ARGS("env", "COVEY_LEASE=soon", PROC_PROGRAM));
    assert_exits(job, 1);
    assert_contains(job->err, "COVEY_LEASE: \"soon\" is not a duration");
    job = program_run(ARGS(PROC_PROGRAM, "bare"));
    assert_exits(job, 1);
    assert_contains(job->err, "with no message: covey_fail() gives one");
}
