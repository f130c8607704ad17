#include "rdma/tensors/sweep_threads.h"

#include "base/work_queue.h"

#include <sys/param.h>

/* A thread lasts for one call, so it must have much more to do than the 50 us of its start. */
#define THREAD_BYTES ((uint64_t)4 << 20)
#define RANGE_CHUNKS 64

typedef struct {
    _Atomic uint64_t next;
    uint64_t count;
    chunks_fn *run;
    const void *arg;
} shared_chunks;

static void *ranges_take(void *arg)
{
    shared_chunks *work = arg;
    for (uint64_t first; (first = atomic_fetch_add(&work->next, RANGE_CHUNKS)) < work->count;)
        work->run(work->arg, first, MIN(first + RANGE_CHUNKS, work->count));
    return NULL;
}

void chunks_share(uint64_t count, uint64_t bytes, chunks_fn *run, const void *arg)
{
    shared_chunks work = {0, count, run, arg};
    pthread_t helpers[WORK_MOST_THREADS];
    uint64_t threads = MIN(bytes / THREAD_BYTES, WORK_MOST_THREADS), started = 0;
    uint64_t allowed = threads > 1 ? copy_thread_count() : 1;
    /* A thread that cannot be started only costs speed. */
    while (started + 1 < MIN(threads, allowed) &&
           thread_start("covey-sweep", ranges_take, &work, &helpers[started]) == COVEY_OK)
        started++;
    ranges_take(&work);
    while (started)
        pthread_join(helpers[--started], NULL);
}
