#include "rdma/backends/verbs/pairing.h"

#include "base/status.h"

/* What their addresses say about whether two ports can talk, worst first. */
typedef enum {
    REACH_NONE,
    REACH_UNROUTABLE, /* every link-local address looks like a neighbour */
    REACH_ROUTED,
    REACH_SUBNET,
} reach;

typedef struct {
    reach between[NIC_MAX][NIC_MAX];
    bool joined[NIC_MAX][NIC_MAX];
    unsigned rails[2][NIC_MAX];
    size_t counts[2];
    pairing plan;
} pairing_builder;

static reach reach_of(const nic_port *a, const nic_port *b)
{
    gid_match match;
    if (!gid_choose(&a->gids, &b->gids, &match))
        return REACH_NONE;
    if (!gid_is_routable(a->gids.entries[match.ours].kind))
        return REACH_UNROUTABLE;
    return match.same_subnet ? REACH_SUBNET : REACH_ROUTED;
}

static void join(pairing_builder *self, size_t a, size_t b, bool rail)
{
    if (self->joined[a][b])
        return;
    self->joined[a][b] = true;
    self->rails[0][a] += rail;
    self->rails[1][b] += rail;
    self->plan.pairs[self->plan.count++] = (nic_pair){(uint8_t)a, (uint8_t)b, rail};
}

/* A port's counterpart is on its subnet if any is; then the least busy, from its own position. */
static size_t counterpart_of(const pairing_builder *self, int side, size_t port)
{
    const unsigned *rails = self->rails[!side];
    size_t others = self->counts[!side], best = 0;
    reach best_reach = REACH_NONE;
    for (size_t step = 0; step < others; step++) {
        size_t other = (port + step) % others;
        reach found = side ? self->between[other][port] : self->between[port][other];
        if (found > best_reach || (found == best_reach && rails[other] < rails[best])) {
            best = other;
            best_reach = found;
        }
    }
    return best;
}

/* Ports that face each other go first, so that one whose counterpart is down shifts no other. */
static void add_rails(pairing_builder *self, reach least)
{
    for (size_t port = 0; port < self->counts[0]; port++)
        if (counterpart_of(self, 0, port) == port && self->between[port][port] >= least)
            join(self, port, port, true);
    for (int side = 0; side < 2; side++) {
        for (size_t port = 0; port < self->counts[side]; port++) {
            size_t other = counterpart_of(self, side, port);
            size_t a = side ? other : port, b = side ? port : other;
            if (!self->rails[side][port] && self->between[a][b] >= least)
                join(self, a, b, true);
        }
    }
}

static pairing plan_from_first(const host_ports *first, const host_ports *second)
{
    pairing_builder self = {.counts = {first->count, second->count}};
    reach least = REACH_UNROUTABLE;
    for (size_t a = 0; a < first->count; a++) {
        for (size_t b = 0; b < second->count; b++) {
            self.between[a][b] = reach_of(&first->ports[a], &second->ports[b]);
            if (self.between[a][b] > REACH_UNROUTABLE)
                least = REACH_ROUTED;
        }
    }
    add_rails(&self, least);
    pairing_mode mode = first->mode < second->mode ? first->mode : second->mode;
    reach crossing = mode == PAIRING_ALL ? least : REACH_SUBNET;
    for (size_t step = 0; mode != PAIRING_RAILS && step < second->count; step++) {
        for (size_t a = 0; a < first->count; a++) {
            size_t b = (a + step) % second->count;
            if (self.between[a][b] >= crossing)
                join(&self, a, b, false);
        }
    }
    return self.plan;
}

pairing pairing_plan(const host_ports *ours, const host_ports *theirs, bool first)
{
    if (first)
        return plan_from_first(ours, theirs);
    pairing plan = plan_from_first(theirs, ours);
    for (nic_pair *pair = plan.pairs; pair < plan.pairs + plan.count; pair++)
        *pair = (nic_pair){pair->theirs, pair->ours, pair->rail};
    return plan;
}

uint32_t pairing_cost(nic_pair pair, const uint32_t *ours, const uint32_t *theirs)
{
    uint64_t cost = 2 * ((uint64_t)ours[pair.ours] + theirs[pair.theirs]) + !pair.rail;
    return cost < COVEY_LANE_UNUSABLE ? (uint32_t)cost : COVEY_LANE_UNUSABLE;
}

covey_status pairing_address(const nic_port *ours, const nic_port *theirs, bool first,
                             struct ibv_ah_attr *path)
{
    gid_match match;
    if (!gid_choose(first ? &ours->gids : &theirs->gids, first ? &theirs->gids : &ours->gids,
                    &match))
        return fail(COVEY_UNAVAILABLE,
                    "%s and the peer's %s have no GIDs of one kind: give both an address of one "
                    "family, and check COVEY_VERBS_GID_INDEX",
                    ours->name, theirs->name);
    const gid_address *source = &ours->gids.entries[first ? match.ours : match.theirs];
    const gid_address *target = &theirs->gids.entries[first ? match.theirs : match.ours];
    path->dlid = theirs->lid;
    path->is_global = ours->needs_grh || theirs->needs_grh || !match.same_subnet;
    path->grh.dgid = target->gid;
    path->grh.sgid_index = (uint8_t)source->index;
    path->grh.hop_limit = UINT8_MAX;
    return COVEY_OK;
}
