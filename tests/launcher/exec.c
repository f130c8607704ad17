/* `covey exec`. Loopback addresses are hosts whose agents start without ssh. */
#include "tests/launcher/jobs.h"

#define TWO_HOSTS "--hosts", "127.0.0.1,127.0.0.2"

TestSuite(exec, .init = jobs_isolate);

Test(exec, gives_torchruns_variables)
{
    const char *script =
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE "
        "$ROLE_RANK/$ROLE_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT $MINE";
    test_program *job =
        program_start(ARGS(COVEY, "exec", TWO_HOSTS, "--mesh", "a=1,b=2", "--master-port", "1234",
                           "-x", "MINE=a b", "--", "sh", "-c", script));
    assert_exits(job, 0);
    for (int rank = 0; rank < 4; rank++)
        assert_contains(job->out, test_format("[%d] %d/4 %d/2 %d/2 %d/4 127.0.0.1:1234 a b\n", rank,
                                              rank, rank % 2, rank / 2, rank));
    cr_assert_str_empty(job->err);
}

Test(exec, ends_with_the_first_failure)
{
    const char *script = "[ $RANK = 2 ] && { echo last words >&2; eval \"$0\"; }; exec sleep 600";
    test_program *job = program_start(
        ARGS(COVEY, "exec", TWO_HOSTS, "--mesh", "n=2", "sh", "-c", script, "exit 7"));
    assert_exits(job, 7);
    assert_contains(job->err, "[2] last words\n");
    cr_assert_eq(count_of(job->err, "covey: "), 1, "%s", job->err);
    assert_exits(
        program_start(ARGS(COVEY, "exec", "--mesh", "n=3", "sh", "-c", script, "kill -9 $$")),
        128 + SIGKILL);
    assert_exits(program_start(ARGS(COVEY, "exec", "false")), 1);
    job = program_start(ARGS(COVEY, "exec", "no-such-program"));
    assert_exits(job, 127);
    assert_contains(job->err, "no-such-program");
}

Test(exec, waits_for_the_slowest_rank)
{
    test_program *job = program_start(ARGS(COVEY, "exec", "--mesh", "n=2", "sh", "-c",
                                           "[ $RANK = 0 ] || sleep 0.3; printf done"));
    assert_exits(job, 0);
    cr_assert_str_eq(job->out, "[0] done\n[1] done\n");
}

Test(exec, places_ranks)
{
    test_program *job =
        program_start(ARGS("env", "CUDA_VISIBLE_DEVICES=5,7", COVEY, "exec", "--mesh", "gpus=2",
                           "--gpus-per-rank", "1", "printenv", "CUDA_VISIBLE_DEVICES"));
    assert_exits(job, 0);
    assert_contains(job->out, "[0] 5\n");
    assert_contains(job->out, "[1] 7\n");
    job = program_start(ARGS(COVEY, "exec", "--cpus-per-rank", "1", "--numa", "nproc"));
    assert_exits(job, 0);
    cr_assert_str_eq(job->out, "[0] 1\n");
    job = program_start(ARGS(COVEY, "exec", "--cpus-per-rank", "60000", "true"));
    assert_exits(job, 126);
    assert_contains(job->err, "too few CPUs");
}
