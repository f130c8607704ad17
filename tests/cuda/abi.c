/* Holds rdma/gpu/driver_api.h against the toolkit's header. */
#include "rdma/gpu/driver_api.h"

#include <assert.h>
#include <criterion/criterion.h>
#include <cuda.h>

#if CUDA_VERSION < 12030
#define CU_MEM_HANDLE_TYPE_FABRIC DRIVER_VMM_FABRIC /* which that toolkit does not know yet */
#endif

#define SAME_VALUE(name, value, theirs) static_assert((int)(theirs) == (value), #name);
DRIVER_CONSTANTS(SAME_VALUE)

#define SAME_PLACE(ours, field, theirs, their_field)                                               \
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field), #field)

static_assert(sizeof(driver_ipc_handle) == sizeof(CUipcMemHandle), "IPC handle");
static_assert(sizeof(driver_access) == sizeof(CUmemAccessDesc), "access");
static_assert(sizeof(driver_location) == sizeof(CUmemLocation), "location");
static_assert(sizeof(driver_chunk_properties) == sizeof(CUmemAllocationProp), "properties");
SAME_PLACE(driver_location, id, CUmemLocation, id);
SAME_PLACE(driver_access, location_id, CUmemAccessDesc, location.id);
SAME_PLACE(driver_access, flags, CUmemAccessDesc, flags);
SAME_PLACE(driver_chunk_properties, handle_types, CUmemAllocationProp, requestedHandleTypes);
SAME_PLACE(driver_chunk_properties, location_id, CUmemAllocationProp, location.id);
SAME_PLACE(driver_chunk_properties, rdma_capable, CUmemAllocationProp,
           allocFlags.gpuDirectRDMACapable);

#define TEXT_OF(symbol) #symbol

/* The header turns each name into its current version's. */
Test(abi, each_call_is_the_version_that_the_toolkit_uses)
{
#define BOTH_NAMES(name, suffix, ...) {#name #suffix, TEXT_OF(name)},
    const char *const names[][2] = {DRIVER_CALLS(BOTH_NAMES)};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        cr_expect_str_eq(names[i][0], names[i][1]);
}
