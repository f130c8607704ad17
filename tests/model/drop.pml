/*
 * A drop against an attach: the owner's side of rdma/memory/export.c and buffer.c, and the borrower's of
 * attach.c, route.c and pin.c, with peer.c's loss of the connection. Each inline has the name of the
 * function that it follows. Each `atomic` is one hold of that side's lock, with the steps that run
 * before it is dropped.
 *
 * The borrower makes two transfers, or a transfer and a pin, while the owner drops the buffer. The
 * backend has lanes or not, an import may fail, the drop's deadline may pass, and either side may
 * give the connection up. Nothing touches the memory after its release, nothing is used after it is
 * freed, and in the end all is given back. Each -DWITHOUT_* removes one rule, and must make the check
 * fail. Grants, which use the same loans, are not modelled.
 */
mtype = { ATTACH, KEYS, STALE, DECLINED, RECALL, RETURNED, LANE, LEAVE, DRAINED, CUT, RECLAIM };

chan to_owner = [8] of { mtype };
chan to_borrower = [8] of { mtype };
chan owner_setup = [8] of { mtype }; /* each side's setup thread works in order */
chan borrower_setup = [4] of { mtype };
bool has_lanes, may_lose = true;

/* ---- The owner ---- */

bool closed, released, loan, loan_keys, owner_lost, harmless;
byte busy, epoch;

inline lendable_step()
{
    released = released || (closed && !busy && !loan)
}

inline owner_send(message)
{
    if :: !owner_lost -> to_borrower!message :: else fi
}

inline loan_end()
{
    loan = false;
    loan_keys = false
}

#ifdef WITHOUT_STALL_REFUSAL
#define LOAN_CAN_BE_CUT true
#else
#define LOAN_CAN_BE_CUT (!loan_keys || has_lanes || harmless)
#endif

inline link_cut()
{
#ifndef WITHOUT_CUT
    epoch++;
#endif
    if :: has_lanes -> owner_send(LANE) :: else fi
}

inline owner_peer_lose()
{
    if
    :: !owner_lost -> to_borrower!LEAVE; owner_lost = true; owner_setup!RECLAIM
    :: else
    fi
}

active proctype covey_buffer_drop()
{
    atomic { /* lendable_close() */
        closed = true;
        if :: loan -> owner_send(RECALL) :: else fi;
        lendable_step()
    }
    if
    :: atomic { loan -> busy++; owner_setup!CUT } /* closing_abort() */
    :: skip
    fi
}

/* dispatch() of receive.c. */
active proctype owner_loop()
{
    mtype message;
end:
    do
    :: atomic {
        to_owner?message ->
        if
        :: message == LEAVE -> owner_peer_lose()
        :: message == DRAINED -> harmless = true; owner_setup!RECLAIM
        :: else -> owner_setup!message
        fi;
        message = 0
    }
    :: atomic { may_lose && !released -> may_lose = false; owner_peer_lose() }
    od
}

/* buffer_lend() drops the lock for the backend's work. */
inline loan_on_attach()
{
    if
#ifndef WITHOUT_CLOSED_CHECK
    :: atomic { !owner_lost && closed -> owner_send(STALE) }
    :: atomic { !owner_lost && !closed ->
#else
    :: atomic { !owner_lost && released -> owner_send(STALE) }
    :: atomic { !owner_lost && !released ->
#endif
#ifndef WITHOUT_LOAN_FIRST
            loan = true
#endif
        }
        atomic { assert(!released); loan = true; loan_keys = true; owner_send(KEYS) }
    :: owner_lost
    fi
}

active proctype owner_setup_thread()
{
end:
    do
    :: owner_setup?ATTACH -> loan_on_attach()
    :: atomic { owner_setup?DECLINED -> loan_keys = loan_keys && owner_lost }
    :: atomic { owner_setup?RETURNED -> loan_end(); lendable_step() }
    :: atomic { /* cut_on_setup() of loan.c */
        owner_setup?CUT ->
        if
        :: loan && LOAN_CAN_BE_CUT -> if :: loan_keys -> link_cut() :: else fi; loan_end()
        :: else
        fi;
        busy--;
        lendable_step()
    }
    :: atomic { /* cut_on_setup() of peer.c, with loans_reclaim() */
        owner_setup?RECLAIM ->
        link_cut();
        if :: LOAN_CAN_BE_CUT -> loan_end() :: else fi;
        lendable_step()
    }
    od
}

/* ---- The borrower ---- */

#define UNASKED 0
#define WANTED 1
#define ASKED 2
#define IMPORTED 3
#define REFUSED 4

bool attached, import_closed, recalled, releasing, mapped, riding, borrower_lost, drained;
byte keys, awaited, lane_epoch;

#define PIN_HELD 1
#define PIN_RECALL_DUE 2
#define PIN_RECALLING 3
#define PIN_RECALLED 4

byte pin; /* 0 if there is none, or it is freed */
bool pin_listens, unpinned, told;

inline borrower_send(message)
{
    if :: !borrower_lost -> to_owner!message :: else fi
}

inline import_free()
{
    if :: recalled -> borrower_send(RETURNED) :: else fi;
    attached = false; import_closed = false; recalled = false; releasing = false; keys = UNASKED
}

/* attachment_step() and peer_step(). */
inline borrower_steps()
{
#if defined(WITHOUT_AWAITING)
    releasing = releasing || (import_closed && !riding);
#elif defined(WITHOUT_DRAIN)
    releasing = releasing || (import_closed && !awaited);
#else
    releasing = releasing || (import_closed && !riding && !awaited);
#endif
    if
    :: borrower_lost && !drained && !attached -> drained = true; to_owner!DRAINED
    :: else
    fi
}

inline pin_step()
{
    if :: import_closed && pin == PIN_HELD && pin_listens -> pin = PIN_RECALL_DUE :: else fi
}

inline import_close()
{
    if :: !import_closed -> import_closed = true; pin_step() :: else fi
}

/* With imports_close(). */
inline borrower_peer_lose()
{
    if
    :: !borrower_lost ->
        to_owner!LEAVE;
        borrower_lost = true;
        if :: attached -> awaited = awaited - (keys == ASKED); import_close() :: else fi
    :: else
    fi
}

inline attach_on_recall()
{
    if
    :: attached -> recalled = true; import_close()
    :: else -> borrower_send(RETURNED)
    fi
}

active proctype borrower_loop()
{
    mtype message;
end:
    do
    :: atomic {
        to_borrower?message ->
        if
        :: borrower_lost
        :: !borrower_lost && message == LEAVE -> borrower_peer_lose()
        :: !borrower_lost && message == RECALL -> attach_on_recall()
        :: else -> borrower_setup!message
        fi;
        message = 0;
        borrower_steps()
    }
    :: atomic { may_lose && !released -> may_lose = false; borrower_peer_lose(); borrower_steps() }
    od
}

/* attach_on_keys(), whose keys_take() drops the lock to import, and link_on_lane(). */
active proctype borrower_setup_thread()
{
    bool wanted;
end:
    do
    :: atomic { borrower_setup?LANE -> lane_epoch++ }
    :: atomic {
        borrower_setup?STALE ->
        if
        :: !borrower_lost && keys == ASKED ->
            keys = REFUSED; awaited--; import_close(); borrower_steps()
        :: else
        fi
    }
    :: atomic {
        borrower_setup?KEYS ->
        wanted = !borrower_lost && keys == ASKED;
#ifndef WITHOUT_IMPORT_HOLD
        keys = (wanted -> WANTED : keys)
#endif
    }
       if
       :: atomic {
           wanted ->
           assert(attached && !releasing);
           if
           :: keys = IMPORTED; mapped = true
           :: keys = REFUSED; borrower_send(DECLINED)
           fi;
           awaited--;
           wanted = false;
           borrower_steps()
       }
       :: else
       fi
    od
}

active proctype release_on_cleanup()
{
end:
    do
    :: atomic { releasing -> mapped = false }
       atomic { import_free(); borrower_steps() }
    od
}

/* anchors_take(), and route_choose() as far as attachment_keys(). */
inline route_board()
{
    atomic {
        riding = !borrower_lost && !import_closed;
        attached = attached || riding;
        if
        :: riding && keys == UNASKED -> keys = ASKED; awaited++; borrower_send(ATTACH)
        :: else
        fi
    }
    atomic {
        !riding || import_closed || keys >= IMPORTED ->
        ready = riding && !import_closed && keys == IMPORTED;
        sent_in = lane_epoch
    }
}

inline route_leave()
{
    riding = false;
    ready = false;
    borrower_steps()
}

/* A batch that has started may land at any time, unless the owner has closed its lane. */
inline transfer()
{
    route_board();
    if
    :: ready -> assert((has_lanes && sent_in != epoch) || (mapped && !released))
    :: else
    fi;
    atomic { sent_in = 0; route_leave() }
}

/* pin_map(), the use of the address, and remote_unpin(). */
inline pin_and_use()
{
    route_board();
    if
    :: ready ->
        pin = PIN_HELD;
        atomic {
            pin_listens = true;
#ifndef WITHOUT_PIN_STEP
            pin_step()
#endif
        }
        if :: skip -> told :: skip fi; /* it keeps the pin until it is recalled, or not */
        assert(mapped && !released);
        atomic {
            pin != PIN_RECALLING ->
            unpinned = true;
            pin = (pin == PIN_RECALL_DUE -> pin : 0);
            route_leave()
        }
    :: else -> atomic { route_leave() }
    fi
}

active proctype recall_run()
{
end:
    atomic { pin == PIN_RECALL_DUE -> pin = (unpinned -> pin : PIN_RECALLING) }
    if :: pin == PIN_RECALLING -> assert(!unpinned); told = true :: else fi;
    atomic { assert(pin); pin = (unpinned -> 0 : PIN_RECALLED) }
}

active proctype program()
{
    bool ready;
    byte sent_in;
    if :: has_lanes = true :: skip fi;
    transfer();
    if
    :: transfer()
    :: !has_lanes -> pin_and_use()
    fi
}

active proctype audit()
{
    atomic { timeout -> assert(released && !loan && !attached && !mapped && !pin) }
}
