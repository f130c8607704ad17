/* Processes under a debugger, and the option that puts them there. */
#include "tests/launcher/jobs.h"

#include <dirent.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#define MOST_THREADS 64

TestSuite(debugger, .init = jobs_isolate);

typedef struct {
    pid_t threads[MOST_THREADS];
    size_t count;
} debugged;

/* Stops every thread, as gdb does. */
static debugged debugger_attach(pid_t pid)
{
    debugged process = {0};
    DIR *tasks = opendir(test_format("/proc/%d/task", pid));
    assert_true(tasks);
    for (struct dirent *entry; (entry = readdir(tasks)) && process.count < MOST_THREADS;) {
        pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
        if (thread && ptrace(PTRACE_SEIZE, thread, 0, 0) == 0 &&
            ptrace(PTRACE_INTERRUPT, thread, 0, 0) == 0 && waitpid(thread, NULL, __WALL) == thread)
            process.threads[process.count++] = thread;
    }
    closedir(tasks);
    cr_assert_gt(process.count, 1);
    return process;
}

static void debugger_detach(const debugged *process)
{
    for (size_t i = 0; i < process->count; i++)
        assert_true(ptrace(PTRACE_DETACH, process->threads[i], 0, 0) == 0);
}

/* Rank 1 has a neighbour on its own host and one on another, each with a transport's connection. */
Test(debugger, holds_a_rank_and_a_controller_for_many_leases)
{
    setenv("COVEY_LEASE", "2s", 1);
    setenv("SUBJECT_WRITES", "1", 1);
    const char *stop = test_format("%s/stop", test_directory());
    test_program *jobs[4];
    debugged held[4];
    for (size_t i = 0; i < 4; i++) {
        jobs[i] = program_start(
            i < 2 ? ARGS(COVEY, "run", "--hosts", "127.0.0.[2-3]", SUBJECT, "pump", "2", stop)
                  : ARGS(SUBJECT, "pump", "4", stop));
        await_round(jobs[i], 4);
        held[i] = debugger_attach(i % 2 ? await_rank(jobs[i], 1).proc
                                        : (pid_t)await_number(jobs[i], "controller "));
    }
    sleep(7);
    for (size_t i = 0; i < 4; i++) {
        debugger_detach(&held[i]);
        await_round(jobs[i], 4);
    }
    for (size_t i = 0; i < 4; i++) {
        pump_finish(jobs[i], stop, 4);
        cr_assert_null(strstr(jobs[i]->out, "failed"), "%s", jobs[i]->out);
    }
}

Test(debugger, wraps_the_ranks_that_are_named)
{
    test_program *job =
        program_start(ARGS(COVEY, "exec", "--mesh", "n=12", "--wrap", "env TOOL=\"on $RANK\"",
                           "--wrap-ranks", "1,10", "sh", "-c", "echo \"$TOOL $0\"", "a 'b' $c"));
    assert_exits(job, 0);
    assert_contains(job->out, "[1] on 1 a 'b' $c\n");
    assert_contains(job->out, "[10] on 10 a 'b' $c\n");
    cr_assert_eq(count_of(job->out, " on "), 2, "%s", job->out);

    job = program_start(ARGS(
        COVEY, "exec", "--mesh", "n=3", "--max-restarts=1", "--wrap", "env A=b", "--wrap-ranks",
        "1-2", "sh", "-c",
        "[ $RANK$A$TORCHELASTIC_RESTART_COUNT != 00 ] && echo $RANK$A$TORCHELASTIC_RESTART_COUNT"));
    assert_exits(job, 0);
    assert_contains(job->out, "] 01\n");
    assert_contains(job->out, "] 2b1\n");
    static const char *const wrong[] = {"2", "a", "1-0", "0,,x"};
    for (size_t i = 0; i < 4; i++) {
        job = program_start(ARGS(COVEY, "exec", "--mesh", "n=2", "--wrap", "env", "--wrap-ranks",
                                 wrong[i], "true"));
        assert_exits(job, 1);
        assert_contains(job->err, "--wrap-ranks");
    }

    /* The tool stays, as the proc's parent. */
    job = program_start(ARGS(COVEY, "run", "--wrap", "timeout 600", SUBJECT, "once", "2"));
    assert_exits(job, 0);
    assert_contains(job->out, "round 0: 2 well");
}

Test(debugger, a_crash_names_the_host_and_says_how_to_get_a_core)
{
    char host[256] = "";
    assert_true(gethostname(host, sizeof host - 1) == 0);
    test_program *job = program_start(
        ARGS("sh", "-c", "ulimit -c 0; exec \"$0\" exec sh -c 'kill -SEGV $$'", COVEY));
    assert_exits(job, 128 + SIGSEGV);
    assert_contains(job->err, test_format(" on %s) was ended by SIGSEGV", host));
    assert_contains(job->err, " core ");
}
