/* Every rank has the job's environment, limits, directory and program. */
#include "tests/launcher/jobs.h"

#include <stdio.h>
#include <sys/stat.h>

TestSuite(alike, .init = jobs_isolate);

/* A stand-in for ssh: runs `login` and then the agent, with next to no environment, elsewhere. */
static void login_set(const char *login)
{
    const char *path = test_format("%s/ssh", test_directory());
    const char *script =
        test_format("for last; do :; done; cd /; exec env -i ASAN_OPTIONS=\"$ASAN_OPTIONS\" "
                    "TSAN_OPTIONS=\"$TSAN_OPTIONS\" PATH=/usr/bin:/bin sh -c \"%s; $last\"\n",
                    login);
    test_write_file(path, script, strlen(script));
    assert_true(setenv("COVEY_SSH", test_format("sh %s", path), true) == 0);
    assert_true(setenv("COVEY_INTERFACE", "lo", true) == 0);
}

#define HERE_AND_THERE "--hosts", "localhost,me@127.0.0.2"

static test_program *run_after(const char *setup, const char *const *argv)
{
    const char *words[24] = {"sh", "-c", test_format("%s; exec \"$@\"", setup), "sh"};
    for (size_t i = 0; argv[i]; i++)
        words[4 + i] = argv[i];
    return program_start(words);
}

Test(alike, ranks_get_the_jobs_variables_umask_limits_and_directory)
{
    login_set("umask 0; ulimit -Ss 4000; export STRAY=1 HOME=/there NIC=mlx5_9");
    const char *directory = test_directory();
    const char *tool = test_format("%s/tool", directory);
    const char *script =
        "#!/bin/sh\necho \"$SEED|$STRAY|$(umask)|$(ulimit -s)|$(ulimit -n)|$PWD\"\n"
        "echo \"own $HOME $NIC\"\n";
    test_write_file(tool, script, strlen(script));
    assert_true(chmod(tool, 0700) == 0);
    test_program *job = run_after(
        test_format("cd %s; umask 027; ulimit -Ss 7000; ulimit -n 900; export SEED='7 \"x\"' "
                    "HOME=/here NIC=mlx5_0 COVEY_HOST_VARIABLES='A,NI*' PATH=%s:$PATH",
                    directory, directory),
        ARGS(COVEY, "exec", HERE_AND_THERE, "tool"));
    assert_exits(job, 0);
    const char *line = test_format("] 7 \"x\"||0027|7000|900|%s\n", directory);
    cr_assert_eq(count_of(job->out, line), 2, "%s", job->out);
    assert_contains(job->out, "[0] own /here mlx5_0\n");
    assert_contains(job->out, "[1] own /there mlx5_9\n");
}

Test(alike, a_host_that_allows_less_stack_says_so)
{
    login_set("ulimit -s 4000");
    test_program *job = run_after("ulimit -Ss 7000", ARGS(COVEY, "exec", HERE_AND_THERE, "true"));
    assert_exits(job, 126);
    assert_contains(job->err, "allows `ulimit -s 4000` at most");
}

/* The login runs after the launcher has changed to it, and before the procs start. */
Test(alike, a_missing_directory_is_an_error)
{
    const char *directory = test_directory();
    login_set(test_format("rmdir %s", directory));
    test_program *job =
        run_after(test_format("cd %s", directory), ARGS(COVEY, "exec", HERE_AND_THERE, "true"));
    cr_assert_neq(program_wait(job), 0);
    assert_contains(job->err, "working directory");
}

static const char *saver_copy(const char *directory, const char *from)
{
    const char *path = test_format("%s/saver", directory), *draft = test_format("%s.new", path);
    assert_exits(program_start(ARGS("cp", from, draft)), 0);
    assert_true(rename(draft, path) == 0);
    return path;
}

Test(alike, a_respawn_runs_the_jobs_own_build_after_it_is_rebuilt_or_deleted)
{
    assert_true(setenv("LD_LIBRARY_PATH", BUILD_ROOT, true) == 0);
    const char *directory = test_directory(), *path = saver_copy(directory, SAVER);
    test_program *job = program_start(ARGS(COVEY, "run", "--hosts", "127.0.0.2", path, "restart"));
    program_await(job, "[1] life 0 of build 1");
    program_await(job, "[0] life 0 of build 1");
    saver_copy(directory, REBUILT_SAVER);
    kill(await_rank(job, 1).proc, SIGKILL);
    program_await(job, "[1] life 1 of build 1");
    assert_true(unlink(path) == 0);
    kill(await_rank(job, 0).proc, SIGKILL);
    program_await(job, "[0] life 1 of build 1");
}

/* The controller is started through a descriptor, so that its path can hold something else. */
static test_program *run_with_another_at_its_path(const char *other, const char *option)
{
    assert_true(setenv("LD_LIBRARY_PATH", BUILD_ROOT, true) == 0);
    const char *path = saver_copy(test_directory(), SAVER);
    const char *swap = other ? test_format("cp %s $0.new; mv $0.new $0", other) : "rm $0";
    return program_start(ARGS(COVEY, "run", "--hosts", "127.0.0.2", option, "sh", "-c",
                              test_format("exec 9<$0; %s; exec /proc/self/fd/9", swap), path));
}

Test(alike, a_host_with_another_program_or_none_fails_unless_it_is_sent)
{
    test_program *job = run_with_another_at_its_path(REBUILT_SAVER, "-xA=b");
    assert_exits(job, 1);
    assert_contains(job->err, "is not the program that the job began with");
    job = run_with_another_at_its_path(NULL, "-xA=b");
    assert_exits(job, 1);
    assert_contains(job->err, "No such file or directory; copy it here, or use `--send-program`");

    job = run_with_another_at_its_path(REBUILT_SAVER, "-xCOVEY_PROGRAM=any");
    program_await(job, "[1] life 0 of build 2");
    job = run_with_another_at_its_path(REBUILT_SAVER, "--send-program");
    program_await(job, "[1] life 0 of build 1");
    job = run_with_another_at_its_path(NULL, "--send-program");
    program_await(job, "[1] life 0 of build 1");
}
