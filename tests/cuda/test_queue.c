/* The copy kernel, the cutting of tasks into chunks, and the queue that runs them. */
#include "rdma/gpu/memory.h"
#include "rdma/gpu/slot.h"
#include "tests/cuda/gpu.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

TestSuite(queue, .init = need_gpu);
TestSuite(large, .init = need_gpu);

static const struct {
    gpu_ends ends;
    memory_kind to, from;
} ways[] = {
    {GPU_ENDS_NEAR, MEMORY_PLAIN, MEMORY_VMM},
    {GPU_ENDS_FAR, MEMORY_PLAIN, MEMORY_PLAIN},
    {GPU_ENDS_PINNED, MEMORY_PLAIN, MEMORY_PINNED},
    {GPU_ENDS_PINNED, MEMORY_PINNED, MEMORY_PLAIN},
    {GPU_ENDS_FROM_PAGEABLE, MEMORY_PLAIN, MEMORY_PAGEABLE},
    {GPU_ENDS_TO_PAGEABLE, MEMORY_PAGEABLE, MEMORY_PLAIN},
};

/* Runs a task whose pieces hold offsets, every way, and compares the whole target with memcpy's. */
typedef struct {
    uint64_t to, from, bytes, rows, to_stride, from_stride;
} span;

static void expect_spans(const gpu_task *task, const span *spans, uint8_t *to, const uint8_t *from)
{
    for (const span *each = spans; each < spans + task->count; each++) {
        uint64_t rows = task->to_pages ? task->page_count : each->rows + !each->rows;
        for (uint64_t row = 0; row < rows; row++)
            memcpy(to + each->to + (task->to_pages ? task->to_pages[row] : row) * each->to_stride,
                   from + each->from +
                       (task->to_pages ? task->from_pages[row] : row) * each->from_stride,
                   each->bytes);
    }
}

static void check_every_way(gpu_task task, const span *spans, uint64_t bytes)
{
    uint8_t *source = bytes_of_seed(1, bytes), *before = bytes_of_seed(2, bytes);
    uint8_t *expected = bytes_at(before, bytes);
    expect_spans(&task, spans, expected, source);
    gpu_piece *pieces = calloc(task.count, sizeof *pieces);
    for (size_t way = 0; way < sizeof ways / sizeof *ways; way++) {
        test_memory to = memory_make(ways[way].to, GPU, bytes);
        test_memory from = memory_make(ways[way].from, GPU, bytes);
        assert_ok(covey_cuda_copy(to.data, before, bytes));
        assert_ok(covey_cuda_copy(from.data, source, bytes));
        for (size_t i = 0; i < task.count; i++)
            pieces[i] =
                (gpu_piece){to.data + spans[i].to, from.data + spans[i].from, spans[i].bytes,
                            spans[i].rows,         spans[i].to_stride,        spans[i].from_stride};
        task.device = GPU;
        task.ends = ways[way].ends;
        task.pieces = pieces;
        assert_ok(gpu_task_run(&task));
        assert_holds(to.data, expected, bytes);
        memory_free(to);
        memory_free(from);
    }
    free(pieces);
    free(expected);
    free(before);
    free(source);
}

Test(queue, copies_at_every_alignment)
{
    const uint64_t sizes[] = {0,
                              1,
                              2,
                              3,
                              4,
                              7,
                              15,
                              16,
                              17,
                              255,
                              256,
                              257,
                              258,
                              259,
                              260,
                              261,
                              1000,
                              KERNEL_TILE_BYTES - 1,
                              KERNEL_TILE_BYTES + 1,
                              KERNEL_TILE_BYTES + 6};
    enum {
        COUNT = sizeof sizes / sizeof *sizes * 16 * 16
    };
    static span spans[COUNT];
    uint64_t end = 0;
    for (size_t i = 0; i < COUNT; i++) {
        spans[i] = (span){.to = end + i % 16, .from = end + i / 16 % 16, .bytes = sizes[i / 256]};
        end += (spans[i].bytes + 47) / 16 * 16;
    }
    check_every_way((gpu_task){.count = COUNT}, spans, end);
}

Test(queue, copies_more_strided_pieces_than_a_chunk_holds)
{
    enum {
        COUNT = 2 * SLOT_SEGMENTS + 77
    };
    static span spans[COUNT];
    test_random random = random_start();
    uint64_t end = 0;
    for (size_t i = 0; i < COUNT; i++) {
        uint64_t unit = (uint64_t)1 << 2 * random_below(&random, 3);
        uint64_t bytes = unit * (1 + random_below(&random, i % 200 ? 20 : 1500));
        uint64_t rows = random_below(&random, i % 100 == 1 ? 100 : 4);
        spans[i] = (span){end + unit * random_below(&random, 2),
                          end,
                          bytes,
                          rows,
                          bytes + unit * random_below(&random, 3),
                          bytes + unit * random_below(&random, 3)};
        end += ((rows + 1) * (bytes + 2 * unit) + 31) / 16 * 16;
    }
    check_every_way((gpu_task){.count = COUNT}, spans, end);
}

Test(large, splits_rows_that_are_longer_than_a_chunk)
{
    const span spans[] = {
        {.to = 1, .from = 3, .bytes = 100},
        {KIB + 1, KIB + 2, 33 * MIB + 5, 2, 34 * MIB, 33 * MIB + 7},
        {68 * MIB, 68 * MIB, 100 * KIB + 1, 30, 101 * KIB, 102 * KIB},
    };
    check_every_way((gpu_task){.count = 3}, spans, 72 * MIB);
}

Test(queue, copies_more_pages_than_a_chunk_lists)
{
    enum {
        PAGES = SLOT_PAGES + 1,
        ROOM = PAGES + 100
    };
    static uint32_t to[ROOM], from[ROOM];
    test_random random = random_start();
    for (uint32_t i = 0; i < ROOM; i++) {
        uint64_t other = random_below(&random, i + 1);
        to[i] = to[other];
        to[other] = i;
        from[i] = (uint32_t)random_below(&random, ROOM);
    }
    const span spans[] = {
        {0, 0, 512, 0, 512, 512},
        {ROOM * 512UL + 1, 7, 13, 0, 16, 29},
        {ROOM * 528UL + 16, 2, 300, 0, 301, 303},
    };
    check_every_way((gpu_task){.count = 3, .to_pages = to, .from_pages = from, .page_count = PAGES},
                    spans, ROOM * 830UL);
}

typedef struct {
    gpu_task task;
    sem_t ended;
    covey_status status;
} watched_job;

static void note_end(gpu_task *task, covey_status status)
{
    watched_job *watched = (watched_job *)task;
    watched->status = status;
    sem_post(&watched->ended);
}

static gpu_task *watch(watched_job *watched, gpu_task task)
{
    watched->task = task;
    watched->task.device = GPU;
    watched->task.done = note_end;
    sem_init(&watched->ended, 0, 0);
    return &watched->task;
}

static covey_status await(watched_job *watched)
{
    while (sem_wait(&watched->ended) != 0)
        continue;
    return watched->status;
}

Test(queue, runs_more_jobs_at_once_than_it_has_slots)
{
    enum {
        JOBS = 200
    };
    static watched_job tasks[JOBS];
    uint64_t *word = (uint64_t *)memory_make(MEMORY_PLAIN, GPU, 8).data, seen = 0;
    gpu_queue *queue;
    assert_ok(gpu_queue_create(&queue));
    for (size_t i = 0; i < JOBS; i++) {
        gpu_task *task =
            watch(&tasks[i], (gpu_task){.kind = GPU_FETCH_ADD, .word = word, .operand = 3});
        assert_ok(i % 2 ? gpu_queue_submit(queue, task) : gpu_queue_start(queue, task));
        gpu_queue_poll(queue);
    }
    for (size_t i = 0; i < JOBS; i++) {
        assert_ok(await(&tasks[i]));
        seen += tasks[i].task.previous;
    }
    cr_assert_eq(seen, 3UL * JOBS * (JOBS - 1) / 2);
    gpu_queue_destroy(queue);

    gpu_task swap = {.kind = GPU_COMPARE_SWAP, .device = GPU, .word = word, .operand = UINT64_MAX};
    assert_ok(gpu_task_run(&swap));
    swap.expected = swap.previous;
    cr_assert_eq(swap.previous, 3UL * JOBS);
    assert_ok(gpu_task_run(&swap));
    assert_holds_value(word, 0xff, 8);
    assert_ok(gpu_task_run(&(gpu_task){.kind = GPU_FLUSH, .device = GPU}));
}

Test(queue, waits_for_a_kernel_while_other_jobs_go_on)
{
    kernels_load();
    assert_ok(slots_prepare(GPU));
    test_memory memory = memory_make(MEMORY_PLAIN, GPU, 4 * KIB);
    uint32_t *gate = gate_make();
    void *stream, *event;
    gpu_queue *queue, *doomed;
    watched_job on_stream, on_event, cancelled, abandoned, copy;
    assert_ok(covey_cuda_stream_create(GPU, &stream));
    assert_ok(covey_cuda_event_create(GPU, &event));
    assert_ok(gpu_queue_create(&queue));
    assert_ok(gpu_queue_create(&doomed));
    assert_ok(gpu_queue_after(queue, &(gpu_order){.stream = stream, .event = event},
                              watch(&on_stream, (gpu_task){0})));

    launch_fill(stream, (fill_job){.data = memory.data, .bytes = KIB, .gate = gate, .value = 5});
    assert_ok(covey_cuda_event_record(GPU, event, stream));
    assert_status(gpu_queue_after(queue, &(gpu_order){.stream = stream}, &on_stream.task),
                  COVEY_PENDING);
    assert_status(
        gpu_queue_after(queue, &(gpu_order){.event = event}, watch(&on_event, (gpu_task){0})),
        COVEY_PENDING);
    assert_status(gpu_queue_after(queue, &(gpu_order){.stream = stream, .event = event},
                                  watch(&cancelled, (gpu_task){0})),
                  COVEY_PENDING);
    assert_status(
        gpu_queue_after(doomed, &(gpu_order){.stream = stream}, watch(&abandoned, (gpu_task){0})),
        COVEY_PENDING);
    assert_ok(covey_cuda_event_destroy(GPU, event));

    gpu_piece piece = {memory.data + KIB, memory.data + 2 * KIB, 10, 5, 20, 20};
    assert_ok(gpu_queue_submit(queue, watch(&copy, (gpu_task){.pieces = &piece, .count = 1})));
    assert_ok(await(&copy));
    gpu_queue_cancel(queue, &cancelled.task);
    assert_status(await(&cancelled), COVEY_CANCELLED);
    gpu_queue_destroy(doomed);
    assert_status(await(&abandoned), COVEY_CANCELLED);
    cr_assert(sem_trywait(&on_stream.ended) != 0 && sem_trywait(&on_event.ended) != 0);

    gate_open(gate);
    assert_ok(await(&on_event));
    assert_holds_value(memory.data, 5, KIB);
    assert_ok(await(&on_stream));
    gpu_queue_destroy(queue);
}
