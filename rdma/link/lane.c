/* A link's lanes: opening, probing and closing them in step with the peer. */
#include "base/clock.h"
#include "base/log.h"
#include "rdma/link/link.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A failed lane rests for 50 ms, doubling with each fault in a row up to about 25 s. */
#define FIRST_REST COVEY_MILLISECONDS(50)
#define MOST_DOUBLINGS 9

/* One that no probe has ever crossed most likely joins two fabrics: from 0.8 s to 7 minutes. */
#define FIRST_REST_UNPROVED COVEY_MILLISECONDS(800)

/* Finding out that a link loses data takes a NIC about 16 s, so it rests from 30 s to 8 minutes. */
#define FIRST_LINK_REST COVEY_SECONDS(30)
#define MOST_LINK_DOUBLINGS 4

static void links_changed(peer *remote)
{
    for (int i = 0; i < MOST_BACKENDS; i++)
        if (remote->links[i])
            link_changed(remote->links[i]);
}

/* ---- Opening and closing, on the setup thread ---- */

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
    peer_send(link->remote, WIRE_MESSAGE(LANE, lane, &message), (covey_parcel *)offer);
}

/* Records why the lane is being closed: `fault`, or NULL for a deliberate close. */
static void lane_record_close(peer_link *link, link_lane *lane, const char *fault)
{
    lane->deliberate = !fault;
    if (!fault)
        return;
    covey_duration rest =
        link->table->probe && !lane->has_worked ? FIRST_REST_UNPROVED : FIRST_REST;
    unsigned faults = lane->faults++;
    lane->failed_at = clock_now();
    lane->retry_at = lane->failed_at + (rest << MIN(faults, MOST_DOUBLINGS));
    kept_clear(&link->last_fault);
    kept_set(&link->last_fault, COVEY_IO, "%s", fault);
    log_write(COVEY_LOG_INFO, "%s lane %td to %s failed: %s", link->table->name, lane - link->lanes,
              link->remote->name, fault);
}

/* Returns once no thread is submitting to the lane, and none will. Unlocks meanwhile. */
static void lane_quiesce(peer_link *link, link_lane *lane)
{
    covey_transport *transport = link->remote->transport;
    lane->state = LANE_BROKEN;
    transport->backends->link_recall(link);
    while (lane->submitting)
        pthread_cond_wait(&transport->changed, &transport->lock);
}

/*
 * Closes this end, and moves to `epoch`. Unlocks meanwhile. A lane that is connecting is left for
 * connect_end() to close: the peer has not been told that it is ready, and so cannot use it.
 */
static void lane_close_end(peer_link *link, uint32_t index, uint64_t epoch)
{
    assert_on_setup(link->remote->transport);
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    if (lane->connecting) {
        lane->state = LANE_BROKEN;
        return;
    }
    if (lane->opened) {
        lane_quiesce(link, lane);
        transport_unlock(transport);
        link->table->lane_close(lane->object);
        transport_lock(transport);
    }
    lane->state = LANE_CLOSED;
    lane->opened = lane->connected = lane->peer_connected = false;
    lane->silent_since = 0;
    lane->epoch = epoch;
    if (epoch % 2 == 0)
        lane_send_state(link, index, false, NULL);
    link_changed(link);
}

static void lane_fail(peer_link *link, uint32_t index, covey_status status)
{
    lane_record_close(link, &link->lanes[index], error_for(status));
    lane_close_end(link, index, link->lanes[index].epoch + 1);
}

static void lane_offer(peer_link *link, uint32_t index, uint64_t epoch)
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
}

/* ---- Probing ---- */

typedef struct {
    covey_batch work;
    peer_link *link;
    uint32_t index;
    uint64_t epoch;
} lane_probe;

static void lane_rise(peer_link *link, link_lane *lane)
{
    lane->state = LANE_UP;
    lane->silent_since = 0;
    link_changed(link);
    lane->has_worked = link->worked = true;
}

/* On any thread, without the lock. */
static void on_probe_done(covey_batch *work, covey_status status)
{
    lane_probe *probe = CONTAINER_OF(work, lane_probe, work);
    peer_link *link = probe->link;
    link_lane *lane = &link->lanes[probe->index];
    covey_transport *transport = link->remote->transport;
    transport_lock(transport);
    if (lane->epoch == probe->epoch && lane->state == LANE_PROBING) {
        if (status == COVEY_OK)
            lane_rise(link, lane);
        else
            lane_break(link, (int)probe->index, error_for(status));
    }
    peer_unhold(link->remote);
    transport_unlock(transport);
    free(probe);
}

static void lane_send_probe(peer_link *link, uint32_t index)
{
    assert_on_setup(link->remote->transport);
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    lane_probe *probe = malloc(sizeof *probe);
    if (!probe) {
        lane_fail(link, index, fail_no_memory());
        return;
    }
    *probe =
        (lane_probe){{.size = sizeof probe->work, .done = on_probe_done}, link, index, lane->epoch};
    lane->state = LANE_PROBING;
    lane->silent_since = clock_now();
    link_changed(link);
    peer_hold(link->remote);
    transport_unlock(transport);
    covey_status status = link->table->probe(link->object, lane->object, &probe->work);
    if (status != COVEY_PENDING)
        on_probe_done(&probe->work, status);
    transport_lock(transport);
}

/* ---- Connecting ---- */

static void lane_check_connected(peer_link *link, uint32_t index)
{
    link_lane *lane = &link->lanes[index];
    if (lane->state != LANE_OPENING || !lane->connected || !lane->peer_connected)
        return;
    if (link->table->probe)
        lane_send_probe(link, index);
    else
        lane_rise(link, lane);
}

static void lane_on_connected(peer_link *link, uint32_t index, covey_status status)
{
    link_lane *lane = &link->lanes[index];
    lane->connected = status == COVEY_OK;
    if (!lane->connected) {
        lane_fail(link, index, status);
        return;
    }
    lane_send_state(link, index, true, NULL);
    lane_check_connected(link, index);
}

/*
 * On RoCE, connecting asks the network for the peer's MAC address, and waits a second for each one
 * that does not answer. The setup thread must not: drops and other peers' lanes would wait too.
 */
typedef struct {
    work_item work;
    peer_link *link;
    uint32_t index;
    covey_parcel offer;
    kept_error result;
} slow_connect;

static void connect_end(work_item *work)
{
    slow_connect *job = CONTAINER_OF(work, slow_connect, work);
    peer_link *link = job->link;
    link_lane *lane = &link->lanes[job->index];
    covey_transport *transport = link->remote->transport;
    transport_lock(transport);
    lane->connecting = false;
    /* The peer may have closed the lane meanwhile, and even opened it again. */
    uint64_t latest = MAX(lane->epoch, lane->peer_epoch);
    if (lane->state == LANE_BROKEN)
        lane_close_end(link, job->index, latest + latest % 2);
    else
        lane_on_connected(link, job->index, kept_raise(&job->result));
    peer_unhold(link->remote);
    transport_unlock(transport);
    kept_clear(&job->result);
    free(job);
}

static void connect_run(work_item *work)
{
    slow_connect *job = CONTAINER_OF(work, slow_connect, work);
    const link_lane *lane = &job->link->lanes[job->index];
    if (lane->state != LANE_BROKEN)
        kept_catch(&job->result, job->link->table->lane_connect(lane->object, &job->offer));
    parcel_clear(&job->offer);
    work_post(&job->link->remote->transport->setup, work, connect_end);
}

static covey_status connect_post(peer_link *link, uint32_t index, const covey_parcel *offer)
{
    covey_transport *transport = link->remote->transport;
    COVEY_TRY(work_ensure(&transport->connectors));
    slow_connect *job = malloc(sizeof *job);
    if (!job)
        return fail_no_memory();
    *job = (slow_connect){.link = link, .index = index};
    covey_status status = covey_parcel_add(&job->offer, offer->bytes, offer->length);
    for (size_t i = 0; i < offer->fd_count && status == COVEY_OK; i++)
        status = covey_parcel_add_fd(&job->offer, offer->fds[i]);
    if (status != COVEY_OK) {
        parcel_clear(&job->offer);
        free(job);
        return status;
    }
    link->lanes[index].connecting = true;
    link->lanes[index].silent_since = clock_now();
    peer_hold(link->remote);
    work_post(&transport->connectors, &job->work, connect_run);
    return COVEY_PENDING;
}

static void lane_accept(peer_link *link, uint32_t index, const covey_parcel *offer)
{
    covey_transport *transport = link->remote->transport;
    covey_status status = COVEY_OK;
    if (link->table->lane_connect && link->table->flags & COVEY_BACKEND_SLOW_SETUP) {
        status = connect_post(link, index, offer);
    } else if (link->table->lane_connect) {
        transport_unlock(transport);
        status = link->table->lane_connect(link->lanes[index].object, offer);
        transport_lock(transport);
    }
    if (status != COVEY_PENDING)
        lane_on_connected(link, index, status);
}

/* ---- The peer's messages ---- */

static void lane_note_peer_epoch(peer_link *link, link_lane *lane, uint64_t epoch)
{
    bool awaited = lane->peer_epoch < lane->awaited_epoch;
    lane->peer_epoch = MAX(lane->peer_epoch, epoch);
    if (awaited && lane->peer_epoch >= lane->awaited_epoch && --link->remote->awaited_lanes == 0)
        links_changed(link->remote);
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
        lane_close_end(link, message->index, message->epoch);
}

void link_on_lane(inbound *in)
{
    const Wire__TransportLane *message = in->message->lane;
    peer_link *link = link_named(in->from, message->backend);
    if (!link || !link->lanes || !link_has_lanes(link) || message->index >= link->limits.lanes)
        return;
    link_lane *lane = &link->lanes[message->index];
    lane_note_peer_epoch(link, lane, message->epoch);
    if (message->epoch % 2 == 0) {
        lane_on_peer_closed(link, message);
    } else if (message->epoch > lane->epoch) {
        lane_close_end(link, message->index, message->epoch);
        if (!lane->connecting)
            lane_offer(link, message->index, message->epoch);
    }
    link_changed(link);
    if (message->epoch != lane->epoch || lane->state != LANE_OPENING)
        return;
    covey_parcel offer = {message->offer.data, message->offer.len, in->parcel.fds,
                          in->parcel.fd_count};
    if (message->ready) {
        lane->peer_connected = true;
        lane_check_connected(link, message->index);
    } else if (!lane->connected && !lane->connecting) {
        lane_accept(link, message->index, &offer);
    }
}

/* ---- Whole links, on the setup thread ---- */

void link_cut(peer_link *link)
{
    for (uint32_t i = 0; link->lanes && i < link->limits.lanes; i++) {
        if (!link->lanes[i].opened)
            continue;
        link->lanes[i].deliberate = true;
        lane_close_end(link, i, link->lanes[i].epoch + 1);
    }
}

static void link_abort(peer_link *link)
{
    covey_transport *transport = link->remote->transport;
    for (uint32_t i = 0; i < link->limits.lanes; i++)
        lane_quiesce(link, &link->lanes[i]);
    transport_unlock(transport);
    link->table->link_abort(link->object);
    transport_lock(transport);
    link->aborted = true;
}

void links_cut(peer *remote)
{
    for (int i = 0; i < MOST_BACKENDS; i++) {
        peer_link *link = remote->links[i];
        if (!link || !link->lanes)
            continue;
        link_cut(link);
        if (!link_has_lanes(link) && link->table->link_abort && !link->aborted)
            link_abort(link);
        if (loop_timer_stop(remote->transport->loop, &link->timer))
            peer_unhold(remote);
    }
}

void lanes_update(peer_link *link)
{
    for (uint32_t i = 0; link->lanes && i < link->limits.lanes; i++) {
        link_lane *lane = &link->lanes[i];
        if (lane->state == LANE_BROKEN)
            lane_close_end(link, i, lane->epoch + 1);
        if (lane->state == LANE_WANTED && !peer_is_lost(link->remote))
            lane_offer(link, i, lane->epoch + 1);
        if (lane->state == LANE_UNPROVED)
            lane_send_probe(link, i);
    }
}

/* ---- From any thread ---- */

/*
 * What broke one lane may have cut others, and a batch would wait out the NIC's retries on each of
 * them in turn. So the idle ones must prove themselves again.
 */
static void lanes_doubt(peer_link *link)
{
    for (link_lane *lane = link->lanes; lane < link->lanes + link->limits.lanes; lane++)
        if (lane->state == LANE_UP && !lane->batches)
            lane->state = LANE_UNPROVED;
}

void lane_break(peer_link *link, int index, const char *fault)
{
    assert_locked(&link->remote->transport->lock);
    link_lane *lane = &link->lanes[index];
    if (!link_has_lanes(link) || lane->state < LANE_OPENING || lane->state > LANE_UP)
        return;
    if (fault && lane->state == LANE_UP && link->table->probe)
        lanes_doubt(link);
    lane->state = LANE_BROKEN;
    lane_record_close(link, lane, fault);
    link_post_update(link);
}

void link_rest(peer_link *link)
{
    if (!link->table->probe || link_rests(link))
        return;
    unsigned rests = link->rests++;
    link->rests_until = clock_after(FIRST_LINK_REST << MIN(rests, MOST_LINK_DOUBLINGS));
}

bool link_rests(const peer_link *link)
{
    return link->rests_until && link->rests_until > clock_now();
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

void lane_await_peer(peer_link *link, link_lane *lane, uint64_t epoch)
{
    bool awaited = lane->peer_epoch < lane->awaited_epoch;
    lane->awaited_epoch = MAX(lane->awaited_epoch, epoch + 1);
    if (!awaited && lane->peer_epoch < lane->awaited_epoch && link->remote->awaited_lanes++ == 0)
        links_changed(link->remote);
}

bool link_set_fast(peer_link *link, bool fast)
{
    assert_locked(&link->remote->transport->lock);
    if (link->fast == fast)
        return false;
    link->fast = fast;
    if (!fast)
        link->remote->transport->backends->link_recall(link);
    return !fast;
}

covey_status lanes_fail(const peer_link *link, const char *what)
{
    bool has_other = link->peer_fault.status != COVEY_OK;
    return fail(COVEY_IO, "%s; the last said: %s%s%s", what, kept_text(&link->last_fault),
                has_other ? "; at the peer: " : "", has_other ? kept_text(&link->peer_fault) : "");
}
