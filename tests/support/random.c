/* SplitMix64, with a seed that a failed run can be repeated from. */
#include "tests/support/inside.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

test_random random_start(void)
{
    test_random random;
    const char *seed = getenv("TEST_SEED");
    if (seed && *seed) {
        char *end;
        random.state = strtoull(seed, &end, 0);
        if (*end)
            test_fail(__FILE__, __LINE__, "TEST_SEED must be a number, not \"%s\"", seed);
    } else {
        require(getrandom(&random.state, sizeof random.state, 0) == sizeof random.state);
    }
    fprintf(stderr, "%s: TEST_SEED=%" PRIu64 "\n",
            test_in_child ? "child" : criterion_current_test->name, random.state);
    return random;
}

uint64_t random_next(test_random *random)
{
    uint64_t value = random->state += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

uint64_t random_below(test_random *random, uint64_t bound)
{
    assert_true(bound > 0);
    return random_next(random) % bound;
}

void random_fill(test_random *random, void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t value = random_next(random);
        if (size - at >= sizeof value)
            memcpy((char *)bytes + at, &value, sizeof value);
        else
            memcpy((char *)bytes + at, &value, size - at);
    }
}
