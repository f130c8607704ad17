/* How jobs that were started apart find each other. */
#include "actors/job/service.h"

#include "actor/call.h"
#include "base/wait_list.h"
#include "net/greeting.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    list_node node;
    covey_ref actor;
    char name[NAME_BYTES + 1];
} name_entry;

/* A call that waits for a name to be published. */
typedef struct {
    wait_entry entry;
    name_service *names;
    covey_token *call;
    covey_ref found;
    char name[NAME_BYTES + 1];
} name_lookup;

static covey_status name_check(const char *name)
{
    if (!name || !*name || strlen(name) > NAME_BYTES)
        return fail(COVEY_INVALID, "a published name has from 1 to %d bytes", NAME_BYTES);
    return COVEY_OK;
}

static name_entry *name_find(name_service *names, const char *name)
{
    assert_locked(&names->lock);
    LIST_FOR_EACH (node, &names->published) {
        if (strcmp(((name_entry *)node)->name, name) == 0)
            return (name_entry *)node;
    }
    return NULL;
}

covey_status covey_publish(covey_ctx *ctx, const char *name, covey_ref actor)
{
    local_job *job;
    COVEY_TRY(job_of(ctx->runtime, &job));
    if (!actor.process)
        return fail(COVEY_INVALID, "the reference names nothing");
    COVEY_TRY(name_check(name));
    name_service *names = job->names;
    lock_take(&names->lock);
    name_entry *entry = name_find(names, name);
    if (!entry && (entry = malloc(sizeof *entry))) {
        memcpy(entry->name, name, strlen(name) + 1);
        list_append(&names->published, &entry->node);
    }
    if (entry)
        entry->actor = actor;
    lock_drop(&names->lock);
    wait_list_wake(&names->lookups, &names->lock);
    return entry ? COVEY_OK : fail_no_memory();
}

static bool lookup_is_over(wait_entry *entry)
{
    name_lookup *lookup = CONTAINER_OF(entry, name_lookup, entry);
    const name_entry *published = name_find(lookup->names, lookup->name);
    if (published)
        lookup->found = published->actor;
    return published || lookup->names->closed || lookup->call->claimed;
}

static void lookup_answer(wait_entry *entry)
{
    name_lookup *lookup = CONTAINER_OF(entry, name_lookup, entry);
    Covey__Ref actor;
    covey_ref_to_message(lookup->found, &actor);
    if (actor.process)
        (void)covey_token_reply(lookup->call, &actor.base);
    else
        call_settle(lookup->call, COVEY_NOT_FOUND,
                    "the service ended without publishing that name");
    free(lookup);
}

/* The name travels as the type of an empty message. */
covey_status names_serve_lookup(covey_runtime *runtime, request *req)
{
    COVEY_TRY(name_check(req->content.type));
    name_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return fail_no_memory();
    name_service *names = runtime->job->names;
    *lookup = (name_lookup){.entry = {.is_ready = lookup_is_over, .wake = lookup_answer},
                            .names = names,
                            .call = call_retain(req->call)};
    memcpy(lookup->name, req->content.type, strlen(req->content.type) + 1);
    wait_list_add(&names->lookups, &names->lock, &lookup->entry);
    return COVEY_OK;
}

covey_future *covey_lookup(covey_ctx *ctx, covey_ref service, const char *name,
                           covey_duration timeout)
{
    covey_status status = name_check(name);
    request req = {.operation = OPERATION_LOOKUP,
                   .to = service,
                   .from = covey_self(ctx),
                   .content.type = name};
    char what[NAME_BYTES + 16];
    if (status == COVEY_OK) {
        (void)snprintf(what, sizeof what, "the lookup of %s", name);
        status = call_open(ctx, &service, what, timeout, &req.call);
    }
    return call_started(req.call, req.call ? request_route(ctx->runtime, &req) : status);
}

void names_close(name_service *names)
{
    lock_take(&names->lock);
    names->closed = true;
    for (list_node *node; (node = list_shift(&names->published));)
        free(node);
    lock_drop(&names->lock);
    wait_list_wake(&names->lookups, &names->lock);
}

/* Refuses to reach other hosts from a job on loopback, whose references they could not use. */
static covey_status service_address(covey_ctx *ctx, const char *text, local_job **job,
                                    net_address *address)
{
    COVEY_TRY(job_of(ctx->runtime, job));
    COVEY_TRY(address_parse(text ? text : "", 0, address));
    if (address_is_loopback(&(*job)->net->address) && !address_is_loopback(address))
        return fail(COVEY_INVALID,
                    "%s is not on loopback, and this job listens only there: set "
                    "COVEY_ADDRESS to the address at which other hosts reach it",
                    text);
    /* A proc shares even a random secret with its job's other procs, which may meet by address. */
    if (secret_is_random(&(*job)->net->secret) && !(*job)->own_agent)
        return fail(COVEY_INVALID, "this job has a random secret, which no other can know: give "
                                   "both the same COVEY_SECRET_FILE");
    return COVEY_OK;
}

covey_status covey_listen(covey_ctx *ctx, const char *text, uint16_t *port)
{
    local_job *job;
    net_address address;
    COVEY_TRY(service_address(ctx, text, &job, &address));
    COVEY_TRY(network_listen(job->net, &address));
    if (port)
        *port = address.port;
    return COVEY_OK;
}

covey_future *covey_connect(covey_ctx *ctx, const char *text, covey_duration timeout)
{
    local_job *job;
    net_address address;
    covey_token *call = NULL;
    covey_status status = service_address(ctx, text, &job, &address);
    if (status == COVEY_OK && !address.port)
        status = fail(COVEY_INVALID, "\"%s\" has no port: write HOST:PORT", text);
    if (status == COVEY_OK)
        status = call_open(ctx, &(covey_ref){0}, text, timeout, &call);
    return call_started(call, call ? greeting_inquire(job->net, &address, call) : status);
}
