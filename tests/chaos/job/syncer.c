/*
 * Weight sync. One host's ranks publish row shards when the controller says. The others subscribe:
 * alone to the whole, or as their host's group to column shards; in place, or with a spare; in the
 * trainers' fp32, or in bf16; by whole copies, or by deltas.
 */
#include "tests/chaos/job/seat.h"

#include <covey/weights.h>
#include <stdio.h>

#define COLUMNS 256
#define TIMEOUT (board->lease / 2)

typedef struct {
    seat seat;
    covey_ref hub;
    covey_tensors *sets[2];
    covey_weights *end;
    uint64_t version;
} Syncer;

static bool is_trainer(void)
{
    return own_rank / PROCS_PER_HOST == board->trainer_host;
}

/* The same for both ranks of a host, and for all their lives. */
static bool host_trait(uint32_t which)
{
    uint64_t dice = board->seed + own_rank / PROCS_PER_HOST * 4 + which;
    return one_in(&dice, 2);
}

static bool is_grouped(void)
{
    return !is_trainer() && host_trait(0);
}

static bool is_narrow(void)
{
    return !is_trainer() && host_trait(2);
}

static covey_tensors *set_create(covey_ctx *ctx)
{
    covey_block block = {.name = "matrix",
                         .layout = {.dtype = is_narrow() ? COVEY_BF16 : COVEY_F32,
                                    .dims = 2,
                                    .shape = {2 * board->largest_bytes / COLUMNS / 4, COLUMNS}}};
    if (is_trainer() || is_grouped())
        must(covey_block_shard(&block, is_grouped(), own_rank % PROCS_PER_HOST, PROCS_PER_HOST));
    covey_transport *transport;
    covey_tensors *set;
    must(covey_transport_of(ctx, &transport));
    must(covey_tensors_create(transport, &block, 1, NULL, &set));
    return set;
}

/*
 * The bits of a finite fp32. Each version changes one element in 32, which suits a delta, and
 * every eighth changes them all.
 */
static uint32_t element_at(uint64_t version, uint64_t index)
{
    uint64_t changed_at = version - (version + index) % 32;
    return (uint32_t)(pattern_word(changed_at + (version / 8 << 20), index) >> 32) & ~(1U << 30);
}

/* To nearest, and ties to even. */
static uint16_t bf16_of(uint32_t bits)
{
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Fills the set with a version, or else counts the elements that are not that version's. */
static size_t set_visit(const covey_tensors *set, uint64_t version, bool fill)
{
    const covey_block *block = covey_tensors_block(set, 0);
    bool narrow = is_narrow();
    size_t at = 0, wrong = 0;
    for (int64_t row = 0; row < block->layout.shape[0]; row++) {
        uint64_t index = (uint64_t)((block->start[0] + row) * COLUMNS + block->start[1]);
        for (int64_t column = 0; column < block->layout.shape[1]; column++, at++) {
            uint32_t bits = element_at(version, index++);
            if (fill)
                ((uint32_t *)block->data)[at] = bits;
            else if (narrow)
                wrong += ((uint16_t *)block->data)[at] != bf16_of(bits);
            else
                wrong += ((uint32_t *)block->data)[at] != bits;
        }
    }
    return wrong;
}

static void end_open(covey_ctx *ctx, Syncer *self)
{
    size_t rank = own_rank % PROCS_PER_HOST;
    char group[16];
    snprintf(group, sizeof group, "host %u", own_rank / PROCS_PER_HOST);
    covey_subscriber_options options =
        *COVEY_OPTIONS(covey_subscriber_options, .spare = self->sets[1],
                       .backend = board->softroce ? "verbs" : NULL,
                       .delta = host_trait(3) ? COVEY_DELTA_ALWAYS : COVEY_DELTA_AUTO);
    if (is_grouped()) {
        options.group = group;
        options.rank = rank;
        options.ranks = PROCS_PER_HOST;
    }
    self->version = 0;
    covey_status status =
        is_trainer()
            ? covey_weights_publisher(
                  ctx, self->hub, self->sets[0],
                  COVEY_OPTIONS(covey_publisher_options, .rank = rank, .ranks = PROCS_PER_HOST),
                  &self->end)
            : covey_weights_subscriber(ctx, self->hub, self->sets[0], &options, &self->end);
    if (status != COVEY_OK && !harmed_since(own_rank, time_now()))
        must(status);
}

static void end_close(Syncer *self)
{
    (void)covey_finish(watched(covey_weights_close(self->end), COVEY_FOREVER, "a weights' close"));
    self->end = NULL;
}

static covey_status on_setup(covey_ctx *ctx, Syncer *self, const Setup *setup)
{
    self->hub = covey_ref_from_message(setup->hub);
    self->sets[0] = set_create(ctx);
    self->sets[1] = !is_trainer() && host_trait(1) ? set_create(ctx) : NULL;
    end_open(ctx, self);
    return seat_take(ctx, SYNCER, &self->seat);
}

static void on_cleanup(covey_ctx *ctx, Syncer *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    end_close(self);
    covey_tensors_release(self->sets[0]);
    covey_tensors_release(self->sets[1]);
}

/*
 * A sync depends on many ranks, and on how in step they are, so it may fail at any time. What it
 * must do is succeed again once the faults have ceased, which the director sees to.
 */
static covey_status sync_await(covey_ctx *ctx, Syncer *self, covey_future *sync, const char *what)
{
    int64_t began = time_now();
    cue_give(own_rank);
    covey_status status = covey_finish(watched(sync, TIMEOUT, "%s of the weights", what));
    if (status == COVEY_OK)
        return status;
    message_check(what, status);
    printf("%s failed: %s\n", what, covey_error());
    if (status != COVEY_DEADLINE && harmed_since(own_rank, began) && strstr(covey_error(), "hub")) {
        end_close(self);
        end_open(ctx, self);
    }
    return status;
}

static covey_status on_publish(covey_ctx *ctx, Syncer *self, const Publish *publish)
{
    if (covey_cancelled(ctx) || !self->end)
        return covey_reply(ctx, NULL);
    covey_weights_withdraw(self->end);
    (void)set_visit(self->sets[0], publish->version, true);
    covey_future *sync = covey_weights_publish(
        self->end, publish->version,
        COVEY_OPTIONS(covey_sync_options, .timeout = TIMEOUT, .keep = publish->version % 2));
    if (sync_await(ctx, self, sync, "a publish") == COVEY_OK)
        seat_progress(&self->seat);
    return covey_reply(ctx, NULL);
}

static covey_status on_tick(covey_ctx *ctx, Syncer *self, const Tick *tick)
{
    (void)tick;
    COVEY_TRY(seat_tick(&self->seat));
    if (is_trainer() || board->resting || !self->end)
        return COVEY_OK;
    covey_future *sync =
        covey_weights_update(self->end, 0, COVEY_OPTIONS(covey_sync_options, .timeout = TIMEOUT));
    covey_status status = sync_await(ctx, self, sync, "an update");
    uint64_t version = 0;
    const covey_tensors *current = self->end ? covey_weights_current(self->end, &version) : NULL;
    if (current ? version < self->version : status == COVEY_OK)
        breach("rank %u went from version %zu of the weights to %zu", own_rank,
               (size_t)self->version, (size_t)version);
    if (!current || (version == self->version && !one_in(&self->seat.dice, 8)))
        return COVEY_OK;
    size_t wrong = set_visit(current, version, false);
    if (wrong)
        breach("promise 6: rank %u serves version %zu of the weights with %zu wrong elements",
               own_rank, (size_t)version, wrong);
    if (one_in(&self->seat.dice, 8) &&
        covey_finish(watched(covey_weights_verify(self->end, NULL), COVEY_FOREVER, "a verify")) ==
            COVEY_CORRUPT)
        breach("rank %u has the right weights, but is told: %s", own_rank, covey_error());
    if (version > self->version) {
        covey_weights_report report = {.size = sizeof report};
        must(covey_weights_last(self->end, &report));
        count(TALLY_VERSIONS);
        board->tallies[TALLY_DELTAS] += report.delta;
        board->tallies[TALLY_CONVERSIONS] += is_narrow();
        seat_progress(&self->seat);
    }
    self->version = version;
    return COVEY_OK;
}

COVEY_ACTOR(syncer, Syncer, COVEY_INIT(Setup, setup, on_setup), COVEY_ON(Tick, tick, on_tick),
            COVEY_ON(Publish, publish, on_publish), COVEY_CLEANUP(on_cleanup), COVEY_DEDICATED);
