#include "actors/weights/compare.h"

#include "base/future.h"
#include "base/status.h"
#include "wire/weights.pb-c.h"

#include <stdlib.h>

static void describe_box(const doubtful_box *doubt, Covey__Block *message)
{
    covey__block__init(message);
    message->name = (char *)doubt->block->name;
    message->dtype = doubt->block->layout.dtype;
    message->shape = (int64_t *)doubt->area.shape;
    message->start = (int64_t *)doubt->area.start;
    message->whole = (int64_t *)doubt->block->whole;
    message->n_shape = message->n_start = message->n_whole = doubt->block->layout.dims;
}

covey_future *doubts_ask(covey_ctx *ctx, covey_ref actor, uint32_t copy, const reshard *moves,
                         size_t other, covey_duration timeout)
{
    Wire__DigestBoxes request = WIRE__DIGEST_BOXES__INIT;
    request.copy = copy;
    request.boxes = calloc(moves->doubt_count, sizeof *request.boxes);
    Covey__Block *boxes = calloc(moves->doubt_count, sizeof *boxes);
    bool allocated = request.boxes && boxes;
    for (size_t i = 0; allocated && i < moves->doubt_count; i++) {
        if (moves->doubts[i].other != other)
            continue;
        describe_box(&moves->doubts[i], &boxes[i]);
        request.boxes[request.n_boxes++] = &boxes[i];
    }
    covey_future *call =
        allocated ? covey_call(ctx, actor, &request.base, timeout) : future_ended(fail_no_memory());
    free(request.boxes);
    free(boxes);
    return call;
}

static covey_status compare_with_other(const reshard *moves, size_t other, covey_future *answer,
                                       const doubtful_box **differing)
{
    const Wire__Digests *theirs = COVEY_REPLY(answer, 0, Wire__Digests, wire__digests);
    size_t used = 0;
    for (size_t i = 0; i < moves->doubt_count && !*differing; i++) {
        const doubtful_box *doubt = &moves->doubts[i];
        if (doubt->other != other)
            continue;
        if (!theirs || used == theirs->n_digests)
            return fail(COVEY_CORRUPT, "a source's answer lacks digests");
        uint64_t ours;
        COVEY_TRY(boxes_digest(doubt->block, &doubt->area, 1, &ours));
        if (ours != theirs->digests[used++])
            *differing = doubt;
    }
    return COVEY_OK;
}

covey_status doubts_compare(const reshard *moves, covey_future *answers,
                            const doubtful_box **differing)
{
    *differing = NULL;
    for (size_t other = 0; other < covey_future_count(answers); other++)
        COVEY_TRY(compare_with_other(moves, other, join_member(answers, other), differing));
    return COVEY_OK;
}
