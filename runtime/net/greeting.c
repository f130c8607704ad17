/*
 * The dialer says hello and sends nothing more until it is welcomed. If two processes dial each
 * other at once, the link of the one with the lower id stays. An agent answers for its procs: it
 * tells the dialer their ports, or to ask later while they start.
 */
#include "net/greeting.h"

#include "actor/call.h"
#include "base/clock.h"
#include "net/connection.h"
#include "net/liveness.h"
#include "wire/job.pb-c.h"

#include <string.h>

#define FIRST_PAUSE COVEY_MILLISECONDS(1)
#define LONGEST_PAUSE COVEY_MILLISECONDS(250)

/* As for a keyed actor: the order to start a proc may come after the first word to it. */
#define LEASES_TO_START 4

/* A link that is no peer's: accepted and not yet greeted, or dialed to ask who is there. */
typedef struct {
    list_node node;
    network *net;
    net_link *link;
    loop_timer timer;

    covey_token *inquiry;
    net_address address;
    net_dial *dial;
    covey_duration pause;
    loop_task start;
} stranger;

static covey_status hello_send(network *net, net_link *link, frame_kind kind,
                               const covey_ref *wanted, uint16_t port, const char *reason)
{
    Covey__Ref root;
    covey_ref_to_message(net->runtime->self, &root);
    Wire__Hello hello = WIRE__HELLO__INIT;
    hello.root = &root;
    hello.wanted = wanted ? wanted->process : 0;
    hello.port = port ? port : net->address.port;
    hello.reason = (char *)(reason ? reason : "");
    frame content = {
        .header = {.kind = kind,
                   .flags = wanted && wanted->port & PORT_OF_AGENT ? FRAME_FOR_PROC : 0,
                   .target = (uint64_t)net->runtime->lease},
        .meta = message_view_wrap(&hello.base)};
    return link_send(link, &content, ORDER_NONE);
}

static covey_status hello_read(const frame *content, arena *memory, Wire__Hello **hello)
{
    COVEY_TRY(decode_message(&wire__hello__descriptor, content->meta.data, content->meta.length,
                             memory, hello));
    return (*hello)->root && (*hello)->root->process ? COVEY_OK
                                                     : fail(COVEY_CORRUPT, "a hello names nobody");
}

static covey_status dial_to(network *net, const net_address *address, connected_fn *connected,
                            void *arg, net_dial **dial)
{
    connect_options options = {net->loop, &net->secret, PURPOSE_ACTORS, connected, arg};
    return dial_start(&options, dial_target_tcp(address), clock_after(net->runtime->lease), dial);
}

static int64_t pause_next(covey_duration *pause)
{
    *pause = !*pause ? FIRST_PAUSE : *pause < LONGEST_PAUSE / 2 ? *pause * 2 : LONGEST_PAUSE;
    return clock_after(*pause);
}

/* ---- Dialing a peer ---- */

static void timer_set(net_peer *other, void (*fire)(loop_timer *), int64_t when)
{
    other->connection.timer.fire = fire;
    loop_timer_start(other->net->loop, &other->connection.timer, when);
}

static void on_unanswered(loop_timer *timer)
{
    net_peer *other = CONTAINER_OF(timer, net_peer, connection.timer);
    if (!other->connection.is_child)
        net_peer_lose(other, "the process did not answer a hello");
    else if (!other->connection.owner)
        net_peer_lose(other, "no such proc was started on this host");
}

static void peer_greet(loop_timer *timer)
{
    net_peer *other = CONTAINER_OF(timer, net_peer, connection.timer);
    timer_set(other, on_unanswered, clock_after(other->net->runtime->lease));
    if (hello_send(other->net, other->connection.greeting, FRAME_HELLO, &other->root, 0, NULL) !=
        COVEY_OK)
        net_peer_lose(other, covey_error());
}

static void on_answer(void *arg, net_link *link, const frame *content)
{
    net_peer *other = arg;
    arena memory = {0};
    Wire__Hello *hello;
    if (hello_read(content, &memory, &hello) != COVEY_OK) {
        net_peer_lose(other, covey_error());
    } else if (content->header.kind == FRAME_WELCOME) {
        other->connection.greeting = NULL;
        other->connection.dialed = true;
        liveness_begin(other, link, (covey_duration)content->header.target);
    } else if (content->header.kind == FRAME_LATER) {
        timer_set(other, peer_greet, pause_next(&other->connection.pause));
    } else if (content->header.kind == FRAME_REDIRECT &&
               other->connection.address.port != hello->port) {
        net_peer_unlink(other);
        other->connection.address.port = (uint16_t)hello->port;
        greeting_begin(other);
    } else {
        net_peer_lose(other, hello->reason);
    }
    arena_clear(&memory);
}

static void on_greeting_broken(void *arg, net_link *link, const char *cause)
{
    (void)link;
    (void)fail(COVEY_PEER_LOST, "the process has gone: %s", cause);
    net_peer_lose(arg, covey_error());
}

static void on_dialed(void *arg, conn_stream *connected, covey_status status)
{
    int fd = connected ? conn_stream_detach(connected) : -1;
    static const link_events events = {on_answer, on_greeting_broken};
    net_peer *other = arg;
    other->connection.dial = NULL;
    if (status == COVEY_OK)
        status = link_open(other->net->loop, fd, &events, other, &other->connection.greeting);
    if (status == COVEY_OK)
        peer_greet(&other->connection.timer);
    else
        net_peer_lose(other, covey_error());
}

void greeting_begin(net_peer *other)
{
    if (other->connection.is_child)
        timer_set(other, on_unanswered, clock_after(LEASES_TO_START * other->net->runtime->lease));
    else if (dial_to(other->net, &other->connection.address, on_dialed, other,
                     &other->connection.dial) != COVEY_OK)
        net_peer_lose(other, covey_error());
}

/* ---- Being dialed ---- */

static void stranger_close(stranger *visitor)
{
    list_remove(&visitor->node);
    (void)loop_timer_stop(visitor->net->loop, &visitor->timer);
    link_close(visitor->link);
    dial_cancel(visitor->dial);
    if (visitor->inquiry)
        call_settle(visitor->inquiry, COVEY_STOPPED, "the runtime was destroyed");
    free(visitor);
}

static covey_status answer_for_proc(network *net, net_link *link, uint64_t process)
{
    covey_ref wanted = net->runtime->self;
    wanted.process = process;
    wanted.port = net->address.port | PORT_OF_AGENT;
    net_peer *child;
    COVEY_TRY(net_peer_get(net, &wanted, &child));
    covey_status status =
        hello_send(net, link, child->connection.link ? FRAME_REDIRECT : FRAME_LATER, NULL,
                   child->connection.link ? child->connection.address.port : 0, NULL);
    net_peer_release(child);
    return status;
}

/* Sets `welcomed` if the link has become the peer's. */
static covey_status answer_as_self(network *net, net_link *link, const frame *content,
                                   const Wire__Hello *hello, bool *welcomed)
{
    covey_ref root = covey_ref_from_message(hello->root);
    net_peer *other;
    COVEY_TRY(net_peer_get(net, &root, &other));
    bool ours_stays =
        (other->connection.link ? other->connection.dialed
                                : other->connection.dial || other->connection.greeting) &&
        net->runtime->self.process < root.process;
    if (!ours_stays && other->connection.was_linked) {
        net_peer_lose(other, "it lost the connection, and made a new one");
        net_peer_release(other);
        COVEY_TRY(net_peer_get(net, &root, &other));
    }
    covey_status status =
        hello_send(net, link, ours_stays ? FRAME_LATER : FRAME_WELCOME, NULL, 0, NULL);
    *welcomed = status == COVEY_OK && !ours_stays;
    if (*welcomed) {
        other->connection.address.port = (uint16_t)hello->port;
        liveness_begin(other, link, (covey_duration)content->header.target);
    }
    net_peer_release(other);
    return status;
}

static void on_hello(void *arg, net_link *link, const frame *content)
{
    stranger *visitor = arg;
    network *net = visitor->net;
    arena memory = {0};
    Wire__Hello *hello = NULL;
    bool welcomed = false;
    covey_status status = content->header.kind == FRAME_HELLO
                              ? hello_read(content, &memory, &hello)
                              : fail(COVEY_CORRUPT, "a link must begin with a hello");
    if (status == COVEY_OK && !hello->wanted)
        status = hello_send(net, link, FRAME_WELCOME, NULL, 0, NULL);
    else if (status == COVEY_OK && hello->wanted == net->runtime->self.process)
        status = answer_as_self(net, link, content, hello, &welcomed);
    else if (status == COVEY_OK && content->header.flags & FRAME_FOR_PROC)
        status = answer_for_proc(net, link, hello->wanted);
    else if (status == COVEY_OK)
        status = fail(COVEY_NOT_DELIVERED, "the process has gone, and another has its address");
    arena_clear(&memory);

    if (status != COVEY_OK)
        (void)hello_send(net, link, FRAME_REFUSE, NULL, 0, covey_error());
    if (welcomed)
        visitor->link = NULL;
    if (welcomed || status != COVEY_OK)
        stranger_close(visitor);
    else
        loop_timer_start(net->loop, &visitor->timer,
                         clock_after(net->runtime->lease + LONGEST_PAUSE));
}

static void on_stranger_broken(void *arg, net_link *link, const char *cause)
{
    (void)link, (void)cause;
    stranger_close(arg);
}

static void on_stranger_silent(loop_timer *timer)
{
    stranger_close(CONTAINER_OF(timer, stranger, timer));
}

void greeting_accept(void *arg, conn_stream *connected, covey_status status)
{
    int fd = connected ? conn_stream_detach(connected) : -1;
    static const link_events events = {on_hello, on_stranger_broken};
    network *net = arg;
    net_link *link;
    if (status != COVEY_OK || link_open(net->loop, fd, &events, NULL, &link) != COVEY_OK)
        return;
    stranger *visitor = malloc(sizeof *visitor);
    if (!visitor) {
        link_close(link);
        return;
    }
    *visitor = (stranger){.net = net, .link = link, .timer.fire = on_stranger_silent};
    link_rebind(link, &events, visitor);
    list_append(&net->connections.strangers, &visitor->node);
    loop_timer_start(net->loop, &visitor->timer, clock_after(net->runtime->lease));
}

void greetings_close(network *net)
{
    for (list_node *node; (node = list_shift(&net->connections.strangers));)
        stranger_close(CONTAINER_OF(node, stranger, node));
}

/* ---- Asking who is there ---- */

/* Nobody listening is worth another try, since a service may start after its client. */
static void inquiry_fail(stranger *asker, covey_status status)
{
    link_close(asker->link);
    asker->link = NULL;
    int64_t again = pause_next(&asker->pause);
    bool has_time = again - asker->inquiry->began < asker->inquiry->timeout - LONGEST_PAUSE / 16;
    if (status == COVEY_PEER_LOST && has_time) {
        loop_timer_start(asker->net->loop, &asker->timer, again);
        return;
    }
    (void)call_end(asker->inquiry, status == COVEY_PEER_LOST ? COVEY_DEADLINE : status,
                   covey_error(), NULL);
    stranger_close(asker);
}

static void on_identity(void *arg, net_link *link, const frame *content)
{
    (void)link;
    stranger *asker = arg;
    arena memory = {0};
    Wire__Hello *hello;
    covey_status status = hello_read(content, &memory, &hello);
    if (status == COVEY_OK) {
        message_view root = message_view_wrap(&hello->root->base);
        call_answer(asker->inquiry, &root);
        stranger_close(asker);
    } else {
        inquiry_fail(asker, status);
    }
    arena_clear(&memory);
}

static void on_inquiry_broken(void *arg, net_link *link, const char *cause)
{
    (void)link;
    inquiry_fail(arg, fail(COVEY_PEER_LOST, "the service went away: %s", cause));
}

static void on_inquiry_dialed(void *arg, conn_stream *connected, covey_status status)
{
    int fd = connected ? conn_stream_detach(connected) : -1;
    static const link_events events = {on_identity, on_inquiry_broken};
    stranger *asker = arg;
    asker->dial = NULL;
    if (status == COVEY_OK)
        status = link_open(asker->net->loop, fd, &events, asker, &asker->link);
    if (status == COVEY_OK)
        status = hello_send(asker->net, asker->link, FRAME_HELLO, NULL, 0, NULL);
    if (status == COVEY_OK)
        loop_timer_start(asker->net->loop, &asker->timer, clock_after(asker->net->runtime->lease));
    else
        inquiry_fail(asker, status);
}

static void inquiry_try(loop_timer *timer)
{
    stranger *asker = CONTAINER_OF(timer, stranger, timer);
    link_close(asker->link);
    asker->link = NULL;
    if (asker->inquiry->claimed || asker->net->closed) {
        stranger_close(asker);
        return;
    }
    covey_status status =
        dial_to(asker->net, &asker->address, on_inquiry_dialed, asker, &asker->dial);
    if (status != COVEY_OK)
        inquiry_fail(asker, status);
}

static void inquiry_start(loop_task *task)
{
    stranger *asker = CONTAINER_OF(task, stranger, start);
    list_append(&asker->net->connections.strangers, &asker->node);
    inquiry_try(&asker->timer);
}

covey_status greeting_inquire(network *net, const net_address *address, covey_token *call)
{
    stranger *asker = malloc(sizeof *asker);
    if (!asker)
        return fail_no_memory();
    *asker = (stranger){.net = net,
                        .timer.fire = inquiry_try,
                        .inquiry = call_retain(call),
                        .address = *address,
                        .start.run = inquiry_start};
    loop_post(net->loop, &asker->start);
    return COVEY_OK;
}
