#include "rdma/memory/dlpack.h"

#include "rdma/gpu/memory.h"
#include "rdma/memory/buffer.h"

#include <dlpack/dlpack.h>

#define DEVICE_CUDA_MANAGED 13 /* kDLCUDAManaged */

/* By number, since DLPack 0.6 lacks the codes from 6 on. */
static const struct {
    uint8_t code;
    covey_dtype dtype;
} dtypes[] = {
    {0, COVEY_I8},       {0, COVEY_I16},          {0, COVEY_I32},      {0, COVEY_I64},
    {1, COVEY_U8},       {1, COVEY_U16},          {1, COVEY_U32},      {1, COVEY_U64},
    {2, COVEY_F16},      {2, COVEY_F32},          {2, COVEY_F64},      {4, COVEY_BF16},
    {5, COVEY_C64},      {6, COVEY_BOOL},         {10, COVEY_F8_E4M3}, {11, COVEY_F8_E4M3FNUZ},
    {12, COVEY_F8_E5M2}, {13, COVEY_F8_E5M2FNUZ}, {14, COVEY_F8_E8M0}, {15, COVEY_F6_E2M3},
    {16, COVEY_F6_E3M2}, {17, COVEY_F4},
};

static covey_status dtype_read(DLDataType type, covey_dtype *dtype)
{
    for (size_t i = 0; i < sizeof dtypes / sizeof *dtypes; i++) {
        if (dtypes[i].code == type.code && covey_dtype_bits(dtypes[i].dtype) == type.bits) {
            *dtype = dtypes[i].dtype;
            return COVEY_OK;
        }
    }
    return fail(COVEY_INVALID,
                "Covey has no dtype for DLPack's code %u of %u bits: view the tensor as bytes",
                type.code, type.bits);
}

/* The tensor's shape and strides in single elements, with its vector lanes as a last dimension. */
static covey_status dimensions_read(const DLTensor *tensor, covey_layout *layout)
{
    int64_t lanes = tensor->dtype.lanes;
    uint64_t next = (uint64_t)lanes;
    for (int i = tensor->ndim - 1; i >= 0; next *= (uint64_t)tensor->shape[i--]) {
        layout->shape[i] = tensor->shape[i];
        layout->strides[i] = (int64_t)next;
        if (tensor->strides && tensor->shape[i] > 1 &&
            __builtin_mul_overflow(tensor->strides[i], lanes, &layout->strides[i]))
            return fail(COVEY_LIMIT, "the tensor's size overflows 64 bits");
    }
    layout->dims = (uint32_t)tensor->ndim;
    if (lanes == 1)
        return COVEY_OK;
    /* As in safetensors, values that are packed into a byte lengthen the last dimension. */
    bool packed = tensor->dtype.bits < 8 && layout->dims;
    if (!packed && layout->dims == COVEY_MAX_DIMS)
        return fail(COVEY_LIMIT, "a tensor has at most %d dimensions", COVEY_MAX_DIMS);
    uint32_t last = packed ? layout->dims - 1 : layout->dims++;
    if (packed && layout->strides[last] != lanes)
        return fail(COVEY_INVALID, "the tensor packs several values into each element, so its last "
                                   "dimension must be contiguous");
    layout->strides[last] = 1;
    if (__builtin_mul_overflow(packed ? layout->shape[last] : 1, lanes, &layout->shape[last]))
        return fail(COVEY_LIMIT, "the tensor's size overflows 64 bits");
    return COVEY_OK;
}

static covey_status layout_read(const DLTensor *tensor, covey_layout *layout)
{
    if (tensor->ndim < 0 || (tensor->ndim && !tensor->shape) || !tensor->dtype.lanes)
        return fail(COVEY_INVALID, "the tensor has no valid shape");
    if (tensor->ndim > COVEY_MAX_DIMS)
        return fail(COVEY_LIMIT, "a tensor has at most %d dimensions", COVEY_MAX_DIMS);
    *layout = (covey_layout){0};
    COVEY_TRY(dtype_read(tensor->dtype, &layout->dtype));
    COVEY_TRY(dimensions_read(tensor, layout));
    bool dense = true, moves = false;
    uint64_t next = 1;
    for (uint32_t i = layout->dims; i-- > 0; next *= (uint64_t)layout->shape[i]) {
        if (layout->shape[i] <= 1)
            layout->strides[i] = 0;
        else
            dense &= layout->strides[i] == (int64_t)next;
        moves |= layout->strides[i] != 0;
    }
    if (!dense && next && !moves)
        return fail(COVEY_INVALID, "the tensor repeats one element: make a contiguous copy");
    for (uint32_t i = 0; i < layout->dims && (dense || !next); i++)
        layout->strides[i] = 0;
    return COVEY_OK;
}

covey_status tensor_describe(const struct DLManagedTensor *managed, covey_layout *layout,
                             void **data, uint64_t *bytes)
{
    if (!managed)
        return fail(COVEY_INVALID, "the tensor is NULL");
    const DLTensor *tensor = &managed->dl_tensor;
    int place = tensor->device.device_type;
    bool on_gpu = place == kDLCUDA || place == DEVICE_CUDA_MANAGED;
    if (!on_gpu && place != kDLCPU && place != kDLCUDAHost)
        return fail(COVEY_UNAVAILABLE, "DLPack's device type %d is neither host nor CUDA memory",
                    place);
    COVEY_TRY(layout_read(tensor, layout));
    COVEY_TRY(covey_layout_bytes(layout, bytes));
    if (*bytes && !tensor->data)
        return fail(COVEY_INVALID, "the tensor has a shape, but no memory");
    *data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    covey_device device = COVEY_HOST;
    if (on_gpu && *bytes) {
        COVEY_TRY(gpu_locate(*data, *bytes, &device));
        if (device == COVEY_HOST)
            return fail(COVEY_INVALID,
                        "the tensor claims to be on a GPU, but CUDA does not know "
                        "its memory: is that freed, or unmapped by a sleeping engine?");
    }
    return COVEY_OK;
}

covey_status covey_tensor_register(covey_transport *transport, struct DLManagedTensor *managed,
                                   const covey_buffer_options *given, covey_buffer **buffer)
{
    covey_buffer_options options;
    covey_layout layout;
    void *data;
    uint64_t bytes;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(tensor_describe(managed, &layout, &data, &bytes));
    options.layout = &layout;
    return buffer_register(transport, data, bytes, &options, managed, managed->deleter, buffer);
}

covey_future *covey_tensor_deregister(covey_transport *transport, struct DLManagedTensor *tensor,
                                      covey_duration timeout)
{
    if (!transport)
        return future_ended(fail(COVEY_INVALID, "the transport is NULL"));
    transport_lock(transport);
    covey_buffer *buffer = map_remove(&transport->exportables->tensors, (uintptr_t)tensor);
    if (buffer && dependency_closed(&buffer->base.dependency))
        buffer = NULL;
    transport_unlock(transport);
    if (!buffer)
        return future_ended(fail(COVEY_NOT_FOUND, "the tensor is not registered"));
    return covey_buffer_drop(buffer, timeout);
}
