#include "net/liveness.h"

#include "net/connection.h"
#include "net/remote.h"

#include <string.h>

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

static void on_broken(void *arg, const char *cause)
{
    link_end(arg, cause, false);
}

static void on_frame(void *arg, const frame *content)
{
    net_peer *from = arg;
    network *net = from->net;
    if (content->header.kind == FRAME_CAST || content->header.kind == FRAME_REPORT)
        net->events.received(net->events.arg, from, content);
    else
        remote_received(from, content);
}

static bool on_beat(liveness_watch *watch)
{
    net_peer *other = CONTAINER_OF(watch, net_peer, connection.liveness);
    net_peer_send(other, &(frame){.header.kind = FRAME_HEARTBEAT}, ORDER_NONE, false);
    return true;
}

static void on_silent(liveness_watch *watch)
{
    /* What the kernel still holds might otherwise arrive after what is sent again another way. */
    conn_stream_discard_output(watch->options.stream);
    link_end(CONTAINER_OF(watch, net_peer, connection.liveness), covey_error(), true);
}

bool liveness_was_faint(const net_peer *other)
{
    return other->connection.link && liveness_nearly_expired(&other->connection.liveness);
}

covey_status liveness_begin(net_peer *other, conn_stream *stream, uint64_t process_id,
                            covey_duration its_lease)
{
    static const link_events link_handlers = {on_frame, on_broken};
    static const liveness_events liveness_handlers = {.beat = on_beat, .silent = on_silent};
    network *net = other->net;
    const net_address *address = &other->connection.address;
    net_link *link;
    COVEY_TRY(link_open(net->loop, stream, &link_handlers, other, &link));
    net_peer_link(other, link);
    liveness_start(&other->connection.liveness,
                   &(liveness_options){
                       .loop = net->loop,
                       .events = &liveness_handlers,
                       .stream = stream,
                       .process = process_id,
                       .lease = net->runtime->lease,
                       .its_lease = its_lease,
                       .same_host = !memcmp(address->host, net->address.host, sizeof address->host),
                       .address = address,
                       .secret = &net->secret,
                       .purpose = PURPOSE_ACTORS});
    return COVEY_OK;
}
