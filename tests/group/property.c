/*
 * Every rank draws the same collectives from the seed, and any rank's input is a function of that.
 * So each can work out what it should get. Several are open at a time.
 */
#include "tests/group/job.h"
#include "tests/group/plain.h"

#include <covey/cuda.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    TRIALS = 90,
    MOST_OPEN = 3,
    GUARD = 24, /* bytes before and after `to`, which must stay as they were */
    FILLER = 0xa5,
    SAMPLES = 20000, /* of a reduction that has more elements, about so many are compared */
};

typedef enum {
    ALL_REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    ALL_GATHER,
    ALL_TO_ALL,
    BARRIER,
    KINDS
} trial_kind;

typedef struct {
    uint64_t seed, count;
    trial_kind kind;
    covey_dtype dtype;
    covey_reduction reduction;
    size_t element_bytes, root, rank, ranks;
    covey_device device;
    char *memory; /* a guard, the larger of `to` and `from`, a guard, and the other if apart */
    uint64_t to, from, to_count, from_count, span; /* offsets in it, and sizes */
    covey_future *future;
} trial;

static uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * 0x7fb5d329728ea185U + 0x9e3779b97f4a7c15U;
    value = (value ^ value >> 27) * 0x81dadef4bc2dd44dU;
    return value ^ value >> 33;
}

static uint64_t draw(uint64_t *state, uint64_t bound)
{
    return (*state = mix(*state)) % bound;
}

/*
 * Half of the trials take any bits, with NaNs and subnormals. In the rest the floats have like
 * sizes, so that the order of a sum matters.
 */
static uint64_t input_of(const trial *self, size_t rank, uint64_t index)
{
    unsigned bits = 8 * (unsigned)self->element_bytes;
    uint64_t value = mix(self->seed + mix(index * 16 + rank)) >> (64 - bits);
    return self->seed & 1 ? value : value & ~((uint64_t)(bits == 64 ? 0x7f : 0x1c) << (bits - 8));
}

static uint64_t expected_at(const trial *self, uint64_t index)
{
    uint64_t inputs[16], block = index / self->count, within = index % self->count;
    if (self->kind == BROADCAST)
        return input_of(self, self->root, index);
    if (self->kind == ALL_GATHER)
        return input_of(self, block, within);
    if (self->kind == ALL_TO_ALL)
        return input_of(self, block, self->rank * self->count + within);
    index += self->kind == REDUCE_SCATTER ? self->rank * self->count : 0;
    for (size_t rank = 0; rank < self->ranks; rank++)
        inputs[rank] = input_of(self, rank, index);
    return plain_reduce(self->dtype, self->reduction, inputs, self->ranks);
}

/* The first of each kind are the largest, and take several rounds. */
static void trial_draw(trial *self, uint64_t *state, size_t number, uint64_t largest)
{
    static const covey_dtype dtypes[] = {COVEY_F32, COVEY_BF16, COVEY_F16, COVEY_F64,
                                         COVEY_I8,  COVEY_U8,   COVEY_I16, COVEY_U16,
                                         COVEY_I32, COVEY_U32,  COVEY_I64, COVEY_U64};
    self->seed = draw(state, UINT64_MAX);
    self->kind = (trial_kind)(number < KINDS ? number : draw(state, 2) * draw(state, KINDS));
    self->dtype = number < KINDS && number ? COVEY_F64 : dtypes[draw(state, number ? 12 : 2)];
    self->element_bytes = covey_dtype_bits(self->dtype) / 8;
    self->reduction = (covey_reduction)(COVEY_SUM + draw(state, 4));
    self->root = draw(state, self->ranks);
    bool is_whole = self->kind == ALL_REDUCE || self->kind == BROADCAST;
    uint64_t most = largest / self->element_bytes / (is_whole ? 1 : 4);
    self->count = number < KINDS ? (most - draw(state, most / 8)) | 1
                                 : draw(state, (uint64_t)4 << draw(state, 13)) % most;
    self->count *= self->kind != BARRIER;
    bool to_has_all = self->kind == ALL_GATHER || self->kind == ALL_TO_ALL;
    bool from_has_all = self->kind == REDUCE_SCATTER || self->kind == ALL_TO_ALL;
    self->to_count = self->count * (to_has_all ? self->ranks : 1);
    self->from_count = self->count * (from_has_all ? self->ranks : 1);
    self->span = self->count * (is_whole ? 1 : self->ranks) * self->element_bytes;

    uint64_t own = self->rank * self->count * self->element_bytes;
    bool in_place = self->kind == BROADCAST || mix(self->seed + self->rank) % 2;
    self->to = GUARD + (in_place && self->from_count > self->to_count ? own : 0);
    self->from = in_place ? GUARD + (self->to_count > self->from_count ? own : 0)
                          : GUARD + self->span + GUARD;
}

static uint64_t trial_bytes(const trial *self)
{
    return 2 * (self->span + GUARD);
}

/* What the memory holds before the collective. */
static char *image_make(const trial *self)
{
    char *image = malloc(trial_bytes(self));
    if (!image)
        return NULL;
    memset(image, FILLER, trial_bytes(self));
    for (uint64_t i = 0; i < self->from_count; i++) {
        uint64_t value = input_of(self, self->rank, i);
        memcpy(image + self->from + i * self->element_bytes, &value, self->element_bytes);
    }
    return image;
}

static covey_status trial_start(trial *self, covey_group *group)
{
    char *image = self->memory = image_make(self);
    CHECK(image);
    if (self->device != COVEY_HOST) {
        covey_status status =
            covey_cuda_alloc(self->device, trial_bytes(self), (void **)&self->memory);
        if (status == COVEY_OK)
            status = covey_cuda_copy(self->memory, image, trial_bytes(self));
        free(image);
        COVEY_TRY(status);
    }
    char *to = self->memory + self->to, *from = self->memory + self->from;
    uint64_t count = self->count, bytes = count * self->element_bytes;
    if (self->kind == ALL_REDUCE)
        self->future =
            covey_group_all_reduce(group, to, from, count, self->dtype, self->reduction, NULL);
    else if (self->kind == REDUCE_SCATTER)
        self->future =
            covey_group_reduce_scatter(group, to, from, count, self->dtype, self->reduction, NULL);
    else if (self->kind == BROADCAST)
        self->future = covey_group_broadcast(group, to, bytes, self->root, NULL);
    else if (self->kind == ALL_GATHER)
        self->future = covey_group_all_gather(group, to, from, bytes, NULL);
    else if (self->kind == ALL_TO_ALL)
        self->future = covey_group_all_to_all(group, to, from, bytes, NULL);
    else
        self->future = covey_group_barrier(group, NULL);
    return COVEY_OK;
}

static covey_status result_check(const trial *self, const char *got, const char *before)
{
    uint64_t end = self->to + self->to_count * self->element_bytes;
    CHECK(memcmp(got, before, self->to) == 0);
    CHECK(memcmp(got + end, before + end, trial_bytes(self) - end) == 0);
    uint64_t step = self->kind > REDUCE_SCATTER ? 1 : self->to_count / SAMPLES | 1;
    for (uint64_t left = self->to_count; left; left -= step < left ? step : left) {
        uint64_t value = 0, expected = expected_at(self, left - 1);
        memcpy(&value, got + self->to + (left - 1) * self->element_bytes, self->element_bytes);
        if (value != expected)
            return covey_fail(COVEY_CORRUPT,
                              "kind %d, reduction %d of %" PRIu64 " %s: element %" PRIu64
                              " is %" PRIx64 ", not %" PRIx64,
                              self->kind, self->reduction, self->count,
                              covey_dtype_name(self->dtype), left - 1, value, expected);
    }
    return COVEY_OK;
}

/* As an event loop would: it never waits on the future, so the group's own thread must run it. */
static covey_status future_poll(covey_future *future)
{
    struct pollfd ended = {.events = POLLIN};
    COVEY_TRY(covey_future_fd(future, &ended.fd));
    int count = poll(&ended, 1, -1);
    close(ended.fd);
    CHECK(count == 1);
    return COVEY_OK;
}

static covey_status trial_finish(trial *self)
{
    if (mix(self->seed - self->rank) % 4 == 0)
        COVEY_TRY(future_poll(self->future));
    COVEY_TRY(covey_finish(self->future));
    char *before = image_make(self), *got = self->memory;
    covey_status status = COVEY_OK;
    if (self->device != COVEY_HOST) {
        status = covey_cuda_copy(got = malloc(trial_bytes(self)), self->memory, trial_bytes(self));
        (void)covey_cuda_free(self->memory);
    }
    if (status == COVEY_OK)
        status = before ? result_check(self, got, before) : COVEY_NO_MEMORY;
    free(before);
    free(got);
    return status;
}

/* The state is in two parts, of which the first is on `device`. Odd ranks are a version ahead. */
static covey_status catch_up_check(player *self, covey_device device)
{
    uint64_t values[2] = {self->rank, self->rank}, version = 1 + self->rank % 2;
    covey_extent parts[] = {{&values[0], sizeof *values}, {&values[1], sizeof *values}};
    if (device != COVEY_HOST)
        COVEY_TRY(covey_cuda_alloc(device, sizeof *values, &parts[0].data));
    if (device != COVEY_HOST)
        COVEY_TRY(covey_cuda_copy(parts[0].data, values, sizeof *values));
    COVEY_TRY(covey_finish(covey_group_catch_up(self->group, &version, parts, 2, NULL)));
    if (device != COVEY_HOST) {
        COVEY_TRY(covey_cuda_copy(values, parts[0].data, sizeof *values));
        COVEY_TRY(covey_cuda_free(parts[0].data));
    }
    bool alone = covey_group_size(self->group) == 1;
    CHECK(version == (alone ? 1 : 2) && values[0] == values[1]);
    CHECK(values[0] == (alone || self->rank % 2 ? self->rank : 1));
    return COVEY_OK;
}

covey_status play_property(player *self)
{
    covey_device device = self->play->gpu ? COVEY_GPU(0) : COVEY_HOST;
    COVEY_TRY(player_join(self, (covey_group_options){.device = device}));
    size_t ranks = covey_group_size(self->group);
    CHECK(ranks == covey_rank_count(self->ctx) && covey_group_rank(self->group) == self->rank);
    uint64_t state = self->play->number + ranks;
    trial open[MOST_OPEN];
    for (size_t number = 0, count; number < TRIALS; number += count) {
        count = 1 + draw(&state, MOST_OPEN);
        for (size_t i = 0; i < count; i++) {
            bool on_host = number + i >= KINDS && !draw(&state, 5);
            open[i] = (trial){
                .rank = self->rank, .ranks = ranks, .device = on_host ? COVEY_HOST : device};
            trial_draw(&open[i], &state, number + i, self->play->largest);
            COVEY_TRY(trial_start(&open[i], self->group));
        }
        for (size_t i = count; i--;)
            COVEY_TRY(trial_finish(&open[i]));
    }
    return catch_up_check(self, device);
}
