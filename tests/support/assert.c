#include "tests/support/inside.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MOST_TRIES = 60000
};

bool test_in_child;

void test_fail(const char *file, int line, const char *format, ...)
{
    char message[16384];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    /* Criterion leaves a failed test by longjmp, which only the test's own thread may do. */
    if (!test_in_child && gettid() == getpid())
        cr_assert_fail("%s:%d: %s", file, line, message);
    fprintf(stderr, "%s:%d: in a %s: %s\n", file, line, test_in_child ? "child" : "thread",
            message);
    _exit(EXIT_FAILURE);
}

void test_check_status(const char *file, int line, const char *expression, covey_status status,
                       covey_status expected)
{
    if (status != expected)
        test_fail(file, line, "%s: expected \"%s\", got \"%s\": %s", expression,
                  covey_status_name(expected), covey_status_name(status),
                  status == COVEY_OK ? "no error" : covey_error());
}

void test_check_contains(const char *file, int line, const char *text, const char *part)
{
    if (!text || !strstr(text, part))
        test_fail(file, line, "expected \"%s\" in: %s", part, text ? text : "NULL");
}

void test_check_exit(const char *file, int line, test_program *program, int expected)
{
    if (program_wait(program) != expected)
        test_fail(file, line, "expected exit status %d, got %d\nstderr: %s\nstdout: %s", expected,
                  program->status, program->err, program->out);
}

void test_retry(const char *file, int line, const char *condition, int tries)
{
    if (tries == MOST_TRIES)
        test_fail(file, line, "still false after a minute: %s", condition);
    usleep(1000);
}
