/*
 * Strangers cost little: a listener keeps a bounded number of unproven connections, each for a
 * bounded time, and evicts the oldest. A real dialer caught by that simply dials again.
 */
#include "conn/dialer.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/status.h"

#include <errno.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_UNPROVEN 128
#define MOST_REDIALS 8
#define ACCEPTS_PER_TURN 32
#define RETRY_PAUSE COVEY_MILLISECONDS(20)

/* A connection in its handshake, from either side. */
struct net_dial {
    connect_options options;
    shared_secret secret;
    net_listener *listener; /* NULL on the dialing side */
    list_node unproven;
    struct sockaddr_storage address;
    socklen_t address_length;
    int64_t until;
    unsigned redials;
    int fd;
    struct event *event;
    loop_timer timer;
    handshake state;
    size_t sent;
};

struct net_listener {
    connect_options options;
    shared_secret secret;
    covey_duration patience;
    int fd;
    struct event *event;
    loop_timer resume;
    list_node unproven;
    size_t unproven_count;
};

static void attempt_close(net_dial *dial)
{
    if (dial->event)
        event_free(dial->event);
    if (dial->fd >= 0)
        close(dial->fd);
    dial->event = NULL;
    dial->fd = -1;
}

void dial_cancel(net_dial *dial)
{
    if (!dial)
        return;
    attempt_close(dial);
    (void)loop_timer_stop(dial->options.loop, &dial->timer);
    if (dial->listener) {
        list_remove(&dial->unproven);
        dial->listener->unproven_count--;
    }
    free(dial);
}

static covey_status dial_explain(const net_dial *dial, covey_status status)
{
    char text[ADDRESS_TEXT_BYTES] = "a local socket";
    net_address address = address_from_socket((const struct sockaddr *)&dial->address);
    if (dial->address.ss_family != AF_UNIX)
        address_format(&address, text);
    return fail(status, "%s %s: %s", dial->listener ? "refused" : "cannot connect to", text,
                covey_error());
}

static void dial_end(net_dial *dial, covey_status status)
{
    connect_options options = dial->options;
    int fd = -1;
    if (status == COVEY_OK) {
        fd = dial->fd;
        dial->fd = -1;
    } else {
        (void)dial_explain(dial, status);
    }
    bool stranger = dial->listener && status != COVEY_OK;
    dial_cancel(dial);
    if (stranger)
        log_write(COVEY_LOG_INFO, "%s", covey_error());
    else
        options.connected(options.arg, fd, status);
}

/* Returns errno. What is sent is so small that a connected socket takes all of it. */
static int output_flush(net_dial *dial)
{
    while (dial->sent < dial->state.ready) {
        ssize_t count = send(dial->fd, dial->state.out + dial->sent, dial->state.ready - dial->sent,
                             MSG_NOSIGNAL);
        if (count < 0)
            return errno;
        dial->sent += (size_t)count;
    }
    return 0;
}

static void redial_later(net_dial *dial)
{
    attempt_close(dial);
    loop_timer_start(dial->options.loop, &dial->timer, clock_after(RETRY_PAUSE << dial->redials++));
}

static void on_ready(evutil_socket_t fd, short what, void *arg);

static covey_status event_await(net_dial *dial, short what)
{
    struct event_base *base = loop_base(dial->options.loop);
    if (dial->event)
        (void)event_assign(dial->event, base, dial->fd, what, on_ready, dial);
    else
        dial->event = event_new(base, dial->fd, what, on_ready, dial);
    return dial->event && event_add(dial->event, NULL) == 0 ? COVEY_OK : fail_no_memory();
}

static void on_ready(evutil_socket_t fd, short what, void *arg)
{
    (void)what;
    net_dial *dial = arg;
    handshake *state = &dial->state;
    covey_status status = COVEY_OK;
    int error = output_flush(dial);
    while (!error && status == COVEY_OK && state->received < sizeof state->in) {
        ssize_t count =
            recv(fd, state->in + state->received, sizeof state->in - state->received, 0);
        if (count <= 0) {
            error = count ? errno : ECONNRESET;
            break;
        }
        status = handshake_advance(state, (size_t)count);
        error = output_flush(dial);
    }
    if (status != COVEY_OK || !error) {
        dial_end(dial, status);
    } else if (error == EAGAIN || error == EINTR) {
        status = event_await(dial, dial->sent < state->ready ? EV_WRITE : EV_READ);
        if (status != COVEY_OK)
            dial_end(dial, status);
    } else if (!dial->listener && (error == ECONNRESET || error == EPIPE) &&
               dial->redials < MOST_REDIALS) {
        redial_later(dial);
    } else {
        dial_end(dial, fail(COVEY_PEER_LOST, "%s", strerrordesc_np(error)));
    }
}

static covey_status attempt_begin(net_dial *dial)
{
    int on = 1;
    if (dial->address.ss_family != AF_UNIX)
        (void)setsockopt(dial->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    dial->sent = 0;
    COVEY_TRY(handshake_begin(&dial->state, &dial->secret, dial->options.purpose, !dial->listener));
    loop_timer_start(dial->options.loop, &dial->timer, dial->until);
    return event_await(dial, EV_WRITE);
}

static covey_status attempt_connect(net_dial *dial)
{
    dial->fd = socket(dial->address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (dial->fd < 0)
        return fail_errno(errno, "no socket");
    if (connect(dial->fd, (struct sockaddr *)&dial->address, dial->address_length) == 0 ||
        errno == EINPROGRESS)
        return attempt_begin(dial);
    if (errno != EAGAIN || dial->redials == MOST_REDIALS)
        return fail(COVEY_PEER_LOST, "%s", strerrordesc_np(errno));
    redial_later(dial);
    return COVEY_OK;
}

static void on_dial_timer(loop_timer *timer)
{
    net_dial *dial = CONTAINER_OF(timer, net_dial, timer);
    covey_status status = dial->fd < 0 && clock_now() < dial->until
                              ? attempt_connect(dial)
                              : fail(COVEY_PEER_LOST, "no answer in time");
    if (status != COVEY_OK)
        dial_end(dial, status);
}

static net_dial *dial_create(const connect_options *options, const struct sockaddr *address,
                             socklen_t length, int64_t until)
{
    net_dial *dial = malloc(sizeof *dial);
    if (!dial)
        return NULL;
    *dial = (net_dial){.options = *options,
                       .secret = *options->secret,
                       .address_length = length,
                       .until = until,
                       .fd = -1,
                       .timer.fire = on_dial_timer};
    memcpy(&dial->address, address, length);
    return dial;
}

covey_status dial_start(const connect_options *options, const struct sockaddr *address,
                        socklen_t length, int64_t until, net_dial **dial)
{
    net_dial *made = dial_create(options, address, length, until);
    if (!made)
        return fail_no_memory();
    covey_status status = attempt_connect(made);
    if (status != COVEY_OK) {
        (void)dial_explain(made, status);
        dial_cancel(made);
        return status;
    }
    *dial = made;
    return COVEY_OK;
}

static void evict_oldest(net_listener *listener)
{
    dial_end(CONTAINER_OF(list_shift(&listener->unproven), net_dial, unproven),
             fail(COVEY_DENIED, "too many connections have yet to prove the secret"));
}

static void admit(net_listener *listener, int fd, const struct sockaddr *from, socklen_t length)
{
    if (listener->unproven_count == MOST_UNPROVEN)
        evict_oldest(listener);
    net_dial *dial = dial_create(&listener->options, from, length, clock_after(listener->patience));
    if (!dial) {
        close(fd);
        return;
    }
    dial->fd = fd;
    dial->listener = listener;
    list_append(&listener->unproven, &dial->unproven);
    listener->unproven_count++;
    covey_status status = attempt_begin(dial);
    if (status != COVEY_OK)
        dial_end(dial, status);
}

static void on_resume(loop_timer *timer)
{
    net_listener *listener = CONTAINER_OF(timer, net_listener, resume);
    if (event_add(listener->event, NULL) != 0)
        loop_timer_start(listener->options.loop, timer, clock_after(RETRY_PAUSE));
}

static void on_acceptable(evutil_socket_t listening, short what, void *arg)
{
    (void)what;
    net_listener *listener = arg;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        struct sockaddr_storage from = {0};
        socklen_t length = sizeof from;
        int fd =
            accept4(listening, (struct sockaddr *)&from, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0) {
            admit(listener, fd, (struct sockaddr *)&from, length);
            continue;
        }
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
            /* The socket stays readable, so rest rather than spin. */
            if (listener->unproven_count > MOST_UNPROVEN / 8)
                evict_oldest(listener);
            (void)event_del(listener->event);
            loop_timer_start(listener->options.loop, &listener->resume, clock_after(RETRY_PAUSE));
        }
        return;
    }
}

covey_status listen_socket_open(net_address *address, int *fd)
{
    struct sockaddr_storage bound;
    socklen_t length = address_to_socket(address, &bound);
    int made = socket(bound.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int on = 1, off = 0;
    if (made >= 0 && address->port)
        (void)setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (made >= 0 && bound.ss_family == AF_INET6)
        (void)setsockopt(made, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (made < 0 || bind(made, (struct sockaddr *)&bound, length) != 0 ||
        listen(made, SOMAXCONN) != 0 ||
        getsockname(made, (struct sockaddr *)&bound, &length) != 0) {
        int error = errno;
        char text[ADDRESS_TEXT_BYTES];
        if (made >= 0)
            close(made);
        return fail_errno(error, "cannot listen on %s", address_format(address, text));
    }
    address->port = address_from_socket((struct sockaddr *)&bound).port;
    *fd = made;
    return COVEY_OK;
}

covey_status listener_start(const connect_options *options, int fd, net_listener **listener)
{
    net_listener *made = malloc(sizeof *made);
    if (!made) {
        close(fd);
        return fail_no_memory();
    }
    *made = (net_listener){.options = *options,
                           .secret = *options->secret,
                           .patience = setting_number(SETTING_LEASE),
                           .fd = fd,
                           .resume.fire = on_resume};
    made->options.secret = &made->secret;
    list_init(&made->unproven);
    made->event =
        event_new(loop_base(options->loop), fd, EV_READ | EV_PERSIST, on_acceptable, made);
    if (!made->event) {
        listener_close(made);
        return fail_no_memory();
    }
    *listener = made;
    loop_timer_start(options->loop, &made->resume, 0);
    return COVEY_OK;
}

void listener_close(net_listener *listener)
{
    if (!listener)
        return;
    for (list_node *node; (node = list_shift(&listener->unproven));)
        dial_cancel(CONTAINER_OF(node, net_dial, unproven));
    (void)loop_timer_stop(listener->options.loop, &listener->resume);
    if (listener->event)
        event_free(listener->event);
    close(listener->fd);
    free(listener);
}
