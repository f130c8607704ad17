/*
 * The board is a file that the director and every process of one job map. It carries the truth past
 * Covey: who has been harmed and when, what is being waited for, and what became of each message.
 */
#pragma once

#include <covey/actor.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/types.h>

#define PROCS_PER_HOST 2
#define MOST_HOSTS 4
#define MOST_RANKS (MOST_HOSTS * PROCS_PER_HOST)
#define CONTROLLER MOST_RANKS /* in place of a rank */
#define MOST_LIVES 8192
#define MOST_WAITS 1024
#define FATES 32768

#define MAILBOX_BYTES (256 << 10)
#define WINDOW_BYTES (1 << 20)
#define WORKERS 2

/* What a job that is told to die of an unhandled failure prints. */
#define FATAL_CAUSE "this failure is for nobody to handle"

/* Each proc has one actor of each. */
typedef enum {
    LISTENER,
    TALKER,
    LENDER,
    MOVER,
    SYNCER,
    MEMBER,
    KEEPER,
    ROLES,
} role;

typedef enum {
    ORDER_NONE,
    ORDER_FAIL,
    ORDER_FAIL_JOB,
    ORDER_STOP,
    ORDER_DAWDLE, /* for a listener */
    ORDER_DROP,   /* for a lender or a keeper */
    ORDER_REVOKE,
} order;

#define TALLIES(X)                                                                                 \
    X(PROC_KILLED, "procs killed")                                                                 \
    X(PROC_PAUSED, "procs stopped for less than the lease")                                        \
    X(PROC_FROZEN, "procs stopped for longer")                                                     \
    X(PROC_TERMINATED, "procs sent SIGTERM")                                                       \
    X(AGENT_TERMINATED, "agents sent SIGTERM")                                                     \
    X(WARNED, "jobs sent SIGUSR1")                                                                 \
    X(AGENT_KILLED, "agents killed")                                                               \
    X(AGENT_PAUSED, "agents stopped for less than the lease")                                      \
    X(AGENT_FROZEN, "agents stopped for longer")                                                   \
    X(CUT_SHORT, "links cut for less than the lease")                                              \
    X(CUT_LONG, "links cut for longer")                                                            \
    X(DROPPED, "buffers dropped under a writer")                                                   \
    X(REVOKED, "grants revoked under a writer")                                                    \
    X(STORE_DROPPED, "buffer actors told to drop their tensors")                                   \
    X(ACTOR_FAILED, "handlers that failed")                                                        \
    X(ACTOR_STOPPED, "actors stopped or killed")                                                   \
    X(DAWDLED, "procs with every worker busy for over a lease")                                    \
    X(KNOCKED, "strangers turned away")                                                            \
    X(JOB_ENDED, "jobs killed, interrupted or failed")                                             \
    X(NOTES, "messages handled in order")                                                          \
    X(SENDS, "direct sends")                                                                       \
    X(CASTS, "casts")                                                                              \
    X(ANSWERS, "answers to calls")                                                                 \
    X(REDUCES, "reductions")                                                                       \
    X(REFUSALS, "messages not delivered, and never handled")                                       \
    X(FLOODS, "floods that met FULL and then had room")                                            \
    X(FUTURES, "futures that ended once")                                                          \
    X(ERRORS, "errors with a cause and a message")                                                 \
    X(FAILURES, "failures that reached their owner once")                                          \
    X(ON_SHM, "transfers on shm")                                                                  \
    X(ON_TCP, "transfers on tcp")                                                                  \
    X(ON_VERBS, "transfers on verbs")                                                              \
    X(WRITES, "finished writes compared")                                                          \
    X(NOTICES, "notified writes compared")                                                         \
    X(READS, "reads compared")                                                                     \
    X(ATOMICS, "atomics done once")                                                                \
    X(CANARIES, "canaries left untouched")                                                         \
    X(STALE_HANDLES, "old handles refused")                                                        \
    X(VERSIONS, "versions of the weights compared")                                                \
    X(DELTAS, "of those, by delta")                                                                \
    X(CONVERSIONS, "of those, cast to bf16")                                                       \
    X(COPIES, "copies between buffer actors compared")                                             \
    X(WARNINGS, "warnings that reached a proc")                                                    \
    X(MOVES, "hosts whose ranks moved to the spare")                                               \
    X(COLLECTIVES, "collectives compared, counted on each member")                                 \
    X(LARGE_COLLECTIVES, "of those, larger than a slot of the inbox")                              \
    X(CATCH_UPS, "members that caught up with a newer state")                                      \
    X(GROUPS, "groups formed")                                                                     \
    X(GROUPS_SHRUNK, "of those, by survivors without a rank")                                      \
    X(GROUPS_BROKEN, "groups whose collectives failed, naming a dead member")                      \
    X(RINGS, "ends of links that were in shared memory")                                           \
    X(CENSUSES, "processes without a leak")                                                        \
    X(JOBS, "jobs that left no process")

#define TALLY_NAME(name, text) TALLY_##name,
typedef enum {
    TALLIES(TALLY_NAME) TALLY_KINDS,
    FAULT_KINDS = TALLY_NOTES, /* the faults come first */
} tally;

/* One actor, from its start to its end. Life 0 is nobody's. */
typedef struct {
    covey_ref ref;
    pid_t pid;
    _Atomic order order;
} life;

typedef struct {
    _Atomic pid_t pid, parent;
    _Atomic uint32_t lives[ROLES];
    _Atomic uint64_t progress[ROLES];
    _Atomic uint32_t store;      /* the life of its keeper's buffer actor; 0 while that changes */
    _Atomic int64_t warned_at;   /* when it last got SIGUSR1 */
    _Atomic uint32_t lost_roles; /* a bit for each whose owner has heard that the host is lost */
    _Atomic uint32_t stranded_roles; /* stopped by order, and then their host was lost */

    /* Work that began before this may fail. The director sets both before it strikes. */
    _Atomic int64_t harmed_until;
    _Atomic bool may_fail;

    /* Its member may fail a group that it began to join before this, by giving up on purpose. */
    _Atomic int64_t quitting_until;
} rank_entry;

typedef struct {
    _Atomic uint64_t ticket; /* 0 while free, and 1 while it is being filled in */
    pid_t pid;
    uint32_t rank;
    int64_t began, due;
    char what[96];
} wait_entry;

/* The first of its kind. */
typedef struct {
    _Atomic bool claimed, written;
    char text[1024];
} finding;

typedef struct {
    uint64_t seed;
    covey_duration lease, tick;
    uint32_t hosts;
    uint32_t trainer_host; /* never lost */
    uint32_t largest_bytes;
    bool softroce;
    bool spare;    /* the job has one host more than `hosts` */
    bool one_host; /* the controller is the only agent, and `hosts` counts groups of its procs */

    _Atomic bool resting, ending;
    _Atomic bool groups_resting; /* from a little earlier */
    _Atomic int64_t relays_harmed_until, fabric_harmed_until;

    /* A doubt is a breach unless the machine has stalled, which only the director can tell. */
    finding breach, doubt;

    /* One more than the rank that is about to be struck. A transfer of that rank posts `cue`. */
    _Atomic uint32_t aim;
    sem_t cue;

    _Atomic uint64_t tallies[TALLY_KINDS];
    _Atomic uint64_t last_ticket, last_note;
    _Atomic uint64_t last_join, last_broken_group;
    _Atomic uint32_t last_life;
    rank_entry ranks[MOST_RANKS + 1];
    life lives[MOST_LIVES];
    wait_entry waits[MOST_WAITS];
    _Atomic uint32_t fates[FATES][MOST_RANKS];
} chaos_board;

extern chaos_board *board;
extern const char *const role_names[ROLES];

/* Maps the file, in place of any earlier board. Exits if it cannot. */
void board_open(const char *path, bool create);

int64_t time_now(void);
void time_pass(covey_duration duration);

static inline uint32_t rank_count(void)
{
    return board->hosts * PROCS_PER_HOST;
}

/* The dimension of the meshes that has the size `hosts`. */
static inline const char *host_dimension(void)
{
    return board->one_host ? "groups" : "hosts";
}

static inline void count(tally what)
{
    board->tallies[what]++;
}

void finding_post(finding *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define breach(...) finding_post(&board->breach, __VA_ARGS__)
#define doubt(...) finding_post(&board->doubt, __VA_ARGS__)

/* Notes what this process waits for, and by when it is due. Returns a ticket for wait_end(). */
uint64_t wait_begin(uint32_t rank, covey_duration timeout, const char *what);
void wait_end(uint64_t ticket);
