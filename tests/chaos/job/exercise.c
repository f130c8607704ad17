#include "tests/chaos/job/exercise.h"

#include "tests/chaos/job/seat.h"

#include <sys/mman.h>
#include <sys/param.h>

/* The most that one round carries to a peer: see rdma/collective/exchange.c. */
#define SLOT_BYTES ((size_t)512 << 10)

const char *const exercise_names[EXERCISE_KINDS] = {"a barrier",        "a broadcast",
                                                    "an all-gather",    "an all-to-all",
                                                    "a reduce-scatter", "an all-reduce"};

static bool reduces(const exercise *self)
{
    return self->kind == REDUCE_SCATTER || self->kind == ALL_REDUCE;
}

static size_t blocks_in(const exercise *self)
{
    return self->kind == ALL_TO_ALL || self->kind == REDUCE_SCATTER ? self->ranks : 1;
}

static size_t blocks_out(const exercise *self)
{
    return self->kind == ALL_TO_ALL || self->kind == ALL_GATHER ? self->ranks : 1;
}

/* Of the block that `sender` has for `receiver`. */
static uint64_t block_key(const exercise *self, size_t sender, size_t receiver)
{
    uint64_t dice = (self->key * MOST_RANKS + sender) * MOST_RANKS;
    dice += blocks_in(self) > 1 ? receiver : 0;
    return dice_next(&dice);
}

/* As pattern_fill(), for any length. */
static void block_fill(char *block, size_t bytes, uint64_t key)
{
    size_t whole = bytes / 8 * 8;
    pattern_fill(block, whole, key);
    memcpy(block + whole, &(uint64_t){pattern_word(key, whole / 8)}, bytes - whole);
}

static bool block_is(const char *block, size_t bytes, uint64_t key)
{
    size_t whole = bytes / 8 * 8;
    return pattern_match(block, whole, key) == whole &&
           !memcmp(block + whole, &(uint64_t){pattern_word(key, whole / 8)}, bytes - whole);
}

static bool reduction_is_right(const exercise *self)
{
    uint64_t keys[MOST_RANKS] = {0};
    for (size_t sender = 0; sender < self->ranks; sender++)
        keys[sender] = block_key(self, sender, self->rank);
    for (size_t i = 0; i < self->bytes / 8; i++) {
        uint64_t expected = pattern_word(keys[0], i);
        for (size_t sender = 1; sender < self->ranks; sender++) {
            uint64_t word = pattern_word(keys[sender], i);
            expected = self->reduction == COVEY_SUM ? expected + word : MAX(expected, word);
        }
        if (((const uint64_t *)self->to)[i] != expected)
            return false;
    }
    return true;
}

static bool result_is_right(const exercise *self)
{
    if (reduces(self))
        return reduction_is_right(self);
    for (size_t i = 0; i < blocks_out(self); i++) {
        size_t sender = self->kind == BROADCAST ? self->root : i;
        if (!block_is(self->to + i * self->bytes, self->bytes, block_key(self, sender, self->rank)))
            return false;
    }
    return true;
}

/* Mostly quick ones. The rare large ones take several rounds, also when they are split. */
static size_t size_choose(const exercise *self, uint64_t *dice)
{
    size_t large = board->largest_bytes * (blocks_in(self) * blocks_out(self) > 1 ? 5 : 12) / 4;
    size_t most = one_in(dice, 16) ? large : one_in(dice, 3) ? board->largest_bytes / 32 : 256;
    size_t bytes = self->kind == BARRIER ? 0 : dice_below(dice, most);
    return reduces(self) ? bytes / 8 * 8 : bytes;
}

/* A mapping of its own, so that a use after the future's end is a crash. */
static void memory_prepare(exercise *self, bool in_place)
{
    size_t in = blocks_in(self) * self->bytes, out = blocks_out(self) * self->bytes;
    size_t own = self->rank * self->bytes;
    self->memory_bytes = in + out + 1;
    self->memory =
        mmap(NULL, self->memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    must(self->memory == MAP_FAILED ? COVEY_NO_MEMORY : COVEY_OK);
    self->from = self->memory + (in_place && out > in ? own : 0);
    self->to = self->memory + (!in_place ? in : in > out ? own : 0);
    for (size_t i = 0; i < blocks_in(self); i++)
        block_fill(self->from + i * self->bytes, self->bytes, block_key(self, self->rank, i));
}

covey_future *exercise_start(exercise *self, covey_group *group, uint64_t key, bool in_place,
                             const covey_collective_options *options)
{
    uint64_t dice = board->seed ^ key;
    *self = (exercise){key, dice_below(&dice, EXERCISE_KINDS), .rank = covey_group_rank(group),
                       .ranks = covey_group_size(group)};
    self->bytes = size_choose(self, &dice);
    self->root = dice_below(&dice, self->ranks);
    self->reduction = one_in(&dice, 4) ? COVEY_MAX : COVEY_SUM;
    memory_prepare(self, in_place || self->kind == BROADCAST);
    switch (self->kind) {
    case BROADCAST:
        return covey_group_broadcast(group, self->to, self->bytes, self->root, options);
    case ALL_GATHER:
        return covey_group_all_gather(group, self->to, self->from, self->bytes, options);
    case ALL_TO_ALL:
        return covey_group_all_to_all(group, self->to, self->from, self->bytes, options);
    case REDUCE_SCATTER:
        return covey_group_reduce_scatter(group, self->to, self->from, self->bytes / 8, COVEY_U64,
                                          self->reduction, options);
    case ALL_REDUCE:
        return covey_group_all_reduce(group, self->to, self->from, self->bytes / 8, COVEY_U64,
                                      self->reduction, options);
    default:
        return covey_group_barrier(group, options);
    }
}

void exercise_end(exercise *self, bool succeeded)
{
    if (succeeded && !result_is_right(self))
        breach("rank %u has a wrong result of %s of %zu bytes, among %zu members", own_rank,
               exercise_names[self->kind], self->bytes, self->ranks);
    if (succeeded)
        count(TALLY_COLLECTIVES);
    if (succeeded && self->bytes > SLOT_BYTES)
        count(TALLY_LARGE_COLLECTIVES);
    munmap(self->memory, self->memory_bytes);
}
