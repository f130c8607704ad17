/*
 * Heartbeats come from the loop, so they never need a free worker. The time by which a beat is late
 * does not count against the peer, since what stalled this process may have stalled that one too.
 *
 * After a cut, TCP may wait as long again before it retransmits. So a silent peer on another host
 * is also dialed afresh, and a finished handshake counts as a sign of life.
 */
#include "net/liveness.h"

#include "base/clock.h"
#include "net/connection.h"
#include "net/remote.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LOCAL_BEATS_PER_LEASE 4
#define REMOTE_BEATS_PER_LEASE 20

/* A link that stays silent while new ones work is dead all the same. */
#define LEASES_BY_PROOF 3

/* With one part in so many of its lease left, a link is faint. */
#define FAINT_SHARE 5

static void link_end(net_peer *other, const char *cause, bool silent)
{
    network *net = other->net;
    char address[ADDRESS_TEXT_BYTES];
    if (other->connection.owner) {
        net_peer_unlink(other);
        net->events.child_unlinked(other, silent);
    } else {
        (void)fail(COVEY_PEER_LOST, "lost the process at %s: %s",
                   address_format(&other->connection.address, address), cause);
        net_peer_lose(other, covey_error());
    }
}

static void on_broken(void *arg, net_link *link, const char *cause)
{
    (void)link;
    link_end(arg, cause, false);
}

static void on_frame(void *arg, net_link *link, const frame *content)
{
    (void)link;
    net_peer *from = arg;
    network *net = from->net;
    if (content->header.kind == FRAME_CAST || content->header.kind == FRAME_REPORT)
        net->events.received(net->events.arg, from, content);
    else
        remote_received(from, content);
}

static void on_proof(void *arg, conn_stream *connected, covey_status status)
{
    int fd = connected ? conn_stream_detach(connected) : -1;
    net_peer *other = arg;
    other->connection.dial = NULL;
    if (status != COVEY_OK)
        return;
    close(fd);
    other->connection.proven = clock_now();
}

static bool is_local(const net_peer *other)
{
    return memcmp(other->connection.address.host, other->net->address.host,
                  sizeof other->connection.address.host) == 0;
}

static void proof_seek(net_peer *other)
{
    network *net = other->net;
    connect_options options = {net->loop, &net->secret, PURPOSE_ACTORS, on_proof, other};
    if (!other->connection.dial)
        (void)dial_start(&options, dial_target_tcp(&other->connection.address),
                         clock_after(other->connection.beat - other->connection.beat / 8),
                         &other->connection.dial);
}

bool liveness_was_faint(const net_peer *other)
{
    covey_duration lease = other->net->runtime->lease;
    int64_t now = clock_now();
    return other->connection.link &&
           (now - other->connection.beaten > lease - lease / FAINT_SHARE ||
            (other->connection.faint && now - other->connection.faint < LEASES_BY_PROOF * lease));
}

static void on_beat(loop_timer *timer)
{
    net_peer *other = CONTAINER_OF(timer, net_peer, connection.timer);
    covey_duration lease = other->net->runtime->lease;
    int64_t now = clock_now(), heard = link_last_heard(other->connection.link);
    int64_t proven = now - heard < (LEASES_BY_PROOF - 1) * lease ? other->connection.proven : 0;
    int64_t alive = heard > proven ? heard : proven;
    int64_t due = timer->node.key > alive ? timer->node.key : alive;
    other->connection.excused = (alive > other->connection.beaten ? 0 : other->connection.excused) +
                                (now > due ? now - due : 0);
    int64_t expiry = alive + lease + other->connection.excused;
    if (now >= expiry) {
        char cause[64];
        (void)snprintf(cause, sizeof cause, "it was silent for %.3g s (COVEY_LEASE)",
                       clock_seconds(lease));
        link_discard_output(
            other->connection.link); /* or it might arrive after what is sent another way */
        link_end(other, cause, true);
        return;
    }
    if (expiry - now < lease / FAINT_SHARE ||
        now - other->connection.beaten > lease - lease / FAINT_SHARE)
        other->connection.faint = now;
    other->connection.beaten = now;
    if (expiry - now < lease / 2 && !is_local(other))
        proof_seek(other);
    net_peer_send(other, &(frame){.header.kind = FRAME_HEARTBEAT}, ORDER_NONE, false);
    /* On a grid that the host's processes share, so that one wake serves all of a process's links.
     */
    int64_t next = (now / other->connection.beat + 1) * other->connection.beat;
    loop_timer_start(other->net->loop, timer, next < expiry ? next : expiry);
}

void liveness_begin(net_peer *other, net_link *link, covey_duration its_lease)
{
    static const link_events events = {on_frame, on_broken};
    covey_duration lease = other->net->runtime->lease;
    if (its_lease >= COVEY_MILLISECONDS(100) && its_lease < lease)
        lease = its_lease;
    link_rebind(link, &events, other);
    net_peer_link(other, link);
    other->connection.beat =
        lease / (is_local(other) ? LOCAL_BEATS_PER_LEASE : REMOTE_BEATS_PER_LEASE);
    other->connection.beaten = clock_now();
    other->connection.excused = 0;
    other->connection.timer.fire = on_beat;
    loop_timer_start(other->net->loop, &other->connection.timer,
                     clock_after(other->connection.beat));
}
