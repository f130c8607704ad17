/* An endpoint's sets: checking them, replacing them, and answering peers' questions about them. */
#include "actors/weights/endpoint.h"
#include "actors/weights/mapped_read.h"
#include "base/status.h"
#include "base/thread.h"
#include "rdma/gpu/memory.h"
#include "rdma/tensors/overlap.h"
#include "rdma/tensors/set.h"

#include <stdlib.h>

/* ---- Checks ---- */

covey_status endpoint_check_sets(const covey_transport *transport, const covey_tensors *tensors,
                                 const covey_tensors *spare)
{
    if ((tensors && tensors->transport != transport) || (spare && spare->transport != transport))
        return fail(COVEY_INVALID,
                    "the set must be made with the transport of covey_transport_of()");
    if (!tensors || !spare)
        return COVEY_OK;
    if (spare->layout_hash != tensors->layout_hash || spare->count != tensors->count)
        return fail(COVEY_INVALID, "the spare must have the same blocks as the first set");
    const covey_block *shared;
    COVEY_TRY(sets_share_memory(tensors, spare, &shared));
    if (shared)
        return fail(COVEY_INVALID, "the spare shares the memory of tensor \"%s\"",
                    NAME_TEXT(shared->name));
    return COVEY_OK;
}

/* Adds the set's GPUs to `gpus`. */
static covey_status set_check(const covey_tensors *set, uint64_t *gpus)
{
    const covey_buffer *last = NULL;
    for (const covey_block *block = set->blocks; block < set->blocks + set->count; block++) {
        if (!block->buffer || block->buffer == last)
            continue;
        last = block->buffer;
        *gpus |= gpu_bit(covey_buffer_handle(last)->device);
        covey_status status = covey_buffer_check(last);
        if (status != COVEY_OK)
            return fail(status,
                        "tensor \"%s\": %s, and give the new set to covey_weights_replace()",
                        NAME_TEXT(block->name), covey_error());
    }
    return COVEY_OK;
}

covey_status endpoint_check_memory(covey_weights *endpoint, uint64_t *gpus)
{
    assert_locked(&endpoint->lock);
    *gpus = 0;
    for (uint32_t copy = 0; copy < endpoint->copies; copy++) {
        if (!endpoint->sets[copy])
            return fail(COVEY_INVALID,
                        "the end lacks a set: give it one by covey_weights_replace()");
        COVEY_TRY(set_check(endpoint->sets[copy], gpus));
    }
    return COVEY_OK;
}

/* ---- Replacing ---- */

static covey_status replace_admit(covey_weights *endpoint, covey_tensors *const sets[2],
                                  covey_future *replaced)
{
    if (endpoint->open || endpoint->replacing)
        return fail(COVEY_INVALID, "this end's last publish, update or replacement has not ended");
    COVEY_TRY(endpoint_wake(endpoint));
    endpoint->replacing = replaced;
    endpoint->offered = 0;
    for (uint32_t copy = 0; copy < 2; copy++) {
        endpoint->replacements[copy] = covey_tensors_retain(sets[copy]);
        if (endpoint->current == endpoint->sets[copy] && endpoint->current != sets[copy]) {
            endpoint->current = NULL;
            endpoint->current_version = 0;
        }
    }
    return COVEY_OK;
}

covey_future *covey_weights_replace(covey_weights *endpoint, covey_tensors *tensors,
                                    covey_tensors *spare)
{
    if (!endpoint || (spare && endpoint->copies == 1))
        return future_ended(fail(COVEY_INVALID, "the end is NULL, or was opened without a spare"));
    covey_status status = endpoint_check_sets(endpoint->transport, tensors, spare);
    if (status != COVEY_OK)
        return future_ended(status);
    covey_future *replaced = future_create(NULL);
    if (!replaced)
        return future_ended(fail_no_memory());
    pthread_mutex_lock(&endpoint->lock);
    bool ended = endpoint->ended;
    if (!ended)
        status = replace_admit(endpoint, (covey_tensors *[]){tensors, spare}, replaced);
    pthread_mutex_unlock(&endpoint->lock);
    if (ended || status != COVEY_OK)
        future_settle(replaced, status);
    if (!ended)
        return replaced;
    covey_future_release(replaced);
    return covey_future_retain(endpoint->closed);
}

/* Makes the replacements the sets, and lets go of the old ones. */
static void swap_sets(covey_weights *endpoint)
{
    covey_tensors *old[2];
    pthread_mutex_lock(&endpoint->lock);
    covey_future *replaced = endpoint->replacing;
    endpoint->replacing = NULL;
    for (uint32_t copy = 0; copy < 2; copy++) {
        old[copy] = endpoint->sets[copy];
        endpoint->sets[copy] = endpoint->replacements[copy];
        endpoint->replacements[copy] = NULL;
    }
    pthread_mutex_unlock(&endpoint->lock);
    tensors_release_retained(old[0]);
    tensors_release_retained(old[1]);
    if (replaced)
        future_settle(replaced, COVEY_OK);
}

void endpoint_take_replacements(covey_weights *endpoint)
{
    pthread_mutex_lock(&endpoint->lock);
    bool waits = endpoint->replacing != NULL;
    pthread_mutex_unlock(&endpoint->lock);
    if (!waits)
        return;
    for (uint32_t copy = 0; copy < endpoint->copies; copy++)
        if (endpoint->replacements[copy] != endpoint->sets[copy])
            endpoint->role->forget(endpoint, copy);
    endpoint->generation++;
    swap_sets(endpoint);
}

/* The first swap ends a replacement that waits, and the second lets go of its sets. */
void endpoint_release_sets(covey_weights *endpoint)
{
    swap_sets(endpoint);
    swap_sets(endpoint);
}

/* ---- Peers' questions ---- */

covey_status endpoint_set(const covey_weights *endpoint, uint32_t copy, const covey_tensors **set)
{
    if (copy >= endpoint->copies)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no such copy of the weights");
    if (!(*set = endpoint->sets[copy]))
        return fail(COVEY_STALE, "its program has taken the weights' memory back");
    return set_check(*set, &(uint64_t){0});
}

covey_status reply_description(covey_ctx *ctx, const covey_tensors *set)
{
    Wire__CopyDescription answer = WIRE__COPY_DESCRIPTION__INIT;
    Covey__Handle *const *buffers = set->description.buffers;
    answer.tensors = (Covey__Tensors *)&set->description;
    answer.n_gpus = set->description.n_buffers;
    if (!(answer.gpus = calloc(answer.n_gpus + 1, sizeof *answer.gpus)))
        return fail_no_memory();
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < answer.n_gpus && status == COVEY_OK; i++) {
        if (i && buffers[i]->device == buffers[i - 1]->device)
            answer.gpus[i] = answer.gpus[i - 1];
        else
            status = gpu_identity(buffers[i]->device, &answer.gpus[i]);
    }
    if (status == COVEY_OK)
        status = covey_reply(ctx, &answer.base);
    free(answer.gpus);
    return status;
}
