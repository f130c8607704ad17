#include "rdma/tensors/digest.h"

#include "rdma/gpu/kernels.h"

#include <pthread.h>
#include <string.h>
#include <sys/param.h>

#define WORD_BYTES sizeof(uint32_t)
#define LINE_BYTES 64
#define LINE_WORDS (LINE_BYTES / WORD_BYTES)

/* One more than a page has, because lines_sum_avx2() loads one past those that it uses. */
static uint32_t word_keys[DIGEST_PAGE_WORDS + 1];

static void word_keys_make(void)
{
    for (uint32_t i = 0; i < DIGEST_PAGE_WORDS; i++)
        word_keys[i] = digest_word_key(i);
}

/* Copies `count` words from byte `at` on, a line's at most, and adds them up by their keys. */
static inline uint64_t words_sum(const digested_copy *copy, size_t at, const uint32_t *keys,
                                 size_t count)
{
    uint32_t words[LINE_WORDS];
    memcpy(words, copy->from + at, count * WORD_BYTES);
    if (copy->to)
        memcpy(copy->to + at, words, count * WORD_BYTES);
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (uint64_t)words[i] * keys[i];
    return sum;
}

#ifdef __x86_64__
#include <immintrin.h>

/* The sanitizers do not see stores that bypass the cache. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define MAY_STREAM false
#else
#define MAY_STREAM true
#endif

__attribute__((target("avx2"))) static uint64_t lines_sum_avx2(const digested_copy *copy, size_t at,
                                                               const uint32_t *keys, size_t lines)
{
    const uint8_t *from = copy->from, *ahead = copy->ahead;
    uint8_t *to = copy->to;
    bool streams = MAY_STREAM && copy->streams && to && (uintptr_t)(to + at) % 16 == 0;
    __m256i even = _mm256_setzero_si256(), odd = even;
    for (size_t end = at + lines * LINE_BYTES; at < end;) {
        __builtin_prefetch(ahead + at);
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++, at += 32, keys += 8) {
            __m256i words = _mm256_loadu_si256((const __m256i *)(from + at));
            __asm__("" : "+x"(words)); /* or the compiler might load them again for each use */
            if (streams) {
                _mm_stream_si128((__m128i *)(to + at), _mm256_castsi256_si128(words));
                _mm_stream_si128((__m128i *)(to + at) + 1, _mm256_extracti128_si256(words, 1));
            } else if (to) {
                _mm256_storeu_si256((__m256i *)(to + at), words);
            }
            /* Each multiplication takes every second word. */
            __m256i even_keys = _mm256_loadu_si256((const __m256i *)keys);
            __m256i odd_keys = _mm256_loadu_si256((const __m256i *)(keys + 1));
            even = _mm256_add_epi64(even, _mm256_mul_epu32(words, even_keys));
            odd = _mm256_add_epi64(odd, _mm256_mul_epu32(_mm256_srli_epi64(words, 32), odd_keys));
        }
    }
    uint64_t sums[4];
    _mm256_storeu_si256((__m256i *)sums, _mm256_add_epi64(even, odd));
    return sums[0] + sums[1] + sums[2] + sums[3];
}
#endif

static uint64_t lines_sum(const digested_copy *copy, size_t at, const uint32_t *keys, size_t lines)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return lines_sum_avx2(copy, at, keys, lines);
#endif
    uint64_t sum = 0;
    for (size_t i = 0; i < lines; i++)
        sum += words_sum(copy, at + i * LINE_BYTES, keys + i * LINE_WORDS, LINE_WORDS);
    return sum;
}

uint64_t bytes_copy_and_digest(digested_copy copy)
{
    static pthread_once_t made = PTHREAD_ONCE_INIT;
    (void)pthread_once(&made, word_keys_make);
    uint64_t digest = 0;
    for (size_t at = 0; at < copy.bytes;) {
        uint64_t position = copy.position + at, in_page = position % DIGEST_PAGE_BYTES;
        size_t words = MIN(copy.bytes - at, DIGEST_PAGE_BYTES - in_page) / WORD_BYTES;
        if (position % WORD_BYTES || !words) {
            uint8_t byte = copy.from[at];
            if (copy.to)
                copy.to[at] = byte;
            digest += digest_term(byte, position);
            at++;
            continue;
        }
        const uint32_t *keys = &word_keys[in_page / WORD_BYTES];
        size_t lines = words / LINE_WORDS, rest = words % LINE_WORDS;
        uint64_t sum = lines ? lines_sum(&copy, at, keys, lines) : 0;
        if (rest)
            sum += words_sum(&copy, at + lines * LINE_BYTES, keys + lines * LINE_WORDS, rest);
        digest += sum * digest_page_key(position / DIGEST_PAGE_BYTES);
        at += words * WORD_BYTES;
    }
    return digest;
}

uint64_t bytes_digest(const void *data, size_t bytes, uint64_t position)
{
    return bytes_copy_and_digest(
        (digested_copy){.from = data, .bytes = bytes, .position = position, .ahead = data});
}
