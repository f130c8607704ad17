/* The backend's table, called directly: what the core never lets a user provoke. */
#include "base/clock.h"
#include "base/thread.h"
#include "rdma/backends/verbs/lane.h"
#include "rdma/backends/verbs/libibverbs.h"
#include "rdma/engine/backend_support.h"
#include "rdma/engine/transport.h"
#include "tests/verbs/rig.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static const covey_backend *const table = &verbs_backend;

typedef struct {
    covey_pair pair;
    void *backend, *link, *lane;
} end;

/* One lane, from rxe0 to rxe1 in the guest. */
static end here = {.pair.first = true}, there;
static const char *first_device = "rxe0";

static void lane_build(void)
{
    covey_parcel ours = {0}, theirs = {0};
    assert_ok(table->lane_open(here.link, 0, &ours, &here.lane));
    assert_ok(table->lane_open(there.link, 0, &theirs, &there.lane));
    assert_ok(table->lane_connect(here.lane, &theirs));
    assert_ok(table->lane_connect(there.lane, &ours));
    parcel_clear(&ours);
    parcel_clear(&theirs);
}

static void ends_open(void)
{
    covey_parcel ours = {0}, theirs = {0};
    covey_link_limits limits = {0};
    bool guest = getenv("SOFTROCE_GUEST");
    assert_true(!guest || setenv("COVEY_VERBS_DEVICES", first_device, 1) == 0);
    assert_ok(table->open(&ours, &here.backend));
    assert_true(!guest || setenv("COVEY_VERBS_DEVICES", "rxe1:1", 1) == 0);
    assert_ok(table->open(&theirs, &there.backend));
    assert_ok(table->link_open(here.backend, &here.pair, &theirs, &limits, &here.link));
    assert_ok(table->link_open(there.backend, &there.pair, &ours, &limits, &there.link));
    parcel_clear(&ours);
    parcel_clear(&theirs);
    lane_build();
}

/* A registered buffer; `keys` are those that `here` has for it. */
typedef struct {
    end *owner;
    uint8_t *data;
    void *region, *keys;
} buffer;

static buffer buffers[8];
static size_t buffer_count;

static buffer *buffer_open(end *owner, void *data, uint64_t bytes, covey_device device,
                           covey_access access)
{
    buffer *self = &buffers[buffer_count++];
    covey_region memory = {sizeof memory, data, bytes, device, access, -1};
    covey_parcel keys = {0};
    *self = (buffer){.owner = owner, .data = data};
    assert_ok(table->region_open(owner->backend, &memory, &self->region));
    assert_ok(table->keys_export(owner->link, &memory, self->region, &keys, &(void *){NULL}));
    assert_ok(table->keys_import(here.link, &(covey_handle){.bytes = bytes}, &keys, &self->keys));
    parcel_clear(&keys);
    return self;
}

static buffer *host_buffer(end *owner, uint64_t bytes)
{
    return buffer_open(owner, pages(bytes), bytes, COVEY_HOST, COVEY_READ | COVEY_WRITE);
}

static void buffer_deregister(buffer *self)
{
    if (self->region)
        table->region_close(self->owner->backend, self->region);
    self->region = NULL;
}

static void ends_close(void)
{
    for (buffer *each = buffers; each < buffers + buffer_count; each++) {
        table->keys_release(here.link, each->keys);
        buffer_deregister(each);
    }
    table->link_close(here.link);
    table->link_close(there.link);
    table->close(here.backend);
    table->close(there.backend);
    cr_assert_eq(pinned_bytes(), 0);
}

typedef struct {
    covey_batch batch;
    covey_piece piece;
    covey_status status;
    char message[LANE_WHY_BYTES];
    _Atomic uint32_t ended;
} job;

static void job_done(covey_batch *batch, covey_status status)
{
    job *self = (job *)batch;
    self->status = status;
    (void)snprintf(self->message, sizeof self->message, "%s", status ? covey_error() : "");
    self->ended = 1;
    futex_wake(&self->ended, 1);
}

static covey_piece piece_of(const buffer *local, const buffer *remote, uint64_t offset,
                            uint64_t bytes)
{
    return (covey_piece){local->data + offset, local->region, remote->keys, offset, bytes, 1, 0, 0};
}

static void job_start(job *self, bool writes, covey_piece piece, covey_device device)
{
    *self = (job){.piece = piece};
    self->batch =
        (covey_batch){.pieces = &self->piece, .count = 1, .local_device = device, .done = job_done};
    covey_status status = (writes ? table->write : table->read)(here.link, here.lane, &self->batch);
    if (status != COVEY_PENDING)
        job_done(&self->batch, status);
}

static covey_status job_wait(job *self)
{
    while (!self->ended)
        futex_wait(&self->ended, 0, COVEY_FOREVER);
    return covey_fail(self->status, "%s", self->message);
}

static covey_status move(bool writes, covey_piece piece, covey_device device)
{
    job self;
    unsigned failed = rig.lanes_failed;
    job_start(&self, writes, piece, device);
    assert_eventually(self.ended || rig.lanes_failed > failed);
    if (!self.ended)
        table->lane_close(here.lane);
    return job_wait(&self);
}

/* Counts what is posted, on its way to the provider. */
static int (*provider_post)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
static _Atomic unsigned posted, signalled, inlined, doorbells;

static int counting_post(struct ibv_qp *queue, struct ibv_send_wr *requests,
                         struct ibv_send_wr **refused)
{
    for (const struct ibv_send_wr *each = requests; each; each = each->next) {
        posted++;
        signalled += !!(each->send_flags & IBV_SEND_SIGNALED);
        inlined += !!(each->send_flags & IBV_SEND_INLINE);
    }
    doorbells++;
    return provider_post(queue, requests, refused);
}

static void count_posts(void)
{
    struct ibv_context *context = ((lane *)here.lane)->queue->context;
    provider_post = context->ops.post_send;
    context->ops.post_send = counting_post;
}

TestSuite(lanes, .init = need_device);

static void check_many_rows(const char *depth, unsigned most_signalled)
{
    const uint64_t rows = 600, stride = 16, bytes = rows * stride;
    setenv("COVEY_VERBS_QUEUE_DEPTH", depth, 1);
    ends_open();
    count_posts();
    buffer *source = host_buffer(&here, bytes), *target = host_buffer(&there, bytes);
    pattern_fill(source->data, bytes, 1);
    job halves[2];
    for (uint64_t i = 0; i < 2; i++) {
        covey_piece piece = piece_of(source, target, i * 8, 7);
        piece.rows = rows;
        piece.local_stride = piece.remote_stride = stride;
        job_start(&halves[i], true, piece, COVEY_HOST);
    }
    assert_ok(job_wait(&halves[0]));
    assert_ok(job_wait(&halves[1]));
    for (uint64_t i = 0; i < bytes; i++)
        assert_true(target->data[i] == (i % 8 == 7 ? 0 : source->data[i]));
    cr_assert_eq(posted, 2 * (rows + 1));
    cr_assert_leq(signalled, most_signalled);
    ends_close();
}

Test(lanes, queue_what_the_send_queue_cannot_hold)
{
    check_many_rows("4", 1202);
}

Test(lanes, signal_few_requests)
{
    check_many_rows("256", 1202 / 64 + 2);
}

Test(lanes, gather_short_rows_that_lie_together_at_the_peer)
{
    const uint64_t rows = 1024, row = 256, stride = 1000;
    ends_open();
    count_posts();
    buffer *local = host_buffer(&here, rows * stride), *remote = host_buffer(&there, rows * row);
    covey_piece piece = {local->data, local->region, remote->keys, 0, row, rows, stride, row};
    pattern_fill(local->data, rows * stride, 1);
    assert_ok(move(true, piece, COVEY_HOST));
    for (uint64_t i = 0; i < rows; i++)
        assert_true(memcmp(remote->data + i * row, local->data + i * stride, row) == 0);

    memset(local->data, 0, rows * stride);
    assert_ok(move(false, piece, COVEY_HOST));
    for (uint64_t i = 0; i < rows; i++)
        assert_true(memcmp(remote->data + i * row, local->data + i * stride, row) == 0 &&
                    !local->data[i * stride + row]);
    cr_assert_leq(posted, 2 * rows / 16, "%u requests", posted);
    ends_close();
}

/* Soft-RoCE has no ECE. These stand for NICs that offer options[0] and options[1], in turn. */
static uint32_t ece_options[2];
static unsigned ece_queries, ece_sets;

static int offer_ece(struct ibv_qp *queue, struct ibv_ece *ece)
{
    (void)queue;
    *ece = (struct ibv_ece){.vendor_id = 0x15b3, .options = ece_options[ece_queries++ % 2]};
    return 0;
}

static int take_ece(struct ibv_qp *queue, struct ibv_ece *ece)
{
    assert_true(queue->state == IBV_QPS_INIT && ece->options == ece_options[0]);
    ece_sets++;
    return 0;
}

static void check_ece(uint32_t ours, uint32_t theirs, bool used)
{
    ece_options[0] = ours;
    ece_options[1] = theirs;
    libibverbs.ibv_query_ece = offer_ece;
    libibverbs.ibv_set_ece = take_ece;
    ends_open();
    cr_assert_eq(ece_sets, used ? 2 : 0);
    count_posts();
    buffer *source = host_buffer(&here, 65536), *target = host_buffer(&there, 65536);
    pattern_fill(source->data, 65536, 1);
    assert_ok(move(true, piece_of(source, target, 0, 65536), COVEY_HOST));
    cr_assert(pattern_holds(target->data, 65536, 1));
    /* With ECE the read that ends a write is posted alone, once the write has completed. */
    cr_assert(posted == 2 && doorbells == (used ? 2 : 1));

    /* The next write does not wait for that. */
    job first, second;
    rig.events_held = true;
    job_start(&first, true, piece_of(source, target, 0, 4096), COVEY_HOST);
    job_start(&second, true, piece_of(source, target, 4096, 4096), COVEY_HOST);
    cr_assert_eq(posted, used ? 4 : 6);
    rig.events_held = false;
    assert_ok(job_wait(&first));
    assert_ok(job_wait(&second));
    cr_assert_eq(posted, 6);
    ends_close();
}

Test(lanes, use_the_ece_options_that_both_nics_offer)
{
    check_ece(0x30000002, 0x30000002, true);
}

Test(lanes, use_no_ece_between_unlike_nics)
{
    check_ece(0x30000002, 0x20000001, false);
}

Test(lanes, split_at_the_longest_message)
{
    need_guest();
    const uint64_t bytes = 8 * MIB + 4096;
    ends_open();
    count_posts();
    buffer *source = host_buffer(&here, bytes), *target = host_buffer(&there, bytes);
    pattern_fill(source->data, bytes, 2);
    assert_ok(move(true, piece_of(source, target, 0, bytes), COVEY_HOST));
    cr_assert(pattern_holds(target->data, bytes, 2));
    cr_assert_eq(posted, 3);
    ends_close();
}

Test(lanes, split_at_the_largest_registration)
{
    const uint64_t bytes = MIB;
    rig.max_mr_size = 200000;
    ends_open();
    buffer *local = buffer_open(&here, pages(2 * bytes) + 8, bytes, COVEY_HOST, COVEY_WRITE);
    buffer *remote = buffer_open(&there, pages(2 * bytes) + 3000, bytes, COVEY_HOST, COVEY_WRITE);
    pattern_fill(local->data, bytes, 3);
    assert_ok(move(true, piece_of(local, remote, 0, bytes), COVEY_HOST));
    cr_assert(pattern_holds(remote->data, bytes, 3));
    pattern_fill(remote->data, bytes, 4);
    assert_ok(move(false, piece_of(local, remote, 0, bytes), COVEY_HOST));
    cr_assert(pattern_holds(local->data, bytes, 4));
    ends_close();
}

Test(lanes, blame_a_stale_key_on_its_own_batch_and_work_again_once_rebuilt)
{
    ends_open();
    buffer *source = host_buffer(&here, MIB), *good = host_buffer(&there, MIB);
    buffer *stale = host_buffer(&there, MIB);
    pattern_fill(source->data, MIB, 5);
    buffer_deregister(stale);
    job before, bad, after;
    job_start(&before, true, piece_of(source, good, 0, MIB / 2), COVEY_HOST);
    job_start(&bad, true, piece_of(source, stale, 0, 4096), COVEY_HOST);
    job_start(&after, true, piece_of(source, good, MIB / 2, MIB / 2), COVEY_HOST);
    assert_eventually(rig.lanes_failed > 0);
    table->lane_close(here.lane);
    table->lane_close(there.lane);
    assert_fails(job_wait(&bad), COVEY_STALE, "remote access error");
    assert_fails(job_wait(&after), COVEY_IO, "remote access error");
    covey_status first = job_wait(&before);
    cr_assert(first == COVEY_OK || first == COVEY_IO, "%s", covey_error());

    lane_build();
    assert_ok(move(true, piece_of(source, good, 0, MIB), COVEY_HOST));
    cr_assert(pattern_holds(good->data, MIB, 5));
    ends_close();
}

Test(lanes, take_no_byte_once_closed_and_the_writer_finds_out)
{
    setenv("COVEY_VERBS_ACK_TIMEOUT", "10ms", 1);
    ends_open();
    buffer *source = host_buffer(&here, 4096), *target = host_buffer(&there, 4096);
    pattern_fill(target->data, 4096, 6);
    table->lane_close(there.lane);
    job lost;
    job_start(&lost, true, piece_of(source, target, 0, 4096), COVEY_HOST);
    assert_eventually(rig.lanes_failed == 1);
    table->lane_close(here.lane);
    assert_fails(job_wait(&lost), COVEY_IO, "retry counter exceeded");
    cr_assert(pattern_holds(target->data, 4096, 6));
    ends_close();
}

Test(lanes, send_from_a_read_only_mapping_but_never_read_into_one)
{
    ends_open();
    uint8_t *data = pages(4096);
    pattern_fill(data, 4096, 7);
    cr_assert_eq(mprotect(data, 4096, PROT_READ), 0);
    covey_region writable = {sizeof writable, data, 4096, COVEY_HOST, COVEY_WRITE, -1};
    assert_fails(table->region_open(here.backend, &writable, &(void *){NULL}), COVEY_INVALID,
                 "COVEY_READ alone");
    buffer *source = buffer_open(&here, data, 4096, COVEY_HOST, COVEY_READ);
    buffer *target = host_buffer(&there, 4096);
    assert_fails(move(false, piece_of(source, target, 0, 4096), COVEY_HOST), COVEY_DENIED,
                 "read-only");
    assert_ok(move(true, piece_of(source, target, 0, 4096), COVEY_HOST));
    cr_assert(pattern_holds(target->data, 4096, 7));
    ends_close();
}

Test(lanes, write_to_the_parents_pages_after_a_fork)
{
    ends_open();
    buffer *source = host_buffer(&here, 4096), *target = host_buffer(&there, 4096);
    int held[2];
    cr_assert_eq(pipe(held), 0);
    pid_t child = fork();
    if (child == 0) {
        (void)close(held[1]);
        _exit((int)read(held[0], &(char){0}, 1));
    }
    /* If the pages were shared with the child, these stores would move the parent to copies. */
    pattern_fill(source->data, 4096, 8);
    target->data[0] = 1;
    assert_ok(move(true, piece_of(source, target, 0, 4096), COVEY_HOST));
    cr_assert(pattern_holds(target->data, 4096, 8));
    (void)close(held[1]);
    cr_assert_eq(waitpid(child, NULL, 0), child);
    ends_close();
}

static void restore_rxe1(void)
{
    if (getenv("SOFTROCE_GUEST"))
        network("ip link set veth1 mtu 4200; ip address replace 192.0.2.2/24 dev veth1;"
                "ip -6 address flush dev veth1 scope global");
}

static enum ibv_mtu check_write_and_read(struct ibv_ah_attr *path)
{
    ends_open();
    buffer *local = host_buffer(&here, 65536), *remote = host_buffer(&there, 65536);
    pattern_fill(local->data, 65536, 9);
    assert_ok(move(true, piece_of(local, remote, 0, 65536), COVEY_HOST));
    memset(local->data, 0, 65536);
    assert_ok(move(false, piece_of(local, remote, 0, 65536), COVEY_HOST));
    cr_assert(pattern_holds(local->data, 65536, 9));
    struct ibv_qp_attr state;
    cr_assert_eq(ibv_query_qp(((lane *)here.lane)->queue, &state, IBV_QP_AV | IBV_QP_PATH_MTU,
                              &(struct ibv_qp_init_attr){0}),
                 0);
    *path = state.ah_attr;
    ends_close();
    return state.path_mtu;
}

Test(lanes, use_the_smaller_mtu_and_the_traffic_class, .fini = restore_rxe1)
{
    need_guest();
    struct ibv_ah_attr path;
    setenv("COVEY_VERBS_TRAFFIC_CLASS", "104", 1);
    network("ip link set veth1 mtu 1500");
    cr_assert_eq(check_write_and_read(&path), IBV_MTU_1024);
    cr_assert_eq(path.grh.traffic_class, 104);
}

static bool rxe1_is_ipv6_only(void)
{
    nic_set nics;
    nic_port ports[NIC_MAX];
    assert_ok(nic_set_open(&nics, NULL, NULL));
    assert_ok(nic_set_describe(&nics, ports));
    nic_set_close(&nics);
    return ports[1].gids.entries[0].kind == GID_IPV6;
}

/* Both ends are on one device, since Linux routes IPv6 between its own addresses past the links. */
Test(lanes, use_ipv6_where_there_is_no_ipv4, .fini = restore_rxe1)
{
    need_guest();
    struct ibv_ah_attr path;
    first_device = "rxe1";
    network("ip address add 2001:db8::2/64 dev veth1; ip address delete 192.0.2.2/24 dev veth1");
    assert_eventually(rxe1_is_ipv6_only());
    (void)check_write_and_read(&path);
    cr_assert_eq(path.grh.dgid.raw[0], 0x20);
}

Test(lanes, refuse_cut_and_damaged_parcels)
{
    ends_open();
    buffer *target = host_buffer(&there, 4096);
    covey_region memory = {sizeof memory, target->data, 4096, COVEY_HOST, COVEY_WRITE, -1};
    covey_parcel keys = {0}, junk = {.bytes = "\x0a\x02\x20", .length = 3};
    void *made;
    assert_ok(table->keys_export(there.link, &memory, target->region, &keys, &made));
    for (covey_parcel cut = {.bytes = keys.bytes}; cut.length < keys.length; cut.length++)
        assert_status(table->keys_import(here.link, &(covey_handle){.bytes = 4096}, &cut, &made),
                      COVEY_CORRUPT);
    assert_status(table->keys_import(here.link, &(covey_handle){.bytes = UINT64_MAX}, &keys, &made),
                  COVEY_CORRUPT);
    assert_status(table->link_open(here.backend, &here.pair, &junk, &(covey_link_limits){0}, &made),
                  COVEY_CORRUPT);
    assert_status(table->lane_connect(here.lane, &junk), COVEY_CORRUPT);
    parcel_clear(&keys);
    ends_close();
}

/* ---- GPU memory, with host memory standing in for it ---- */

static void gpu_create(void)
{
    need_device();
    rig.gpu = pages(MIB) + 512;
    rig.gpu_bytes = MIB / 2;
}

TestSuite(gpu_paths, .init = gpu_create);

static void check_gpu_path(const char *path, const char *reason)
{
    ends_open();
    count_posts();
    buffer *gpu = buffer_open(&here, rig.gpu + 8000, 300000, COVEY_GPU(0), COVEY_WRITE);
    buffer *host = host_buffer(&there, 300000);
    cr_assert_str_eq(((region *)gpu->region)->path, path);
    assert_contains(((region *)gpu->region)->reason, reason);

    pattern_fill(gpu->data, 300000, 10);
    assert_ok(move(true, piece_of(gpu, host, 0, 8), COVEY_GPU(0)));
    assert_ok(move(true, piece_of(gpu, host, 8, 300000 - 8), COVEY_GPU(0)));
    cr_assert(pattern_holds(host->data, 300000, 10));
    cr_assert(inlined == 0 && rig.gpu_flushes == 0);
    pattern_fill(host->data, 300000, 11);
    assert_ok(move(false, piece_of(gpu, host, 0, 300000), COVEY_GPU(0)));
    cr_assert(pattern_holds(gpu->data, 300000, 11));
    cr_assert_eq(rig.gpu_flushes, 1);
    ends_close();
}

Test(gpu_paths, dmabuf_comes_first)
{
    rig.dmabuf = rig.peermem = true;
    rig.max_mr_size = 100000;
    check_gpu_path("dma-buf", "");
}

Test(gpu_paths, peermem_serves_where_dmabuf_is_refused)
{
    rig.peermem = true;
    check_gpu_path("peermem", "cannot register");
}

Test(gpu_paths, with_neither_the_core_is_told_why_to_stage)
{
    ends_open();
    covey_region memory = {sizeof memory, rig.gpu, 4096, COVEY_GPU(0), COVEY_WRITE, -1};
    size_t descriptors = count_descriptors();
    void *made;
    assert_fails(table->region_open(here.backend, &memory, &made), COVEY_UNAVAILABLE,
                 "nvidia-peermem");
    cr_assert_eq(count_descriptors(), descriptors);
    rig.peermem = true;
    setenv("COVEY_VERBS_GPU_PATH", "dmabuf", 1);
    assert_fails(table->region_open(here.backend, &memory, &made), COVEY_UNAVAILABLE, "no dma-buf");
    setenv("COVEY_VERBS_GPU_PATH", "staged", 1);
    assert_fails(table->region_open(here.backend, &memory, &made), COVEY_DENIED, "is staged");
    ends_close();
}

Test(gpu_paths, tensors_in_expandable_segments_share_their_chunks)
{
    enum {
        TENSORS = 1000
    };
    const uint64_t bytes = 30000; /* so that some lie across two chunks */
    static void *regions[TENSORS];
    rig.gpu = pages(32 * MIB);
    rig.gpu_bytes = 32 * MIB;
    rig.gpu_chunk = 2 * MIB;
    rig.dmabuf = true;
    ends_open();
    for (uint64_t i = 0; i < TENSORS; i++) {
        covey_region memory = {sizeof memory, rig.gpu + i * bytes, bytes,
                               COVEY_GPU(0),  COVEY_WRITE,         -1};
        assert_ok(table->region_open(there.backend, &memory, &regions[i]));
    }
    unsigned made = rig.registrations[0] + rig.registrations[1];
    cr_assert_leq(made, TENSORS / 10, "%u registrations", made);

    buffer *source = host_buffer(&here, bytes);
    pattern_fill(source->data, bytes, 13);
    for (uint64_t offset = 2 * MIB - bytes; offset <= 2 * MIB; offset += bytes / 2) {
        buffer *tensor = buffer_open(&there, rig.gpu + offset, bytes, COVEY_GPU(0), COVEY_WRITE);
        assert_ok(move(true, piece_of(source, tensor, 0, bytes), COVEY_HOST));
        cr_assert(pattern_holds(tensor->data, bytes, 13));
    }
    for (size_t i = 0; i < TENSORS; i++)
        table->region_close(there.backend, regions[i]);
    ends_close();
}

Test(gpu_paths, buffers_of_one_allocation_share_a_registration)
{
    rig.dmabuf = true;
    ends_open();
    buffer *source = host_buffer(&here, 4096);
    uint64_t before = pinned_bytes();
    buffer *first = buffer_open(&there, rig.gpu, 4096, COVEY_GPU(0), COVEY_READ);
    uint64_t once = pinned_bytes();
    buffer *second = buffer_open(&there, rig.gpu + 70000, 4096, COVEY_GPU(0), COVEY_WRITE);
    cr_assert_eq(pinned_bytes(), once);
    buffer_deregister(first);
    pattern_fill(source->data, 4096, 12);
    assert_ok(move(true, piece_of(source, second, 0, 4096), COVEY_HOST));
    cr_assert(pattern_holds(second->data, 4096, 12));
    buffer_deregister(second);
    cr_assert_eq(pinned_bytes(), before);
    ends_close();
}
