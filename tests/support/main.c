/* Every test executable's `main`: Criterion's runner, or a test's child. */
#include "tests/support/inside.h"

#include <criterion/hooks.h>
#include <criterion/stats.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    if (remove(path) != 0)
        perror(path);
    return 0;
}

/* The lines that scripts/test adds up. Criterion's own summary says nothing of skips. */
ReportHook(POST_ALL)(struct criterion_global_stats *all)
{
    size_t skipped = 0;
    for (const struct criterion_suite_stats *suite = all->suites; suite; suite = suite->next) {
        for (const struct criterion_test_stats *each = suite->tests; each; each = each->next) {
            /* "Disabled" is how Criterion marks what --filter leaves out. */
            if (each->test_status != CR_STATUS_SKIPPED || each->test->data->disabled)
                continue;
            printf("skipped: %s/%s: %s\n", each->test->category, each->test->name,
                   each->message ? each->message : "no reason given");
            skipped++;
        }
    }
    printf("%zu passed, %zu failed, %zu skipped\n", all->tests_passed, all->tests_failed, skipped);
    fflush(stdout);
}

static bool run_tests(int argc, char **argv)
{
    struct criterion_test_set *tests = criterion_initialize();
    bool passed = !criterion_handle_args(argc, argv, true) || criterion_run_all_tests(tests);
    criterion_finalize(tests);
    return passed;
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], CHILD_FLAG) == 0)
        return child_main();

    char root[PATH_MAX];
    const char *temporary = getenv("TMPDIR");
    snprintf(root, sizeof root, "%s/covey-test.XXXXXX",
             temporary && *temporary ? temporary : "/tmp");
    if (!mkdtemp(root) || setenv(ROOT_VARIABLE, root, 1) != 0) {
        perror(root);
        return EXIT_FAILURE;
    }
    bool passed = run_tests(argc, argv);
    if (remove(test_format("%s/%s", root, SANITIZER_MARK)) == 0) {
        fputs("[FAIL] a sanitizer made a report\n", stderr);
        passed = false;
    }
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
