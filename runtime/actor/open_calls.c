#include "actor/open_calls.h"

/* A shard takes this much of the limit at a time, and keeps it until another runs short. */
#define QUOTA_CALLS 256

void open_calls_init(open_call_table *table, size_t limit)
{
    table->limit = limit;
    table->unassigned = limit;
    for (unsigned i = 0; i < SHARDS; i++)
        list_init(&table->shards[i].calls);
}

/* Locks every shard, and takes back their quotas. */
static void table_lock(open_call_table *table)
{
    for (call_shard *shard = table->shards; shard < table->shards + SHARDS; shard++) {
        lock_take(&shard->lock);
        if (shard->quota)
            table->unassigned += shard->quota;
        shard->quota = 0;
    }
}

static void table_unlock(open_call_table *table)
{
    for (unsigned i = 0; i < SHARDS; i++)
        lock_drop(&table->shards[i].lock);
}

static bool shard_add(open_call_table *table, call_shard *shard, open_call *call)
{
    assert_locked(&shard->lock);
    if (UNLIKELY(!shard->quota)) {
        size_t left = table->unassigned;
        do
            shard->quota = left < QUOTA_CALLS ? left : QUOTA_CALLS;
        while (!atomic_compare_exchange_weak(&table->unassigned, &left, left - shard->quota));
        if (!shard->quota)
            return false;
    }
    shard->quota--;
    list_append(&shard->calls, &call->node);
    return true;
}

covey_status open_calls_add(open_call_table *table, open_call *call)
{
    call->shard = (uint8_t)thread_shard();
    call_shard *shard = &table->shards[call->shard];
    lock_take(&shard->lock);
    bool added = shard_add(table, shard, call);
    lock_drop(&shard->lock);
    if (LIKELY(added))
        return COVEY_OK;
    table_lock(table);
    added = shard_add(table, shard, call);
    table_unlock(table);
    return added ? COVEY_OK
                 : fail(COVEY_LIMIT, "this process already waits on %zu calls (COVEY_OPEN_CALLS)",
                        table->limit);
}

void open_calls_remove(open_call_table *table, open_call *call)
{
    call_shard *shard = &table->shards[call->shard];
    lock_take(&shard->lock);
    list_remove(&call->node);
    shard->quota++;
    lock_drop(&shard->lock);
}

/* Takes the oldest of the calls that `next` points to, one for each shard. */
static open_call *oldest_take(open_call_table *table, list_node *next[SHARDS])
{
    open_call *oldest = NULL;
    for (unsigned i = 0, used = shards_used(); i < used; i++) {
        if (next[i] == &table->shards[i].calls)
            continue;
        open_call *call = CONTAINER_OF(next[i], open_call, node);
        oldest = oldest && oldest->began <= call->began ? oldest : call;
    }
    if (oldest)
        next[oldest->shard] = oldest->node.next;
    return oldest;
}

size_t open_calls_visit(open_call_table *table, bool (*visit)(open_call *call, void *arg),
                        void *arg)
{
    table_lock(table);
    list_node *next[SHARDS];
    for (unsigned i = 0; i < SHARDS; i++)
        next[i] = table->shards[i].calls.next;
    for (open_call *call; (call = oldest_take(table, next)) && visit(call, arg);) {
    }
    size_t count = table->limit - table->unassigned;
    table_unlock(table);
    return count;
}
