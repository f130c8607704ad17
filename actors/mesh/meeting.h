/*
 * Where the members of groups (covey/group.h) meet: in the process that owns their mesh. That knows
 * which ranks have ended and which will be back, so all members get one verdict on a death.
 *
 * A *meeting* has a *seat* for each rank that has asked to join. When none is lacking they get the
 * list of members, and the next to ask starts another meeting. A roll call follows, since a join
 * may have been cancelled meanwhile: its rank is about to join again, and would wait alone for
 * those that had formed a group with its old self.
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

/* That incarnation of a rank has ended, and the supervisor has decided what follows. Needs the
 * lock. */
void meetings_note_end(const member_group *actors, uint32_t rank, uint32_t incarnation,
                       const char *cause);
