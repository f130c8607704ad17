
#include "base/future.h"
#include "base/status.h"

#include <stdlib.h>

typedef struct future_join future_join;

typedef struct {
    future_watcher watcher;
    future_join *join;
    covey_future *future;
} join_slot;

struct future_join {
    covey_future future;
    _Atomic size_t open;
    /* Whoever sets one of these then reads the other, so one of the two cancels the rest. */
    covey_future *_Atomic first_failed;
    _Atomic bool fails_fast;
    size_t count;
    join_slot slots[];
};

static void join_destroy(covey_future *future)
{
    future_join *join = (future_join *)future;
    for (size_t i = 0; i < join->count; i++)
        covey_future_release(join->slots[i].future);
    free(join);
}

static void join_cancel(covey_future *future)
{
    future_join *join = (future_join *)future;
    for (size_t i = 0; i < join->count; i++)
        covey_future_cancel(join->slots[i].future);
}

static void join_interrupt(covey_future *future)
{
    future_join *join = (future_join *)future;
    for (size_t i = 0; i < join->count; i++)
        future_interrupt(join->slots[i].future);
}

/* The join still waits for the members to end, since until then they may touch their memory. */
static void join_fail_fast(covey_future *future)
{
    future_join *join = (future_join *)future;
    join->fails_fast = true;
    if (join->first_failed)
        join_cancel(future);
    for (size_t i = 0; i < join->count; i++)
        (void)covey_future_fail_fast(join->slots[i].future);
}

static void join_assist(covey_future *future, int64_t until)
{
    future_join *join = (future_join *)future;
    for (size_t i = 0; i < join->count; i++) {
        covey_future *member = join->slots[i].future;
        if (member->kind->assist && future_status(member) == COVEY_PENDING)
            member->kind->assist(member, until);
    }
}

static size_t join_count(const covey_future *future)
{
    return ((const future_join *)future)->count;
}

static covey_status join_result(covey_future *future, size_t index)
{
    return covey_wait_for(join_member(future, index), 0);
}

static const future_kind join_kind = {.destroy = join_destroy,
                                      .cancel = join_cancel,
                                      .interrupt = join_interrupt,
                                      .fail_fast = join_fail_fast,
                                      .assist = join_assist,
                                      .count = join_count,
                                      .result = join_result};

covey_future *join_member(const covey_future *future, size_t index)
{
    const future_join *join = (const future_join *)future;
    return future->kind == &join_kind && index < join->count ? join->slots[index].future : NULL;
}

static void join_count_down(future_join *join)
{
    if (atomic_fetch_sub(&join->open, 1) != 1)
        return;
    covey_future *failed = atomic_load(&join->first_failed);
    (void)future_end(&join->future, failed ? future_status(failed) : COVEY_OK,
                     failed ? future_message(failed) : NULL);
    covey_future_release(&join->future);
}

static void on_member_end(future_watcher *watcher, covey_future *member)
{
    future_join *join = CONTAINER_OF(watcher, join_slot, watcher)->join;
    covey_future *none = NULL;
    if (future_status(member) != COVEY_OK &&
        atomic_compare_exchange_strong(&join->first_failed, &none, member) && join->fails_fast)
        join_cancel(&join->future);
    join_count_down(join);
}

covey_future *covey_future_join(covey_future *const *futures, size_t count)
{
    event_loop *loop = NULL;
    for (size_t i = 0; i < count; i++) {
        if (!futures[i])
            return future_ended(fail(COVEY_INVALID, "future %zu of the join is NULL", i));
        loop = loop ? loop : futures[i]->loop;
    }
    future_join *join = calloc(1, sizeof *join + count * sizeof *join->slots);
    if (!join)
        return future_ended(fail_no_memory());
    future_init(&join->future, &join_kind, loop);
    join->count = count;
    join->open = count + 1;
    for (size_t i = 0; i < count; i++)
        join->slots[i] =
            (join_slot){{.fire = on_member_end}, join, covey_future_retain(futures[i])};
    for (size_t i = 0; i < count; i++)
        future_watch(futures[i], &join->slots[i].watcher);
    join_count_down(join);
    return &join->future;
}

covey_future *join_and_release(covey_future *const *futures, size_t count)
{
    covey_future *all = covey_future_join(futures, count);
    for (size_t i = 0; i < count; i++)
        covey_future_release(futures[i]);
    return all;
}
