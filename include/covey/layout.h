/* What a tensor's bytes mean, and where they live. */
#ifndef COVEY_LAYOUT_H
#define COVEY_LAYOUT_H

#include <covey/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/** COVEY_HOST, or COVEY_GPU() of this process's CUDA ordinal. Never a bare ordinal: 0 is host. */
typedef int32_t covey_device;

#define COVEY_HOST 0
#define COVEY_GPU(ordinal) ((ordinal) + 1)

/** The element types of safetensors. The numbers travel on the wire and never change. */
typedef int32_t covey_dtype;

enum {
    COVEY_U8 = 0,
    COVEY_I8 = 1,
    COVEY_U16 = 2,
    COVEY_I16 = 3,
    COVEY_U32 = 4,
    COVEY_I32 = 5,
    COVEY_U64 = 6,
    COVEY_I64 = 7,
    COVEY_BOOL = 8,
    COVEY_F16 = 9,
    COVEY_BF16 = 10,
    COVEY_F32 = 11,
    COVEY_F64 = 12,
    COVEY_C64 = 13,
    COVEY_F8_E4M3 = 14,
    COVEY_F8_E5M2 = 15,
    COVEY_F8_E8M0 = 16,
    COVEY_F8_E4M3FNUZ = 17,
    COVEY_F8_E5M2FNUZ = 18,
    COVEY_F6_E2M3 = 19,
    COVEY_F6_E3M2 = 20,
    COVEY_F4 = 21,
};

#define COVEY_MAX_DIMS 8

/** A plain value. No dimensions make a scalar; all-zero strides mean dense and row-major. */
typedef struct covey_layout {
    covey_dtype dtype;
    uint32_t dims;
    int64_t shape[COVEY_MAX_DIMS];
    int64_t strides[COVEY_MAX_DIMS]; /**< In elements. */
} covey_layout;

/** The name that safetensors uses, such as "BF16", or NULL. Static text; any thread. */
COVEY_API const char *covey_dtype_name(covey_dtype dtype);

/** The size of an element in bits, or 0 for an unknown type. Any thread. */
COVEY_API uint32_t covey_dtype_bits(covey_dtype dtype);

/** Checks the layout, and gives the bytes from its first element to past its last. Any thread. */
COVEY_API covey_status covey_layout_bytes(const covey_layout *layout, uint64_t *bytes);

#ifdef __cplusplus
}
#endif
#endif
