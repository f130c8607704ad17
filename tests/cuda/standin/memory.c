/* A GPU address is never accessible; its bytes are in a memfd, mapped SPACE further on. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SPACE ((size_t)16 << 30)
#define GRAIN ((size_t)2 << 20)

typedef enum {
    PLAIN = 1,
    IMPORTED = 2,
    RESERVED = 4,
    MAPPED = 8,
    PINNED = 16,
    ANY_MEMORY = PLAIN | IMPORTED | MAPPED | PINNED,
    ANY_SPACE = PLAIN | IMPORTED | RESERVED,
} range_kind;

/* What is behind a CUmemGenericAllocationHandle, or plain memory. */
typedef struct {
    int fd, gpu, references;
    CUmemAllocationHandleType handle_types;
} backing;

typedef struct range {
    struct range *next; /* by address */
    range_kind kind;
    char *base;
    size_t bytes;
    uint64_t id;
    backing *memory;
    bool managed;            /* only in name: the CPU still cannot touch it */
    bool open_to[GPU_COUNT]; /* of an IMPORTED or MAPPED range */
} range;

typedef struct {
    pid_t pid;
    int fd, gpu;
    size_t bytes;
} ipc_name;

static char *space;
static range *ranges;

void *as_pointer(CUdeviceptr address)
{
    void *pointer;
    memcpy(&pointer, &address, sizeof pointer);
    return pointer;
}

static size_t rounded(size_t bytes)
{
    return (bytes + GRAIN - 1) / GRAIN * GRAIN;
}

static range *overlapping(const void *address, size_t bytes, range_kind kinds)
{
    const char *start = address;
    for (range *each = ranges; each && each->base < start + bytes; each = each->next)
        if (each->kind & kinds && each->base + each->bytes > start)
            return each;
    return NULL;
}

static range *starting_at(const void *address, range_kind kinds)
{
    range *found = overlapping(address, 1, kinds);
    return found && found->base == address ? found : NULL;
}

bool is_on_gpu(const void *address)
{
    return space && (uintptr_t)address - (uintptr_t)space < SPACE;
}

bool is_pinned(const void *address)
{
    return overlapping(address, 1, PINNED);
}

/* The driver takes a copy of plain memory through the host if it must, but not one of VMM memory.
 */
static bool is_open_to(int gpu, const range *found, bool kernel)
{
    if (found->kind != MAPPED && !kernel)
        return true;
    if (found->kind != PLAIN)
        return found->open_to[gpu];
    return found->managed || found->memory->gpu == gpu || has_peer_access(gpu, found->memory->gpu);
}

bool may_touch(int gpu, const void *address, size_t bytes, bool kernel)
{
    const char *next = address, *end = next + bytes;
    if (!is_on_gpu(address))
        return !kernel || (is_pinned(address) && is_pinned(end - 1));
    for (const range *found; next < end; next = found->base + rounded(found->bytes))
        if (!(found = overlapping(next, 1, ANY_MEMORY)) || !is_open_to(gpu, found, kernel))
            return false;
    return true;
}

void *bytes_behind(const void *address)
{
    return (char *)address + (is_on_gpu(address) ? SPACE : 0);
}

static void *checked(void *memory)
{
    if (!memory || memory == MAP_FAILED)
        abort();
    return memory;
}

static void *map_nothing(void *address, size_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return checked(mmap(address, bytes, PROT_NONE, flags, -1, 0));
}

/* The lowest free addresses, so that they are reused as soon as can be. */
static char *find_space(size_t bytes)
{
    if (!space) {
        char *area = map_nothing(NULL, 2 * SPACE + GRAIN);
        space = area + -(uintptr_t)area % GRAIN;
    }
    char *base = space;
    for (const range *taken; bytes < SPACE && (taken = overlapping(base, bytes, ANY_SPACE));)
        base = taken->base + rounded(taken->bytes) + GRAIN;
    return bytes < SPACE && base + bytes <= space + SPACE ? base : NULL;
}

static backing *backing_create(int fd, int gpu, CUmemAllocationHandleType handle_types)
{
    backing *memory = checked(malloc(sizeof *memory));
    *memory = (backing){fd, gpu, 1, handle_types};
    return memory;
}

/* The file's position says which GPU holds it, to any process that gets the descriptor. */
static int memfd_of(size_t bytes, int gpu)
{
    int fd = memfd_create("gpu-memory", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)rounded(bytes)) != 0 || lseek(fd, gpu, SEEK_SET) != gpu)
        abort();
    return fd;
}

static void backing_release(backing *memory)
{
    if (memory && --memory->references == 0) {
        close(memory->fd);
        free(memory);
    }
}

/* Takes over a reference to `memory`. */
static CUresult range_add(range_kind kind, void *base, size_t bytes, backing *memory)
{
    static uint64_t last_id;
    if (memory)
        checked(mmap((char *)base + SPACE, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                     memory->fd, 0));
    range **link = &ranges;
    while (*link && (*link)->base < (char *)base)
        link = &(*link)->next;
    range *fresh = checked(malloc(sizeof *fresh));
    *fresh = (range){*link, kind, base, bytes, ++last_id, memory, false, {false}};
    *link = fresh;
    return CUDA_SUCCESS;
}

static CUresult range_remove(const void *base, range_kind kind)
{
    finish_all_work();
    range *old = starting_at(base, kind), **link = &ranges;
    REQUIRE(old, INVALID_VALUE);
    while (*link != old)
        link = &(*link)->next;
    *link = old->next;
    if (old->memory)
        map_nothing(old->base + SPACE, old->bytes);
    backing_release(old->memory);
    free(old);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev)
{
    *bytes = SPACE;
    return CUDA_SUCCESS;
}

/* Counts imported and pinned memory too, so that a leak of either shows. */
CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    IN_CONTEXT;
    *free = *total = SPACE;
    for (const range *each = ranges; each; each = each->next)
        *free -= each->bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
    IN_CONTEXT;
    REQUIRE(bytesize, INVALID_VALUE);
    char *base = find_space(bytesize);
    REQUIRE(base, OUT_OF_MEMORY);
    *dptr = (uintptr_t)base;
    int gpu = current_gpu();
    range_add(PLAIN, base, bytesize, backing_create(memfd_of(bytesize, gpu), gpu, 0));
    base[SPACE] = base[SPACE + bytesize - 1] = 'x'; /* new memory is not zero */
    return CUDA_SUCCESS;
}

CUresult cuMemAllocManaged(CUdeviceptr *dptr, size_t bytesize, unsigned flags)
{
    CUresult result = cuMemAlloc(dptr, bytesize);
    LOCKED;
    if (result == CUDA_SUCCESS)
        starting_at(as_pointer(*dptr), PLAIN)->managed = true;
    return result;
}

CUresult cuMemFree(CUdeviceptr dptr)
{
    IN_CONTEXT;
    return range_remove(as_pointer(dptr), PLAIN);
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    IN_CONTEXT;
    REQUIRE(posix_memalign(pp, 4096, bytesize) == 0, OUT_OF_MEMORY);
    return range_add(PINNED, *pp, bytesize, NULL);
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags)
{
    IN_CONTEXT;
    REQUIRE(!overlapping(p, bytesize, PINNED), HOST_MEMORY_ALREADY_REGISTERED);
    return range_add(PINNED, p, bytesize, NULL);
}

CUresult cuMemHostUnregister(void *p)
{
    IN_CONTEXT;
    return range_remove(p, PINNED);
}

CUresult cuMemFreeHost(void *p)
{
    CUresult result = cuMemHostUnregister(p);
    if (result == CUDA_SUCCESS)
        free(p);
    return result;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags)
{
    IN_CONTEXT;
    REQUIRE(is_pinned(p), INVALID_VALUE);
    *pdptr = (uintptr_t)p;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    IN_CONTEXT;
    const range *found = overlapping(as_pointer(dptr), 1, ANY_MEMORY);
    REQUIRE(found, NOT_FOUND);
    *pbase = (uintptr_t)found->base;
    *psize = found->bytes;
    return CUDA_SUCCESS;
}

static void describe(const range *found, CUpointer_attribute attribute, void *value)
{
    const range *whole = overlapping(found->base, 1, RESERVED) ?: found;
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)value = found->memory ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    else if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
        *(unsigned *)value = found->kind == PLAIN;
    else if (attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED)
        *(unsigned *)value = found->managed;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = found->memory ? found->memory->gpu : 0;
    else if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID)
        *(uint64_t *)value = found->id;
    else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
        *(void **)value = whole->base;
    else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
        *(size_t *)value = whole->bytes;
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr)
{
    LOCKED;
    REQUIRE(is_initialised(), NOT_INITIALIZED);
    const range *found = overlapping(as_pointer(ptr), 1, ANY_MEMORY);
    for (unsigned i = 0; found && i < numAttributes; i++) {
        if (attributes[i] != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
            describe(found, attributes[i], data[i]);
            continue;
        }
        REQUIRE(current_gpu() >= 0, INVALID_CONTEXT);
        *(CUdeviceptr *)data[i] = may_touch(current_gpu(), as_pointer(ptr), 1, true) ? ptr : 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    IN_CONTEXT;
    REQUIRE(!overlapping(as_pointer(ptr), 1, MAPPED), NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType handleType, unsigned long long flags)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* ---- IPC ---- */

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    IN_CONTEXT;
    const range *found = overlapping(as_pointer(dptr), 1, PLAIN);
    REQUIRE(found, INVALID_VALUE);
    ipc_name name = {getpid(), found->memory->fd, found->memory->gpu, found->bytes};
    memset(pHandle, 0, sizeof *pHandle);
    memcpy(pHandle, &name, sizeof name);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned Flags)
{
    IN_CONTEXT;
    ipc_name name;
    memcpy(&name, &handle, sizeof name);
    REQUIRE(name.pid != getpid(), INVALID_CONTEXT);
    REQUIRE(name.gpu == current_gpu() || are_peers(current_gpu(), name.gpu),
            PEER_ACCESS_UNSUPPORTED);
    char path[64], *base = find_space(name.bytes);
    REQUIRE(base, OUT_OF_MEMORY);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", name.pid, name.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    REQUIRE(fd >= 0, INVALID_HANDLE);
    *pdptr = (uintptr_t)base;
    range_add(IMPORTED, base, name.bytes, backing_create(fd, name.gpu, 0));
    starting_at(base, IMPORTED)->open_to[current_gpu()] = true;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr)
{
    IN_CONTEXT;
    return range_remove(as_pointer(dptr), IMPORTED);
}

/* ---- Virtual memory management ---- */

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option)
{
    *granularity = GRAIN;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags)
{
    REQUIRE(size && size % GRAIN == 0 && prop->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            INVALID_VALUE);
    *handle = (uintptr_t)backing_create(memfd_of(size, prop->location.id), prop->location.id,
                                        prop->requestedHandleTypes);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    LOCKED;
    backing_release(as_pointer(handle));
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    LOCKED;
    REQUIRE(size && size % GRAIN == 0, INVALID_VALUE);
    char *base = find_space(size);
    REQUIRE(base, OUT_OF_MEMORY);
    *ptr = (uintptr_t)base;
    return range_add(RESERVED, base, size, NULL);
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    LOCKED;
    REQUIRE(!overlapping(as_pointer(ptr), size, MAPPED), INVALID_VALUE);
    return range_remove(as_pointer(ptr), RESERVED);
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    LOCKED;
    backing *memory = as_pointer(handle);
    struct stat about;
    REQUIRE(fstat(memory->fd, &about) == 0 && (size_t)about.st_size == size && !offset &&
                overlapping(as_pointer(ptr + size - 1), 1, RESERVED) &&
                !overlapping(as_pointer(ptr), size, MAPPED),
            INVALID_VALUE);
    memory->references++;
    return range_add(MAPPED, as_pointer(ptr), size, memory);
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    LOCKED;
    return range_remove(as_pointer(ptr), MAPPED);
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    LOCKED;
    REQUIRE(count == 1 && desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, INVALID_VALUE);
    int gpu = desc->location.id;
    for (char *next = as_pointer(ptr), *end = next + size; next < end;) {
        range *chunk = starting_at(next, MAPPED);
        REQUIRE(chunk && next + chunk->bytes <= end, INVALID_VALUE);
        REQUIRE(gpu == chunk->memory->gpu || are_peers(gpu, chunk->memory->gpu), INVALID_DEVICE);
        chunk->open_to[gpu] = true;
        next += chunk->bytes;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr ptr)
{
    LOCKED;
    const range *chunk = overlapping(as_pointer(ptr), 1, MAPPED);
    REQUIRE(chunk && location->type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    *flags = chunk->open_to[location->id] ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                CUmemGenericAllocationHandle handle)
{
    const backing *memory = as_pointer(handle);
    *prop = (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .requestedHandleTypes = memory->handle_types,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, memory->gpu}};
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr)
{
    LOCKED;
    const range *found = overlapping(addr, 1, MAPPED);
    REQUIRE(found, INVALID_VALUE);
    found->memory->references++;
    *handle = (uintptr_t)found->memory;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags)
{
    const backing *memory = as_pointer(handle);
    REQUIRE(memory->handle_types & handleType, INVALID_VALUE);
    *(int *)shareableHandle = dup(memory->fd);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    IN_CONTEXT;
    int fd = fcntl((int)(uintptr_t)osHandle, F_DUPFD_CLOEXEC, 0);
    REQUIRE(fd >= 0, INVALID_VALUE);
    *handle = (uintptr_t)backing_create(fd, (int)lseek(fd, 0, SEEK_CUR), 0);
    return CUDA_SUCCESS;
}
