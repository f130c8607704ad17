/* What Criterion needs to work with the sanitizers. */
#include "tests/support/inside.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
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
 * ThreadSanitizer takes a receive on any socket() to follow every earlier send on one, which is how
 * it learns of an order that runs through another process. A child's socketpair() is left out.
 */
void order_through_peer(void)
{
#if UNDER_TSAN
    struct sockaddr_un own = {.sun_family = AF_UNIX};
    socklen_t length = sizeof own;
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return; /* a test has used the descriptors up */
    char byte = 0;
    require(bind(fd, (struct sockaddr *)&own, sizeof own.sun_family) == 0 &&
            getsockname(fd, (struct sockaddr *)&own, &length) == 0 &&
            sendto(fd, &byte, 1, 0, (struct sockaddr *)&own, length) == 1 &&
            recv(fd, &byte, 1, 0) == 1);
    close(fd);
#endif
}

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
