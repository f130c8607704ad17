#include "actors/weights/mapped_read.h"

#include "actors/weights/endpoint.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/tensors/set.h"
#include "rdma/transfer/pin.h"

#include <covey/cuda.h>
#include <stdlib.h>
#include <string.h>

covey_status gpu_identity(covey_device device, uint64_t *identity)
{
    covey_cuda_device_info info = {.size = sizeof info};
    uint64_t halves[2];
    *identity = 0;
    if (device == COVEY_HOST)
        return COVEY_OK;
    COVEY_TRY(covey_cuda_device_describe(device, &info));
    memcpy(halves, info.uuid, sizeof halves);
    *identity = hash_mix(hash_mix(halves[0]) ^ halves[1]) | 1;
    return COVEY_OK;
}

static void on_invalidated(void *arg)
{
    mapped_read *read = arg;
    read->invalidated = true;
    (void)wake_self(read->ctx); /* if this fails, the next wake will do */
}

/* Another GPU's memory may be mappable too, but then the wider dtype would cross the link. */
static covey_status pin_create(mapped_read *read, const Wire__CopyDescription *source,
                               uint32_t buffer, const covey_block *to, remote_pin **pin)
{
    uint64_t identity;
    covey_handle handle;
    COVEY_TRY(gpu_identity(block_device(to), &identity));
    if (buffer >= source->n_gpus || source->gpus[buffer] != identity)
        return fail(COVEY_UNAVAILABLE, "the source is on another device");
    COVEY_TRY(covey_handle_from_message(source->tensors->buffers[buffer], &handle));
    return remote_pin_create(to->buffer, &handle, COVEY_READ,
                             COVEY_OPTIONS(covey_transfer_options, .backend = read->backend,
                                           .timeout = setting_number(SETTING_WEIGHTS_STALL)),
                             on_invalidated, read, pin);
}

covey_status mapped_read_add(mapped_read *read, const Wire__CopyDescription *source,
                             const reshard_piece *piece)
{
    const covey_block *to = read->target->order[piece->position].block;
    const Covey__Block *message = source->tensors->blocks[piece->block];
    uint64_t key = hash_mix((uint64_t)piece->other << 32 | message->buffer) + block_device(to);
    remote_pin *pin = map_get(&read->pins, key);
    if (!pin) {
        COVEY_TRY(pin_create(read, source, message->buffer, to, &pin));
        if (map_put(&read->pins, key, pin) != COVEY_OK) {
            remote_unpin(pin);
            return fail_no_memory();
        }
        read->backend = remote_pin_backend(pin);
    }
    covey_block from;
    uint64_t extent, room = source->tensors->buffers[message->buffer]->bytes;
    COVEY_TRY(block_from_message(message, &from));
    COVEY_TRY(covey_layout_bytes(&from.layout, &extent));
    if (extent > room || message->offset > room - extent)
        return fail(COVEY_OUT_OF_BOUNDS, "a source's block lies outside its buffer");
    from.data = (char *)remote_pin_address(pin) + message->offset;
    if (!read->pass)
        COVEY_TRY(sweep_create(&read->pass));
    COVEY_TRY(sweep_add(read->pass, &(sweep_item){.from = &from,
                                                  .to = piece->tied ? NULL : to,
                                                  .dtype = to->layout.dtype,
                                                  .device = block_device(to),
                                                  .area = *piece->area}));
    return ARRAY_ADD(&read->positions, (uint32_t)piece->position);
}

covey_status mapped_read_run(mapped_read *read, bool after_default_stream, uint64_t *digests)
{
    if (!read->pass)
        return fail(COVEY_STALE, "a publisher has taken its memory back");
    COVEY_TRY(sweep_run(read->pass, after_default_stream));
    memset(digests, 0, read->target->count * sizeof *digests);
    for (size_t i = 0; i < read->positions.count; i++)
        digests[read->positions.items[i]] += sweep_digests(read->pass)[i];
    return COVEY_OK;
}

void mapped_read_clear(mapped_read *read)
{
    sweep_destroy(read->pass);
    MAP_FOR_EACH (entry, &read->pins)
        remote_unpin(entry->value);
    map_clear(&read->pins);
    free(read->positions.items);
    *read = (mapped_read){0};
}
