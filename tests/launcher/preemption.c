/* examples/recovery on the test hosts: it must end with the weights of an undisturbed run. */
#include "tests/launcher/jobs.h"

#define STEPS "200"

static void directory_enter(void)
{
    if (access("/run/netns/node3", F_OK) != 0)
        cr_skip_test("needs the test hosts: scripts/with-cluster 3 scripts/test --suite cluster");
    jobs_isolate();
    assert_true(chdir(test_directory()) == 0);
}

TestSuite(preemption, .init = directory_enter);

static const char *expected_result(void)
{
    uint64_t sum = 0;
    for (uint64_t rank = 0; rank < 6; rank++) {
        uint64_t weight = rank;
        for (uint64_t step = 1; step <= strtoull(STEPS, NULL, 10); step++)
            weight = weight * 31 + step;
        sum += weight;
    }
    return test_format("the weights add up to %lu\n", (unsigned long)sum);
}

/* In a cluster of its own, which has a fourth host. */
Test(preemption, a_job_on_three_hosts_loses_one_and_goes_on_with_a_spare)
{
    static const char script[] = "\"$0\" run --hosts 'node[1-4]' \"$1\" 3 " STEPS " & job=$!; "
                                 "until [ -e latest ]; do sleep 0.02; done; "
                                 "cluster-cut node2; wait $job";
    static const char with_cluster[] = SOURCE_ROOT "/scripts/with-cluster";
    assert_true(chdir("/") == 0); /* the inner cluster covers the outer one's directories */
    test_program *job =
        program_start(ARGS("env", "-u", "COVEY_JOBS_DIR", "COVEY_LEASE=3s", with_cluster, "4", "sh",
                           "-c", test_format("cd $TMPDIR; %s", script), COVEY, RECOVERY));
    assert_exits(job, 0);
    assert_contains(job->out, "back to the latest checkpoint");
    assert_contains(job->out, expected_result());
    cr_assert_eq(count_of(job->err, "its host is lost"), 2, "%s", job->err);
    assert_contains(job->err, " (node2): ");
}

static bool file_has(const char *path, const char *text)
{
    return access(path, F_OK) == 0 && strstr(test_read_file(path, NULL), text);
}

Test(preemption, a_batch_job_is_warned_and_cancelled_and_its_last_step_is_saved)
{
    test_program *batch =
        program_start(ARGS("sbatch", "--parsable", "-N3", "--output=log", "--wrap",
                           test_format("exec %s run --slurm %s 3 1000000", COVEY, RECOVERY)));
    assert_exits(batch, 0);
    const char *id = test_format("%ld", strtol(batch->out, NULL, 10));
    assert_eventually(file_has("log", "saved step 20\n"));
    assert_exits(program_start(ARGS("scancel", "--signal=USR1", id)), 0);
    size_t saves = count_of(test_read_file("log", NULL), "saved step");
    assert_eventually(count_of(test_read_file("log", NULL), "saved step") > saves + 1);
    assert_exits(program_start(ARGS("scancel", id)), 0);
    assert_eventually(!*program_run(ARGS("squeue", "-h", "-j", id))->out);

    const char *log = test_read_file("log", NULL);
    uint64_t latest = *(uint64_t *)test_read_file("latest", NULL);
    assert_contains(log, test_format("pre-empted after step %lu\n", (unsigned long)latest));
    cr_assert_null(strstr(log, "restart"), "%s", log);
}
