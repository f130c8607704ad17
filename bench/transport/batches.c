/* The most batches that one process can keep going: a backend that moves nothing stands for NICs.
 */
#include "bench/bench.h"

#include "base/list.h"
#include "base/status.h"
#include "base/thread.h"

#include <covey/backend.h>

/* As `verbs` has with eight NICs. The batches are short only so that the buffers can be. */
#define LANES 16
#define DEPTH 8
#define BATCH_BYTES 4096
#define BATCHES_IN_A_WRITE 4096
#define WRITES 128

/* As on `verbs`, one thread ends the batches, and is woken when there are some. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t posted;
    list_node batches; /* linked through their scratch */
    bool stopping;
    uint64_t ended;
} nic = {.lock = PTHREAD_MUTEX_INITIALIZER, .posted = PTHREAD_COND_INITIALIZER};

static void *completions_run(void *arg)
{
    (void)arg;
    pthread_mutex_lock(&nic.lock);
    while (!nic.stopping) {
        list_node *node = list_shift(&nic.batches);
        if (!node) {
            pthread_cond_wait(&nic.posted, &nic.lock);
            continue;
        }
        nic.ended++;
        pthread_mutex_unlock(&nic.lock);
        covey_batch *batch = CONTAINER_OF(node, covey_batch, scratch);
        batch->done(batch, COVEY_OK);
        pthread_mutex_lock(&nic.lock);
    }
    pthread_mutex_unlock(&nic.lock);
    return NULL;
}

static covey_status null_link_open(void *backend, const covey_pair *pair,
                                   const covey_parcel *greeting, covey_link_limits *limits,
                                   void **link)
{
    (void)backend, (void)pair, (void)greeting, (void)link;
    limits->lanes = LANES;
    limits->depth = DEPTH;
    limits->batch_bytes = BATCH_BYTES;
    return COVEY_OK;
}

static covey_status null_write(void *link, void *lane, covey_batch *batch)
{
    (void)link, (void)lane;
    pthread_mutex_lock(&nic.lock);
    list_append(&nic.batches, (list_node *)batch->scratch);
    pthread_cond_signal(&nic.posted);
    pthread_mutex_unlock(&nic.lock);
    return COVEY_PENDING;
}

static covey_status batches_measure(bench *run, covey_transport *transport, uint64_t *sent)
{
    static const covey_backend null_backend = {COVEY_BACKEND_HEAD, .name = "null", .rank = 1000,
                                               .link_open = null_link_open, .write = null_write};
    covey_buffer *buffer;
    COVEY_TRY(covey_backend_add(transport, &null_backend));
    COVEY_TRY(
        covey_buffer_alloc(transport, (uint64_t)BATCHES_IN_A_WRITE * BATCH_BYTES, NULL, &buffer));
    uint64_t writes = bench_scale(run, WRITES);
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (uint64_t i = 0; i < writes; i++)
            COVEY_TRY(covey_finish(
                covey_write(covey_buffer_view(buffer), covey_buffer_handle(buffer), 0, NULL)));
        bench_record(run, 1e3 / bench_ns_each(writes * BATCHES_IN_A_WRITE, start));
        *sent += writes * BATCHES_IN_A_WRITE;
    }
    return COVEY_OK;
}

BENCH_EXTRA_WORKLOAD(batches, "M/s", "Batches through a backend that moves nothing, on 16 lanes")
{
    pthread_t thread;
    covey_transport *transport = NULL;
    uint64_t sent = 0;
    list_init(&nic.batches);
    COVEY_TRY(thread_start("null-nic", completions_run, NULL, &thread));
    covey_status status = covey_transport_create(NULL, &transport);
    if (status == COVEY_OK)
        status = batches_measure(run, transport, &sent);
    covey_transport_destroy(transport);
    pthread_mutex_lock(&nic.lock);
    nic.stopping = true;
    pthread_cond_signal(&nic.posted);
    pthread_mutex_unlock(&nic.lock);
    pthread_join(thread, NULL);
    COVEY_TRY(status);
    return nic.ended == sent ? COVEY_OK : fail(COVEY_CORRUPT, "batches are missing");
}
