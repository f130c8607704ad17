#include "tests/cuda/owner.h"

#include <stdlib.h>
#include <string.h>

#define NAME_BYTES 16

covey_transport *transport_meet(test_child *other, const char *backend)
{
    covey_transport *transport;
    assert_ok(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .backend = backend),
                                     &transport));
    struct {
        size_t length;
        uint8_t bytes[COVEY_BIND_BYTES];
    } address = {0};
    assert_ok(covey_transport_bind(transport, address.bytes, &address.length));
    child_send(other, &address, sizeof address);
    child_receive(other, &address, sizeof address);
    assert_ok(covey_finish(
        covey_transport_connect(transport, address.bytes, address.length, PATIENCE, NULL)));
    child_meet(other);
    return transport;
}

covey_buffer *buffer_over(covey_transport *transport, void *data, uint64_t bytes)
{
    covey_buffer *buffer;
    assert_ok(covey_buffer_register(transport, data, bytes, NULL, &buffer));
    return buffer;
}

test_buffer buffer_make(covey_transport *transport, memory_kind kind, covey_device device,
                        uint64_t offset, uint64_t bytes)
{
    test_buffer made = {0};
    if (kind == MEMORY_COVEY_GPU || kind == MEMORY_COVEY_HOST) {
        device = kind == MEMORY_COVEY_GPU ? device : COVEY_HOST;
        assert_ok(covey_buffer_alloc(
            transport, bytes, COVEY_OPTIONS(covey_buffer_options, .device = device), &made.buffer));
    } else {
        made.memory = memory_make(kind, device, offset + bytes);
        made.buffer = buffer_over(transport, made.memory.data + offset, bytes);
    }
    made.data = covey_buffer_data(made.buffer);
    return made;
}

void buffer_free(test_buffer buffer)
{
    assert_ok(covey_finish(covey_buffer_drop(buffer.buffer, PATIENCE)));
    if (buffer.memory.data)
        memory_free(buffer.memory);
}

covey_view view_of(covey_buffer *buffer, uint64_t offset, uint64_t bytes)
{
    return (covey_view){.buffer = buffer, .offset = offset, .bytes = bytes};
}

/* The two processes run one executable, at different addresses. */
typedef struct {
    ptrdiff_t function; /* from serve() */
    size_t size;
} request;

static void serve(test_child *parent, void *arg)
{
    const char *backend = arg;
    covey_transport *transport = transport_meet(parent, *backend ? backend : NULL);
    for (request next; child_try_receive(parent, &next, sizeof next);) {
        void *copy = malloc(next.size);
        assert_true(copy);
        child_receive(parent, copy, next.size);
        ((owner_fn *)((char *)serve + next.function))(transport, copy);
        child_send(parent, copy, next.size);
        free(copy);
    }
    covey_transport_destroy(transport);
}

test_owner owner_start(const char *backend)
{
    char name[NAME_BYTES] = "";
    strncat(name, backend ?: "", sizeof name - 1);
    test_owner owner = {.child = child_start(serve, name, sizeof name)};
    owner.transport = transport_meet(&owner.child, backend);
    return owner;
}

void owner_finish(test_owner *owner)
{
    covey_transport_destroy(owner->transport);
    child_finish(&owner->child);
}

void owner_run(test_owner *owner, owner_fn *function, void *arg, size_t size)
{
    request next = {(char *)function - (char *)serve, size};
    child_send(&owner->child, &next, sizeof next);
    child_send(&owner->child, arg, size);
    child_receive(&owner->child, arg, size);
}

typedef struct {
    test_memory wanted;
    uint64_t offset;
    owned_buffer made;
} order;

static void make_there(covey_transport *transport, void *arg)
{
    order *job = arg;
    job->made.buffer = buffer_make(transport, job->wanted.kind, job->wanted.device, job->offset,
                                   job->wanted.bytes);
    job->made.handle = *covey_buffer_handle(job->made.buffer.buffer);
}

owned_buffer owner_make(test_owner *owner, memory_kind kind, covey_device device, uint64_t offset,
                        uint64_t bytes)
{
    order job = {.wanted = {.kind = kind, .device = device, .bytes = bytes}, .offset = offset};
    owner_run(owner, make_there, &job, sizeof job);
    return job.made;
}

static void free_there(covey_transport *transport, void *buffer)
{
    (void)transport;
    buffer_free(*(test_buffer *)buffer);
}

void owner_free(test_owner *owner, owned_buffer owned)
{
    owner_run(owner, free_there, &owned.buffer, sizeof owned.buffer);
}

typedef struct {
    const void *data;
    uint64_t bytes;
    uint8_t expected[];
} comparison;

static void compare_there(covey_transport *transport, void *arg)
{
    (void)transport;
    const comparison *job = arg;
    assert_holds(job->data, job->expected, job->bytes);
}

void owner_assert_holds(test_owner *owner, const void *data, const uint8_t *expected,
                        uint64_t bytes)
{
    comparison *job = malloc(sizeof *job + bytes);
    assert_true(job);
    *job = (comparison){data, bytes};
    memcpy(job->expected, expected, bytes);
    owner_run(owner, compare_there, job, sizeof *job + bytes);
    free(job);
}
