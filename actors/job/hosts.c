#include "actors/job/hosts.h"

#include "actors/cast/cast.h"
#include "actors/job/job.h"
#include "actors/shape/spares.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/wait_list.h"

#include <covey/mesh.h>
#include <unistd.h>

typedef struct {
    wait_entry entry;
    local_job *job;
    size_t count;
    covey_token *call;
    covey_status status;
} hosts_waiter;

static bool hosts_are_enough(wait_entry *entry)
{
    hosts_waiter *waiter = CONTAINER_OF(entry, hosts_waiter, entry);
    const local_job *job = waiter->job;
    bool ended = job->leases->waits_ended;
    waiter->status = ended ? COVEY_STOPPED : COVEY_OK;
    return ended || waiter->call->claimed || (job->hosts && job->hosts->count >= waiter->count);
}

static void hosts_waiter_wake(wait_entry *entry)
{
    hosts_waiter *waiter = CONTAINER_OF(entry, hosts_waiter, entry);
    call_settle(waiter->call, waiter->status, NULL);
    free(waiter);
}

covey_future *covey_hosts_wait(covey_ctx *ctx, size_t count)
{
    local_job *job;
    covey_status status = job_of(ctx->runtime, &job);
    covey_token *call = status == COVEY_OK ? call_create(ctx->runtime, COVEY_FOREVER) : NULL;
    hosts_waiter *waiter = call ? malloc(sizeof *waiter) : NULL;
    if (!waiter)
        return call_started(call, call ? fail_no_memory() : status);
    *waiter = (hosts_waiter){.entry = {.is_ready = hosts_are_enough, .wake = hosts_waiter_wake},
                             .job = job,
                             .count = count,
                             .call = call_retain(call)};
    wait_list_add(&job->leases->waiters, &job->lock, &waiter->entry);
    return &call->future;
}

void hosts_end_waits(local_job *job)
{
    job->leases->waits_ended = true;
    wait_list_wake(&job->leases->waiters, &job->lock);
}

/* The owners of that host's procs are told through their own spawns. */
static void on_lease_end(void *arg, uint32_t host, const Wire__RankFailure *failure)
{
    const member_group *hosts = arg;
    host_note_lost(hosts->job, hosts->agents[host].process);
    log_write(COVEY_LOG_INFO, "host %u has left the job: %s", host, failure ? failure->cause : "");
}

/*
 * A lease is a call to each new agent that is never answered. When it is cancelled, or this process
 * is lost, the agent ends.
 */
static covey_status hosts_lease(member_group *hosts, uint32_t first)
{
    assert_locked(&hosts->job->leases->lock);
    view added = {1, {{first, 1, {hosts->count - first}, {1}}}, {""}};
    cast_spec spec = {.operation = OPERATION_LEASE,
                      .timeout = COVEY_FOREVER,
                      .on_result = on_lease_end,
                      .arg = hosts};
    COVEY_TRY(route_to_view(hosts, &added, &spec.route));
    covey_future *lease = NULL;
    covey_status status = cast_issue(&spec, &lease);
    route_release(spec.route);
    if (lease && map_put(&hosts->job->leases->calls, first, lease) != COVEY_OK)
        covey_future_release(lease); /* its agents then end when they find this process gone */
    return status;
}

covey_status hosts_add(local_job *job, const covey_ref *agents, uint32_t count, bool leased)
{
    pthread_mutex_lock(&job->leases->lock);
    member_group *earlier = job->hosts, *hosts = NULL;
    covey_status status = job->closed ? fail(COVEY_STOPPED, "the job is ending")
                                      : members_of_hosts(job, earlier, agents, count, &hosts);
    if (status == COVEY_OK && leased)
        status = hosts_lease(hosts, hosts->count - count);
    if (status == COVEY_OK) {
        lock_take(&job->lock);
        job->hosts = hosts;
        lock_drop(&job->lock);
        if (earlier)
            hosts_note_newer(earlier, hosts);
    }
    pthread_mutex_unlock(&job->leases->lock);
    members_release(status == COVEY_OK ? earlier : hosts);
    wait_list_wake(&job->leases->waiters, &job->lock);
    return status;
}

covey_status hosts_serve_settings(covey_runtime *runtime, request *req)
{
    (void)runtime;
    char *entries[SETTING_TOTAL];
    Wire__Settings settings = WIRE__SETTINGS__INIT;
    settings.entries = entries;
    for (char **entry = environ; *entry && settings.n_entries < SETTING_TOTAL; entry++) {
        if (setting_is_shared(*entry))
            entries[settings.n_entries++] = *entry;
    }
    message_view reply = message_view_wrap(&settings.base);
    call_answer(req->call, &reply);
    return COVEY_OK;
}

covey_future *job_ask_settings(covey_ctx *ctx, covey_ref controller)
{
    return request_call(ctx, controller, OPERATION_SETTINGS, NULL, ctx->runtime->lease);
}

covey_status hosts_serve_offer(covey_runtime *runtime, request *req)
{
    local_job *job = runtime->job;
    arena memory = {0};
    const Covey__Ref *offered;
    covey_status status = decode_message(&covey__ref__descriptor, req->content.data,
                                         req->content.length, &memory, &offered);
    covey_ref agent = covey_ref_from_message(status == COVEY_OK ? offered : NULL);
    arena_clear(&memory);
    COVEY_TRY(status);
    net_address address = ref_address(&agent);
    if (address_is_loopback(&job->net->address) && !address_is_loopback(&address))
        return fail(COVEY_INVALID,
                    "the job listens on loopback only: start it with COVEY_ADDRESS set");
    COVEY_TRY(hosts_add(job, &agent, 1, true));
    (void)call_end(req->call, COVEY_OK, NULL, NULL);
    return COVEY_OK;
}

covey_future *job_offer_host(covey_ctx *ctx, covey_ref controller, covey_ref agent)
{
    Covey__Ref offered;
    covey_ref_to_message(agent, &offered);
    return request_call(ctx, controller, OPERATION_OFFER_HOST, &offered.base, ctx->runtime->lease);
}

static void on_lease_cancelled(future_watcher *watcher, covey_future *call)
{
    covey_runtime *runtime = ((covey_token *)call)->runtime;
    (void)actor_halt(runtime, ROOT_ACTOR, false);
    free(watcher);
}

covey_status hosts_serve_lease(covey_runtime *runtime, request *req)
{
    local_job *job = runtime->job;
    lock_take(&job->lock);
    job->leases->controller = req->from;
    lock_drop(&job->lock);
    future_watcher *watcher = malloc(sizeof *watcher);
    if (!watcher)
        return fail_no_memory();
    watcher->fire = on_lease_cancelled;
    future_watch(&req->call->future, watcher);
    return COVEY_OK;
}

covey_ref hosts_controller(local_job *job)
{
    lock_take(&job->lock);
    covey_ref controller = job->leases->controller;
    lock_drop(&job->lock);
    return controller;
}

bool hosts_note_leaving(local_job *job, uint64_t agent)
{
    host_note_lost(job, agent);
    member_group *hosts = job_hosts(job);
    bool none_left = true;
    for (uint32_t i = 0; hosts && none_left && i < hosts->count; i++)
        none_left = host_is_lost(job, hosts->agents[i].process);
    members_release(hosts);
    return none_left;
}

void hosts_close(local_job *job)
{
    pthread_mutex_lock(&job->leases->lock);
    lock_take(&job->lock);
    member_group *hosts = job->hosts;
    job->hosts = NULL;
    job->closed = true;
    lock_drop(&job->lock);
    pthread_mutex_unlock(&job->leases->lock);
    members_release(hosts);
    hosts_end_waits(job);
    MAP_FOR_EACH (entry, &job->leases->calls) {
        covey_future_cancel(entry->value);
        (void)covey_finish(entry->value);
    }
    map_clear(&job->leases->calls);
}
