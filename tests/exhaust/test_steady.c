/* Once its pools are warm, the library does not call the allocator for a small message or write. */
#include "tests/support/support.h"

#include <covey/covey.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>

#define PATIENCE COVEY_SECONDS(60)
#define MESSAGES 5000
#define BURST 50

/* A thread that has not had a message yet may still fill its own pools. */
#define MOST_ALLOCATIONS (MESSAGES / 100)

static _Atomic size_t allocations;

#define COUNTED(name, real, parameters, arguments)                                                 \
    void *real parameters;                                                                         \
    void *name parameters                                                                          \
    {                                                                                              \
        allocations++;                                                                             \
        return real arguments;                                                                     \
    }

COUNTED(malloc, __libc_malloc, (size_t size), (size))
COUNTED(calloc, __libc_calloc, (size_t nmemb, size_t size), (nmemb, size))
COUNTED(realloc, __libc_realloc, (void *ptr, size_t size), (ptr, size))
COUNTED(aligned_alloc, __libc_memalign, (size_t alignment, size_t size), (alignment, size))

static covey_status on_flat(covey_ctx *ctx, char *self, const Covey__Ref *message)
{
    (void)self;
    return covey_reply(ctx, &message->base);
}

static covey_status on_bytes(covey_ctx *ctx, char *self, const Covey__Written *message)
{
    (void)self;
    return covey_reply(ctx, &message->base);
}

COVEY_ACTOR(echo, char, COVEY_ON(Covey__Ref, covey__ref, on_flat),
            COVEY_ON(Covey__Written, covey__written, on_bytes));

/* Two services in this process, so that one count covers both ends of their link. */
static covey_runtime *runtimes[2];
static covey_ctx *root;
static covey_ref near, far;

static void services_start(void)
{
    const char *path = test_secret_file("what the two services of this test share");
    setenv("COVEY_JOBS_DIR", test_directory(), true);
    for (size_t i = 0; i < 2; i++) {
        assert_ok(
            covey_runtime_create(COVEY_OPTIONS(covey_runtime_options, .workers = 2), &runtimes[i]));
        assert_ok(covey_runtime_join(runtimes[i],
                                     COVEY_OPTIONS(covey_join_options, .secret_file = path), NULL));
        assert_ok(covey_spawn(covey_runtime_root(runtimes[i]), &echo, NULL, i ? &far : &near));
    }
    root = covey_runtime_root(runtimes[0]);
    cr_assert_gt(allocations, 0);
}

static void services_stop(void)
{
    covey_runtime_destroy(runtimes[0]);
    covey_runtime_destroy(runtimes[1]);
}

TestSuite(steady, .init = services_start, .fini = services_stop);

/* Of every `burst` messages the last is a call, and the others are sends. */
static size_t exchange(covey_ref to, const ProtobufCMessage *message, int count, int burst)
{
    size_t before = allocations;
    for (int i = 1; i <= count; i++) {
        if (i % burst) {
            assert_ok(covey_send(root, to, message));
            continue;
        }
        COVEY_AUTO covey_future *call = covey_call(root, to, message, PATIENCE);
        assert_ok(covey_wait(call));
        assert_true(covey_future_reply(call, 0, message->descriptor));
    }
    return allocations - before;
}

static void assert_steady(covey_ref to, int burst)
{
    Covey__Ref flat = COVEY__REF__INIT;
    Covey__Written bytes = COVEY__WRITTEN__INIT;
    bytes.payload = (ProtobufCBinaryData){64, (uint8_t[64]){1}};
    const ProtobufCMessage *messages[] = {&flat.base, &bytes.base};
    for (size_t i = 0; i < 2; i++) {
        (void)exchange(to, messages[i], MESSAGES / 5, burst);
        size_t made = exchange(to, messages[i], MESSAGES, burst);
        cr_expect_leq(made, MOST_ALLOCATIONS, "%zu allocations for %d of %s", made, MESSAGES,
                      messages[i]->descriptor->name);
    }
}

Test(steady, local_sends_allocate_nothing)
{
    assert_steady(near, BURST);
}

Test(steady, local_calls_allocate_nothing)
{
    assert_steady(near, 1);
}

Test(steady, remote_sends_allocate_nothing)
{
    assert_steady(far, BURST);
}

Test(steady, remote_calls_allocate_nothing)
{
    assert_steady(far, 1);
}

/* Two transports in this process, so that one count covers both ends. */
static void assert_writes_steady(const char *backend, uint64_t bytes, size_t most)
{
    const covey_transport_options *options =
        COVEY_OPTIONS(covey_transport_options, .secret = (uint8_t[COVEY_SECRET_BYTES]){1, 2, 3});
    covey_transport *ends[2];
    covey_buffer *buffers[2];
    for (size_t i = 0; i < 2; i++) {
        assert_ok(covey_transport_create(options, &ends[i]));
        assert_ok(covey_buffer_alloc(ends[i], 2 * bytes, NULL, &buffers[i]));
    }
    covey_view source;
    assert_ok(covey_view_slice(covey_buffer_view(buffers[0]), 0, bytes, &source));
    size_t before = 0;
    for (int i = -MESSAGES / 5; i < MESSAGES; i++) {
        before = i ? before : allocations;
        assert_ok(
            covey_finish(covey_write(source, covey_buffer_handle(buffers[1]), i & 7,
                                     COVEY_OPTIONS(covey_transfer_options, .backend = backend))));
    }
    size_t made = allocations - before;
    cr_expect_leq(made, most, "%zu allocations for %d writes on %s", made, MESSAGES, backend);
    covey_transport_destroy(ends[0]);
    covey_transport_destroy(ends[1]);
}

Test(steady_writes, allocate_nothing_on_shm)
{
    assert_writes_steady("shm", 64, MOST_ALLOCATIONS);
    assert_writes_steady("shm", 20000, MOST_ALLOCATIONS);
}

Test(steady_writes, allocate_nothing_on_tcp)
{
    assert_writes_steady("tcp", 64, MOST_ALLOCATIONS);
}

/*
 * A write and its answer are a record each, and OpenSSL 3.0 allocates four times for a record. The
 * half is for a machine so loaded that the connection at times counts as quiet.
 */
Test(steady_writes, allocate_only_within_openssl_on_tls)
{
    setenv("COVEY_ENCRYPTION", "required", true);
    assert_writes_steady("tcp", 64, 8 * MESSAGES + MESSAGES / 2);
}
