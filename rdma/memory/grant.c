#include "rdma/memory/buffer.h"

#include <stdlib.h>

static void grant_finish(exportable *item)
{
    exportable_finished(item);
    free(CONTAINER_OF(item, covey_grant, base)->spans.spans);
    resource_release(&item->owned);
}

static covey_status grant_enter(const covey_buffer *buffer, covey_grant *grant)
{
    COVEY_TRY(kept_raise(&buffer->base.dependency.closed));
    return exportable_add(&grant->base, buffer->base.transport, true);
}

covey_status covey_grant_create(covey_buffer *buffer, covey_peer id, const covey_span *spans,
                                size_t count, covey_access access, covey_grant **made)
{
    if (!buffer || !id || (count && !spans) || !made)
        return fail(COVEY_INVALID, "a grant needs a buffer, a peer, its spans and a place to go");
    const covey_handle *whole = &buffer->base.handle;
    if (access & ~whole->access)
        return fail(COVEY_DENIED, "a grant cannot allow more than its buffer does");
    resource_owner *owner = NULL;
    if (!buffer->disowned)
        COVEY_TRY(owner_for_new(buffer->base.transport, &owner));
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
    if (status != COVEY_OK) {
        free(grant->spans.spans);
        free(grant);
        return status;
    }
    resource_own(&grant->base.owned, owner);
    *made = grant;
    return COVEY_OK;
}

const covey_handle *covey_grant_handle(const covey_grant *grant)
{
    return grant ? &grant->base.handle : NULL;
}

covey_future *covey_grant_revoke(covey_grant *grant, covey_duration timeout)
{
    return grant ? resource_drop(&grant->base.owned, timeout) : future_ended(COVEY_OK);
}
