#include "rdma/tensors/sweep.h"

#include "base/status.h"
#include "rdma/gpu/memory.h"
#include "rdma/tensors/sweep_host.h"
#include "rdma/tensors/sweep_state.h"
#include "rdma/tensors/sweep_threads.h"
#include "rdma/tensors/sweep_walk.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define LEAST_LOG_BYTES ((uint64_t)64 << 10)

/* A smaller sweep's values may fit in the cache, where their next reader wants them. */
#define STREAMED_SWEEP_BYTES ((uint64_t)16 << 20)

covey_status sweep_create(sweep **made)
{
    sweep *pass = calloc(1, sizeof *pass);
    if (!pass)
        return fail_no_memory();
    *made = pass;
    return COVEY_OK;
}

static bool part_is_pinned(const sweep_part *part)
{
    return part->device != COVEY_HOST && part->recorded_room;
}

void sweep_destroy(sweep *pass)
{
    if (!pass)
        return;
    for (size_t i = 0; i < pass->parts.count; i++) {
        sweep_part *part = &pass->parts.items[i];
        gpu_sweep_destroy(part->on_gpu);
        if (part_is_pinned(part))
            gpu_pinned_free(part->device, part->memory);
        else
            free(part->memory);
        free(part->owners);
        free(part->walks.items);
    }
    free(pass->parts.items);
    free(pass->items.items);
    free(pass->shapes.items);
    free(pass->digests);
    free(pass);
}

/* ---- Adding ---- */

static covey_status part_find(sweep *pass, covey_device device, uint32_t *index)
{
    for (*index = 0; *index < pass->parts.count; ++*index)
        if (pass->parts.items[*index].device == device)
            return COVEY_OK;
    return ARRAY_ADD(&pass->parts, (sweep_part){.device = device});
}

static covey_status shape_keep(sweep *pass, const box *area, uint32_t dims)
{
    COVEY_TRY(ARRAY_ADD(&pass->shapes, dims));
    for (uint32_t i = 0; i < dims; i++) {
        COVEY_TRY(ARRAY_ADD(&pass->shapes, (uint64_t)area->start[i]));
        COVEY_TRY(ARRAY_ADD(&pass->shapes, (uint64_t)area->shape[i]));
    }
    return COVEY_OK;
}

covey_status sweep_add(sweep *pass, const sweep_item *item)
{
    if (pass->digests)
        return fail(COVEY_INVALID, "a sweep takes no more items once it has run");
    box_walk walk;
    sweep_member member = {.shape = pass->shapes.count};
    COVEY_TRY(walk_make(item, &walk));
    COVEY_TRY(part_find(pass, item->device, &member.part));
    sweep_part *part = &pass->parts.items[member.part];
    if (walk_chunk_count(&walk) > INT32_MAX - part->chunk_count)
        return fail(COVEY_LIMIT, "a sweep covers less than 32 TiB on each device");
    if (item->records)
        COVEY_TRY(shape_keep(pass, &item->area, item->from->layout.dims));
    walk.first_chunk = (uint32_t)part->chunk_count;
    member.walk = (uint32_t)part->walks.count;
    COVEY_TRY(ARRAY_ADD(&part->walks, walk));
    if (ARRAY_ADD(&pass->items, member) != COVEY_OK) {
        part->walks.count--;
        return COVEY_NO_MEMORY;
    }
    part->chunk_count += walk_chunk_count(&walk);
    part->bytes += walk.bytes;
    part->recorded_room += item->records ? log_room(walk.bytes) : 0;
    return COVEY_OK;
}

/* ---- Running ---- */

static covey_status part_prepare(sweep_part *part)
{
    size_t walk_count = part->walks.count;
    if (!part->owners && !(part->owners = calloc(part->chunk_count, sizeof *part->owners)))
        return fail_no_memory();
    for (uint32_t i = 0; i < walk_count; i++)
        for (uint64_t chunk = 0; chunk < walk_chunk_count(&part->walks.items[i]); chunk++)
            part->owners[part->walks.items[i].first_chunk + chunk] = i;

    uint64_t room = part->recorded_room;
    uint64_t log_bytes = MIN(room, MAX(log_room(room / 8), LEAST_LOG_BYTES));
    uint64_t bytes =
        log_bytes + (1 + walk_count + (room ? part->chunk_count : 0)) * sizeof(uint64_t);
    if (part_is_pinned(part))
        COVEY_TRY(covey_cuda_host_alloc(part->device, bytes, (void **)&part->memory));
    else if (!(part->memory = malloc(bytes)))
        return fail_no_memory();
    uint64_t *results = (uint64_t *)(part->memory + log_bytes);
    part->job = (sweep_job){.walks = part->walks.items,
                            .owners = part->owners,
                            .chunk_count = (uint32_t)part->chunk_count,
                            .log_used = results,
                            .digests = results + 1,
                            .records = results + 1 + walk_count,
                            .log = room ? part->memory : NULL,
                            .log_bytes = log_bytes};
    return COVEY_OK;
}

static void part_sweep_chunks(const void *arg, uint64_t first, uint64_t end)
{
    const sweep_part *part = arg;
    chunks_sweep(&part->job, first, end, part->bytes >= STREAMED_SWEEP_BYTES);
}

static covey_status part_run(sweep_part *part, bool after_default_stream)
{
    if (!part->memory)
        COVEY_TRY(part_prepare(part));
    if (part->device == COVEY_HOST) {
        *part->job.log_used = 0;
        memset(part->job.digests, 0, part->walks.count * sizeof *part->job.digests);
        chunks_share(part->chunk_count, part->bytes, part_sweep_chunks, part);
        return COVEY_OK;
    }
    if (!part->on_gpu)
        COVEY_TRY(gpu_sweep_create(part->device, &part->job, part->walks.count, &part->on_gpu));
    if (after_default_stream)
        COVEY_TRY(default_stream_wait(part->device));
    return gpu_sweep_run(part->on_gpu);
}

covey_status sweep_run(sweep *pass, bool after_default_stream)
{
    pass->ran = false;
    if (!pass->digests && !(pass->digests = calloc(pass->items.count + 1, sizeof *pass->digests)))
        return fail_no_memory();
    for (size_t i = 0; i < pass->parts.count; i++)
        if (pass->parts.items[i].walks.count)
            COVEY_TRY(part_run(&pass->parts.items[i], after_default_stream));
    for (size_t i = 0; i < pass->items.count; i++) {
        const sweep_member *member = &pass->items.items[i];
        pass->digests[i] = pass->parts.items[member->part].job.digests[member->walk];
    }
    pass->ran = true;
    return COVEY_OK;
}

const uint64_t *sweep_digests(const sweep *pass)
{
    return pass->digests;
}

covey_status sweep_once(const sweep_item *item, uint64_t *digest)
{
    sweep *pass;
    COVEY_TRY(sweep_create(&pass));
    covey_status status = sweep_add(pass, item);
    if (status == COVEY_OK)
        status = sweep_run(pass, false);
    if (status == COVEY_OK)
        *digest = pass->digests[0];
    sweep_destroy(pass);
    return status;
}
