#include "bench/gpu/pattern.h"

#include "base/status.h"

#include <covey/cuda.h>
#include <inttypes.h>
#include <sys/param.h>

static uint64_t words[1 << 18];

static uint64_t word_at(uint64_t seed, uint64_t offset)
{
    return (offset + (seed << 40)) * 0x9e3779b97f4a7c15;
}

covey_status pattern_fill(void *data, uint64_t bytes, uint64_t seed)
{
    for (uint64_t done = 0; done < bytes; done += sizeof words) {
        uint64_t part = MIN(bytes - done, sizeof words);
        for (uint64_t i = 0; i < part / 8; i++)
            words[i] = word_at(seed, done + 8 * i);
        COVEY_TRY(covey_cuda_copy((char *)data + done, words, part));
    }
    return COVEY_OK;
}

covey_status pattern_check(const void *data, uint64_t bytes, uint64_t seed, uint64_t offset)
{
    for (uint64_t done = 0; done < bytes; done += sizeof words) {
        uint64_t part = MIN(bytes - done, sizeof words);
        COVEY_TRY(covey_cuda_copy(words, (const char *)data + done, part));
        for (uint64_t i = 0; i < part / 8; i++)
            if (words[i] != word_at(seed, offset + done + 8 * i))
                return fail(COVEY_CORRUPT, "byte %" PRIu64 " differs from its source",
                            offset + done + 8 * i);
    }
    return COVEY_OK;
}
