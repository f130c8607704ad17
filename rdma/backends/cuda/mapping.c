#include "rdma/backends/cuda/mapping.h"

#include "base/decode.h"
#include "base/log.h"
#include "base/thread.h"
#include "rdma/engine/backend_support.h"
#include "rdma/gpu/driver.h"
#include "rdma/gpu/peer.h"
#include "rdma/gpu/pointer.h"
#include "rdma/gpu/slot.h"
#include "wire/cuda.pb-c.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef enum {
    MAPPING_OWN, /* the same process: nothing to open or close */
    MAPPING_MEMFD,
    MAPPING_IPC,
    MAPPING_VMM,
} mapping_kind;

struct mapping {
    mapping_kind kind;
    uint64_t allocation_id, address, bytes;
    size_t users;
    covey_device device; /* whose context opened it */
    char *base;
    covey_cuda_ipc_handle ipc;
    uint64_t *chunk_bytes; /* of those that are mapped */
    size_t chunk_count;

    /* For other GPUs of this process, which are rare. */
    pthread_mutex_t lock;
    uint64_t tried;
    char *_Atomic bases[DRIVER_MAX_DEVICES];
    _Atomic uint64_t reached_in; /* MAPPING_OWN: the latest round that was let in */
};

/* ---- At the owner ---- */

static covey_status keys_add(covey_parcel *parcel, const Wire__CudaKeys *keys)
{
    size_t length = wire__cuda_keys__get_packed_size(keys);
    uint8_t *bytes = malloc(length + 1);
    if (!bytes)
        return fail_no_memory();
    covey_status status = covey_parcel_add(parcel, bytes, wire__cuda_keys__pack(keys, bytes));
    free(bytes);
    return status;
}

/* Adds the chunk that follows those in `keys`, whose list the caller frees. */
static covey_status export_chunk(char *base, Wire__CudaKeys *keys, covey_parcel *parcel)
{
    covey_cuda_pointer_info chunk;
    COVEY_TRY(pointer_on_gpu(base + keys->bytes, &chunk));
    uint64_t *list = reallocarray(keys->chunk_bytes, keys->n_chunk_bytes + 1, sizeof *list);
    if (!list)
        return fail_no_memory();
    keys->chunk_bytes = list;
    list[keys->n_chunk_bytes++] = chunk.bytes;
    keys->bytes += chunk.bytes;
    int fd;
    COVEY_TRY(covey_cuda_vmm_export(chunk.base, &fd));
    covey_status status = covey_parcel_add_fd(parcel, fd);
    close(fd);
    return status;
}

static covey_status export_gpu(const covey_region *memory, covey_parcel *parcel)
{
    covey_cuda_pointer_info info;
    COVEY_TRY(pointer_on_gpu(memory->data, &info));
    uint8_t uuid[COVEY_CUDA_UUID_BYTES];
    int handle;
    COVEY_TRY(driver_device(memory->device, &handle));
    COVEY_TRY(DRIVER(cuDeviceGetUuid, uuid, handle));
    Wire__CudaKeys keys = WIRE__CUDA_KEYS__INIT;
    keys.gpu_uuid = (ProtobufCBinaryData){sizeof uuid, uuid};
    keys.allocation_id = info.id;
    keys.address = (uintptr_t)info.base;
    keys.offset = (uintptr_t)memory->data - keys.address;

    if (info.kind == COVEY_CUDA_PLAIN) {
        covey_cuda_ipc_handle ipc;
        COVEY_TRY(covey_cuda_ipc_export(info.base, &ipc));
        keys.ipc_handle = (ProtobufCBinaryData){sizeof ipc.allocation, ipc.allocation};
        keys.bytes = info.bytes;
        return keys_add(parcel, &keys);
    }
    if (info.kind != COVEY_CUDA_VMM)
        return fail(COVEY_UNAVAILABLE, "another process cannot map memory from %s",
                    info.kind == COVEY_CUDA_POOLED ? "cudaMallocAsync" : "cudaMallocManaged");
    covey_status status = COVEY_OK;
    while (status == COVEY_OK && keys.bytes < keys.offset + memory->bytes)
        status = export_chunk(info.base, &keys, parcel);
    if (status == COVEY_OK)
        status = keys_add(parcel, &keys);
    free(keys.chunk_bytes);
    return status;
}

covey_status mapping_export(const mapping_table *table, const covey_region *memory,
                            covey_parcel *keys)
{
    if (memory->device == COVEY_HOST && memory->fd < 0)
        return fail(COVEY_UNAVAILABLE,
                    "a GPU reaches a peer's host memory only if covey_buffer_alloc() made it");
    if (memory->device == COVEY_HOST)
        return covey_parcel_add_fd(keys, memory->fd);
    if (!table->same_process)
        return export_gpu(memory, keys);
    return covey_parcel_add(keys, &memory->data, sizeof memory->data);
}

/* ---- At the peer ---- */

static void warn_if_failed(covey_status status)
{
    if (status != COVEY_OK)
        log_write(COVEY_LOG_WARNING, "cannot unmap a peer's memory: %s", covey_error());
}

static void close_chunks(const mapping *map)
{
    char *chunk = map->base;
    for (size_t i = 0; i < map->chunk_count; chunk += map->chunk_bytes[i++])
        warn_if_failed(covey_cuda_vmm_unmap(map->device, chunk, map->chunk_bytes[i]));
    warn_if_failed(covey_cuda_vmm_unreserve(map->device, map->base, map->bytes));
}

/* Also undoes an open that failed half way. */
static void mapping_close(mapping *map)
{
    if (map->kind == MAPPING_MEMFD && map->base) {
        warn_if_failed(covey_cuda_host_unregister(map->device, map->base));
        munmap(map->base, map->bytes);
    } else if (map->kind == MAPPING_VMM && map->base) {
        close_chunks(map);
    } else if (map->kind == MAPPING_IPC) {
        for (int32_t ordinal = 0; ordinal < DRIVER_MAX_DEVICES; ordinal++)
            if (map->bases[ordinal])
                warn_if_failed(covey_cuda_ipc_close(COVEY_GPU(ordinal), map->bases[ordinal]));
    }
    pthread_mutex_destroy(&map->lock);
    free(map->chunk_bytes);
    free(map);
}

static covey_status mapping_create(mapping_kind kind, covey_device device, mapping **map)
{
    COVEY_TRY(slots_prepare(device));
    if (!(*map = calloc(1, sizeof **map)))
        return fail_no_memory();
    (*map)->kind = kind;
    (*map)->device = device;
    (*map)->users = 1;
    (*map)->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    return COVEY_OK;
}

static covey_status open_memfd(mapping *map, int fd)
{
    void *base;
    COVEY_TRY(shared_map(fd, map->bytes, PROT_READ | PROT_WRITE, &base));
    covey_status status = pointer_pin(map->device, base, map->bytes);
    if (status == COVEY_OK)
        map->base = base;
    else
        munmap(base, map->bytes);
    return status;
}

static covey_status open_chunks(mapping *map, const Wire__CudaKeys *keys, const int *fds)
{
    if (!(map->chunk_bytes = calloc(keys->n_chunk_bytes, sizeof *map->chunk_bytes)))
        return fail_no_memory();
    COVEY_TRY(covey_cuda_vmm_reserve(map->device, map->bytes, (void **)&map->base));
    char *next = map->base;
    for (size_t i = 0; i < keys->n_chunk_bytes; next += keys->chunk_bytes[i++]) {
        covey_cuda_chunk chunk;
        COVEY_TRY(covey_cuda_vmm_import(map->device, fds[i], &chunk));
        covey_status status = covey_cuda_vmm_map(map->device, next, keys->chunk_bytes[i], chunk);
        (void)covey_cuda_vmm_release(map->device, chunk); /* the mapping holds it */
        COVEY_TRY(status);
        map->chunk_bytes[map->chunk_count++] = keys->chunk_bytes[i];
    }
    return COVEY_OK;
}

static covey_status open_gpu(const Wire__CudaKeys *keys, const int *fds, covey_device device,
                             mapping **opened)
{
    mapping *map;
    COVEY_TRY(mapping_create(keys->ipc_handle.len ? MAPPING_IPC : MAPPING_VMM, device, &map));
    map->allocation_id = keys->allocation_id;
    map->address = keys->address;
    map->bytes = keys->bytes;
    if (map->kind == MAPPING_IPC)
        memcpy(map->ipc.allocation, keys->ipc_handle.data, sizeof map->ipc.allocation);
    covey_status status = map->kind == MAPPING_IPC
                              ? covey_cuda_ipc_open(device, &map->ipc, (void **)&map->base)
                              : open_chunks(map, keys, fds);
    if (status != COVEY_OK) {
        mapping_close(map);
        return status;
    }
    map->bases[device - COVEY_GPU(0)] = map->base;
    *opened = map;
    return COVEY_OK;
}

static uint64_t sharing_key(uint64_t allocation_id, uint64_t bytes)
{
    return allocation_id ^ bytes << 20;
}

/* A mapping whose key is taken just goes unshared. */
static covey_status share_or_open(mapping_table *table, const Wire__CudaKeys *keys, const int *fds,
                                  covey_device device, mapping **map)
{
    assert_locked(&table->lock);
    uint64_t key = sharing_key(keys->allocation_id, keys->bytes);
    mapping *known = map_get(&table->shared, key);
    if (known && known->allocation_id == keys->allocation_id && known->address == keys->address &&
        known->bytes == keys->bytes) {
        known->users++;
        *map = known;
        return COVEY_OK;
    }
    COVEY_TRY(open_gpu(keys, fds, device, map));
    if (!known)
        (void)map_put(&table->shared, key, *map);
    return COVEY_OK;
}

static covey_status keys_check(const Wire__CudaKeys *keys, const covey_handle *handle,
                               size_t fd_count)
{
    bool by_handle = keys->ipc_handle.len == sizeof(driver_ipc_handle) && !keys->n_chunk_bytes;
    bool by_chunks = !keys->ipc_handle.len && keys->n_chunk_bytes;
    uint64_t mapped = by_handle ? keys->bytes : 0;
    for (size_t i = 0; i < keys->n_chunk_bytes; i++)
        mapped += keys->chunk_bytes[i];
    if (keys->gpu_uuid.len != COVEY_CUDA_UUID_BYTES || !(by_handle || by_chunks) ||
        keys->n_chunk_bytes != fd_count || mapped != keys->bytes || keys->offset > keys->bytes ||
        handle->bytes > keys->bytes - keys->offset)
        return fail(COVEY_CORRUPT, "the peer's keys do not describe its buffer");
    return COVEY_OK;
}

/* Maps for a GPU that the process uses already, since each further context costs 500 MB. */
static covey_status import_gpu(mapping_table *table, const Wire__CudaKeys *keys, const int *fds,
                               mapped_buffer *remote)
{
    covey_status found = covey_cuda_device_find(keys->gpu_uuid.data, &remote->owner);
    covey_device device = slots_device_in_use(remote->owner);
    if (device == COVEY_HOST)
        return found;
    pthread_mutex_lock(&table->lock);
    covey_status status = share_or_open(table, keys, fds, device, &remote->mapping);
    pthread_mutex_unlock(&table->lock);
    COVEY_TRY(status);
    remote->offset = keys->offset;
    remote->home = remote->mapping->device;
    remote->data = remote->mapping->base + keys->offset;
    return COVEY_OK;
}

static covey_status import_host(const covey_handle *handle, const covey_parcel *keys,
                                mapped_buffer *remote)
{
    if (keys->fd_count != 1)
        return fail(COVEY_CORRUPT, "the peer's keys lack its memory's descriptor");
    mapping *map;
    COVEY_TRY(mapping_create(MAPPING_MEMFD, slots_device_in_use(COVEY_GPU(0)), &map));
    map->bytes = handle->bytes;
    covey_status status = open_memfd(map, keys->fds[0]);
    if (status == COVEY_OK)
        *remote = (mapped_buffer){.mapping = map, .data = map->base};
    else
        mapping_close(map);
    return status;
}

/* A process cannot open its own IPC handle, and need not. */
static covey_status import_own(const covey_handle *handle, const covey_parcel *keys,
                               mapped_buffer *remote)
{
    if (keys->length != sizeof remote->data)
        return fail(COVEY_CORRUPT, "the peer's keys are not an address");
    memcpy(&remote->data, keys->bytes, sizeof remote->data);
    remote->home = remote->owner = handle->device;
    COVEY_TRY(mapping_create(MAPPING_OWN, handle->device, &remote->mapping));
    remote->mapping->bytes = handle->bytes;
    return COVEY_OK;
}

covey_status mapping_import(mapping_table *table, const covey_handle *handle,
                            const covey_parcel *keys, mapped_buffer *remote)
{
    *remote = (mapped_buffer){0};
    if (handle->device == COVEY_HOST)
        return import_host(handle, keys, remote);
    if (table->same_process)
        return import_own(handle, keys, remote);
    arena memory = {0};
    Wire__CudaKeys *message;
    covey_status status =
        decode_message(&wire__cuda_keys__descriptor, keys->bytes, keys->length, &memory, &message);
    if (status == COVEY_OK)
        status = keys_check(message, handle, keys->fd_count);
    if (status == COVEY_OK)
        status = import_gpu(table, message, keys->fds, remote);
    arena_clear(&memory);
    return status;
}

void mapping_release(mapping_table *table, const mapped_buffer *remote)
{
    mapping *map = remote->mapping;
    uint64_t key = sharing_key(map->allocation_id, map->bytes);
    pthread_mutex_lock(&table->lock);
    bool last = --map->users == 0;
    if (last && map_get(&table->shared, key) == map)
        map_remove(&table->shared, key);
    pthread_mutex_unlock(&table->lock);
    if (last)
        mapping_close(map);
}

static covey_status open_for(mapping *map, covey_device device, void **base)
{
    if (map->kind == MAPPING_IPC)
        return covey_cuda_ipc_open(device, &map->ipc, base);
    ENTER_DEVICE(device);
    driver_access access = {.location_type = DRIVER_VMM_ON_DEVICE, .flags = DRIVER_VMM_READ_WRITE};
    COVEY_TRY(driver_device(device, &access.location_id));
    *base = map->base;
    return DRIVER(cuMemSetAccess, map->base, map->bytes, &access, 1);
}

static bool reach_own(const mapped_buffer *remote, covey_device device, uint64_t *round)
{
    static _Atomic uint64_t rounds;
    mapping *map = remote->mapping;
    if (!*round)
        *round = ++rounds;
    if (map->reached_in == *round)
        return true;
    bool reached = peer_reach(device, remote->data, map->bytes);
    if (reached)
        map->reached_in = *round;
    return reached;
}

bool mapping_reach(const mapped_buffer *remote, covey_device device, uint64_t *round)
{
    if (device == remote->home || remote->home == COVEY_HOST)
        return true;
    mapping *map = remote->mapping;
    int32_t ordinal = device - COVEY_GPU(0);
    if (ordinal < 0 || ordinal >= DRIVER_MAX_DEVICES)
        return false;
    if (map->kind == MAPPING_OWN)
        return reach_own(remote, device, round);
    if (!map->bases[ordinal]) {
        pthread_mutex_lock(&map->lock);
        void *base;
        if (!(map->tried >> ordinal & 1) && open_for(map, device, &base) == COVEY_OK)
            map->bases[ordinal] = base;
        map->tried |= (uint64_t)1 << ordinal;
        pthread_mutex_unlock(&map->lock);
    }
    return map->bases[ordinal] != NULL;
}

char *mapping_address(const mapped_buffer *remote, covey_device device)
{
    if (device == remote->home || remote->home == COVEY_HOST)
        return remote->data;
    char *base = remote->mapping->bases[device - COVEY_GPU(0)];
    return base ? base + remote->offset : remote->data;
}
