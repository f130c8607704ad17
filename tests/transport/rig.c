#include "tests/transport/rig.h"

#include <covey/cuda.h>
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_KEPT 1024

side here;
far_end far;

static const char *variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

const char *rig_backend(void)
{
    return variable("TEST_BACKEND", "shm");
}

memory_kind rig_memory(bool remote)
{
    const char *name = variable(remote ? "TEST_REMOTE" : "TEST_LOCAL", "host");
    if (strcmp(name, "gpu") == 0)
        return MEMORY_GPU;
    return strcmp(name, "caller") == 0 ? MEMORY_CALLER : MEMORY_HOST;
}

uint64_t rig_large(void)
{
    return strtoull(variable("TEST_LARGE", "17"), NULL, 10) * MIB;
}

bool rig_is_staged(void)
{
    return strcmp(rig_backend(), "cuda") != 0 &&
           (rig_memory(false) == MEMORY_GPU || rig_memory(true) == MEMORY_GPU);
}

bool rig_can_cut(void)
{
    return strcmp(rig_backend(), "tcp") == 0 || strcmp(rig_backend(), "verbs") == 0;
}

static bool has_rdma_device(void)
{
    DIR *devices = opendir("/sys/class/infiniband");
    int entries = 0;
    while (devices && readdir(devices))
        entries++;
    if (devices)
        closedir(devices);
    return entries > 2;
}

side side_open_with(bool remote, const char *backend)
{
    static const uint8_t secret[COVEY_SECRET_BYTES] = "a secret for the tests only";
    int32_t gpus = 0;
    if (!remote && (rig_memory(false) == MEMORY_GPU || rig_memory(true) == MEMORY_GPU) &&
        (covey_cuda_device_count(&gpus) != COVEY_OK || !gpus))
        cr_skip_test("there is no GPU");
    if (!remote && strcmp(rig_backend(), "verbs") == 0 && !has_rdma_device())
        cr_skip_test("there is no RDMA device");
    side made = {.memory = rig_memory(remote)};
    assert_ok(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .secret = secret,
                                                   .ptracer = remote ? getppid() : getpid(),
                                                   .backend = backend),
                                     &made.transport));
    return made;
}

side side_open(bool remote)
{
    return side_open_with(remote, rig_backend());
}

/* ---- Memory ---- */

void pattern_make(uint8_t *bytes, uint64_t count, uint8_t seed, uint64_t first)
{
    for (uint64_t done = 0; done < count;) {
        uint64_t at = first + done,
                 word = seed ? (at / 8 + 1) * 0x9e3779b97f4a7c15 + seed * 0x0101010101010101 : 0;
        uint64_t take = 8 - at % 8 < count - done ? 8 - at % 8 : count - done;
        if (take == 8)
            memcpy(bytes + done, &word, 8);
        else
            memcpy(bytes + done, (uint8_t *)&word + at % 8, take);
        done += take;
    }
}

static void any_copy(const covey_buffer *buffer, void *to, const void *from, uint64_t bytes)
{
    if (bytes && covey_buffer_handle(buffer)->device == COVEY_HOST)
        memcpy(to, from, bytes);
    else if (bytes)
        assert_ok(covey_cuda_copy(to, from, bytes));
}

void buffer_store(covey_buffer *buffer, uint64_t offset, const void *bytes, uint64_t count)
{
    any_copy(buffer, (char *)covey_buffer_data(buffer) + offset, bytes, count);
}

uint8_t *buffer_load(covey_buffer *buffer, uint64_t offset, uint64_t bytes)
{
    uint8_t *copy = malloc(bytes + 1);
    any_copy(buffer, copy, (char *)covey_buffer_data(buffer) + offset, bytes);
    return copy;
}

void buffer_fill(covey_buffer *buffer, uint64_t offset, uint64_t bytes, uint8_t seed)
{
    uint8_t *pattern = malloc(bytes + 1);
    pattern_make(pattern, bytes, seed, offset);
    buffer_store(buffer, offset, pattern, bytes);
    free(pattern);
}

bool buffer_holds(covey_buffer *buffer, uint64_t offset, uint64_t bytes, uint8_t seed,
                  uint64_t first)
{
    uint8_t *found = buffer_load(buffer, offset, bytes), *expected = malloc(bytes + 1);
    pattern_make(expected, bytes, seed, first);
    bool same = memcmp(found, expected, bytes) == 0;
    free(found);
    free(expected);
    return same;
}

covey_buffer *side_buffer(const side *owner, uint64_t bytes, covey_access access, uint8_t seed)
{
    covey_buffer_options options = {.size = sizeof options,
                                    .access = access,
                                    .device =
                                        owner->memory == MEMORY_GPU ? COVEY_GPU(0) : COVEY_HOST};
    covey_buffer *buffer;
    if (owner->memory == MEMORY_CALLER) {
        options.release = free;
        options.release_arg = calloc(1, bytes + 1);
        assert_ok(
            covey_buffer_register(owner->transport, options.release_arg, bytes, &options, &buffer));
    } else {
        assert_ok(covey_buffer_alloc(owner->transport, bytes, &options, &buffer));
    }
    if (seed)
        buffer_fill(buffer, 0, bytes, seed);
    return buffer;
}

covey_view view_of(covey_buffer *buffer, uint64_t offset, uint64_t bytes)
{
    return (covey_view){.buffer = buffer, .offset = offset, .bytes = bytes};
}

link_report link_to(covey_transport *transport, covey_peer peer)
{
    transport_snapshot now;
    link_report found = {0};
    assert_ok(transport_snapshot_take(transport, &now));
    for (size_t i = 0; i < now.link_count; i++)
        if (now.links[i].peer == peer && strcmp(now.links[i].backend, rig_backend()) == 0)
            found = now.links[i];
    transport_snapshot_free(&now);
    return found;
}

bool transfer_is(covey_transport *transport, const char *state)
{
    transport_snapshot now;
    bool found = false;
    assert_ok(transport_snapshot_take(transport, &now));
    for (size_t i = 0; i < now.transfer_count; i++)
        found |= strcmp(now.transfers[i].state, state) == 0;
    transport_snapshot_free(&now);
    return found;
}

/* ---- Far ends ---- */

/* The two processes are one executable, loaded at different addresses. */
typedef struct {
    intptr_t from_far_run;
    size_t size;
} order_head;

typedef struct {
    covey_handle handle;
    uint64_t offset, bytes, first;
    covey_access access;
    uint8_t seed;
    covey_span spans[2];
} order;

static struct {
    uint64_t id, generation;
    void *item;
} kept[MOST_KEPT];

static void keep(const covey_handle *handle, void *item)
{
    size_t i = 0;
    while (kept[i].item)
        assert_true(++i < MOST_KEPT);
    kept[i].id = handle->id;
    kept[i].generation = handle->generation;
    kept[i].item = item;
}

static void **kept_place(const covey_handle *handle)
{
    size_t i = 0;
    while (!kept[i].item || kept[i].id != handle->id || kept[i].generation != handle->generation)
        assert_true(++i < MOST_KEPT);
    return &kept[i].item;
}

covey_buffer *far_find(const covey_handle *handle)
{
    return *kept_place(handle);
}

static void far_main(test_child *parent, void *backend)
{
    side there = side_open_with(true, backend);
    covey_peer id = covey_transport_id(there.transport);
    child_send(parent, &id, sizeof id);
    for (order_head head; child_try_receive(parent, &head, sizeof head);) {
        void *arg = malloc(head.size + 1);
        child_receive(parent, arg, head.size);
        /* The test orders this after the atomics served here; the lock shows that to TSan. */
        (void)covey_transport_connected(there.transport, id);
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        ((far_fn *)((intptr_t)far_run + head.from_far_run))(&there, parent, arg);
        free(arg);
    }
    covey_transport_destroy(there.transport);
}

far_end far_start_with(const char *backend)
{
    far_end made = {.child = child_start(far_main, backend, strlen(backend) + 1)};
    child_receive(&made.child, &made.id, sizeof made.id);
    return made;
}

far_end far_start(void)
{
    return far_start_with(rig_backend());
}

void far_finish(far_end *other)
{
    child_finish(&other->child);
}

void far_run(far_end *other, far_fn *function, const void *arg, size_t size)
{
    order_head head = {(intptr_t)function - (intptr_t)far_run, size};
    child_send(&other->child, &head, sizeof head);
    child_send(&other->child, arg, size);
}

static void far_call(far_end *other, far_fn *function, const order *what, void *reply, size_t size)
{
    far_run(other, function, what, sizeof *what);
    child_receive(&other->child, reply, size);
}

static void do_buffer(side *there, test_child *parent, const void *arg)
{
    const order *what = arg;
    covey_buffer *buffer = side_buffer(there, what->bytes, what->access, what->seed);
    keep(covey_buffer_handle(buffer), buffer);
    child_send(parent, covey_buffer_handle(buffer), sizeof(covey_handle));
}

covey_handle far_buffer(far_end *other, uint64_t bytes, covey_access access, uint8_t seed)
{
    covey_handle handle;
    far_call(other, do_buffer, &(order){.bytes = bytes, .access = access, .seed = seed}, &handle,
             sizeof handle);
    return handle;
}

static void do_holds(side *there, test_child *parent, const void *arg)
{
    (void)there;
    const order *what = arg;
    bool holds =
        buffer_holds(far_find(&what->handle), what->offset, what->bytes, what->seed, what->first);
    child_send(parent, &holds, sizeof holds);
}

bool far_holds(far_end *other, const covey_handle *handle, uint64_t offset, uint64_t bytes,
               uint8_t seed, uint64_t first)
{
    bool holds;
    far_call(other, do_holds, &(order){*handle, offset, bytes, first, .seed = seed}, &holds,
             sizeof holds);
    return holds;
}

static void do_load(side *there, test_child *parent, const void *arg)
{
    (void)there;
    const order *what = arg;
    uint8_t *bytes = buffer_load(far_find(&what->handle), 0, what->handle.bytes);
    child_send(parent, bytes, what->handle.bytes);
    free(bytes);
}

uint8_t *far_load(far_end *other, const covey_handle *handle)
{
    uint8_t *bytes = malloc(handle->bytes);
    far_call(other, do_load, &(order){.handle = *handle}, bytes, handle->bytes);
    return bytes;
}

static void do_give_up(side *there, test_child *parent, const void *arg)
{
    (void)there;
    const order *what = arg;
    void **place = kept_place(&what->handle);
    covey_status status = covey_finish(what->first ? covey_grant_revoke(*place, PATIENCE)
                                                   : covey_buffer_drop(*place, PATIENCE));
    *place = NULL;
    child_send(parent, &status, sizeof status);
}

covey_status far_drop(far_end *other, const covey_handle *handle)
{
    covey_status status;
    far_call(other, do_give_up, &(order){.handle = *handle}, &status, sizeof status);
    return status;
}

covey_status far_revoke(far_end *other, const covey_handle *grant)
{
    covey_status status;
    far_call(other, do_give_up, &(order){.handle = *grant, .first = 1}, &status, sizeof status);
    return status;
}

static void do_grant(side *there, test_child *parent, const void *arg)
{
    (void)there;
    const order *what = arg;
    covey_grant *grant;
    assert_ok(covey_grant_create(far_find(&what->handle), what->first, what->spans, 2, what->access,
                                 &grant));
    keep(covey_grant_handle(grant), grant);
    child_send(parent, covey_grant_handle(grant), sizeof(covey_handle));
}

covey_handle far_grant(far_end *other, const covey_handle *handle, covey_peer peer,
                       covey_span first, covey_span second, covey_access access)
{
    covey_handle grant;
    far_call(other, do_grant,
             &(order){.handle = *handle, .first = peer, .access = access, .spans = {first, second}},
             &grant, sizeof grant);
    return grant;
}

static void do_write(side *there, test_child *parent, const void *arg)
{
    const order *what = arg;
    covey_buffer *source = side_buffer(there, what->bytes, 0, what->seed);
    covey_notification note = {.tag = what->first, .length = 1, .payload = {what->seed}};
    covey_status status = covey_finish(
        covey_write(covey_buffer_view(source), &what->handle, what->offset,
                    COVEY_OPTIONS(covey_transfer_options, .notify = note.tag ? &note : NULL)));
    assert_ok(covey_finish(covey_buffer_drop(source, 0)));
    child_send(parent, &status, sizeof status);
}

covey_status far_write(far_end *other, const covey_handle *target, uint64_t offset, uint64_t bytes,
                       uint8_t seed, uint64_t tag)
{
    covey_status status;
    far_call(other, do_write, &(order){*target, offset, bytes, tag, .seed = seed}, &status,
             sizeof status);
    return status;
}

void pair_start(void)
{
    here = side_open(false);
    far = far_start();
}

void pair_finish(void)
{
    if (far.child.pid)
        far_finish(&far);
    covey_transport_destroy(here.transport);
}
