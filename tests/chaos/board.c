#include "tests/chaos/board.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

chaos_board *board;
const char *const role_names[ROLES] = {"listener", "talker", "lender", "mover",
                                       "syncer",   "member", "keeper"};

void board_open(const char *path, bool create)
{
    if (board)
        munmap(board, sizeof *board);
    int fd = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT | O_TRUNC : 0), 0600);
    if (fd < 0 || (create && ftruncate(fd, sizeof *board) != 0))
        err(2, "cannot open %s", path);
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (board == MAP_FAILED || (create && sem_init(&board->cue, true, 0) != 0))
        err(2, "cannot map %s", path);
    close(fd);
}

int64_t time_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return COVEY_SECONDS(now.tv_sec) + now.tv_nsec;
}

void time_pass(covey_duration duration)
{
    struct timespec left = {duration / COVEY_SECONDS(1), duration % COVEY_SECONDS(1)};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
    }
}

void finding_post(finding *kind, const char *format, ...)
{
    char text[sizeof kind->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (atomic_exchange(&kind->claimed, true))
        return;
    snprintf(kind->text, sizeof kind->text, "%s (seen by pid %d)", text, getpid());
    kind->written = true;
}

uint64_t wait_begin(uint32_t rank, covey_duration timeout, const char *what)
{
    for (;;) {
        uint64_t ticket = ++board->last_ticket + 1, none = 0;
        wait_entry *entry = &board->waits[ticket % MOST_WAITS];
        if (!atomic_compare_exchange_strong(&entry->ticket, &none, 1))
            continue;
        entry->pid = getpid();
        entry->rank = rank;
        entry->began = time_now();
        entry->due = timeout == COVEY_FOREVER ? COVEY_FOREVER : entry->began + timeout;
        snprintf(entry->what, sizeof entry->what, "%s", what);
        entry->ticket = ticket;
        return ticket;
    }
}

void wait_end(uint64_t ticket)
{
    if (!atomic_compare_exchange_strong(&board->waits[ticket % MOST_WAITS].ticket, &ticket, 0))
        breach("promise 2: a future or a release ended twice");
}
