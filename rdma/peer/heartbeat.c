/*
 * Silence is counted in ticks of this process, so that its own pauses do not count against a peer.
 *
 * After a network cut, TCP may wait as long again before it retransmits. A new connection does not,
 * so the end that dialed probes with one. A cut starts at most 3 ticks into the silence; if it is
 * shorter than the lease, a probe gets through by tick 14.
 *
 * The kernel reports the death of a peer on this host, so that one is asked only while something
 * here is waiting.
 */
#include "rdma/peer/heartbeat.h"

#include "base/clock.h"
#include "rdma/peer/dial.h"

#include <unistd.h>

#define TICKS_PER_LEASE 10
#define PING_TICK 3
#define PROBE_TICK 6
#define LAST_TICK 15

static void on_probed(void *arg, conn_stream *connected, covey_status status)
{
    int socket = connected ? conn_stream_detach(connected) : -1;
    peer *remote = arg;
    remote->probe = NULL;
    if (status != COVEY_OK)
        return;
    (void)hello_send(remote->transport, socket, remote->pair.peer, 0, true);
    close(socket);
    remote->silent_ticks = 0;
}

static void peer_tick(peer *remote)
{
    covey_transport *transport = remote->transport;
    if (!frames_empty(&remote->out))
        step_schedule(transport, &remote->flush);
    if (remote->pair.same_host && list_empty(&transport->operations)) {
        remote->silent_ticks = 0;
        return;
    }
    unsigned ticks = ++remote->silent_ticks;
    if (ticks >= LAST_TICK) {
        peer_lose(remote, fail(COVEY_PEER_LOST, "it has been silent for over %g s (COVEY_LEASE)",
                               clock_seconds(transport->lease)));
    } else if (ticks == PING_TICK) {
        peer_send(remote, WIRE_MESSAGE(PING, ping, true), NULL);
    } else if (ticks >= PROBE_TICK && remote->pair.first && !remote->pair.same_host) {
        dial_cancel(remote->probe);
        remote->probe = NULL;
        (void)dial_again(remote, on_probed, remote, &remote->probe);
    }
}

static void on_tick(loop_timer *timer)
{
    covey_transport *transport = CONTAINER_OF(timer, peer_table, heartbeat)->transport;
    transport_lock(transport);
    MAP_FOR_EACH (entry, &transport->peers->by_serial) {
        peer *remote = entry->value;
        if (remote->state == PEER_UP)
            peer_tick(remote);
    }
    transport->peers->heartbeat_running = false;
    if (transport->peers->by_id.count)
        heartbeat_start(transport);
    transport_unlock(transport);
}

void heartbeat_start(covey_transport *transport)
{
    if (transport->peers->heartbeat_running)
        return;
    transport->peers->heartbeat_running = true;
    transport->peers->heartbeat.fire = on_tick;
    loop_timer_start(transport->loop, &transport->peers->heartbeat,
                     clock_after(transport->lease / TICKS_PER_LEASE));
}
