/* The director runs jobs one after another, and counts what they met. See scripts/chaos. */
#include "tests/chaos/dice.h"
#include "tests/chaos/director/round.h"
#include "tests/chaos/director/stage.h"

#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define EXIT_SKIPPED 77
#define LONG_EVERY 4

typedef struct {
    uint64_t seed, seconds, faults;
    bool hold;
    const char *log_path;
    const char *hosts, *links; /* NULL: left to chance for each job */
} run_options;

static uint64_t number_parse(const char *text)
{
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    if (end == text || *end || *text == '-')
        errx(2, "\"%s\" is not a whole number", text);
    return number;
}

static const char *choice_parse(const char *text, const char *const *choices)
{
    for (const char *const *choice = choices; *choice; choice++) {
        if (strcmp(text, *choice) == 0)
            return text;
    }
    errx(2, "\"%s\" is no choice: see scripts/chaos --help", text);
}

static run_options options_parse(int argc, char **argv)
{
    static const struct option known[] = {
        {"seed", required_argument, NULL, 's'},   {"seconds", required_argument, NULL, 't'},
        {"faults", required_argument, NULL, 'f'}, {"log", required_argument, NULL, 'l'},
        {"hosts", required_argument, NULL, 'H'},  {"links", required_argument, NULL, 'L'},
        {"hold", no_argument, NULL, 'h'},         {0},
    };
    const char *seed = getenv("TEST_SEED");
    run_options options = {.seed = seed && *seed ? number_parse(seed) : (uint32_t)time_now()};
    for (int letter; (letter = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (letter == 's')
            options.seed = number_parse(optarg);
        else if (letter == 't')
            options.seconds = number_parse(optarg);
        else if (letter == 'f')
            options.faults = number_parse(optarg);
        else if (letter == 'l')
            options.log_path = optarg;
        else if (letter == 'H')
            options.hosts = choice_parse(optarg, ARGS("many", "spare", "one"));
        else if (letter == 'L')
            options.links = choice_parse(optarg, ARGS("auto", "tcp"));
        else if (letter == 'h')
            options.hold = true;
        else
            errx(2, "see scripts/chaos --help");
    }
    if (optind < argc)
        errx(2, "\"%s\" is no option: see scripts/chaos --help", argv[optind]);
    options.seconds = options.seconds || options.faults ? options.seconds : 60;
    return options;
}

static uint32_t hosts_count(void)
{
    uint32_t hosts = 0;
    for (char path[32]; hosts < MOST_HOSTS; hosts++) {
        snprintf(path, sizeof path, "/run/cluster/node%u.uts", hosts + 1);
        if (access(path, F_OK) != 0)
            break;
    }
    return hosts;
}

static void on_interrupt(int signal)
{
    interrupted = signal;
}

static void tallies_print(const uint64_t *totals, uint64_t faults)
{
#define TALLY_TEXT(name, text) text,
    static const char *const texts[] = {TALLIES(TALLY_TEXT)};
    for (tally kind = 0; kind < TALLY_KINDS; kind++) {
        if (kind == 0)
            printf("\nFaults: %" PRIu64 "\n", faults);
        if (kind == FAULT_KINDS)
            printf("Work checked:\n");
        printf("%10" PRIu64 "  %s\n", totals[kind], texts[kind]);
    }
    printf("The most held at rest:\n");
    census_print();
}

/* Returns the exit status. */
static int rounds_run(const run_options *options, round_plan plan)
{
    uint64_t totals[TALLY_KINDS] = {0}, faults = 0, dice = options->seed;
    uint64_t verdicts[ROUND_BROKEN + 1] = {0}, jobs = 0;
    uint32_t hosts = plan.hosts;
    int64_t began = time_now(), end = began + COVEY_SECONDS((int64_t)options->seconds);
    /* A stalled job says nothing either way, so a few more are tried if none has been judged. */
    while (!interrupted && !verdicts[ROUND_BROKEN] &&
           (time_now() < end || faults < options->faults || (!verdicts[ROUND_KEPT] && jobs < 3))) {
        plan.seed = dice_next(&dice);
        plan.one_host = options->hosts ? strcmp(options->hosts, "one") == 0
                                       : !plan.softroce && one_in(&dice, 4);
        plan.tcp_links = options->links ? strcmp(options->links, "tcp") == 0 : one_in(&dice, 3);
        bool may_spare = !plan.one_host && hosts > 2;
        plan.spare =
            may_spare && (options->hosts ? strcmp(options->hosts, "spare") == 0 : one_in(&dice, 3));
        plan.hosts = hosts - plan.spare;
        plan.encrypts_all = !plan.softroce && one_in(&dice, 2); /* that would bar `verbs` */
        plan.is_long = ++jobs % LONG_EVERY == 0;
        plan.length = COVEY_SECONDS(plan.is_long ? 150 : dice_between(&dice, 15, 40));
        covey_duration left = end - time_now(), least = COVEY_SECONDS(5);
        bool by_count = faults < options->faults;
        plan.most_faults = by_count && left <= 0 ? options->faults - faults : UINT64_MAX;
        if (!by_count && left < plan.length)
            plan.length = left > least ? left : least;
        verdicts[round_run(&plan)]++;
        for (tally kind = 0; kind < TALLY_KINDS; kind++) {
            totals[kind] += board->tallies[kind];
            faults += kind < FAULT_KINDS ? board->tallies[kind] : 0;
        }
        printf("%4.0f s: job %" PRIu64 " is over; %" PRIu64 " faults so far\n",
               (double)(time_now() - began) / 1e9, jobs, faults);
    }
    tallies_print(totals, faults);
    bool passed = !verdicts[ROUND_BROKEN] && verdicts[ROUND_KEPT] && !interrupted;
    printf("%s: seed %" PRIu64 ", %.0f s, %" PRIu64 " faults, %" PRIu64 " jobs, of which %" PRIu64
           " given up after a stall of the machine\n",
           passed        ? "PASSED"
           : interrupted ? "INTERRUPTED"
                         : "FAILED",
           options->seed, (double)(time_now() - began) / 1e9, faults, jobs,
           verdicts[ROUND_STALLED]);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    run_options options = options_parse(argc, argv);
    bool softroce = getenv("SOFTROCE_GUEST");
    uint32_t hosts = softroce ? 2 : hosts_count();
    if (hosts < 2) {
        printf("needs the links of scripts/with-cluster or scripts/with-softroce\n");
        return EXIT_SKIPPED;
    }
    printf("seed %" PRIu64 "\n", options.seed);

    /* Both places have a /run of their own, which ends with them. */
    char board_path[64], log_path[64];
    snprintf(board_path, sizeof board_path, "/run/chaos-%d.board", getpid());
    snprintf(log_path, sizeof log_path, "/run/chaos-%d.log", getpid());
    setenv("COVEY_JOBS_DIR", "/run/chaos-jobs", true);
    unsetenv("RANK");
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    steady_start();
    return rounds_run(&options, (round_plan){.hosts = hosts,
                                             .softroce = softroce,
                                             .hold = options.hold,
                                             .board_path = board_path,
                                             .log_path = options.log_path ?: log_path});
}
