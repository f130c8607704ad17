/* `covey exec`, and ranks' output. Loopback addresses are hosts whose agents start without ssh. */
#include "tests/launcher/jobs.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/stat.h>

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

Test(exec, keeps_each_ranks_lines_whole_and_in_order_for_a_slow_reader)
{
    const char *pipeline =
        "\"$0\" exec --hosts 127.0.0.1,127.0.0.2 --mesh n=2 seq 50000 | "
        "{ sleep 1; awk '$2 != ++n[$1] || NF != 2 { exit 1 } END { print NR }'; }";
    test_program *job = program_start(ARGS("sh", "-c", pipeline, COVEY));
    assert_exits(job, 0);
    cr_assert_str_eq(job->out, "200000\n");
}

Test(exec, ends_when_nobody_reads)
{
    test_program *job = program_start(ARGS("sh", "-c", "\"$0\" exec yes | head -n 1", COVEY));
    assert_exits(job, 0);
    cr_assert_str_eq(job->out, "[0] y\n");
}

Test(exec, can_be_stopped_behind_a_reader_that_is_stuck)
{
    const char *path = test_format("%s/pipe", test_directory());
    assert_true(mkfifo(path, 0600) == 0);
    struct pollfd room = {open(path, O_RDWR | O_CLOEXEC), POLLOUT, 0};
    test_program *job =
        program_start(ARGS("sh", "-c", "exec \"$0\" exec yes >\"$1\"", COVEY, path));
    assert_eventually(poll(&room, 1, 0) == 0);

    /* Signals go to the controller for as long as there is one. The next is the launcher's. */
    kill(job->pid, SIGTERM);
    program_await(job, "terminated");
    assert_eventually(kill(job->pid, SIGTERM) == 0 && !process_alive(job->pid));
    assert_exits(job, 128 + SIGTERM);
    close(room.fd);
}

Test(exec, writes_a_file_for_each_rank)
{
    const char *directory = test_format("%s/new/logs", test_directory());
    for (int run = 0; run < 2; run++) {
        test_program *job = program_start(
            ARGS(COVEY, "exec", TWO_HOSTS, "--output", directory, "sh", "-c", "echo I am $RANK"));
        assert_exits(job, 0);
        cr_assert_str_empty(job->out);
        cr_assert_str_eq(test_read_file(test_format("%s/rank-1.log", directory), NULL), "I am 1\n");
    }
}

Test(exec, fails_if_output_is_lost)
{
    test_program *job = program_start(ARGS("sh", "-c", "\"$0\" exec echo hello >/dev/full", COVEY));
    assert_exits(job, 1);
    assert_contains(job->err, "No space left");
}
