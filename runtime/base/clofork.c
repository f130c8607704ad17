/*
 * The table holds the inode of what was last made under each descriptor number. Nothing is erased
 * on close(): every socket and pipe has an inode of its own, so a number that has since been
 * closed, or reused by the program, no longer matches, and the child leaves it alone.
 */
#include "base/clofork.h"

#include "base/thread.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    dev_t device;
    ino_t inode; /* 0 if the number was never ours */
} file_identity;

/* Most processes need no more, and so allocate nothing that would outlive their runtimes. */
static file_identity low_numbers[1024];

static struct {
    /* fork() takes it too, so that it cannot fall between making a descriptor and noting it. */
    small_lock lock;
    file_identity *by_number;
    size_t capacity;
    unsigned generation;
} table = {.by_number = low_numbers, .capacity = sizeof low_numbers / sizeof *low_numbers};

_Thread_local bool clofork_suspended;

static void table_lock(void)
{
    lock_take(&table.lock);
}

static void table_unlock(void)
{
    lock_drop(&table.lock);
}

static bool table_reach(size_t number)
{
    if (number < table.capacity)
        return true;
    size_t capacity = 2 * number;
    file_identity *grown = calloc(capacity, sizeof *grown);
    if (!grown)
        return false;
    memcpy(grown, table.by_number, table.capacity * sizeof *grown);
    if (table.by_number != low_numbers)
        free(table.by_number);
    table.by_number = grown;
    table.capacity = capacity;
    return true;
}

/* Returns `fd`, or closes it and returns -1. */
static int table_note(int fd)
{
    assert_locked(&table.lock);
    struct stat file;
    if (fd < 0)
        return -1;
    if (fstat(fd, &file) != 0 || !table_reach((size_t)fd)) {
        close(fd);
        errno = ENOMEM;
        return -1;
    }
    table.by_number[fd] = (file_identity){file.st_dev, file.st_ino};
    return fd;
}

/*
 * The numbers stay taken, by a descriptor on which all I/O fails, because inherited objects still
 * hold them. Dropping the child's reference changes nothing for the parent, whereas shutdown() or
 * epoll_ctl() would act on what the two share.
 */
static void child_let_go(void)
{
    int saved_errno = errno, inert = open("/", O_PATH | O_CLOEXEC);
    for (int fd = 0; (size_t)fd < table.capacity && !clofork_suspended; fd++) {
        file_identity ours = table.by_number[fd];
        struct stat file;
        if (ours.inode && fstat(fd, &file) == 0 && file.st_dev == ours.device &&
            file.st_ino == ours.inode && dup3(inert, fd, O_CLOEXEC) < 0)
            close(fd);
    }
    if (inert >= 0)
        close(inert);
    table.generation++;
    table_unlock();
    errno = saved_errno;
}

__attribute__((constructor)) static void forks_watch(void)
{
    (void)pthread_atfork(table_lock, table_unlock, child_let_go);
}

unsigned fork_generation(void)
{
    return table.generation;
}

int clofork_socket(int family)
{
    table_lock();
    int fd = table_note(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    table_unlock();
    return fd;
}

int clofork_accept(int listening, struct sockaddr *from, socklen_t *length)
{
    table_lock();
    int fd = table_note(accept4(listening, from, length, SOCK_NONBLOCK | SOCK_CLOEXEC));
    table_unlock();
    return fd;
}

int clofork_dup(int fd, int least)
{
    table_lock();
    int made = table_note(fcntl(fd, F_DUPFD_CLOEXEC, least));
    table_unlock();
    return made;
}

int clofork_pipe(int ends[2])
{
    int made[2];
    table_lock();
    int result = pipe2(made, O_CLOEXEC);
    for (int i = 0; i < 2 && result == 0; i++) {
        if (table_note(made[i]) < 0) {
            close(made[1 - i]);
            result = -1;
        }
    }
    table_unlock();
    if (result == 0)
        memcpy(ends, made, sizeof made);
    return result;
}
