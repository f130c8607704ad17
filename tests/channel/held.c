#include "tests/channel/held.h"

#include "rdma/channel/channel.h"

#include <covey/backend.h>
#include <pthread.h>

#define MOST_HELD 256

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static covey_batch *batches[MOST_HELD];
static size_t count;
static bool holding;

static covey_status link_open(void *backend, const covey_pair *pair, const covey_parcel *greeting,
                              covey_link_limits *limits, void **link)
{
    (void)backend, (void)pair, (void)greeting;
    limits->depth = MOST_HELD / 2;
    *link = NULL;
    return COVEY_OK;
}

static covey_status keys_export(void *link, const covey_region *memory, void *region,
                                covey_parcel *keys, void **exported)
{
    (void)link, (void)region;
    *exported = NULL;
    return covey_parcel_add(keys, &memory->data, sizeof memory->data);
}

static covey_status keys_import(void *link, const covey_handle *handle, const covey_parcel *keys,
                                void **remote)
{
    (void)link, (void)handle;
    memcpy(remote, keys->bytes, sizeof *remote);
    return COVEY_OK;
}

static void batch_copy(const covey_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++) {
        const covey_piece *piece = &batch->pieces[i];
        void *to = (char *)piece->remote + piece->offset;
        uint64_t word;
        if (piece->bytes != sizeof word || piece->offset % sizeof word) {
            memcpy(to, piece->local, piece->bytes);
            continue;
        }
        memcpy(&word, piece->local, sizeof word);
        __atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE);
    }
}

static covey_status batch_write(void *link, void *lane, covey_batch *batch)
{
    (void)link, (void)lane;
    pthread_mutex_lock(&lock);
    bool holds = holding;
    if (holds)
        batches[count++] = batch;
    pthread_mutex_unlock(&lock);
    if (holds)
        return COVEY_PENDING;
    batch_copy(batch);
    return COVEY_OK;
}

static void set_holding(bool holds)
{
    pthread_mutex_lock(&lock);
    holding = holds;
    pthread_mutex_unlock(&lock);
}

/* It outranks the built-in backends. */
void held_open(end_setup setup, test_end *a, test_end *b)
{
    static const covey_backend backend = {COVEY_BACKEND_HEAD,
                                          .name = "held",
                                          .rank = 1000,
                                          .link_open = link_open,
                                          .keys_export = keys_export,
                                          .keys_import = keys_import,
                                          .write = batch_write};
    *a = end_create(&setup);
    *b = end_create(&setup);
    assert_ok(covey_backend_add(a->transport, &backend));
    assert_ok(covey_backend_add(b->transport, &backend));
    assert_ok(end_connect_to(a, b));
    assert_ok(end_connect_to(b, a));
    /* Attach what is not yet, so that each write reaches the backend as it is posted. */
    test_end *ends[] = {a, b};
    for (size_t i = 0; i < 2; i++) {
        const channel_sender *sender = &ends[i]->channel->sender;
        covey_view word = {ends[i]->memory, 0, sizeof(uint64_t), COVEY_READ};
        assert_ok(covey_finish(covey_write(word, &sender->peer_window, 0, NULL)));
        word =
            (covey_view){sender->buffer, offsetof(sender_memory, outbox), word.bytes, COVEY_READ};
        assert_ok(covey_finish(covey_write(word, &sender->peer_board, 0, NULL)));
    }
    set_holding(true);
}

size_t held_count(void)
{
    pthread_mutex_lock(&lock);
    size_t now = count;
    pthread_mutex_unlock(&lock);
    return now;
}

void held_land(size_t index, covey_status status)
{
    pthread_mutex_lock(&lock);
    assert_true(index < count);
    covey_batch *batch = batches[index];
    for (count--; index < count; index++)
        batches[index] = batches[index + 1];
    pthread_mutex_unlock(&lock);
    if (status == COVEY_OK)
        batch_copy(batch);
    batch->done(batch, covey_fail(status, "the test said so"));
}

void held_release(void)
{
    set_holding(false);
    while (held_count())
        held_land(0, COVEY_OK);
}
