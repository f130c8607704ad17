#include "actors/weights/block_digests.h"

#include "base/status.h"
#include "rdma/tensors/set.h"

#include <stdlib.h>

covey_status sweep_add_block(sweep *pass, const covey_block *from, const covey_block *to)
{
    if (!from->buffer)
        return COVEY_OK;
    if (to && block_device(to) != block_device(from))
        return fail(COVEY_UNAVAILABLE, "the two blocks are on different devices");
    return sweep_add(pass, &(sweep_item){.from = from,
                                         .to = to,
                                         .dtype = (to ? to : from)->layout.dtype,
                                         .device = block_device(from),
                                         .area = block_box(from)});
}

covey_status block_digests_init(block_digests *digests, const covey_tensors *set)
{
    if (digests->set)
        return COVEY_OK;
    uint64_t *both = calloc(2 * set->count + 1, sizeof *both);
    if (!both)
        return fail_no_memory();
    *digests = (block_digests){.set = set, .expected = both, .actual = both + set->count};
    return COVEY_OK;
}

void block_digests_clear(block_digests *digests)
{
    sweep_destroy(digests->pass);
    free(digests->expected);
    *digests = (block_digests){0};
}

static covey_status pass_create(block_digests *digests)
{
    sweep *pass;
    COVEY_TRY(sweep_create(&pass));
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < digests->set->count && status == COVEY_OK; i++)
        status = sweep_add_block(pass, digests->set->order[i].block, NULL);
    if (status == COVEY_OK)
        digests->pass = pass;
    else
        sweep_destroy(pass);
    return status;
}

covey_status block_digests_take(block_digests *digests)
{
    if (!digests->pass)
        COVEY_TRY(pass_create(digests));
    COVEY_TRY(sweep_run(digests->pass, false));
    const uint64_t *next = sweep_digests(digests->pass);
    for (size_t i = 0; i < digests->set->count; i++)
        digests->actual[i] = digests->set->order[i].block->buffer ? *next++ : 0;
    return COVEY_OK;
}

const covey_block *block_digests_difference(const block_digests *digests, size_t *position)
{
    for (; *position < digests->set->count; ++*position)
        if (digests->actual[*position] != digests->expected[*position])
            return digests->set->order[*position].block;
    return NULL;
}

covey_status fail_changed_since_publish(const covey_block *block)
{
    return fail(COVEY_STALE,
                "tensor \"%s\" was changed at its publisher after the publish: withdraw a kept "
                "version before changing it",
                NAME_TEXT(block->name));
}
