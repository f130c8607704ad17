/*
 * The faults, dealt from a shuffled deck so that even a short run meets most kinds.
 *
 * Stops and cuts that are shorter than the lease must harm nothing. Two in a row would add up to a
 * longer silence, so all that overlap end within one window, and a calm follows it.
 */
#include "tests/chaos/dice.h"
#include "tests/chaos/director/stage.h"

#include <err.h>
#include <signal.h>
#include <string.h>
#include <time.h>

#define WINDOW (board->lease / 2)
#define CALM (board->lease * 3 / 4)
#define MOST_HOLDS 64

/* A NIC gives a path up after seven tries, 250 ms apart, whatever the lease. */
#define SHORT_FABRIC_CUT COVEY_SECONDS(1)

/* A stop or a cut that is yet to be undone. */
typedef struct {
    int64_t until; /* 0 for a free entry */
    process stopped;
    uint32_t cut_host;
    char cut_node[16];
    harm *harm; /* NULL for a short one */
} hold;

static hold holds[MOST_HOLDS];
static int64_t window_end, calm_end; /* the second by the steady clock */
static int64_t next_warning;         /* signals that come close together count as one */
static uint32_t hosts_struck;

void faults_begin(void)
{
    window_end = calm_end = hosts_struck = 0;
}

/* ---- Holding and letting go ---- */

static void link_set(const hold *entry, bool cut)
{
    const char *const *on_fabric = cut ? ARGS("ip", "link", "set", "port1", "nomaster")
                                       : ARGS("ip", "link", "set", "port1", "master", "switch");
    if (!command_run(board->softroce ? on_fabric
                                     : ARGS(cut ? "cluster-cut" : "cluster-heal", entry->cut_node)))
        errx(2, "cannot %s a link", cut ? "cut" : "heal");
    stage.hosts[entry->cut_host].cut = cut;
}

static bool is_stopped(process subject)
{
    for (size_t i = 0; i < MOST_HOLDS; i++) {
        if (holds[i].until && holds[i].stopped.pid == subject.pid)
            return true;
    }
    return false;
}

/* Stops `subject`, or with no process cuts the host off. */
static void hold_begin(process subject, uint32_t host, covey_duration length, harm *done)
{
    hold *entry = holds;
    while (entry->until) {
        if (++entry == holds + MOST_HOLDS)
            errx(2, "too many stops and cuts at once");
    }
    *entry = (hold){time_now() + length, .cut_host = host, .harm = done};
    snprintf(entry->cut_node, sizeof entry->cut_node, "node%u",
             1 + (stage.hosts[host].moved ? board->hosts : host));
    if (done) {
        done->held = true;
        stage.silence_began = steady_now();
    }
    if (subject.pid)
        process_signal(entry->stopped = process_copy(subject), SIGSTOP);
    else
        link_set(entry, true);
}

static void hold_end(hold *entry)
{
    bool lives = !entry->stopped.pid || process_lives(entry->stopped);
    if (!entry->stopped.pid) {
        link_set(entry, false);
        event("heals host %u", entry->cut_host);
    } else if (process_signal(entry->stopped, SIGCONT)) {
        event("resumes pid %d", entry->stopped.pid);
    }
    process_forget(&entry->stopped);
    if (!entry->harm) {
        stall_note(time_now() - window_end);
        calm_end = steady_now() + CALM;
    } else if (lives) {
        entry->harm->held = false;
        entry->harm->earliest = steady_now() + 2 * board->lease;
    }
    entry->until = 0;
}

bool faults_undo(bool all)
{
    bool none = true;
    for (hold *entry = holds; entry < holds + MOST_HOLDS; entry++) {
        bool died = entry->stopped.pid && !process_lives(entry->stopped);
        if (entry->until && (all || died || time_now() >= entry->until))
            hold_end(entry);
        none &= !entry->until;
    }
    return none;
}

/* 0 if no short stop or cut may begin now. */
static covey_duration short_length(void)
{
    if (time_now() > window_end && steady_now() >= calm_end) {
        window_end = time_now() + WINDOW;
        calm_end = steady_now() + WINDOW + CALM;
    }
    covey_duration left = window_end - time_now(), wanted = dice_between(&stage.dice, 1, WINDOW);
    return left < WINDOW / 16 ? 0 : wanted < left ? wanted : left;
}

/* Often so near to the lease that either outcome is right. */
static covey_duration long_length(void)
{
    return dice_between(&stage.dice, board->lease * 7 / 8, board->lease * 3 / 2);
}

/* Draws work to the rank, and returns once it has a transfer in flight, or soon in any case. */
static void aim_at(uint32_t rank)
{
    while (sem_trywait(&board->cue) == 0) {
    }
    board->aim = rank + 1;
    int64_t until = time_now() + board->tick;
    sem_clockwait(&board->cue, CLOCK_MONOTONIC,
                  &(struct timespec){until / COVEY_SECONDS(1), until % COVEY_SECONDS(1)});
    board->aim = 0;
}

/* ---- Each fault, on a rank or on its host. False if it cannot be struck there now. ---- */

static bool proc_end(uint32_t rank, int signal)
{
    rank_state *state = &stage.ranks[rank];
    bool stopping_cleanly = state->harm.open && !board->ranks[rank].may_fail;
    if (rank == stage.elder || stopping_cleanly || !process_lives(state->proc))
        return false;
    event("sends SIG%s to rank %u, pid %d", sigabbrev_np(signal), rank, state->proc.pid);
    aim_at(rank);
    rank_harm(rank, true);
    state->doomed_pid = state->proc.pid;
    state->terminated_pid = signal == SIGTERM ? state->proc.pid : 0;
    return process_signal(state->proc, signal);
}

static bool proc_kill(uint32_t rank)
{
    return proc_end(rank, SIGKILL);
}

static bool proc_terminate(uint32_t rank)
{
    return stage.may_start_long && !stage.ranks[rank].harm.open && proc_end(rank, SIGTERM);
}

/* As a scheduler warns of pre-emption. It must reach every proc, and harm none. */
static bool job_warn(uint32_t rank)
{
    process targets[] = {stage.launcher, stage.ranks[CONTROLLER].proc,
                         stage.hosts[rank / PROCS_PER_HOST].agent};
    process target = targets[dice_below(&stage.dice, board->one_host ? 2 : 3)];
    if (!process_lives(target) || time_now() < next_warning)
        return false;
    next_warning = time_now() + board->lease;
    event("sends SIGUSR1 to pid %d", target.pid);
    for (uint32_t each = 0; each < rank_count(); each++)
        stage.ranks[each].warned_at = stage.ranks[each].warned_at ?: time_now();
    return process_signal(target, SIGUSR1);
}

static bool pause_briefly(process subject, const char *whose, uint32_t rank)
{
    if (is_stopped(subject) || !process_lives(subject) || !short_length())
        return false;
    aim_at(rank);
    covey_duration length = short_length();
    if (!length)
        return false;
    event("stops the %s of rank %u, pid %d, for %.2f s", whose, rank, subject.pid,
          (double)length / 1e9);
    hold_begin(subject, 0, length, NULL);
    return true;
}

static bool proc_pause(uint32_t rank)
{
    rank = one_in(&stage.dice, 8) ? CONTROLLER : rank;
    return pause_briefly(stage.ranks[rank].proc, rank == CONTROLLER ? "controller" : "proc", rank);
}

static bool agent_pause(uint32_t rank)
{
    return pause_briefly(stage.hosts[rank / PROCS_PER_HOST].agent, "agent", rank);
}

static bool proc_freeze(uint32_t rank)
{
    rank_state *state = &stage.ranks[rank];
    if (rank == stage.elder || state->harm.open || is_stopped(state->proc) || !stage.may_start_long)
        return false;
    bool for_good = one_in(&stage.dice, 3);
    covey_duration length = long_length();
    event("stops rank %u, pid %d, for %.2f s", rank, state->proc.pid,
          for_good ? __builtin_inf() : (double)length / 1e9);
    aim_at(rank);
    rank_harm(rank, true);
    state->doomed_pid = for_good ? state->proc.pid : 0;
    hold_begin(state->proc, 0, for_good ? PATIENCE : length, &state->harm);
    return true;
}

static bool host_claim(uint32_t rank)
{
    uint32_t host = rank / PROCS_PER_HOST,
             most = (board->hosts > 3 ? board->hosts - 2 : 1) + board->spare;
    host_state *state = &stage.hosts[host];
    if (board->one_host || !stage.may_lose_hosts || !stage.may_start_long || hosts_struck >= most ||
        host == board->trainer_host || host == stage.elder / PROCS_PER_HOST || state->cut ||
        is_stopped(state->agent))
        return false;
    hosts_struck++;
    aim_at(rank);
    host_harm(host);
    return true;
}

static bool agent_end(uint32_t rank, int signal)
{
    host_state *state = &stage.hosts[rank / PROCS_PER_HOST];
    if (!host_claim(rank))
        return false;
    event("sends SIG%s to the agent of host %u, pid %d", sigabbrev_np(signal),
          rank / PROCS_PER_HOST, state->agent.pid);
    state->doomed = true;
    return process_signal(state->agent, signal);
}

static bool agent_kill(uint32_t rank)
{
    return agent_end(rank, SIGKILL);
}

static bool agent_terminate(uint32_t rank)
{
    return agent_end(rank, SIGTERM);
}

static bool agent_freeze(uint32_t rank)
{
    host_state *state = &stage.hosts[rank / PROCS_PER_HOST];
    if (!host_claim(rank))
        return false;
    covey_duration length = long_length();
    event("stops the agent of host %u, pid %d, for %.2f s", rank / PROCS_PER_HOST, state->agent.pid,
          (double)length / 1e9);
    hold_begin(state->agent, 0, length, &state->harm);
    return true;
}

/* The guest has one link to cut, which only `verbs` uses. It counts as host 0's. */
static bool cut_briefly(uint32_t rank)
{
    uint32_t host = board->softroce ? 0 : rank / PROCS_PER_HOST;
    covey_duration length = stage.hosts[host].cut || board->one_host ? 0 : short_length();
    if (!length)
        return false;
    length = board->softroce && length > SHORT_FABRIC_CUT ? SHORT_FABRIC_CUT : length;
    event("cuts host %u off for %.2f s", host, (double)length / 1e9);
    hold_begin((process){0}, host, length, NULL);
    return true;
}

static bool cut_for_long(uint32_t rank)
{
    uint32_t host = board->softroce ? 0 : rank / PROCS_PER_HOST;
    if (board->softroce ? stage.hosts[0].cut || !stage.may_start_long : !host_claim(rank))
        return false;
    if (board->softroce) {
        stage.fabric.open = true;
        board->fabric_harmed_until = COVEY_FOREVER;
    }
    covey_duration length = long_length();
    event("cuts host %u off for %.2f s", host, (double)length / 1e9);
    hold_begin((process){0}, host, length,
               board->softroce ? &stage.fabric : &stage.hosts[host].harm);
    return true;
}

static bool order_give(uint32_t rank, role what, order given, const char *text)
{
    uint32_t number = board->ranks[rank].lives[what];
    if (stage.ranks[rank].harm.open || board->lives[number].order != ORDER_NONE)
        return false;
    event("orders the %s of rank %u to %s", role_names[what], rank, text);
    if (given == ORDER_FAIL || given == ORDER_STOP) {
        rank_harm(rank, given == ORDER_FAIL);
        stage.ranks[rank].doomed_life = number;
    }
    board->lives[number].order = given;
    return true;
}

static bool actor_fail(uint32_t rank)
{
    return order_give(rank, dice_below(&stage.dice, ROLES), ORDER_FAIL, "fail");
}

static bool actor_stop(uint32_t rank)
{
    return order_give(rank, dice_below(&stage.dice, ROLES), ORDER_STOP, "stop");
}

static bool dawdle(uint32_t rank)
{
    return stage.may_start_long && order_give(rank, LISTENER, ORDER_DAWDLE, "take every worker");
}

static bool buffer_drop(uint32_t rank)
{
    return order_give(rank, LENDER, ORDER_DROP, "drop a buffer");
}

static bool store_drop(uint32_t rank)
{
    return order_give(rank, KEEPER, ORDER_DROP, "drop a buffer actor's tensors");
}

static bool grant_revoke(uint32_t rank)
{
    return order_give(rank, LENDER, ORDER_REVOKE, "revoke a grant");
}

static bool knock(uint32_t rank)
{
    uint32_t host = rank / PROCS_PER_HOST;
    process owners[] = {stage.ranks[rank].proc, stage.ranks[rank].proc, stage.hosts[host].agent,
                        stage.ranks[CONTROLLER].proc};
    return stranger_knock(owners[dice_below(&stage.dice, 4)], host);
}

/* ---- The deck ---- */

/* Those that the job carries out, or that need an answer, are counted when they have happened. */
#define COUNTED_LATER TALLY_KINDS

static const struct {
    bool (*strike)(uint32_t rank);
    uint32_t cards;
    tally counted;
} kinds[] = {
    {proc_kill, 8, TALLY_PROC_KILLED},
    {proc_pause, 10, TALLY_PROC_PAUSED},
    {proc_freeze, 1, TALLY_PROC_FROZEN},
    {agent_kill, 1, TALLY_AGENT_KILLED},
    {agent_pause, 4, TALLY_AGENT_PAUSED},
    {agent_freeze, 1, TALLY_AGENT_FROZEN},
    {cut_briefly, 6, TALLY_CUT_SHORT},
    {cut_for_long, 1, TALLY_CUT_LONG},
    {buffer_drop, 4, COUNTED_LATER},
    {grant_revoke, 4, COUNTED_LATER},
    {actor_fail, 4, COUNTED_LATER},
    {actor_stop, 2, COUNTED_LATER},
    {dawdle, 1, COUNTED_LATER},
    {knock, 3, COUNTED_LATER},
    {proc_terminate, 1, TALLY_PROC_TERMINATED},
    {agent_terminate, 1, TALLY_AGENT_TERMINATED},
    {job_warn, 2, TALLY_WARNED},
    {store_drop, 3, COUNTED_LATER},
};

enum {
    KINDS = sizeof kinds / sizeof *kinds
};

static size_t card_draw(void)
{
    static uint32_t left[KINDS], total;
    if (!total) {
        for (size_t kind = 0; kind < KINDS; kind++)
            total += left[kind] = kinds[kind].cards;
    }
    size_t kind = 0;
    for (uint64_t card = dice_below(&stage.dice, total--); card >= left[kind]; kind++)
        card -= left[kind];
    left[kind]--;
    return kind;
}

void fault_strike(void)
{
    for (size_t draws = 0; draws < KINDS; draws++) {
        size_t kind = card_draw();
        uint32_t first = (uint32_t)dice_below(&stage.dice, rank_count());
        for (uint32_t i = 0; i < rank_count(); i++) {
            uint32_t rank = (first + i) % rank_count();
            const host_state *host = &stage.hosts[rank / PROCS_PER_HOST];
            if (host->lost || host->harm.open || !kinds[kind].strike(rank))
                continue;
            if (kinds[kind].counted != COUNTED_LATER)
                count(kinds[kind].counted);
            return;
        }
    }
}

void fault_lose_host(void)
{
    stage.may_lose_hosts = stage.may_start_long = true;
    for (uint32_t rank = 0; rank < rank_count() && !hosts_struck; rank++) {
        if (agent_kill(rank))
            count(TALLY_AGENT_KILLED);
    }
}

void fault_kill(void)
{
    if (proc_kill((uint32_t)dice_below(&stage.dice, rank_count())))
        count(TALLY_PROC_KILLED);
}
