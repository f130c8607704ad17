#include "base/wait_list.h"

#include <criterion/criterion.h>

typedef struct {
    wait_entry entry;
    int needs, woken_as;
} level_waiter;

static small_lock lock;
static int level, wakes;

static bool level_is_reached(wait_entry *entry)
{
    cr_assert(IS_LOCKED(&lock));
    return level >= CONTAINER_OF(entry, level_waiter, entry)->needs;
}

static void level_wake(wait_entry *entry)
{
    cr_assert_not(IS_LOCKED(&lock));
    CONTAINER_OF(entry, level_waiter, entry)->woken_as = ++wakes;
}

Test(wait_list, wakes_each_once_when_it_is_ready_oldest_first)
{
    list_node list;
    list_init(&list);
    level_waiter waiters[] = {{.needs = 2}, {.needs = 3}, {.needs = 1}, {.needs = 0}};
    for (size_t i = 0; i < 4; i++) {
        waiters[i].entry = (wait_entry){.is_ready = level_is_reached, .wake = level_wake};
        wait_list_add(&list, &lock, &waiters[i].entry);
    }
    cr_assert_eq(waiters[3].woken_as, 1);
    level = 2;
    wait_list_wake(&list, &lock);
    wait_list_wake(&list, &lock);
    cr_assert_eq(waiters[0].woken_as, 2);
    cr_assert_eq(waiters[2].woken_as, 3);
    cr_assert_eq(wakes, 3);
}

Test(assert_locked, tells_a_held_mutex_from_a_free_one)
{
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    assert_locked(&mutex);
    pthread_mutex_unlock(&mutex);
    cr_assert_not(IS_LOCKED(&mutex));
}
