/* What happens around the transport's lock: steps, deferred jobs, and kept failures. */
#include "rdma/engine/transport.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The deferred jobs that this thread is working through. Later ones join them: no recursion. */
static _Thread_local list_node *draining;

void transport_defer(covey_transport *transport, job *work, void (*run)(job *work))
{
    work->run = run;
    list_append(&transport->deferred, &work->node);
}

void transport_unlock(covey_transport *transport)
{
    for (list_node *node; (node = list_shift(&transport->steps));) {
        step *work = CONTAINER_OF(node, step, node);
        work->run(work);
    }
    list_node jobs;
    list_init(&jobs);
    list_splice(draining ? draining : &jobs, &transport->deferred);
    if (transport->closing)
        pthread_cond_broadcast(&transport->changed);
    pthread_mutex_unlock(&transport->lock);
    if (list_empty(&jobs))
        return;
    draining = &jobs;
    for (list_node *node; (node = list_shift(&jobs));) {
        job *work = CONTAINER_OF(node, job, node);
        work->run(work);
    }
    draining = NULL;
}

covey_status transport_unlock_with(covey_transport *transport, covey_status status)
{
    failure kept = {0};
    failure_catch(&kept, status);
    transport_unlock(transport);
    (void)failure_hand_over(&kept);
    return status;
}

covey_status transport_check_open(const covey_transport *transport)
{
    return transport->closing ? fail(COVEY_STOPPED, "the transport was destroyed") : COVEY_OK;
}

void failure_set(failure *kept, covey_status status, const char *format, ...)
{
    if (kept->status != COVEY_OK)
        return;
    kept->status = status == COVEY_OK || status == COVEY_PENDING ? COVEY_FAILED : status;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&kept->text, format, arguments) < 0)
        kept->text = NULL;
    va_end(arguments);
}

void failure_catch(failure *kept, covey_status status)
{
    if (status != COVEY_OK)
        failure_set(kept, status, "%s", error_for(status));
}

const char *failure_text(const failure *kept)
{
    return kept->text ? kept->text : covey_status_name(kept->status);
}

covey_status failure_raise(const failure *kept)
{
    return kept->status == COVEY_OK ? COVEY_OK : fail(kept->status, "%s", failure_text(kept));
}

void failure_clear(failure *kept)
{
    free(kept->text);
    *kept = (failure){0};
}

covey_status failure_hand_over(failure *kept)
{
    covey_status status = failure_raise(kept);
    failure_clear(kept);
    return status;
}
