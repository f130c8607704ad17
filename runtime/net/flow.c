#include "net/flow.h"

#include "base/wait_list.h"
#include "net/peer.h"

#include <string.h>
#include <sys/param.h>

/* Credit waits until this much is owed, so that it costs few frames. Every window is larger. */
#define CREDIT_BYTES ((uint64_t)256 << 10)

/* For a message's header and envelope, so that the window bounds empty messages too. */
#define MESSAGE_OVERHEAD 192

typedef struct {
    wait_entry entry;
    const net_peer *to;
    covey_token *call;
    uint64_t actor;
} peer_room_waiter;

static uint64_t charge_of(const frame *message)
{
    return message->meta.length + message->payload.length + MESSAGE_OVERHEAD;
}

/* A lost peer has room: the send itself will say what is wrong. */
static bool has_room(const net_peer *to, uint64_t actor, bool large)
{
    assert_locked(&to->lock);
    return to->lost ||
           (to->flow.unacknowledged[large] < to->net->window && !map_get(&to->flow.full, actor));
}

/* Only Covey's own messages may: weight sync's, and the one that a buffer actor sends. */
static bool may_use_reserve(const net_peer *to, const frame *message)
{
    const char *type = message->payload.type;
    return type && (strncmp(type, "wire.", 5) == 0 || strcmp(type, "covey.Describe") == 0) &&
           to->flow.reserve_used < to->net->window &&
           !map_get(&to->flow.full, message->header.target);
}

covey_status flow_check(const net_peer *to, const frame *message)
{
    return has_room(to, message->header.target, frame_is_large(message)) ||
                   may_use_reserve(to, message)
               ? COVEY_OK
               : fail(COVEY_FULL, "the receiver is behind: wait for covey_room()");
}

void flow_charge(net_peer *to, const frame *message)
{
    uint64_t *owed = &to->flow.unacknowledged[frame_is_large(message)];
    if (*owed >= to->net->window)
        to->flow.reserve_used += charge_of(message);
    *owed += charge_of(message);
}

static bool waiter_is_ready(wait_entry *entry)
{
    const peer_room_waiter *waiter = (peer_room_waiter *)entry;
    return waiter->call->claimed || (has_room(waiter->to, waiter->actor, false) &&
                                     has_room(waiter->to, waiter->actor, true));
}

static void waiter_wake(wait_entry *entry)
{
    peer_room_waiter *waiter = (peer_room_waiter *)entry;
    call_settle(waiter->call, COVEY_OK, NULL);
    pool_free(waiter, sizeof *waiter);
}

covey_status flow_await_room(net_peer *to, uint64_t actor, covey_token *call)
{
    peer_room_waiter *waiter = pool_alloc(sizeof *waiter);
    if (!waiter)
        return fail_no_memory();
    *waiter = (peer_room_waiter){
        {.is_ready = waiter_is_ready, .wake = waiter_wake}, to, call_retain(call), actor};
    wait_list_add(&to->flow.room_waiters, &to->lock, &waiter->entry);
    return COVEY_OK;
}

void flow_give_credit(net_peer *from, const frame *message)
{
    uint64_t *owed = from->flow.uncredited;
    owed[frame_is_large(message)] += charge_of(message);
    if (owed[0] + owed[1] < CREDIT_BYTES)
        return;
    net_peer_send(from,
                  &(frame){.header = {.kind = FRAME_CREDIT, .target = owed[0], .call = owed[1]}},
                  ORDER_NONE, false);
    owed[0] = owed[1] = from->flow.last_full = 0;
}

void flow_report_full(net_peer *from, uint64_t actor)
{
    if (from->flow.last_full == actor)
        return;
    from->flow.last_full = actor;
    net_peer_send(from, &(frame){.header = {.kind = FRAME_FULL, .target = actor}}, ORDER_NONE,
                  false);
}

void flow_take_credit(net_peer *to, const frame_header *credit)
{
    uint64_t given[2] = {credit->target, credit->call}, *owed = to->flow.unacknowledged;
    lock_take(&to->lock);
    for (size_t i = 0; i < 2; i++) {
        owed[i] -= MIN(given[i], owed[i]);
        to->flow.reserve_used -= MIN(given[i], to->flow.reserve_used);
    }
    lock_drop(&to->lock);
    wait_list_wake(&to->flow.room_waiters, &to->lock);
}

bool flow_mark_full(net_peer *to, uint64_t actor)
{
    lock_take(&to->lock);
    bool marked = !map_get(&to->flow.full, actor) && map_put(&to->flow.full, actor, to) == COVEY_OK;
    lock_drop(&to->lock);
    return marked;
}

void flow_unmark_full(net_peer *to, uint64_t actor)
{
    lock_take(&to->lock);
    (void)map_remove(&to->flow.full, actor);
    lock_drop(&to->lock);
    wait_list_wake(&to->flow.room_waiters, &to->lock);
}

void flow_lost(net_peer *gone)
{
    lock_take(&gone->lock);
    map_clear(&gone->flow.full);
    lock_drop(&gone->lock);
    wait_list_wake(&gone->flow.room_waiters, &gone->lock);
}
