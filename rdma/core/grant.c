#include "rdma/core/buffer.h"

#include <stdlib.h>

static void grant_free(covey_grant *grant)
{
    failure_clear(&grant->base.anchor.closed);
    free(grant->spans.spans);
    free(grant);
}

static void grant_finish(lendable *item)
{
    lendable_finished(item);
    grant_free(CONTAINER_OF(item, covey_grant, base));
}

static covey_status grant_enter(const covey_buffer *buffer, covey_grant *grant)
{
    COVEY_TRY(failure_raise(&buffer->base.anchor.closed));
    return lendable_add(&grant->base, buffer->base.transport, true);
}

covey_status covey_grant_create(covey_buffer *buffer, covey_peer id, const covey_span *spans,
                                size_t count, covey_access access, covey_grant **made)
{
    if (!buffer || !id || (count && !spans) || !made)
        return fail(COVEY_INVALID, "a grant needs a buffer, a peer, its spans and a place to go");
    const covey_handle *whole = &buffer->base.handle;
    if (access & ~whole->access)
        return fail(COVEY_DENIED, "a grant cannot allow more than its buffer does");
    covey_grant *grant = malloc(sizeof *grant);
    if (!grant)
        return fail_no_memory();
    *grant = (covey_grant){.base = {.handle = *whole, .finish = grant_finish}, .peer = id};
    if (access)
        grant->base.handle.access = access;
    covey_status status = spans_make(spans, count, whole->bytes, &grant->spans);
    if (status == COVEY_OK) {
        transport_lock(buffer->base.transport);
        status = transport_unlock_with(buffer->base.transport, grant_enter(buffer, grant));
    }
    if (status == COVEY_OK)
        *made = grant;
    else
        grant_free(grant);
    return status;
}

const covey_handle *covey_grant_handle(const covey_grant *grant)
{
    return grant ? &grant->base.handle : NULL;
}

covey_future *covey_grant_revoke(covey_grant *grant, covey_duration timeout)
{
    return grant ? lendable_close_within(&grant->base, timeout) : future_ended(COVEY_OK);
}
