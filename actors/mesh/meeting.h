/*
 * Where the members of groups (covey/group.h) meet: in the process that owns their mesh. That knows
 * which ranks have ended and which will be back, so all members get one verdict on a death.
 *
 * A *meeting* has a *seat* for each rank of the group, which that rank's JOIN takes. When none is
 * lacking they get the list of members, and the next JOIN starts another meeting.
 *
 * A seat may still be held by a join that was cancelled, whose LEAVE is on its way. So a *roll
 * call* follows: each member sends READY unless its join has been cancelled, and a LEAVE or a death
 * in its place makes the others send their JOINs again. A cancel after READY ends the group that
 * has formed, as any departure does.
 *
 * Each member then keeps a call open, which is answered when the group's limit falls (see
 * rdma/collective/queue.h).
 *
 * Meetings are under the supervisors' lock.
 */
#pragma once

#include "actors/mesh/mesh.h"

/* Takes a wire.GroupRequest. */
service_fn meetings_serve;

/* Under the lock, once the supervisor has decided whether to restart a rank that has ended. */
void meetings_note_end(const member_group *actors, uint32_t rank, uint32_t incarnation,
                       const char *cause);
