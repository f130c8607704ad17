#include "tests/channel/script_run.cuh"

extern "C" __global__ void script_kernel(covey_device_channel *channel, script *lines)
{
    script_run(channel, lines);
}
