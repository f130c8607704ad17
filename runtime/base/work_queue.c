#include "base/work_queue.h"

#include "base/settings.h"

#define STEAL_DEPTH 16 /* items that work_steal() looks at, under the lock */
#define USUAL_MOST_THREADS 8

unsigned copy_thread_count(void)
{
    unsigned asked = (unsigned)setting_number(SETTING_COPY_THREADS), cpus = thread_cpu_count();
    if (asked)
        return asked;
    return cpus < USUAL_MOST_THREADS ? cpus : USUAL_MOST_THREADS;
}

void work_init(work_queue *queue, const char *name, unsigned most_threads)
{
    *queue = (work_queue){.lock = PTHREAD_MUTEX_INITIALIZER,
                          .wake = PTHREAD_COND_INITIALIZER,
                          .name = name,
                          .most = most_threads};
    list_init(&queue->items);
}

void work_init_for_callbacks(work_queue *queue, const char *name)
{
    work_init(queue, name, 1);
    queue->runs_user_code = true;
    thread_mask_save(&queue->signal_mask);
}

static void *worker_run(void *arg)
{
    work_queue *queue = arg;
    if (queue->runs_user_code)
        thread_mask_adopt(&queue->signal_mask);
    pthread_mutex_lock(&queue->lock);
    while (queue->waiting || !queue->stopping) {
        list_node *node = list_shift(&queue->items);
        if (!node) {
            queue->idle++;
            pthread_cond_wait(&queue->wake, &queue->lock);
            queue->idle--;
            continue;
        }
        queue->waiting--;
        pthread_mutex_unlock(&queue->lock);
        work_item *work = CONTAINER_OF(node, work_item, node);
        work->run(work);
        pthread_mutex_lock(&queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static covey_status worker_add(work_queue *queue)
{
    COVEY_TRY(thread_start(queue->name, worker_run, queue, &queue->threads[queue->started]));
    queue->started++;
    return COVEY_OK;
}

covey_status work_ensure(work_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    covey_status status = queue->started ? COVEY_OK : worker_add(queue);
    pthread_mutex_unlock(&queue->lock);
    return status;
}

void work_post(work_queue *queue, work_item *work, void (*run)(work_item *work))
{
    work->run = run;
    pthread_mutex_lock(&queue->lock);
    list_append(&queue->items, &work->node);
    queue->waiting++;
    /* A thread that cannot be started only costs speed. */
    if (queue->waiting > queue->idle && queue->started < queue->most && !queue->stopping)
        (void)worker_add(queue);
    pthread_cond_signal(&queue->wake);
    pthread_mutex_unlock(&queue->lock);
}

work_item *work_steal(work_queue *queue, bool (*wanted)(work_item *work, void *arg), void *arg)
{
    work_item *found = NULL;
    pthread_mutex_lock(&queue->lock);
    list_node *node = queue->items.next;
    for (int i = 0; i < STEAL_DEPTH && node != &queue->items && !found; i++, node = node->next)
        if (wanted(CONTAINER_OF(node, work_item, node), arg))
            found = CONTAINER_OF(node, work_item, node);
    if (found) {
        list_remove(&found->node);
        queue->waiting--;
    }
    pthread_mutex_unlock(&queue->lock);
    return found;
}

void work_stop(work_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->stopping = true;
    pthread_cond_broadcast(&queue->wake);
    pthread_mutex_unlock(&queue->lock);
    for (unsigned i = 0; i < queue->started; i++)
        pthread_join(queue->threads[i], NULL);
}
