#include "rdma/core/link.h"

#include "base/clock.h"
#include "base/log.h"
#include "rdma/core/backends.h"
#include "rdma/core/batch.h"
#include "rdma/core/parcel.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_REST COVEY_MILLISECONDS(50)
#define MOST_REST_DOUBLINGS 9
#define FAULTS_BEFORE_GIVING_UP 3

static void link_changed(peer_link *link)
{
    step_schedule(link->remote->transport, &link->pump);
    if (!link->worked)
        anchor_changed(link->remote->transport, &link->remote->anchor);
}

/* ---- Lanes, on the setup thread ---- */

static void lane_tell(peer_link *link, uint32_t index, bool ready, const covey_parcel *offer)
{
    const link_lane *lane = &link->lanes[index];
    Wire__TransportLane news = WIRE__TRANSPORT_LANE__INIT;
    news.backend = (char *)link->table->name;
    news.index = index;
    news.epoch = lane->epoch;
    news.ready = ready;
    if (offer)
        news.offer = (ProtobufCBinaryData){offer->length, (uint8_t *)offer->bytes};
    if (lane->epoch % 2 == 0) {
        news.deliberate = lane->deliberate;
        news.fault = lane->deliberate ? "" : (char *)failure_text(&link->last_fault);
    }
    if (!peer_is_lost(link->remote))
        peer_send(link->remote, WIRE_MESSAGE(LANE, lane, &news), (covey_parcel *)offer);
}

static void lane_blame(peer_link *link, link_lane *lane, const char *fault)
{
    lane->deliberate = !fault;
    if (!fault)
        return;
    unsigned doublings = lane->faults < MOST_REST_DOUBLINGS ? lane->faults : MOST_REST_DOUBLINGS;
    lane->faults++;
    lane->rest_until = clock_after(FIRST_REST << doublings);
    failure_clear(&link->last_fault);
    failure_set(&link->last_fault, COVEY_IO, "%s", fault);
    log_write(COVEY_LOG_INFO, "%s lane %td to %s failed: %s", link->table->name, lane - link->lanes,
              link->remote->name, fault);
}

/* Closes this end, and moves to `epoch`. */
static void lane_shut(peer_link *link, uint32_t index, uint64_t epoch)
{
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    if (lane->opened) {
        lane->state = LANE_BROKEN;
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
        lane_tell(link, index, false, NULL);
    link_changed(link);
}

static void lane_give_up(peer_link *link, uint32_t index, failure *fault)
{
    lane_blame(link, &link->lanes[index], failure_text(fault));
    failure_clear(fault);
    lane_shut(link, index, link->lanes[index].epoch + 1);
}

static bool lane_offer(peer_link *link, uint32_t index, uint64_t epoch)
{
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    lane->state = LANE_OPENING;
    lane->epoch = epoch;
    link->lanes_opened++;
    covey_parcel offer = {0};
    failure fault = {0};
    void *object = NULL;
    transport_unlock(transport);
    failure_catch(&fault, link->table->lane_open(link->object, index, &offer, &object));
    transport_lock(transport);
    lane->object = object;
    lane->opened = fault.status == COVEY_OK;
    if (lane->opened)
        lane_tell(link, index, false, &offer);
    else
        lane_give_up(link, index, &fault);
    parcel_clear(&offer);
    return lane->opened;
}

static void lane_accept(peer_link *link, uint32_t index, const covey_parcel *offer)
{
    covey_transport *transport = link->remote->transport;
    link_lane *lane = &link->lanes[index];
    failure fault = {0};
    transport_unlock(transport);
    if (link->table->lane_connect)
        failure_catch(&fault, link->table->lane_connect(lane->object, offer));
    transport_lock(transport);
    lane->connected = fault.status == COVEY_OK;
    if (lane->connected)
        lane_tell(link, index, true, NULL);
    else
        lane_give_up(link, index, &fault);
}

static void lane_hear_closed(peer_link *link, const Wire__TransportLane *news)
{
    link_lane *lane = &link->lanes[news->index];
    bool is_news = news->epoch > lane->epoch;
    if (news->deliberate) {
        /* This end may have taken the peer's close for a fault. */
        lane->faults = 0;
        lane->rest_until = 0;
        lane->deliberate = true;
    } else if (is_news && lane->state != LANE_BROKEN) {
        lane_blame(link, lane, news->fault);
    }
    if (is_news)
        lane_shut(link, news->index, news->epoch);
}

static peer_link *link_named(peer *remote, const char *name)
{
    int backend = backend_find(remote->transport, name);
    return backend == NO_BACKEND ? NULL : remote->links[backend];
}

void link_on_lane(inbound *in)
{
    const Wire__TransportLane *news = in->message->lane;
    peer_link *link = link_named(in->from, news->backend);
    if (!link || !link->lanes || !link_has_lanes(link) || news->index >= link->limits.lanes)
        return;
    link_lane *lane = &link->lanes[news->index];
    if (news->epoch > lane->peer_epoch)
        lane->peer_epoch = news->epoch;
    if (news->epoch % 2 == 0) {
        lane_hear_closed(link, news);
    } else if (news->epoch > lane->epoch) {
        lane_shut(link, news->index, news->epoch);
        (void)lane_offer(link, news->index, news->epoch);
    }
    link_changed(link);
    if (news->epoch != lane->epoch || lane->state != LANE_OPENING)
        return;
    covey_parcel offer = {news->offer.data, news->offer.len, in->parcel.fds, in->parcel.fd_count};
    if (!news->ready && !lane->connected) {
        lane_accept(link, news->index, &offer);
    } else if (news->ready && lane->connected) {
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
        lane_shut(link, i, link->lanes[i].epoch + 1);
    }
}

void links_cut(peer *remote)
{
    for (int i = 0; i < MOST_BACKENDS; i++)
        if (remote->links[i])
            link_cut(remote->links[i]);
}

/* ---- Greetings, on the setup thread ---- */

static void greeting_send(peer *remote, const char *name, const failure *refusal,
                          const covey_parcel *parcel)
{
    Wire__TransportGreeting greeting = WIRE__TRANSPORT_GREETING__INIT;
    greeting.backend = (char *)name;
    greeting.status = refusal->status;
    covey_parcel copy = {0};
    if (refusal->status != COVEY_OK) {
        greeting.why = (char *)failure_text(refusal);
    } else {
        greeting.parcel = (ProtobufCBinaryData){parcel->length, (uint8_t *)parcel->bytes};
        for (size_t i = 0; i < parcel->fd_count; i++)
            if (covey_parcel_add_fd(&copy, parcel->fds[i]) != COVEY_OK)
                peer_lose(remote, COVEY_NO_MEMORY);
    }
    if (!peer_is_lost(remote))
        peer_send(remote, WIRE_MESSAGE(GREETING, greeting, &greeting), &copy);
    parcel_clear(&copy);
}

static void link_refuse(peer_link *link, const failure *why)
{
    failure_set(&link->refusal, why->status, "%s", failure_text(why));
    link->state = LINK_REFUSED;
    link_changed(link);
}

static void link_greet(peer_link *link)
{
    if (link->greeted)
        return;
    link->greeted = true;
    covey_transport *transport = link->remote->transport;
    backend_slot *slot = &transport->backends[link->backend];
    transport_unlock(transport);
    (void)backend_open(slot);
    transport_lock(transport);
    greeting_send(link->remote, link->table->name, &slot->refusal, &slot->greeting);
    if (slot->refusal.status != COVEY_OK)
        link_refuse(link, &slot->refusal);
}

/* Without the lock. */
static covey_status link_open(peer_link *link, const covey_parcel *greeting, link_lane **lanes)
{
    covey_link_limits *limits = &link->limits;
    *limits = (covey_link_limits){sizeof *limits, 1, 4, 1 << 20, 256, UINT64_MAX};
    void *state = link->remote->transport->backends[link->backend].state;
    if (link->table->link_open)
        COVEY_TRY(link->table->link_open(state, &link->pair, greeting, limits, &link->object));
    link->opened = true;
    if (!limits->lanes || limits->lanes > COVEY_BACKEND_LANES || !limits->depth ||
        limits->batch_bytes < sizeof(uint64_t) || !limits->batch_pieces || !limits->batch_rows)
        return fail(COVEY_INVALID, "its link's limits are out of range");
    *lanes = calloc(limits->lanes, sizeof **lanes);
    if (!*lanes)
        return fail_no_memory();
    for (uint32_t i = 0; i < limits->lanes && !link_has_lanes(link); i++)
        (*lanes)[i].state = LANE_UP;
    return COVEY_OK;
}

static void link_meet(peer_link *link, const covey_parcel *greeting)
{
    covey_transport *transport = link->remote->transport;
    failure refusal = {0};
    link_lane *lanes = NULL;
    transport_unlock(transport);
    failure_catch(&refusal, link_open(link, greeting, &lanes));
    transport_lock(transport);
    link->lanes = lanes;
    if (refusal.status == COVEY_OK) {
        link->state = LINK_OPEN;
        link_changed(link);
        link->worked = !link_has_lanes(link);
    } else {
        greeting_send(link->remote, link->table->name, &refusal, NULL);
        link_refuse(link, &refusal);
    }
    failure_clear(&refusal);
}

void link_on_greeting(inbound *in)
{
    const Wire__TransportGreeting *greeting = in->message->greeting;
    covey_transport *transport = in->from->transport;
    const char *name = greeting->backend, *only = transport->only_backend;
    int backend = backend_find(transport, name);
    peer_link *link = link_named(in->from, name);
    failure refusal = {0};
    if (greeting->status != COVEY_OK) {
        failure_set(&refusal, greeting->status, "at the peer: %s", greeting->why);
        if (link)
            link_refuse(link, &refusal);
    } else if (backend == NO_BACKEND) {
        failure_set(&refusal, COVEY_UNAVAILABLE, "it has no such backend");
    } else if (!link && only && strcmp(only, name) != 0) {
        failure_set(&refusal, COVEY_UNAVAILABLE, "its transport is set to use only %s", only);
    } else {
        failure_catch(&refusal, link_get(in->from, backend, &link));
    }
    if (link && refusal.status == COVEY_OK) {
        link_greet(link);
        covey_parcel parcel = {greeting->parcel.data, greeting->parcel.len, in->parcel.fds,
                               in->parcel.fd_count};
        if (link->state == LINK_GREETING)
            link_meet(link, &parcel);
    } else if (greeting->status == COVEY_OK) {
        greeting_send(in->from, name, &refusal, NULL);
    }
    failure_clear(&refusal);
}

static void tend_on_setup(job *work)
{
    peer_link *link = CONTAINER_OF(work, peer_link, tending);
    peer *remote = link->remote;
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    link->tending_due = false;
    if (!peer_is_lost(remote))
        link_greet(link);
    for (uint32_t i = 0; link->lanes && i < link->limits.lanes; i++) {
        link_lane *lane = &link->lanes[i];
        if (lane->state == LANE_BROKEN)
            lane_shut(link, i, lane->epoch + 1);
        if (lane->state == LANE_WANTED && !peer_is_lost(remote))
            (void)lane_offer(link, i, lane->epoch + 1);
    }
    peer_unhold(remote);
    transport_unlock(transport);
}

/* ---- From any thread ---- */

static void link_tend(peer_link *link)
{
    if (link->tending_due)
        return;
    link->tending_due = true;
    peer_hold(link->remote);
    work_post(&link->remote->transport->setup, &link->tending, tend_on_setup);
}

covey_status link_get(peer *remote, int backend, peer_link **found)
{
    if (!remote->links[backend]) {
        peer_link *link = malloc(sizeof *link);
        if (!link)
            return fail_no_memory();
        *link = (peer_link){.pair = remote->pair,
                            .remote = remote,
                            .backend = backend,
                            .table = backend_table(remote->transport, backend)};
        step_init(&link->pump, link_pump);
        list_init(&link->small);
        list_init(&link->bulk);
        list_init(&link->failed);
        list_init(&link->wanted);
        remote->links[backend] = link;
        link_tend(link);
    }
    *found = remote->links[backend];
    return COVEY_OK;
}

void lane_break(peer_link *link, int index, const char *fault)
{
    link_lane *lane = &link->lanes[index];
    if (!link_has_lanes(link) || (lane->state != LANE_OPENING && lane->state != LANE_UP))
        return;
    lane->state = LANE_BROKEN;
    lane_blame(link, lane, fault);
    link_tend(link);
}

void covey_lane_failed(const covey_pair *pair, uint32_t index, const char *why)
{
    peer_link *link = CONTAINER_OF(pair, peer_link, pair);
    covey_transport *transport = link->remote->transport;
    transport_lock(transport);
    if (link->lanes && index < link->limits.lanes)
        lane_break(link, (int)index, why ? why : "no reason was given");
    transport_unlock(transport);
}

typedef enum {
    AMONG_BEST,
    AMONG_RESTED,
    AMONG_UP,
    AMONG_HOPEFUL,
    AMONG_NONE,
} lane_tier;

static bool lane_is_among(const link_lane *lane, lane_tier tier, bool best, int64_t now)
{
    bool rested = !lane->faults || lane->rest_until <= now;
    switch (tier) {
    case AMONG_BEST:
        return rested && best;
    case AMONG_RESTED:
        return rested;
    case AMONG_UP:
        return lane->state == LANE_UP;
    default:
        return lane->faults < FAULTS_BEFORE_GIVING_UP || lane->state == LANE_WANTED ||
               lane->state == LANE_OPENING;
    }
}

covey_status lane_choose(peer_link *link, uint64_t best_lanes, uint32_t depth, int *index)
{
    int64_t now = link->last_fault.status == COVEY_OK ? 0 : clock_now();
    for (lane_tier tier = AMONG_BEST; tier < AMONG_NONE; tier++) {
        bool any = false;
        link_lane *chosen = NULL;
        for (uint32_t i = 0; i < link->limits.lanes; i++) {
            link_lane *lane = &link->lanes[i];
            if (!lane_is_among(lane, tier, best_lanes >> i & 1, now))
                continue;
            any = true;
            if (lane->state == LANE_CLOSED) {
                lane->state = LANE_WANTED;
                link_tend(link);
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
    return fail(COVEY_IO, "every lane keeps failing; the last said: %s",
                failure_text(&link->last_fault));
}

covey_status link_ready(peer_link *link, uint64_t best_lanes)
{
    if (link->state != LINK_OPEN)
        return link->state == LINK_GREETING ? COVEY_PENDING : failure_raise(&link->refusal);
    int lane;
    return link->worked ? COVEY_OK : lane_choose(link, best_lanes, UINT32_MAX, &lane);
}

void links_free(peer *remote)
{
    for (int i = 0; i < MOST_BACKENDS; i++) {
        transport_lock(remote->transport);
        peer_link *link = remote->links[i];
        remote->links[i] = NULL;
        transport_unlock(remote->transport);
        if (!link)
            continue;
        if (link->opened && link->table->link_close)
            link->table->link_close(link->object);
        failure_clear(&link->refusal);
        failure_clear(&link->last_fault);
        free(link->lanes);
        free(link);
    }
}

peer *peer_of_pair(const covey_pair *pair)
{
    return CONTAINER_OF(pair, peer_link, pair)->remote;
}
