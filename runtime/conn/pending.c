#include "conn/pending.h"

#include "base/clock.h"
#include "base/status.h"
#include "conn/tls.h"

#include <stdlib.h>

#define LONGEST_HELLO ((size_t)8 << 10) /* a refusal brings an error message */
#define PARKED_RETRY COVEY_MILLISECONDS(10)

/* Of that pause, or thousands of parked connections would slow the dials that they await. */
#define PARKED_DOUBLINGS 5

struct pending_conn {
    list_node node;
    pending_set *set;
    const pending_events *events;
    void *arg;
    net_dial *dial;
    conn_stream *stream;
    framer in, out; /* `out` holds the dialer's hello until the handshake is done */
    arena memory;
    void *hello; /* the latest that was heard */
    bool parked;
    unsigned doublings;
    uint64_t dialer_id; /* while it is parked */
    loop_timer timer;
    int64_t until;
};

void pending_close(pending_conn *pending)
{
    if (!pending)
        return;
    assert_on_loop(pending->set->loop);
    list_remove(&pending->node);
    (void)loop_timer_stop(pending->set->loop, &pending->timer);
    dial_cancel(pending->dial);
    conn_stream_close(pending->stream);
    framer_clear(&pending->in);
    framer_clear(&pending->out);
    arena_clear(&pending->memory);
    free(pending);
}

void pending_close_accepted(pending_set *set)
{
    LIST_FOR_EACH (node, &set->accepted)
        pending_close(CONTAINER_OF(node, pending_conn, node));
}

conn_stream *pending_take_stream(pending_conn *pending)
{
    conn_stream *stream = pending->stream;
    pending->stream = NULL;
    tls_keep_buffers(stream, pending->set->loop);
    return stream;
}

static void pending_fail(pending_conn *pending, covey_status status)
{
    const pending_events *events = pending->events;
    void *arg = pending->arg;
    bool connected = pending->stream;
    pending_close(pending);
    if (events->failed)
        events->failed(arg, status, connected);
}

/* ---- Waiting for a hello ---- */

static void hello_offer(pending_conn *pending)
{
    (void)loop_timer_stop(pending->set->loop, &pending->timer);
    pending->parked = false;
    pending->events->heard(pending->arg, pending, pending->hello);
}

static void on_readable(void *arg)
{
    pending_conn *pending = arg;
    if (pending->parked) { /* its dialer awaits an answer, so this can only be the end */
        pending_fail(pending, fail(COVEY_PEER_LOST, "it closed the connection"));
        return;
    }
    arena_clear(&pending->memory);
    covey_status status = packet_poll(&pending->in, pending->stream, LONGEST_HELLO,
                                      pending->set->hello_type, &pending->memory, &pending->hello);
    if (status == COVEY_OK)
        hello_offer(pending);
    else if (status != COVEY_PENDING)
        pending_fail(pending, status);
}

static void on_timer(loop_timer *timer)
{
    pending_conn *pending = CONTAINER_OF(timer, pending_conn, timer);
    if (pending->parked && clock_now() < pending->until)
        hello_offer(pending);
    else
        pending_fail(pending, fail(COVEY_PEER_LOST, "it did not answer a hello"));
}

static covey_status hello_await(pending_conn *pending)
{
    pending_set *set = pending->set;
    pending->parked = false;
    pending->until = clock_after(set->patience);
    loop_timer_start(set->loop, &pending->timer, pending->until);
    return conn_stream_watch(pending->stream, set->loop, on_readable, NULL, pending);
}

/* A hello is so small that a connection with nothing else to send takes all of it. */
static covey_status hello_flush(pending_conn *pending)
{
    int error = framer_send(&pending->out, pending->stream);
    return error ? fail(COVEY_PEER_LOST, "%s", conn_stream_error_text(error))
                 : hello_await(pending);
}

covey_status pending_send(pending_conn *pending, const ProtobufCMessage *hello)
{
    COVEY_TRY(framer_add_message(&pending->out, hello, NULL, 0));
    return hello_flush(pending);
}

/* ---- Two dials that cross ---- */

void pending_park(pending_conn *pending, uint64_t dialer_id)
{
    pending->parked = true;
    pending->dialer_id = dialer_id;
    loop_timer_start(pending->set->loop, &pending->timer,
                     clock_after(PARKED_RETRY << pending->doublings));
    pending->doublings += pending->doublings < PARKED_DOUBLINGS;
}

bool pending_break_tie(pending_conn *pending, uint64_t own_id, uint64_t dialer_id)
{
    bool ours_stays = own_id < dialer_id;
    if (ours_stays)
        pending_park(pending, dialer_id);
    return ours_stays;
}

pending_conn *pending_find_parked(pending_set *set, uint64_t dialer_id, const void **hello)
{
    LIST_FOR_EACH (node, &set->accepted) {
        pending_conn *pending = CONTAINER_OF(node, pending_conn, node);
        if (pending->parked && pending->dialer_id == dialer_id) {
            *hello = pending->hello;
            return pending;
        }
    }
    return NULL;
}

/* ---- Dialing and accepting ---- */

static pending_conn *pending_create(pending_set *set, const pending_events *events, void *arg)
{
    assert_on_loop(set->loop);
    pending_conn *pending = malloc(sizeof *pending);
    if (!pending)
        return NULL;
    *pending = (pending_conn){.set = set, .events = events, .arg = arg, .timer.fire = on_timer};
    list_init(&pending->node);
    return pending;
}

static void on_connected(void *arg, conn_stream *stream, covey_status status)
{
    pending_conn *pending = arg;
    pending->dial = NULL;
    pending->stream = stream;
    if (status == COVEY_OK)
        status = hello_flush(pending);
    if (status != COVEY_OK)
        pending_fail(pending, status);
}

void pending_accept(void *arg, conn_stream *stream, covey_status status)
{
    pending_set *set = arg;
    pending_conn *pending = pending_create(set, set->events, set->arg);
    if (!pending) {
        conn_stream_close(stream);
        return;
    }
    list_append(&set->accepted, &pending->node);
    on_connected(pending, stream, status);
}

covey_status pending_dial(pending_set *set, const pending_dial_options *options,
                          pending_conn **pending)
{
    pending_conn *made = pending_create(set, options->events, options->arg);
    if (!made)
        return fail_no_memory();
    connect_options dialing = {set->loop,    options->secret, options->purpose,
                               on_connected, .arg = made,     .pass = options->pass};
    covey_status status = framer_add_message(&made->out, options->hello, NULL, 0);
    if (status == COVEY_OK)
        status = dial_start(&dialing, options->target, options->until, &made->dial);
    if (status == COVEY_OK)
        *pending = made;
    else
        pending_close(made);
    return status;
}
