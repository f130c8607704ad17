#include "base/clofork.h"
#include "base/limits.h"
#include "base/thread.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_socket(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode);
}

static void assert_succeeds(pid_t child)
{
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
}

Test(clofork, a_pipe_ends_though_a_forked_child_lives_on)
{
    int ours[2], release[2];
    char byte;
    assert_true(clofork_pipe(ours) == 0 && pipe(release) == 0);
    raise_descriptor_limit();
    int copy =
        clofork_dup(ours[1], sysconf(_SC_OPEN_MAX) > 2000 ? 2000 : 200); /* the table grows */
    assert_true(copy >= 0);
    pid_t child = fork();
    if (!child) /* the number stays taken, so that nothing else can come to have it */
        _exit(read(release[0], &byte, 1) != 1 || fcntl(copy, F_GETFD) != FD_CLOEXEC);
    close(ours[1]);
    close(copy);
    assert_true(read(ours[0], &byte, 1) == 0);
    assert_true(write(release[1], "x", 1) == 1);
    assert_succeeds(child);
}

Test(clofork, leaves_the_parents_descriptors_and_epoll_set_working)
{
    int ours[2], epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    assert_true(clofork_pipe(ours) == 0 && epoll_ctl(epoll, EPOLL_CTL_ADD, ours[0], &event) == 0);
    unsigned generation = fork_generation();
    pid_t child = fork();
    if (!child)
        _exit(epoll_ctl(epoll, EPOLL_CTL_DEL, ours[0], NULL) == 0 ||
              fork_generation() == generation);
    assert_succeeds(child);
    assert_true(fork_generation() == generation);
    assert_true(write(ours[1], "x", 1) == 1 && epoll_wait(epoll, &event, 1, 0) == 1);
}

Test(clofork, leaves_alone_a_number_that_the_program_has_reused)
{
    int ours = clofork_socket(AF_UNIX);
    close(ours);
    int theirs = socket(AF_UNIX, SOCK_STREAM, 0);
    assert_true(theirs == ours);
    pid_t child = fork();
    if (!child)
        _exit(!is_socket(theirs));
    assert_succeeds(child);
}

static void *make_sockets(void *stop)
{
    while (!atomic_load((_Atomic bool *)stop))
        close(clofork_socket(AF_UNIX));
    return NULL;
}

Test(clofork, no_fork_slips_between_making_a_socket_and_noting_it)
{
    _Atomic bool stop = false;
    pthread_t maker;
    int number = clofork_socket(AF_UNIX);
    close(number);
    assert_ok(thread_start("maker", make_sockets, &stop, &maker));
    for (int i = 0; i < 100; i++) {
        pid_t child = fork();
        if (!child)
            _exit(is_socket(number));
        assert_succeeds(child);
    }
    stop = true;
    pthread_join(maker, NULL);
}
