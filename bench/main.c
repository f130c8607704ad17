/* The command line of `covey bench`, and the list of workloads. */
#include "bench/run.h"

#include "base/status.h"
#include "base/text.h"

#include <errno.h>
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    EXIT_USAGE = 2,
    USUAL_REPEATS = 5,
    MOST_COUNT = 1000
};

static bench_workload *workloads; /* sorted by name */

void bench_add_workload(bench_workload *workload)
{
    bench_workload **place = &workloads;
    while (*place && strcmp((*place)->name, workload->name) < 0)
        place = &(*place)->next;
    workload->next = *place;
    *place = workload;
}

static const bench_workload *workload_find(const char *name)
{
    const bench_workload *workload = workloads;
    while (workload && strcmp(workload->name, name) != 0)
        workload = workload->next;
    return workload;
}

static void print_workloads(FILE *stream)
{
    for (const bench_workload *each = workloads; each; each = each->next)
        fprintf(stream, "  %-24s %-5s %s%s\n", each->name, each->unit, each->what,
                each->on_request ? " (on request)" : "");
}

static void print_help(void)
{
    puts("Usage: covey bench [OPTION...] [WORKLOAD...]\n"
         "\n"
         "Measures Covey, and this machine's raw floors. Each figure is the median of repeated\n"
         "runs. With no WORKLOAD, runs those that this machine can.\n"
         "\n"
         "  --json        print one {\"name\", \"value\", \"unit\"} object a line\n"
         "  --repeats N   measure N times after the warm-up (default 5)\n"
         "  --busy N      compete for the cores with N busy loops\n"
         "  --all         also run the workloads marked \"on request\"\n"
         "  --quick       a small, single run: it tests the code, and its figures mean little\n"
         "  --list        list the workloads\n"
         "\n"
         "Workloads:");
    print_workloads(stdout);
}

static int refuse(const char *fault, const char *text)
{
    char printable[256];
    fprintf(stderr, "covey bench: %s '%s'; see 'covey bench --help'\n", fault,
            text_printable(text, strlen(text), printable, sizeof printable));
    return EXIT_USAGE;
}

static bool run_here(const bench_workload *workload, const bench_settings *settings, bool named)
{
    covey_status status = bench_run(workload, settings);
    bool skipped = status == COVEY_UNAVAILABLE && !named;
    if (status != COVEY_OK)
        fprintf(stderr, "covey bench: %s: %s%s\n", workload->name, skipped ? "skipped: " : "",
                error_for(status));
    return status == COVEY_OK || skipped;
}

/* Its arguments are the workload's name, the repeats, and three flags, each empty if false. */
BENCH_ENTRY(workload)
{
    const bench_workload *workload = argc == 6 ? workload_find(argv[1]) : NULL;
    if (!workload)
        return EXIT_USAGE;
    bench_settings settings = {(unsigned)strtoul(argv[2], NULL, 10), *argv[3], *argv[4]};
    return run_here(workload, &settings, *argv[5]) ? EXIT_SUCCESS : EXIT_FAILURE;
}

/*
 * In a new process, so that no workload inherits another's heap, threads or crash. A fork alone
 * would not do, since a forked process takes no place in a job.
 */
static bool run_apart(const bench_workload *workload, const bench_settings *settings, bool named)
{
    char *const *entry = bench_command("workload"), repeats[16];
    (void)snprintf(repeats, sizeof repeats, "%u", settings->repeats);
    pid_t parent = getpid(), pid = fork();
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent)
            execlp(entry[0], entry[0], entry[1], entry[2], entry[3], workload->name, repeats,
                   settings->quick ? "quick" : "", settings->json ? "json" : "",
                   named ? "named" : "", NULL);
        _exit(EXIT_FAILURE);
    }
    int status;
    if (pid < 0 || TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0) {
        fprintf(stderr, "covey bench: cannot run %s: %s\n", workload->name, strerror(errno));
        return false;
    }
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGPIPE)
        raise(SIGPIPE); /* Nobody reads the figures any more. */
    if (WIFSIGNALED(status))
        fprintf(stderr, "covey bench: %s: %s\n", workload->name, strsignal(WTERMSIG(status)));
    return status == 0;
}

static int run_named(char **names, int count, const bench_settings *settings)
{
    for (int i = 0; i < count; i++) {
        if (!workload_find(names[i])) {
            refuse("no workload is named", names[i]);
            print_workloads(stderr);
            return EXIT_USAGE;
        }
    }
    bool good = true;
    for (int i = 0; i < count; i++)
        good &= (count == 1 ? run_here : run_apart)(workload_find(names[i]), settings, true);
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_every(bool all, const bench_settings *settings)
{
    bool good = true;
    for (const bench_workload *each = workloads; each; each = each->next)
        if (all || !each->on_request)
            good &= run_apart(each, settings, false);
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}

static bool parse_count(const char *text, unsigned *count)
{
    char *end;
    long value = strtol(text, &end, 10);
    *count = (unsigned)value;
    return *end == '\0' && value >= 1 && value <= MOST_COUNT;
}

/* Processes that spin until this one ends. */
static bool busy_loops_start(unsigned count)
{
    for (pid_t parent = getpid(); count; count--) {
        pid_t pid = fork();
        if (pid < 0) {
            fprintf(stderr, "covey bench: cannot start a busy loop: %s\n", strerror(errno));
            return false;
        }
        if (pid > 0)
            continue;
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
            _exit(EXIT_FAILURE);
        for (volatile unsigned turns = 0;; turns++) {
        }
    }
    return true;
}

int bench_main(int argc, char **argv)
{
    if (argc > 2 && strcmp(argv[1], "--entry") == 0)
        return bench_run_entry(argc - 2, argv + 2);

    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'},       {"repeats", required_argument, NULL, 'r'},
        {"busy", required_argument, NULL, 'b'}, {"all", no_argument, NULL, 'a'},
        {"quick", no_argument, NULL, 'q'},      {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},       {0},
    };
    bench_settings settings = {0};
    bool all = false;
    unsigned busy = 0;
    optind = 0;
    for (int option; (option = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        switch (option) {
        case 'j':
            settings.json = true;
            break;
        case 'r':
            if (!parse_count(optarg, &settings.repeats))
                return refuse("--repeats takes a number from 1 to 1000, not", optarg);
            break;
        case 'b':
            if (!parse_count(optarg, &busy))
                return refuse("--busy takes a number from 1 to 1000, not", optarg);
            break;
        case 'a':
            all = true;
            break;
        case 'q':
            settings.quick = true;
            break;
        case 'l':
            print_workloads(stdout);
            return EXIT_SUCCESS;
        case 'h':
            print_help();
            return EXIT_SUCCESS;
        case ':':
            return refuse("a value must follow", argv[optind - 1]);
        default:
            if (optopt && strncmp(argv[optind - 1], "--", 2) != 0)
                return refuse("unknown option", (char[]){'-', (char)optopt, '\0'});
            return refuse("unknown option", argv[optind - 1]);
        }
    }
    if (!settings.repeats)
        settings.repeats = settings.quick ? 1 : USUAL_REPEATS;
    if (!busy_loops_start(busy))
        return EXIT_FAILURE;
    if (optind < argc)
        return run_named(argv + optind, argc - optind, &settings);
    return run_every(all, &settings);
}
