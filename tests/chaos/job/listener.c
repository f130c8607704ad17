/* Receives notes, and checks their order and their bytes. */
#include "tests/chaos/job/seat.h"

#include <stdlib.h>

typedef struct {
    uint32_t id;
    int64_t sent_at;
} last_note;

typedef struct {
    seat seat;
    last_note *from; /* by the sender's life */
    covey_token *kept;
    uint32_t kept_id;
} Listener;

static covey_status on_setup(covey_ctx *ctx, Listener *self, const Setup *setup)
{
    (void)setup;
    self->from = calloc(MOST_LIVES, sizeof *self->from);
    must(self->from ? COVEY_OK : COVEY_NO_MEMORY);
    return seat_take(ctx, LISTENER, &self->seat);
}

static void answer(covey_token *token, uint32_t id)
{
    Covey__Values values = COVEY__VALUES__INIT;
    values.integers = (int64_t[]){id, 1 << own_rank};
    values.n_integers = 2;
    (void)covey_token_reply(token, &values.base);
}

static void order_check(Listener *self, const Note *note)
{
    last_note *last = &self->from[note->sender_life];
    uint32_t previous = note->previous[own_rank], meant_for = note->previous_life[own_rank];
    if (note->id <= last->id)
        breach("promise 1: rank %u handled note %u from rank %u after note %u", own_rank, note->id,
               note->sender_rank, last->id);
    /* Even the loss of a relay excuses no gap. */
    else if (last->id && previous != last->id && (!meant_for || meant_for == self->seat.life) &&
             !harmed_since(own_rank, last->sent_at) &&
             !harmed_since(note->sender_rank, last->sent_at))
        doubt("promise 1: rank %u got note %u from rank %u, but not the %s %u before it", own_rank,
              note->id, note->sender_rank, meant_for ? "direct note" : "cast", previous);
    *last = (last_note){note->id, note->sent_at};
}

static covey_status on_note(covey_ctx *ctx, Listener *self, const Note *note)
{
    fate_seal(note->id, own_rank, FATE_HANDLED);
    order_check(self, note);
    if (pattern_match(note->payload.data, note->payload.len, note->id) != note->payload.len)
        breach("note %u reached rank %u with wrong bytes", note->id, own_rank);
    count(TALLY_NOTES);
    seat_progress(&self->seat);

    if (note->manner == NOTE__MANNER__REFUSE)
        return covey_fail(COVEY_DENIED, "the note asked to be refused");
    if (note->manner == NOTE__MANNER__SLOWLY)
        time_pass(COVEY_MILLISECONDS(1));
    if (note->manner == NOTE__MANNER__NEXT_TICK && !self->kept) {
        self->kept = covey_keep(ctx);
        self->kept_id = note->id;
    } else if (note->manner != NOTE__MANNER__IGNORE) {
        answer(covey_keep(ctx), note->id);
    }
    return COVEY_OK;
}

static covey_status on_dawdle(covey_ctx *ctx, char *self, const Tick *tick)
{
    (void)self, (void)tick;
    for (int64_t until = time_now() + board->lease * 5 / 4; time_now() < until && !board->ending;)
        time_pass(board->tick);
    return covey_exit(ctx, COVEY_OK);
}

COVEY_ACTOR(dawdler, char, COVEY_INIT(Tick, tick, on_dawdle));

static covey_status on_tick(covey_ctx *ctx, Listener *self, const Tick *tick)
{
    (void)tick;
    COVEY_TRY(seat_tick(&self->seat));
    answer(self->kept, self->kept_id);
    self->kept = NULL;
    if (order_take(self->seat.life, ORDER_DAWDLE)) {
        for (int i = 0; i < WORKERS; i++)
            (void)covey_spawn(ctx, &dawdler, NULL, NULL);
        count(TALLY_DAWDLED);
    }
    return COVEY_OK;
}

static void on_cleanup(covey_ctx *ctx, Listener *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_token_drop(self->kept);
    free(self->from);
}

COVEY_ACTOR(listener, Listener, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Note, note, on_note),
            COVEY_ON(Tick, tick, on_tick), COVEY_CLEANUP(on_cleanup));
