/* Seeded choices, and the contents that a key stands for. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* SplitMix64. Any value is a good state. */
static inline uint64_t dice_next(uint64_t *dice)
{
    uint64_t value = *dice += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

/* From 0 to `bound` - 1. */
static inline uint64_t dice_below(uint64_t *dice, uint64_t bound)
{
    return dice_next(dice) % bound;
}

static inline int64_t dice_between(uint64_t *dice, int64_t least, int64_t most)
{
    return least + (int64_t)dice_below(dice, (uint64_t)(most - least) + 1);
}

#define one_in(dice, odds) (dice_below((dice), (odds)) == 0)

static inline uint64_t pattern_word(uint64_t key, uint64_t index)
{
    return ((key << 24) + index + 1) * 0x9e3779b97f4a7c15;
}

/* `bytes` is a multiple of 8, here and below. */
static inline void pattern_fill(void *data, size_t bytes, uint64_t key)
{
    for (size_t at = 0; at < bytes; at += 8)
        memcpy((char *)data + at, &(uint64_t){pattern_word(key, at / 8)}, 8);
}

/* How many bytes come before the first wrong word. */
static inline size_t pattern_match(const void *data, size_t bytes, uint64_t key)
{
    size_t at = 0;
    while (at < bytes &&
           !memcmp((const char *)data + at, &(uint64_t){pattern_word(key, at / 8)}, 8))
        at += 8;
    return at;
}
