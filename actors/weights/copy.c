#include "actors/weights/copy.h"

#include "base/status.h"

#include <stdlib.h>

/* `narrow` is by block. */
static covey_status landing_fill(weights_copy *copy, const covey_dtype *narrow)
{
    COVEY_TRY(shadows_bind(&copy->shadows, copy->set, &(bool){false}));
    COVEY_TRY(shadows_add(&copy->shadows, narrow));
    COVEY_TRY(shadows_view(&copy->shadows, narrow, &copy->landing));
    COVEY_TRY(sweep_create(&copy->widen));
    for (size_t i = 0; i < copy->set->count; i++) {
        uint32_t first = copy->shadows.firsts[i];
        if (narrow[i] != NO_DTYPE && (first == i || narrow[first] != narrow[i]))
            COVEY_TRY(
                sweep_add_block(copy->widen, &copy->landing->blocks[i], &copy->set->blocks[i]));
    }
    return COVEY_OK;
}

static covey_status landing_create(weights_copy *copy, const covey_dtype *by_position)
{
    const covey_tensors *set = copy->set;
    covey_dtype *by_block = calloc(set->count, sizeof *by_block);
    if (!by_block)
        return fail_no_memory();
    for (size_t i = 0; i < set->count; i++)
        by_block[set->order[i].block - set->blocks] = by_position[i];
    covey_status status = landing_fill(copy, by_block);
    free(by_block);
    return status;
}

covey_status copy_prepare(weights_copy *copy, const covey_dtype *narrow)
{
    COVEY_TRY(block_digests_init(&copy->digests, copy->set));
    if (!narrow || copy->landing)
        return COVEY_OK;
    copy->epoch = 0;
    covey_status status = landing_create(copy, narrow);
    if (status != COVEY_OK)
        copy_drop_landing(copy);
    return status;
}

void copy_drop_landing(weights_copy *copy)
{
    sweep_destroy(copy->widen);
    covey_tensors_release(copy->landing);
    shadows_clear(&copy->shadows);
    copy->widen = NULL;
    copy->landing = NULL;
    copy->epoch = 0;
}

void copy_clear(weights_copy *copy)
{
    copy_drop_landing(copy);
    patch_buffer_free(&copy->patch_memory);
    block_digests_clear(&copy->digests);
    *copy = (weights_copy){0};
}

covey_status copy_from(weights_copy *copy, const weights_copy *other, bool after_default_stream)
{
    const covey_tensors *from = copy_wire(other), *to = copy_wire(copy);
    if (from->layout_hash != to->layout_hash)
        return fail(COVEY_UNAVAILABLE, "the two copies have different blocks");
    sweep *pass;
    COVEY_TRY(sweep_create(&pass));
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < to->count && status == COVEY_OK; i++)
        status = sweep_add_block(pass, from->order[i].block, to->order[i].block);
    if (status == COVEY_OK)
        status = sweep_run(pass, after_default_stream);
    sweep_destroy(pass);
    return status;
}
