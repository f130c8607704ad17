/*
 * A process listens on a TCP port, and on a Unix socket that is named for it. A dial tries the Unix
 * socket first, which fails at once unless the process is on this host. See dial_route.
 */
#include "net/greeting.h"

#include "actor/call.h"
#include "base/clock.h"
#include "base/settings.h"
#include "conn/local_socket.h"
#include "net/connection.h"
#include "net/locator.h"

#include <string.h>

#define FIRST_PAUSE COVEY_MILLISECONDS(1)
#define LONGEST_PAUSE COVEY_MILLISECONDS(250)

/* The first message to a proc may reach its agent before the order to start it does. */
#define LEASES_TO_START 4

/*
 * Dials take turns, so that each one's time limit covers its own handshake and not everyone's. A
 * peer that dials first meanwhile also saves this end its dial. If none ends for a while, they are
 * waiting for stalled processes, and twice as many are allowed.
 */
#define DIALS_AT_ONCE 32
#define DIALS_STALL COVEY_MILLISECONDS(250)

Wire__Hello *hello_make(const network *net, Wire__Hello__Kind kind, own_hello *hello)
{
    covey_ref_to_message(net->runtime->self, &hello->root);
    wire__hello__init(&hello->message);
    hello->message.root = &hello->root;
    hello->message.kind = kind;
    hello->message.port = net->address.port;
    hello->message.identity = liveness_identify(net->runtime->lease, &hello->identity);
    return &hello->message;
}

static covey_status hello_check(const Wire__Hello *hello)
{
    return hello->root && hello->root->process ? COVEY_OK
                                               : fail(COVEY_CORRUPT, "a hello names nobody");
}

covey_status hello_dial(network *net, dial_target target, const Wire__Hello *hello,
                        const pending_events *events, void *arg, pending_conn **pending)
{
    bool is_local = target.address.ss_family == AF_UNIX;
    bool has_pass = is_local && hello->wanted && hello->wanted == net->connections.agent.process;
    pending_dial_options options = {.target = target,
                                    .secret = &net->secret,
                                    .pass = has_pass ? &net->connections.agent.pass : NULL,
                                    .purpose = is_local ? PURPOSE_ACTORS_LOCAL : PURPOSE_ACTORS,
                                    .until = clock_after(net->runtime->lease),
                                    .hello = &hello->base,
                                    .events = events,
                                    .arg = arg};
    return pending_dial(&net->connections.pending, &options, pending);
}

int64_t hello_pause_next(covey_duration *pause)
{
    *pause = !*pause ? FIRST_PAUSE : *pause < LONGEST_PAUSE / 2 ? *pause * 2 : LONGEST_PAUSE;
    return clock_after(*pause);
}

/* Makes the pending connection the peer's link. It is closed, even on failure. */
static covey_status link_adopt(net_peer *other, pending_conn *pending, const Wire__Hello *hello)
{
    covey_status status = net_peer_link(other, pending_take_stream(pending), hello->identity);
    pending_close(pending);
    return status;
}

/* ---- Dialing a peer ---- */

/* Its pending connection has been closed, or become the link, which makes room for another. */
static void dial_forget(net_peer *other)
{
    network *net = other->net;
    other->connection.pending = NULL;
    net->connections.dials.open--;
    net->connections.dials.progressed = true;
    if (list_empty(&net->connections.dials.waiting) || net->connections.dials.next_posted ||
        net->closed)
        return;
    net->connections.dials.next_posted = true;
    loop_post(net->loop, &net->connections.dials.next);
}

static void on_answer(void *arg, pending_conn *pending, const void *message)
{
    net_peer *other = arg;
    const Wire__Hello *answer = message;
    if (hello_check(answer) != COVEY_OK) {
        net_peer_lose(other, covey_error());
    } else if (answer->kind != WIRE__HELLO__KIND__WELCOME) {
        net_peer_lose(other, answer->reason);
    } else {
        dial_forget(other);
        other->connection.dialed = true;
        if (other->connection.route != ROUTE_TCP)
            other->connection.address.port = (uint16_t)answer->port;
        if (link_adopt(other, pending, answer) != COVEY_OK)
            net_peer_lose(other, covey_error());
    }
}

/* A neighbour that is only slow is not tried by TCP, where the link would then stay. */
static void on_dial_failed(void *arg, covey_status status, bool connected)
{
    net_peer *other = arg;
    peer_connection *connection = &other->connection;
    char address[ADDRESS_TEXT_BYTES];
    dial_forget(other);
    if (!connected && connection->route != ROUTE_TCP && clock_now() < connection->dial_ends) {
        connection->route++;
        greeting_begin(other);
        return;
    }
    if (connected)
        (void)fail(status, "the process has gone: %s", covey_error());
    else if (connection->route != ROUTE_TCP)
        (void)fail(status, "the process at %s: %s", address_format(&connection->address, address),
                   covey_error());
    net_peer_lose(other, covey_error());
}

static covey_status dial_begin(net_peer *other, dial_target target)
{
    static const pending_events events = {on_answer, on_dial_failed};
    network *net = other->net;
    own_hello own;
    Wire__Hello *hello = hello_make(net, WIRE__HELLO__KIND__HELLO, &own);
    hello->wanted = other->root.process;
    other->connection.dial_ends = clock_after(net->runtime->lease);
    COVEY_TRY(hello_dial(net, target, hello, &events, other, &other->connection.pending));
    net->connections.dials.open++;
    return COVEY_OK;
}

/* Different loopback addresses stand for different hosts, in tests and behind proxies. */
static bool may_be_local(const net_peer *other)
{
    const net_address *ours = &other->net->address, *theirs = &other->connection.address;
    return !other->net->connections.tcp_only &&
           (!address_is_loopback(ours) || !address_is_loopback(theirs) ||
            memcmp(ours->host, theirs->host, sizeof ours->host) == 0);
}

/* Goes through the routes until one is under way. */
static void route_try(net_peer *other)
{
    peer_connection *connection = &other->connection;
    if (connection->route == ROUTE_LOCAL || connection->route == ROUTE_LOCATED) {
        if (may_be_local(other) &&
            dial_begin(other, dial_target_local(LOCAL_SOCKET_KIND, other->root.process)) ==
                COVEY_OK)
            return;
        connection->route++;
    }
    if (connection->route == ROUTE_AGENT && other->root.port & PORT_OF_AGENT) {
        locator_ask(other);
        return;
    }
    connection->route = ROUTE_TCP;
    if (dial_begin(other, dial_target_tcp(&connection->address)) != COVEY_OK)
        net_peer_lose(other, covey_error());
}

static void dials_advance(network *net)
{
    typeof(net->connections.dials) *dials = &net->connections.dials;
    if (!dials->open)
        dials->allowed = DIALS_AT_ONCE;
    for (list_node *node; dials->open < dials->allowed && (node = list_shift(&dials->waiting));)
        route_try(CONTAINER_OF(node, net_peer, connection.waiting));
    if (list_empty(&dials->waiting) || dials->stall_started)
        return;
    dials->stall_started = true;
    dials->progressed = false;
    loop_timer_start(net->loop, &dials->stall, clock_after(DIALS_STALL));
}

static void on_dials_next(loop_task *task)
{
    network *net = CONTAINER_OF(task, network, connections.dials.next);
    net->connections.dials.next_posted = false;
    dials_advance(net);
}

static void on_dials_stall(loop_timer *timer)
{
    network *net = CONTAINER_OF(timer, network, connections.dials.stall);
    net->connections.dials.stall_started = false;
    if (!net->connections.dials.progressed)
        net->connections.dials.allowed *= 2;
    dials_advance(net);
}

static void on_child_overdue(loop_timer *timer)
{
    net_peer *other = CONTAINER_OF(timer, net_peer, connection.timer);
    if (!other->connection.owner)
        net_peer_lose(other, "no such proc was started on this host");
}

void greeting_begin(net_peer *other)
{
    network *net = other->net;
    if (other->connection.is_child) {
        other->connection.timer.fire = on_child_overdue;
        loop_timer_start(net->loop, &other->connection.timer,
                         clock_after(LEASES_TO_START * net->runtime->lease));
    } else {
        list_append(&net->connections.dials.waiting, &other->connection.waiting);
        dials_advance(net);
    }
}

void greeting_end(net_peer *other)
{
    list_remove(&other->connection.waiting);
    (void)loop_timer_stop(other->net->loop, &other->connection.timer);
    if (!other->connection.pending)
        return;
    pending_close(other->connection.pending);
    dial_forget(other);
}

/* ---- Being dialed ---- */

static covey_status welcome_send(network *net, pending_conn *pending)
{
    own_hello own;
    return pending_send(pending, &hello_make(net, WIRE__HELLO__KIND__WELCOME, &own)->base);
}

static covey_status answer_as_self(network *net, pending_conn *pending, const Wire__Hello *hello)
{
    covey_ref root = covey_ref_from_message(hello->root);
    net_peer *other;
    COVEY_TRY(net_peer_get(net, &root, &other));
    const peer_connection *ours = &other->connection;
    bool crossed = ours->link ? ours->dialed : ours->pending != NULL;
    if (crossed && pending_break_tie(pending, net->runtime->self.process, root.process)) {
        net_peer_release(other);
        return COVEY_OK;
    }
    if (ours->was_linked) {
        net_peer_lose(other, "it lost the connection, and made a new one");
        net_peer_release(other);
        COVEY_TRY(net_peer_get(net, &root, &other));
    }
    covey_status status = welcome_send(net, pending);
    if (status == COVEY_OK) {
        other->connection.address.port = (uint16_t)hello->port;
        (void)link_adopt(other, pending, hello); /* if it fails, the dialer sees the close */
    }
    net_peer_release(other);
    return status;
}

static covey_status hello_answer(network *net, pending_conn *pending, const Wire__Hello *hello)
{
    COVEY_TRY(hello_check(hello));
    if (hello->kind == WIRE__HELLO__KIND__LOCATE)
        return locator_answer(net, pending, hello);
    if (!hello->wanted)
        return welcome_send(net, pending);
    if (hello->wanted == net->runtime->self.process)
        return answer_as_self(net, pending, hello);
    return fail(COVEY_NOT_DELIVERED, "the process has gone, and another has its address");
}

static void on_hello(void *arg, pending_conn *pending, const void *hello)
{
    if (hello_answer(arg, pending, hello) == COVEY_OK)
        return;
    own_hello own;
    Wire__Hello *refusal = hello_make(arg, WIRE__HELLO__KIND__REFUSE, &own);
    refusal->reason = (char *)covey_error();
    (void)pending_send(pending, &refusal->base);
    pending_close(pending);
}

/* ---- Asking who listens at an address ---- */

typedef struct {
    list_node node;
    network *net;
    covey_token *call;
    net_address address;
    loop_task start;
    pending_conn *pending;
    loop_timer retry;
    covey_duration pause;
} inquiry;

static void inquiry_close(inquiry *asking)
{
    list_remove(&asking->node);
    (void)loop_timer_stop(asking->net->loop, &asking->retry);
    pending_close(asking->pending);
    call_settle(asking->call, COVEY_STOPPED, "the runtime was destroyed");
    free(asking);
}

/* Nobody listening is worth another try, since a service may start after its client. */
static void on_inquiry_failed(void *arg, covey_status status, bool connected)
{
    inquiry *asking = arg;
    asking->pending = NULL;
    if (connected && status == COVEY_PEER_LOST)
        (void)fail(status, "the service went away: %s", covey_error());
    int64_t again = hello_pause_next(&asking->pause);
    /* With a margin, so that the call ends with this cause rather than with a bare deadline. */
    bool has_time = again - asking->call->open.began < asking->call->timeout - LONGEST_PAUSE / 16;
    if (status == COVEY_PEER_LOST && has_time) {
        loop_timer_start(asking->net->loop, &asking->retry, again);
        return;
    }
    (void)call_end(asking->call, status == COVEY_PEER_LOST ? COVEY_DEADLINE : status, covey_error(),
                   NULL);
    inquiry_close(asking);
}

static void on_identity(void *arg, pending_conn *pending, const void *message)
{
    (void)pending;
    inquiry *asking = arg;
    const Wire__Hello *answer = message;
    if (hello_check(answer) == COVEY_OK) {
        message_view root = message_view_wrap(&answer->root->base);
        call_answer(asking->call, &root);
    } else {
        (void)call_end(asking->call, COVEY_CORRUPT, covey_error(), NULL);
    }
    inquiry_close(asking);
}

static void inquiry_try(loop_timer *timer)
{
    static const pending_events events = {on_identity, on_inquiry_failed};
    inquiry *asking = CONTAINER_OF(timer, inquiry, retry);
    network *net = asking->net;
    if (asking->call->claimed || net->closed) {
        inquiry_close(asking);
        return;
    }
    own_hello own;
    covey_status status = hello_dial(net, dial_target_tcp(&asking->address),
                                     hello_make(net, WIRE__HELLO__KIND__HELLO, &own), &events,
                                     asking, &asking->pending);
    if (status != COVEY_OK)
        on_inquiry_failed(asking, status, false);
}

static void inquiry_start(loop_task *task)
{
    inquiry *asking = CONTAINER_OF(task, inquiry, start);
    list_append(&asking->net->connections.inquiries, &asking->node);
    inquiry_try(&asking->retry);
}

covey_status greeting_inquire(network *net, const net_address *address, covey_token *call)
{
    inquiry *asking = malloc(sizeof *asking);
    if (!asking)
        return fail_no_memory();
    *asking = (inquiry){.net = net,
                        .call = call_retain(call),
                        .address = *address,
                        .start.run = inquiry_start,
                        .retry.fire = inquiry_try};
    loop_post(net->loop, &asking->start);
    return COVEY_OK;
}

/* ---- The network's part ---- */

void greetings_init(network *net)
{
    static const pending_events events = {.heard = on_hello};
    network_connections *connections = &net->connections;
    connections->pending = (pending_set){.loop = net->loop,
                                         .hello_type = &wire__hello__descriptor,
                                         .patience = net->runtime->lease + LONGEST_PAUSE,
                                         .events = &events,
                                         .arg = net};
    list_init(&connections->pending.accepted);
    list_init(&connections->inquiries);
    list_init(&connections->locators);
    connections->tcp_only = strcmp(setting_text(SETTING_LINKS), "tcp") == 0;
    list_init(&connections->dials.waiting);
    connections->dials.allowed = DIALS_AT_ONCE;
    connections->dials.next.run = on_dials_next;
    connections->dials.stall.fire = on_dials_stall;
}

void greetings_close(network *net)
{
    for (list_node *node; (node = list_shift(&net->connections.inquiries));)
        inquiry_close(CONTAINER_OF(node, inquiry, node));
    locators_close(net);
    (void)loop_timer_stop(net->loop, &net->connections.dials.stall);
    pending_close_accepted(&net->connections.pending);
}
