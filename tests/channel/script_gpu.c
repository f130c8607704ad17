/* Scripts on a GPU. */
#include "rdma/gpu/driver.h"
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

int script_most_blocks(void)
{
    return 2;
}

/* The block has an odd shape, and a last warp that is not full. */
void script_launch(covey_device_channel *channel, script *lines)
{
    static void *module, *kernel, *streams[2];
    static size_t launches;
    void *arguments[] = {&channel, &lines};
    assert_ok(covey_cuda_context_push(COVEY_GPU(0)));
    if (!module) {
        assert_ok(DRIVER(cuModuleLoadData, &module, script_image));
        assert_ok(DRIVER(cuModuleGetFunction, &kernel, module, "script_kernel"));
        for (size_t i = 0; i < 2; i++)
            assert_ok(covey_cuda_stream_create(COVEY_GPU(0), &streams[i]));
    }
    void *stream = streams[launches++ % 2];
    assert_ok(DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 7, 5, 2, 0, stream, arguments, NULL));
    assert_ok(covey_cuda_context_pop());
}
