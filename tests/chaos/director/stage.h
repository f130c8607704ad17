/* What the director knows of the job that is running. Times are the steady clock's. */
#pragma once

#include "tests/chaos/board.h"
#include "tests/chaos/director/process.h"
#include "tests/chaos/director/steady.h"

/* After this long, what has no deadline counts as hung. */
#define PATIENCE (8 * board->lease)

/* Harm is open from a fault until the job has got over it. */
typedef struct {
    bool open;
    bool held;        /* stopped or cut, and yet to be let go */
    int64_t since;    /* the latest fault */
    int64_t earliest; /* before this, one that seems to have survived may yet be found silent */
} harm;

typedef struct {
    process proc;
    harm harm;
    pid_t doomed_pid;
    pid_t terminated_pid; /* the latest that was sent SIGTERM */
    uint32_t doomed_life;
    int64_t warned_at; /* a SIGUSR1 from then has yet to reach it; or 0 */
} rank_state;

typedef struct {
    process agent;
    harm harm;
    bool doomed, lost, cut;
    bool moved;                              /* its ranks are on the spare */
    process left_behind[PROCS_PER_HOST + 1]; /* its procs and its agent from before that */
} host_state;

typedef struct {
    const char *board_path;
    int log;
    uint64_t dice;
    process launcher;
    rank_state ranks[MOST_RANKS + 1];
    host_state hosts[MOST_HOSTS];
    harm fabric;
    int64_t silence_began; /* the latest long stop or cut, of anything */
    uint32_t elder;        /* a rank that is never killed, so that its leaks add up */
    bool may_lose_hosts;
    bool may_start_long; /* faults that take over a lease to play out */
} chaos_stage;

extern chaos_stage stage;

/* Writes a line to the job's log, and keeps it for events_print(). */
void event(const char *format, ...) __attribute__((format(printf, 1, 2)));
void events_print(size_t most);

/* ---- harm.c ---- */

void rank_harm(uint32_t rank, bool may_fail);
void host_harm(uint32_t host);

/* Whether the rank has a living proc with an actor of each role, none of which is doomed. */
bool rank_is_whole(uint32_t rank);

/* Follows the job's processes, closes the harm that it has got over, and returns whether all is. */
bool harms_review(void);

/* ---- faults.c ---- */

void faults_begin(void);

/* Strikes the next fault of the deck that can be struck now. */
void fault_strike(void);

/* These kill some proc, or some agent unless a host has been struck, whatever the deck holds. */
void fault_kill(void);
void fault_lose_host(void);

/* Resumes and heals what is due, or everything. Returns whether nothing is left to. */
bool faults_undo(bool all);

/* ---- strangers.c ---- */

bool stranger_knock(process owner, uint32_t host);

/* Returns whether all have been turned away. */
bool strangers_review(void);
void strangers_leave(void);

/* ---- waits.c ---- */

/* Looks for what is overdue, and returns whether nothing is waited for. */
bool waits_review(void);
void waits_print(void);

/* ---- census.c ---- */

/* Promise 3, while the job works. */
void census_of_memory(void);

/* For a job at rest. Returns what a process has too much of, or NULL. */
const char *census_of_leaks(void);
void census_print(void);
