/* Weight sync where it needs an RDMA device or several hosts. */
#include "tests/weights/programs.h"

#include <glob.h>
#include <stdio.h>
#include <unistd.h>

Test(verbs, weight_sync_copies_a_checkpoint)
{
    glob_t devices;
    int missing = glob("/sys/class/infiniband/*", 0, NULL, &devices);
    globfree(&devices);
    if (missing)
        cr_skip_test("no RDMA device: run it under scripts/with-softroce");
    copy_checkpoint("cpu", "verbs");
}

Test(cluster, trainers_send_one_model_for_eight_generators)
{
    if (access("/run/cluster", F_OK) != 0)
        cr_skip_test("no test hosts: run it under scripts/with-cluster");
    /* Nine hosts of its own, which do not see this one's temporary directory. */
    const char *checkpoint = built("tests/weights/relay.safetensors");
    assert_exits(program_run(ARGS("cp", make_checkpoint(4096), checkpoint)), 0);
    test_program *job = program_run(ARGS(
        test_format("%s/scripts/with-cluster", getenv("TEST_SOURCE")), "9", built("launcher/covey"),
        "run", "--hosts", "node1,node2,node3,node4,node5,node6,node7,node8,node9", WEIGHTS_JOB,
        "relay", checkpoint));
    (void)unlink(checkpoint);
    assert_exits(job, 0);
    printf("%s", job->out);
    for (int version = 1; version <= 2; version++) {
        const char *lead =
            test_format("version %d to 8 generators: the trainers' host sent ", version);
        assert_contains(job->out, lead);
        double models = strtod(strstr(job->out, lead) + strlen(lead), NULL);
        /* Version 2 has the same values, and so is an empty delta. */
        cr_assert(version == 1 ? models >= 1 && models <= 1.2 : models < 0.01, "%s", job->out);
    }
}
