/*
 * Host memory on one host. A buffer that Covey allocated is a memfd, which the peer maps and keeps.
 * The caller's own memory is addressable with process_vm_writev() and process_vm_readv().
 */
#include "base/status.h"
#include "base/work_queue.h"
#include "rdma/engine/backend_support.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>

#define BATCH_BYTES ((uint64_t)4 << 20)
#define VECTORS 1024

typedef struct {
    char *base; /* here if `addressable`, and otherwise in the peer */
    uint64_t mapped_bytes;
    bool addressable;
} shm_remote;

/*
 * The vectors for one process_vm call. Entry 0 is a guard byte at an address that only the peer has
 * mapped, so the call fails at once if another process has taken its pid.
 */
typedef struct {
    const covey_pair *pair;
    bool writes;
    char guard_byte;
    size_t local_count, remote_count, bytes;
    struct iovec local[VECTORS], remote[VECTORS];
} vm_call;

static void vm_call_begin(vm_call *call, const covey_pair *pair, bool writes)
{
    call->pair = pair;
    call->writes = writes;
    call->guard_byte = 0;
    call->local[0] = (struct iovec){&call->guard_byte, 1};
    call->remote[0] =
        (struct iovec){(void *)pair_guard_address(pair), 1}; /* NOLINT(*-int-to-ptr) */
    call->local_count = call->remote_count = call->bytes = 1;
}

static covey_status vm_call_run(vm_call *call)
{
    ssize_t moved = (call->writes ? process_vm_writev : process_vm_readv)(
        call->pair->pid, call->local, call->local_count, call->remote, call->remote_count, 0);
    int error = errno;
    size_t wanted = call->bytes;
    call->local_count = call->remote_count = call->bytes = 1;
    if (moved == (ssize_t)wanted)
        return COVEY_OK;
    if (moved >= 0)
        return fail(COVEY_INVALID, "registered memory at one end is read-only or no longer mapped");
    if (error == ESRCH || error == EFAULT)
        return fail(COVEY_PEER_LOST, "its process or its transport has ended");
    return fail(
        COVEY_UNAVAILABLE,
        "process_vm_writev is refused (%s): use covey_buffer_alloc(), name a common ancestor "
        "in the transport's `ptracer` option, or let the container use it",
        strerror(error));
}

static void vector_add(struct iovec *vectors, size_t *count, char *base, size_t bytes)
{
    struct iovec *last = &vectors[*count - 1];
    if (*count > 1 && (char *)last->iov_base + last->iov_len == base)
        last->iov_len += bytes;
    else
        vectors[(*count)++] = (struct iovec){base, bytes};
}

static covey_status vm_call_add(vm_call *call, char *local, char *remote, size_t bytes)
{
    if (call->local_count == VECTORS || call->remote_count == VECTORS)
        COVEY_TRY(vm_call_run(call));
    vector_add(call->local, &call->local_count, local, bytes);
    vector_add(call->remote, &call->remote_count, remote, bytes);
    call->bytes += bytes;
    return COVEY_OK;
}

static covey_status batch_move(const covey_pair *pair, const covey_batch *batch, bool writes)
{
    vm_call call;
    vm_call_begin(&call, pair, writes);
    for (const covey_piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
        const shm_remote *remote = piece->remote;
        char *here = piece->local, *there = remote->base + piece->offset;
        uint64_t near = piece->local_stride, far = piece->remote_stride;
        if (remote->addressable && writes)
            bulk_copy(there, far, here, near, piece->bytes, piece->rows, batch->transfer_bytes);
        else if (remote->addressable)
            bulk_copy(here, near, there, far, piece->bytes, piece->rows, batch->transfer_bytes);
        for (uint64_t row = 0; row < piece->rows && !remote->addressable; row++)
            COVEY_TRY(vm_call_add(&call, here + row * near, there + row * far, piece->bytes));
    }
    bulk_copy_end();
    return call.bytes > 1 ? vm_call_run(&call) : COVEY_OK;
}

static covey_status shm_write(void *link, void *lane, covey_batch *batch)
{
    (void)lane;
    return batch_move(link, batch, true);
}

static covey_status shm_read(void *link, void *lane, covey_batch *batch)
{
    (void)lane;
    return batch_move(link, batch, false);
}

static covey_status shm_serves(const covey_pair *pair, covey_device local, covey_device remote)
{
    if (!pair->same_host)
        return fail(COVEY_UNAVAILABLE, "the peer is on another host");
    if (local != COVEY_HOST || remote != COVEY_HOST)
        return fail(COVEY_UNAVAILABLE, "it moves only host memory");
    return COVEY_OK;
}

static covey_status shm_link_open(void *backend, const covey_pair *pair,
                                  const covey_parcel *greeting, covey_link_limits *limits,
                                  void **link)
{
    (void)backend, (void)greeting;
    limits->lanes = copy_thread_count();
    limits->depth = 1;
    limits->batch_bytes = BATCH_BYTES;
    limits->batch_pieces = VECTORS - 1;
    *link = (void *)pair;
    return COVEY_OK;
}

static covey_status shm_export(void *link, const covey_region *memory, void *region,
                               covey_parcel *keys, void **exported)
{
    (void)link, (void)region, (void)exported;
    COVEY_TRY(covey_parcel_add(keys, &memory->data, sizeof memory->data));
    return memory->fd < 0 ? COVEY_OK : covey_parcel_add_fd(keys, memory->fd);
}

static covey_status remote_map(shm_remote *remote, int fd, const covey_handle *handle)
{
    int protection = handle->access & COVEY_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    void *base;
    COVEY_TRY(shared_map(fd, handle->bytes, protection, &base));
    *remote = (shm_remote){base, handle->bytes, true};
    return COVEY_OK;
}

static covey_status shm_import(void *link, const covey_handle *handle, const covey_parcel *keys,
                               void **imported)
{
    const covey_pair *pair = link;
    shm_remote found = {.addressable = pair->same_process};
    if (keys->length != sizeof found.base)
        return fail(COVEY_CORRUPT, "the keys are malformed");
    memcpy(&found.base, keys->bytes, sizeof found.base);
    shm_remote *remote = malloc(sizeof *remote);
    if (!remote)
        return fail_no_memory();
    *remote = found;
    covey_status status = COVEY_OK;
    if (keys->fd_count) {
        status = remote_map(remote, keys->fds[0], handle);
    } else if (!remote->addressable) {
        vm_call probe;
        vm_call_begin(&probe, pair, true);
        status = vm_call_run(&probe);
    }
    if (status == COVEY_OK)
        *imported = remote;
    else
        free(remote);
    return status;
}

static void shm_release(void *link, void *imported)
{
    (void)link;
    shm_remote *remote = imported;
    if (remote->mapped_bytes)
        munmap(remote->base, remote->mapped_bytes);
    free(remote);
}

static void *shm_pointer(void *link, void *imported, covey_device device)
{
    (void)link;
    const shm_remote *remote = imported;
    return remote->addressable && device == COVEY_HOST ? remote->base : NULL;
}

const covey_backend shm_backend = {
    COVEY_BACKEND_HEAD,
    .name = "shm",
    .rank = 300,
    .flags = COVEY_BACKEND_COPIES | COVEY_BACKEND_OWNER_ATOMICS | COVEY_BACKEND_CONFIDENTIAL,
    .serves = shm_serves,
    .link_open = shm_link_open,
    .keys_export = shm_export,
    .keys_import = shm_import,
    .keys_release = shm_release,
    .pointer = shm_pointer,
    .write = shm_write,
    .read = shm_read,
};
