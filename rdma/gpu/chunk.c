#include "rdma/gpu/chunk.h"

#include "rdma/gpu/driver.h"
#include "rdma/gpu/peer.h"

#include <string.h>
#include <sys/param.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)

/*
 * A call to the copy engine costs microseconds, so it gets only the rows that take longer than
 * that. The others share one kernel.
 */
static const struct chunk_rule {
    uint64_t bytes;       /* in a chunk */
    uint64_t engine_row;  /* the shortest row for the copy engine */
    uint64_t engine_cost; /* the least that such a row counts for */
    bool row_by_row;
} rules[] = {
    [GPU_ENDS_PINNED] = {64 * MIB, 256 * KIB, 0, false},
    [GPU_ENDS_NEAR] = {1024 * MIB, 64 * MIB, 0, false},
    [GPU_ENDS_FAR] = {.bytes = 64 * MIB},
    [GPU_ENDS_FROM_PAGEABLE] = {SLOT_BOUNCE_BYTES, 256 * KIB, 0, true},
    [GPU_ENDS_TO_PAGEABLE] = {SLOT_BOUNCE_BYTES, 256 * KIB, 0, true},
};

/* The most rows in a chunk that no kernel can move, and that so takes a call for each. */
#define ENGINE_ROWS 256

static struct chunk_rule rule_for(const gpu_task *task, const gpu_slot *slot)
{
    struct chunk_rule rule = rules[task->ends];
    if (task->ends != GPU_ENDS_FAR && slot->load_error->status == COVEY_OK)
        return rule;
    return (struct chunk_rule){rule.bytes, 0, rule.bytes / ENGINE_ROWS, true};
}

typedef struct {
    gpu_task *task;
    gpu_slot *slot;
    const struct chunk_rule *rule;
    uint64_t room;     /* bytes that may still be added */
    size_t taken;      /* segments so far, for the kernel or the engine */
    size_t page_count; /* of the task's pages, those that every piece moves before the next ones */
    kernel_segment *segments;
    uint32_t count, tiles;
    char *bounce;
} chunk;

bool chunk_remains(const gpu_task *task)
{
    return task->progress.piece < task->count &&
           (!task->to_pages || task->progress.page < task->page_count);
}

static void take_rows(chunk *work, const gpu_piece *piece, uint64_t rows, kernel_segment *segment)
{
    gpu_task *task = work->task;
    uint64_t row = task->progress.row, skipped = task->to_pages ? 0 : row;
    task->progress.row += rows;
    *segment = (kernel_segment){
        .to = (char *)piece->to + skipped * piece->to_stride,
        .from = (const char *)piece->from + skipped * piece->from_stride,
        .bytes = piece->bytes,
        .to_stride = piece->to_stride,
        .from_stride = piece->from_stride,
        .pages = task->to_pages ? (const kernel_page *)work->slot->device_table + row : NULL,
        .rows = (uint32_t)rows,
    };
}

/* As much of the current row as there is room for. */
static void take_bytes(chunk *work, const gpu_piece *piece, kernel_segment *segment)
{
    gpu_task *task = work->task;
    uint64_t row = task->progress.row, offset = task->progress.offset;
    uint64_t to_row = task->to_pages ? task->to_pages[task->progress.page + row] : row;
    uint64_t from_row = task->to_pages ? task->from_pages[task->progress.page + row] : row;
    uint64_t bytes = MIN(piece->bytes - offset, work->room);
    bool row_ends = offset + bytes == piece->bytes;
    task->progress.offset = row_ends ? 0 : offset + bytes;
    task->progress.row = row + row_ends;
    *segment = (kernel_segment){
        .to = (char *)piece->to + to_row * piece->to_stride + offset,
        .from = (const char *)piece->from + from_row * piece->from_stride + offset,
        .bytes = bytes,
        .rows = 1,
    };
}

/* Moves the task's cursor past `segment`, which may be empty. */
static void take_segment(chunk *work, kernel_segment *segment)
{
    gpu_task *task = work->task;
    gpu_piece made;
    const gpu_piece *piece = task->pieces ? &task->pieces[task->progress.piece] : &made;
    if (!task->pieces)
        task->piece_at(task, task->progress.piece, &made);
    uint64_t rows = task->to_pages ? work->page_count : MAX(piece->rows, 1);
    uint64_t left = rows - task->progress.row, bytes = piece->bytes;
    if (left > 1 && !task->progress.offset && !work->rule->row_by_row && bytes &&
        bytes < work->rule->engine_row && bytes <= work->room)
        take_rows(work, piece, MIN(left, work->room / bytes), segment);
    else
        take_bytes(work, piece, segment);
    if (task->progress.row == rows || !bytes) {
        task->progress.row = 0;
        task->progress.piece++;
    }
}

/* Puts the bounce buffer in the place of the segment's pageable end, aligned as the other end is.
 */
static void bounce(chunk *work, kernel_segment *segment)
{
    bool inward = work->task->ends == GPU_ENDS_FROM_PAGEABLE;
    uintptr_t other = (uintptr_t)(inward ? segment->to : segment->from);
    char *place = work->bounce + (other - (uintptr_t)work->bounce) % SLOT_BOUNCE_ALIGNMENT;
    work->bounce = place + segment->bytes;
    if (inward) {
        segment->from = memcpy(place, segment->from, segment->bytes);
    } else {
        gpu_slot *slot = work->slot;
        slot->copy_backs[slot->copy_back_count++] = (copy_back){segment->to, place, segment->bytes};
        segment->to = place;
    }
}

static covey_status engine_copy(const chunk *work, const kernel_segment *segment)
{
    const gpu_task *task = work->task;
    if (task->to_device != COVEY_HOST && task->from_device != COVEY_HOST)
        return peer_copy(segment->to, task->to_device, segment->from, task->from_device,
                         segment->bytes, work->slot->stream);
    return DRIVER(cuMemcpyAsync, segment->to, segment->from, segment->bytes, work->slot->stream);
}

/* The segment is made in the table itself: copying it there costs more than all the rest. */
static covey_status add_segment(chunk *work)
{
    kernel_segment *segment = &work->segments[work->count];
    take_segment(work, segment);
    if (!segment->bytes)
        return COVEY_OK;
    work->taken++;
    work->room -= MIN(MAX(segment->bytes * segment->rows, work->rule->engine_cost), work->room);
    if (work->task->ends == GPU_ENDS_FROM_PAGEABLE || work->task->ends == GPU_ENDS_TO_PAGEABLE)
        bounce(work, segment);
    if (segment->bytes >= work->rule->engine_row)
        return engine_copy(work, segment);
    segment->first_tile = work->tiles;
    work->tiles += (uint32_t)kernel_tiles(segment->bytes, segment->rows);
    work->count++;
    return COVEY_OK;
}

static covey_status add_segments(chunk *work)
{
    const gpu_task *task = work->task;
    while (task->progress.piece < task->count && work->room && work->taken < SLOT_SEGMENTS)
        COVEY_TRY(add_segment(work));
    return COVEY_OK;
}

static covey_status kernel_launch(chunk *work)
{
    gpu_slot *slot = work->slot;
    size_t before = (size_t)((char *)work->segments - slot->table);
    COVEY_TRY(DRIVER(cuMemcpyAsync, slot->device_table, slot->table,
                     before + work->count * sizeof(kernel_segment), slot->stream));
    void *segments = slot->device_table + before;
    void *arguments[] = {&segments, &work->count, &work->tiles};
    unsigned blocks = howmany(work->tiles, KERNEL_THREADS / KERNEL_WARP);
    return slot_run(slot, slot->copy_kernel, blocks, KERNEL_THREADS, arguments);
}

covey_status chunk_launch(gpu_task *task, gpu_slot *slot)
{
    const struct chunk_rule rule = rule_for(task, slot);
    size_t first_page = task->progress.page;
    size_t page_count = task->to_pages ? MIN(task->page_count - first_page, SLOT_PAGES) : 0;
    size_t listed = rule.row_by_row ? 0 : page_count;
    kernel_page *pages = (kernel_page *)slot->table;
    for (size_t i = 0; i < listed; i++)
        pages[i] = (kernel_page){task->to_pages[first_page + i], task->from_pages[first_page + i]};

    chunk work = {
        .task = task,
        .slot = slot,
        .rule = &rule,
        .room = rule.bytes,
        .page_count = page_count,
        .segments = (kernel_segment *)(pages + listed),
        .bounce = slot->bounce,
    };
    COVEY_TRY(add_segments(&work));
    if (task->to_pages && task->progress.piece == task->count) {
        task->progress.page += page_count;
        task->progress.piece = 0;
    }

    if (work.count == 1 && work.segments->rows == 1 && !work.segments->pages)
        return engine_copy(&work, work.segments);
    return work.count ? kernel_launch(&work) : COVEY_OK;
}
