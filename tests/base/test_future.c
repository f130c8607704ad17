#include "base/clock.h"
#include "base/future.h"
#include "base/status.h"
#include "tests/support/support.h"

#include <poll.h>
#include <unistd.h>

Test(future, ends_once_and_keeps_its_message)
{
    covey_future *future = future_create(NULL);
    assert_status(covey_wait_for(future, COVEY_MILLISECONDS(1)), COVEY_PENDING);
    future_settle(future, fail(COVEY_IO, "disk %d", 3));
    cr_assert_not(future_end(future, COVEY_OK, NULL));
    (void)fail(COVEY_IO, "something else");
    assert_fails(covey_future_result(future, 0), COVEY_IO, "disk 3");
    assert_fails(covey_finish(future), COVEY_IO, "disk 3");
}

Test(future, makes_a_descriptor_readable_even_after_its_release)
{
    covey_future *future = future_create(NULL);
    struct pollfd watched = {.events = POLLIN};
    assert_ok(covey_future_fd(future, &watched.fd));
    covey_future_release(future);
    cr_assert_eq(poll(&watched, 1, 0), 0);
    future_settle(future, COVEY_OK);
    cr_assert_eq(poll(&watched, 1, 0), 1);
    close(watched.fd);
}

Test(join, waits_for_all_and_fails_as_the_first_to_fail)
{
    covey_future *parts[] = {future_create(NULL), future_create(NULL), future_create(NULL)};
    covey_future *all = covey_future_join(parts, 3);
    future_settle(parts[2], fail(COVEY_IO, "first"));
    future_settle(parts[0], fail(COVEY_FULL, "second"));
    assert_status(covey_wait_for(all, 0), COVEY_PENDING);
    assert_status(covey_future_result(all, 0), COVEY_FULL);
    future_settle(parts[1], COVEY_OK);
    assert_ok(covey_future_result(all, 1));
    assert_status(covey_future_result(all, 3), COVEY_OUT_OF_BOUNDS);
    for (size_t i = 0; i < 3; i++)
        covey_future_release(parts[i]);
    assert_fails(covey_finish(all), COVEY_IO, "first");
    assert_ok(covey_finish(covey_future_join(NULL, 0)));
}

typedef struct {
    loop_timer timer;
    loop_task task;
    event_loop *loop;
    covey_future *future;
} errand;

static _Atomic int on_loop;

static void errand_finish(errand *done)
{
    assert_true(loop_is_current(done->loop) && on_loop++ == 0);
    on_loop--;
    future_settle(done->future, COVEY_OK);
}

static void on_timer(loop_timer *timer)
{
    errand_finish(CONTAINER_OF(timer, errand, timer));
}

static void on_task(loop_task *task)
{
    errand_finish(CONTAINER_OF(task, errand, task));
}

static void *errands_run(void *loop)
{
    for (int i = 0; i < 2000; i++) {
        errand next = {
            {.fire = on_timer}, {.run = on_task}, loop, future_create(i % 7 ? loop : NULL)};
        covey_future *future = next.future;
        if (i % 3)
            loop_post(loop, &next.task);
        else
            loop_timer_start(loop, &next.timer, clock_after(i % 100 * 1000));
        assert_ok(covey_finish(future));
    }
    return NULL;
}

Test(loop, is_run_by_one_thread_at_a_time_and_loses_no_wake)
{
    event_loop *loop;
    assert_ok(loop_create("test", &loop));
    pthread_t threads[4];
    for (size_t i = 0; i < 4; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, errands_run, loop), 0);
    for (size_t i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    loop_stop(loop);
    loop_release(loop);
}
