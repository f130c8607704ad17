#include "base/clock.h"
#include "base/loop_owner.h"
#include "base/shard.h"
#include "tests/support/support.h"

#include <stdlib.h>

#define THREADS 6

static pthread_barrier_t together;

/* Each gets its number, and they are all alive at once. */
static void threads_run(void *(*run)(void *number), unsigned count)
{
    static unsigned numbers[SHARDS + THREADS];
    pthread_t threads[SHARDS + THREADS];
    pthread_barrier_init(&together, NULL, count);
    for (unsigned i = 0; i < count; i++) {
        numbers[i] = i;
        assert_ok(thread_start("test", run, &numbers[i], &threads[i]));
    }
    for (unsigned i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&together);
}

static _Atomic unsigned threads_in[SHARDS];

static void *shard_note(void *number)
{
    threads_in[thread_shard()]++;
    pthread_barrier_wait(&together);
    return number;
}

Test(shards, are_used_again_and_shared_only_when_all_are_taken)
{
    for (int round = 1; round <= 3; round++)
        threads_run(shard_note, THREADS);
    cr_assert_eq(shards_used(), THREADS);
    for (unsigned i = 0; i < THREADS; i++)
        cr_assert_eq(atomic_exchange(&threads_in[i], 0), 3);
    threads_run(shard_note, SHARDS + THREADS);
    for (unsigned i = 0; i < SHARDS; i++)
        cr_assert_eq(threads_in[i], i < THREADS ? 2 : 1);
}

static sharded_lock table_lock;
static unsigned table[2];

static void *table_use(void *number)
{
    pthread_barrier_wait(&together);
    for (int i = 1; i <= 20000; i++) {
        read_lock_take(&table_lock);
        assert_true(table[0] == table[1]);
        read_lock_drop(&table_lock);
        if (i % 20)
            continue;
        write_lock_take(&table_lock);
        table[0]++;
        cpu_relax();
        table[1]++;
        write_lock_drop(&table_lock);
    }
    return number;
}

Test(shards, a_writer_excludes_readers_that_it_has_never_met)
{
    threads_run(table_use, THREADS);
    cr_assert_eq(table[1], THREADS * 1000);
}

Test(shards, the_last_reference_is_known_whichever_shard_it_is_in)
{
    static sharded_references alone, shared;
    cr_assert(references_close(&alone));
    references_take(&shared, 5);
    cr_assert_not(references_drop(&shared, 5));
    references_take(&shared, 5);
    cr_assert_not(references_close(&shared));
    references_take(&shared, 0);
    references_take(&shared, 0);
    cr_assert_not(references_drop(&shared, 5));
    cr_assert_not(references_drop(&shared, 0));
    cr_assert(references_drop(&shared, 0));
}

static event_loop *loop;
static loop_timer timers[THREADS * 10];
static _Atomic size_t fired;

static void on_fire(loop_timer *timer)
{
    assert_true(timer == &timers[fired]);
    fired++;
}

static void *timers_start(void *number)
{
    for (unsigned i = *(unsigned *)number; i < THREADS * 10; i += THREADS) {
        timers[i].fire = on_fire;
        loop_timer_start(loop, &timers[i], 1 + i);
    }
    pthread_barrier_wait(&together);
    return number;
}

static void timers_start_everywhere(void *arg)
{
    (void)arg;
    threads_run(timers_start, THREADS);
}

Test(shards, timers_of_all_threads_fire_in_one_order)
{
    assert_ok(loop_create("test", &loop));
    loop_call(loop, timers_start_everywhere, NULL);
    assert_eventually(fired == THREADS * 10);
    loop_stop(loop);
    loop_release(loop);
}

/* If it took the lock, this would wait for itself. */
Test(shards, a_deadline_that_is_not_the_first_does_without_the_loop_s_lock, .timeout = 60)
{
    assert_ok(loop_create("test", &loop));
    loop_timer_start(loop, &timers[0], clock_after(COVEY_SECONDS(3600)));
    cr_assert(loop_timer_stop(loop, &timers[0]));
    lock_take(&loop->lock);
    loop_timer_start(loop, &timers[1], clock_after(COVEY_SECONDS(3600)));
    cr_assert(loop_timer_stop(loop, &timers[1]));
    lock_drop(&loop->lock);
    loop_stop(loop);
    loop_release(loop);
}
