/* Jobs on several loopback hosts: how they end, and how they scale. */
#include "tests/launcher/jobs.h"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <stdio.h>
#include <sys/wait.h>

TestSuite(run, .init = jobs_isolate);

Test(run, works_alone_and_over_ipv6)
{
    test_program *job = program_start(ARGS(COVEY, "run", SUBJECT, "once", "2"));
    assert_exits(job, 0);
    assert_contains(job->out, "round 0: 2 well");

    if (access("/proc/net/if_inet6", F_OK) != 0)
        cr_skip_test("this kernel has no IPv6");
    job = program_start(
        ARGS(COVEY, "run", "--hosts", "::1", "-x", "SUBJECT_WRITES=1", SUBJECT, "once", "2"));
    assert_exits(job, 0);
    assert_contains(job->out, "round 0: 2 well");
    assert_whole_output(job, 1);
}

/* Through a real terminal, which signals the whole foreground process group. */
Test(run, one_ctrl_c_stops_the_job_with_one_message)
{
    int terminal;
    pid_t launcher = forkpty(&terminal, NULL, NULL, NULL);
    assert_true(launcher >= 0);
    if (!launcher) {
        signal(SIGINT, SIG_DFL); /* a shell's background job inherits it as ignored */
        execl(COVEY, COVEY, "run", "--hosts", "127.0.0.[1-3]", SUBJECT, "hold", "2", NULL);
        _exit(127);
    }
    char screen[8192] = "";
    bool pressed = false;
    for (ssize_t used = 0, count;
         (count = read(terminal, screen + used, sizeof screen - 1 - (size_t)used)) > 0;
         used += count) {
        if (!pressed && strstr(screen, "ready"))
            pressed = write(terminal, "\003", 1) == 1;
    }
    int status;
    assert_true(waitpid(launcher, &status, 0) == launcher);
    cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == 128 + SIGINT, "%#x: %s", status, screen);
    cr_assert_eq(count_of(strstr(screen, "^C"), "\n"), 1, "%s", screen);
    for (const char *at = screen; (at = strstr(at, " child ")); at++)
        assert_eventually(!process_alive((pid_t)strtol(at + 7, NULL, 10)));
}

Test(run, passes_sigterm_on)
{
    test_program *job =
        program_start(ARGS(COVEY, "run", "--hosts", "localhost", SUBJECT, "hold", "1"));
    rank_pids rank = await_rank(job, 0);
    kill(job->pid, SIGTERM);
    assert_exits(job, 128 + SIGTERM);
    cr_assert_eq(count_of(job->err, "\n"), 1, "%s", job->err);
    assert_true(!process_alive(rank.proc) && !process_alive(rank.agent));
}

/* The stand-in for ssh never answers. */
Test(run, names_a_host_that_does_not_answer)
{
    test_program *job =
        program_start(ARGS("env", "COVEY_SSH=sh -c 'exec sleep 600'", "COVEY_START_TIMEOUT=200ms",
                           COVEY, "run", "--hosts", "me@127.0.0.1", "true"));
    assert_exits(job, 1);
    assert_contains(job->err, "no agent answered on 127.0.0.1");
}

/* The stand-in says what ssh does when a busy server drops it, and at last runs the command here.
 */
Test(run, tries_a_dropped_login_again_but_not_for_ever)
{
    for (int drops = 2; drops <= 20; drops += 18) {
        const char *ssh = test_format(
            "COVEY_SSH=sh -c 'echo >>\"$0\"; if [ $(wc -l <\"$0\") -le %d ]; then echo Connection "
            "reset by 127.0.0.1 port 22 >&2; exit 255; fi; shift $(($# - 1)); eval \"$1\"' "
            "%s/tries",
            drops, test_directory());
        test_program *job = program_start(ARGS("env", ssh, "COVEY_INTERFACE=lo", COVEY, "exec",
                                               "--hosts", "me@127.0.0.1", "true"));
        assert_exits(job, drops > 2);
        cr_assert_eq(count_of(job->err, "Connection reset"), drops > 2, "%s", job->err);
    }
}

/* ThreadSanitizer starts processes too slowly for all 64; a tree of 20 has relays too. */
#ifdef __SANITIZE_THREAD__
#define AGENTS 20
#else
#define AGENTS 64
#endif
#define FAN_OUT 4

Test(run, sixty_four_agents_share_a_tree_that_outlives_a_relay)
{
    const char *stop = test_format("%s/stop", test_directory());
    test_program *job =
        program_start(ARGS("env", test_format("COVEY_FAN_OUT=%d", FAN_OUT), COVEY, "run", "--hosts",
                           test_format("127.0.0.[1-%d]", AGENTS), SUBJECT, "pump", "1", stop));
    await_round(job, AGENTS);
    pid_t controller = (pid_t)await_number(job, "controller ");
    size_t connections = sockets_of(controller).connected;
    cr_assert_leq(connections, FAN_OUT, "%zu connections", connections);

    /* An agent talks to its launcher, its parent and its proc; a relay also to its children. */
    size_t relay = 0, most = 0;
    for (size_t rank = 0; rank < AGENTS; rank++) {
        size_t count = sockets_of(await_rank(job, rank).agent).connected;
        cr_assert_leq(count, FAN_OUT + 3, "agent %zu has %zu connections", rank, count);
        relay = count > most ? rank : relay;
        most = count > most ? count : most;
    }
    cr_assert_gt(most, 3);
    rank_pids victim = await_rank(job, relay);
    kill(victim.agent, SIGKILL);
    program_await(job, test_format("lost %zu: ", relay));
    await_round(job, AGENTS - 1);
    assert_eventually(!process_alive(victim.proc));
    connections = sockets_of(controller).connected;
    cr_assert_leq(connections, 2 * FAN_OUT, "%zu connections", connections);

    pump_finish(job, stop, AGENTS - 1);
    cr_assert_eq(count_of(job->out, "\nlost "), 1, "%s", job->out);

    /* Replies that were inside the relay die with it: those of one call, from its own subtree. */
    size_t unharmed = count_of(job->out, test_format(": %d well\n", AGENTS)) +
                      count_of(job->out, test_format(": %d well\n", AGENTS - 1));
    cr_assert_leq(count_of(job->out, " well\n") - unharmed, 1, "%s", job->out);
    cr_assert_leq(count_of(job->out, "\nfailed "), 1 + FAN_OUT + FAN_OUT * FAN_OUT, "%s", job->out);
    for (size_t rank = 0; rank < AGENTS; rank++) {
        if (rank != relay)
            assert_whole_output(job, rank);
    }
}

Test(run, gives_the_hosts_more_variables_than_a_pipe_holds)
{
    setenv("FIRST", test_format("%0100000d", 1), true);
    setenv("SECOND", test_format("%0100000d", 2), true);
    test_program *job = program_start(ARGS(COVEY, "exec", "--hosts", "127.0.0.[1-2]", "-xFIRST",
                                           "-xSECOND", "sh", "-c", "echo ${#FIRST} ${#SECOND}"));
    assert_exits(job, 0);
    assert_contains(job->out, "[1] 100000 100000\n");
}
