/*
 * The queue polls, because CUDA's own callbacks come late and never come after a fault.
 *
 * Submitted tasks wait in `incoming`. Whoever holds `turn`, the queue's thread or one that polls,
 * moves them to `running` and steps them. Callbacks run with no lock held.
 */
#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"
#include "rdma/gpu/task.h"

#include <stdlib.h>

#define TASK_OF(link) CONTAINER_OF(link, gpu_task, progress.node)

struct gpu_queue {
    small_lock lock; /* guards the next four */
    list_node incoming;
    bool started, stopping;
    pthread_t thread;

    pthread_mutex_t turn; /* guards the next two */
    list_node running;
    int64_t moved_at;

    _Atomic uint32_t news; /* counts submissions and cancels; the thread sleeps on it */
    _Atomic bool asleep;
};

/* What a turn leaves behind. */
typedef struct {
    bool stopping, busy, copying;
    int64_t moved_at;
} queue_state;

covey_status gpu_queue_create(gpu_queue **queue)
{
    gpu_queue *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    list_init(&fresh->incoming);
    list_init(&fresh->running);
    fresh->turn = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    *queue = fresh;
    return COVEY_OK;
}

static void queue_wake(gpu_queue *queue)
{
    atomic_fetch_add(&queue->news, 1); /* with the load below, pairs with queue_run() */
    if (atomic_load(&queue->asleep))
        futex_wake(&queue->news, 1);
}

/* Tasks that launched go to the back, so that a long one does not keep a slot to itself. */
static bool launch_tasks(gpu_queue *queue)
{
    list_node served;
    list_init(&served);
    LIST_FOR_EACH (node, &queue->running) {
        if (task_launch(TASK_OF(node))) {
            list_remove(node);
            list_append(&served, node);
        }
    }
    bool moved = !list_empty(&served);
    list_splice(&queue->running, &served);
    return moved;
}

/* Takes over the lock `turn`, and drops it. */
static queue_state take_turn(gpu_queue *queue)
{
    assert_locked(&queue->turn);
    lock_take(&queue->lock);
    bool moved = !list_empty(&queue->incoming);
    queue_state state = {.stopping = queue->stopping};
    list_splice(&queue->running, &queue->incoming);
    lock_drop(&queue->lock);

    list_node over;
    list_init(&over);
    LIST_FOR_EACH (node, &queue->running) {
        gpu_task *task = TASK_OF(node);
        if (state.stopping)
            atomic_store(&task->progress.cancelled, true);
        moved |= task_collect(task);
        if (task_is_over(task)) {
            list_remove(node);
            list_append(&over, node);
        } else {
            state.busy = true;
            state.copying |= task->kind != GPU_WAIT;
        }
    }
    if (launch_tasks(queue) || moved)
        queue->moved_at = clock_now();
    state.moved_at = queue->moved_at;
    pthread_mutex_unlock(&queue->turn);

    for (list_node *node; (node = list_shift(&over));)
        TASK_OF(node)->done(TASK_OF(node), kept_hand_over(&TASK_OF(node)->progress.error));
    return state;
}

static void *queue_run(void *arg)
{
    gpu_queue *queue = arg;
    thread_must_not_block = true;
    for (;;) {
        uint32_t news = atomic_load(&queue->news);
        pthread_mutex_lock(&queue->turn);
        queue_state state = take_turn(queue);
        if (state.stopping && !state.busy)
            return NULL;
        int64_t until = state.busy ? task_next_look(state.moved_at, state.copying) : COVEY_FOREVER;
        if (until) {
            atomic_store(&queue->asleep, true);
            futex_wait(&queue->news, news, until);
            atomic_store(&queue->asleep, false);
        }
    }
}

void gpu_queue_poll(gpu_queue *queue)
{
    if (pthread_mutex_trylock(&queue->turn) == 0)
        (void)take_turn(queue);
}

void gpu_queue_destroy(gpu_queue *queue)
{
    if (!queue)
        return;
    lock_take(&queue->lock);
    queue->stopping = true;
    bool started = queue->started;
    lock_drop(&queue->lock);
    queue_wake(queue);
    if (started)
        pthread_join(queue->thread, NULL);
    pthread_mutex_destroy(&queue->turn);
    free(queue);
}

/* Hands over a task that has begun. */
static covey_status queue_add(gpu_queue *queue, gpu_task *task)
{
    covey_status status = COVEY_OK;
    lock_take(&queue->lock);
    if (queue->stopping)
        status = fail(COVEY_STOPPED, "the transport is being destroyed");
    else if (!queue->started)
        status = thread_start("covey-gpu", queue_run, queue, &queue->thread);
    if (status == COVEY_OK) {
        queue->started = true;
        list_append(&queue->incoming, &task->progress.node);
        /* Wake under the lock: once it is dropped, the task may end and the queue be destroyed. */
        queue_wake(queue);
    }
    lock_drop(&queue->lock);
    return status;
}

/* As queue_add(), for a task that may hold slots or events, which a failure must give back. */
static covey_status queue_adopt(gpu_queue *queue, gpu_task *task)
{
    covey_status status = queue_add(queue, task);
    if (status == COVEY_OK)
        return COVEY_OK;
    kept_catch(&task->progress.error, status);
    while (!task_is_over(task))
        (void)task_collect(task);
    return kept_hand_over(&task->progress.error);
}

covey_status gpu_queue_submit(gpu_queue *queue, gpu_task *task)
{
    task_begin(task);
    return queue_add(queue, task);
}

covey_status gpu_queue_start(gpu_queue *queue, gpu_task *task)
{
    task_begin(task);
    (void)task_launch(task);
    return queue_adopt(queue, task);
}

covey_status gpu_queue_after(gpu_queue *queue, const gpu_order *order, gpu_task *task)
{
    covey_status status = task_begin_wait(task, order);
    if (status == COVEY_PENDING)
        COVEY_TRY(queue_adopt(queue, task));
    return status;
}

void gpu_queue_cancel(gpu_queue *queue, gpu_task *task)
{
    atomic_store(&task->progress.cancelled, true);
    queue_wake(queue);
}
