/*
 * Promises 4 and 5, from outside. A rank that was harmed must come back whole, which takes its
 * owner's hearing of every actor that died. A host must come back, or else leave no process and
 * either have its ranks move to the spare or be reported lost for every actor. Nothing else may
 * die.
 */
#include "tests/chaos/director/stage.h"

#define HOST_RANKS(rank, host)                                                                     \
    for (uint32_t rank = (host)*PROCS_PER_HOST; rank < ((host) + 1) * PROCS_PER_HOST; rank++)

void rank_harm(uint32_t rank, bool may_fail)
{
    board->ranks[rank].harmed_until = COVEY_FOREVER;
    if (may_fail)
        board->ranks[rank].may_fail = true;
    stage.ranks[rank].harm.open = true;
    stage.ranks[rank].harm.since = steady_now();
}

void host_harm(uint32_t host)
{
    board->relays_harmed_until = COVEY_FOREVER;
    stage.hosts[host].harm.open = true;
    stage.hosts[host].harm.since = steady_now();
    HOST_RANKS(rank, host)
    rank_harm(rank, true);
}

/* The first role that has no actor fit for work; ROLES if all have. */
static role role_missing(uint32_t rank)
{
    const rank_state *state = &stage.ranks[rank];
    role what = 0;
    for (; what < ROLES; what++) {
        uint32_t number = board->ranks[rank].lives[what];
        if (!number || number == state->doomed_life || board->lives[number].pid != state->proc.pid)
            break;
    }
    return what;
}

bool rank_is_whole(uint32_t rank)
{
    const rank_state *state = &stage.ranks[rank];
    return process_lives(state->proc) && state->proc.pid != state->doomed_pid &&
           role_missing(rank) == ROLES && !board->ranks[rank].lost_roles;
}

/* A rank of the host has a proc under another agent, which must be the spare's. */
static void host_move(uint32_t host)
{
    host_state *state = &stage.hosts[host];
    if (!board->spare || board->tallies[TALLY_MOVES] || !state->harm.open)
        doubt("the ranks of host %u have moved, which no fault explains", host);
    event("host %u moves to the spare", host);
    count(TALLY_MOVES);
    HOST_RANKS(rank, host)
    state->left_behind[rank % PROCS_PER_HOST] = process_copy(stage.ranks[rank].proc);
    state->left_behind[PROCS_PER_HOST] = state->agent;
    state->agent = (process){0};
    state->moved = true;
    state->doomed = false;
    /* A proc that is stopped for a while hears of the move, and updates its handles, that late. */
    state->harm.earliest = steady_now() + board->lease;
}

/* A host that is cut off cannot be told to end its procs, so those may overlap their successors. */
static bool is_left_behind(const host_state *host, process proc)
{
    for (size_t i = 0; host && i < PROCS_PER_HOST; i++) {
        if (host->left_behind[i].pid == proc.pid)
            return true;
    }
    return false;
}

static void rank_follow(uint32_t rank)
{
    rank_state *state = &stage.ranks[rank];
    pid_t pid = board->ranks[rank].pid, parent = board->ranks[rank].parent;
    if (pid == state->proc.pid)
        return;
    host_state *host =
        rank == CONTROLLER || board->one_host ? NULL : &stage.hosts[rank / PROCS_PER_HOST];
    process agent =
        host && parent != host->agent.pid ? process_find(parent, "agent") : (process){0};
    if (agent.pid && host->agent.pid)
        host_move(rank / PROCS_PER_HOST);
    if (agent.pid)
        host->agent = agent;
    if (process_lives(state->proc) && !is_left_behind(host, state->proc))
        breach("promise 4: rank %u has a new proc, while pid %d still lives", rank,
               state->proc.pid);
    process_forget(&state->proc);
    state->proc = process_find(pid, stage.board_path);
    state->harm.earliest = 0;
    state->harm.held = false;
}

static bool harm_is_past(const harm *done)
{
    return !done->held && steady_now() >= done->earliest;
}

/* A warning may be lost with the rank, or with any agent, since agents pass it on. */
static void warning_review(uint32_t rank)
{
    rank_state *state = &stage.ranks[rank];
    const rank_entry *entry = &board->ranks[rank];
    if (entry->warned_at >= state->warned_at || entry->harmed_until >= state->warned_at ||
        board->relays_harmed_until >= state->warned_at)
        state->warned_at = 0;
    else if (time_now() - state->warned_at > 2 * board->lease)
        doubt("SIGUSR1 has not reached rank %u", rank);
}

/*
 * A terminated proc ends in order: its cleanups wait for peers to let go of its memory, and then
 * its exit waits for them to read what it has sent. Each peer that falls silent meanwhile may hold
 * it up for another lease. PATIENCE still bounds the whole.
 */
static bool doomed_proc_is_late(const rank_state *state)
{
    int64_t since = state->harm.since;
    if (state->proc.pid == state->terminated_pid && stage.silence_began > since)
        since = stage.silence_began;
    return state->proc.pid == state->doomed_pid && process_lives(state->proc) &&
           steady_now() - since > 2 * board->lease;
}

static void rank_review(uint32_t rank)
{
    warning_review(rank);
    rank_state *state = &stage.ranks[rank];
    covey_duration age = steady_now() - state->harm.since;
    if (!state->harm.open) {
        if (!process_lives(state->proc))
            doubt("promise 5: the proc of rank %u has ended, which no fault explains", rank);
    } else if (harm_is_past(&state->harm) && rank_is_whole(rank)) {
        state->harm.open = false;
        board->ranks[rank].may_fail = false;
        board->ranks[rank].harmed_until = time_now();
        event("rank %u is whole, as pid %d", rank, state->proc.pid);
    } else if (doomed_proc_is_late(state)) {
        doubt("promise 4: the proc of rank %u lives on after two leases of silence", rank);
    } else if (age > PATIENCE) {
        role missing = role_missing(rank);
        breach("promise 4: rank %u has not got its %s back", rank,
               missing < ROLES ? role_names[missing] : "proc");
    }
}

static void host_review(uint32_t host)
{
    host_state *state = &stage.hosts[host];
    bool told = true, gone = !process_lives(state->agent), whole = !gone && !state->doomed;
    if (!state->harm.open) {
        if (gone && state->agent.pid)
            doubt("promise 5: the agent of host %u has ended, which no fault explains", host);
        HOST_RANKS(rank, host)
        rank_review(rank);
        return;
    }
    HOST_RANKS(rank, host)
    {
        told &= (board->ranks[rank].lost_roles | board->ranks[rank].stranded_roles) ==
                (1U << ROLES) - 1;
        gone &= !process_lives(stage.ranks[rank].proc);
        whole &= rank_is_whole(rank);
    }
    for (size_t i = 0; i <= PROCS_PER_HOST; i++) {
        whole &= !process_lives(state->left_behind[i]);
        gone &= !process_lives(state->left_behind[i]);
    }
    if ((told && gone) || (whole && harm_is_past(&state->harm))) {
        state->harm.open = false;
        state->lost = gone;
        HOST_RANKS(rank, host)
        stage.ranks[rank].harm.since = steady_now();
        event("host %u %s", host, gone ? "is lost" : "has survived");
    } else if (steady_now() - state->harm.since > PATIENCE) {
        breach("promise 4: host %u has not come back, but %s", host,
               told ? "its processes live on" : "not all of its actors are reported lost");
    }
}

bool harms_review(void)
{
    bool hosts_open = false, ranks_open = false;
    rank_follow(CONTROLLER);
    for (uint32_t rank = 0; rank < rank_count(); rank++)
        rank_follow(rank);
    if (board->ending)
        return true;
    for (uint32_t host = 0; host < board->hosts; host++) {
        if (stage.hosts[host].lost)
            continue;
        host_review(host);
        hosts_open |= stage.hosts[host].harm.open;
        HOST_RANKS(rank, host)
        ranks_open |= stage.ranks[rank].harm.open;
    }
    /* A sender finds a lost relay silent up to a lease after the controller has. */
    if (!hosts_open && board->relays_harmed_until == COVEY_FOREVER)
        board->relays_harmed_until = time_now() + board->lease;
    if (stage.fabric.open && harm_is_past(&stage.fabric)) {
        stage.fabric.open = false;
        board->fabric_harmed_until = time_now();
    }
    return !hosts_open && !ranks_open && !stage.fabric.open;
}
