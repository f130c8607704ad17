/*
 * A job starts, works under faults, and is then left alone: it must get over all of them, make
 * progress in every role, come to rest with nothing open, and hold no more than it needs. Then it
 * is ended, cleanly or amid new faults, and must leave no process.
 */
#include "tests/chaos/director/round.h"

#include "tests/chaos/dice.h"
#include "tests/chaos/director/stage.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define STEP COVEY_MILLISECONDS(10)
#define TICKS_PER_FAULT 5
#define STALL_EVENTS 30
#define LEASE COVEY_SECONDS(3)
#define STARTS_PER_LEASE 8
#define START_PATIENCE (20 * board->lease)

/* A short stop, a heartbeat's interval and two such stalls add up to a lease. */
#define LONG_STALL (board->lease / 8)

/* A process that starts, or has much to read, needs the CPU a hundred times to answer once. */
#define LONG_USUAL_STALL (board->lease / 100)

chaos_stage stage;
volatile sig_atomic_t interrupted;

static const round_plan *plan;
static bool settled;    /* no harm is open, and no fault is still to be undone */
static bool idle;       /* nothing is waited for */
static int exit_status; /* the launcher's, or -1 */

static bool has_finding(void)
{
    return board->breach.written || board->doubt.written;
}

/* Returns whether this process has a child left. */
static bool children_reap(void)
{
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
        if (pid == stage.launcher.pid)
            exit_status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    }
    return pid == 0 || errno != ECHILD;
}

/* Lets a moment pass. Returns whether the round can go on. */
static bool step(void)
{
    time_pass(STEP);
    settled = faults_undo(false);
    settled &= harms_review();
    settled &= strangers_review();
    idle = waits_review();
    children_reap();
    if (exit_status >= 0)
        doubt("the job has ended with status %d, which no fault explains", exit_status);
    return !has_finding() && !interrupted;
}

/* Steps until `missing`, a text that says what is still wrong, is NULL. */
static bool await(const char *(*missing)(void), covey_duration patience)
{
    const char *text;
    for (int64_t until = steady_now() + patience; step();) {
        if (!(text = missing()))
            return true;
        if (steady_now() > until)
            breach("%s", text);
    }
    return false;
}

/* ---- Starting ---- */

static void setting_set(const char *name, int64_t number, const char *unit)
{
    char text[32];
    snprintf(text, sizeof text, "%ld%s", (long)number, unit);
    setenv(name, text, true);
}

/* An emulator's speed depends on a load that cannot be seen from inside, so it is measured. */
static covey_duration guest_lease(void)
{
    int64_t began = 0;
    for (int run = 0; run < 2; run++) { /* the first reads the files */
        began = time_now();
        if (!command_run(ARGS("sh", "-c", "exec \"$0\" settings >/dev/null", COVEY)))
            errx(2, "cannot run %s", COVEY);
    }
    covey_duration lease = STARTS_PER_LEASE * (time_now() - began);
    if (lease > LEASE)
        printf("the guest is slow, so the lease is %.1f s\n", (double)lease / 1e9);
    return lease > LEASE ? lease : LEASE;
}

static void board_prepare(void)
{
    board_open(plan->board_path, true);
    board->seed = plan->seed;
    board->hosts = plan->hosts;
    board->softroce = plan->softroce;
    board->spare = plan->spare;
    board->one_host = plan->one_host;
    setenv("COVEY_LINKS", plan->tcp_links ? "tcp" : "auto", true);
    setenv("COVEY_ENCRYPTION", plan->encrypts_all ? "required" : "auto", true);
    board->lease = plan->softroce ? guest_lease() : LEASE;
    board->tick = board->lease / (plan->softroce ? 24 : 60);
    board->largest_bytes = plan->softroce ? 128 << 10 : 1 << 20;
    board->trainer_host = (uint32_t)dice_below(&stage.dice, plan->hosts);
    setting_set("COVEY_LEASE", board->lease / 1000, "us");
    setting_set("COVEY_WEIGHTS_STALL", board->lease / 4000, "us");
    setting_set("COVEY_WINDOW_BYTES", WINDOW_BYTES, "");
    setting_set("COVEY_WORKERS", WORKERS, "");
    setting_set("COVEY_COPY_THREADS", 2, "");
    setting_set("COVEY_FAN_OUT", 2, ""); /* so that agents relay */
}

static void job_launch(void)
{
    stage = (chaos_stage){
        .board_path = plan->board_path,
        .log = open(plan->log_path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0644),
        .dice = plan->seed};
    if (stage.log < 0)
        err(2, "cannot write %s", plan->log_path);
    board_prepare();
    stage.elder = plan->is_long ? (uint32_t)dice_below(&stage.dice, rank_count()) : CONTROLLER;
    for (uint32_t rank = 0; rank < rank_count(); rank++) {
        rank_harm(rank, false);
        stage.ranks[rank].harm.since += START_PATIENCE;
    }
    faults_begin();
    char hosts[32];
    snprintf(hosts, sizeof hosts, plan->softroce ? "127.0.0.[1-%u]" : "node[1-%u]",
             plan->hosts + plan->spare);
    event("starts a job on %s, with COVEY_LINKS=%s, COVEY_ENCRYPTION=%s, %s spare, and its "
          "trainers on host %u",
          plan->one_host ? "this host" : hosts, getenv("COVEY_LINKS"), getenv("COVEY_ENCRYPTION"),
          plan->spare ? "a" : "no", board->trainer_host);
    exit_status = -1;
    stage.launcher =
        process_start(plan->one_host ? ARGS(JOB, plan->board_path)
                                     : ARGS(COVEY, "run", "--hosts", hosts, JOB, plan->board_path),
                      stage.log);
}

/* ---- Faults, and the calm after them ---- */

static uint64_t faults_so_far(void)
{
    uint64_t faults = 0;
    for (tally kind = 0; kind < FAULT_KINDS; kind++)
        faults += board->tallies[kind];
    return faults;
}

/*
 * A short job's deck may deal no kill that meets a collective. So each job begins with such kills,
 * one at a time, until one has broken a group.
 */
static const char *unbroken(void)
{
    static uint64_t checked_before;
    uint64_t checked = board->tallies[TALLY_COLLECTIVES];
    if (board->tallies[TALLY_GROUPS_BROKEN] && checked)
        return NULL;
    if (settled && checked && checked != checked_before)
        fault_kill();
    checked_before = checked;
    return checked ? "no death has broken a group" : "no collective has succeeded";
}

static bool storm(int64_t began, covey_duration length, uint64_t most_faults, double hosts_kept_for)
{
    int64_t next = began;
    for (int64_t now = time_now(); now < began + length && faults_so_far() < most_faults;
         now = time_now()) {
        if (!step())
            return false;
        if (now < next)
            continue;
        stage.may_lose_hosts = (double)(now - began) >= hosts_kept_for * (double)length;
        stage.may_start_long = now + board->lease < began + length || hosts_kept_for == 0;
        fault_strike();
        next = now + dice_between(&stage.dice, 0, 2 * TICKS_PER_FAULT * board->tick);
    }
    census_of_memory();
    return true;
}

static const char *unsettled(void)
{
    return settled ? NULL : "the job has not got over its faults";
}

static uint64_t progress_before[MOST_RANKS + 1][ROLES];

/* Two steps each, since the first may have been under way. */
static const char *role_stagnant(role what)
{
    static char text[96];
    for (uint32_t rank = 0; rank <= CONTROLLER; rank++) {
        if (rank != CONTROLLER && (rank >= rank_count() || stage.hosts[rank / PROCS_PER_HOST].lost))
            continue;
        if (!board->ranks[rank].lives[what] ||
            board->ranks[rank].progress[what] >= progress_before[rank][what] + 2)
            continue;
        snprintf(text, sizeof text, "the %s of rank %u makes no progress after the faults",
                 role_names[what], rank);
        return text;
    }
    return NULL;
}

/* On a slow machine groups take all the CPU there is, which a sync needs to meet its deadline. */
static const char *stagnant(void)
{
    const char *text = role_stagnant(MEMBER);
    board->groups_resting = !text;
    for (role what = 0; !text && what < ROLES; what++)
        text = role_stagnant(what);
    return text;
}

static const char *restless(void)
{
    return idle ? census_of_leaks() : "the job does not come to rest";
}

static bool calm(void)
{
    event("waits for the job to recover");
    if (!await(unsettled, 2 * PATIENCE))
        return false;
    if (plan->spare) /* a short job's deck may have dealt no loss of a host */
        fault_lose_host();
    if (!await(unsettled, 2 * PATIENCE))
        return false;
    for (uint32_t rank = 0; rank <= CONTROLLER; rank++) {
        for (role what = 0; what < ROLES; what++)
            progress_before[rank][what] = board->ranks[rank].progress[what];
    }
    if (!await(stagnant, PATIENCE))
        return false;
    board->resting = true;
    time_pass(2 * board->tick);
    return await(restless, 2 * PATIENCE);
}

/* ---- Ending ---- */

static size_t log_count(const char *part)
{
    FILE *log = fopen(plan->log_path, "re");
    size_t lines = 0;
    for (char line[4096]; log && fgets(line, sizeof line, log);)
        lines += strstr(line, part) != NULL;
    if (log)
        fclose(log);
    return lines;
}

/* Returns the exit status that is due. */
static int job_strike(void)
{
    static const struct {
        bool launcher;
        int signal;
    } blows[] = {{false, SIGKILL}, {false, SIGINT}, {true, SIGKILL}, {true, SIGTERM}, {false, 0}};
    size_t blow = dice_below(&stage.dice, sizeof blows / sizeof *blows);
    int signal = blows[blow].signal;
    event("ends the job: %s %s", blows[blow].launcher ? "its launcher gets" : "its controller gets",
          signal ? sigabbrev_np(signal) : "a failure that it does not handle");
    board->ending = true;
    count(TALLY_JOB_ENDED);
    if (signal)
        process_signal(blows[blow].launcher ? stage.launcher : stage.ranks[CONTROLLER].proc,
                       signal);
    else
        board->lives[board->ranks[CONTROLLER].lives[TALKER]].order = ORDER_FAIL_JOB;
    return signal ? 128 + signal : 1;
}

/* A process of the job, or else no process. The caller forgets it. */
static process survivor_find(void)
{
    for (uint32_t host = 0; host < board->hosts; host++) {
        if (process_lives(stage.hosts[host].agent))
            return process_copy(stage.hosts[host].agent);
    }
    return process_search(plan->board_path);
}

/* This process is a subreaper, so what the launcher leaves behind becomes its child. */
static bool orphans_await(void)
{
    for (int64_t until = steady_now() + PATIENCE;; time_pass(5 * STEP)) {
        faults_undo(false);
        bool has_children = children_reap();
        process survivor = survivor_find();
        pid_t pid = survivor.pid;
        process_forget(&survivor);
        if (!pid && !has_children)
            return true;
        if (steady_now() > until) {
            breach("promise 4: %s %d has outlived its job", pid ? "pid" : "a child of pid",
                   pid ? pid : stage.launcher.pid);
            return false;
        }
    }
}

static void job_end(void)
{
    int expected = 0;
    if (one_in(&stage.dice, 3) || plan->length < 4 * LEASE) {
        event("lets the controller return");
        board->ending = true;
    } else {
        board->resting = board->groups_resting = false;
        if (!storm(time_now(), board->lease, UINT64_MAX, 0))
            return;
        expected = job_strike();
    }
    if (!orphans_await())
        return;
    if (exit_status != expected)
        doubt("promise 4: the job ended with status %d, and not %d", exit_status, expected);
    if (expected == 1 && log_count(FATAL_CAUSE) != 1)
        breach("promise 4: the cause of the job's end was printed %zu times",
               log_count(FATAL_CAUSE));
    count(TALLY_JOBS);
}

static void job_clear(void)
{
    board->ending = true;
    strangers_leave();
    faults_undo(true);
    process_signal(stage.launcher, SIGKILL);
    for (process survivor; (survivor = survivor_find()).pid; time_pass(STEP)) {
        process_signal(survivor, SIGKILL);
        process_forget(&survivor);
    }
    process_forget(&stage.launcher);
    for (uint32_t rank = 0; rank <= CONTROLLER; rank++)
        process_forget(&stage.ranks[rank].proc);
    for (uint32_t host = 0; host < MOST_HOSTS; host++) {
        process_forget(&stage.hosts[host].agent);
        for (size_t i = 0; i <= PROCS_PER_HOST; i++)
            process_forget(&stage.hosts[host].left_behind[i]);
    }
    close(stage.log);
}

/* ---- The verdict ---- */

static round_verdict verdict_reach(void)
{
    static const char *const alarms[] = {"Sanitizer", "runtime error", "Assertion",
                                         "SIGSEGV",   "SIGABRT",       "SIGBUS"};
    for (size_t i = 0; i < sizeof alarms / sizeof *alarms; i++) {
        if (log_count(alarms[i]))
            breach("a process has crashed: the job's output has \"%s\"", alarms[i]);
    }
    if (!has_finding())
        return ROUND_KEPT;
    for (int64_t until = steady_now() + 2 * STEP; steady_now() < until;)
        time_pass(STEP); /* until every witness has told of a stall that has just ended */
    stall_report stalls = stalls_lately(3 * board->lease);
    printf("Threads have lately waited up to %.3f s for a CPU, and %.3f s on average.\n",
           (double)stalls.longest / 1e9, (double)stalls.usual / 1e9);
    if (!board->breach.written &&
        (stalls.longest >= LONG_STALL || stalls.usual >= LONG_USUAL_STALL)) {
        printf("That is enough to explain this, so the job is given up: %s\n", board->doubt.text);
        events_print(STALL_EVENTS);
        return ROUND_STALLED;
    }
    const char *text = board->breach.written ? board->breach.text : board->doubt.text;
    event("finds a fault");
    printf("\nThe job's output ends:\n");
    command_run(ARGS("tail", "-n", "60", plan->log_path));
    printf("\nThe latest events, where rank %d is the controller:\n", CONTROLLER);
    events_print(SIZE_MAX);
    printf("\nOpen for over a lease:\n");
    waits_print();
    printf("\nFAILED: %s\n", text);
    while (plan->hold && !interrupted)
        pause();
    return ROUND_BROKEN;
}

round_verdict round_run(const round_plan *given)
{
    plan = given;
    job_launch();
    double hosts_kept_for = plan->is_long ? 0.85 : (double)dice_between(&stage.dice, 1, 5) / 10;
    bool started = await(unsettled, START_PATIENCE);
    int64_t began = time_now();
    if (started && await(unbroken, START_PATIENCE) &&
        storm(began, plan->length / 1000 * (1000 * board->lease / LEASE), plan->most_faults,
              hosts_kept_for) &&
        calm())
        job_end();
    round_verdict verdict = verdict_reach();
    job_clear();
    return verdict;
}
