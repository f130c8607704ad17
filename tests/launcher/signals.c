/* Stop signals, warnings and Ctrl-Z, to whichever of a job's processes they come. */
#include "tests/launcher/jobs.h"

#include <stdio.h>
#include <sys/stat.h>

#define TWO_HOSTS "--hosts", "127.0.0.2,127.0.0.3"

static void signals_setup(void)
{
    jobs_isolate();
    (void)signal(SIGINT, SIG_DFL); /* a shell's background job inherits these as ignored */
    (void)signal(SIGHUP, SIG_DFL);
    (void)signal(SIGTSTP, SIG_DFL);
}

TestSuite(signals, .init = signals_setup);

static void assert_all_saved(test_program *job, size_t ranks)
{
    for (size_t rank = 0; rank < ranks; rank++)
        assert_contains(job->out, test_format("[%zu] saved\n", rank));
}

/* Rank 0's output may come after the controller's "ready". */
static test_program *saver_start(const char *const *argv, size_t ranks, rank_pids *pids)
{
    test_program *job = program_start(argv);
    for (size_t rank = 0; rank < ranks; rank++) {
        program_await(job, test_format("[%zu] life 0", rank));
        pids[rank] = await_rank(job, rank);
    }
    return job;
}

Test(signals, run_the_cleanups_however_the_job_was_started)
{
    static const int stops[] = {SIGTERM, SIGINT, SIGHUP};
    for (size_t i = 0; i < 6; i++) {
        rank_pids pids[4];
        size_t ranks = i < 3 ? 2 : 4;
        test_program *job =
            saver_start(i < 3 ? ARGS(SAVER) : ARGS(COVEY, "run", TWO_HOSTS, SAVER), ranks, pids);
        kill(job->pid, stops[i % 3]);
        assert_exits(job, 128 + stops[i % 3]);
        assert_all_saved(job, ranks);
    }
}

Test(signals, a_failure_lets_the_other_ranks_save)
{
    test_program *job = program_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER, "fail"));
    assert_exits(job, 1);
    assert_contains(job->err, "saver rank 0 failed: loss is NaN");
    assert_all_saved(job, 4);
}

Test(signals, the_hook_runs_while_the_failure_hook_waits_for_a_host)
{
    test_program *job = program_start(ARGS(SAVER, "hook", "fail", "wait"));
    program_await(job, "waiting for a host");
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    assert_contains(job->out, "the hook runs");
    assert_contains(job->out, "[1] saved");
}

Test(signals, a_reader_that_leaves_lets_the_ranks_save)
{
    (void)signal(SIGPIPE, SIG_DFL);
    const char *marks = test_format("%s/marks", test_directory());
    setenv("SAVER_MARKS", marks, true);
    test_program *job = program_start(
        ARGS("bash", "-c", "\"$0\" | grep -q 'round 1'; exit \"${PIPESTATUS[0]}\"", SAVER));
    assert_exits(job, 128 + SIGPIPE);
    struct stat file;
    cr_assert_eq(stat(marks, &file), 0);
    cr_assert_eq(file.st_size, 2);
}

/* As Slurm does it. The last two rounds leave out the controller, as when it is on a login node. */
Test(signals, the_hook_finds_the_ranks_alive_when_every_process_is_signalled)
{
    for (int round = 0; round < 3; round++) {
        rank_pids pids[4];
        test_program *job = saver_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER, "hook"), 4, pids);
        for (size_t rank = 0; rank < 4; rank++) {
            if (round != 1)
                kill(pids[rank].proc, SIGTERM);
            if (rank % 2)
                kill(pids[rank].agent, SIGTERM);
        }
        if (round == 0)
            kill(-job->pid, SIGTERM);
        assert_exits(job, 128 + SIGTERM);
        cr_assert_eq(count_of(job->out, "] told of signal 15\n"), 4, "%s", job->out);
        assert_all_saved(job, 4);
    }
}

Test(signals, a_proc_that_alone_is_terminated_saves_and_is_restarted)
{
    rank_pids pids[2];
    test_program *job = saver_start(ARGS(SAVER, "restart"), 2, pids);
    kill(pids[1].proc, SIGTERM);
    program_await(job, "[1] life 1");
    assert_contains(job->out, "[1] saved\n");
    assert_contains(job->err, "was ended by SIGTERM (Terminated); restart 1 of 9");
    cr_assert(process_alive(pids[0].proc));
}

/* The child has had no signal. Unless it gets one, the agent waits for it to save. */
Test(signals, a_job_that_ends_while_a_proc_ends_alone_does_not_wait_for_its_child)
{
    setenv("COVEY_STOP_TIMEOUT", "600", true);
    for (size_t ranks = 2; ranks <= 4; ranks += 2) {
        rank_pids pids[4];
        test_program *job = saver_start(
            ranks == 2 ? ARGS(SAVER, "child", "slow", "restart")
                       : ARGS(COVEY, "run", TWO_HOSTS, SAVER, "child", "slow", "restart"),
            ranks, pids);
        kill(pids[1].proc, SIGTERM);
        program_await(job, "[1] saving");
        kill(job->pid, SIGTERM);
        assert_exits(job, 128 + SIGTERM);
        assert_all_saved(job, ranks);
        assert_eventually(!process_alive(pids[1].child));
    }
}

Test(signals, a_host_that_alone_is_terminated_saves_and_is_reported)
{
    rank_pids pids[4];
    test_program *job = saver_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER), 4, pids);
    kill(pids[2].agent, SIGTERM);
    assert_exits(job, 1);
    assert_contains(job->err, "was stopped because its host's agent was told to end");
    assert_all_saved(job, 4);
}

/* Both must save and be restarted, without help from the stop timeout. */
static test_program *both_procs_terminate(const char *const *argv)
{
    setenv("COVEY_STOP_TIMEOUT", "600", true);
    rank_pids pids[2];
    test_program *job = saver_start(argv, 2, pids);
    kill(pids[0].proc, SIGTERM);
    kill(pids[1].proc, SIGTERM);
    program_await(job, "[0] life 1");
    program_await(job, "[1] life 1");
    assert_all_saved(job, 2);
    return job;
}

/* The job must fail with every rank saved, without help from the stop timeout. */
static test_program *second_host_terminate(const char *word)
{
    setenv("COVEY_STOP_TIMEOUT", "600", true);
    rank_pids pids[4];
    test_program *job = saver_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER, word), 4, pids);
    kill(pids[2].agent, SIGTERM);
    assert_exits(job, 1);
    assert_all_saved(job, 4);
    return job;
}

/* A proc that ends alone takes no more casts, so a wait for one to arrive there would not end. */
Test(signals, procs_that_end_alone_do_not_wait_for_each_other)
{
    test_program *job = both_procs_terminate(ARGS(SAVER, "restart", "farewell"));
    cr_assert_null(strstr(job->out, "no cast"), "%s", job->out);
}

Test(signals, the_procs_of_a_host_that_leaves_do_not_wait_for_each_other)
{
    test_program *job = second_host_terminate("farewell");
    assert_contains(job->err, "was stopped because its host's agent was told to end");
}

Test(signals, cleanups_of_procs_that_end_alone_may_call_each_other)
{
    test_program *job = both_procs_terminate(ARGS(SAVER, "restart", "farewell", "rollcall"));
    assert_contains(job->out, " answered\n");
}

/* Rank 1 never exits, and has ignored rank 0's casts since before that one was told to end. */
Test(signals, a_cleanup_is_not_held_behind_earlier_casts_to_an_ending_proc)
{
    setenv("COVEY_STOP_TIMEOUT", "600", true);
    rank_pids pids[2];
    test_program *job =
        saver_start(ARGS(SAVER, "restart", "stuck", "chatter", "rollcall"), 2, pids);
    program_await(job, "[1] stuck");
    kill(pids[1].proc, SIGTERM);
    program_await(job, "[1] still stuck");
    kill(pids[0].proc, SIGTERM);
    program_await(job, "[0] life 1");
    assert_contains(job->out, "[0] 0 answered\n");
    assert_all_saved(job, 1);
}

Test(signals, cleanups_on_a_host_that_leaves_may_call_all_the_ranks)
{
    test_program *job = second_host_terminate("rollcall");
    assert_contains(job->out, " 2 answered");
}

Test(signals, cleanups_of_a_terminated_job_may_call_all_the_ranks)
{
    setenv("COVEY_STOP_TIMEOUT", "600", true);
    rank_pids pids[4];
    test_program *job = saver_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER, "rollcall"), 4, pids);
    kill(job->pid, SIGTERM);
    assert_exits(job, 143);
    assert_all_saved(job, 4);
}

/* As Slurm does once a batch script's shell has died of its SIGTERM. */
Test(signals, ranks_of_preempted_hosts_save_although_the_controller_is_killed)
{
    rank_pids pids[4];
    setenv("COVEY_STOP_TIMEOUT", "600", true);
    test_program *job =
        saver_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER, "hook", "deaf", "rollcall"), 4, pids);
    kill(pids[0].agent, SIGTERM);
    kill(pids[2].agent, SIGTERM);
    program_await(job, "[3] told of signal");
    kill((pid_t)await_number(job, "controller "), SIGKILL);
    assert_exits(job, 128 + SIGKILL);
    assert_all_saved(job, 4);
}

Test(signals, a_rank_that_is_too_slow_is_named_and_a_hook_cannot_hold_the_job)
{
    rank_pids pids[2];
    setenv("COVEY_STOP_TIMEOUT", "2s", 1);
    test_program *job = saver_start(ARGS(SAVER, "stuck"), 2, pids);
    program_await(job, "[1] stuck");
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    assert_contains(job->err, "saver rank 1: its proc");
    assert_contains(job->err, "had not stopped after 2 s (COVEY_STOP_TIMEOUT)");
    assert_all_saved(job, 1);

    job = saver_start(ARGS(SAVER, "hook", "deaf"), 2, pids);
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    assert_contains(job->err, "its signal hook had not finished after 2s");
    assert_all_saved(job, 2);
}

Test(signals, a_second_one_kills)
{
    rank_pids pids[4];
    setenv("COVEY_STOP_TIMEOUT", "1h", 1);
    test_program *job = saver_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER, "stuck"), 4, pids);
    program_await(job, "[1] stuck");
    kill(job->pid, SIGTERM);
    program_await(job, "another SIGTERM kills it");
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    assert_eventually(!process_alive(pids[1].proc));
}

Test(signals, warnings_reach_the_hook_and_end_nothing)
{
    rank_pids pids[4];
    test_program *job = saver_start(ARGS(COVEY, "run", TWO_HOSTS, SAVER, "hook"), 4, pids);
    kill(job->pid, SIGUSR1);
    kill(pids[3].agent, SIGUSR2);
    for (size_t rank = 0; rank < 4; rank++) {
        program_await(job, test_format("[%zu] told of signal %d", rank, SIGUSR1));
        program_await(job, test_format("[%zu] told of signal %d", rank, SIGUSR2));
    }
    await_round(job, 4);
    cr_assert_str_empty(job->err);
}

Test(signals, reach_a_plain_command_as_they_are)
{
    static const char script[] = "trap 'echo warned' USR1; trap 'echo INT; exit' INT; "
                                 "trap 'echo TERM; exit' TERM; echo up; "
                                 "while :; do sleep 0.1 & wait; done";
    static const int stops[] = {SIGINT, SIGTERM};
    for (size_t i = 0; i < 2; i++) {
        test_program *job = program_start(ARGS(COVEY, "exec", TWO_HOSTS, "sh", "-c", script));
        program_await(job, "[0] up");
        program_await(job, "[1] up");
        kill(job->pid, SIGUSR1);
        program_await(job, "[0] warned");
        program_await(job, "[1] warned");
        kill(job->pid, stops[i]);
        assert_exits(job, 128 + stops[i]);
        cr_assert_eq(count_of(job->out, i ? "] TERM\n" : "] INT\n"), 2, "%s", job->out);
    }
}

Test(signals, a_group_that_restarts_saves_first)
{
    rank_pids pids[2];
    test_program *job = saver_start(ARGS(SAVER, "restart", "group"), 2, pids);
    kill(pids[0].proc, SIGKILL);
    program_await(job, "[1] life 1");
    assert_contains(job->out, "[1] saved\n");
}

/* The outer shell takes no warning, and dies of SIGTERM at once. */
Test(signals, reach_a_program_inside_a_shell_script)
{
    static const char inner[] = "trap 'echo warned' USR1; trap 'sleep 0.3; echo saved; exit' TERM; "
                                "echo up; while :; do sleep 0.1 & wait; done";
    test_program *job =
        program_start(ARGS(COVEY, "exec", "sh", "-c", "sh -c \"$0\"; echo after", inner));
    program_await(job, "[0] up");
    kill(job->pid, SIGUSR1);
    program_await(job, "[0] warned");
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    assert_all_saved(job, 1);

    for (int whole_group = 0; whole_group < 2; whole_group++) {
        rank_pids pids[4];
        job = saver_start(ARGS(COVEY, "run", TWO_HOSTS, "sh", "-c", "\"$0\" hook; exit $?", SAVER),
                          4, pids);
        kill(whole_group ? -job->pid : job->pid, SIGTERM);
        assert_exits(job, 128 + SIGTERM);
        cr_assert_eq(count_of(job->out, "] told of signal 15\n"), 4, "%s", job->out);
        assert_all_saved(job, 4);
    }
}

static bool is_suspended(pid_t pid)
{
    const char *stat = test_read_file(test_format("/proc/%d/stat", pid), NULL);
    return strrchr(stat, ')')[2] == 'T';
}

Test(signals, ctrl_z_suspends_every_rank_for_longer_than_a_lease)
{
    setenv("COVEY_LEASE", "2s", 1);
    test_program *jobs[2];
    rank_pids pids[2][4];
    for (size_t i = 0; i < 2; i++) {
        jobs[i] =
            saver_start(i ? ARGS(COVEY, "run", TWO_HOSTS, SAVER) : ARGS(SAVER), 2 + 2 * i, pids[i]);
        kill(-jobs[i]->pid, SIGTSTP);
        assert_eventually(is_suspended((pid_t)await_number(jobs[i], "controller ")));
        for (size_t rank = 0; rank < 2 + 2 * i; rank++)
            assert_eventually(is_suspended(pids[i][rank].proc));
    }
    sleep(3);
    for (size_t i = 0; i < 2; i++) {
        kill(-jobs[i]->pid, SIGCONT);
        await_round(jobs[i], 2 + 2 * i);
        cr_assert_str_empty(jobs[i]->err);
    }
}

Test(signals, nothing_that_left_its_group_outlives_its_proc_or_its_agent)
{
    static const int ends[] = {SIGTERM, SIGKILL};
    for (size_t i = 0; i < 2; i++) {
        rank_pids pids[2];
        test_program *job = saver_start(ARGS(SAVER, "daemon", "restart"), 2, pids);
        kill(pids[0].proc, SIGKILL);
        assert_eventually(!process_alive(pids[0].child));
        cr_assert(process_alive(pids[1].child));
        kill(job->pid, ends[i]);
        assert_exits(job, 128 + ends[i]);
        assert_eventually(!process_alive(pids[1].child));
    }
}
