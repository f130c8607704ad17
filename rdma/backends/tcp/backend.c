/* Host memory anywhere, over a few TCP connections for each peer. */
#include "base/random.h"
#include "base/settings.h"
#include "base/status.h"
#include "base/work_queue.h"
#include "rdma/backends/tcp/lane.h"

#include <stdlib.h>

#define LANE_DEPTH 8
#define BATCH_BYTES ((uint64_t)1 << 20)

/* Only the setup thread touches it, until the close. */
typedef struct tcp_state {
    uint32_t streams, thread_count, next_thread;
    poller *threads[WORK_MOST_THREADS];
} tcp_state;

uint32_t tcp_stream_count(void)
{
    uint32_t asked = (uint32_t)setting_number(SETTING_TCP_STREAMS), threads = copy_thread_count();
    return asked ? asked : threads > 2 ? threads : 2;
}

static covey_status tcp_open(covey_parcel *greeting, void **backend)
{
    tcp_state made = {.streams = tcp_stream_count(), .thread_count = copy_thread_count()};
    COVEY_TRY(covey_parcel_add(greeting, &made.streams, sizeof made.streams));
    tcp_state *state = malloc(sizeof *state);
    if (!state)
        return fail_no_memory();
    *state = made;
    *backend = state;
    return COVEY_OK;
}

static void tcp_close(void *backend)
{
    tcp_state *state = backend;
    for (uint32_t i = 0; i < state->thread_count; i++)
        poller_stop(state->threads[i]);
    free(state);
}

static covey_status parcel_read(const covey_parcel *parcel, void *value, size_t size)
{
    if (parcel->length < size)
        return fail(COVEY_CORRUPT, "the peer's message is too short");
    memcpy(value, parcel->bytes, size);
    return COVEY_OK;
}

static covey_status tcp_link_open(void *backend, const covey_pair *pair,
                                  const covey_parcel *greeting, covey_link_limits *limits,
                                  void **made)
{
    tcp_state *state = backend;
    uint32_t theirs;
    COVEY_TRY(parcel_read(greeting, &theirs, sizeof theirs));
    tcp_link *link = malloc(sizeof *link);
    if (!link)
        return fail_no_memory();
    *link = (tcp_link){.pair = pair, .state = state};
    limits->lanes = theirs < state->streams ? theirs : state->streams;
    limits->depth = LANE_DEPTH;
    limits->batch_bytes = BATCH_BYTES;
    limits->batch_pieces = TCP_BATCH_PIECES;
    *made = link;
    return COVEY_OK;
}

static void tcp_link_close(void *link)
{
    map_clear(&((tcp_link *)link)->exports);
    free(link);
}

/* The accepting end makes the token and listens for it first, so the dialer is never too early. */
static covey_status tcp_lane_open(void *opened, uint32_t index, covey_parcel *offer, void **made)
{
    tcp_link *link = opened;
    poller **thread = &link->state->threads[link->state->next_thread++ % link->state->thread_count];
    if (!*thread)
        COVEY_TRY(poller_start(thread));
    uint64_t token = 0;
    if (!link->pair->first)
        COVEY_TRY(random_id(&token));
    COVEY_TRY(covey_parcel_add(offer, &token, sizeof token));
    tcp_lane *lane;
    COVEY_TRY(tcp_lane_create(link, index, *thread, &lane));
    covey_status status = token ? tcp_lane_connect(lane, token) : COVEY_OK;
    if (status == COVEY_OK)
        *made = lane;
    else
        free(lane);
    return status;
}

static covey_status tcp_connect(void *lane, const covey_parcel *offer)
{
    uint64_t token;
    COVEY_TRY(parcel_read(offer, &token, sizeof token));
    return token ? tcp_lane_connect(lane, token) : COVEY_OK;
}

/* A key is a number that stands in for the pointer at both ends. */
static void *key_as_pointer(uint64_t key)
{
    return (void *)(uintptr_t)key; /* NOLINT(performance-no-int-to-ptr) */
}

static covey_status tcp_export(void *opened, const covey_region *memory, void *region,
                               covey_parcel *keys, void **exported)
{
    (void)region;
    tcp_link *link = opened;
    uint64_t key = ++link->last_key;
    COVEY_TRY(covey_parcel_add(keys, &key, sizeof key));
    *exported = key_as_pointer(key);
    lock_take(&link->lock);
    covey_status status = map_put(&link->exports, key, (void *)memory);
    lock_drop(&link->lock);
    return status;
}

static void tcp_withdraw(void *opened, void *exported)
{
    tcp_link *link = opened;
    lock_take(&link->lock);
    (void)map_remove(&link->exports, (uintptr_t)exported);
    lock_drop(&link->lock);
}

static covey_status tcp_import(void *link, const covey_handle *handle, const covey_parcel *keys,
                               void **remote)
{
    (void)link, (void)handle;
    uint64_t key;
    COVEY_TRY(parcel_read(keys, &key, sizeof key));
    *remote = key_as_pointer(key);
    return COVEY_OK;
}

static covey_status tcp_write(void *link, void *lane, covey_batch *batch)
{
    (void)link;
    return tcp_lane_submit(lane, batch, true);
}

static covey_status tcp_read(void *link, void *lane, covey_batch *batch)
{
    (void)link;
    return tcp_lane_submit(lane, batch, false);
}

const covey_backend tcp_backend = {
    COVEY_BACKEND_HEAD,
    .name = "tcp",
    .rank = 100,
    .flags = COVEY_BACKEND_OWNER_ATOMICS | COVEY_BACKEND_CONFIDENTIAL,
    .open = tcp_open,
    .close = tcp_close,
    .link_open = tcp_link_open,
    .link_close = tcp_link_close,
    .lane_open = tcp_lane_open,
    .lane_connect = tcp_connect,
    .lane_close = tcp_lane_close,
    .keys_export = tcp_export,
    .keys_withdraw = tcp_withdraw,
    .keys_import = tcp_import,
    .write = tcp_write,
    .read = tcp_read,
};
