/*
 * COVEY_TICKET_FD stays set after the descriptor is closed, here and in child processes, where the
 * number may mean another file. So a bootstrap is recognised by its seals and its first bytes, and
 * anything else is left alone.
 *
 * Many processes may inherit one bootstrap: a wrapper such as a shell or a debugger, the real
 * program, and that program's workers. It belongs to the first that loads this library.
 */
#include "actors/shape/bootstrap.h"

#include "base/log.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/handshake.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define BOOTSTRAP_SEALS (F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE)

#define PF_FORKNOEXEC 0x40 /* among the flags in /proc/PID/stat */

static const char mark[16] = "covey ticket\r\n\x1a\n";

covey_status bootstrap_write(const Wire__Bootstrap *bootstrap, int *fd)
{
    size_t length = sizeof mark + wire__bootstrap__get_packed_size(bootstrap);
    uint8_t *bytes = malloc(length);
    if (!bytes)
        return fail_no_memory();
    memcpy(bytes, mark, sizeof mark);
    wire__bootstrap__pack(bootstrap, bytes + sizeof mark);
    int first = memfd_create("covey-bootstrap", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* Well above the descriptors that shell scripts redirect. */
    int made = first < 0 ? -1 : fcntl(first, F_DUPFD_CLOEXEC, 20);
    bool written = made >= 0 && write(made, bytes, length) == (ssize_t)length &&
                   fcntl(made, F_ADD_SEALS, BOOTSTRAP_SEALS) == 0;
    covey_status status =
        written ? COVEY_OK : fail_errno(errno, "cannot make a process's bootstrap");
    explicit_bzero(bytes, length);
    free(bytes);
    if (first >= 0)
        close(first);
    if (written)
        *fd = made;
    else if (made >= 0)
        close(made);
    return status;
}

/* The descriptor and its size, or -1. */
static int bootstrap_find(off_t *size)
{
    int fd = (int)setting_number(SETTING_TICKET_FD);
    char start[sizeof mark];
    struct stat file;
    if (fd < 0 || (fcntl(fd, F_GET_SEALS) & BOOTSTRAP_SEALS) != BOOTSTRAP_SEALS ||
        pread(fd, start, sizeof start, 0) != sizeof start ||
        memcmp(start, mark, sizeof mark) != 0 || fstat(fd, &file) != 0)
        return -1;
    *size = file.st_size;
    return fd;
}

/* Asks the kernel, since a Python worker may load this library only after the fork. */
static bool is_forked_worker(void)
{
    char text[256] = "";
    int fd = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    const char *name_end = read(fd, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(fd);
    int flags_at = 0;
    if (name_end)
        (void)sscanf(name_end, ") %*s %*s %*s %*s %*s %*s %n", &flags_at);
    return flags_at && (strtoul(name_end + flags_at, NULL, 10) & PF_FORKNOEXEC);
}

/* A POSIX lock belongs to one process: it keeps the lock across exec, and its children lack it. */
static bool bootstrap_reserve(int fd)
{
    return !is_forked_worker() && (fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0 ||
                                   (errno != EAGAIN && errno != EACCES));
}

/* So that children which start before this process joins do not take its place. */
__attribute__((constructor)) static void bootstrap_reserve_at_load(void)
{
    int saved_errno = errno;
    off_t size;
    int fd = bootstrap_find(&size);
    if (fd >= 0)
        (void)bootstrap_reserve(fd);
    errno = saved_errno;
}

/*
 * The lock ends with its process, but a place in a job can be taken only once. All who inherit the
 * descriptor share its offset, which the writer left at the end; the first to move it wins.
 */
static bool bootstrap_claim(int fd, off_t size)
{
    return bootstrap_reserve(fd) && lseek(fd, 1, SEEK_CUR) == size + 1;
}

covey_status bootstrap_take(arena *memory, const Wire__Bootstrap **bootstrap)
{
    off_t size;
    int fd = bootstrap_find(&size);
    *bootstrap = NULL;
    if (fd < 0)
        return COVEY_OK;
    size_t length = (size_t)size - sizeof mark;
    uint8_t *bytes = arena_alloc(memory, length);
    covey_status status = bytes ? COVEY_OK : fail_no_memory();
    if (bytes && pread(fd, bytes, length, sizeof mark) != (ssize_t)length)
        status = fail_errno(errno, "cannot read this process's bootstrap");
    bool claimed = status == COVEY_OK && bootstrap_claim(fd, size);
    close(fd);
    COVEY_TRY(status);
    const Wire__Bootstrap *found;
    COVEY_TRY(decode_message(&wire__bootstrap__descriptor, bytes, length, memory, &found));
    if (found->secret.len != SECRET_BYTES)
        return fail(COVEY_CORRUPT, "this process's bootstrap has no secret");
    if (claimed)
        *bootstrap = found;
    else /* usual for a rank's workers; but a second controller would miss its hosts in silence */
        log_write(
            found->agent ? COVEY_LOG_INFO : COVEY_LOG_WARNING,
            "this process starts a job of its own, on this host alone: it is a forked worker, "
            "or another process has its place in the job that it was started in");
    return COVEY_OK;
}
