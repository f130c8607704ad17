/*
 * The mailbox is two words.
 *
 * The *gate* holds the slot's generation, a closed bit, and the *charge*: the size, in
 * CHARGE_UNITs, of the mail that has been let in and not yet handled. One compare-and-swap checks
 * the reference, applies the limit and keeps the actor from retiring, since a generation ends only
 * at a charge of 0.
 *
 * The *inbox* is a stack of envelopes whose low bits say that the actor is scheduled, and that it
 * must look at its flags once more. The runner takes the whole stack and reverses it. A push is a
 * single step, so a sender that is preempted never holds the runner up.
 */
#pragma once

#include "actor/actor.h"
#include "actor/scheduler.h"

#define GATE_GENERATION ((uint64_t)1 << 32)
#define GATE_CLOSED ((uint64_t)1 << 31)
#define GATE_CHARGE (GATE_CLOSED - 1)

#define INBOX_SCHEDULED ((uintptr_t)1)
#define INBOX_POKED ((uintptr_t)2)
#define INBOX_BITS (INBOX_SCHEDULED | INBOX_POKED)

/* Past this charge, an actor that waits for its sender's worker is offered to the others. */
#define SHARE_CHARGE 64

typedef enum {
    ADMIT_WITHIN_LIMIT,
    ADMIT_ARRIVED, /* even over the limit: a remote sender is told to pause instead */
    ADMIT_BOUNCE,  /* up to twice the limit */
    ADMIT_TASK,    /* even through a closed gate */
} admission;

typedef enum {
    PUSHED,
    PUSHED_OVER_LIMIT, /* where a sender of this process would have been refused */
    REFUSED_FULL,
    REFUSED_GONE,
} push_result;

static inline void inbox_push(covey_ctx *actor, envelope *mail, uint64_t gate)
{
    uintptr_t inbox = atomic_load_explicit(&actor->inbox, memory_order_relaxed);
    /* Acquires from the runner's move to idle; releases the envelope to inbox_take(). */
    do
        mail->next = (envelope *)(inbox & ~INBOX_BITS);
    while (!atomic_compare_exchange_weak_explicit(
        &actor->inbox, &inbox, inbox ? (uintptr_t)mail | (inbox & INBOX_BITS) : INBOX_SCHEDULED,
        memory_order_acq_rel, memory_order_relaxed));
    if (!inbox) {
        actor->head = mail;
        scheduler_wake(actor);
    } else if (UNLIKELY((gate & GATE_CHARGE) > SHARE_CHARGE) && current_worker) {
        scheduler_share(actor);
    }
}

/* For the runner: gives up being the runner. Fails if mail or a poke has come meanwhile. */
static inline bool inbox_try_idle(covey_ctx *actor)
{
    uintptr_t scheduled = INBOX_SCHEDULED;
    return atomic_compare_exchange_strong_explicit(&actor->inbox, &scheduled, 0,
                                                   memory_order_acq_rel, memory_order_relaxed);
}

/*
 * The fast path to an idle actor with an empty mailbox. Becoming its runner keeps it from retiring,
 * so the envelope needs no charge, which saves two atomic steps of five. False if the envelope was
 * not taken.
 */
static inline bool mailbox_hand_over(covey_ctx *actor, uint64_t id, envelope *mail)
{
    uintptr_t idle = 0;
    uint64_t empty = id >> 32 << 32;
    if (!actor || atomic_load_explicit(&actor->inbox, memory_order_relaxed) ||
        atomic_load_explicit(&actor->gate, memory_order_acquire) != empty ||
        !atomic_compare_exchange_strong_explicit(&actor->inbox, &idle, INBOX_SCHEDULED,
                                                 memory_order_acq_rel, memory_order_relaxed))
        return false;
    /* A port or a hold would keep the envelope, and what is kept must be charged. */
    if (atomic_load_explicit(&actor->gate, memory_order_relaxed) == empty && !actor->executor &&
        !actor->holding) {
        mail->next = NULL;
        mail->charge = 0;
        actor->head = mail;
        scheduler_wake(actor);
        return true;
    }
    if (!inbox_try_idle(actor))
        scheduler_wake(actor);
    return false;
}

/* `actor` is slot_of(id). A refused envelope is still the caller's. */
static inline push_result mailbox_push(covey_ctx *actor, uint64_t id, envelope *mail, admission how)
{
    if (UNLIKELY(!actor))
        return REFUSED_GONE;
    /* Acquires from actor_reserve(), which opens the gate last. */
    uint64_t gate = atomic_load_explicit(&actor->gate, memory_order_acquire);
    uint64_t limit = atomic_load_explicit(&actor->limit, memory_order_relaxed);
    uint32_t charge = mail->charge;
    do {
        if (UNLIKELY((gate ^ id) >> 32 || (gate & GATE_CLOSED && how != ADMIT_TASK)))
            return REFUSED_GONE;
        if (UNLIKELY((gate & GATE_CHARGE) >= limit) &&
            (how == ADMIT_WITHIN_LIMIT ||
             (how == ADMIT_BOUNCE && (gate & GATE_CHARGE) >= 2 * limit)))
            return REFUSED_FULL;
    } while (!atomic_compare_exchange_weak_explicit(&actor->gate, &gate, gate + charge,
                                                    memory_order_acquire, memory_order_acquire));
    if (how == ADMIT_TASK && gate & GATE_CLOSED)
        mail->flags |= ENVELOPE_LATE;
    inbox_push(actor, mail, gate);
    return (gate & GATE_CHARGE) >= limit ? PUSHED_OVER_LIMIT : PUSHED;
}

/* Makes the actor run and look at its flags. Safe even if the slot has a new actor, or none. */
static inline void mailbox_poke(covey_ctx *actor)
{
    if (!atomic_fetch_or(&actor->inbox, INBOX_BITS))
        scheduler_wake(actor);
}

/* For the runner: everything in the inbox, oldest first, and how much that is. */
static inline envelope *inbox_take(covey_ctx *actor, size_t *count)
{
    uintptr_t inbox =
        atomic_exchange_explicit(&actor->inbox, INBOX_SCHEDULED, memory_order_acq_rel);
    envelope *oldest = NULL;
    *count = 0;
    for (envelope *mail = (envelope *)(inbox & ~INBOX_BITS), *next; mail; mail = next, ++*count) {
        next = mail->next;
        mail->next = oldest;
        oldest = mail;
    }
    return oldest;
}

/* Ends every call that waits for room. */
void mailbox_offer_room(covey_ctx *actor);

/* For the runner: gives back the charge of finished mail, and returns the gate. */
static inline uint64_t mailbox_release(covey_ctx *actor, uint64_t charge)
{
    if (!charge)
        return atomic_load(&actor->gate);
    /*
     * mailbox_await_room() sets `has_rooms` and then reads the gate; this does the reverse. So one
     * of the two sees the other, and no waiter is left asleep beside an empty mailbox.
     */
    uint64_t gate = atomic_fetch_sub(&actor->gate, charge) - charge;
    if (UNLIKELY(atomic_load(&actor->has_rooms)) &&
        (gate & GATE_CHARGE) <= atomic_load_explicit(&actor->limit, memory_order_relaxed) / 2)
        mailbox_offer_room(actor);
    return gate;
}

/* Ends `call` once the mailbox is under its limit, or its actor has gone. */
covey_status mailbox_await_room(covey_runtime *runtime, uint64_t id, covey_token *call);

/* Gives a task to the actor in slot `id`, or discards it if that has gone. */
void mailbox_post(covey_runtime *runtime, uint64_t id, actor_task *task);
