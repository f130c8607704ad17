/* What Criterion needs to work with the sanitizers. */
#include "tests/support/inside.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#if defined(__SANITIZE_THREAD__)
#define UNDER_TSAN 1
#elif defined(__has_feature)
#define UNDER_TSAN __has_feature(thread_sanitizer)
#endif

#if UNDER_TSAN && defined(__x86_64__)
/*
 * Criterion maps an arena at 0x200000000000 + (rand_r() << 24), where ThreadSanitizer nearly always
 * has its shadow. This steers it to 0x550000000000 and a little above, which both leave free.
 */
int rand_r(unsigned *seed)
{
    return (int)(0x350000 + (++*seed & 0x3fff));
}
#endif

/*
 * The sanitizers call this after each report. Criterion ignores how a worker ends once its test has
 * passed, which is when leaks and races are reported, so the report leaves a mark for the runner.
 */
void sanitizer_reported(const char *summary) __asm__("__sanitizer_report_error_summary");

__attribute__((no_sanitize("address", "thread"))) void sanitizer_reported(const char *summary)
{
    dprintf(STDERR_FILENO, "%s\n", summary);
    const char *root = getenv(ROOT_VARIABLE);
    int directory = root ? open(root, O_PATH | O_CLOEXEC) : -1;
    if (directory >= 0) {
        (void)!symlinkat("reported", directory, SANITIZER_MARK);
        close(directory);
    }
}
