/* Transports, transfers and channels, between a writer and an owner. */
#include "tests/exhaust/scenario.h"

#include <covey/channel.h>
#include <covey/plan.h>
#include <covey/snapshot.h>
#include <string.h>

#define BYTES 8192
#define TAG 7

static covey_transport *ends[2];

static void transport_destroy(void *transport)
{
    covey_transport_destroy(transport);
}

covey_status transport_make(const char *backend, covey_transport **transport)
{
    STEP(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .backend = backend),
                                transport));
    holding(transport_destroy, *transport);
    return COVEY_OK;
}

static covey_status create(void)
{
    return transport_make(NULL, &ends[FIRST]);
}

static covey_status ends_make(const char *backend)
{
    party = SECOND;
    COVEY_TRY(transport_make(backend, &ends[SECOND]));
    party = FIRST;
    return transport_make(backend, &ends[FIRST]);
}

static covey_status shm_ends(void)
{
    return ends_make("shm");
}

static covey_status tcp_ends(void)
{
    return ends_make("tcp");
}

static covey_status tls_ends(void)
{
    variable_set("COVEY_ENCRYPTION", "required");
    return tcp_ends();
}

static void buffer_drop(void *buffer)
{
    (void)covey_finish(covey_buffer_drop(buffer, PATIENCE));
}

static void grant_revoke(void *grant)
{
    (void)covey_finish(covey_grant_revoke(grant, PATIENCE));
}

static void plan_destroy(void *plan)
{
    covey_plan_destroy(plan);
}

static const covey_transfer_options patient = {.size = sizeof patient, .timeout = PATIENCE};

static covey_status ends_connect(void)
{
    uint8_t bytes[COVEY_BIND_BYTES];
    size_t length;
    party = SECOND;
    STEP(covey_transport_bind(ends[SECOND], bytes, &length));
    party = FIRST;
    STEP(covey_finish(covey_transport_connect(ends[FIRST], bytes, length, PATIENCE, NULL)));
    return COVEY_OK;
}

static bool all_are(const uint8_t *bytes, size_t count, uint8_t value)
{
    return *bytes == value && memcmp(bytes, bytes + 1, count - 1) == 0;
}

static covey_status write_notified(covey_buffer *local, covey_buffer *remote)
{
    covey_future *arrival;
    memset(covey_buffer_data(local), 1, BYTES);
    STEP(covey_finish(covey_write(covey_buffer_view(local), covey_buffer_handle(remote), 0,
                                  COVEY_OPTIONS(covey_transfer_options, .timeout = PATIENCE,
                                                .notify = &(covey_notification){.tag = TAG}))));
    EXPECT(all_are(covey_buffer_data(remote), BYTES, 1));
    party = SECOND;
    covey_peer writer = covey_transport_id(ends[FIRST]);
    AWAIT(arrival, covey_wait_for_write(ends[SECOND], TAG, 1, &writer, 1, PATIENCE));
    EXPECT(covey_future_notification(arrival, 0)->sender == writer);
    party = FIRST;
    return COVEY_OK;
}

static covey_status read_granted(covey_buffer *local, covey_buffer *remote)
{
    covey_grant *grant;
    memset(covey_buffer_data(remote), 2, BYTES);
    party = SECOND;
    STEP(covey_grant_create(remote, covey_transport_id(ends[FIRST]), &(covey_span){0, BYTES}, 1,
                            COVEY_READ, &grant));
    holding(grant_revoke, grant);
    party = FIRST;
    STEP(
        covey_finish(covey_read(covey_buffer_view(local), covey_grant_handle(grant), 0, &patient)));
    EXPECT(all_are(covey_buffer_data(local), BYTES, 2));
    party = SECOND;
    STEP(covey_finish(covey_grant_revoke(taking(grant), PATIENCE)));
    party = FIRST;
    return COVEY_OK;
}

static covey_status write_planned(covey_buffer *local, covey_buffer *remote)
{
    covey_plan *plan;
    covey_future *atomic;
    uint64_t previous;
    covey_range range = {.local = {local, 0, BYTES / 4},
                         .remote = covey_buffer_handle(remote),
                         .strides = &(covey_stride){4, 0, BYTES / 4},
                         .stride_count = 1};
    memset(covey_buffer_data(local), 3, BYTES / 4);
    STEP(covey_plan_create(ends[FIRST], COVEY_WRITE, &range, 1, &plan));
    STEP(covey_finish(covey_plan_run(holding(plan_destroy, plan), &patient)));
    EXPECT(all_are(covey_buffer_data(remote), BYTES, 3));
    AWAIT(atomic, covey_fetch_add(ends[FIRST], range.remote, 0, 1, &patient));
    STEP(covey_atomic_result(atomic, &previous));
    EXPECT(previous == 0x0303030303030303);
    return COVEY_OK;
}

static covey_status transfers(void)
{
    static uint8_t memory[BYTES];
    covey_buffer *local, *remote;
    COVEY_TRY(ends_connect());
    party = SECOND;
    STEP(covey_buffer_alloc(ends[SECOND], BYTES, NULL, &remote));
    holding(buffer_drop, remote);
    party = FIRST;
    STEP(covey_buffer_register(ends[FIRST], memory, BYTES, NULL, &local));
    holding(buffer_drop, local);
    COVEY_TRY(write_notified(local, remote));
    COVEY_TRY(read_granted(local, remote));
    COVEY_TRY(write_planned(local, remote));
    party = SECOND;
    STEP(covey_finish(covey_buffer_drop(taking(remote), PATIENCE)));
    return COVEY_OK;
}

/* Buffers that outlive a shortage must work after it: no refusal may be remembered. */
static covey_buffer *lasting[2];

static covey_status lasting_make(const char *backend)
{
    COVEY_TRY(ends_make(backend));
    for (party = SECOND; party >= FIRST; party--)
        STEP(covey_buffer_alloc(ends[party], BYTES, NULL, &lasting[party]));
    return ends_connect();
}

static covey_status shm_lasting(void)
{
    return lasting_make("shm");
}

static covey_status tcp_lasting(void)
{
    return lasting_make("tcp");
}

static covey_status first_write(void)
{
    return write_notified(lasting[FIRST], lasting[SECOND]);
}

/* A notification that was given back is there for the next wait. */
static covey_status leftovers(void)
{
    covey_future *arrival;
    covey_notifications_discard(ends[SECOND], TAG);
    STEP(covey_finish(covey_write(covey_buffer_view(lasting[FIRST]),
                                  covey_buffer_handle(lasting[SECOND]), 0,
                                  COVEY_OPTIONS(covey_transfer_options, .timeout = PATIENCE,
                                                .notify = &(covey_notification){.tag = TAG}))));
    party = SECOND;
    for (size_t count = 2; count > 0; count--) { /* the first wait is still open, the second not */
        arrival = holding(future_release,
                          covey_wait_for_write(ends[SECOND], TAG, count, NULL, 0, PATIENCE));
        STEP(count == 1 ? covey_wait(arrival) : COVEY_OK);
        STEP(covey_notifications_return(arrival));
    }
    AWAIT(arrival, covey_wait_for_write(ends[SECOND], TAG, 1, NULL, 0, PATIENCE));
    EXPECT(covey_future_notification(arrival, 0)->sender == covey_transport_id(ends[FIRST]));
    return COVEY_OK;
}

static void pool_destroy(void *pool)
{
    covey_snapshot_pool_destroy(pool);
}

static covey_status snapshots(void)
{
    static uint8_t sent[BYTES], received[BYTES];
    covey_snapshot_pool *pools[2];
    covey_ticket ticket;
    COVEY_TRY(ends_connect());
    for (party = FIRST; party <= SECOND; party++) {
        STEP(covey_snapshot_pool_create(ends[party], &pools[party]));
        holding(pool_destroy, pools[party]);
    }
    party = SECOND;
    covey_future *held = holding(
        future_release,
        covey_snapshot_take(pools[SECOND], &(covey_extent){memset(sent, 4, BYTES), BYTES}, 1,
                            COVEY_OPTIONS(covey_snapshot_options, .readers = 1), &ticket));
    STEP(covey_wait_for(held, 0) == COVEY_PENDING ? COVEY_OK : covey_wait(held));
    party = FIRST;
    covey_extent halves[] = {{memset(received, 0, BYTES), BYTES / 2},
                             {received + BYTES / 2, BYTES / 2}};
    STEP(covey_finish(covey_snapshot_fetch(ends[FIRST], &ticket, halves, 2, &patient)));
    EXPECT(all_are(received, BYTES, 4));
    STEP(covey_finish(covey_snapshot_release(pools[FIRST], &ticket)));
    EXPECT(covey_wait_for(held, PATIENCE) == COVEY_OK);
    return COVEY_OK;
}

static void channel_close(void *channel)
{
    covey_channel_abort(channel);
    (void)covey_finish(covey_channel_close(channel, PATIENCE));
}

static covey_status channels(void)
{
    covey_channel *channel[2];
    uint8_t bound[2][COVEY_CHANNEL_BIND_BYTES], sent[BYTES / 2], received[sizeof sent];
    size_t length[2];
    for (party = FIRST; party <= SECOND; party++) {
        STEP(covey_channel_create(
            ends[party], COVEY_OPTIONS(covey_channel_options, .ring_bytes = BYTES, .depth = 2),
            &channel[party]));
        holding(channel_close, channel[party]);
        STEP(covey_channel_bind(channel[party], bound[party], &length[party]));
    }
    for (party = FIRST; party <= SECOND; party++)
        STEP(covey_finish(
            covey_channel_connect(channel[party], bound[!party], length[!party], PATIENCE)));
    for (uint8_t round = 1; round <= 3; round++) { /* the third needs credit */
        party = FIRST;
        STEP(covey_channel_send(channel[FIRST], memset(sent, round, sizeof sent), sizeof sent,
                                PATIENCE));
        party = SECOND;
        STEP(covey_channel_receive(channel[SECOND], received, sizeof received, PATIENCE));
        EXPECT(all_are(received, sizeof received, round));
    }
    party = FIRST;
    STEP(covey_finish(covey_channel_close(taking(channel[FIRST]), PATIENCE)));
    return COVEY_OK;
}

const scenario transport_scenarios[] = {
    {"transport", {"program"}, .attempt = create},
    {"shm", {"writer", "owner"}, .prepare = shm_ends, .attempt = transfers},
    {"tcp", {"writer", "owner"}, .prepare = tcp_ends, .attempt = transfers},
    {"tls", {"writer", "owner"}, .prepare = tls_ends, .attempt = transfers},
    {"shm-attach", {"writer", "owner"}, .prepare = shm_lasting, .attempt = first_write},
    {"tcp-attach", {"writer", "owner"}, .prepare = tcp_lasting, .attempt = first_write},
    {"leftovers", {"writer", "owner"}, .prepare = shm_lasting, .attempt = leftovers},
    {"snapshots", {"reader", "owner"}, .prepare = shm_ends, .attempt = snapshots},
    {"shm-channel", {"sender", "receiver"}, .prepare = shm_ends, .attempt = channels},
    {"tcp-channel", {"sender", "receiver"}, .prepare = tcp_ends, .attempt = channels},
    {0},
};
