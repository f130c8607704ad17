/* Scripts on a GPU. */
#include "rdma/cuda/driver.h"
#include "tests/channel/script.h"
#include "tests/support/support.h"

#include <covey/cuda.h>

extern const unsigned long long script_image[];

const char *script_obstacle(void)
{
    int32_t count;
    if (covey_cuda_device_count(&count) != COVEY_OK)
        return test_format("no GPU: %s", covey_error());
    return count ? NULL : "no GPU";
}

/* The block has an odd shape, and a last warp that is not full. */
void script_launch(covey_device_channel *channel, script *lines)
{
    static void *module, *kernel;
    void *arguments[] = {&channel, &lines};
    assert_ok(covey_cuda_context_push(COVEY_GPU(0)));
    if (!module) {
        assert_ok(DRIVER(cuModuleLoadData, &module, script_image));
        assert_ok(DRIVER(cuModuleGetFunction, &kernel, module, "script_kernel"));
    }
    assert_ok(DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 7, 5, 2, 0, NULL, arguments, NULL));
    assert_ok(covey_cuda_context_pop());
}
