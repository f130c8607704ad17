#include "rdma/memory/buffer.h"

#include "base/clock.h"
#include "base/page.h"
#include "rdma/engine/shared.h"
#include "rdma/gpu/memory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

/* ---- The backends' registrations ---- */

static bool region_is_needed(const covey_buffer *buffer, int backend)
{
    const covey_backend *table = backend_table(buffer->base.transport, backend);
    return table->region_open &&
           (buffer->memory.device == COVEY_HOST || !(table->flags & COVEY_BACKEND_HOST_REGIONS));
}

/* Without the lock. Takes `region` as far as it can towards `wanted`. */
static covey_status region_extend(const covey_buffer *buffer, int backend, buffer_region *region)
{
    const backend_slot *slot = &buffer->base.transport->backends->slots[backend];
    if (region->reach == REGISTERED_NOT) {
        COVEY_TRY(slot->table.region_open(slot->state, &buffer->memory, &region->object));
        region->reach = REGISTERED_NEAR;
    }
    if (region->wanted == REGISTERED_WIDE) {
        COVEY_TRY(slot->table.region_widen(slot->state, region->object));
        region->reach = REGISTERED_WIDE;
    }
    return COVEY_OK;
}

static void opening_run(work_item *work);

/* Registers the buffer with one backend at a time, each on the thread that suits it. */
static void opening_post(covey_buffer *buffer)
{
    covey_transport *transport = buffer->base.transport;
    for (int i = 0; i < MOST_BACKENDS && buffer->opening_backend == NO_BACKEND; i++) {
        if (buffer->regions[i].wanted <= buffer->regions[i].reach)
            continue;
        bool slow = backend_table(transport, i)->flags & COVEY_BACKEND_SLOW_SETUP &&
                    work_ensure(&transport->registrars) == COVEY_OK;
        buffer->opening_backend = i;
        buffer->base.holds++;
        work_post(slow ? &transport->registrars : &transport->setup, &buffer->opening, opening_run);
    }
}

static void opening_run(work_item *work)
{
    covey_buffer *buffer = CONTAINER_OF(work, covey_buffer, opening);
    covey_transport *transport = buffer->base.transport;
    transport_lock(transport);
    int backend = buffer->opening_backend;
    buffer_region *region = &buffer->regions[backend], tried = *region;
    kept_error refusal = {0};
    kept_catch(&refusal, kept_raise(&buffer->base.dependency.closed));
    transport_unlock(transport);
    if (refusal.status == COVEY_OK)
        kept_catch(&refusal, region_extend(buffer, backend, &tried));
    transport_lock(transport);
    region->object = tried.object;
    region->reach = tried.reach;
    if (refusal.status != COVEY_OK) {
        region->refusal = (passing_refusal){refusal, clock_now()};
        region->wanted = region->reach;
    }
    buffer->opening_backend = NO_BACKEND;
    opening_post(buffer);
    dependency_changed(transport, &buffer->base.dependency);
    exportable_unhold(&buffer->base);
    transport_unlock(transport);
}

covey_status region_ready(covey_buffer *buffer, int backend, registration_reach reach)
{
    buffer_region *region = &buffer->regions[backend];
    if (region->reach >= reach || !buffer->memory.bytes || !region_is_needed(buffer, backend))
        return COVEY_OK;
    COVEY_TRY(refusal_check(&region->refusal));
    region->wanted = MAX(region->wanted, reach);
    opening_post(buffer);
    return COVEY_PENDING;
}

void regions_forget_refusals(covey_buffer *buffer)
{
    for (int i = 0; i < MOST_BACKENDS; i++)
        kept_clear(&buffer->regions[i].refusal.error);
}

/* ---- Memory ---- */

static void memory_free(const covey_region *memory)
{
    if (!memory->bytes)
        return;
    if (memory->device != COVEY_HOST) {
        gpu_free(memory->device, memory->data);
        return;
    }
    munmap(memory->data, memory->bytes);
    close(memory->fd);
}

static void free_on_cleanup(work_item *work)
{
    covey_buffer *buffer = CONTAINER_OF(work, covey_buffer, freeing);
    covey_transport *transport = buffer->base.transport;
    for (int i = 0; i < MOST_BACKENDS; i++) {
        buffer_region *region = &buffer->regions[i];
        const backend_slot *slot = &transport->backends->slots[i];
        if (region->reach != REGISTERED_NOT && slot->table.region_close)
            slot->table.region_close(slot->state, region->object);
        kept_clear(&region->refusal.error);
    }
    /*
     * Leak memory that a stalled peer may still write. Shared memory is the exception: the peer has
     * its own mapping of it, which outlives ours.
     */
    bool safe = !buffer->base.abandoned || buffer->memory.fd >= 0;
    if (safe && buffer->allocated)
        memory_free(&buffer->memory);
    if (safe && buffer->tensor_delete)
        buffer->tensor_delete(buffer->tensor);
    if (safe && buffer->release)
        buffer->release(buffer->release_arg);
    transport_lock(transport);
    exportable_finished(&buffer->base);
    transport_unlock(transport);
    resource_release(&buffer->base.owned);
}

static void buffer_finish(exportable *item)
{
    covey_buffer *buffer = CONTAINER_OF(item, covey_buffer, base);
    id_map *tensors = &item->transport->exportables->tensors;
    if (buffer->tensor && map_get(tensors, (uintptr_t)buffer->tensor) == buffer)
        (void)map_remove(tensors, (uintptr_t)buffer->tensor);
    work_post(&item->transport->cleanup, &buffer->freeing, free_on_cleanup);
}

/* ---- Making and dropping ---- */

static covey_status handle_describe(const covey_buffer_options *options, uint64_t bytes,
                                    covey_handle *handle)
{
    if (bytes > INT64_MAX)
        return fail(COVEY_LIMIT, "no buffer holds %" PRIu64 " bytes", bytes);
    if (options->access & ~(covey_access)(COVEY_READ | COVEY_WRITE))
        return fail(COVEY_INVALID, "the access %" PRIu32 " is not COVEY_READ, COVEY_WRITE or both",
                    options->access);
    *handle = (covey_handle){.access = options->access ? options->access : COVEY_READ | COVEY_WRITE,
                             .bytes = bytes,
                             .layout = {.dims = 1, .shape = {(int64_t)bytes}}};
    if (!options->layout)
        return COVEY_OK;
    uint64_t needed;
    COVEY_TRY(covey_layout_bytes(options->layout, &needed));
    if (needed > bytes)
        return fail(COVEY_OUT_OF_BOUNDS,
                    "the layout needs %" PRIu64 " bytes, and the buffer has %" PRIu64, needed,
                    bytes);
    handle->layout = (covey_layout){.dtype = options->layout->dtype, .dims = options->layout->dims};
    memcpy(handle->layout.shape, options->layout->shape, handle->layout.dims * sizeof(int64_t));
    memcpy(handle->layout.strides, options->layout->strides, handle->layout.dims * sizeof(int64_t));
    return COVEY_OK;
}

static covey_status buffer_enter(covey_transport *transport, covey_buffer *buffer)
{
    uint64_t key = (uintptr_t)buffer->tensor;
    const covey_buffer *earlier = key ? map_get(&transport->exportables->tensors, key) : NULL;
    if (earlier && !dependency_closed(&earlier->base.dependency))
        return fail(COVEY_INVALID, "the tensor is registered already");
    if (key)
        COVEY_TRY(map_put(&transport->exportables->tensors, key, buffer));
    covey_status status = exportable_add(&buffer->base, transport, false);
    if (status != COVEY_OK && key)
        (void)map_remove(&transport->exportables->tensors, key);
    return status;
}

/* Copies `model`, whose handle and memory are described. */
static covey_status buffer_create(covey_transport *transport, const covey_buffer *model,
                                  const covey_buffer_options *options, covey_buffer **made)
{
    resource_owner *owner;
    COVEY_TRY(owner_for_new(transport, &owner));
    COVEY_TRY(work_ensure(&transport->cleanup));
    covey_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return fail_no_memory();
    *buffer = *model;
    covey_handle *handle = &buffer->base.handle;
    handle->owner = transport->id;
    memcpy(handle->host, transport->address.host, sizeof handle->host);
    handle->port = transport->address.port;
    handle->device = buffer->memory.device;
    buffer->memory.size = sizeof buffer->memory;
    buffer->memory.access = handle->access;
    buffer->base.finish = buffer_finish;
    buffer->opening_backend = NO_BACKEND;
    buffer->grants_only = options->grants_only;
    buffer->release = options->release;
    buffer->release_arg = options->release_arg;
    transport_lock(transport);
    covey_status status = transport_unlock_with(transport, buffer_enter(transport, buffer));
    if (status != COVEY_OK) {
        free(buffer);
        return status;
    }
    resource_own(&buffer->base.owned, owner);
    *made = buffer;
    return COVEY_OK;
}

covey_status covey_buffer_alloc(covey_transport *transport, uint64_t bytes,
                                const covey_buffer_options *given, covey_buffer **buffer)
{
    covey_buffer_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    if (!transport || !buffer)
        return fail(COVEY_INVALID, "the transport or the place for the buffer is NULL");
    if (options.device < COVEY_HOST)
        return fail(COVEY_INVALID, "there is no device %" PRId32, options.device);
    covey_buffer model = {.memory = {.bytes = bytes, .device = options.device, .fd = -1},
                          .allocated = true};
    COVEY_TRY(handle_describe(&options, bytes, &model.base.handle));
    if (bytes)
        COVEY_TRY(options.device == COVEY_HOST
                      ? shared_make("covey-buffer", bytes, &model.memory.fd, &model.memory.data)
                      : gpu_alloc(options.device, bytes, &model.memory.data));
    covey_status status = buffer_create(transport, &model, &options, buffer);
    if (status != COVEY_OK)
        memory_free(&model.memory);
    return status;
}

static covey_status host_memory_check(const covey_buffer_options *options, covey_buffer *model)
{
    char *data = model->memory.data;
    uint64_t bytes = model->memory.bytes;
    size_t lead = (uintptr_t)data % (size_t)getpagesize();
    if (msync(data - lead, bytes + lead, MS_ASYNC) != 0 && errno == ENOMEM)
        return fail(COVEY_INVALID, "the %" PRIu64 " bytes at %p are not all mapped", bytes, data);
    /* Probe the first and last aligned 4-byte words that lie wholly inside the buffer. */
    model->read_only =
        bytes >= 8 && !(page_allows(data + 3, true) && page_allows(data + bytes - 4, true));
    if (!(model->base.handle.access & COVEY_WRITE) || !model->read_only)
        return COVEY_OK;
    if (options->access)
        return fail(COVEY_INVALID, "the memory at %p is read-only: ask for COVEY_READ alone", data);
    model->base.handle.access = COVEY_READ;
    return COVEY_OK;
}

covey_status buffer_register(covey_transport *transport, void *data, uint64_t bytes,
                             const covey_buffer_options *options, struct DLManagedTensor *tensor,
                             void (*tensor_delete)(struct DLManagedTensor *tensor),
                             covey_buffer **buffer)
{
    if (!transport || !buffer)
        return fail(COVEY_INVALID, "the transport or the place for the buffer is NULL");
    if (bytes && (!data || bytes > UINTPTR_MAX - (uintptr_t)data))
        return fail(COVEY_INVALID, "there are no %" PRIu64 " bytes at %p", bytes, data);
    covey_buffer model = {.memory = {.data = data, .bytes = bytes, .fd = -1},
                          .tensor = tensor,
                          .tensor_delete = tensor_delete};
    COVEY_TRY(handle_describe(options, bytes, &model.base.handle));
    if (bytes)
        COVEY_TRY(gpu_locate(data, bytes, &model.memory.device));
    if (bytes && model.memory.device == COVEY_HOST)
        COVEY_TRY(host_memory_check(options, &model));
    if (model.memory.device != COVEY_HOST)
        model.gpu_memory = gpu_memory_id(data, bytes);
    return buffer_create(transport, &model, options, buffer);
}

covey_status covey_buffer_register(covey_transport *transport, void *data, uint64_t bytes,
                                   const covey_buffer_options *given, covey_buffer **buffer)
{
    covey_buffer_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    return buffer_register(transport, data, bytes, &options, NULL, NULL, buffer);
}

void covey_buffer_disown(covey_buffer *buffer)
{
    if (!buffer)
        return;
    buffer->disowned = true;
    resource_disown(&buffer->base.owned);
}

covey_status covey_buffer_share(covey_buffer *buffer)
{
    if (!buffer)
        return fail(COVEY_INVALID, "the buffer is NULL");
    covey_transport *transport = buffer->base.transport;
    transport_lock(transport);
    buffer->grants_only = false;
    return transport_unlock_with(transport, kept_raise(&buffer->base.dependency.closed));
}

covey_status covey_buffer_check(const covey_buffer *buffer)
{
    if (!buffer)
        return fail(COVEY_INVALID, "the buffer is NULL");
    const covey_region *memory = &buffer->memory;
    if (!buffer->gpu_memory || gpu_memory_has_id(memory->data, memory->bytes, buffer->gpu_memory))
        return COVEY_OK;
    return fail(COVEY_STALE,
                "the GPU memory at %p was freed or mapped anew after it was registered: "
                "register it again",
                memory->data);
}

void *covey_buffer_data(const covey_buffer *buffer)
{
    return buffer ? buffer->memory.data : NULL;
}

const covey_handle *covey_buffer_handle(const covey_buffer *buffer)
{
    return buffer ? &buffer->base.handle : NULL;
}

covey_future *covey_buffer_drop(covey_buffer *buffer, covey_duration timeout)
{
    return buffer ? resource_drop(&buffer->base.owned, timeout) : future_ended(COVEY_OK);
}

covey_view covey_buffer_view(covey_buffer *buffer)
{
    return (covey_view){.buffer = buffer, .bytes = buffer ? buffer->memory.bytes : 0};
}

covey_status covey_view_slice(covey_view view, uint64_t offset, uint64_t bytes, covey_view *slice)
{
    if (!view.buffer || !slice)
        return fail(COVEY_INVALID, "the view's buffer or the place for the slice is NULL");
    if (!rows_fit(view.offset, view.bytes, 1, 0, view.buffer->memory.bytes) ||
        !rows_fit(offset, bytes, 1, 0, view.bytes))
        return fail(COVEY_OUT_OF_BOUNDS,
                    "%" PRIu64 " bytes at %" PRIu64 " lie outside the view of %" PRIu64 " bytes",
                    bytes, offset, view.bytes);
    *slice = (covey_view){view.buffer, view.offset + offset, bytes, view.access};
    return COVEY_OK;
}
