/* The other suites trust these helpers to notice a failure. */
#include "tests/support/support.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *double_it(void *number)
{
    *(int *)number *= 2;
    return NULL;
}

static void answer_from_a_thread(test_child *parent, void *arg)
{
    pthread_t thread;
    assert_true(pthread_create(&thread, NULL, double_it, arg) == 0);
    assert_true(pthread_join(thread, NULL) == 0);
    child_send(parent, arg, sizeof(int));
    child_meet(parent);
}

Test(child, gets_its_argument_and_may_start_threads)
{
    size_t descriptors = count_descriptors();
    int number = 21;
    test_child child = child_start(answer_from_a_thread, &number, sizeof number);
    child_receive(&child, &number, sizeof number);
    cr_assert_eq(number, 42);
    process_stop(child.pid);
    process_resume(child.pid);
    child_meet(&child);
    child_finish(&child);
    cr_assert_eq(count_descriptors(), descriptors);
}

static void fail_an_assertion(test_child *parent, void *arg)
{
    (void)parent, (void)arg;
    close(STDERR_FILENO);
    assert_ok(covey_fail(COVEY_IO, "on purpose"));
}

Test(child, exits_with_1_when_an_assertion_fails)
{
    test_child child = child_start(fail_an_assertion, NULL, 0);
    cr_assert_eq(child_wait(&child), 1);
}

static void start_a_sleeper(test_child *parent, void *arg)
{
    (void)arg;
    test_program *sleeper = program_start(ARGS("sleep", "600"));
    child_send(parent, &sleeper->pid, sizeof sleeper->pid);
    pause();
}

Test(child, takes_its_own_children_with_it)
{
    test_child child = child_start(start_a_sleeper, NULL, 0);
    pid_t sleeper;
    child_receive(&child, &sleeper, sizeof sleeper);
    cr_assert(process_alive(sleeper));
    child_kill(&child);
    assert_eventually(!process_alive(sleeper));
}

Test(program, gives_its_output_and_status)
{
    test_program *program = program_run(ARGS("sh", "-c", "echo one; echo two >&2; exit 3"));
    assert_exits(program, 3);
    cr_assert_str_eq(program->out, "one\n");
    cr_assert_str_eq(program->err, "two\n");
}

Test(program, can_be_awaited_and_signalled)
{
    test_program *program = program_start(ARGS("sh", "-c", "echo ready; exec sleep 600"));
    program_await(program, "ready");
    kill(program->pid, SIGINT);
    assert_exits(program, 128 + SIGINT);
}

Test(files, hold_what_the_same_seed_gives_again)
{
    setenv("TEST_SEED", "7", 1);
    test_random random = random_start();
    char written[10001], again[sizeof written];
    random_fill(&random, written, sizeof written);
    const char *path = test_format("%s/bytes", test_directory());
    test_write_file(path, written, sizeof written);

    size_t size;
    const char *contents = test_read_file(path, &size);
    random_fill(&(test_random){7}, again, sizeof again);
    cr_assert_eq(size, sizeof again);
    cr_assert_eq(memcmp(contents, again, size), 0);
}
