/* What a process of covey_main() says when it crashes. */
#include "tests/support/support.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A sanitizer would otherwise have these signals, and Covey leaves it to whoever does. */
static void sanitizers_stand_back(void)
{
    static const char *const names[] = {"ASAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS"};
    for (size_t i = 0; i < 3; i++)
        setenv(names[i],
               test_format("%s:handle_segv=0:handle_sigbus=0:handle_sigfpe=0:handle_sigill=0:"
                           "handle_abort=0:detect_stack_use_after_return=0",
                           getenv(names[i]) ? getenv(names[i]) : ""),
               true);
}

TestSuite(crash, .init = sanitizers_stand_back);

static test_program *crash(const char *how, const char *where, int status)
{
    test_program *job = program_start(ARGS(CRASHER_PROGRAM, how, where));
    assert_exits(job, status);
    return job;
}

Test(crash, names_the_host_the_handler_and_frames_that_addr2line_reads)
{
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    const char *report = crash("write", "handler", 1)->err;
    assert_contains(
        report, test_format("[1] crasher: crashed with SIGSEGV at address 0x1000 on %s, ", host));
    assert_contains(report, "[1]   in on_step of learner rank 1\n");
    assert_contains(report, "was ended by SIGSEGV");

    const char *script = "printf %s \"$0\" | awk '$3 ~ /^0x/ { print $2, $3 }' | head -n 2 | "
                         "xargs -L 1 addr2line -fipe";
    test_program *lines = program_run(ARGS("sh", "-c", script, report));
    cr_assert(strncmp(lines->out, "crash_here at ", 14) == 0, "%s%s", lines->out, report);
    assert_contains(lines->out, "\non_step");
}

Test(crash, survives_a_stack_overflow_on_every_kind_of_thread)
{
    assert_contains(crash("overflow", "handler", 1)->err, "in on_step of learner rank 1\n");
    assert_contains(crash("overflow", "dedicated", 1)->err, "in on_step of loader rank 1\n");
    const char *report = crash("overflow", "controller", 128 + SIGSEGV)->err;
    assert_contains(report, "(a stack overflow)");
    assert_contains(report, "outside any handler");
    assert_contains(report, "(repeated)");
    cr_assert_lt(strlen(report), 2048);
}

Test(crash, ends_by_the_same_signal)
{
    static const int signals[] = {SIGBUS, SIGFPE, SIGILL, SIGABRT};
    for (size_t i = 0; i < 4; i++)
        assert_contains(crash(test_format("%d", signals[i]), "controller", 128 + signals[i])->err,
                        test_format("crashed with SIG%s on ", sigabbrev_np(signals[i])));
    assert_contains(crash("abort", "handler", 1)->err, "was ended by SIGABRT");
}

Test(crash, goes_on_when_the_unwinder_faults)
{
    const char *report = crash("jump", "handler", 1)->err;
    assert_contains(report, "in on_step of learner rank 1\n");
    assert_contains(report, "[1]     0x1000\n");
    assert_contains(report, "was ended by SIGSEGV");
}

Test(crash, does_not_wait_for_a_full_stderr)
{
    crash("blocked", "controller", 128 + SIGSEGV);
}

Test(crash, leaves_the_programs_own_handler)
{
    cr_assert_str_empty(crash("caught", "controller", 42)->err);
}
