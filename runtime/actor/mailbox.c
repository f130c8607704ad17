#include "actor/mailbox.h"

#include "actor/call.h"
#include "actor/life.h"
#include "actor/runtime.h"

void mailbox_offer_room(covey_ctx *actor)
{
    atomic_store(&actor->has_rooms, false);
    actor_extra *extra = actor->extra;
    for (covey_token *call; extra && (call = call_unpark(actor, &extra->rooms, PARKED_ANY));)
        call_settle(call, COVEY_OK, NULL);
}

covey_status mailbox_await_room(covey_runtime *runtime, uint64_t id, covey_token *call)
{
    covey_ctx *actor = actor_lock(runtime, id);
    bool full = false;
    if (actor) {
        actor_extra *extra = actor_extra_make(actor);
        if (!extra) {
            lock_drop(&actor->lock);
            return fail_no_memory();
        }
        atomic_store(&actor->has_rooms, true);
        uint64_t gate = atomic_load(&actor->gate);
        full = !(gate & GATE_CLOSED) && (gate & GATE_CHARGE) >= actor->limit;
        if (full)
            call_park(actor, &extra->rooms, call, PARKED_FOR_ROOM);
        lock_drop(&actor->lock);
    }
    if (!full)
        call_end(call, COVEY_OK, NULL, NULL);
    return COVEY_OK;
}

void mailbox_post(covey_runtime *runtime, uint64_t id, actor_task *task)
{
    if (mailbox_push(slot_of(&runtime->slots, id), id, &task->base, ADMIT_TASK) == REFUSED_GONE)
        task->run(task, NULL);
}
