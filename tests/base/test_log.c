#include "base/log.h"
#include "base/thread.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static void log_into_full_pipe(test_child *parent, void *arg)
{
    (void)parent, (void)arg;
    static char text[1 << 20];
    int ends[2], usual = dup(STDERR_FILENO);
    assert_true(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
    ssize_t room = fcntl(ends[1], F_SETPIPE_SZ, 4096);
    ssize_t written = write(ends[1], text, (size_t)room);
    thread_must_not_block = true;
    log_write(COVEY_LOG_WARNING, "first");
    log_write(COVEY_LOG_WARNING, "second");
    ssize_t drained = read(ends[0], text, sizeof text);
    log_write(COVEY_LOG_WARNING, "third");
    (void)!read(ends[0], text, sizeof text);
    assert_true(dup2(usual, STDERR_FILENO) == STDERR_FILENO && written == room && drained == room);
    assert_contains(text, "stderr was full, and lost 2 lines\ncovey: warning: third\n");
}

Test(log, counts_the_lines_that_a_loop_would_have_to_wait_for)
{
    test_child logger = child_start(log_into_full_pipe, NULL, 0);
    child_finish(&logger);
}

static void log_into_full_socket(test_child *parent, void *arg)
{
    (void)parent, (void)arg;
    static char text[1 << 16];
    int ends[2], usual = dup(STDERR_FILENO);
    assert_true(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 &&
                dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
    while (send(ends[1], text, sizeof text, MSG_DONTWAIT) > 0)
        continue;
    thread_must_not_block = true;
    log_write(COVEY_LOG_WARNING, "first");
    while (recv(ends[0], text, sizeof text, MSG_DONTWAIT) > 0)
        continue;
    log_write(COVEY_LOG_WARNING, "second");
    (void)!read(ends[0], text, sizeof text);
    assert_true(dup2(usual, STDERR_FILENO) == STDERR_FILENO);
    assert_contains(text, "stderr was full, and lost 1 lines\ncovey: warning: second\n");
}

Test(log, waits_for_no_socket_either)
{
    test_child logger = child_start(log_into_full_socket, NULL, 0);
    child_finish(&logger);
}

static void log_into_closed_pipe(test_child *parent, void *arg)
{
    (void)parent, (void)arg;
    int ends[2], usual = dup(STDERR_FILENO);
    (void)signal(SIGPIPE, SIG_DFL);
    assert_true(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) == STDERR_FILENO);
    close(ends[0]);
    log_write(COVEY_LOG_WARNING, "by the program's thread");
    thread_must_not_block = true;
    log_write(COVEY_LOG_WARNING, "by a worker");
    assert_true(dup2(usual, STDERR_FILENO) == STDERR_FILENO);
}

Test(log, that_nobody_reads_does_not_end_the_program)
{
    test_child logger = child_start(log_into_closed_pipe, NULL, 0);
    child_finish(&logger);
}
