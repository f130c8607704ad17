/* Sends, casts, calls and floods the listeners, without ever waiting, and checks each outcome. */
#include "tests/chaos/job/seat.h"

#include <stdio.h>
#include <stdlib.h>

#define NOTES_PER_TICK 3
#define MOST_OPEN 48
#define LARGE_BYTES (96 << 10)
#define FLOOD_NOTE_BYTES (12 << 10)

/* What docs/guarantees.md lets one sender and one mailbox hold, for small messages on one way. */
#define FLOOD_NOTES ((MAILBOX_BYTES + 4 * WINDOW_BYTES + (256 << 10)) / FLOOD_NOTE_BYTES + 5)

typedef struct {
    seat seat;
    covey_mesh *listeners;
    uint32_t previous[MOST_RANKS], previous_life[MOST_RANKS];
    uint32_t open;
    uint8_t payload[LARGE_BYTES];
} Talker;

/* Where a note goes: through a slice, or else direct to one life. */
typedef struct {
    covey_mesh *slice;
    uint32_t life;
    uint32_t ranks[MOST_RANKS], count;
    int64_t chosen_at;
} audience;

typedef struct {
    audience to;
    uint32_t id;
    Note__Manner manner;
    covey_duration timeout;
    bool reduced, cancelled;
} open_call;

static covey_status on_setup(covey_ctx *ctx, Talker *self, const Setup *setup)
{
    must(covey_mesh_from_message(ctx, setup->listeners, &self->listeners));
    return seat_take(ctx, TALKER, &self->seat);
}

static audience audience_choose(Talker *self)
{
    uint64_t *dice = &self->seat.dice;
    audience to = {.chosen_at = time_now()};
    if (one_in(dice, 2)) {
        to.ranks[to.count++] = rank_choose(&self->seat);
        if ((to.life = board->ranks[to.ranks[0]].lives[LISTENER]))
            return to;
        to.count = 0;
    }
    uint32_t host = dice_below(dice, board->hosts), proc = dice_below(dice, PROCS_PER_HOST);
    uint32_t hosts_end = dice_between(dice, host + 1, board->hosts),
             step = dice_between(dice, 1, 2);
    uint32_t procs_end = dice_between(dice, proc + 1, PROCS_PER_HOST);
    char selection[64];
    snprintf(selection, sizeof selection, "%s=%u:%u:%u,procs=%u:%u", host_dimension(), host,
             hosts_end, step, proc, procs_end);
    must(covey_mesh_slice(self->listeners, selection, &to.slice));
    for (; host < hosts_end; host += step) {
        for (uint32_t each = proc; each < procs_end; each++)
            to.ranks[to.count++] = host * PROCS_PER_HOST + each;
    }
    return to;
}

static Note note_make(Talker *self, const audience *to, Note__Manner manner, size_t bytes)
{
    Note note = NOTE__INIT;
    note.id = (uint32_t)++board->last_note;
    note.sender_life = self->seat.life;
    note.sender_rank = own_rank;
    note.sent_at = to->chosen_at;
    note.previous = self->previous;
    note.previous_life = self->previous_life;
    note.n_previous = note.n_previous_life = rank_count();
    note.manner = manner;
    note.rank = to->slice ? MOST_RANKS : to->ranks[0];
    pattern_fill(self->payload, bytes, note.id);
    note.payload = (ProtobufCBinaryData){bytes, self->payload};
    return note;
}

/* Notes what a send or call said at once. Returns whether the note has left. */
static bool note_account(Talker *self, const audience *to, uint32_t id, covey_status status)
{
    bool refused = status == COVEY_FULL || status == COVEY_NOT_DELIVERED;
    if (status == COVEY_FULL)
        message_check("a send", status);
    for (uint32_t i = 0; i < to->count; i++) {
        if (refused) {
            fate_seal(id, to->ranks[i], FATE_REFUSED);
        } else {
            self->previous[to->ranks[i]] = id;
            self->previous_life[to->ranks[i]] = to->life;
        }
    }
    return !refused;
}

static covey_status note_send(covey_ctx *ctx, Talker *self, const audience *to, const Note *note)
{
    covey_status status = to->slice ? covey_mesh_send(ctx, to->slice, &note->base)
                                    : covey_send(ctx, board->lives[to->life].ref, &note->base);
    if (status != COVEY_FULL)
        (void)outcome_check(
            &(errand){"a send", to->ranks[0], to->chosen_at, .timeout = COVEY_FOREVER}, status);
    if (note_account(self, to, note->id, status))
        count(to->slice ? TALLY_CASTS : TALLY_SENDS);
    return status;
}

static covey_status on_undelivered(covey_ctx *ctx, Talker *self, const Covey__Undelivered *bounce)
{
    (void)ctx;
    covey_status status = covey_fail(bounce->status, "%s", bounce->reason);
    message_check("a notice of an undelivered message", status);
    const Covey__Raw *raw = bounce->message;
    Note *note = raw ? note__unpack(NULL, raw->data.len, raw->data.data) : NULL;
    if (!note)
        return COVEY_OK;
    uint32_t rank = note->rank;
    for (uint32_t each = 0; each < rank_count() && rank == MOST_RANKS; each++) {
        if (covey_ref_equal(covey_mesh_ref(self->listeners, each),
                            covey_ref_from_message(bounce->to)))
            rank = each;
    }
    if (rank < MOST_RANKS) { /* else it has been respawned since */
        (void)outcome_check(&(errand){note->rank == rank ? "a send" : "a cast", rank, note->sent_at,
                                      COVEY_FOREVER, .relayed = note->rank != rank},
                            covey_fail(status, "%s", bounce->reason));
        if (status == COVEY_NOT_DELIVERED) {
            fate_seal(note->id, rank, FATE_REFUSED);
            count(TALLY_REFUSALS);
        }
    }
    note__free_unpacked(note, NULL);
    return COVEY_OK;
}

/* ---- Calls ---- */

static void values_check(covey_future *future, size_t index, int64_t ids, int64_t rank_bits)
{
    const Covey__Values *values = COVEY_REPLY(future, index, Covey__Values, covey__values);
    if (!values || values->n_integers != 2 || values->integers[0] != ids ||
        values->integers[1] != rank_bits)
        breach("promise 2: a call from rank %u got an answer that is not its own", own_rank);
}

static void result_check(const open_call *call, covey_future *future, size_t index)
{
    uint32_t rank = call->to.ranks[index];
    covey_status whole = covey_wait(future), status = covey_future_result(future, index);
    covey_status answered = call->manner == NOTE__MANNER__REFUSE   ? COVEY_DENIED
                            : call->manner == NOTE__MANNER__IGNORE ? COVEY_NO_REPLY
                                                                   : COVEY_OK;
    const char *what = call->to.slice ? "a mesh call" : "a call";
    /* A reduction cancels its other ranks when one fails, and that one's result is checked. */
    bool cancelled = call->cancelled || (call->reduced && whole != COVEY_CANCELLED);
    if (status == answered || (status == COVEY_CANCELLED && cancelled)) {
        if (status != COVEY_OK)
            message_check(what, status);
    } else if (status == COVEY_OK) {
        breach("promise 2: rank %u answered note %u, which it was not to", rank, call->id);
    } else if (outcome_check(&(errand){what, rank, call->to.chosen_at, call->timeout,
                                       .relayed = call->to.slice},
                             status) == COVEY_NOT_DELIVERED) {
        fate_seal(call->id, rank, FATE_REFUSED);
        count(TALLY_REFUSALS);
    }
    if (status != answered)
        return;
    if (fate_is_open(call->id, rank))
        breach("promise 2: note %u was answered for rank %u, which never saw it", call->id, rank);
    if (status == COVEY_OK && !call->reduced)
        values_check(future, index, call->id, 1 << rank);
    count(TALLY_ANSWERS);
}

static covey_status on_called(covey_ctx *ctx, void *state, covey_future *future, void *arg)
{
    (void)ctx;
    Talker *self = state;
    open_call *call = arg;
    int64_t rank_bits = 0;
    for (size_t i = 0; i < call->to.count; i++) {
        result_check(call, future, i);
        rank_bits |= 1 << call->to.ranks[i];
    }
    if (covey_wait(future) == COVEY_OK)
        seat_progress(&self->seat);
    if (covey_wait(future) == COVEY_OK && call->reduced) {
        values_check(future, 0, (int64_t)call->id * call->to.count, rank_bits);
        count(TALLY_REDUCES);
    }
    self->open--;
    free(call);
    return COVEY_OK;
}

static void note_call(covey_ctx *ctx, Talker *self, const audience *to, const Note *note)
{
    uint64_t *dice = &self->seat.dice;
    open_call made = {*to,
                      note->id,
                      note->manner,
                      timeout_choose(&self->seat),
                      .reduced = to->slice && one_in(dice, 3),
                      .cancelled = one_in(dice, 16)};
    covey_future *future =
        made.reduced ? covey_mesh_reduce(ctx, to->slice, &note->base, COVEY_SUM, made.timeout)
        : to->slice  ? covey_mesh_call(ctx, to->slice, &note->base, made.timeout)
                     : covey_call(ctx, board->lives[to->life].ref, &note->base, made.timeout);
    if (!note_account(self, to, note->id,
                      covey_wait_for(future, 0) == COVEY_FULL ? COVEY_FULL : COVEY_OK)) {
        covey_future_release(future);
        return;
    }
    watched(future, made.timeout, "%s with note %u, to ranks from %u to %u",
            to->slice ? "a mesh call" : "a call", note->id, to->ranks[0], to->ranks[to->count - 1]);
    if (made.cancelled)
        covey_future_cancel(future);
    open_call *call = malloc(sizeof *call);
    must(call ? COVEY_OK : COVEY_NO_MEMORY);
    *call = made;
    self->open++;
    (void)covey_then(ctx, future, on_called, call,
                     COVEY_OPTIONS(covey_then_options, .discard = free));
}

/* ---- Floods ---- */

static covey_status on_room(covey_ctx *ctx, void *state, covey_future *future, void *arg)
{
    (void)ctx, (void)arg;
    ((Talker *)state)->open--;
    covey_status status = covey_wait(future);
    if (status == COVEY_OK)
        count(TALLY_FLOODS);
    else
        message_check("a wait for room", status);
    return COVEY_OK;
}

static void flood(covey_ctx *ctx, Talker *self, const audience *to)
{
    uint32_t ids[FLOOD_NOTES + 1];
    covey_status status = COVEY_OK;
    for (size_t sent = 0; status == COVEY_OK && sent < 2 * FLOOD_NOTES; sent++) {
        Note note = note_make(self, to, NOTE__MANNER__SLOWLY, FLOOD_NOTE_BYTES);
        status = note_send(ctx, self, to, &note);
        ids[sent % (FLOOD_NOTES + 1)] = note.id;
        if (status != COVEY_OK || sent < FLOOD_NOTES)
            continue;
        uint32_t oldest = ids[(sent + 1) % (FLOOD_NOTES + 1)], rank = to->ranks[0];
        if (fate_is_open(oldest, rank) && !harmed_since(rank, to->chosen_at) &&
            !harmed_since(own_rank, to->chosen_at))
            doubt("promise 3: rank %u has %d notes on their way to rank %u, and is not told FULL",
                  own_rank, FLOOD_NOTES, rank);
    }
    if (status != COVEY_FULL)
        return;
    covey_future *room =
        to->slice ? covey_mesh_room(ctx, to->slice) : covey_room(ctx, board->lives[to->life].ref);
    watched(room, COVEY_FOREVER, "room %s ranks from %u to %u", to->slice ? "to cast to" : "at",
            to->ranks[0], to->ranks[to->count - 1]);
    self->open++;
    (void)covey_then(ctx, room, on_room, NULL, NULL);
}

static covey_status on_tick(covey_ctx *ctx, Talker *self, const Tick *tick)
{
    (void)tick;
    uint64_t *dice = &self->seat.dice;
    for (int i = 0; i < NOTES_PER_TICK && !board->resting; i++) {
        audience to = audience_choose(self);
        size_t bytes = 8 * dice_below(dice, one_in(dice, 24) ? LARGE_BYTES / 8 : 32);
        if (self->open < MOST_OPEN && one_in(dice, 600)) {
            flood(ctx, self, &to);
        } else if (self->open < MOST_OPEN && one_in(dice, 2)) {
            Note__Manner manner = one_in(dice, 3) ? dice_below(dice, NOTE__MANNER__IGNORE + 1) : 0;
            Note note = note_make(self, &to, manner, bytes);
            note_call(ctx, self, &to, &note);
        } else {
            Note note = note_make(self, &to, NOTE__MANNER__ANSWER, bytes);
            (void)note_send(ctx, self, &to, &note);
        }
        covey_mesh_release(to.slice);
    }
    return seat_tick(&self->seat);
}

static void on_cleanup(covey_ctx *ctx, Talker *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_mesh_release(self->listeners);
}

COVEY_ACTOR(talker, Talker, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Tick, tick, on_tick),
            COVEY_ON(Covey__Undelivered, covey__undelivered, on_undelivered),
            COVEY_CLEANUP(on_cleanup));
