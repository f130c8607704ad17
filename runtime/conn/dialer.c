/*
 * Connections that have not proved the secret cost little: a listener keeps a bounded number, each
 * for a bounded time, and evicts the oldest. A real dialer that is evicted dials again, for as long
 * as it has time. The listener never stops accepting, since strangers could then fill its backlog.
 */
#include "conn/dialer.h"

#include "base/clock.h"
#include "base/clofork.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/local_socket.h"
#include "conn/tls.h"

#include <event2/event.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define MOST_UNPROVEN 512   /* or a quarter of the descriptors that the process may have */
#define FEW_UNPROVEN 16     /* so many are kept even when descriptors are short */
#define MOST_DOUBLINGS 4    /* of the pause before a redial */
#define ACCEPTS_PER_TURN 32 /* before the loop's other work gets its turn */
#define RETRY_PAUSE COVEY_MILLISECONDS(20)

/* A connection in its handshake, from either side. */
struct net_dial {
    connect_options options;
    shared_secret secret;
    net_listener *listener; /* NULL on the dialing side */
    list_node unproven;
    dial_target remote;
    int64_t until;
    unsigned redials;
    conn_stream *stream; /* NULL between attempts */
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
    size_t unproven_count, most_unproven;
};

dial_target dial_target_tcp(const net_address *address)
{
    dial_target target;
    target.length = address_to_socket(address, &target.address);
    return target;
}

void dial_cancel(net_dial *dial)
{
    if (!dial)
        return;
    assert_on_loop(dial->options.loop);
    conn_stream_close(dial->stream);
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
    net_address address = address_from_socket((const struct sockaddr *)&dial->remote.address);
    if (dial->remote.address.ss_family != AF_UNIX)
        address_format(&address, text);
    return fail(status, "%s %s: %s", dial->listener ? "refused" : "cannot connect to", text,
                covey_error());
}

static void dial_end(net_dial *dial, covey_status status)
{
    connect_options options = dial->options;
    conn_stream *stream = NULL;
    if (status == COVEY_OK) {
        stream = dial->stream;
        dial->stream = NULL;
        conn_stream_unwatch(stream);
    } else {
        (void)dial_explain(dial, status);
    }
    bool refused = dial->listener && status != COVEY_OK;
    dial_cancel(dial);
    if (refused)
        log_write(COVEY_LOG_INFO, "%s", covey_error());
    else
        options.connected(options.arg, stream, status);
}

/* Returns errno. What is sent is so small that a connected socket takes all of it. */
static int output_flush(net_dial *dial)
{
    while (dial->sent < dial->state.ready) {
        struct iovec part = {dial->state.out + dial->sent, dial->state.ready - dial->sent};
        ssize_t count = conn_stream_write(dial->stream, &part, 1, STREAM_NO_FD);
        if (count < 0)
            return (int)-count;
        dial->sent += (size_t)count;
    }
    return 0;
}

/* At a random time, or a crowd that was turned away together would come back together. */
static void redial_later(net_dial *dial)
{
    conn_stream_close(dial->stream);
    dial->stream = NULL;
    uint32_t chance = 0;
    (void)random_bytes(&chance, sizeof chance);
    covey_duration pause = RETRY_PAUSE << dial->redials;
    int64_t when = clock_after(pause / 2 + chance % pause);
    dial->redials += dial->redials < MOST_DOUBLINGS;
    loop_timer_start(dial->options.loop, &dial->timer, when < dial->until ? when : dial->until);
}

/*
 * After a network cut TCP may wait as long again before it retransmits, so a cut of half a lease
 * could outlast the dial. A TCP dialer that hears nothing for two thirds of a lease begins anew.
 */
static void silence_watch(net_dial *dial)
{
    int64_t when = dial->listener || dial->stream->is_unix
                       ? dial->until
                       : clock_after(setting_number(SETTING_LEASE) / 3 * 2);
    loop_timer_start(dial->options.loop, &dial->timer, when < dial->until ? when : dial->until);
}

/* As tls_shake(), for the part of the handshake that is sent in clear. */
static covey_status clear_shake(net_dial *dial, int *error)
{
    handshake *state = &dial->state;
    covey_status status = COVEY_OK;
    *error = output_flush(dial);
    while (!*error && status == COVEY_OK && handshake_missing(state)) {
        struct iovec part = {state->in + state->received, handshake_missing(state)};
        ssize_t count = conn_stream_read(dial->stream, &part, 1, NULL);
        if (count > 0)
            status = handshake_advance(state, (size_t)count);
        *error = count > 0 ? output_flush(dial) : (int)-count;
    }
    if (status == COVEY_OK && !*error && state->encrypts)
        return tls_start(dial->stream, &state->key, !dial->listener);
    return status == COVEY_OK && *error ? COVEY_PENDING : status;
}

static void on_ready(void *arg)
{
    net_dial *dial = arg;
    int error = 0;
    covey_status status = tls_carries(dial->stream) ? COVEY_OK : clear_shake(dial, &error);
    if (status == COVEY_OK && tls_carries(dial->stream))
        status = tls_shake(dial->stream, &error);
    error = error == STREAM_ENDED ? ECONNRESET : error;
    if (status != COVEY_PENDING) {
        dial_end(dial, status);
    } else if (error == ENOMEM) {
        dial_end(dial, fail_no_memory());
    } else if (error == EAGAIN) {
        silence_watch(dial);
        if (dial->sent < dial->state.ready && !conn_stream_await_room(dial->stream))
            dial_end(dial, fail_no_memory());
    } else if (!dial->listener && (error == ECONNRESET || error == EPIPE)) {
        redial_later(dial);
    } else {
        dial_end(dial, fail(COVEY_PEER_LOST, "%s", conn_stream_error_text(error)));
    }
}

/* Takes over `fd`, even on failure. */
static covey_status attempt_begin(net_dial *dial, int fd)
{
    event_loop *loop = dial->options.loop;
    COVEY_TRY(conn_stream_create(fd, &dial->stream));
    if (dial->options.purpose == PURPOSE_ACTORS_LOCAL && !dial->listener &&
        !local_socket_is_ours(fd))
        return fail(COVEY_DENIED, "another user listens there");
    dial->sent = 0;
    COVEY_TRY(handshake_begin(&dial->state, &dial->secret, dial->options.purpose, !dial->listener));
    encryption_policy policy =
        dial->options.always_encrypts ? ENCRYPTION_INSISTED : encryption_setting();
    handshake_set_terms(&dial->state, (encryption_terms){policy, reach_of(&dial->remote.address)});
    if (dial->options.pass && local_socket_is_ours(fd))
        handshake_set_pass(&dial->state, dial->options.pass);
    silence_watch(dial);
    COVEY_TRY(conn_stream_watch(dial->stream, loop, on_ready, on_ready, dial));
    /* Only a TCP dial has yet to connect. An error here is met again, by on_ready(). */
    if ((dial->listener || dial->stream->is_unix) && !output_flush(dial))
        return COVEY_OK;
    return conn_stream_await_room(dial->stream) ? COVEY_OK : fail_no_memory();
}

static covey_status attempt_connect(net_dial *dial)
{
    const dial_target *remote = &dial->remote;
    int fd = clofork_socket(remote->address.ss_family);
    if (fd < 0)
        return fail_errno(errno, "no socket");
    /* The kernel may pick our port from COVEY_PORTS. This lets a listener have that port too. */
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (connect(fd, (const struct sockaddr *)&remote->address, remote->length) == 0 ||
        errno == EINPROGRESS)
        return attempt_begin(dial, fd);
    int error = errno;
    close(fd);
    if (error == ENOMEM || error == ENOBUFS)
        return fail_no_memory();
    /* EAGAIN is a Unix listener whose backlog is full. */
    if (error != EAGAIN)
        return fail(COVEY_PEER_LOST, "%s", strerror(error));
    redial_later(dial);
    return COVEY_OK;
}

static void on_dial_timer(loop_timer *timer)
{
    net_dial *dial = CONTAINER_OF(timer, net_dial, timer);
    covey_status status;
    if (clock_now() < dial->until) {
        conn_stream_close(dial->stream);
        dial->stream = NULL;
        status = attempt_connect(dial);
    } else {
        status = fail(COVEY_PEER_LOST, "%s",
                      dial->stream ? "no answer in time"
                                   : "it closed every connection, until time ran out");
    }
    if (status != COVEY_OK)
        dial_end(dial, status);
}

static net_dial *dial_create(const connect_options *options, dial_target remote, int64_t until)
{
    net_dial *dial = malloc(sizeof *dial);
    if (!dial)
        return NULL;
    *dial = (net_dial){.options = *options,
                       .secret = *options->secret,
                       .remote = remote,
                       .until = until,
                       .timer.fire = on_dial_timer};
    return dial;
}

covey_status dial_start(const connect_options *options, dial_target target, int64_t until,
                        net_dial **dial)
{
    assert_on_loop(options->loop);
    net_dial *made = dial_create(options, target, until);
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

static void admit(net_listener *listener, int fd, dial_target from)
{
    if (listener->unproven_count == listener->most_unproven)
        evict_oldest(listener);
    net_dial *dial = dial_create(&listener->options, from, clock_after(listener->patience));
    if (!dial) {
        close(fd);
        return;
    }
    dial->listener = listener;
    list_append(&listener->unproven, &dial->unproven);
    listener->unproven_count++;
    covey_status status = attempt_begin(dial, fd);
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
        dial_target from = {.length = sizeof from.address};
        int fd = clofork_accept(listening, (struct sockaddr *)&from.address, &from.length);
        if (fd >= 0) {
            admit(listener, fd, from);
            continue;
        }
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
            /* The socket stays readable, so pause rather than spin. If unproven connections hold
             * many descriptors, free one. */
            if (listener->unproven_count > FEW_UNPROVEN)
                evict_oldest(listener);
            (void)event_del(listener->event);
            loop_timer_start(listener->options.loop, &listener->resume, clock_after(RETRY_PAUSE));
        }
        return;
    }
}

static size_t unproven_limit(void)
{
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    (void)getrlimit(RLIMIT_NOFILE, &files);
    size_t share = files.rlim_cur / 4;
    return share < FEW_UNPROVEN ? FEW_UNPROVEN : share < MOST_UNPROVEN ? share : MOST_UNPROVEN;
}

covey_status listener_start(const connect_options *options, int fd, net_listener **listener)
{
    encryption_setting_refresh();
    net_listener *made = malloc(sizeof *made);
    if (!made) {
        close(fd);
        return fail_no_memory();
    }
    *made = (net_listener){.options = *options,
                           .secret = *options->secret,
                           .patience = setting_number(SETTING_LEASE),
                           .fd = fd,
                           .most_unproven = unproven_limit(),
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
