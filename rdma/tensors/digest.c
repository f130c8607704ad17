#include "rdma/tensors/digest.h"

#include "rdma/gpu/kernels.h"
#include "rdma/tensors/set.h"

#include <pthread.h>
#include <string.h>
#include <sys/param.h>

#define WORD_BYTES sizeof(uint32_t)
#define PAGE_BYTES (DIGEST_PAGE_WORDS * WORD_BYTES)

/* ---- Host memory ---- */

static uint32_t word_keys[DIGEST_PAGE_WORDS];

static void word_keys_make(void)
{
    for (uint32_t i = 0; i < DIGEST_PAGE_WORDS; i++)
        word_keys[i] = digest_word_key(i);
}

__attribute__((always_inline)) static inline uint64_t
products_sum(const uint8_t *data, const uint32_t *keys, size_t count)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, data + i * WORD_BYTES, WORD_BYTES);
        sum += (uint64_t)word * keys[i];
    }
    return sum;
}

#ifdef __x86_64__
/* At -O2, GCC vectorises a loop only if it can see that its length is a multiple of the vector's.
 */
__attribute__((target("avx2"))) static uint64_t vectors_sum(const uint8_t *data,
                                                            const uint32_t *keys, size_t count)
{
    size_t whole = count / 8 * 8;
    return products_sum(data, keys, whole) +
           products_sum(data + whole * WORD_BYTES, keys + whole, count % 8);
}
#endif

static uint64_t words_sum(const uint8_t *data, const uint32_t *keys, size_t count)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return vectors_sum(data, keys, count);
#endif
    return products_sum(data, keys, count);
}

static uint64_t row_digest(const uint8_t *data, uint64_t bytes, uint64_t position)
{
    uint64_t sum = 0;
    for (uint64_t step; bytes; data += step, position += step, bytes -= step) {
        if (position % WORD_BYTES || bytes < WORD_BYTES) {
            step = 1;
            sum += digest_term(*data, position);
            continue;
        }
        size_t in_page = position % PAGE_BYTES,
               words = MIN(bytes, PAGE_BYTES - in_page) / WORD_BYTES;
        step = words * WORD_BYTES;
        sum += words_sum(data, &word_keys[in_page / WORD_BYTES], words) *
               digest_page_key(position / PAGE_BYTES);
    }
    return sum;
}

/* ---- GPU memory ---- */

static covey_status pieces_flush(digester *digest)
{
    gpu_task task = {.kind = GPU_DIGEST,
                     .device = digest->device,
                     .pieces = digest->pieces,
                     .count = digest->piece_count};
    digest->piece_count = 0;
    if (task.count)
        COVEY_TRY(gpu_task_run(&task));
    digest->sum += task.digest;
    return COVEY_OK;
}

static covey_status piece_add(digester *digest, covey_device device, gpu_piece piece)
{
    if (digest->piece_count == DIGEST_PIECES || device != digest->device)
        COVEY_TRY(pieces_flush(digest));
    digest->device = device;
    digest->pieces[digest->piece_count++] = piece;
    return COVEY_OK;
}

/* ---- Boxes ---- */

/* The rows from stride number `depth` inwards. The pattern's remote side gives the positions. */
static covey_status rows_add(digester *digest, covey_device device, const row_pattern *rows,
                             size_t depth, const uint8_t *data, uint64_t position)
{
    covey_stride step = depth < rows->stride_count ? rows->strides[depth] : (covey_stride){1, 0, 0};
    bool innermost = depth + 1 >= rows->stride_count;
    if (innermost && device != COVEY_HOST) {
        /* The digest kernel shares the copy kernel's pieces, and reads `to` as a position. */
        void *place = (void *)(uintptr_t)position; /* NOLINT(performance-no-int-to-ptr) */
        return piece_add(
            digest, device,
            (gpu_piece){place, data, rows->bytes, step.count, step.remote, step.local});
    }
    for (uint64_t i = 0; i < step.count; i++) {
        const uint8_t *row = data + i * step.local;
        if (innermost)
            digest->sum += row_digest(row, rows->bytes, position + i * step.remote);
        else
            COVEY_TRY(rows_add(digest, device, rows, depth + 1, row, position + i * step.remote));
    }
    return COVEY_OK;
}

covey_status digest_add(digester *digest, const covey_block *block, const box *area)
{
    static pthread_once_t keys_made = PTHREAD_ONCE_INIT;
    (void)pthread_once(&keys_made, word_keys_make);
    if (!box_elements(area, block->layout.dims))
        return COVEY_OK;
    /* A tensor starts on a page, far enough below 2^63 that no position wraps. */
    uint64_t first_position = (name_hash(block->name) >> 14) * PAGE_BYTES;
    placement here = block_placement(block, 0), whole = packed_whole(block, first_position);
    row_pattern rows;
    COVEY_TRY(box_rows(block, area, &here, &whole, &rows));
    return rows_add(digest, covey_buffer_handle(block->buffer)->device, &rows, 0,
                    (const uint8_t *)block->data + rows.local, rows.remote);
}

covey_status digest_finish(digester *digest, uint64_t *result)
{
    COVEY_TRY(pieces_flush(digest));
    *result = digest->sum;
    return COVEY_OK;
}

covey_status boxes_digest(const covey_block *block, const box *areas, size_t count,
                          uint64_t *result)
{
    digester digest = {0};
    for (size_t i = 0; i < count; i++)
        COVEY_TRY(digest_add(&digest, block, &areas[i]));
    return digest_finish(&digest, result);
}

covey_status tensors_digest(const covey_tensors *tensors, uint64_t *result)
{
    digester digest = {0};
    for (size_t i = 0; i < tensors->count; i++) {
        box area = block_box(&tensors->blocks[i]);
        COVEY_TRY(digest_add(&digest, &tensors->blocks[i], &area));
    }
    return digest_finish(&digest, result);
}
