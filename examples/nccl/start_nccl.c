/* Starts NCCL over a mesh, and sums on its GPUs. `nccl 8` uses eight GPUs of each host. */
#include "sum.pb-c.h"

#include <covey/covey.h>
#include <covey/cuda.h>
#include <covey/group.h>
#include <inttypes.h>
#include <nccl.h>
#include <stdio.h>

typedef struct {
    covey_group *group;
} Rank;

static covey_status nccl_check(ncclResult_t result)
{
    return result ? covey_fail(COVEY_FAILED, "NCCL: %s", ncclGetErrorString(result)) : COVEY_OK;
}

/* After an error the controller ends the job, which frees what the rank holds. */
static covey_status on_sum(covey_ctx *ctx, Rank *self, const Sum *unit)
{
    ncclUniqueId id;
    ncclComm_t comm;
    int rank = (int)covey_rank(ctx);
    COVEY_TRY(covey_cuda_context_push(COVEY_GPU(0))); /* the proc sees only its own GPU */
    COVEY_TRY(covey_finish(covey_group_join(ctx, NULL, &self->group)));
    if (rank == 0)
        COVEY_TRY(nccl_check(ncclGetUniqueId(&id)));
    COVEY_TRY(covey_finish(covey_group_broadcast(self->group, &id, sizeof id, 0, NULL)));
    COVEY_TRY(covey_finish(covey_group_close(self->group)));
    COVEY_TRY(nccl_check(ncclCommInitRank(&comm, (int)covey_rank_count(ctx), id, rank)));

    void *data;
    Sum sum = SUM__INIT;
    sum.value = unit->value * (covey_rank(ctx) + 1);
    COVEY_TRY(covey_cuda_alloc(COVEY_GPU(0), sizeof sum.value, &data));
    COVEY_TRY(covey_cuda_copy(data, &sum.value, sizeof sum.value));
    COVEY_TRY(nccl_check(ncclAllReduce(data, data, 1, ncclUint64, ncclSum, comm, NULL)));
    COVEY_TRY(covey_cuda_copy(&sum.value, data, sizeof sum.value)); /* follows the default stream */
    COVEY_TRY(nccl_check(ncclCommDestroy(comm)));
    COVEY_TRY(covey_cuda_free(data));
    COVEY_TRY(covey_cuda_context_pop());
    return covey_reply(ctx, &sum.base);
}

COVEY_ACTOR(summer, Rank, COVEY_ON(Sum, sum, on_sum), COVEY_DEDICATED);

static bool has_no_gpu;

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    has_no_gpu = covey_mesh_size(covey_hosts(ctx)) == 1 &&
                 covey_cuda_device_count(&(int32_t){0}) == COVEY_UNAVAILABLE;
    if (has_no_gpu) {
        printf("skipped: %s\n", covey_error());
        return COVEY_OK;
    }
    char per_host[32];
    (void)snprintf(per_host, sizeof per_host, "gpus=%s", argc > 1 ? argv[1] : "1");
    covey_procs *procs;
    covey_mesh *ranks;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), per_host,
                                COVEY_OPTIONS(covey_procs_options, .gpus = 1), &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &summer, NULL, &ranks));

    Sum unit = SUM__INIT;
    unit.value = 100;
    COVEY_AUTO covey_future *sums =
        covey_future_fail_fast(covey_mesh_call(ctx, ranks, &unit.base, COVEY_SECONDS(100)));
    COVEY_TRY(covey_wait(sums));
    size_t count = covey_mesh_size(ranks);
    for (size_t rank = 0; rank < count; rank++) {
        uint64_t sum = COVEY_REPLY(sums, rank, Sum, sum)->value;
        printf("rank %zu of %zu: %" PRIu64 "\n", rank, count, sum);
        if (sum != unit.value * count * (count + 1) / 2)
            return covey_fail(COVEY_CORRUPT, "rank %zu has the wrong sum", rank);
    }
    return COVEY_OK;
}

int main(int argc, char **argv)
{
    int status = covey_main(argc, argv, drive, COVEY_TYPES(&summer));
    return has_no_gpu ? 77 : status; /* 77 skips a test */
}
