#include "tests/support/support.h"

#include <stdlib.h>

#define BENCH(...) program_run(ARGS(getenv("BENCH"), "bench", __VA_ARGS__))

Test(bench, reports_medians_and_percentiles_without_the_warm_up)
{
    test_program *bench = BENCH("known", "--json");
    assert_exits(bench, 0);
    cr_assert_str_eq(bench->out, "{\"name\": \"known\", \"value\": 3.0, \"unit\": \"ns\"}\n"
                                 "{\"name\": \"known_double\", \"value\": 6.0, \"unit\": \"B\"}\n"
                                 "{\"name\": \"known_p50\", \"value\": 50.0, \"unit\": \"ns\"}\n"
                                 "{\"name\": \"known_p99\", \"value\": 99.0, \"unit\": \"ns\"}\n");
}

Test(bench, skips_what_cannot_run_unless_it_was_named)
{
    test_program *every = BENCH("--json"), *named = BENCH("absent");
    assert_exits(every, 0);
    assert_contains(every->err, "absent: skipped: no abacus here");
    assert_contains(every->out, "known");
    assert_exits(named, 1);
    assert_contains(named->err, "absent: no abacus here");
}

Test(bench, goes_on_after_a_crash_and_fails)
{
    test_program *bench = BENCH("--all");
    assert_exits(bench, 1);
    assert_contains(bench->err, "crashing: Killed");
    assert_contains(bench->out, "known");
}

Test(bench, gives_no_figure_when_a_peer_fails)
{
    test_program *bench = BENCH("wrong");
    assert_exits(bench, 1);
    assert_contains(bench->err, "a wrong byte");
    cr_assert_str_empty(bench->out);
}

Test(bench, lists_the_workloads_for_an_unknown_name_and_runs_none)
{
    test_program *bench = BENCH("known", "\033knwon");
    assert_exits(bench, 2);
    assert_contains(bench->err, "'\\x1bknwon'");
    assert_contains(bench->err, "crashing");
    cr_assert_str_empty(bench->out);
}

Test(bench, refuses_bad_options)
{
    const char *bad[] = {"--repeats=0", "--repeats=2x", "--repeats", "--busy=0", "--jsno", "-xy"};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        assert_exits(BENCH(bad[i]), 2);
}
