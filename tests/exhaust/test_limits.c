/* Real limits that the sweep does not reach: a listener's descriptors, address space and disk. */
#include "tests/support/support.h"

#include <covey/covey.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define PATIENCE COVEY_SECONDS(60)
#define DESCRIPTORS 128
#define REFUSALS 5

static _Atomic unsigned refused_accepts;
static _Atomic int64_t first_refusal, last_refusal;

int __real_accept4(int fd, struct sockaddr *address, socklen_t *length, int flags);
int __wrap_accept4(int fd, struct sockaddr *address, socklen_t *length, int flags);

int __wrap_accept4(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
    int accepted = __real_accept4(fd, address, length, flags);
    if (accepted < 0 && errno == EMFILE && refused_accepts < REFUSALS) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        last_refusal = COVEY_SECONDS(now.tv_sec) + now.tv_nsec;
        if (!refused_accepts)
            first_refusal = last_refusal;
        refused_accepts++;
    }
    return accepted;
}

typedef struct {
    uint8_t bytes[COVEY_BIND_BYTES];
    size_t length;
} invitation;

static void connect_when_told(test_child *parent, void *arg)
{
    const invitation *to = arg;
    covey_transport *transport;
    assert_ok(covey_transport_create(NULL, &transport));
    child_meet(parent);
    assert_ok(
        covey_finish(covey_transport_connect(transport, to->bytes, to->length, PATIENCE, NULL)));
    covey_transport_destroy(transport);
}

static void listen_without_descriptors(test_child *parent, void *arg)
{
    (void)parent, (void)arg;
    covey_transport *transport;
    invitation to = {0};
    assert_ok(covey_transport_create(NULL, &transport));
    assert_ok(covey_transport_bind(transport, to.bytes, &to.length));
    test_child dialer = child_start(connect_when_told, &to, sizeof to);

    int hoard[DESCRIPTORS];
    size_t hoarded = 0;
    assert_true(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) == 0);
    while ((hoard[hoarded] = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)) >= 0)
        hoarded++;
    child_meet(&dialer);
    assert_eventually(refused_accepts == REFUSALS);
    while (hoarded)
        close(hoard[--hoarded]);

    /* A busy machine only makes the rests longer. */
    assert_true(last_refusal - first_refusal >= COVEY_MILLISECONDS(10) * (REFUSALS - 1));
    child_finish(&dialer);
    covey_transport_destroy(transport);
}

Test(descriptors, a_listener_without_any_rests_and_then_accepts)
{
    setenv("COVEY_LEASE", "60s", true);
    test_child listener = child_start(listen_without_descriptors, NULL, 0);
    child_finish(&listener);
}

Test(shared_memory, a_buffer_past_the_address_space_is_refused)
{
    const uint64_t room = 256 << 20;
    covey_transport *transport;
    covey_buffer *buffer;
    assert_ok(covey_transport_create(NULL, &transport));
    assert_ok(covey_buffer_alloc(transport, 1, NULL, &buffer));
    size_t descriptors = count_descriptors();

    struct rlimit before;
    uint64_t used = strtoull(test_read_file("/proc/self/statm", NULL), NULL, 10) * getpagesize();
    cr_assert_eq(getrlimit(RLIMIT_AS, &before), 0);
    cr_assert_eq(setrlimit(RLIMIT_AS, &(struct rlimit){used + room, before.rlim_max}), 0);
    covey_status status = covey_buffer_alloc(transport, 2 * room, NULL, &buffer);
    cr_assert_eq(setrlimit(RLIMIT_AS, &before), 0);
    assert_fails(status, COVEY_NO_MEMORY, "536870912 bytes");
    cr_assert_eq(count_descriptors(), descriptors);
    covey_transport_destroy(transport);
}

static void jobs_keep_apart(void)
{
    setenv("COVEY_JOBS_DIR", test_directory(), true);
}

TestSuite(disk, .init = jobs_keep_apart);

Test(disk, a_trace_that_does_not_fit_fails_the_run)
{
    const char *path = test_format("%s/trace.json", test_directory());
    cr_assert_eq(symlink("/dev/full", path), 0);
    test_program *job = program_start(ARGS(COVEY, "run", "--trace", path, SUBJECT, "once", "1"));
    assert_exits(job, 1);
    assert_contains(job->err, test_format("cannot write all of the trace %s", path));
    assert_contains(job->out, "last round 0: 1 well");
}

Test(disk, a_trace_that_is_cut_short_is_removed)
{
    const char *path = test_format("%s/trace.json", test_directory());
    test_program *job =
        program_start(ARGS("sh", "-c", "trap '' XFSZ; ulimit -f 2; exec \"$@\"", "sh", COVEY, "run",
                           "--trace", path, SUBJECT, "once", "8"));
    assert_exits(job, 1);
    assert_contains(job->err, "cannot write all of the trace");
    cr_assert_neq(access(path, F_OK), 0);
}

Test(disk, a_log_that_does_not_fit_fails_the_run_and_spares_the_others)
{
    const char *logs = test_directory();
    test_program *job =
        program_start(ARGS("sh", "-c", "trap '' XFSZ; ulimit -f 2; exec \"$@\" >/dev/null", "sh",
                           COVEY, "exec", "--nproc-per-node", "2", "--no-python", "--output", logs,
                           "sh", "-c", "echo line 0; [ $RANK = 1 ] || seq 9999"));
    assert_exits(job, 1);
    assert_contains(job->err, "rank-0.log: File too large");
    cr_assert_str_eq(test_read_file(test_format("%s/rank-1.log", logs), NULL), "line 0\n");
}
