/*
 * A drop against an import: the owner's side of rdma/memory/export.c and buffer.c, the importer's
 * side of import.c, path.c and pin.c, and peer.c's loss of the connection. Each inline has the name
 * of the function that it follows. Each `atomic` is one hold of that side's lock, with the steps
 * that run before it is dropped.
 *
 * The importer makes two transfers, or a transfer and a pin, while the owner drops the buffer. The
 * backend has lanes or not, an import may fail, the drop's deadline may pass, and either side may
 * give the connection up. Nothing touches the memory after its release, nothing is used after it is
 * freed, and in the end all is given back. Each -DWITHOUT_* removes one rule, and must make the
 * check fail. Grants, which are exported in the same way, are not modelled.
 */
mtype = { ATTACH, KEYS, STALE, DECLINED, INVALIDATE, INVALIDATE_ACK, LANE, LEAVE, DRAINED, CUT, RECLAIM };

chan to_owner = [8] of { mtype };
chan to_importer = [8] of { mtype };
chan owner_setup = [8] of { mtype }; /* each side's setup thread works in order */
chan importer_setup = [4] of { mtype };
bool has_lanes, may_lose = true;

/* ---- The owner ---- */

bool closed, released, exported, export_keys, owner_lost, fenced;
byte holds, epoch;

inline exportable_step()
{
    released = released || (closed && !holds && !exported)
}

inline owner_send(message)
{
    if :: !owner_lost -> to_importer!message :: else fi
}

inline export_end()
{
    exported = false;
    export_keys = false
}

#ifdef WITHOUT_STALL_REFUSAL
#define EXPORT_CAN_BE_CUT true
#else
#define EXPORT_CAN_BE_CUT (!export_keys || has_lanes || fenced)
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
    :: !owner_lost -> to_importer!LEAVE; owner_lost = true; owner_setup!RECLAIM
    :: else
    fi
}

active proctype covey_buffer_drop()
{
    atomic { /* exportable_close() */
        closed = true;
        if :: exported -> owner_send(INVALIDATE) :: else fi;
        exportable_step()
    }
    if
    :: atomic { exported -> holds++; owner_setup!CUT } /* drop_abort() */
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
        :: message == DRAINED -> fenced = true; owner_setup!RECLAIM
        :: else -> owner_setup!message
        fi;
        message = 0
    }
    :: atomic { may_lose && !released -> may_lose = false; owner_peer_lose() }
    od
}

/* buffer_export() drops the lock for the backend's work. */
inline export_on_attach()
{
    if
#ifndef WITHOUT_CLOSED_CHECK
    :: atomic { !owner_lost && closed -> owner_send(STALE) }
    :: atomic { !owner_lost && !closed ->
#else
    :: atomic { !owner_lost && released -> owner_send(STALE) }
    :: atomic { !owner_lost && !released ->
#endif
#ifndef WITHOUT_EXPORT_FIRST
            exported = true
#endif
        }
        atomic { assert(!released); exported = true; export_keys = true; owner_send(KEYS) }
    :: owner_lost
    fi
}

active proctype owner_setup_thread()
{
end:
    do
    :: owner_setup?ATTACH -> export_on_attach()
    :: atomic { owner_setup?DECLINED -> export_keys = export_keys && owner_lost }
    :: atomic { owner_setup?INVALIDATE_ACK -> export_end(); exportable_step() }
    :: atomic { /* cut_on_setup() of export.c */
        owner_setup?CUT ->
        if
        :: exported && EXPORT_CAN_BE_CUT -> if :: export_keys -> link_cut() :: else fi; export_end()
        :: else
        fi;
        holds--;
        exportable_step()
    }
    :: atomic { /* cut_on_setup() of peer.c, with exports_reclaim() */
        owner_setup?RECLAIM ->
        link_cut();
        if :: EXPORT_CAN_BE_CUT -> export_end() :: else fi;
        exportable_step()
    }
    od
}

/* ---- The importer ---- */

#define UNASKED 0
#define WANTED 1
#define ASKED 2
#define IMPORTED 3
#define REFUSED 4

bool known, import_closed, invalidated, releasing, mapped, in_use, importer_lost, drained;
byte keys, awaited, lane_epoch;

#define PIN_HELD 1
#define PIN_INVALIDATION_DUE 2
#define PIN_INVALIDATING 3
#define PIN_INVALIDATED 4

byte pin; /* 0 if there is none, or it is freed */
bool pin_listens, unpinned, told;

inline importer_send(message)
{
    if :: !importer_lost -> to_owner!message :: else fi
}

inline import_free()
{
    if :: invalidated -> importer_send(INVALIDATE_ACK) :: else fi;
    known = false; import_closed = false; invalidated = false; releasing = false; keys = UNASKED
}

/* remote_buffer_step() and peer_step(). */
inline importer_steps()
{
#if defined(WITHOUT_AWAITING)
    releasing = releasing || (import_closed && !in_use);
#elif defined(WITHOUT_DRAIN)
    releasing = releasing || (import_closed && !awaited);
#else
    releasing = releasing || (import_closed && !in_use && !awaited);
#endif
    if
    :: importer_lost && !drained && !known -> drained = true; to_owner!DRAINED
    :: else
    fi
}

inline pin_step()
{
    if :: import_closed && pin == PIN_HELD && pin_listens -> pin = PIN_INVALIDATION_DUE :: else fi
}

inline import_close()
{
    if :: !import_closed -> import_closed = true; pin_step() :: else fi
}

/* With imports_close(). */
inline importer_peer_lose()
{
    if
    :: !importer_lost ->
        to_owner!LEAVE;
        importer_lost = true;
        if :: known -> awaited = awaited - (keys == ASKED); import_close() :: else fi
    :: else
    fi
}

inline import_on_invalidate()
{
    if
    :: known -> invalidated = true; import_close()
    :: else -> importer_send(INVALIDATE_ACK)
    fi
}

active proctype importer_loop()
{
    mtype message;
end:
    do
    :: atomic {
        to_importer?message ->
        if
        :: importer_lost
        :: !importer_lost && message == LEAVE -> importer_peer_lose()
        :: !importer_lost && message == INVALIDATE -> import_on_invalidate()
        :: else -> importer_setup!message
        fi;
        message = 0;
        importer_steps()
    }
    :: atomic { may_lose && !released -> may_lose = false; importer_peer_lose(); importer_steps() }
    od
}

/* import_on_keys(), whose keys_take() drops the lock to import, and link_on_lane(). */
active proctype importer_setup_thread()
{
    bool wanted;
end:
    do
    :: atomic { importer_setup?LANE -> lane_epoch++ }
    :: atomic {
        importer_setup?STALE ->
        if
        :: !importer_lost && keys == ASKED ->
            keys = REFUSED; awaited--; import_close(); importer_steps()
        :: else
        fi
    }
    :: atomic {
        importer_setup?KEYS ->
        wanted = !importer_lost && keys == ASKED;
#ifndef WITHOUT_IMPORT_HOLD
        keys = (wanted -> WANTED : keys)
#endif
    }
       if
       :: atomic {
           wanted ->
           assert(known && !releasing);
           if
           :: keys = IMPORTED; mapped = true
           :: keys = REFUSED; importer_send(DECLINED)
           fi;
           awaited--;
           wanted = false;
           importer_steps()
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
       atomic { import_free(); importer_steps() }
    od
}

/* dependencies_take(), and path_choose() as far as remote_buffer_keys(). */
inline path_add_user()
{
    atomic {
        in_use = !importer_lost && !import_closed;
        known = known || in_use;
        if
        :: in_use && keys == UNASKED -> keys = ASKED; awaited++; importer_send(ATTACH)
        :: else
        fi
    }
    atomic {
        !in_use || import_closed || keys >= IMPORTED ->
        ready = in_use && !import_closed && keys == IMPORTED;
        sent_in = lane_epoch
    }
}

inline path_remove_user()
{
    in_use = false;
    ready = false;
    importer_steps()
}

/* A batch that has started may land at any time, unless the owner has closed its lane. */
inline transfer()
{
    path_add_user();
    if
    :: ready -> assert((has_lanes && sent_in != epoch) || (mapped && !released))
    :: else
    fi;
    atomic { sent_in = 0; path_remove_user() }
}

/* pin_map(), the use of the address, and remote_unpin(). */
inline pin_and_use()
{
    path_add_user();
    if
    :: ready ->
        pin = PIN_HELD;
        atomic {
            pin_listens = true;
#ifndef WITHOUT_PIN_STEP
            pin_step()
#endif
        }
        if :: skip -> told :: skip fi; /* it keeps the pin until it is invalidated, or not */
        assert(mapped && !released);
        atomic {
            pin != PIN_INVALIDATING ->
            unpinned = true;
            pin = (pin == PIN_INVALIDATION_DUE -> pin : 0);
            path_remove_user()
        }
    :: else -> atomic { path_remove_user() }
    fi
}

active proctype invalidate_run()
{
end:
    atomic { pin == PIN_INVALIDATION_DUE -> pin = (unpinned -> pin : PIN_INVALIDATING) }
    if :: pin == PIN_INVALIDATING -> assert(!unpinned); told = true :: else fi;
    atomic { assert(pin); pin = (unpinned -> 0 : PIN_INVALIDATED) }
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
    atomic { timeout -> assert(released && !exported && !known && !mapped && !pin) }
}
