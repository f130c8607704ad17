#include "rdma/gpu/driver.h"

#include "base/library.h"

#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

driver_calls driver;

static struct {
    pthread_mutex_t lock;
    _Atomic bool started; /* the store publishes `device_count` */
    _Atomic bool forked;
    _Atomic driver_word loads_seen; /* the linker's count of loads at the last search in vain */
    int device_count;
    void *_Atomic contexts[DRIVER_MAX_DEVICES];
} state = {.lock = PTHREAD_MUTEX_INITIALIZER};

#define DRIVER_CALL(name, suffix, ...) {#name #suffix, NULL, &driver.name},
static const library_call calls[] = {DRIVER_CALLS(DRIVER_CALL)};

static lazy_library libcuda = {
    .soname = "libcuda.so.1",
    .need = "GPU memory needs the NVIDIA driver, version 515 (CUDA 11.7) or later",
    .calls = calls,
    .call_count = sizeof calls / sizeof *calls,
};

typedef struct {
    driver_word loads;
    bool found;
} library_search;

static int search_library(struct dl_phdr_info *info, size_t size, void *arg)
{
    (void)size;
    library_search *search = arg;
    search->loads = info->dlpi_adds;
    if (search->loads == atomic_load(&state.loads_seen))
        return 1;
    search->found = strstr(info->dlpi_name, "libcuda.so") != NULL;
    return search->found;
}

/* dlopen(RTLD_NOLOAD) alone would search the file system at every registration. */
bool driver_is_loaded(void)
{
    if (atomic_load(&state.forked))
        return false;
    if (atomic_load(&libcuda.loaded))
        return true;
    library_search search = {0};
    dl_iterate_phdr(search_library, &search);
    search.found = search.found && library_load(&libcuda) == COVEY_OK;
    if (!search.found)
        atomic_store(&state.loads_seen, search.loads);
    return search.found;
}

static void note_fork(void)
{
    atomic_store(&state.forked, true);
    atomic_store(&state.started, false);
}

/* With the lock held. */
static covey_status start(void)
{
    if (atomic_load(&state.started))
        return COVEY_OK;
    COVEY_TRY(library_load(&libcuda));
    if (DRIVER(cuInit, 0) != COVEY_OK || DRIVER(cuDeviceGetCount, &state.device_count) != COVEY_OK)
        return fail(COVEY_UNAVAILABLE,
                    "no GPU can be used (see nvidia-smi and CUDA_VISIBLE_DEVICES; nor can a "
                    "process that was forked after CUDA started use one): %s",
                    covey_error());
    if (state.device_count > DRIVER_MAX_DEVICES)
        state.device_count = DRIVER_MAX_DEVICES;
    int error = pthread_atfork(NULL, NULL, note_fork);
    if (error)
        return fail_errno(error, "cannot watch for fork");
    atomic_store(&state.started, true);
    return COVEY_OK;
}

covey_status driver_start(void)
{
    if (LIKELY(atomic_load(&state.started)))
        return COVEY_OK;
    if (!WITH_CUDA)
        return fail(COVEY_UNAVAILABLE, "this Covey was built without CUDA, so it cannot use GPU "
                                       "memory: install the CUDA Toolkit and build it again with "
                                       "-Dcuda=enabled");
    if (atomic_load(&state.forked))
        return fail(COVEY_UNAVAILABLE, "CUDA does not survive fork, and this process was forked "
                                       "after CUDA started: start it with exec or spawn");
    pthread_mutex_lock(&state.lock);
    covey_status status = start();
    pthread_mutex_unlock(&state.lock);
    return status;
}

covey_status driver_device(covey_device device, int *handle)
{
    COVEY_TRY(driver_start());
    if (device < COVEY_GPU(0))
        return fail(COVEY_INVALID, "device %d is no GPU: name one with COVEY_GPU(ordinal)", device);
    if (device - COVEY_GPU(0) >= state.device_count)
        return fail(COVEY_UNAVAILABLE,
                    "there is no GPU %d: this process sees %d (see CUDA_VISIBLE_DEVICES)",
                    device - COVEY_GPU(0), state.device_count);
    return DRIVER(cuDeviceGet, handle, device - COVEY_GPU(0));
}

int driver_device_count(void)
{
    return state.device_count;
}

int driver_attribute(int handle, int attribute)
{
    int value = 0;
    return driver.cuDeviceGetAttribute(&value, attribute, handle) ? 0 : value;
}

covey_status driver_context(covey_device device, void **context)
{
    COVEY_TRY(driver_start());
    if (device >= COVEY_GPU(0) && device < COVEY_GPU(DRIVER_MAX_DEVICES) &&
        (*context = atomic_load(&state.contexts[device - COVEY_GPU(0)])))
        return COVEY_OK;
    int handle;
    COVEY_TRY(driver_device(device, &handle));
    /* Threads that race here get the same context. */
    COVEY_TRY(DRIVER(cuDevicePrimaryCtxRetain, context, handle));
    atomic_store(&state.contexts[device - COVEY_GPU(0)], *context);
    return COVEY_OK;
}

driver_scope driver_enter_context(void *context)
{
    driver_scope scope = {DRIVER(cuCtxPushCurrent, context), DRIVER_CAPTURE_RELAXED};
    if (scope.status == COVEY_OK)
        (void)driver.cuThreadExchangeStreamCaptureMode(&scope.capture_mode);
    return scope;
}

driver_scope driver_enter(covey_device device)
{
    void *context;
    covey_status status = driver_context(device, &context);
    return status == COVEY_OK ? driver_enter_context(context) : (driver_scope){.status = status};
}

/* These calls fail only while the process exits. */
void driver_leave(const driver_scope *scope)
{
    if (scope->status != COVEY_OK)
        return;
    (void)driver.cuThreadExchangeStreamCaptureMode(&(int){scope->capture_mode});
    (void)driver.cuCtxPopCurrent(&(void *){NULL});
}

static covey_status status_of(int result)
{
    switch (result) {
    case DRIVER_INVALID_VALUE:
    case DRIVER_INVALID_CONTEXT:
    case DRIVER_INVALID_HANDLE:
    case DRIVER_ALREADY_REGISTERED:
        return COVEY_INVALID;
    case DRIVER_OUT_OF_MEMORY:
        return COVEY_NO_MEMORY;
    case DRIVER_NOT_READY:
        return COVEY_PENDING;
    case DRIVER_NOT_INITIALIZED:
    case DRIVER_NO_DEVICE:
    case DRIVER_NO_PEER_ACCESS:
    case DRIVER_NOT_SUPPORTED:
        return COVEY_UNAVAILABLE;
    default:
        return COVEY_IO;
    }
}

covey_status driver_failure(int result, const char *call)
{
    const char *name = NULL, *text = NULL;
    if (driver.cuGetErrorName(result, &name) || driver.cuGetErrorString(result, &text))
        return fail(status_of(result), "%s: CUDA error %d", call, result);
    return covey_fail(status_of(result), "%s: %s (%s)", call, text, name);
}
