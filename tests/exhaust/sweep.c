/*
 * sweep [SCENARIO...]                 every shortage, at every point of these scenarios or of all
 * sweep SCENARIO/PARTY/SHORTAGE       one such sweep
 * sweep SCENARIO/PARTY/SHORTAGE/N     one run, in this process: break on finding()
 *
 * Each run is a process. It must end without a crash or a hang, with the right result or an error
 * that has a message; work again once a passing shortage is over; and give back all its memory,
 * mappings, descriptors, threads, children and files. SWEEP_VERBOSE=1 prints each run's error.
 */
#include "tests/exhaust/scenario.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LEDGER_FD 100
#define HANG_SECONDS 40

/* A run that takes much longer than is usual waits for a timer, and leaves its CPU to the next. */
#define MOST_RUNS 96
#define MOST_BUSY_RUNS 2
#define USUAL_TIMES 5
#define LONGEST_USUAL_MILLISECONDS 1000

static const struct {
    const char *name;
    shortage lacking;
    bool lasts;
    unsigned margin; /* threads race, so a sweep goes this far past the last N that was felt */
    unsigned most;
} shortages[] = {
    {"allocation", SHORT_OF_MEMORY, false, 3, UINT_MAX},
    {"memory", SHORT_OF_MEMORY, true, 3, UINT_MAX},
    {"shared", SHORT_OF_SHARED, true, 1, UINT_MAX},
    {"descriptors", SHORT_OF_DESCRIPTORS, false, 3, 100},
    {"file-size", SHORT_OF_FILE_SIZE, false, 1, 12},
};

typedef struct {
    const scenario *what;
    int victim;
    size_t shortage;
    char name[80];
    unsigned started, felt, findings, caught;
} sweep;

typedef struct {
    sweep *of; /* NULL if the place is free */
    run_ledger *ledger;
    pid_t pid;
    int pidfd, output;
    int64_t began;
} run;

static sweep sweeps[512];
static size_t sweep_count;
static run runs[MOST_RUNS];
static unsigned run_count;
static double usual_milliseconds = 50;
static char directory[PATH_MAX / 2], program[PATH_MAX];

static void require(bool condition, const char *what)
{
    if (!condition) {
        perror(what);
        exit(2);
    }
}

static int64_t milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

const char *scratch_path(const char *name)
{
    static char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%u/%s", directory, run_count, name);
    return path;
}

static run_ledger *ledger_map(int fd)
{
    run_ledger *mapped = mmap(NULL, sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(mapped != MAP_FAILED, "mmap");
    return mapped;
}

/* It stays open as LEDGER_FD, which procs inherit. */
static run_ledger *ledger_make(const sweep *of, unsigned nth)
{
    int fd = memfd_create("ledger", 0);
    require(fd >= 0 && ftruncate(fd, sizeof(run_ledger)) == 0 && dup2(fd, LEDGER_FD) >= 0, "memfd");
    close(fd);
    run_ledger *made = ledger_map(LEDGER_FD);
    made->lacking = shortages[of->shortage].lacking;
    made->lasts = shortages[of->shortage].lasts;
    made->victim = of->victim;
    made->nth = nth;
    return made;
}

static void run_here(const sweep *of, run_ledger *plan)
{
    ledger = plan;
    require(mkdir(scratch_path(""), 0700) == 0 &&
                setenv("COVEY_JOBS_DIR", scratch_path(""), 1) == 0,
            directory);
    scenario_run(of->what);
    if (rmdir(scratch_path("")) != 0)
        finding(&(call_stack){0}, "a file was left behind");
}

static void run_start(run *place, sweep *of)
{
    int output[2];
    run_count++;
    require(pipe2(output, O_CLOEXEC | O_NONBLOCK) == 0, "pipe");
    *place =
        (run){of, ledger_make(of, ++of->started), .output = output[0], .began = milliseconds()};
    require((place->pid = fork()) >= 0, "fork");
    if (place->pid == 0) {
        require(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && dup2(output[1], STDOUT_FILENO) >= 0 &&
                    dup2(output[1], STDERR_FILENO) >= 0,
                "dup2");
        for (size_t i = 0; i < MOST_RUNS; i++) {
            if (runs[i].of && &runs[i] != place)
                close(runs[i].pidfd), close(runs[i].output);
        }
        run_here(of, place->ledger);
        _exit(EXIT_SUCCESS);
    }
    close(output[1]);
    require((place->pidfd = (int)syscall(SYS_pidfd_open, place->pid, 0)) >= 0, "pidfd_open");
}

/* ---- Reports ---- */

static void command_run(const char **argv)
{
    pid_t pid;
    (void)fflush(stdout);
    if (posix_spawnp(&pid, argv[0], NULL, NULL, (char **)argv, environ) == 0)
        (void)waitpid(pid, NULL, 0);
}

static void stack_print(const char *title, const call_stack *stack)
{
    extern char etext;
    char addresses[MOST_FRAMES][24];
    const char *argv[MOST_FRAMES + 4] = {"addr2line", "-fpse", program};
    size_t count = 0;
    for (int i = 2; i < stack->depth; i++) {
        if ((char *)stack->frames[i] >= &etext) /* in a shared library */
            continue;
        (void)snprintf(addresses[count], sizeof *addresses, "%p", (char *)stack->frames[i] - 1);
        argv[3 + count] = addresses[count];
        count++;
    }
    if (count) {
        printf("-- %s\n", title);
        command_run(argv);
    }
}

/* A finding that many runs share is told in full once. */
static bool finding_is_new(const run_ledger *found)
{
    static uint64_t told[512];
    static size_t told_count;
    uint64_t hash = 0;
    for (const char *next = found->finding; *next; next++)
        hash = hash * 31 + (uint64_t)*next;
    const call_stack *stack = found->found_at.depth ? &found->found_at : &found->refused;
    for (int i = 0; i < stack->depth && i < 9; i++)
        hash = hash * 31 + (uintptr_t)stack->frames[i];
    for (size_t i = 0; i < told_count; i++) {
        if (told[i] == hash)
            return false;
    }
    if (told_count < sizeof told / sizeof *told)
        told[told_count++] = hash;
    return true;
}

static void finding_print(const sweep *of, const run_ledger *found, int output)
{
    printf("FAILED %s/%u: %s\n", of->name, found->nth, found->finding);
    if (!finding_is_new(found))
        return;
    char text[2048];
    ssize_t length = read(output, text, sizeof text);
    printf("-- last step: %s\n-- last error: %s\n%.*s", found->step, found->error,
           length > 0 ? (int)length : 0, text);
    stack_print("refused at", &found->refused);
    stack_print("found at", &found->found_at);
}

static void run_end(run *place, bool hangs)
{
    int status;
    run_ledger *found = place->ledger;
    if (hangs)
        kill(place->pid, SIGKILL);
    require(waitpid(place->pid, &status, 0) == place->pid, "waitpid");
    if (status && !atomic_exchange(&found->has_finding, true))
        (void)snprintf(found->finding, sizeof found->finding,
                       hangs ? "it hangs" : "it ended with the wait status %#x", status);
    const char *planted = place->of->what->planted;
    if (planted && strstr(found->finding, planted)) {
        place->of->caught++;
    } else if (found->has_finding) {
        place->of->findings++;
        finding_print(place->of, found, place->output);
    }
    if ((found->reached || (found->has_finding && found->lacking == SHORT_OF_FILE_SIZE)) &&
        found->nth > place->of->felt)
        place->of->felt = found->nth;
    int64_t took = milliseconds() - place->began;
    if (took < LONGEST_USUAL_MILLISECONDS)
        usual_milliseconds += ((double)took + 1 - usual_milliseconds) / 16;
    if (getenv("SWEEP_VERBOSE"))
        printf("%s/%u: %ld ms: %s\n", place->of->name, found->nth, (long)took, found->error);
    munmap(found, sizeof *found);
    close(place->pidfd);
    close(place->output);
    place->of = NULL;
}

/* ---- Sweeping ---- */

/* A sweep with a run to start. One that is under way shows its progress before it ends. */
static sweep *sweep_next(void)
{
    for (size_t i = 0; i < MOST_RUNS; i++) {
        if (runs[i].of && runs[i].ledger->reached && runs[i].ledger->nth > runs[i].of->felt)
            runs[i].of->felt = runs[i].ledger->nth;
    }
    for (sweep *each = sweeps; each < sweeps + sweep_count; each++) {
        unsigned last = each->felt + shortages[each->shortage].margin;
        if (each->started < last && each->started < shortages[each->shortage].most)
            return each;
    }
    return NULL;
}

static void sweeps_run(void)
{
    for (;;) {
        struct pollfd ends[MOST_RUNS];
        run *vacant = NULL;
        size_t running = 0, busy = 0;
        for (size_t i = 0; i < MOST_RUNS; i++) {
            ends[i] = (struct pollfd){runs[i].of ? runs[i].pidfd : -1, POLLIN, 0};
            vacant = runs[i].of ? vacant : &runs[i];
            running += runs[i].of != NULL;
            busy += runs[i].of && milliseconds() - runs[i].began < USUAL_TIMES * usual_milliseconds;
        }
        sweep *next = sweep_next();
        if (!next && !running)
            return;
        (void)fflush(stdout);
        if (next && vacant && busy < MOST_BUSY_RUNS) {
            run_start(vacant, next);
            continue;
        }
        (void)poll(ends, MOST_RUNS, 10);
        for (size_t i = 0; i < MOST_RUNS; i++) {
            if (runs[i].of && ends[i].revents)
                run_end(&runs[i], false);
            else if (runs[i].of && milliseconds() - runs[i].began > HANG_SECONDS * 1000)
                run_end(&runs[i], true);
        }
    }
}

/* Whether one of the two is the other, or leads to it. */
static bool names_match(const char *first, const char *second)
{
    for (; *first && *first == *second; first++, second++) {
    }
    return (!*first && (!*second || *second == '/')) || (!*second && *first == '/');
}

static void sweeps_add(const scenario *what, char **wanted)
{
    for (int victim = FIRST; victim <= SECOND && what->parties[victim]; victim++) {
        for (size_t i = 0; i < sizeof shortages / sizeof *shortages; i++) {
            sweep made = {.what = what, .victim = victim, .shortage = i};
            (void)snprintf(made.name, sizeof made.name, "%s/%s/%s", what->name,
                           what->parties[victim], shortages[i].name);
            bool chosen = !*wanted;
            for (char **each = wanted; *each; each++)
                chosen |= names_match(*each, made.name);
            /* A real limit is the whole process's, and a planted fault follows one allocation. */
            bool applies = what->planted ? i == 0
                                         : victim == FIRST || what->second_is_proc ||
                                               shortages[i].lacking < SHORT_OF_DESCRIPTORS;
            if (chosen && applies && sweep_count < sizeof sweeps / sizeof *sweeps)
                sweeps[sweep_count++] = made;
        }
    }
}

static void surroundings_make(void)
{
    const char *temporary = getenv("TMPDIR");
    (void)snprintf(directory, sizeof directory, "%s/covey-sweep.XXXXXX",
                   temporary && *temporary ? temporary : "/tmp");
    require(mkdtemp(directory) && readlink("/proc/self/exe", program, sizeof program - 1) > 0,
            directory);
    char secret[PATH_MAX];
    (void)snprintf(secret, sizeof secret, "%s/secret", directory);
    int fd = open(secret, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    require(fd >= 0 && dprintf(fd, "what the services in %s share", directory) > 0, secret);
    close(fd);
    /* The same number of requests on any machine. */
    require(setenv("COVEY_SECRET_FILE", secret, 1) == 0 && setenv("COVEY_WORKERS", "2", 1) == 0 &&
                setenv("COVEY_COPY_THREADS", "2", 1) == 0 && setenv("COVEY_SPIN", "0", 1) == 0 &&
                setenv("SWEEP_PROGRAM", program, 1) == 0,
            "setenv");
    /* Mail for a rank that could not be spawned is held for four leases. */
    require(setenv("COVEY_LEASE", "3s", 0) == 0, "setenv");
    stack_capture(&(call_stack){0}, MOST_FRAMES);
}

static bool sweeps_report(void)
{
    unsigned failed = 0;
    for (const sweep *each = sweeps; each < sweeps + sweep_count; each++) {
        /* Every scenario allocates, so a sweep that sees nothing there is blind. */
        bool blind = shortages[each->shortage].lacking == SHORT_OF_MEMORY &&
                     !(each->what->planted ? each->caught : each->felt);
        if (each->felt || each->findings || blind)
            printf("%-40s %4u points, %u findings%s\n", each->name, each->felt, each->findings,
                   blind ? ", FAILED: it saw nothing" : "");
        failed += each->findings || blind;
    }
    printf("%u runs\n%zu passed, %u failed, 0 skipped\n", run_count, sweep_count - failed, failed);
    return !failed;
}

int main(int argc, char **argv)
{
    bool is_proc = argc == 2 && strcmp(argv[1], "--proc") == 0;
    openssl_start(is_proc);
    if (is_proc) {
        ledger = ledger_map(LEDGER_FD);
        return proc_main(argc, argv);
    }
    const scenario *lists[] = {actor_scenarios,  job_scenarios,    transport_scenarios,
                               tensor_scenarios, doctor_scenarios, planted_scenarios};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        for (const scenario *each = lists[i]; each->name; each++)
            sweeps_add(each, argv + 1);
    }
    errno = EINVAL;
    require(sweep_count > 0, "no scenario has that name");
    surroundings_make();
    bool passed = true;
    if (argc == 2 && strlen(argv[1]) > strlen(sweeps->name)) {
        run_here(sweeps, ledger_make(sweeps, strtoul(strrchr(argv[1], '/') + 1, NULL, 10)));
        printf("last error: %s\n", ledger->error);
        stack_print("refused at", &ledger->refused);
    } else {
        sweeps_run();
        passed = sweeps_report();
    }
    command_run((const char *[]){"rm", "-r", directory, NULL});
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
