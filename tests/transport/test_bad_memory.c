/* Registered memory with a page that cannot be read or written, beside transfers that are sound. */
#include "tests/transport/rig.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define BYTES (3 * MIB)
#define BAD_PAGE (MIB + MIB / 2)

static covey_buffer *spoilt_buffer(const side *owner, int protection)
{
    uint8_t *data = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(data != MAP_FAILED);
    covey_buffer *buffer;
    assert_ok(covey_buffer_register(owner->transport, data, BYTES, NULL, &buffer));
    assert_true(mprotect(data + BAD_PAGE, (size_t)getpagesize(), protection) == 0);
    return buffer;
}

static void spoil_there(side *there, test_child *parent, const void *protection)
{
    covey_buffer *buffer = spoilt_buffer(there, *(const int *)protection);
    child_send(parent, covey_buffer_handle(buffer), sizeof(covey_handle));
}

static covey_future *range_move(covey_access access, const covey_range *range)
{
    covey_plan *plan;
    assert_ok(covey_plan_create(here.transport, access, range, 1, &plan));
    covey_future *run = covey_plan_run(plan, NULL);
    covey_plan_destroy(plan);
    return run;
}

/* Has sound transfers both ways on the one lane, before and behind the bad one. */
static void check_fails_alone(covey_access access, const covey_range *bad, const char *cause)
{
    static uint8_t seed;
    seed++;
    covey_buffer *out = side_buffer(&here, 2 * MIB, 0, seed),
                 *in = side_buffer(&here, 2 * MIB, 0, 0);
    covey_handle written = far_buffer(&far, 2 * MIB, 0, 0),
                 read = far_buffer(&far, 2 * MIB, 0, seed);
    covey_future *sound[4], *failing = NULL;
    for (uint64_t half = 0; half < 2; half++) {
        sound[2 * half] = covey_write(view_of(out, half * MIB, MIB), &written, half * MIB, NULL);
        sound[2 * half + 1] = covey_read(view_of(in, half * MIB, MIB), &read, half * MIB, NULL);
        if (!half)
            failing = range_move(access, bad);
    }
    assert_fails(covey_finish(failing), COVEY_INVALID, cause);
    for (size_t i = 0; i < 4; i++)
        assert_ok(covey_finish(sound[i]));
    cr_assert(far_holds(&far, &written, 0, 2 * MIB, seed, 0));
    cr_assert(buffer_holds(in, 0, 2 * MIB, seed, 0));
    assert_ok(far_drop(&far, &written));
    assert_ok(far_drop(&far, &read));
    assert_ok(covey_finish(covey_buffer_drop(out, 0)));
    assert_ok(covey_finish(covey_buffer_drop(in, 0)));
}

static void check_each_shape(covey_access access, bool bad_here, const char *cause)
{
    int protection = bad_here == (access == COVEY_WRITE) ? PROT_NONE : PROT_READ;
    covey_buffer *local =
        bad_here ? spoilt_buffer(&here, protection) : side_buffer(&here, BYTES, 0, 1);
    covey_handle remote = far_buffer(&far, BYTES, 0, 1);
    if (!bad_here) {
        far_run(&far, spoil_there, &protection, sizeof protection);
        child_receive(&far.child, &remote, sizeof remote);
    }
    const covey_span spans[] = {{BAD_PAGE, 8},
                                {BAD_PAGE - 4, 8},
                                {BAD_PAGE, 100},
                                {BAD_PAGE - MIB / 4, MIB / 4 + 1},
                                {0, BYTES}};
    for (const covey_span *span = spans; span < spans + sizeof spans / sizeof *spans; span++) {
        covey_range range = {view_of(local, span->offset, span->bytes), &remote, span->offset, NULL,
                             0};
        check_fails_alone(access, &range, cause);
    }
    covey_stride rows = {.count = BYTES / KIB, .local = KIB, .remote = KIB};
    check_fails_alone(access, &(covey_range){view_of(local, 0, 100), &remote, 0, &rows, 1}, cause);
}

static void check_backend(const char *backend, const char *here_cause, const char *there_cause)
{
    setenv("TEST_BACKEND", backend, 1);
    setenv("TEST_LOCAL", "caller", 1);
    setenv("TEST_REMOTE", "caller", 1);
    setenv("COVEY_TCP_STREAMS", "1", 1);
    pair_start();
    for (covey_access access = COVEY_READ; access <= COVEY_WRITE; access++) {
        check_each_shape(access, true, here_cause);
        check_each_shape(access, false, there_cause);
    }
    cr_assert_eq(link_to(here.transport, far.id).lanes_opened, strcmp(backend, "tcp") == 0);
    pair_finish();
}

Test(bad_memory, fails_only_its_own_transfer_on_tcp)
{
    check_backend("tcp", "in this process is read-only or no longer mapped",
                  "at the peer is read-only or no longer mapped");
}

Test(bad_memory, fails_only_its_own_transfer_on_shm)
{
    check_backend("shm", "read-only or no longer mapped", "read-only or no longer mapped");
}

Test(bad_memory, fails_only_its_own_atomic)
{
    setenv("TEST_LOCAL", "caller", 1);
    setenv("TEST_REMOTE", "caller", 1);
    for (int round = 0; round < 4; round++) {
        setenv("TEST_BACKEND", round < 2 ? "tcp" : "shm", 1);
        pair_start();
        int protection = round % 2 ? PROT_NONE : PROT_READ;
        covey_handle remote;
        far_run(&far, spoil_there, &protection, sizeof protection);
        child_receive(&far.child, &remote, sizeof remote);
        for (uint64_t sum = 0; sum < 10; sum += 5) {
            assert_fails(covey_finish(covey_fetch_add(here.transport, &remote, BAD_PAGE, 1, NULL)),
                         COVEY_INVALID, "read-only or no longer mapped");
            assert_fails(
                covey_finish(covey_compare_swap(here.transport, &remote, BAD_PAGE, 0, 1, NULL)),
                COVEY_INVALID, "read-only or no longer mapped");
            COVEY_AUTO covey_future *sound =
                covey_fetch_add(here.transport, &remote, BAD_PAGE - 8, 5, NULL);
            uint64_t before;
            assert_ok(covey_wait(sound));
            assert_ok(covey_atomic_result(sound, &before));
            cr_assert_eq(before, sum);
        }
        pair_finish();
    }
}
