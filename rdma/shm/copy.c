#include "rdma/shm/copy.h"

#include "rdma/core/builtin.h"

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <immintrin.h>

#define STREAMED_TRANSFER ((uint64_t)16 << 20)
#define STREAMED_STRETCH 512
#define LINE 64
#define PAGE ((size_t)4096)
#define PAGES_AT_ONCE 4

__attribute__((target("avx"))) static inline void line_stream(char *to, const char *from)
{
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

/* The hardware prefetches within a page, so reading several at once keeps more loads in flight. */
__attribute__((target("avx"))) static void stream(char *to, const char *from, size_t bytes)
{
    size_t done = -(uintptr_t)to % LINE;
    memcpy(to, from, done);
    for (; bytes - done >= PAGES_AT_ONCE * PAGE; done += PAGES_AT_ONCE * PAGE)
        for (size_t at = done; at < done + PAGE; at += LINE)
            for (size_t page = 0; page < PAGES_AT_ONCE; page++)
                line_stream(to + at + page * PAGE, from + at + page * PAGE);
    for (; bytes - done >= LINE; done += LINE)
        line_stream(to + done, from + done);
    memcpy(to + done, from + done, bytes - done);
}

void bulk_copy(void *to, const void *from, size_t bytes, uint64_t total)
{
    if (total >= STREAMED_TRANSFER && bytes >= STREAMED_STRETCH && __builtin_cpu_supports("avx"))
        stream(to, from, bytes);
    else
        word_or_bytes_copy(to, from, bytes);
}

void bulk_copy_end(void)
{
    _mm_sfence();
}

#else

void bulk_copy(void *to, const void *from, size_t bytes, uint64_t total)
{
    (void)total;
    word_or_bytes_copy(to, from, bytes);
}

void bulk_copy_end(void)
{
}

#endif
