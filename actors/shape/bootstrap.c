/*
 * COVEY_TICKET_FD stays set after the descriptor is closed, here and in child processes, where the
 * number may mean another file. So a bootstrap is recognised by its seals and its first bytes, and
 * anything else is left alone.
 */
#include "actors/shape/bootstrap.h"

#include "base/settings.h"
#include "base/status.h"
#include "conn/handshake.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define BOOTSTRAP_SEALS (F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE)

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

covey_status bootstrap_take(arena *memory, const Wire__Bootstrap **bootstrap)
{
    int fd = (int)setting_number(SETTING_TICKET_FD);
    char start[sizeof mark];
    struct stat file;
    *bootstrap = NULL;
    if (fd < 0 || (fcntl(fd, F_GET_SEALS) & BOOTSTRAP_SEALS) != BOOTSTRAP_SEALS ||
        pread(fd, start, sizeof start, 0) != sizeof start ||
        memcmp(start, mark, sizeof mark) != 0 || fstat(fd, &file) != 0)
        return COVEY_OK;
    size_t length = (size_t)file.st_size - sizeof mark;
    uint8_t *bytes = arena_alloc(memory, length);
    covey_status status = bytes ? COVEY_OK : fail_no_memory();
    if (bytes && pread(fd, bytes, length, sizeof mark) != (ssize_t)length)
        status = fail_errno(errno, "cannot read this process's bootstrap");
    close(fd);
    COVEY_TRY(status);
    COVEY_TRY(decode_message(&wire__bootstrap__descriptor, bytes, length, memory, bootstrap));
    if ((*bootstrap)->secret.len != SECRET_BYTES)
        return fail(COVEY_CORRUPT, "this process's bootstrap has no secret");
    return COVEY_OK;
}
