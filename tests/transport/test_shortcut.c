/* Small transfers that repeat, and so do without the transport's lock. */
#include "rdma/engine/backend_support.h"
#include "rdma/memory/buffer.h"
#include "tests/transport/rig.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#define WRITERS 3
#define SLOT (32 * KIB) /* of each writer */

typedef struct {
    pthread_t thread;
    covey_buffer *buffer; /* what it writes, and then where it reads that back */
    uint64_t offset;
    _Atomic uint64_t rounds;
    uint64_t bytes;
    covey_status status;
} writer;

static writer writers[WRITERS];
static covey_handle target;
static _Atomic bool stopping;

static void shortcut_start(void)
{
    if (rig_memory(false) == MEMORY_GPU || rig_memory(true) == MEMORY_GPU)
        cr_skip_test("shortcuts are for host memory");
    pair_start();
    target = far_buffer(&far, WRITERS * SLOT, 0, 0);
}

static void shortcut_finish(void)
{
    if (here.transport)
        pair_finish();
}

TestSuite(shortcut, .init = shortcut_start, .fini = shortcut_finish);

/* A thread in covey_wait() may run the transport's loop, whose other work does take the lock. */
static covey_status finish_by_polling(covey_future *future)
{
    while (covey_wait_for(future, 0) == COVEY_PENDING)
        sched_yield();
    covey_status status = covey_future_result(future, 0);
    assert_true(status != COVEY_OK ||
                strcmp(covey_transfer_backend(future, 0), rig_backend()) == 0);
    covey_future_release(future);
    return status;
}

/* Each round has other bytes, and another size and place. */
static covey_status round_trip(writer *self, covey_status (*finish)(covey_future *))
{
    static const uint64_t sizes[] = {8, 100, 8 * KIB, 20 * KIB};
    uint64_t bytes = sizes[self->rounds % 4], at = self->rounds % 61 * 8;
    uint8_t *out = covey_buffer_data(self->buffer), *back = out + SLOT;
    memset(out + at, (int)(self->rounds % 255 + 1), bytes);
    COVEY_TRY(
        finish(covey_write(view_of(self->buffer, at, bytes), &target, self->offset + at, NULL)));
    self->bytes += bytes;
    COVEY_TRY(
        finish(covey_read(view_of(self->buffer, SLOT, bytes), &target, self->offset + at, NULL)));
    assert_true(memcmp(out + at, back, bytes) == 0);
    self->rounds++;
    return COVEY_OK;
}

static void *rounds_poll(void *arg)
{
    while (!stopping)
        assert_ok(round_trip(arg, finish_by_polling));
    return NULL;
}

static void *rounds_wait(void *arg)
{
    writer *self = arg;
    while (!stopping && self->status == COVEY_OK)
        self->status = round_trip(self, covey_finish);
    return NULL;
}

static void writers_await(uint64_t more_rounds)
{
    for (writer *each = writers; each < writers + WRITERS; each++) {
        uint64_t wanted = each->rounds + more_rounds;
        assert_eventually(each->rounds >= wanted);
    }
}

static void writers_start(void *(*run)(void *))
{
    for (size_t i = 0; i < WRITERS; i++) {
        writers[i] = (writer){.buffer = side_buffer(&here, 2 * SLOT, 0, 0), .offset = i * SLOT};
        assert_ok(thread_start("writer", run, &writers[i], &writers[i].thread));
    }
    for (size_t i = 0; i < WRITERS; i++)
        assert_eventually(writers[i].rounds >= 8);
}

static void writers_join(covey_status expected)
{
    for (size_t i = 0; i < WRITERS; i++) {
        pthread_join(writers[i].thread, NULL);
        assert_status(writers[i].status, expected);
    }
}

static pthread_barrier_t turn;

static void *rounds_alone(void *arg)
{
    for (int i = 0; i < 8; i++)
        assert_ok(round_trip(arg, covey_finish));
    pthread_barrier_wait(&turn);
    pthread_barrier_wait(&turn);
    return rounds_poll(arg);
}

Test(shortcut, goes_on_while_the_transport_s_lock_is_held)
{
    setenv("COVEY_TCP_STREAMS", "1", 1); /* a lane that was still connecting would need the lock */
    pthread_barrier_init(&turn, NULL, WRITERS + 1);
    writers_start(rounds_alone);
    pthread_barrier_wait(&turn);
    transport_lock(here.transport);
    pthread_barrier_wait(&turn);
    writers_await(20);
    transport_unlock(here.transport);
    stopping = true;
    writers_join(COVEY_OK);
}

static void lanes_break(void)
{
    transport_lock(here.transport);
    peer_link *link = link_named(map_get(&here.transport->peers->by_id, far.id), rig_backend());
    for (uint32_t i = 0; i < link->limits.lanes; i++)
        lane_break(link, (int)i, NULL);
    transport_unlock(here.transport);
}

/* Each of these has the fast transfers adopted, at whatever point they have reached. */
Test(shortcut, moves_the_right_bytes_beside_closing_lanes_bulk_and_inspection)
{
    covey_handle far_bulk = far_buffer(&far, 24 * MIB, 0, 0);
    covey_view bulk = covey_buffer_view(side_buffer(&here, 24 * MIB, 0, 3));
    writers_start(rounds_wait);
    uint64_t written = 0;
    for (int i = 0; i < 30; i++) {
        lanes_break();
        writers_await(2);
        for (int looks = 0; looks < 50; looks++)
            (void)link_to(here.transport, far.id);
        if (i % 10)
            continue;
        assert_ok(covey_finish(covey_write(bulk, &far_bulk, 0, NULL)));
        written += bulk.bytes;
    }
    stopping = true;
    writers_join(COVEY_OK);
    for (size_t i = 0; i < WRITERS; i++)
        written += writers[i].bytes;
    cr_assert_eq(link_to(here.transport, far.id).bytes_written, written);
}

Test(shortcut, more_at_once_than_the_lanes_hold_all_arrive)
{
    enum {
        COUNT = WRITERS * SLOT / 128
    };
    covey_buffer *source = side_buffer(&here, WRITERS * SLOT, 0, 7);
    assert_ok(covey_finish(covey_write(view_of(source, 0, 128), &target, 0, NULL)));
    covey_future *writes[COUNT];
    for (uint64_t i = 0; i < COUNT; i++)
        writes[i] = covey_write(view_of(source, i * 128, 128), &target, i * 128, NULL);
    for (size_t i = 0; i < COUNT; i++)
        assert_ok(covey_finish(writes[i]));
    cr_assert(far_holds(&far, &target, 0, WRITERS * SLOT, 7, 0));
}

static void targets_drop(void)
{
    for (int i = 0; i < 10; i++) {
        target = far_buffer(&far, WRITERS * SLOT, 0, 0);
        writers_start(rounds_wait);
        assert_ok(far_drop(&far, &target));
        writers_join(COVEY_STALE);
    }
}

Test(shortcut, ends_when_the_owner_drops_the_buffer)
{
    targets_drop();
}

static _Atomic size_t polls;

static void poll_count(void *link)
{
    (void)link;
    polls++;
    sched_yield();
}

static void polled_add(side *owner, test_child *parent, const void *arg)
{
    (void)parent, (void)arg;
    covey_backend table = tcp_backend;
    table.name = "polled";
    table.rank = 1000;
    table.poll = poll_count;
    assert_ok(covey_backend_add(owner->transport, &table));
}

Test(polled_shortcut, outlasts_the_threads_that_poll_its_link)
{
    setenv("COVEY_SPIN", "1ms", 1);
    setenv("TEST_LOCAL", "host", 1);
    setenv("TEST_REMOTE", "host", 1);
    here = side_open_with(false, "");
    far = far_start_with("");
    polled_add(&here, NULL, NULL);
    far_run(&far, polled_add, "", 1);
    targets_drop();
    cr_assert_gt(polls, 0);
    pair_finish();
}

static void *writes_repeat(void *arg)
{
    writer *self = arg;
    for (; self->status == COVEY_OK; self->rounds++)
        self->status = covey_finish(
            covey_write(view_of(self->buffer, 0, 8 * KIB), &target, self->offset, NULL));
    return NULL;
}

/* As when their owner fails: the memory is unmapped, and the program still has the pointers. */
Test(shortcut, ends_when_the_local_buffer_is_dropped)
{
    here.memory = MEMORY_HOST;
    for (int round = 0; round < 10; round++) {
        writers_start(writes_repeat);
        for (size_t i = 0; i < WRITERS; i++) {
            writers[i].buffer->base.owned.references++;
            assert_ok(covey_finish(covey_buffer_drop(writers[i].buffer, PATIENCE)));
        }
        writers_join(COVEY_STALE);
        for (size_t i = 0; i < WRITERS; i++)
            resource_release(&writers[i].buffer->base.owned);
    }
}

Test(shortcut, for_mapped_memory_refuses_another_buffer_that_has_been_dropped)
{
    covey_buffer *kept = side_buffer(&here, 64, 0, 1), *dropped = side_buffer(&here, 64, 0, 2);
    covey_view stale = covey_buffer_view(dropped);
    assert_ok(covey_finish(covey_write(covey_buffer_view(kept), &target, 0, NULL)));
    assert_ok(covey_finish(covey_write(stale, &target, 0, NULL)));
    dropped->base.owned.references++;
    assert_ok(covey_finish(covey_buffer_drop(dropped, PATIENCE)));
    assert_status(covey_finish(covey_write(stale, &target, 0, NULL)), COVEY_STALE);
    resource_release(&dropped->base.owned);
}

Test(shortcut, ends_when_the_peer_dies)
{
    writers_start(rounds_wait);
    child_kill(&far.child);
    writers_join(COVEY_PEER_LOST);
    far = far_start();
}

Test(shortcut, ends_with_its_transport)
{
    side brief = side_open(false);
    covey_view source = covey_buffer_view(side_buffer(&brief, 16 * KIB, 0, 1));
    assert_ok(covey_finish(covey_write(source, &target, 0, NULL)));
    covey_future *writes[8];
    for (size_t i = 0; i < 8; i++)
        writes[i] = covey_write(source, &target, 0, NULL);
    covey_transport_destroy(brief.transport);
    for (size_t i = 0; i < 8; i++) {
        covey_status status = covey_wait_for(writes[i], 0);
        cr_assert(status == COVEY_OK || status == COVEY_STOPPED, "%s", covey_error());
        covey_future_release(writes[i]);
    }
}

Test(shortcut, keeps_deadlines_and_cancels_and_shows_in_a_snapshot)
{
    covey_view source = covey_buffer_view(side_buffer(&here, 64, 0, 1));
    assert_ok(covey_finish(covey_write(source, &target, 0, NULL)));
    process_stop(far.child.pid);
    covey_future *cancelled = covey_write(source, &target, 0, NULL);
    covey_future *late =
        covey_write(source, &target, 0,
                    COVEY_OPTIONS(covey_transfer_options, .timeout = COVEY_MILLISECONDS(20)));
    covey_future *patient = covey_write(source, &target, 64, NULL);
    covey_future_cancel(cancelled);
    covey_status after_cancel = covey_finish(cancelled), after_deadline = covey_finish(late);
    /* Elsewhere, a write needs nothing of its target's process, and may end first. */
    bool stalls = strcmp(rig_backend(), "tcp") == 0;
    cr_assert(after_cancel == COVEY_CANCELLED || (after_cancel == COVEY_OK && !stalls));
    cr_assert(after_deadline == COVEY_DEADLINE || (after_deadline == COVEY_OK && !stalls));
    cr_assert(!stalls || transfer_is(here.transport, "moving"));
    process_resume(far.child.pid);
    assert_ok(covey_finish(patient));
    cr_assert(far_holds(&far, &target, 64, 64, 1, 0));
}

Test(shortcut, checks_each_range_and_handle)
{
    covey_buffer *local = side_buffer(&here, 64, 0, 1);
    covey_view source = covey_buffer_view(local);
    covey_handle grant = far_grant(&far, &target, covey_transport_id(here.transport),
                                   (covey_span){0, 64}, (covey_span){256, 64}, COVEY_WRITE);
    for (int i = 0; i < 2; i++) {
        assert_ok(covey_finish(covey_write(source, &target, 0, NULL)));
        assert_ok(covey_finish(covey_write(source, &grant, 256, NULL)));
    }
    assert_status(covey_finish(covey_write(source, &grant, 200, NULL)), COVEY_OUT_OF_BOUNDS);
    covey_handle altered = target;
    altered.bytes *= 2;
    assert_status(covey_finish(covey_write(source, &altered, target.bytes - 8, NULL)),
                  COVEY_OUT_OF_BOUNDS);
    altered = target;
    altered.access = COVEY_READ;
    assert_status(covey_finish(covey_write(source, &altered, 128, NULL)), COVEY_DENIED);
    altered = grant;
    altered.access = COVEY_READ | COVEY_WRITE;
    assert_status(covey_finish(covey_read(source, &altered, 0, NULL)), COVEY_DENIED);
    assert_ok(far_revoke(&far, &grant));
    assert_status(covey_finish(covey_write(source, &grant, 0, NULL)), COVEY_STALE);
    cr_assert(far_holds(&far, &target, 64, 192, 0, 0));
}
