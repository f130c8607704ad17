#include "tests/weights/programs.h"
#include "tests/weights/rig.h"

#include <signal.h>
#include <unistd.h>

Test(weight_sync, copies_a_checkpoint_on_shm)
{
    copy_checkpoint("cpu", "shm");
}

Test(weight_sync, copies_a_checkpoint_on_tcp)
{
    copy_checkpoint("cpu", "tcp");
}

Test(weight_sync, writes_the_checkpoints_own_values_after_steps_that_change_them)
{
    const char *original = make_checkpoint(9), *copy = test_format("%s.copy", original);
    const char *const steps[] = {"2", "3", "258"};
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        /* After the first round, it replaces the file that it reads. */
        test_program *job = program_run(
            ARGS(WEIGHT_SYNC, "--in", i ? copy : original, "--out", copy, "--steps", steps[i]));
        assert_exits(job, 0);
        assert_exits(program_run(ARGS("cmp", original, copy)), 0);
        const char *before = strstr(job->out, "hash ");
        for (const char *after; (after = strstr(before + 1, "hash ")); before = after)
            cr_assert(strncmp(before, after, strlen("hash ") + 16) != 0, "%s", job->out);
    }
}

Test(weight_sync, changes_its_own_model_at_each_step)
{
    test_program *job = program_run(ARGS(WEIGHT_SYNC, "--generators", "3", "--steps", "2"));
    assert_exits(job, 0);
    assert_contains(job->out, "step 2: shm, ");
    const char *first = strstr(job->out, "hash "), *second = strstr(first + 1, "hash ");
    cr_assert(strncmp(first, second, strlen("hash ") + 16) != 0, "%s", job->out);
    cr_assert_str_empty(job->err);
}

Test(weight_sync, says_what_is_wrong_with_its_flags_and_files)
{
    const char *damaged = make_checkpoint(1);
    assert_true(truncate(damaged, 1000) == 0);
    const char *const cases[][3] = {
        {"--trainers", "0", "--trainers takes a number"},
        {"--steps", "2x", "not \"2x\""},
        {"--device", "tpu", "cpu or cuda"},
        {"--colour", NULL, "unknown flag --colour"},
        {"--in", NULL, "--in needs a value"},
        {"stray", NULL, "unexpected argument"},
        {"--backend", "pigeon", "pigeon"},
        {"--in", damaged, "model.safetensors: the file is truncated"},
        {"--out", test_format("%s/copy", damaged), "cannot open its directory"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        test_program *job = program_run(ARGS(WEIGHT_SYNC, "--steps=1", cases[i][0], cases[i][1]));
        assert_exits(job, 1);
        assert_contains(job->err, cases[i][2]);
    }
}

Test(buffer_mesh, writes_a_checkpoint_into_another_at_the_controllers_request)
{
    test_program *job = program_run(ARGS(WEIGHTS_JOB, "buffers", make_checkpoint(601)));
    assert_exits(job, 0);
    assert_contains(job->out, "every generator equals the file");
}

Test(rl_loop, goes_on_after_a_generator_is_killed)
{
    test_program *job = program_run(ARGS(built("examples/rl_loop/rl_loop")));
    assert_exits(job, 0);
    assert_contains(job->out, "generator 1 was killed");
    assert_contains(job->out, "version 6 is served by every generator");
}

/* Sanitizers make filling and checking the pages ten times slower. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define KV_REQUESTS "3000"
#else
#define KV_REQUESTS "10000"
#endif

static test_program *start_service(const char *secret, const char *name, const char *address,
                                   const char *requests)
{
    return program_start(ARGS("env", test_format("COVEY_SECRET_FILE=%s", secret),
                              built(test_format("examples/kv_transfer/%s", name)), address,
                              requests));
}

static void kill_service(test_program *service)
{
    assert_true(kill(service->pid, SIGKILL) == 0);
    assert_exits(service, 128 + SIGKILL);
}

Test(kv_transfer, overwrites_no_reused_page_and_survives_restarts)
{
    const char *secret = make_secret();
    test_program *prefill = start_service(secret, "kv_prefill", "127.0.0.1:0", NULL);
    long port = strtol(program_await(prefill, "port ") + strlen("port "), NULL, 10);
    const char *address = test_format("127.0.0.1:%ld", port);

    test_program *decode = start_service(secret, "kv_decode", address, "1000000000");
    program_await(decode, "1000 requests so far");
    kill_service(decode);

    decode = start_service(secret, "kv_decode", address, KV_REQUESTS);
    program_await(decode, "1000 requests so far");
    kill_service(prefill);
    program_await(decode, "prefill is lost");
    prefill = start_service(secret, "kv_prefill", address, NULL);
    assert_exits(decode, 0);
    assert_contains(decode->out, KV_REQUESTS " requests: ");
    assert_contains(decode->out, "no reused page was overwritten");
    cr_assert(!strstr(decode->out, " 0 aborted"), "%s", decode->out);
    kill_service(prefill);
}
