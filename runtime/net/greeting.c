/*
 * A proc's references carry its agent's port, so the agent answers for its procs: it tells the
 * dialer their own ports, or to ask later while they start.
 */
#include "net/greeting.h"

#include "actor/call.h"
#include "base/clock.h"
#include "net/connection.h"
#include "wire/job.pb-c.h"

#define FIRST_PAUSE COVEY_MILLISECONDS(1)
#define LONGEST_PAUSE COVEY_MILLISECONDS(250)

/* The first message to a proc may reach its agent before the order to start it does. */
#define LEASES_TO_START 4

typedef struct {
    Wire__Hello message;
    Covey__Ref root;
} own_hello;

static Wire__Hello *hello_make(const network *net, Wire__Hello__Kind kind, own_hello *hello)
{
    covey_ref_to_message(net->runtime->self, &hello->root);
    wire__hello__init(&hello->message);
    hello->message.root = &hello->root;
    hello->message.kind = kind;
    hello->message.port = net->address.port;
    hello->message.lease = net->runtime->lease;
    hello->message.process_id = net->connections.process_id;
    return &hello->message;
}

static covey_status hello_check(const Wire__Hello *hello)
{
    return hello->root && hello->root->process ? COVEY_OK
                                               : fail(COVEY_CORRUPT, "a hello names nobody");
}

static covey_status dial_to(network *net, const net_address *address, const Wire__Hello *hello,
                            const pending_events *events, void *arg, pending_conn **pending)
{
    pending_dial_options options = {.target = dial_target_tcp(address),
                                    .secret = &net->secret,
                                    .purpose = PURPOSE_ACTORS,
                                    .until = clock_after(net->runtime->lease),
                                    .hello = &hello->base,
                                    .events = events,
                                    .arg = arg};
    return pending_dial(&net->connections.pending, &options, pending);
}

static int64_t pause_next(covey_duration *pause)
{
    *pause = !*pause ? FIRST_PAUSE : *pause < LONGEST_PAUSE / 2 ? *pause * 2 : LONGEST_PAUSE;
    return clock_after(*pause);
}

/* Makes the pending connection the peer's link. It is closed, even on failure. */
static covey_status link_adopt(net_peer *other, pending_conn *pending, const Wire__Hello *hello)
{
    covey_status status =
        net_peer_link(other, pending_take_stream(pending), hello->process_id, hello->lease);
    pending_close(pending);
    return status;
}

/* ---- Dialing a peer ---- */

static Wire__Hello *hello_for(const net_peer *other, own_hello *own)
{
    Wire__Hello *hello = hello_make(other->net, WIRE__HELLO__KIND__HELLO, own);
    hello->wanted = other->root.process;
    hello->for_proc = (other->root.port & PORT_OF_AGENT) != 0;
    return hello;
}

static void timer_set(net_peer *other, void (*fire)(loop_timer *), int64_t when)
{
    other->connection.timer.fire = fire;
    loop_timer_start(other->net->loop, &other->connection.timer, when);
}

static void on_child_overdue(loop_timer *timer)
{
    net_peer *other = CONTAINER_OF(timer, net_peer, connection.timer);
    if (!other->connection.owner)
        net_peer_lose(other, "no such proc was started on this host");
}

static void hello_repeat(loop_timer *timer)
{
    net_peer *other = CONTAINER_OF(timer, net_peer, connection.timer);
    own_hello own;
    if (pending_send(other->connection.pending, &hello_for(other, &own)->base) != COVEY_OK)
        net_peer_lose(other, covey_error());
}

static void on_answer(void *arg, pending_conn *pending, const void *message)
{
    net_peer *other = arg;
    peer_connection *connection = &other->connection;
    const Wire__Hello *answer = message;
    if (hello_check(answer) != COVEY_OK) {
        net_peer_lose(other, covey_error());
    } else if (answer->kind == WIRE__HELLO__KIND__WELCOME) {
        connection->pending = NULL;
        connection->dialed = true;
        if (link_adopt(other, pending, answer) != COVEY_OK)
            net_peer_lose(other, covey_error());
    } else if (answer->kind == WIRE__HELLO__KIND__LATER) {
        timer_set(other, hello_repeat, pause_next(&connection->pause));
    } else if (answer->kind == WIRE__HELLO__KIND__REDIRECT &&
               connection->address.port != answer->port) {
        connection->address.port = (uint16_t)answer->port;
        net_peer_unlink(other);
        greeting_begin(other);
    } else {
        net_peer_lose(other, answer->reason);
    }
}

static void on_dial_failed(void *arg, covey_status status, bool connected)
{
    net_peer *other = arg;
    other->connection.pending = NULL;
    if (connected)
        (void)fail(status, "the process has gone: %s", covey_error());
    net_peer_lose(other, covey_error());
}

void greeting_begin(net_peer *other)
{
    static const pending_events events = {on_answer, on_dial_failed};
    network *net = other->net;
    own_hello own;
    if (other->connection.is_child)
        timer_set(other, on_child_overdue, clock_after(LEASES_TO_START * net->runtime->lease));
    else if (dial_to(net, &other->connection.address, hello_for(other, &own), &events, other,
                     &other->connection.pending) != COVEY_OK)
        net_peer_lose(other, covey_error());
}

/* ---- Being dialed ---- */

static covey_status answer_for_proc(network *net, pending_conn *pending, uint64_t process)
{
    covey_ref wanted = net->runtime->self;
    wanted.process = process;
    wanted.port = net->address.port | PORT_OF_AGENT;
    net_peer *child;
    COVEY_TRY(net_peer_get(net, &wanted, &child));
    own_hello own;
    Wire__Hello *answer = hello_make(net, WIRE__HELLO__KIND__LATER, &own);
    if (child->connection.link) {
        answer->kind = WIRE__HELLO__KIND__REDIRECT;
        answer->port = child->connection.address.port;
    }
    net_peer_release(child);
    return pending_send(pending, &answer->base);
}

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
    if (!hello->wanted)
        return welcome_send(net, pending);
    if (hello->wanted == net->runtime->self.process)
        return answer_as_self(net, pending, hello);
    if (hello->for_proc)
        return answer_for_proc(net, pending, hello->wanted);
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
    int64_t again = pause_next(&asking->pause);
    /* With a margin, so that the call ends with this cause rather than with a bare deadline. */
    bool has_time = again - asking->call->began < asking->call->timeout - LONGEST_PAUSE / 16;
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
    covey_status status =
        dial_to(net, &asking->address, hello_make(net, WIRE__HELLO__KIND__HELLO, &own), &events,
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

void greetings_init(network *net, uint64_t process_id)
{
    static const pending_events events = {.heard = on_hello};
    network_connections *connections = &net->connections;
    connections->process_id = process_id;
    connections->pending = (pending_set){.loop = net->loop,

                                         .hello_type = &wire__hello__descriptor,
                                         .patience = net->runtime->lease + LONGEST_PAUSE,
                                         .events = &events,
                                         .arg = net};
    list_init(&connections->pending.accepted);
    list_init(&connections->inquiries);
}

void greetings_close(network *net)
{
    for (list_node *node; (node = list_shift(&net->connections.inquiries));)
        inquiry_close(CONTAINER_OF(node, inquiry, node));
    pending_close_accepted(&net->connections.pending);
}
