/*
 * The calls and mesh calls that this process waits on: counted against COVEY_OPEN_CALLS, and listed
 * for `covey ps`. Each is in the shard of the thread that made it.
 */
#pragma once

#include "base/list.h"
#include "base/shard.h"

typedef struct {
    list_node node;
    int64_t began;
    uint8_t shard;
    bool is_cast; /* it is part of a mesh_cast, and otherwise of a covey_token */
} open_call;

typedef struct {
    _Alignas(CACHE_LINE) small_lock lock;
    size_t quota; /* how many more it may list without asking */
    list_node calls;
} call_shard;

typedef struct {
    size_t limit;
    _Atomic size_t unassigned; /* of the limit, to any shard. Changes under some shard's lock */
    call_shard shards[SHARDS];
} open_call_table;

void open_calls_init(open_call_table *table, size_t limit);

/* Fails with COVEY_LIMIT if the process has that many. */
covey_status open_calls_add(open_call_table *table, open_call *call);
void open_calls_remove(open_call_table *table, open_call *call);

/*
 * Shows `visit` the calls, oldest first, until it returns false. None is added or removed
 * meanwhile, so it must be brief. Returns how many there are.
 */
size_t open_calls_visit(open_call_table *table, bool (*visit)(open_call *call, void *arg),
                        void *arg);
