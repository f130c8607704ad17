/* The headers that covey-sys binds: all but those for CUDA kernels. */
#include <covey/async.h>
#include <covey/backend.h>
#include <covey/channel.h>
#include <covey/covey.h>
#include <covey/cuda.h>
#include <covey/group.h>
#include <covey/plan.h>
#include <covey/tensors.h>
#include <covey/transport.pb-c.h>
#include <covey/weights.h>
