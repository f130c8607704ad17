#include "rdma/link/link.h"

#include <stdlib.h>
#include <string.h>

void link_changed(peer_link *link)
{
    step_schedule(link->remote->transport, &link->pump);
    /* Paths that are being chosen wait on the connection. */
    if (!link->worked || link->table->probe)
        dependency_changed(link->remote->transport, &link->remote->dependency);
}

static void on_wake(loop_timer *timer)
{
    peer_link *link = CONTAINER_OF(timer, peer_link, timer);
    peer *remote = link->remote;
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    link->wake_at = 0;
    link_changed(link);
    peer_unhold(remote);
    transport_unlock(transport);
}

void link_wake_at(peer_link *link, int64_t when)
{
    event_loop *loop = link->remote->transport->loop;
    if (link->wake_at && link->wake_at <= when)
        return;
    if (!loop_timer_stop(loop, &link->timer))
        peer_hold(link->remote);
    link->wake_at = when;
    loop_timer_start(loop, &link->timer, when);
}

peer_link *link_named(peer *remote, const char *name)
{
    int backend = backend_find(remote->transport, name);
    return backend == NO_BACKEND ? NULL : remote->links[backend];
}

/* ---- Greetings, on the setup thread ---- */

static void greeting_send(peer *remote, const char *name, const kept_error *refusal,
                          const covey_parcel *parcel)
{
    Wire__TransportGreeting greeting = WIRE__TRANSPORT_GREETING__INIT;
    greeting.backend = (char *)name;
    greeting.status = refusal->status;
    covey_parcel copy = {0};
    if (refusal->status != COVEY_OK) {
        greeting.why = (char *)kept_text(refusal);
    } else {
        greeting.parcel = (ProtobufCBinaryData){parcel->length, (uint8_t *)parcel->bytes};
        for (size_t i = 0; i < parcel->fd_count; i++)
            if (covey_parcel_add_fd(&copy, parcel->fds[i]) != COVEY_OK)
                peer_lose(remote, COVEY_NO_MEMORY);
    }
    peer_send(remote, WIRE_MESSAGE(GREETING, greeting, &greeting), &copy);
    parcel_clear(&copy);
}

static void link_refuse(peer_link *link, const kept_error *why)
{
    kept_set(&link->refusal, why->status, "%s", kept_text(why));
    link->state = LINK_REFUSED;
    link_changed(link);
}

static void link_greet(peer_link *link)
{
    assert_on_setup(link->remote->transport);
    if (link->greeted)
        return;
    link->greeted = true;
    covey_transport *transport = link->remote->transport;
    backend_slot *slot = &transport->backends->slots[link->backend];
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
    void *state = link->remote->transport->backends->slots[link->backend].state;
    if (link->table->link_open)
        COVEY_TRY(link->table->link_open(state, &link->view.pair, greeting, limits, &link->object));
    link->opened = true;
    uint32_t most = link->table->lane_costs ? COVEY_BACKEND_COSTED_LANES : COVEY_BACKEND_LANES;
    if (!limits->lanes || limits->lanes > most || !limits->depth ||
        limits->batch_bytes < sizeof(uint64_t) || !limits->batch_pieces || !limits->batch_rows)
        return fail(COVEY_INVALID, "its link's limits are out of range");
    *lanes = calloc(limits->lanes, sizeof **lanes);
    if (!*lanes)
        return fail_no_memory();
    for (uint32_t i = 0; i < limits->lanes && !link_has_lanes(link); i++)
        (*lanes)[i].state = LANE_UP;
    return COVEY_OK;
}

static void link_finish_greeting(peer_link *link, const covey_parcel *greeting)
{
    covey_transport *transport = link->remote->transport;
    kept_error refusal = {0};
    link_lane *lanes = NULL;
    transport_unlock(transport);
    kept_catch(&refusal, link_open(link, greeting, &lanes));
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
    kept_clear(&refusal);
}

void link_on_greeting(inbound *in)
{
    const Wire__TransportGreeting *greeting = in->message->greeting;
    covey_transport *transport = in->from->transport;
    const char *name = greeting->backend, *only = transport->only_backend;
    int backend = backend_find(transport, name);
    peer_link *link = link_named(in->from, name);
    kept_error refusal = {0};
    if (greeting->status != COVEY_OK) {
        kept_set(&refusal, greeting->status, "at the peer: %s", greeting->why);
        if (link)
            link_refuse(link, &refusal);
    } else if (backend == NO_BACKEND) {
        kept_set(&refusal, COVEY_UNAVAILABLE, "it has no such backend");
    } else if (!link && only && strcmp(only, name) != 0) {
        kept_set(&refusal, COVEY_UNAVAILABLE, "its transport is set to use only %s", only);
    } else {
        kept_catch(&refusal, link_get(in->from, backend, &link));
    }
    if (link && refusal.status == COVEY_OK) {
        /* Repeat a refusal: the peer ignored the first one if it had no link yet. */
        if (link->greeted && link->state == LINK_REFUSED)
            greeting_send(in->from, name, &link->refusal, NULL);
        link_greet(link);
        covey_parcel parcel = {greeting->parcel.data, greeting->parcel.len, in->parcel.fds,
                               in->parcel.fd_count};
        if (link->state == LINK_GREETING)
            link_finish_greeting(link, &parcel);
    } else if (greeting->status == COVEY_OK) {
        greeting_send(in->from, name, &refusal, NULL);
    }
    kept_clear(&refusal);
}

static void update_on_setup(work_item *work)
{
    peer_link *link = CONTAINER_OF(work, peer_link, update);
    peer *remote = link->remote;
    covey_transport *transport = remote->transport;
    transport_lock(transport);
    link->update_due = false;
    if (!peer_is_lost(remote))
        link_greet(link);
    lanes_update(link);
    peer_unhold(remote);
    transport_unlock(transport);
}

/* ---- From any thread ---- */

void link_post_update(peer_link *link)
{
    if (link->update_due)
        return;
    link->update_due = true;
    peer_hold(link->remote);
    work_post(&link->remote->transport->setup, &link->update, update_on_setup);
}

covey_status link_get(peer *remote, int backend, peer_link **found)
{
    assert_locked(&remote->transport->lock);
    if (!remote->links[backend]) {
        peer_link *link = malloc(sizeof *link);
        if (!link)
            return fail_no_memory();
        *link = (peer_link){.view = {remote->pair, remote},
                            .remote = remote,
                            .backend = backend,
                            .timer.fire = on_wake,
                            .table = backend_table(remote->transport, backend)};
        step_init(&link->pump, remote->transport->backends->link_pump);
        list_init(&link->small);
        list_init(&link->bulk);
        list_init(&link->failed);
        list_init(&link->wanted);
        remote->links[backend] = link;
        link_post_update(link);
    }
    *found = remote->links[backend];
    return COVEY_OK;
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
        kept_clear(&link->refusal);
        kept_clear(&link->last_fault);
        kept_clear(&link->peer_fault);
        free(link->lanes);
        free(link);
    }
}
