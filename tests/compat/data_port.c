/* What `tcp` and `shm` send that is not protobuf. The test is the other end of a lane. */
#include "rdma/core/builtin.h"
#include "rdma/core/parcel.h"
#include "tests/compat/stored.h"

#include <stdlib.h>
#include <unistd.h>

#define HEAD_BYTES 56
#define SPAN_BYTES 40
#define TOKEN 0x0102030405060708

static const covey_backend *const tcp = &tcp_backend;
static const covey_pair pair = {.size = sizeof pair, .first = true, .same_host = true};
static int ends[2];
static void *backend, *link_state, *lane, *exported, *remote;
static _Alignas(8) char owned[32], local[32];
static _Atomic bool batch_ended;

covey_status __wrap_stream_open(const covey_pair *of, uint64_t token, stream_ready_fn *ready,
                                void *arg, pair_stream **stream);
void __wrap_covey_lane_failed(const covey_pair *of, uint32_t index, const char *why);

covey_status __wrap_stream_open(const covey_pair *of, uint64_t token, stream_ready_fn *ready,
                                void *arg, pair_stream **stream)
{
    assert_true(of == &pair && token == TOKEN);
    *stream = NULL;
    ready(arg, ends[0]);
    return COVEY_OK;
}

void __wrap_covey_lane_failed(const covey_pair *of, uint32_t index, const char *why)
{
    (void)of, (void)index;
    if (strcmp(why, "it was closed") != 0)
        test_fail(__FILE__, __LINE__, "the lane failed: %s", why);
}

/* Frees `made`. */
static covey_parcel assert_stored_parcel(const char *name, covey_parcel *made)
{
    stored_bytes then = assert_stored(name, made->bytes, made->length);
    parcel_clear(made);
    *made = (covey_parcel){0};
    return (covey_parcel){.bytes = then.data, .length = then.length};
}

static void lane_begin(void)
{
    static const covey_region memory = {.size = sizeof memory,
                                        .data = owned,
                                        .bytes = sizeof owned,
                                        .access = COVEY_READ | COVEY_WRITE,
                                        .fd = -1};
    setenv("COVEY_TCP_STREAMS", "3", 1);
    sockets_open(ends);
    covey_parcel made = {0};
    covey_link_limits limits = {.size = sizeof limits};
    assert_ok(tcp->open(&made, &backend));
    covey_parcel greeting = assert_stored_parcel("tcp-greeting", &made);
    assert_ok(tcp->link_open(backend, &pair, &greeting, &limits, &link_state));
    cr_assert_eq(limits.lanes, 3);

    /* The end that dials offers no token, and is offered one. */
    assert_ok(tcp->lane_open(link_state, 0, &made, &lane));
    assert_stored_parcel("tcp-offer", &made);
    assert_ok(tcp->lane_connect(lane, &(covey_parcel){.bytes = "\10\7\6\5\4\3\2\1", .length = 8}));

    assert_ok(tcp->keys_export(link_state, &memory, NULL, &made, &exported));
    covey_parcel keys = assert_stored_parcel("tcp-keys", &made);
    assert_ok(tcp->keys_import(link_state, &(covey_handle){.bytes = sizeof owned}, &keys, &remote));
}

static void lane_end(void)
{
    tcp->lane_close(lane);
    tcp->keys_withdraw(link_state, exported);
    tcp->link_close(link_state);
    tcp->close(backend);
    close(ends[1]);
}

static void on_done(covey_batch *batch, covey_status status)
{
    (void)batch;
    assert_ok(status);
    batch_ended = true;
}

/* The lane's request is on record, and is played back to it; and so is its answer. */
static void exchange(const char *name, bool writes, const covey_piece *pieces, size_t count)
{
    covey_batch batch = {.size = sizeof batch, .pieces = pieces, .count = count, .done = on_done};
    for (size_t i = 0; i < count; i++)
        batch.bytes += pieces[i].bytes * pieces[i].rows;
    size_t data = batch.bytes == sizeof(uint64_t) ? 0 : batch.bytes;
    size_t asked = HEAD_BYTES + (count - 1) * SPAN_BYTES + (writes ? data : 0);
    batch_ended = false;
    assert_status((writes ? tcp->write : tcp->read)(link_state, lane, &batch), COVEY_PENDING);
    stored_write(ends[1], assert_stored_comes(name, ends[1], asked));
    stored_write(ends[1], assert_stored_comes(test_format("%s-answer", name), ends[1],
                                              HEAD_BYTES + (writes ? 0 : data)));
    assert_eventually(batch_ended);
}

Test(data_port, strided_batches_are_as_stored)
{
    lane_begin();
    const covey_piece pieces[] = {
        {local, NULL, remote, .offset = 4, .bytes = 2, .rows = 3, 2, .remote_stride = 5},
        {local + 6, NULL, remote, .offset = 20, .bytes = 3, .rows = 1},
    };
    memcpy(local, "abcdefghi", 10);
    exchange("tcp-write", true, pieces, 2);
    cr_assert_arr_eq(owned, "\0\0\0\0ab\0\0\0cd\0\0\0ef\0\0\0\0ghi", 24);
    memset(local, 0, sizeof local);
    exchange("tcp-read", false, pieces, 2);
    cr_assert_str_eq(local, "abcdefghi");
    lane_end();
}

Test(data_port, words_are_as_stored)
{
    lane_begin();
    const covey_piece word = {local, NULL, remote, .offset = 8, .bytes = 8, .rows = 1};
    memcpy(local, "one word", 9);
    exchange("tcp-write-word", true, &word, 1);
    cr_assert_str_eq(owned + 8, "one word");
    memset(local, 0, sizeof local);
    exchange("tcp-read-word", false, &word, 1);
    cr_assert_str_eq(local, "one word");
    lane_end();
}

Test(data_port, shm_keys_are_as_stored)
{
    covey_region memory = {.size = sizeof memory, .bytes = 1, .fd = -1};
    memory.data = (void *)0x112233445566; /* NOLINT(*-int-to-ptr) */
    covey_parcel keys = {0};
    assert_ok(shm_backend.keys_export((void *)&pair, &memory, NULL, &keys, &exported));
    assert_stored_parcel("shm-keys", &keys);
}
