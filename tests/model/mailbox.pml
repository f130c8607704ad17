/*
 * One slot's gate and inbox: runtime/actor/mailbox.h and mailbox.c, actor_run() of dispatch.c, and
 * the end of a life in life_end.c. Each inline has the name of the function that it follows, and each
 * `atomic` is one atomic instruction or one section under the actor's lock.
 *
 * Two threads send to the actor, and a third may stop it, after which the slot begins a new life.
 * The actor never has two runners; every envelope that was let in is handled once, in its sender's
 * order, by the life that it was sent to; a stop ends the actor; and nobody waits for room for
 * ever. Each -DWITHOUT_* removes one rule, and must make the check fail.
 */
#define LIMIT 2

/* Envelopes 1 and 2 are the first sender's; 3 is the second's, and 4 a task that follows it. */
#define ENVELOPES 5
#define TASK 4

byte generation, charge; /* the gate */
bool closed;
byte inbox;              /* its newest envelope */
bool scheduled, poked;
byte head, link[ENVELOPES];
bool charged[ENVELOPES];

bool has_runner, runnable; /* the second: scheduler_wake() has it */
bool has_rooms, parked, locked;
bool buffered;             /* has_rooms = true, in its writer's store buffer */
bool admitted[ENVELOPES], handled[ENVELOPES], stopping;

#define IDLE (!scheduled && !poked && !inbox)
#define EMPTY (generation == 0 && !closed && charge == 0)

inline become_runner()
{
    assert(!has_runner);
    has_runner = true
}

inline scheduler_wake()
{
    atomic { assert(has_runner && !runnable); runnable = true }
}

inline inbox_try_idle(idled)
{
    atomic {
        idled = !inbox && !poked;
#ifndef WITHOUT_IDLE_EXCHANGE
        scheduled = !idled;
        has_runner = !idled
#endif
    }
#ifdef WITHOUT_IDLE_EXCHANGE
    if
    :: atomic { idled -> inbox = 0; poked = false; scheduled = false; has_runner = false }
    :: else
    fi
#endif
}

inline inbox_push(mail)
{
    atomic {
        won = IDLE;
        if
        :: won -> scheduled = true; become_runner()
        :: else -> link[mail] = inbox; inbox = mail
        fi
    }
    if
    :: won -> head = mail; scheduler_wake()
    :: else
    fi
}

inline mailbox_poke()
{
    atomic {
        won = IDLE;
        scheduled = true;
#ifndef WITHOUT_POKE_BIT
        poked = true;
#endif
        if :: won -> become_runner() :: else fi
    }
    if :: won -> scheduler_wake() :: else fi
}

inline mailbox_hand_over(mail)
{
    /* The first two loads only save work: the exchange and the second look decide. */
    if
    :: EMPTY -> atomic { won = IDLE; if :: won -> scheduled = true; become_runner() :: else fi }
    :: won = false
    fi;
    if
    :: won ->
        if
#ifdef WITHOUT_SECOND_LOOK
        :: true ->
#else
        :: EMPTY ->
#endif
            atomic { admitted[mail] = true; head = mail };
            scheduler_wake()
        :: else ->
            inbox_try_idle(won);
#ifndef WITHOUT_HAND_BACK
            if :: !won -> scheduler_wake() :: else fi
#endif
        fi
    :: else
    fi
}

inline mailbox_push(mail)
{
    atomic {
        refused = false;
        if
        :: generation != 0 || (closed && mail != TASK)
        :: generation == 0 && !closed && mail != TASK && charge >= LIMIT -> refused = true
        :: else -> charge++; charged[mail] = true; admitted[mail] = true
        fi
    }
    if :: charged[mail] -> inbox_push(mail) :: else fi
}

/* Its store is sequentially consistent, and so leaves the store buffer before the load. */
inline mailbox_await_room()
{
    atomic { !locked -> locked = true; buffered = true }
#ifndef WITHOUT_ROOM_FENCE
    !buffered;
#endif
    parked = generation == 0 && !closed && charge >= LIMIT;
    atomic { !buffered -> locked = false }
    !parked
}

active proctype store_buffer()
{
end:
    do
    :: atomic { buffered -> buffered = false; has_rooms = true }
    od
}

inline mailbox_offer_room()
{
    has_rooms = false;
    atomic { !locked -> parked = false }
}

inline covey_send(mail)
{
    mailbox_hand_over(mail);
    refused = false;
    if :: !admitted[mail] -> mailbox_push(mail) :: else fi
}

active proctype first_sender()
{
    bool won, refused;
    covey_send(1);
    covey_send(2);
    if :: refused -> mailbox_await_room() :: else fi
}

active proctype second_sender()
{
    bool won, refused;
    covey_send(3);
    mailbox_push(TASK)
}

active proctype actor_halt()
{
    bool won;
    if
    :: atomic { !locked -> closed = true; stopping = true }; mailbox_poke()
    :: skip
    fi
}

inline inbox_take()
{
    d_step {
        poked = false;
        do
        :: inbox -> mail = inbox; inbox = link[mail]; link[mail] = head; head = mail
        :: else -> break
        od;
        mail = 0
    }
}

inline handle_head()
{
    assert(generation == 0 && !handled[head]);
    assert(head % 2 || !admitted[head - 1] || handled[head - 1]);
    handled[head] = true;
    freed = freed + charged[head];
    mail = head; head = link[mail]; link[mail] = 0; mail = 0
}

inline mailbox_release()
{
    atomic { charge = charge - freed; roomy = freed && charge <= LIMIT / 2; freed = 0; ends = closed }
    if :: roomy && has_rooms -> mailbox_offer_room() :: else fi;
    roomy = false
}

/* With retire(). A free slot stays scheduled, and the next life's spawn is its runner. */
inline actor_wind_down()
{
    if
    :: !head && !charge ->
        mailbox_offer_room();
        atomic {
            !locked ->
            if
#ifdef WITHOUT_PIN
            :: true -> generation++; charge = 0
#else
            :: charge == 0 -> generation++
#endif
            :: else
            fi
        }
        if :: generation == 1 -> closed = false :: else fi
    :: else
    fi
}

/* A turn that is over goes on at the same place on some worker, so it needs no step here. */
active proctype actor_run()
{
    byte mail, freed;
    bool roomy, ends, idled;
end:
    atomic { runnable -> runnable = false; idled = false }
    do
    :: if :: d_step { head -> handle_head() } :: else fi;
       do
       :: d_step { head -> handle_head() }
       :: freed -> mailbox_release() /* before a call's handler */
       :: break
       od;
       mailbox_release();
       if :: ends -> actor_wind_down() :: else fi;
       if
       :: !head ->
           inbox_try_idle(idled);
           if :: idled -> goto end :: else -> inbox_take() fi
       :: else
       fi
    od
}

active proctype audit()
{
    atomic {
        timeout ->
        assert(handled[1] == admitted[1] && handled[2] == admitted[2]);
        assert(handled[3] == admitted[3] && handled[TASK] == admitted[TASK]);
        assert(IDLE && charge == 0 && generation == stopping)
    }
}
