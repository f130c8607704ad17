/* Promise 2: whatever a living process waits for ends, by its deadline if it has one. */
#include "tests/chaos/director/stage.h"

#include <unistd.h>

/* The process may be in a short stop, and a transfer's abort takes a little longer still. */
#define SLACK (board->lease / 2 + COVEY_SECONDS(1))

/* When each wait was first seen overdue, or for one with no deadline, first seen. */
static struct {
    int64_t began, since;
} seen[MOST_WAITS];

static bool process_is_gone(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d", pid);
    return access(path, F_OK) != 0;
}

/* Returns whether the entry holds a wait. */
static bool wait_review(size_t slot)
{
    wait_entry *entry = &board->waits[slot];
    uint64_t ticket = entry->ticket;
    if (ticket <= 1)
        return false;
    pid_t pid = entry->pid;
    uint32_t rank = entry->rank;
    int64_t began = entry->began, due = entry->due;
    if (entry->ticket != ticket)
        return true;
    const rank_state *state = &stage.ranks[rank];
    bool current = pid == state->proc.pid && !board->ranks[rank].lost_roles;
    if (!current && process_is_gone(pid))
        return !atomic_compare_exchange_strong(&entry->ticket, &ticket, 0);
    bool timed = due != COVEY_FOREVER;
    if (seen[slot].began != began || (timed && (time_now() < due || state->harm.open))) {
        seen[slot].began = began;
        seen[slot].since = steady_now();
    }
    if (steady_now() - seen[slot].since > (timed ? SLACK : PATIENCE))
        finding_post(timed ? &board->doubt : &board->breach,
                     "promise 2: rank %u, pid %d, has waited %.1f s%s for %s", rank, pid,
                     (double)(time_now() - (timed ? due : began)) / 1e9,
                     timed ? " past the deadline" : "", entry->what);
    return true;
}

bool waits_review(void)
{
    bool none = true;
    for (size_t slot = 0; slot < MOST_WAITS; slot++)
        none &= !wait_review(slot);
    return none;
}

void waits_print(void)
{
    for (const wait_entry *entry = board->waits; entry < board->waits + MOST_WAITS; entry++) {
        covey_duration age = time_now() - entry->began;
        if (entry->ticket > 1 && age > board->lease && !process_is_gone(entry->pid))
            printf("rank %u, pid %d, for %.1f s: %s\n", entry->rank, entry->pid, (double)age / 1e9,
                   entry->what);
    }
}
