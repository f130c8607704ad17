/* `covey agent`. */
#include "tests/launcher/jobs.h"

#define SECRET "a secret for the tests of the daemon"

TestSuite(daemon, .init = jobs_isolate);

#define DAEMON(secret, ...)                                                                        \
    program_start(ARGS(COVEY, "agent", "--secret-file", (secret), "--bind", __VA_ARGS__))

static const char *address_of(test_program *daemon)
{
    return test_format("127.0.0.1:%ld", await_number(daemon, "listening at 127.0.0.1:"));
}

Test(daemon, cannot_join_a_job_whose_secret_is_random_and_the_job_says_so)
{
    test_program *job = program_start(ARGS(COVEY, "run", SUBJECT, "grow", "2"));
    assert_exits(job, 1);
    assert_contains(job->err, "this job has a random secret");
}

Test(daemon, serves_jobs_one_after_another_and_side_by_side)
{
    const char *secret = test_secret_file(SECRET);
    test_program *daemon = DAEMON(secret, "127.0.0.1:0");
    setenv("COVEY_SECRET_FILE", secret, true);
    test_program *held =
        program_start(ARGS(COVEY, "run", "--agents", address_of(daemon), SUBJECT, "hold", "1"));
    rank_pids rank = await_rank(held, 0);
    for (int i = 0; i < 2; i++) {
        test_program *job = program_start(
            ARGS(COVEY, "exec", "--agents", address_of(daemon), "-x", "A=b", "printenv", "A"));
        assert_exits(job, 0);
        cr_assert_str_eq(job->out, "[0] b\n");
    }
    kill(daemon->pid, SIGKILL);
    assert_exits(held, 1);
    assert_eventually(!process_alive(rank.agent) && !process_alive(rank.proc) &&
                      !process_alive(rank.child));
}

Test(daemon, refuses_a_wrong_secret_at_once)
{
    test_program *daemon = DAEMON(test_secret_file(SECRET), "127.0.0.1:0", "--once");
    test_program *job = program_start(ARGS(COVEY, "exec", "--agents", address_of(daemon),
                                           "--secret-file", test_secret_file(SECRET "!"), "true"));
    assert_exits(job, 1);
    assert_contains(job->err, "different secrets");
    assert_exits(program_start(ARGS(COVEY, "exec", "--agents", address_of(daemon), "--secret-file",
                                    test_secret_file(SECRET "\r\n"), "true")),
                 0);
    assert_exits(daemon, 0);
}

Test(daemon, outlives_an_upgrade_of_its_executable)
{
    const char *secret = test_secret_file(SECRET);
    const char *installed = test_format("%s/covey", test_directory());
    assert_exits(program_start(ARGS("install", COVEY, installed)), 0);
    test_program *daemon = program_start(
        ARGS(installed, "agent", "--secret-file", secret, "--bind", "127.0.0.1:0", "--once"));
    const char *address = address_of(daemon);
    assert_exits(program_start(ARGS("install", COVEY, installed)), 0);
    assert_exits(
        program_start(ARGS(COVEY, "exec", "--agents", address, "--secret-file", secret, "true")),
        0);
    assert_exits(daemon, 0);
}

Test(daemon, can_pass_sigterm_on_so_that_ranks_save)
{
    const char *secret = test_secret_file(SECRET);
    test_program *daemon = DAEMON(secret, "127.0.0.1:0", "--no-drain");
    test_program *job = program_start(
        ARGS(COVEY, "run", "--agents", address_of(daemon), "--secret-file", secret, SAVER));
    program_await(job, "ready\n");
    kill(daemon->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    cr_assert_eq(count_of(job->out, "] saved\n"), 2, "%s", job->out);
    assert_exits(daemon, 0);
}

Test(daemon, passes_a_warning_on_and_outlives_it)
{
    const char *secret = test_secret_file(SECRET);
    test_program *daemon = DAEMON(secret, "127.0.0.1:0");
    test_program *job = program_start(
        ARGS(COVEY, "run", "--agents", address_of(daemon), "--secret-file", secret, SAVER, "hook"));
    program_await(job, "ready\n");
    kill(daemon->pid, SIGUSR1);
    program_await(job, test_format("[1] told of signal %d", SIGUSR1));
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    kill(daemon->pid, SIGTERM);
    assert_exits(daemon, 0);
}

Test(daemon, drains_on_sigterm)
{
    const char *secret = test_secret_file(SECRET), *stop = test_format("%s/stop", test_directory());
    test_program *daemon = DAEMON(secret, "127.0.0.1:0");
    test_program *job = program_start(ARGS(COVEY, "run", "--agents", address_of(daemon),
                                           "--secret-file", secret, SUBJECT, "pump", "2", stop));
    await_round(job, 2);
    kill(daemon->pid, SIGTERM);
    program_await(daemon, "draining");
    cr_assert_eq(sockets_of(daemon->pid).listening_count, 0);
    await_round(job, 2);
    pump_finish(job, stop, 2);
    assert_exits(daemon, 0);
}

Test(daemon, ends_its_jobs_on_a_second_sigterm)
{
    const char *secret = test_secret_file(SECRET);
    test_program *daemon = DAEMON(secret, "127.0.0.1:0");
    test_program *job = program_start(ARGS(COVEY, "run", "--agents", address_of(daemon),
                                           "--secret-file", secret, SUBJECT, "hold", "1"));
    rank_pids rank = await_rank(job, 0);
    kill(daemon->pid, SIGTERM);
    program_await(daemon, "draining");
    kill(daemon->pid, SIGTERM);
    assert_exits(daemon, 0);
    assert_true(!process_alive(rank.proc));
    assert_exits(job, 1);
}

Test(daemon, that_joins_takes_the_settings_of_the_job)
{
    const char *secret = test_secret_file(SECRET);
    test_program *job =
        program_start(ARGS("env", "COVEY_PORTS=22400-22499", COVEY, "run", "--secret-file", secret,
                           SUBJECT, "grow", "1", test_format("%s/stop", test_directory())));
    const char *controller = test_format("127.0.0.1:%ld", await_number(job, "port "));
    (void)DAEMON(secret, "127.0.0.2:0", "--join", controller, "--once");
    tcp_sockets sockets = sockets_of(await_rank(job, 1).agent);
    cr_assert_gt(sockets.listening_count, 0);
    for (size_t i = 0; i < sockets.listening_count; i++)
        cr_assert(sockets.listening[i] >= 22400 && sockets.listening[i] <= 22499);
}

Test(daemon, joins_a_running_job)
{
    const char *secret = test_secret_file(SECRET);
    test_program *job =
        program_start(ARGS(COVEY, "run", "--secret-file", secret, SUBJECT, "grow", "2"));
    const char *controller = test_format("127.0.0.1:%ld", await_number(job, "port "));

    test_program *stranger =
        DAEMON(test_secret_file(SECRET "!"), "127.0.0.2:0", "--join", controller);
    assert_exits(stranger, 1);
    assert_contains(stranger->err, "different secrets");

    test_program *daemon = DAEMON(secret, "127.0.0.2:0", "--join", controller, "--once");
    assert_exits(job, 0);
    assert_contains(job->out, "round 0: 4 well");
    assert_exits(daemon, 0);
    assert_contains(daemon->out, "[3] line 0");
}
