/*
 * The queue polls, because CUDA's own callbacks come late and never come after a fault.
 *
 * Submitted jobs wait in `incoming`. Whoever holds `turn`, the queue's thread or one that polls,
 * moves them to `running` and steps them. Callbacks run with no lock held.
 */
#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"
#include "rdma/gpu/job.h"

#include <stdlib.h>

#define JOB_OF(link) CONTAINER_OF(link, gpu_job, progress.node)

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

/* Jobs that launched go to the back, so that a long one does not keep a slot to itself. */
static bool launch_jobs(gpu_queue *queue)
{
    list_node served;
    list_init(&served);
    LIST_FOR_EACH (node, &queue->running) {
        if (job_launch(JOB_OF(node))) {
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
    lock_take(&queue->lock);
    bool moved = !list_empty(&queue->incoming);
    queue_state state = {.stopping = queue->stopping};
    list_splice(&queue->running, &queue->incoming);
    lock_drop(&queue->lock);

    list_node over;
    list_init(&over);
    LIST_FOR_EACH (node, &queue->running) {
        gpu_job *job = JOB_OF(node);
        if (state.stopping)
            atomic_store(&job->progress.cancelled, true);
        moved |= job_collect(job);
        if (job_is_over(job)) {
            list_remove(node);
            list_append(&over, node);
        } else {
            state.busy = true;
            state.copying |= job->kind != GPU_WAIT;
        }
    }
    if (launch_jobs(queue) || moved)
        queue->moved_at = clock_now();
    state.moved_at = queue->moved_at;
    pthread_mutex_unlock(&queue->turn);

    for (list_node *node; (node = list_shift(&over));)
        JOB_OF(node)->done(JOB_OF(node), job_finish(JOB_OF(node)));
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
        int64_t until = state.busy ? job_next_look(state.moved_at, state.copying) : COVEY_FOREVER;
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

/* Hands over a job that has begun. */
static covey_status queue_add(gpu_queue *queue, gpu_job *job)
{
    covey_status status = COVEY_OK;
    lock_take(&queue->lock);
    if (queue->stopping)
        status = fail(COVEY_STOPPED, "the transport is being destroyed");
    else if (!queue->started)
        status = thread_start("covey-gpu", queue_run, queue, &queue->thread);
    if (status == COVEY_OK) {
        queue->started = true;
        list_append(&queue->incoming, &job->progress.node);
        /* Under the lock, since the job's end may lead to the queue's. */
        queue_wake(queue);
    }
    lock_drop(&queue->lock);
    return status;
}

/* As queue_add(), for a job that may hold slots or events, which a failure must give back. */
static covey_status queue_adopt(gpu_queue *queue, gpu_job *job)
{
    covey_status status = queue_add(queue, job);
    if (status == COVEY_OK)
        return COVEY_OK;
    if (job->progress.status == COVEY_OK)
        job->progress.status = status;
    while (!job_is_over(job))
        (void)job_collect(job);
    return job_finish(job);
}

covey_status gpu_queue_submit(gpu_queue *queue, gpu_job *job)
{
    job_begin(job);
    return queue_add(queue, job);
}

covey_status gpu_queue_start(gpu_queue *queue, gpu_job *job)
{
    job_begin(job);
    (void)job_launch(job);
    return queue_adopt(queue, job);
}

covey_status gpu_queue_after(gpu_queue *queue, const gpu_order *order, gpu_job *job)
{
    covey_status status = job_begin_wait(job, order);
    if (status == COVEY_PENDING)
        COVEY_TRY(queue_adopt(queue, job));
    return status;
}

void gpu_queue_cancel(gpu_queue *queue, gpu_job *job)
{
    atomic_store(&job->progress.cancelled, true);
    queue_wake(queue);
}
