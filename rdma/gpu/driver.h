/*
 * The CUDA driver, loaded on first use, and each GPU's primary context.
 *
 * The driver belongs to the process, so this state does too. A context is retained for good: it
 * takes half a second to start, and releasing the last reference would free the program's memory.
 */
#pragma once

#include "base/status.h"
#include "rdma/gpu/driver_api.h"

#include <covey/layout.h>

#define DRIVER_MAX_DEVICES 64

#define DRIVER_FIELD(name, suffix, ...) int (*(name))(__VA_ARGS__);
typedef struct {
    DRIVER_CALLS(DRIVER_FIELD)
} driver_calls;

/* Filled in once driver_start() has succeeded, or driver_is_loaded() has said yes. */
extern driver_calls driver;

/* Loads and initialises the driver, without a context. */
covey_status driver_start(void);

/* Whether anybody in the process has loaded the driver. It may not be initialised. */
bool driver_is_loaded(void);

/* Starts the driver and checks `device`. `handle` is its CUdevice. */
covey_status driver_device(covey_device device, int *handle);

/* How many GPUs the process sees, once the driver has started. */
int driver_device_count(void);

/* 0 where the driver does not know the attribute. */
int driver_attribute(int handle, int attribute);

covey_status driver_context(covey_device device, void **context);

/* The status for a CUresult; on failure the message names `call`. */
covey_status driver_failure(int result, const char *call);

static inline covey_status driver_check(int result, const char *call)
{
    return LIKELY(!result) ? COVEY_OK : status_never_ok(driver_failure(result, call));
}

#define DRIVER(call, ...) driver_check(driver.call(__VA_ARGS__), #call)

/*
 * Covey's calls to the driver run in a scope, which makes a context current and puts the thread in
 * the relaxed capture mode. In the usual mode, an event query, an allocation or a free on any
 * thread fails while the program captures a CUDA graph, and invalidates that capture too.
 */
typedef struct {
    covey_status status;
    int capture_mode; /* the thread's own, to be restored */
} driver_scope;

driver_scope driver_enter(covey_device device);
driver_scope driver_enter_context(void *context);
void driver_leave(const driver_scope *scope);

/* Stays in the scope until the end of the block, or returns the failure to enter it. */
#define ENTER_SCOPE(scope)                                                                         \
    __attribute__((cleanup(driver_leave))) const driver_scope entered = (scope);                   \
    if (entered.status != COVEY_OK)                                                                \
    return entered.status

#define ENTER_DEVICE(device) ENTER_SCOPE(driver_enter(device))
