/*
 * A fast transfer (rdma/transfer/shortcut.c and fast_transfer.c) against the close of its lane, the
 * end of its path, a cancel, and an ordinary batch that waits for the lane's one place. Each inline
 * has the name of the function that it follows, and each `atomic` is one hold of the shard's lock.
 *
 * The backend is called only on a lane that is open, the path outlives the batch, the transfer ends
 * once, and the ordinary batch is not left waiting. Each -DWITHOUT_* removes one rule, and must make
 * the check fail.
 */
mtype = { UNBEGUN, MOVING, ADOPTED, ENDED };

mtype state = UNBEGUN;
bool submitting, succeeded;      /* the transfer's */
bool with_backend, call_returned;
byte endings;

bool locked; /* the transport */
bool fast_lane = true, lane_open = true;
byte lane_batches, lane_submitting;
bool in_shard = true;
byte path_users = 1;             /* the shortcut */
bool queued, pump_due;           /* the ordinary batch */

inline transport_lock() { atomic { !locked -> locked = true } }

inline adopt()
{
    atomic {
        if
        :: state == MOVING ->
            state = ADOPTED;
            path_users++;
#ifndef WITHOUT_SUBMIT_COUNT
            lane_submitting = lane_submitting + submitting
#endif
        :: else
        fi
    }
}

inline link_pump()
{
    if
    :: atomic { queued && lane_batches == 0 -> queued = false }
    :: else
    fi;
    if
    :: queued && fast_lane ->
        fast_lane = false;
        adopt();
#ifndef WITHOUT_SECOND_PUMP
        pump_due = true
#endif
    :: else
    fi
}

inline transport_unlock()
{
    do
    :: pump_due -> pump_due = false; link_pump()
    :: else -> break
    od;
    locked = false
}

inline batch_return()
{
    assert(path_users > 0);
    lane_batches--;
    path_users--;
    endings++;
    pump_due = true
}

inline adopt_and_return()
{
    transport_lock();
    adopt();
    batch_return();
    transport_unlock()
}

inline fast_transfer_end()
{
    assert(path_users > 0);
    lane_batches--;
    state = ENDED;
    endings++
}

inline on_done(ok)
{
    atomic {
        went_well = ok && state == MOVING;
        if
#ifdef WITHOUT_LATE_END
        :: went_well -> fast_transfer_end()
#else
        :: went_well && !submitting -> fast_transfer_end()
        :: went_well && submitting -> succeeded = true
#endif
        :: else
        fi
    }
    if
    :: !went_well -> adopt_and_return()
    :: else
    fi
}

active proctype writer()
{
    bool adopted;
    atomic { /* fast_transfer_begin() */
        if
        :: in_shard && fast_lane && lane_batches == 0 ->
            lane_batches++;
            submitting = true;
            state = MOVING
        :: else -> goto finished
        fi
    }
    assert(lane_open && path_users > 0); /* fast_transfer_submit() */
    with_backend = true;
    assert(lane_open); /* the call is still running */
    atomic {
        adopted = state == ADOPTED;
        submitting = false;
        if
        :: state == MOVING && succeeded -> fast_transfer_end()
        :: else
        fi
    }
    if
    :: adopted ->
        transport_lock();
        if :: succeeded -> batch_return() :: else fi;
        if :: lane_submitting > 0 -> lane_submitting-- :: else fi;
        transport_unlock()
    :: else
    fi;
finished:
    call_returned = true
}

active proctype backend()
{
    bool went_well;
end:
    atomic { with_backend -> with_backend = false }
    assert(path_users > 0);
    if
    :: on_done(true)
    :: on_done(false)
    fi
}

active proctype lane_close()
{
    if
    :: skip
    :: transport_lock();
        fast_lane = false;
#ifndef WITHOUT_RECALL
        adopt();
#endif
        transport_unlock();
        lane_submitting == 0;
        lane_open = false
    fi
}

active proctype shortcut_step()
{
    if
    :: skip
    :: transport_lock(); /* or a cancel, a deadline or a snapshot, which only adopt */
        adopt();
        transport_unlock()
    :: transport_lock();
        in_shard = false;
#ifndef WITHOUT_ADOPTION
        adopt();
#endif
        path_users--;
        transport_unlock()
    fi
}

active proctype batches_start()
{
    if
    :: skip
    :: transport_lock();
        queued = true;
        pump_due = true;
        transport_unlock()
    fi
}

active proctype outcome()
{
    timeout;
    assert(call_returned && !queued && endings == (state != UNBEGUN) && lane_batches == 0)
}
