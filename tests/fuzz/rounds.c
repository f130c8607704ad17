/*
 * Member 0 of a group of three, whose peers are played by hand. Steps:
 *   c KIND COUNT DTYPE ROOT   it begins a collective, if none is open; with a sum, if that reduces
 *   n BYTES                   a notification on its tag: a round, a round_header and the sender
 *   w OFFSET BYTES            a peer that has mapped its inbox scribbles there
 *
 * Whatever they say, it must keep to the memory that it was given, and leave `from` as it was.
 */
#include "rdma/collective/collective.h"
#include "tests/fuzz/exits.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define RANKS 3
#define TAG 7
#define MOST_ELEMENTS 16384
#define MOST_STEPS 64
#define FIRST_MARK 0xba221e2000000000

typedef struct {
    exchange messages;
    collective open; /* its `messages` is NULL if there is none */
    char *to, *from;
    size_t from_bytes;
    covey_extent state;
    uint64_t version, next_round, marks;
} subject;

static void subject_start(subject *self)
{
    exchange *messages = &self->messages;
    exchange_address addresses[RANKS];
    covey_buffer *others;
    expect_ok(covey_transport_create(NULL, &messages->transport));
    exits_open_to(messages->transport);
    expect_ok(exchange_open(messages, addresses));
    expect_ok(covey_buffer_alloc(messages->transport, addresses->inboxes->bytes, NULL, &others));
    for (uint32_t i = 1; i < RANKS; i++)
        addresses[i] = (exchange_address){{*covey_buffer_handle(others)}, TAG + i, i};
    expect_ok(exchange_connect(messages, 0, RANKS, addresses));
    expect(messages->all_mapped);
}

static void notify(exchange *messages, const void *payload, size_t length)
{
    covey_notification note = {.tag = TAG, .length = MIN(length, sizeof note.payload)};
    memcpy(note.payload, payload, note.length);
    expect_ok(covey_finish(covey_write((covey_view){.buffer = messages->windows->outbox},
                                       covey_buffer_handle(messages->windows->inbox), 0,
                                       COVEY_OPTIONS(covey_transfer_options, .notify = &note))));
}

/* Notifications keep their order, so this sends one more, to the slot that member 0 never reads. */
static void notifications_await(subject *self)
{
    exchange *messages = &self->messages;
    uint64_t mark[] = {0, 0, 0, FIRST_MARK + self->marks++, 0};
    notify(messages, mark, sizeof mark);
    for (bool seen = false; !seen; sched_yield()) {
        lock_take(&messages->lock);
        seen = exchange_header_from(messages, 0, 0)->version == mark[3];
        lock_drop(&messages->lock);
    }
}

static void collective_end(subject *self)
{
    for (size_t i = 0; i < self->from_bytes; i++)
        expect(self->from[i] == 0);
    self->next_round = MAX(self->next_round, self->open.end_round);
    self->from_bytes = 0;
    collective_clear(&self->open);
    free(self->to);
    free(self->from);
    self->to = self->from = NULL;
}

static bool collective_start(subject *self, const script *step)
{
    collective_kind kind = (script_number(step, 0) - 1) % COLLECTIVE_CATCH_UP + 1;
    bool reduces = kind == COLLECTIVE_ALL_REDUCE || kind == COLLECTIVE_REDUCE_SCATTER;
    collective_request request = {.kind = kind,
                                  .count = script_number(step, 1) % MOST_ELEMENTS,
                                  .dtype = reduces ? (uint8_t)script_number(step, 2) : COVEY_U8,
                                  .reduction = reduces,
                                  .root = script_number(step, 3)};
    size_t bytes = request.count * (covey_dtype_bits(request.dtype) / 8);
    bool to_has_all = kind == COLLECTIVE_ALL_TO_ALL || kind == COLLECTIVE_ALL_GATHER;
    bool from_has_all = kind == COLLECTIVE_ALL_TO_ALL || kind == COLLECTIVE_REDUCE_SCATTER;
    request.to = self->to = calloc(to_has_all ? RANKS : 1, bytes);
    self->from_bytes = (from_has_all ? RANKS : 1) * bytes;
    request.from = self->from = calloc(1, self->from_bytes);
    self->state = (covey_extent){self->to, bytes};
    if (kind == COLLECTIVE_CATCH_UP)
        request = (collective_request){
            .kind = kind, .count = 1, .version = &self->version, .parts = &self->state};
    if (!taken(collective_init(&self->open, &self->messages, &request))) {
        collective_end(self);
        return false;
    }
    collective_begin(&self->open, self->next_round);
    return true;
}

static bool collective_move(subject *self)
{
    collective_progress progress = COLLECTIVE_MOVED;
    bool sound = true;
    while (sound && progress == COLLECTIVE_MOVED)
        sound = taken(collective_advance(&self->open, &progress));
    if (!sound || progress == COLLECTIVE_DONE)
        collective_end(self);
    return sound;
}

static bool step_run(subject *self, const script *step)
{
    const exchange_window *window = self->messages.windows;
    uint64_t room = covey_buffer_handle(window->inbox)->bytes, at = script_number(step, 0) % room;
    if (step->command == 'n') {
        notify(&self->messages, step->bytes, step->length);
        notifications_await(self);
    } else if (step->command == 'w' && step->length > sizeof at) {
        memcpy(window->in + at, step->bytes + sizeof at, MIN(step->length - sizeof at, room - at));
    } else if (!self->open.messages && !collective_start(self, step)) {
        return false;
    }
    return !self->open.messages || collective_move(self);
}

bool fuzz_rounds(const char *input, size_t size)
{
    subject self = {.messages = {.tag = TAG, .places = RANKS}, .next_round = 1};
    subject_start(&self);
    bool sound = true;
    size_t steps = 0;
    for (script step = script_open(input, size); script_next(&step);)
        sound &= steps++ < MOST_STEPS && step_run(&self, &step);
    sound &= !self.open.messages || taken(collective_time_out(&self.open));
    collective_end(&self);
    exchange_disconnect(&self.messages);
    exchange_close(&self.messages);
    covey_transport_destroy(self.messages.transport);
    return sound;
}
