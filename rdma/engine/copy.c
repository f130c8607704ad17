#include "rdma/engine/copy.h"

#include "rdma/engine/backend_support.h"

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <immintrin.h>

/* A smaller transfer may fit in the cache, and a shorter row has too few whole lines to stream. */
#define STREAMED_TRANSFER ((uint64_t)16 << 20)
#define STREAMED_STRETCH 512
#define LINE 64
#define PAGE ((size_t)4096)
#define AT_ONCE 4

__attribute__((target("avx"))) static inline void line_stream(char *to, const char *from)
{
    __m256i low = _mm256_loadu_si256((const __m256i *)from);
    __m256i high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

/*
 * The hardware prefetches within a page, so reading several at once keeps more loads in flight.
 * On AMD's processors that is several times slower than one page after another.
 */
static bool interleaves(void)
{
    return !__builtin_cpu_is("amd");
}

__attribute__((target("avx"))) static void
lines_stream(char *to, size_t to_stride, const char *from, size_t from_stride, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += LINE)
        for (size_t row = 0; row < AT_ONCE; row++)
            line_stream(to + at + row * to_stride, from + at + row * from_stride);
}

/* Prefetches the row at `next`: the hardware cannot predict a jump by a stride. */
__attribute__((target("avx"))) static void row_stream(char *to, const char *from, const char *next,
                                                      size_t bytes)
{
    size_t done = -(uintptr_t)to % LINE;
    memcpy(to, from, done);
    for (; interleaves() && bytes - done >= AT_ONCE * PAGE; done += AT_ONCE * PAGE)
        lines_stream(to + done, PAGE, from + done, PAGE, PAGE);
    for (; bytes - done >= LINE; done += LINE) {
        __builtin_prefetch(next + done);
        line_stream(to + done, from + done);
    }
    memcpy(to + done, from + done, bytes - done);
}

/* Returns how many rows it copied. */
static size_t rows_stream(char *to, size_t to_stride, const char *from, size_t from_stride,
                          size_t bytes, size_t rows, uint64_t total)
{
    if (total < STREAMED_TRANSFER || bytes < STREAMED_STRETCH || !__builtin_cpu_supports("avx"))
        return 0;
    size_t row = 0;
    if (interleaves() && ((uintptr_t)to | to_stride | bytes) % LINE == 0)
        for (; rows - row >= AT_ONCE; row += AT_ONCE)
            lines_stream(to + row * to_stride, to_stride, from + row * from_stride, from_stride,
                         bytes);
    for (; row < rows; row++) {
        size_t next = row + (bytes <= 2 * PAGE && row + 1 < rows);
        row_stream(to + row * to_stride, from + row * from_stride, from + next * from_stride,
                   bytes);
    }
    return rows;
}

void bulk_copy_end(void)
{
    _mm_sfence();
}

#else

#define rows_stream(...) ((void)total, (size_t)0)

void bulk_copy_end(void)
{
}

#endif

void bulk_copy(char *to, size_t to_stride, const char *from, size_t from_stride, size_t bytes,
               size_t rows, uint64_t total)
{
    for (size_t row = rows_stream(to, to_stride, from, from_stride, bytes, rows, total); row < rows;
         row++)
        word_or_bytes_copy(to + row * to_stride, from + row * from_stride, bytes);
}
