#include "rdma/memory/buffer.h"

#include <stdlib.h>

static void grant_release(covey_grant *grant)
{
    if (atomic_fetch_sub(&grant->references, 1) != 1)
        return;
    kept_clear(&grant->base.dependency.closed);
    free(grant->spans.spans);
    free(grant);
}

static void grant_finish(exportable *item)
{
    exportable_finished(item);
    covey_grant *grant = CONTAINER_OF(item, covey_grant, base);
    free(grant->spans.spans);
    grant->spans = (span_set){0};
    grant_release(grant);
}

static covey_future *owned_drop(resource *item, covey_duration timeout)
{
    return exportable_drop(&CONTAINER_OF(item, covey_grant, owned)->base, timeout);
}

static void owned_retain(resource *item)
{
    CONTAINER_OF(item, covey_grant, owned)->references++;
}

static void owned_release(resource *item)
{
    grant_release(CONTAINER_OF(item, covey_grant, owned));
}

static const resource_kind grant_kind = {owned_drop, owned_retain, owned_release};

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
    *grant = (covey_grant){
        .base = {.handle = *whole, .finish = grant_finish}, .references = 1, .peer = id};
    if (access)
        grant->base.handle.access = access;
    covey_status status = spans_make(spans, count, whole->bytes, &grant->spans);
    if (status == COVEY_OK) {
        transport_lock(buffer->base.transport);
        status = transport_unlock_with(buffer->base.transport, grant_enter(buffer, grant));
    }
    if (status != COVEY_OK) {
        grant_release(grant);
        return status;
    }
    resource_init(&grant->owned, &grant_kind, buffer->base.transport, owner);
    *made = grant;
    return COVEY_OK;
}

const covey_handle *covey_grant_handle(const covey_grant *grant)
{
    return grant ? &grant->base.handle : NULL;
}

covey_future *covey_grant_revoke(covey_grant *grant, covey_duration timeout)
{
    return grant ? resource_drop(&grant->owned, timeout) : future_ended(COVEY_OK);
}
