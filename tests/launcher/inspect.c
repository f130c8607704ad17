/* `ps`, `top`, `stop` and traces. */
#include "tests/launcher/jobs.h"

#include <jansson.h>
#include <pty.h>
#include <sys/stat.h>
#include <sys/wait.h>

TestSuite(inspect, .init = jobs_isolate);

static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* The first element whose `key` is `value`. */
static json_t *element_with(const json_t *list, const char *key, const char *value)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (strcmp(text_at(json_array_get(list, i), key), value) == 0)
            return json_array_get(list, i);
    }
    test_fail(__FILE__, __LINE__, "no %s is %s in %s", key, value, json_dumps(list, 0));
}

static const char *ps(const char *option)
{
    test_program *covey = program_start(ARGS(COVEY, "ps", "--timeout", "30s", option));
    assert_exits(covey, 0);
    return covey->out;
}

Test(inspect, finds_a_stuck_handler_while_every_worker_is_stuck)
{
    test_program *job =
        program_start(ARGS("env", "COVEY_WORKERS=2", "SUBJECT_WRITES=1", COVEY, "run", "--hosts",
                           "127.0.0.1,127.0.0.2", "-x", "SUBJECT_WRITES", SUBJECT, "stuck", "1"));
    program_await(job, "stuck 1\n");
    assert_eventually(count_of(ps(NULL), "on_never_returns for ") == 4 &&
                      strstr(ps(NULL), "queued"));
    const char *tree = ps("subject");
    assert_contains(tree, "hosts 2  procs 2  handlers running 4\n");
    assert_contains(tree, " for sleeper in proc 0 (covey.Values)");
    assert_contains(tree, "tcp: 65.5 kB written");
    cr_assert_null(strchr(tree, '\033'));

    json_t *root = json_loads(ps("--json"), 0, NULL);
    const json_t *proc = element_with(json_object_get(root, "processes"), "role", "proc");
    cr_assert_eq(json_integer_value(json_object_get(proc, "pid")), await_rank(job, 0).proc);
    const json_t *actor = element_with(json_object_get(proc, "actors"), "state", "running");
    cr_assert_str_eq(text_at(actor, "handler"), "on_never_returns");
    cr_assert_gt(json_real_value(json_object_get(actor, "handler_seconds")), 0);
    json_decref(root);

    const char *metrics = ps("--prometheus");
    assert_contains(metrics, "# TYPE covey_running_handlers gauge\n");
    const char *written = strstr(metrics, "\"} 65536\n"), *labels = ",backend=\"tcp\",peer=\"";
    cr_assert(written && strncmp(written - 16 - strlen(labels), labels, strlen(labels)) == 0, "%s",
              metrics);
    cr_assert_eq(count_of(metrics, "\ncovey_up{"), 5);
    /* Nothing else tells apart procs of one rank that different processes have spawned. */
    cr_assert_eq(count_of(metrics, ",process=\""), count_of(metrics, "\ncovey_"));

    assert_exits(program_start(ARGS(COVEY, "stop")), 0);
    assert_exits(job, 128 + SIGTERM);
}

Test(inspect, names_a_process_that_does_not_answer)
{
    test_program *job = program_start(ARGS(SUBJECT, "hold", "2"));
    pid_t proc = await_rank(job, 1).proc;
    kill(proc, SIGSTOP);
    const char *tree = program_run(ARGS(COVEY, "ps"))->out;
    kill(proc, SIGCONT);
    assert_contains(strstr(tree, "proc 1"), "silent");
    assert_contains(tree, "worker");
}

Test(inspect, keeps_records_private_and_forgets_ended_jobs)
{
    test_program *first = program_start(ARGS(SUBJECT, "hold", "1"));
    test_program *second = program_start(ARGS(SUBJECT, "hold", "1"));
    await_rank(first, 0);
    await_rank(second, 0);
    const char *directory = getenv("COVEY_JOBS_DIR");
    cr_assert_str_eq(program_run(ARGS("find", directory, "-printf", "%m "))->out, "700 600 600 ");

    test_program *stop = program_start(ARGS(COVEY, "stop"));
    assert_exits(stop, 1);
    assert_contains(stop->err, "2 jobs are running");
    assert_exits(program_start(ARGS(COVEY, "stop", "--kill", test_format("%d", first->pid))), 0);
    assert_exits(first, 128 + SIGKILL);
    cr_assert_eq(count_of(ps("--json"), "\n"), 1);
    kill(second->pid, SIGTERM);
    program_wait(second);
    cr_assert_str_empty(ps("--json"));
    assert_true(rmdir(directory) == 0 && mkdir(directory, 0) == 0 && chmod(directory, 0777) == 0);
    assert_contains(program_run(ARGS(COVEY, "ps"))->err, "others can write to");
}

Test(inspect, top_draws_until_q_and_restores_the_screen)
{
    test_program *job = program_start(ARGS(SUBJECT, "hold", "1"));
    await_rank(job, 0);
    int terminal;
    setenv("TERM", "xterm", true);
    unsetenv("NO_COLOR");
    pid_t top = forkpty(&terminal, NULL, NULL, &(struct winsize){.ws_row = 20, .ws_col = 100});
    assert_true(top >= 0);
    if (!top) {
        execl(COVEY, COVEY, "top", "--interval", "50ms", NULL);
        _exit(127);
    }
    static char screen[1 << 20];
    bool pressed = false;
    for (ssize_t used = 0, count;
         (count = read(terminal, screen + used, sizeof screen - 1 - (size_t)used)) > 0;
         used += count) {
        if (!pressed && strstr(screen, "% CPU"))
            pressed = write(terminal, "q", 1) == 1;
    }
    int status;
    assert_true(waitpid(top, &status, 0) == top && status == 0);
    assert_contains(screen, "\033[1mjob ");
    assert_contains(screen, "worker");
    assert_contains(screen, "\033[?1049l");
}

static double number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

Test(inspect, trace_has_handlers_calls_and_transfers_on_one_clock)
{
    const char *path = test_format("%s/trace.json", test_directory());
    assert_exits(program_start(ARGS(COVEY, "run", "--hosts", "127.0.0.1,127.0.0.2", "--trace", path,
                                    "-x", "SUBJECT_WRITES=1", SUBJECT, "once", "1")),
                 0);
    const char *text = test_read_file(path, NULL);
    cr_assert_eq(count_of(text, "\"process_name\""), 3, "%s", text);
    cr_assert_eq(count_of(text, "\"worker.on_values\""), 2 * 12, "%s", text);
    cr_assert_eq(count_of(text, "\"write on tcp\""), 2 * 2, "%s", text);

    json_t *events = json_loads(text, 0, NULL);
    const json_t *call = element_with(events, "name", "call covey.Ref");
    const json_t *handler = element_with(events, "name", "worker.on_offer");
    cr_assert_lt(number_at(call, "ts"), number_at(handler, "ts"));
    cr_assert_neq(number_at(call, "pid"), number_at(handler, "pid"));
    json_decref(events);
}
