#include "base/status.h"

#include <covey/layout.h>
#include <inttypes.h>

static const struct {
    const char *name;
    uint32_t bits;
} dtypes[] = {
#define DTYPE(name, bits) [COVEY_##name] = {#name, bits}
    DTYPE(U8, 8),      DTYPE(I8, 8),          DTYPE(U16, 16),        DTYPE(I16, 16),
    DTYPE(U32, 32),    DTYPE(I32, 32),        DTYPE(U64, 64),        DTYPE(I64, 64),
    DTYPE(BOOL, 8),    DTYPE(F16, 16),        DTYPE(BF16, 16),       DTYPE(F32, 32),
    DTYPE(F64, 64),    DTYPE(C64, 64),        DTYPE(F8_E4M3, 8),     DTYPE(F8_E5M2, 8),
    DTYPE(F8_E8M0, 8), DTYPE(F8_E4M3FNUZ, 8), DTYPE(F8_E5M2FNUZ, 8), DTYPE(F6_E2M3, 6),
    DTYPE(F6_E3M2, 6), DTYPE(F4, 4),
#undef DTYPE
};

static bool dtype_known(covey_dtype dtype)
{
    return dtype >= 0 && (size_t)dtype < sizeof dtypes / sizeof *dtypes;
}

const char *covey_dtype_name(covey_dtype dtype)
{
    return dtype_known(dtype) ? dtypes[dtype].name : NULL;
}

uint32_t covey_dtype_bits(covey_dtype dtype)
{
    return dtype_known(dtype) ? dtypes[dtype].bits : 0;
}

/* The elements from the first to the last, or false if they are too many to count. */
static bool layout_extent(const covey_layout *layout, bool strided, uint64_t *elements)
{
    *elements = 1;
    for (uint32_t i = 0; i < layout->dims; i++) {
        uint64_t length = (uint64_t)layout->shape[i], reach;
        if (strided ? __builtin_mul_overflow(length - 1, (uint64_t)layout->strides[i], &reach) ||
                          __builtin_add_overflow(*elements, reach, elements)
                    : __builtin_mul_overflow(*elements, length, elements))
            return false;
    }
    return true;
}

covey_status covey_layout_bytes(const covey_layout *layout, uint64_t *bytes)
{
    if (!layout || !bytes)
        return fail(COVEY_INVALID, "the layout or the place for its size is NULL");
    if (!dtype_known(layout->dtype))
        return fail(COVEY_INVALID, "there is no dtype %" PRId32, layout->dtype);
    if (layout->dims > COVEY_MAX_DIMS)
        return fail(COVEY_LIMIT, "a tensor has at most %d dimensions, not %" PRIu32, COVEY_MAX_DIMS,
                    layout->dims);
    bool strided = false, empty = false;
    for (uint32_t i = 0; i < layout->dims; i++) {
        if (layout->shape[i] < 0)
            return fail(COVEY_INVALID, "dimension %" PRIu32 " has the negative length %" PRId64, i,
                        layout->shape[i]);
        if (layout->strides[i] < 0)
            return fail(COVEY_INVALID,
                        "dimension %" PRIu32 " has a negative stride: make a contiguous copy", i);
        strided |= layout->strides[i] != 0;
        empty |= layout->shape[i] == 0;
    }
    uint64_t elements = 0, bits = 0;
    if (!empty && (!layout_extent(layout, strided, &elements) ||
                   __builtin_mul_overflow(elements, dtypes[layout->dtype].bits, &bits)))
        return fail(COVEY_LIMIT, "the tensor's size overflows 64 bits");
    if (bits % 8)
        return fail(COVEY_INVALID, "%" PRIu64 " elements of %s do not fill whole bytes", elements,
                    dtypes[layout->dtype].name);
    *bytes = bits / 8;
    return COVEY_OK;
}
