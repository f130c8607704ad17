/*
 * The variable that names the descriptor outlives it, in this process and in its children. So a
 * ticket is known by its seals and its first bytes, and anything else there is left alone.
 */
#include "actors/job/ticket.h"

#include "base/settings.h"
#include "base/status.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define TICKET_SEALS (F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE)

static const char mark[16] = "covey ticket\r\n\x1a\n";

covey_status ticket_write(const Wire__Ticket *ticket, int *fd)
{
    size_t length = sizeof mark + wire__ticket__get_packed_size(ticket);
    uint8_t *bytes = malloc(length);
    if (!bytes)
        return fail_no_memory();
    memcpy(bytes, mark, sizeof mark);
    wire__ticket__pack(ticket, bytes + sizeof mark);
    int first = memfd_create("covey-ticket", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* Well above the descriptors that shell scripts redirect. */
    int made = first < 0 ? -1 : fcntl(first, F_DUPFD_CLOEXEC, 20);
    bool written = made >= 0 && write(made, bytes, length) == (ssize_t)length &&
                   fcntl(made, F_ADD_SEALS, TICKET_SEALS) == 0;
    covey_status status = written ? COVEY_OK : fail_errno(errno, "cannot make a process's ticket");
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

covey_status ticket_take(arena *memory, const Wire__Ticket **ticket)
{
    int fd = (int)setting_number(SETTING_TICKET_FD);
    char start[sizeof mark];
    struct stat file;
    *ticket = NULL;
    if (fd < 0 || (fcntl(fd, F_GET_SEALS) & TICKET_SEALS) != TICKET_SEALS ||
        pread(fd, start, sizeof start, 0) != sizeof start ||
        memcmp(start, mark, sizeof mark) != 0 || fstat(fd, &file) != 0)
        return COVEY_OK;
    size_t length = (size_t)file.st_size - sizeof mark;
    uint8_t *bytes = arena_alloc(memory, length);
    covey_status status = bytes ? COVEY_OK : fail_no_memory();
    if (bytes && pread(fd, bytes, length, sizeof mark) != (ssize_t)length)
        status = fail_errno(errno, "cannot read this process's ticket");
    close(fd);
    COVEY_TRY(status);
    COVEY_TRY(decode_message(&wire__ticket__descriptor, bytes, length, memory, ticket));
    if ((*ticket)->secret.len != SECRET_BYTES)
        return fail(COVEY_CORRUPT, "this process's ticket has no secret");
    return COVEY_OK;
}
