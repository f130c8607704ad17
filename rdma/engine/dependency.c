#include "rdma/engine/dependency.h"

void dependency_changed(covey_transport *transport, dependency *changed)
{
    LIST_FOR_EACH (node, &changed->uses) {
        dependency_use *use = CONTAINER_OF(node, dependency_use, node);
        if (dependency_closed(changed))
            kept_set(use->broken, changed->closed.status, "%s", kept_text(&changed->closed));
        step_schedule(transport, use->user);
    }
    if (dependency_closed(changed))
        step_schedule(transport, &changed->step);
}

covey_status dependency_use_take(dependency_use *use, dependency *used, step *user,
                                 kept_error *broken)
{
    COVEY_TRY(kept_raise(&used->closed));
    *use = (dependency_use){.dependency = used, .user = user, .broken = broken};
    list_append(&used->uses, &use->node);
    return COVEY_OK;
}

void dependency_use_drop(covey_transport *transport, dependency_use *use)
{
    if (!use->dependency)
        return;
    list_remove(&use->node);
    if (dependency_released(use->dependency))
        step_schedule(transport, &use->dependency->step);
}
