#include "bench/channel/session.h"

#include "base/status.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    char backend[16];
    uint64_t bytes;
} settings;

typedef struct {
    uint8_t bytes[COVEY_CHANNEL_BIND_BYTES];
    size_t length;
    covey_handle memory;
} offer;

typedef struct {
    enum {
        CHECK,
        EXPECT_STREAM,
        EXPECT_PUTS
    } what;
    uint64_t number;
} order;

static covey_status end_open(channel_session *self, const settings *chosen)
{
    const char *backend = chosen->backend[0] ? chosen->backend : NULL;
    self->bytes = chosen->bytes;
    COVEY_TRY(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .backend = backend),
                                     &self->transport));
    COVEY_TRY(covey_buffer_alloc(self->transport, self->bytes, NULL, &self->memory));
    COVEY_TRY(covey_channel_create(self->transport,
                                   COVEY_OPTIONS(covey_channel_options, .window = self->memory),
                                   &self->channel));
    offer ours = {.memory = *covey_buffer_handle(self->memory)}, theirs;
    COVEY_TRY(covey_channel_bind(self->channel, ours.bytes, &ours.length));
    COVEY_TRY(bench_send(&self->peer, &ours, sizeof ours));
    COVEY_TRY(bench_receive(&self->peer, &theirs, sizeof theirs));
    self->peer_memory = theirs.memory;
    return covey_finish(covey_channel_connect(self->channel, theirs.bytes, theirs.length, 0));
}

static void end_close(channel_session *self)
{
    (void)covey_finish(covey_channel_close(self->channel, COVEY_SECONDS(10)));
    covey_transport_destroy(self->transport);
}

/* ---- The peer ---- */

static covey_status puts_answer(channel_session *self, uint64_t count)
{
    const uint64_t *word = covey_buffer_data(self->memory);
    while (count--) {
        COVEY_TRY(covey_channel_wait_signal(self->channel, ++self->signal, 0));
        if (*word != self->signal)
            return fail(COVEY_CORRUPT, "signal %" PRIu64 " came before its data", self->signal);
        COVEY_TRY(covey_channel_put(self->channel, (covey_view){0}, 0, self->signal, 0));
    }
    return COVEY_OK;
}

/* Says that it is ready before timed work, and that it is done after a check. */
static covey_status order_obey(channel_session *self, order given)
{
    uint64_t *words = covey_buffer_data(self->memory);
    for (uint64_t i = 0; given.what == CHECK && i < self->bytes / sizeof *words; i++) {
        if (words[i] != i + given.number)
            return fail(COVEY_CORRUPT, "word %" PRIu64 " arrived wrong", i);
    }
    COVEY_TRY(bench_send(&self->peer, "", 1));
    if (given.what != EXPECT_STREAM)
        return given.what == EXPECT_PUTS ? puts_answer(self, given.number) : COVEY_OK;
    COVEY_TRY(covey_channel_receive(self->channel, words, self->bytes, 0));
    return covey_channel_send(self->channel, "", 1, 0);
}

BENCH_PEER(channel_peer)
{
    channel_session self = {.peer = *parent};
    settings chosen;
    COVEY_TRY(bench_receive(parent, &chosen, sizeof chosen));
    COVEY_TRY(end_open(&self, &chosen));
    for (order given; bench_receive(parent, &given, sizeof given) == COVEY_OK;)
        COVEY_TRY(order_obey(&self, given));
    end_close(&self);
    return COVEY_OK;
}

/* ---- The workload's side ---- */

covey_status channel_session_open(const char *backend, uint64_t bytes, channel_session *session)
{
    settings chosen = {.bytes = bytes};
    (void)snprintf(chosen.backend, sizeof chosen.backend, "%s", backend ? backend : "");
    *session = (channel_session){0};
    COVEY_TRY(bench_peer_start("channel_peer", &session->peer));
    COVEY_TRY(bench_send(&session->peer, &chosen, sizeof chosen));
    return end_open(session, &chosen);
}

covey_status channel_session_close(channel_session *session, covey_status status)
{
    char message[ERROR_MESSAGE_BYTES];
    (void)snprintf(message, sizeof message, "%s", error_for(status));
    end_close(session);
    covey_status ending = session->peer.pid ? bench_peer_finish(&session->peer) : COVEY_OK;
    return status == COVEY_OK ? ending : fail(status, "%s", message);
}

void channel_session_fill(channel_session *session, uint64_t seed)
{
    uint64_t *words = covey_buffer_data(session->memory);
    for (uint64_t i = 0; i < session->bytes / sizeof *words; i++)
        words[i] = i + seed;
}

static covey_status order_give(channel_session *session, order given)
{
    char answer;
    COVEY_TRY(bench_send(&session->peer, &given, sizeof given));
    return bench_receive(&session->peer, &answer, 1);
}

covey_status channel_session_check(channel_session *session, uint64_t seed)
{
    return order_give(session, (order){CHECK, seed});
}

covey_status channel_session_expect_stream(channel_session *session)
{
    return order_give(session, (order){EXPECT_STREAM, 0});
}

covey_status channel_session_expect_puts(channel_session *session, uint64_t count)
{
    return order_give(session, (order){EXPECT_PUTS, count});
}
