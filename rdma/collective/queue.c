#include "rdma/collective/queue.h"

#include "base/clock.h"
#include "base/clofork.h"
#include "base/future.h"
#include "base/pool.h"

#include <sys/param.h>

/* How often the group's thread looks for a quick collective that nobody has come to wait for. */
#define TICK COVEY_MILLISECONDS(1)

/* How often a driver asks whether the program's GPU work has ended. */
#define GPU_NAP (COVEY_MILLISECONDS(1) / 20)

typedef struct {
    covey_future future;
    list_node node;
    collective_queue *queue;
    uint64_t number;
    covey_duration timeout;
    int64_t deadline; /* 0 until it first has to sleep, since reading the clock takes time */
    gpu_mark ready;
    collective work;
} queued_collective;

struct collective_queue {
    _Atomic size_t references;
    unsigned fork_generation;
    exchange messages;

    small_lock lock; /* guards these, though the atomic ones may be read without it */
    list_node waiting;
    _Atomic uint64_t submitted, limit;
    kept_error cause; /* of the limit */

    _Atomic bool driven; /* its holder has the exchange and these */
    queued_collective *first;
    uint64_t next_round, limit_applied;
    _Atomic uint64_t done;

    /* For the group's thread. */
    _Atomic uint32_t kicks;
    _Atomic bool asleep;     /* with no ticks */
    _Atomic bool unattended; /* the program watches its futures, and does not wait on them */
};

covey_status queue_create(const exchange *messages, collective_queue **queue)
{
    collective_queue *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory();
    *made = (collective_queue){.references = 1,
                               .fork_generation = fork_generation(),
                               .messages = *messages,
                               .limit = UINT64_MAX,
                               .limit_applied = UINT64_MAX,
                               .next_round = 1};
    list_init(&made->waiting);
    *queue = made;
    return COVEY_OK;
}

void queue_release(collective_queue *queue)
{
    if (!queue || atomic_fetch_sub(&queue->references, 1) != 1)
        return;
    kept_clear(&queue->cause);
    free(queue);
}

exchange *queue_exchange(collective_queue *queue)
{
    return &queue->messages;
}

uint64_t queue_done(const collective_queue *queue)
{
    return queue->done;
}

static void thread_kick(collective_queue *queue)
{
    queue->kicks++;
    futex_wake(&queue->kicks, 1);
}

/* ---- The limit ---- */

static bool queue_is_over(const collective_queue *queue)
{
    return queue->done >= queue->limit;
}

void queue_limit(collective_queue *queue, uint64_t limit, covey_status status, const char *cause)
{
    lock_take(&queue->lock);
    /* A queue that is over keeps the cause that ended it. */
    bool falls = limit < queue->limit && !queue_is_over(queue);
    if (falls) {
        kept_clear(&queue->cause);
        kept_set(&queue->cause, status, "%s", cause);
        queue->limit = limit;
    }
    lock_drop(&queue->lock);
    if (!falls)
        return;
    exchange_ring(&queue->messages);
    thread_kick(queue);
}

covey_status queue_error(collective_queue *queue)
{
    lock_take(&queue->lock);
    covey_status status = kept_raise(&queue->cause);
    lock_drop(&queue->lock);
    return status;
}

covey_future *queue_refuse(collective_queue *queue, covey_status status)
{
    covey_future *refusal = future_ended(status);
    queue_limit(queue, queue->submitted, status, future_message(refusal));
    return refusal;
}

/* ---- Driving ---- */

static void queued_end(queued_collective *ended, covey_status status)
{
    if (ended->ready.event)
        mark_clear(&ended->ready);
    collective_clear(&ended->work);
    future_settle(&ended->future, status);
}

/* Fails those at or above the limit. */
static void limit_apply(collective_queue *queue)
{
    list_node failed;
    list_init(&failed);
    lock_take(&queue->lock);
    uint64_t limit = queue->limit_applied = queue->limit;
    if (queue->first && queue->first->number >= limit) {
        list_append(&failed, &queue->first->node);
        queue->first = NULL;
    }
    LIST_FOR_EACH (node, &queue->waiting) {
        if (CONTAINER_OF(node, queued_collective, node)->number >= limit) {
            list_remove(node);
            list_append(&failed, node);
        }
    }
    lock_drop(&queue->lock);
    for (list_node *node; (node = list_shift(&failed));)
        queued_end(CONTAINER_OF(node, queued_collective, node), queue_error(queue));
}

static queued_collective *queue_first(collective_queue *queue)
{
    if (queue->limit != queue->limit_applied)
        limit_apply(queue);
    if (!queue->first && queue->done < MIN(queue->submitted, queue->limit_applied)) {
        lock_take(&queue->lock);
        queue->first = CONTAINER_OF(list_shift(&queue->waiting), queued_collective, node);
        lock_drop(&queue->lock);
    }
    return queue->first;
}

static covey_status first_advance(collective_queue *queue, collective_progress *progress)
{
    queued_collective *first = queue->first;
    if (!first->work.first_round) {
        covey_status ready = first->ready.event ? mark_query(&first->ready) : COVEY_OK;
        *progress = COLLECTIVE_BLOCKED;
        if (ready != COVEY_OK)
            return ready == COVEY_PENDING ? COVEY_OK : ready;
        collective_begin(&first->work, queue->next_round);
    }
    COVEY_TRY(collective_advance(&first->work, progress));
    if (*progress == COLLECTIVE_DONE) {
        queue->next_round = first->work.end_round;
        queue->first = NULL;
        queue->done++;
        queued_end(first, COVEY_OK);
    }
    return COVEY_OK;
}

/* COVEY_PENDING once `until` has passed. */
static covey_status first_wait(collective_queue *queue, uint32_t rings, int64_t until)
{
    queued_collective *first = queue->first;
    uint64_t round = collective_awaited(&first->work);
    if (exchange_poll(&queue->messages, rings, round))
        return COVEY_OK;
    int64_t now = clock_now();
    if (!first->deadline)
        first->deadline = clock_add(now, first->timeout);
    if (now >= first->deadline)
        return collective_time_out(&first->work);
    if (now >= until)
        return COVEY_PENDING;
    if (!first->work.first_round)
        until = MIN(until, now + GPU_NAP);
    exchange_wait(&queue->messages, rings, round, MIN(until, first->deadline));
    return COVEY_OK;
}

/*
 * Runs collectives until `last` has ended (NULL: until none is left), or the instant `until` has
 * passed. With 0 for that it waits for nothing, and runs only quick ones.
 */
static void queue_drive(collective_queue *queue, const covey_future *last, int64_t until)
{
    for (queued_collective *first; (first = queue_first(queue));) {
        if ((last && future_status(last) != COVEY_PENDING) ||
            (!until && !collective_is_quick(&first->work)))
            return;
        /* A limit that falls after this check also changes the rings, and so ends the wait. */
        uint32_t rings = exchange_rings(&queue->messages);
        if (queue->limit != queue->limit_applied)
            continue;
        collective_progress progress;
        covey_status status = first_advance(queue, &progress);
        if (status == COVEY_OK && progress == COLLECTIVE_BLOCKED)
            status = until ? first_wait(queue, rings, until) : COVEY_PENDING;
        else if (status == COVEY_OK && until && until != COVEY_FOREVER && clock_now() >= until)
            status = COVEY_PENDING;
        if (status == COVEY_PENDING)
            return;
        if (status != COVEY_OK)
            queue_limit(queue, queue->done, status, error_for(status));
    }
}

/*
 * Drives, unless another thread does. Then it kicks the group's thread if more than `spared`
 * collectives are open; those few are left for the program's next wait, or for a tick.
 *
 * It counts them only after clearing `driven`. A kick that came earlier may have been spent on a
 * failed try for `driven` in queue_serve(), and nobody would run what it was for.
 */
static void queue_try_drive(collective_queue *queue, const covey_future *last, int64_t until,
                            uint64_t spared)
{
    if (atomic_exchange(&queue->driven, true))
        return;
    queue_drive(queue, last, until);
    uint64_t limit_applied = queue->limit_applied;
    queue->driven = false;
    uint64_t done = queue->done, open = MIN(queue->submitted, limit_applied) - done;
    if (queue->limit != UINT64_MAX || open > spared || (open && queue->asleep))
        thread_kick(queue);
}

/* ---- Submitting ---- */

static void queued_destroy(covey_future *future)
{
    queued_collective *self = CONTAINER_OF(future, queued_collective, future);
    queue_release(self->queue);
    pool_free(self, sizeof *self);
}

static void queued_cancel(covey_future *future)
{
    queued_collective *self = CONTAINER_OF(future, queued_collective, future);
    if (self->queue->fork_generation == fork_generation())
        queue_limit(self->queue, self->number, COVEY_CANCELLED, "a collective was cancelled");
}

static void queued_assist(covey_future *future, int64_t until)
{
    collective_queue *queue = CONTAINER_OF(future, queued_collective, future)->queue;
    atomic_store_explicit(&queue->unattended, false, memory_order_relaxed);
    if (queue->fork_generation == fork_generation())
        queue_try_drive(queue, future, until, 0);
}

static const future_kind queued_kind = {
    .destroy = queued_destroy, .cancel = queued_cancel, .assist = queued_assist};

static covey_status queued_prepare(queued_collective *self, const collective_request *request,
                                   void *after_stream, void *after_event)
{
    COVEY_TRY(collective_init(&self->work, &self->queue->messages, request));
    gpu_order order = gpu_order_of(after_stream, after_event, self->work.gpus);
    return gpu_order_waits(&order) ? order_mark(&order, &self->ready) : COVEY_OK;
}

/* Fails if the limit is in the way. */
static covey_status queue_add(collective_queue *queue, queued_collective *added)
{
    lock_take(&queue->lock);
    added->number = queue->submitted;
    covey_status status = added->number < queue->limit ? COVEY_OK : kept_raise(&queue->cause);
    if (status == COVEY_OK) {
        list_append(&queue->waiting, &added->node);
        queue->submitted++;
    }
    lock_drop(&queue->lock);
    return status;
}

covey_future *queue_submit(collective_queue *queue, const collective_request *request,
                           covey_duration timeout, void *after_stream, void *after_event)
{
    if (queue->fork_generation != fork_generation())
        return future_ended(fail(COVEY_STALE, "this group belongs to the process before a fork"));
    queued_collective *made = pool_alloc(sizeof *made);
    if (!made)
        return queue_refuse(queue, fail_no_memory());
    future_init(&made->future, &queued_kind, NULL);
    made->queue = queue;
    made->timeout = timeout;
    made->deadline = 0;
    made->ready = (gpu_mark){0};
    queue->references++;
    covey_status status = queued_prepare(made, request, after_stream, after_event);
    bool is_quick = status == COVEY_OK && !made->ready.event && collective_is_quick(&made->work);
    if (status != COVEY_OK)
        queue_limit(queue, queue->submitted, status, error_for(status));
    else
        status = queue_add(queue, made);
    if (status != COVEY_OK)
        queued_end(made, status);
    else if (is_quick && !queue->driven)
        queue_try_drive(queue, &made->future, 0, !queue->unattended);
    else
        thread_kick(queue);
    return &made->future;
}

/* ---- The group's own thread ---- */

static void on_awaited(void *arg)
{
    thread_kick(arg);
    queue_release(arg);
}

covey_status queue_await(collective_queue *queue, covey_future *future)
{
    queue->references++;
    covey_status status = covey_future_watch(future, on_awaited, queue);
    if (status != COVEY_OK) {
        queue->references--;
        return status;
    }
    for (uint32_t kicks = queue->kicks; future_status(future) == COVEY_PENDING;
         kicks = queue->kicks) {
        if (queue_is_over(queue))
            return queue_error(queue);
        futex_wait(&queue->kicks, kicks, COVEY_FOREVER);
    }
    return covey_wait(future);
}

/*
 * While collectives keep coming, the program is driving them, and this thread only ticks. It steps
 * in when it is kicked, or when a whole tick has passed with none submitted.
 */
void queue_serve(collective_queue *queue)
{
    uint32_t kicks_before = queue->kicks - 1;
    for (uint64_t submitted_before = 0;;) {
        uint32_t kicks = queue->kicks;
        uint64_t submitted = queue->submitted;
        bool kicked = kicks != kicks_before, quiet = submitted == submitted_before;
        /*
         * Before the try for `driven`. If that fails, the holder reads `asleep` later, in
         * queue_try_drive(), and kicks. Otherwise it could leave a collective to a tick that never
         * comes.
         */
        queue->asleep = quiet;
        if ((kicked || quiet) && !atomic_exchange(&queue->driven, true)) {
            if (!kicked && queue->done < submitted)
                queue->unattended = true;
            queue_drive(queue, NULL, COVEY_FOREVER);
            if (queue_is_over(queue)) { /* and `driven` stays set, so nobody uses the exchange */
                limit_apply(queue);
                return;
            }
            queue->driven = false;
        }
        kicks_before = kicks;
        submitted_before = submitted;
        /* A submitter counts its collective and then reads `asleep`; this does the reverse. */
        if (queue->submitted == submitted || !quiet)
            futex_wait(&queue->kicks, kicks, quiet ? COVEY_FOREVER : clock_after(TICK));
        queue->asleep = false;
    }
}
