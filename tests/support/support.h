/*
 * What tests share: assertions, separate processes, temporary directories and random numbers.
 * Link `test_support_dep`. When something here cannot do its job, the test fails.
 */
#pragma once

#include <covey/status.h>
#include <criterion/criterion.h>
#include <sys/types.h>

/* ---- Assertions. Unlike Criterion's, these also work in a child, which then exits with 1. ---- */

_Noreturn void test_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void test_check_status(const char *file, int line, const char *expression, covey_status status,
                       covey_status expected);
void test_check_contains(const char *file, int line, const char *text, const char *part);

#define assert_true(condition)                                                                     \
    ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, "false: %s", #condition))

/* These print covey_error() when the status is not the one expected. */
#define assert_ok(expression)                                                                      \
    do {                                                                                           \
        covey_status assert_ok_status = (expression);                                              \
        if (assert_ok_status != COVEY_OK)                                                          \
            test_fail(__FILE__, __LINE__, "%s: %s: %s", #expression,                               \
                      covey_status_name(assert_ok_status), covey_error());                         \
    } while (0)
#define assert_status(expression, expected)                                                        \
    test_check_status(__FILE__, __LINE__, #expression, (expression), (expected))

#define assert_contains(text, part) test_check_contains(__FILE__, __LINE__, (text), (part))

/* `expression` gives `expected`, and covey_error() contains `part`. */
#define assert_fails(expression, expected, part)                                                   \
    (assert_status(expression, expected), assert_contains(covey_error(), part))

/* Looks every millisecond, for up to a minute. Only for what gives no event to wait on. */
#define assert_eventually(condition)                                                               \
    for (int assert_tries = 0; !(condition); assert_tries++)                                       \
    test_retry(__FILE__, __LINE__, #condition, assert_tries)
void test_retry(const char *file, int line, const char *condition, int tries);

/* ---- Processes. Each is killed when the thread that started it ends, however that happens. ----
 */

/* One end of the socket between a test and its child, and the process at the other end. */
typedef struct {
    pid_t pid;
    int socket;
} test_child;

typedef void test_child_fn(test_child *parent, void *arg);

/*
 * Runs `function` in a new process, with a copy of the `size` bytes at `arg`. The process is this
 * executable started afresh, so threads, CUDA and sanitizers work in it; it shares the environment
 * and the standard streams, but no variable, pointer or other descriptor.
 */
test_child child_start(test_child_fn *function, const void *arg, size_t size);

/* Exactly `size` bytes, in either direction. */
void child_send(test_child *other, const void *bytes, size_t size);
void child_receive(test_child *other, void *bytes, size_t size);

/* False once the other end has closed. */
bool child_try_receive(test_child *other, void *bytes, size_t size);

/* Returns when the other end has called it too. */
void child_meet(test_child *other);

/* Closes the socket and reaps the child. Returns its exit status, or 128 plus the signal. */
int child_wait(test_child *child);

/* As child_wait(), and the status must be 0. */
void child_finish(test_child *child);

/* SIGKILL, then child_wait(). */
void child_kill(test_child *child);

/* For any process of the test. process_stop() returns once every thread has stopped. */
void process_stop(pid_t pid);
void process_resume(pid_t pid);

/* For any process: whether it exists and is not a zombie. */
bool process_alive(pid_t pid);

/* A program whose output is captured. It reads /dev/null, and leads its own process group. */
typedef struct {
    pid_t pid;
    int status;      /* once it has ended: the exit status, or 128 plus the signal */
    char *out, *err; /* its output, as of the latest call below */
    int out_file, err_file;
} test_program;

/* An argument list: program_run(ARGS("ls", "-l")). For variables, use ARGS("env", "A=b", ...). */
#define ARGS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Searches PATH. The result lives as long as the test. */
test_program *program_start(const char *const *argv);

/* Waits until either stream contains `text`, and returns where; valid until the next call. */
const char *program_await(test_program *program, const char *text);

/* Waits for the end, and returns `status`. */
int program_wait(test_program *program);

/* program_start() and program_wait() in one. */
test_program *program_run(const char *const *argv);

/* Waits for the end, and prints the output if the status is not the one expected. */
#define assert_exits(program, expected) test_check_exit(__FILE__, __LINE__, (program), (expected))
void test_check_exit(const char *file, int line, test_program *program, int expected);

/* ---- Files and resources. Returned text lives as long as the test. ---- */

const char *test_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A new, empty directory, which is removed after the run even if the test crashes. */
const char *test_directory(void);

void test_write_file(const char *path, const void *bytes, size_t size);

/* A new file that only this user may read. */
const char *test_secret_file(const char *secret);

/* The contents, with a NUL after them. `size` may be NULL. */
char *test_read_file(const char *path, size_t *size);

/* This process's open descriptors, threads, and mappings whose name contains `part` ("": all). */
size_t count_descriptors(void);
size_t count_threads(void);
size_t count_mappings(const char *part);

/* ---- Random numbers ---- */

typedef struct {
    uint64_t state; /* any value is a good seed */
} test_random;

/* Seeded from TEST_SEED, or else by chance; prints the seed. */
test_random random_start(void);
uint64_t random_next(test_random *random);

/* From 0 to `bound` - 1. */
uint64_t random_below(test_random *random, uint64_t bound);
void random_fill(test_random *random, void *bytes, size_t size);
