/* What an actor owns outside this layer: meshes, buffers, subscriptions and the like. */
#include "actor/life.h"
#include "actor/mailbox.h"

covey_status actor_own(covey_runtime *runtime, uint64_t id, owned_resource *item)
{
    covey_status status = COVEY_OK;
    covey_ctx *owner = actor_lock(runtime, id);
    if (!owner)
        return fail(COVEY_STOPPED, "the owner has ended");
    actor_extra *extra = NULL;
    if (owner->phase == ACTOR_CLEANED || (item->halt && owner->phase != ACTOR_RUNNING))
        status = fail(COVEY_STOPPED, "the owner is ending");
    else if (!(extra = actor_extra_make(owner)))
        status = fail_no_memory();
    if (extra) {
        item->owner = owner;
        list_append(&extra->owned_resources, &item->node);
        extra->children += !!item->halt;
    }
    lock_drop(&owner->lock);
    return status;
}

bool actor_disown(owned_resource *item)
{
    covey_ctx *owner = item->owner;
    lock_take(&owner->lock);
    bool owned = !list_empty(&item->node);
    list_remove(&item->node);
    bool awaited = owned && item->halt && --owner->extra->children == 0;
    lock_drop(&owner->lock);
    if (awaited)
        mailbox_poke(owner);
    return owned;
}

owned_resource *actor_owned_resource(covey_ctx *actor, void (*release)(owned_resource *))
{
    assert_locked(&actor->lock);
    actor_extra *extra = actor->extra;
    if (!extra)
        return NULL;
    LIST_FOR_EACH (node, &extra->owned_resources) {
        if (CONTAINER_OF(node, owned_resource, node)->release == release)
            return CONTAINER_OF(node, owned_resource, node);
    }
    return NULL;
}

void owned_resources_release(covey_ctx *actor)
{
    for (actor_extra *extra = actor->extra; extra;) {
        lock_take(&actor->lock);
        list_node *node = list_shift(&extra->owned_resources);
        lock_drop(&actor->lock);
        if (!node)
            return;
        owned_resource *item = CONTAINER_OF(node, owned_resource, node);
        item->release(item);
    }
}

void actor_delay_end(covey_ctx *actor)
{
    actor->extra->delays++;
}

void actor_resume_end(covey_ctx *actor)
{
    if (--actor->extra->delays == 0)
        mailbox_poke(actor);
}
