#include "actors/agent/own_output.h"

#include "actor/failure.h"
#include "actor/runtime.h"
#include "actors/agent/agent.h"
#include "base/future.h"
#include "base/log.h"

#include <errno.h>
#include <stdio.h>

static _Atomic bool output_lost, reader_gone;

void job_output_labelled(void *arg, const output_piece *piece)
{
    const own_output *own = arg;
    covey_runtime *runtime = own->runtime;
    int error = console_write(piece);
    if (!error)
        return;
    bool is_running = future_status(runtime->ended) == COVEY_PENDING;
    if (is_running && console_is_flooded())
        agent_halt(own->agent, 0);
    bool ends_job = error == EPIPE && !atomic_exchange(&reader_gone, true) && is_running;
    if (atomic_exchange(&output_lost, true) && !ends_job)
        return;
    covey_status status = fail_errno(error, "cannot write the ranks' output");
    char cause[128];
    (void)snprintf(cause, sizeof cause, "%s", covey_error());
    if (ends_job)
        failure_unhandled(runtime,
                          &(covey_failure){.name = "the job", .status = status, .cause = cause});
    else
        log_write(COVEY_LOG_ERROR, "%s", cause);
}

bool job_output_was_lost(void)
{
    return output_lost;
}
