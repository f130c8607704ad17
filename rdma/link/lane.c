/* A link's lanes: opening and closing them in step with the peer, and choosing one. */
#include "base/clock.h"
#include "base/log.h"
#include "rdma/link/link.h"

#include <string.h>

/* A failed lane is avoided for 50 ms, doubling with each fault in a row up to about 25 s. */
#define FIRST_BACKOFF COVEY_MILLISECONDS(50)
#define MOST_BACKOFF_DOUBLINGS 9
/* A transfer fails once every lane is being avoided, and has failed this often in a row. */
#define FAULTS_BEFORE_GIVING_UP 3

/* ---- On the setup thread ---- */

static void lane_send_state(peer_link *link, uint32_t index, bool ready, const covey_parcel *offer)
{
    const link_lane *lane = &link->lanes[index];
    Wire__TransportLane message = WIRE__TRANSPORT_LANE__INIT;
    message.backend = (char *)link->table->name;
    message.index = index;
    message.epoch = lane->epoch;
    message.ready = ready;
    if (offer)
        message.offer = (ProtobufCBinaryData){offer->length, (uint8_t *)offer->bytes};
    if (lane->epoch % 2 == 0) {
        message.deliberate = lane->deliberate;
        message.fault = lane->deliberate ? "" : (char *)kept_text(&link->last_fault);
    }
    if (!peer_is_lost(link->remote))
        peer_send(link->remote, WIRE_MESSAGE(LANE, lane, &message), (covey_parcel *)offer);
}

/* Records why the lane is being closed: `fault`, or NULL for a deliberate close. */
static void lane_record_close(peer_link *link, link_lane *lane, const char *fault)
{
    lane->deliberate = !fault;
    if (!fault)
        return;
    unsigned doublings =
        lane->faults < MOST_BACKOFF_DOUBLINGS ? lane->faults : MOST_BACKOFF_DOUBLINGS;
    lane->faults++;
    lane->retry_at = clock_after(FIRST_BACKOFF << doublings);
    kept_clear(&link->last_fault);
    kept_set(&link->last_fault, COVEY_IO, "%s", fault);
    log_write(COVEY_LOG_INFO, "%s lane %td to %s failed: %s", link->table->name, lane - link->lanes,
              link->remote->name, fault);
}

/* Closes this end once no thread is submitting to it, and moves to `epoch`. Unlocks meanwhile. */
static void lane_close(peer_link *link, uint32_t index, uint64_t epoch)
{
    assert_on_setup(link->remote->transport);
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    if (lane->opened) {
        lane->state = LANE_BROKEN;
        (void)link_set_fast_lanes(link, link->fast_lanes & ~((uint64_t)1 << index));
        while (lane->submitting)
            pthread_cond_wait(&transport->changed, &transport->lock);
        transport_unlock(transport);
        link->table->lane_close(lane->object);
        transport_lock(transport);
    }
    lane->state = LANE_CLOSED;
    lane->opened = lane->connected = false;
    lane->epoch = epoch;
    if (epoch % 2 == 0)
        lane_send_state(link, index, false, NULL);
    link_changed(link);
}

static void lane_fail(peer_link *link, uint32_t index, covey_status status)
{
    lane_record_close(link, &link->lanes[index], error_for(status));
    lane_close(link, index, link->lanes[index].epoch + 1);
}

static bool lane_offer(peer_link *link, uint32_t index, uint64_t epoch)
{
    assert_on_setup(link->remote->transport);
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    lane->state = LANE_OPENING;
    lane->epoch = epoch;
    link->lanes_opened++;
    covey_parcel offer = {0};
    void *object = NULL;
    transport_unlock(transport);
    covey_status status = link->table->lane_open(link->object, index, &offer, &object);
    transport_lock(transport);
    lane->object = object;
    lane->opened = status == COVEY_OK;
    if (lane->opened)
        lane_send_state(link, index, false, &offer);
    else
        lane_fail(link, index, status);
    parcel_clear(&offer);
    return lane->opened;
}

static void lane_accept(peer_link *link, uint32_t index, const covey_parcel *offer)
{
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    transport_unlock(transport);
    covey_status status =
        link->table->lane_connect ? link->table->lane_connect(lane->object, offer) : COVEY_OK;
    transport_lock(transport);
    lane->connected = status == COVEY_OK;
    if (lane->connected)
        lane_send_state(link, index, true, NULL);
    else
        lane_fail(link, index, status);
}

static void lane_on_peer_closed(peer_link *link, const Wire__TransportLane *message)
{
    link_lane *lane = &link->lanes[message->index];
    bool is_newer = message->epoch > lane->epoch;
    if (message->deliberate) {
        /* This end may have seen the peer's deliberate close as an error, and counted a fault. */
        lane_mark_deliberate(lane);
    } else if (is_newer && lane->state != LANE_BROKEN) {
        lane_record_close(link, lane, message->fault);
    }
    if (*message->fault && strcmp(message->fault, kept_text(&link->last_fault)) != 0) {
        kept_clear(&link->peer_fault);
        kept_set(&link->peer_fault, COVEY_IO, "%s", message->fault);
    }
    if (is_newer)
        lane_close(link, message->index, message->epoch);
}

void link_on_lane(inbound *in)
{
    const Wire__TransportLane *message = in->message->lane;
    peer_link *link = link_named(in->from, message->backend);
    if (!link || !link->lanes || !link_has_lanes(link) || message->index >= link->limits.lanes)
        return;
    link_lane *lane = &link->lanes[message->index];
    if (message->epoch > lane->peer_epoch)
        lane->peer_epoch = message->epoch;
    if (message->epoch % 2 == 0) {
        lane_on_peer_closed(link, message);
    } else if (message->epoch > lane->epoch) {
        lane_close(link, message->index, message->epoch);
        (void)lane_offer(link, message->index, message->epoch);
    }
    link_changed(link);
    if (message->epoch != lane->epoch || lane->state != LANE_OPENING)
        return;
    covey_parcel offer = {message->offer.data, message->offer.len, in->parcel.fds,
                          in->parcel.fd_count};
    if (!message->ready && !lane->connected) {
        lane_accept(link, message->index, &offer);
    } else if (message->ready && lane->connected) {
        lane->state = LANE_UP;
        link->worked = true;
    }
}

void link_cut(peer_link *link)
{
    for (uint32_t i = 0; link->lanes && i < link->limits.lanes; i++) {
        if (!link->lanes[i].opened)
            continue;
        link->lanes[i].deliberate = true;
        lane_close(link, i, link->lanes[i].epoch + 1);
    }
}

void links_cut(peer *remote)
{
    for (int i = 0; i < MOST_BACKENDS; i++)
        if (remote->links[i])
            link_cut(remote->links[i]);
}

void lanes_update(peer_link *link)
{
    for (uint32_t i = 0; link->lanes && i < link->limits.lanes; i++) {
        link_lane *lane = &link->lanes[i];
        if (lane->state == LANE_BROKEN)
            lane_close(link, i, lane->epoch + 1);
        if (lane->state == LANE_WANTED && !peer_is_lost(link->remote))
            (void)lane_offer(link, i, lane->epoch + 1);
    }
}

/* ---- From any thread ---- */

void lane_break(peer_link *link, int index, const char *fault)
{
    assert_locked(&link->remote->transport->lock);
    link_lane *lane = &link->lanes[index];
    if (!link_has_lanes(link) || (lane->state != LANE_OPENING && lane->state != LANE_UP))
        return;
    lane->state = LANE_BROKEN;
    lane_record_close(link, lane, fault);
    link_post_update(link);
}

void lane_mark_deliberate(link_lane *lane)
{
    lane->faults = 0;
    lane->retry_at = 0;
    lane->deliberate = true;
}

void covey_lane_failed(const covey_pair *pair, uint32_t index, const char *why)
{
    peer_link *link = CONTAINER_OF(pair, peer_link, view.pair);
    covey_transport *transport = link->remote->transport;
    transport_lock(transport);
    if (link->lanes && index < link->limits.lanes)
        lane_break(link, (int)index, why ? why : "no reason was given");
    transport_unlock(transport);
}

/* lane_choose() uses the first of these groups that has a member. */
typedef enum {
    AMONG_BEST,
    AMONG_HEALTHY,
    AMONG_UP,
    AMONG_RETRYABLE,
    AMONG_NONE,
} lane_tier;

static bool lane_is_among(const link_lane *lane, lane_tier tier, bool best, int64_t now)
{
    bool healthy = !lane->faults || lane->retry_at <= now;
    switch (tier) {
    case AMONG_BEST:
        return healthy && best;
    case AMONG_HEALTHY:
        return healthy;
    case AMONG_UP:
        return lane->state == LANE_UP;
    default:
        return lane->faults < FAULTS_BEFORE_GIVING_UP || lane->state == LANE_WANTED ||
               lane->state == LANE_OPENING;
    }
}

covey_status lane_choose(peer_link *link, lane_set lanes, uint32_t depth, int *index)
{
    for (uint32_t i = 0; i < link->limits.lanes; i++)
        if (link->lanes[i].peer_epoch < link->lanes[i].awaited_epoch)
            return COVEY_PENDING;
    int64_t now = link->last_fault.status == COVEY_OK ? 0 : clock_now();
    for (lane_tier tier = AMONG_BEST; tier < AMONG_NONE; tier++) {
        bool any = false;
        link_lane *chosen = NULL;
        for (uint32_t i = 0; i < link->limits.lanes; i++) {
            link_lane *lane = &link->lanes[i];
            if (!(lanes.usable >> i & 1) || !lane_is_among(lane, tier, lanes.best >> i & 1, now))
                continue;
            any = true;
            if (lane->state == LANE_CLOSED) {
                lane->state = LANE_WANTED;
                link_post_update(link);
            }
            if (lane->state == LANE_UP && lane->batches < depth &&
                (!chosen || lane->bytes < chosen->bytes))
                chosen = lane;
        }
        if (chosen)
            *index = (int)(chosen - link->lanes);
        if (any)
            return chosen ? COVEY_OK : COVEY_PENDING;
    }
    return lanes_fail(link, "every lane keeps failing");
}

uint64_t lanes_healthy(const peer_link *link)
{
    uint64_t healthy = 0;
    for (uint32_t i = 0; link->state == LINK_OPEN && i < link->limits.lanes; i++) {
        const link_lane *lane = &link->lanes[i];
        if (lane->peer_epoch < lane->awaited_epoch)
            return 0;
        healthy |= (uint64_t)(lane->state == LANE_UP && !lane->faults) << i;
    }
    return healthy;
}

bool link_set_fast_lanes(peer_link *link, uint64_t lanes)
{
    assert_locked(&link->remote->transport->lock);
    uint64_t before = link->fast_lanes;
    if (lanes != before)
        link->fast_lanes = lanes;
    if (!(before & ~lanes))
        return false;
    link->remote->transport->backends->link_recall(link);
    return true;
}

covey_status lanes_fail(const peer_link *link, const char *what)
{
    bool has_other = link->peer_fault.status != COVEY_OK;
    return fail(COVEY_IO, "%s; the last said: %s%s%s", what, kept_text(&link->last_fault),
                has_other ? "; at the peer: " : "", has_other ? kept_text(&link->peer_fault) : "");
}
