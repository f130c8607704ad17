#include "launcher/inspect/survey.h"

#include "actor/request.h"
#include "actors/job/job.h"
#include "base/future.h"
#include "base/limits.h"
#include "base/status.h"
#include "launcher/support/cli.h"

#include <stdlib.h>
#include <string.h>

covey_status jobs_find(const char *wanted, running_job **jobs, size_t *count)
{
    size_t listed;
    covey_status status = job_records_list(jobs, &listed);
    *count = 0;
    for (size_t i = 0; i < listed; i++) {
        char pid[16];
        snprintf(pid, sizeof pid, "%d", (*jobs)[i].pid);
        if (!wanted || strcmp(wanted, pid) == 0 || strcmp(wanted, (*jobs)[i].program) == 0)
            (*jobs)[(*count)++] = (*jobs)[i];
    }
    if (status == COVEY_OK && wanted && !*count)
        status = fail(COVEY_NOT_FOUND, "you have no job '%s' here; `covey ps` lists them", wanted);
    if (status != COVEY_OK)
        free(*jobs);
    return status;
}

covey_status job_find(const char *wanted, running_job *job)
{
    running_job *jobs;
    size_t count;
    COVEY_TRY(jobs_find(wanted, &jobs, &count));
    covey_status status = COVEY_OK;
    if (count == 1)
        *job = jobs[0];
    else if (count == 0)
        status = fail(COVEY_NOT_FOUND, "you have no job whose controller runs on this machine");
    else
        status = fail(COVEY_INVALID, "%zu jobs are running; name one:", count);
    for (size_t i = 0; count > 1 && i < count; i++)
        status = fail(status, "%s\n  %d  %s", covey_error(), jobs[i].pid, jobs[i].program);
    free(jobs);
    return status;
}

bool job_is_running(const running_job *job)
{
    running_job *jobs;
    size_t count;
    bool running = job_records_list(&jobs, &count) != COVEY_OK;
    for (size_t i = 0; i < count; i++)
        running |= jobs[i].controller.process == job->controller.process;
    free(jobs);
    return running;
}

covey_status visitor_create(const running_job *job, covey_runtime **visitor)
{
    raise_descriptor_limit();
    COVEY_TRY(covey_runtime_create(COVEY_OPTIONS(covey_runtime_options, .workers = 1), visitor));
    covey_status status = job_join_as_visitor(*visitor, &job->secret);
    if (status != COVEY_OK) {
        char cause[ERROR_MESSAGE_BYTES];
        snprintf(cause, sizeof cause, "%s", covey_error());
        covey_runtime_destroy(*visitor);
        return fail(status, "%s", cause);
    }
    return COVEY_OK;
}

typedef struct {
    survey *taken;
    covey_ctx *root;
    covey_duration timeout;
    surveyed **end;
} walk;

static covey_status ask(walk *state, covey_ref root, const Wire__Snapshot__Below *listed,
                        surveyed **asked)
{
    surveyed *process = malloc(sizeof *process);
    if (!process)
        return fail_no_memory();
    *process = (surveyed){.root = root,
                          .role = listed ? listed->role : WIRE__SNAPSHOT__ROLE__CONTROLLER,
                          .label = listed ? listed->label : "",
                          .listed = listed};
    if (!listed || !listed->unjoined)
        process->answer = request_call(state->root, root, OPERATION_INSPECT, NULL, state->timeout);
    *asked = *state->end = process;
    state->end = &process->next;
    return map_put(&state->taken->by_process, root.process, process);
}

/* Breadth first, so that all of a level's questions are out while the first answer is awaited. */
static covey_status hear(walk *state, surveyed *process)
{
    if (!process->answer)
        return COVEY_OK;
    covey_wait(process->answer);
    const Wire__Snapshot *snapshot =
        COVEY_REPLY(process->answer, 0, Wire__Snapshot, wire__snapshot);
    if (!snapshot) {
        process->silence = future_status(process->answer) == COVEY_DEADLINE
                               ? "it is stopped or cut off"
                               : future_message(process->answer);
        return COVEY_OK;
    }
    process->snapshot = snapshot;
    if (snapshot->transport)
        COVEY_TRY(map_put(&state->taken->by_transport, snapshot->transport, process));
    surveyed **place = &process->first_below;
    for (size_t i = 0; i < snapshot->n_below; i++) {
        const Wire__Snapshot__Below *below = snapshot->below[i];
        covey_ref root = covey_ref_from_message(below->root);
        if (map_get(&state->taken->by_process, root.process))
            continue;
        COVEY_TRY(ask(state, root, below, place));
        place = &(*place)->next_beside;
    }
    return COVEY_OK;
}

covey_status survey_take(covey_runtime *visitor, const running_job *job, covey_duration timeout,
                         survey *taken)
{
    *taken = (survey){.job = *job};
    walk state = {taken, covey_runtime_root(visitor), timeout, &taken->controller};
    surveyed *process;
    COVEY_TRY(ask(&state, job->controller, NULL, &process));
    for (; process; process = process->next)
        COVEY_TRY(hear(&state, process));
    return COVEY_OK;
}

void survey_clear(survey *taken)
{
    for (surveyed *process = taken->controller, *next; process; process = next) {
        next = process->next;
        covey_future_release(process->answer);
        free(process);
    }
    map_clear(&taken->by_process);
    map_clear(&taken->by_transport);
    *taken = (survey){0};
}

const char *role_name(Wire__Snapshot__Role role)
{
    return role == WIRE__SNAPSHOT__ROLE__CONTROLLER ? "controller"
           : role == WIRE__SNAPSHOT__ROLE__AGENT    ? "host"
                                                    : "proc";
}

char *process_name(const surveyed *process, char text[PROCESS_NAME_BYTES])
{
    if (process)
        snprintf(text, PROCESS_NAME_BYTES, "%s%s%s", role_name(process->role),
                 *process->label ? " " : "", process->label);
    else
        snprintf(text, PROCESS_NAME_BYTES, "another process");
    return text;
}

const Wire__Snapshot__Actor *actor_find(const surveyed *process, uint64_t id)
{
    for (size_t i = 0; process && process->snapshot && i < process->snapshot->n_actors; i++) {
        if (process->snapshot->actors[i]->id == id)
            return process->snapshot->actors[i];
    }
    return NULL;
}

const char *actor_state(const Wire__Snapshot *snapshot, const Wire__Snapshot__Actor *actor)
{
    if (*actor->handler)
        return "running";
    if (actor->ending)
        return "ending";
    for (size_t i = 0; i < snapshot->n_calls; i++) {
        if (snapshot->calls[i]->caller == actor->id)
            return "waiting";
    }
    return actor->mailbox_bytes ? "queued" : "idle";
}
