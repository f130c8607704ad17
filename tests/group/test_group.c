/* Runs group-job and the examples, whose ranks are separate processes that check themselves. */
#include "tests/support/support.h"

#include <covey/cuda.h>
#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BUILT(path) test_format("%s/%s", getenv("TEST_BUILD"), (path))
#define JOB BUILT("tests/group/group-job")
#define ONE_TO_NINE "1", "2", "3", "4", "5", "6", "7", "8", "9"

#define PROPERTY(backend, memory, largest, ...)                                                    \
    property_holds(ARGS(JOB, "property", backend, memory, seed(), largest, __VA_ARGS__))

static const char *seed(void)
{
    test_random random = random_start();
    return test_format("%" PRIu64, random_next(&random));
}

static void property_holds(const char *const *command)
{
    test_program *job = program_run(command);
    assert_exits(job, 0);
    for (const char *const *ranks = command + 6; *ranks; ranks++)
        assert_contains(job->out, test_format("%s ranks agree with the plain loop", *ranks));
}

Test(collectives, equal_a_plain_loop_on_shm)
{
    PROPERTY("shm", "host", "2600000", ONE_TO_NINE);
}

Test(collectives, equal_a_plain_loop_on_tcp)
{
    PROPERTY("tcp", "host", "2600000", ONE_TO_NINE);
}

Test(verbs, collectives_equal_a_plain_loop)
{
    glob_t devices;
    int missing = glob("/sys/class/infiniband/*", 0, NULL, &devices);
    globfree(&devices);
    if (missing)
        cr_skip_test("no RDMA device: run it under scripts/with-softroce");
    PROPERTY("verbs", "host", "100000", ONE_TO_NINE);
}

static void gpu_require(void)
{
    int32_t count = 0;
    if (covey_cuda_device_count(&count) != COVEY_OK || !count)
        cr_skip_test("no GPU: %s", covey_error());
}

Test(gpu, collectives_equal_a_plain_loop)
{
    gpu_require();
    PROPERTY("any", "gpu", "9000000", ONE_TO_NINE);
}

Test(gpu, collectives_equal_a_plain_loop_when_staged)
{
    gpu_require();
    PROPERTY("tcp", "gpu", "1000000", "3");
}

/* The stand-in's memory cannot be shared between processes. */
Test(standin, collectives_equal_a_plain_loop)
{
    PROPERTY("tcp", "gpu", "1000000", "1", "2", "3");
}

static void play(const char *scenario)
{
    assert_exits(program_run(ARGS(JOB, scenario, "shm")), 0);
    assert_exits(program_run(ARGS(JOB, scenario, "tcp")), 0);
}

Test(groups, form_along_each_dimension_at_once)
{
    play("slices");
}

Test(groups, name_a_dead_rank_and_give_its_replacement_the_newest_state)
{
    play("replacement");
}

Test(groups, form_again_without_a_dead_rank_if_asked_to)
{
    play("survivors");
}

Test(groups, let_the_others_finish_what_a_leaver_has_finished)
{
    play("early_leaver");
}

Test(groups, name_a_rank_that_makes_another_collective)
{
    play("disagreement");
}

Test(groups, end_everywhere_when_one_rank_is_refused)
{
    play("refusals");
}

Test(groups, refuse_an_unknown_backend_at_the_join)
{
    assert_exits(program_run(ARGS(JOB, "unknown_backend", "any")), 0);
}

Test(groups, end_everywhere_when_one_rank_cancels_or_times_out)
{
    play("giving_up");
}

Test(groups, let_a_cancelled_call_wake_the_handler_that_drives_a_collective)
{
    play("woken");
}

Test(groups, do_not_form_with_a_rank_that_has_gone_since_it_asked)
{
    play("ghost");
}

Test(groups, do_not_form_with_a_join_that_was_cancelled)
{
    play("cancelled_join");
}

Test(groups, ignore_the_rounding_mode_of_the_program)
{
    play("rounding");
}

/* Its last line, with the accuracy and a hash of the weights. */
static const char *trained(const char *const *command, bool restarts)
{
    test_program *job = program_run(command);
    assert_exits(job, 0);
    assert_true(!strstr(job->err, "restart 1 of") == !restarts);
    const char *result = strstr(job->out, "accuracy ");
    assert_true(result && strtod(result + strlen("accuracy "), NULL) > 0.95);
    return result;
}

#define EXAMPLE BUILT("examples/data_parallel/data_parallel")

Test(data_parallel, ends_with_the_same_weights_when_a_rank_is_killed)
{
    cr_assert_str_eq(trained(ARGS(EXAMPLE), false), trained(ARGS(EXAMPLE, "700"), true));
}

Test(cluster, data_parallel_ends_with_the_same_weights_when_a_rank_is_killed)
{
    if (access("/run/cluster", F_OK) != 0)
        cr_skip_test("no test hosts: run it under scripts/with-cluster");
#define ON_THREE_HOSTS BUILT("launcher/covey"), "run", "--hosts", "node1,node2,node3", EXAMPLE
    cr_assert_str_eq(trained(ARGS(ON_THREE_HOSTS), false),
                     trained(ARGS(ON_THREE_HOSTS, "700"), true));
}

Test(cluster, data_parallel_gives_up_when_no_backend_joins_its_ranks)
{
    if (access("/run/cluster", F_OK) != 0)
        cr_skip_test("no test hosts: run it under scripts/with-cluster");
    test_program *job = program_run(ARGS("env", "COVEY_DIRECT=required", ON_THREE_HOSTS));
    assert_exits(job, 1);
    assert_contains(job->err, "COVEY_DIRECT is required");
}
