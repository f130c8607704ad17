/* Batches that are late or lost. The real backend is wrapped in one that can hold or fail them. */
#include "rdma/engine/backend_support.h"
#include "tests/transport/rig.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <stdlib.h>

#define BATCH (64 * KIB)
#define BYTES (32 * BATCH)

static const covey_backend *real;

static struct {
    _Atomic int writes;
    int hold_at, break_at; /* which write, counting from 1 */
    sem_t held;
    void *link, *lane;
    covey_batch *batch;
    _Atomic(void *) broken_lane;
    _Atomic bool all_broken;
    uint64_t unusable;
    _Atomic(void *) lanes[COVEY_BACKEND_LANES];
} faults;

static covey_status small_batches(void *backend, const covey_pair *pair,
                                  const covey_parcel *greeting, covey_link_limits *limits,
                                  void **link)
{
    COVEY_TRY(real->link_open(backend, pair, greeting, limits, link));
    limits->batch_bytes = BATCH;
    limits->depth += limits->depth * limits->lanes == 1;
    return COVEY_OK;
}

static uint64_t faulty_usable(void *link, void *region, void *remote)
{
    (void)link, (void)region, (void)remote;
    return ~faults.unusable;
}

static covey_status faulty_open(void *link, uint32_t index, covey_parcel *offer, void **lane)
{
    COVEY_TRY(real->lane_open(link, index, offer, lane));
    faults.lanes[index] = *lane;
    return COVEY_OK;
}

static covey_status faulty_write(void *link, void *lane, covey_batch *batch)
{
    int number = ++faults.writes;
    assert_true(!faults.unusable || lane == faults.lanes[0]);
    if (number == faults.hold_at) {
        faults.link = link;
        faults.lane = lane;
        faults.batch = batch;
        sem_post(&faults.held);
        return COVEY_PENDING;
    }
    if (number == faults.break_at)
        faults.broken_lane = lane;
    if (number == faults.break_at || (lane && lane == faults.broken_lane) || faults.all_broken)
        return covey_fail(COVEY_IO, "the cable is out");
    return real->write(link, lane, batch);
}

static void faulty_close(void *lane)
{
    real->lane_close(lane);
    (void)atomic_compare_exchange_strong(&faults.broken_lane, &lane, NULL);
}

static void faulty_add(side *owner, test_child *parent, const void *arg)
{
    (void)parent, (void)arg;
    const covey_backend *built_in[] = {&shm_backend, &tcp_backend, &cuda_backend, &verbs_backend};
    for (size_t i = 0; i < sizeof built_in / sizeof built_in[0]; i++)
        if (built_in[i] && strcmp(built_in[i]->name, rig_backend()) == 0)
            real = built_in[i];
    if (!real) {
        const covey_backend *(*entry)(void) =
            dlsym(dlopen(getenv("COVEY_BACKEND_LIBRARIES"), RTLD_NOW), "covey_backend_entry");
        real = entry();
    }
    covey_backend table = *real;
    table.name = "faulty";
    table.link_open = small_batches;
    table.write = faulty_write;
    table.usable_lanes = faulty_usable;
    table.lane_open = real->lane_open ? faulty_open : NULL;
    table.lane_close = real->lane_close ? faulty_close : NULL;
    assert_ok(covey_backend_add(owner->transport, &table));
}

static covey_view source;
static covey_handle target;

static void stripes_start(void)
{
    here = side_open_with(false, "");
    far = far_start_with("");
    sem_init(&faults.held, 0, 0);
    faulty_add(&here, NULL, NULL);
    far_run(&far, faulty_add, "", 1);
    source = covey_buffer_view(side_buffer(&here, BYTES, 0, 1));
    target = far_buffer(&far, BYTES, 0, 0);
}

TestSuite(stripes, .init = stripes_start, .fini = pair_finish);

static covey_future *faulty_transfer(void)
{
    return covey_write(source, &target, 0,
                       COVEY_OPTIONS(covey_transfer_options, .backend = "faulty",
                                     .notify = &(covey_notification){.tag = 1}));
}

static void await_tag(side *there, test_child *parent, const void *tag)
{
    assert_ok(covey_finish(
        covey_wait_for_write(there->transport, *(const uint64_t *)tag, 1, NULL, 0, PATIENCE)));
    covey_status first = covey_finish(covey_wait_for_write(there->transport, 1, 1, NULL, 0, 1));
    covey_notifications_keep(there->transport, 1);
    child_send(parent, &first, sizeof first);
}

/* Notifications keep their order, so a later one shows whether the transfer's has been sent. */
static bool far_was_notified(void)
{
    covey_notification later = {.tag = 2};
    assert_ok(covey_finish(covey_write(view_of(source.buffer, 0, 0), &target, 0,
                                       COVEY_OPTIONS(covey_transfer_options, .notify = &later))));
    covey_status status;
    far_run(&far, await_tag, &later.tag, sizeof later.tag);
    child_receive(&far.child, &status, sizeof status);
    return status == COVEY_OK;
}

static void held_release(void)
{
    covey_batch *batch = faults.batch;
    covey_status status = real->write(faults.link, faults.lane, batch);
    if (status != COVEY_PENDING)
        batch->done(batch, status);
}

Test(stripes, one_that_is_late_holds_back_the_future_and_the_notification)
{
    faults.hold_at = 2;
    COVEY_AUTO covey_future *write = faulty_transfer();
    sem_wait(&faults.held);
    assert_eventually(faults.writes == BYTES / BATCH);
    cr_assert_not(far_was_notified());
    assert_status(covey_wait_for(write, 0), COVEY_PENDING);
    held_release();
    assert_ok(covey_wait(write));
    cr_assert(far_was_notified());
    cr_assert(far_holds(&far, &target, 0, BYTES, 1, 0));
}

Test(stripes, a_cancelled_transfer_ends_only_when_its_batches_are_back)
{
    faults.hold_at = 1;
    COVEY_AUTO covey_future *write =
        covey_write(view_of(source.buffer, 0, BATCH), &target, 0,
                    COVEY_OPTIONS(covey_transfer_options, .backend = "faulty"));
    sem_wait(&faults.held);
    covey_future_cancel(write);
    assert_status(covey_wait_for(write, 0), COVEY_PENDING);
    cr_assert(transfer_is(here.transport, "aborting"));
    faults.batch->done(faults.batch, COVEY_OK);
    assert_status(covey_wait(write), COVEY_CANCELLED);
}

Test(stripes, a_repeated_small_write_that_is_lost_goes_again_if_there_are_lanes)
{
    const covey_transfer_options *options =
        COVEY_OPTIONS(covey_transfer_options, .backend = "faulty");
    assert_ok(covey_finish(covey_write(view_of(source.buffer, 0, BATCH), &target, 0, options)));
    faults.break_at = 2;
    covey_status status =
        covey_finish(covey_write(view_of(source.buffer, BATCH, BATCH), &target, BATCH, options));
    assert_status(status, real->lane_open ? COVEY_OK : COVEY_IO);
    cr_assert(far_holds(&far, &target, 0, real->lane_open ? 2 * BATCH : BATCH, 1, 0));
}

Test(stripes, one_that_is_lost_goes_again_if_there_are_lanes)
{
    faults.break_at = 5;
    covey_status status = covey_finish(faulty_transfer());
    if (real->lane_open)
        assert_ok(status);
    else
        assert_fails(status, COVEY_IO, "the cable is out");
    cr_assert_eq(far_was_notified(), status == COVEY_OK);
    cr_assert(status != COVEY_OK || far_holds(&far, &target, 0, BYTES, 1, 0));
}

Test(stripes, one_that_is_lost_goes_again_only_on_a_lane_that_reaches_the_buffers)
{
    faults.unusable = UINT64_MAX;
    assert_fails(covey_finish(faulty_transfer()), COVEY_UNAVAILABLE, "no lane reaches");
    faults.unusable = ~(uint64_t)1;
    faults.break_at = real->lane_open ? 5 : 0;
    assert_ok(covey_finish(faulty_transfer()));
    cr_assert(far_holds(&far, &target, 0, BYTES, 1, 0));
}

Test(stripes, a_transfer_that_is_given_up_while_lanes_fail_names_their_fault)
{
    /* With lanes the batch fails, and is held when it goes again. */
    faults.break_at = real->lane_open ? 1 : 0;
    faults.hold_at = faults.break_at + 1;
    COVEY_AUTO covey_future *write =
        covey_write(view_of(source.buffer, 0, BATCH), &target, 0,
                    COVEY_OPTIONS(covey_transfer_options, .backend = "faulty"));
    sem_wait(&faults.held);
    covey_future_cancel(write);
    faults.batch->done(faults.batch, COVEY_OK);
    assert_fails(covey_wait(write), COVEY_CANCELLED,
                 real->lane_open ? "the cable is out" : "cancelled");
}

Test(stripes, no_write_follows_one_that_was_given_up_until_the_peer_has_closed_its_lane)
{
    const covey_transfer_options *faulty =
        COVEY_OPTIONS(covey_transfer_options, .backend = "faulty");
    covey_view newer = covey_buffer_view(side_buffer(&here, BATCH, 0, 2));
    covey_view tiny = view_of(newer.buffer, 0, 8);
    const covey_transfer_options *shm = COVEY_OPTIONS(covey_transfer_options, .backend = "shm");
    assert_ok(covey_finish(covey_write(tiny, &target, 0, shm)));
    assert_ok(covey_finish(covey_write(newer, &target, 0, faulty)));
    assert_ok(covey_finish(faulty_transfer()));
    process_stop(far.child.pid);
    faults.break_at = faults.writes + 1;
    covey_future *older = covey_write(view_of(source.buffer, 0, BATCH), &target, 0, faulty);
    covey_future_cancel(older);
    cr_assert_neq(covey_finish(older), COVEY_OK);
    /* A staged write may have been cancelled before any batch of it met the fault. */
    bool broke = faults.writes == faults.break_at;
    cr_assert(broke || rig_is_staged());
    faults.break_at = 0;
    int writes = faults.writes;
    covey_future *retry = covey_write(newer, &target, 0, faulty);
    cr_assert(!real->lane_open || !broke || faults.writes == writes);
    /* Nor does one by a backend that has no lanes. */
    covey_future *copy = covey_write(tiny, &target, 0, shm);
    cr_assert(!real->lane_open || !broke || covey_wait_for(copy, 0) == COVEY_PENDING);
    process_resume(far.child.pid);
    assert_ok(covey_finish(copy));
    assert_ok(covey_finish(retry));
    cr_assert(far_holds(&far, &target, 0, BATCH, 2, 0));
}

Test(stripes, lanes_that_all_keep_failing_are_given_up_and_later_tried_again)
{
    faults.all_broken = true;
    assert_fails(covey_finish(faulty_transfer()), COVEY_IO, "the cable is out");
    cr_assert_lt(faults.writes, 1000);
    faults.all_broken = false;
    assert_eventually(covey_finish(faulty_transfer()) == COVEY_OK);
    cr_assert(far_holds(&far, &target, 0, BYTES, 1, 0));
}
