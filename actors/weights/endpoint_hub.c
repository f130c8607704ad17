/*
 * An endpoint's link with its hub. When the hub is lost, an endpoint that has an address looks
 * there until it finds one again. One that has only a reference asks that hub once more, since the
 * loss may have been a pause of either process, and then once for each later request.
 */
#include "actors/weights/endpoint.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/status.h"

#include <covey/job.h>

/* Between two tries at an address. covey_connect() itself waits for a service to listen. */
#define RETRY_DELAY COVEY_MILLISECONDS(200)

/* Runs `then` when `future` ends, unless the link has gone on to another by then. */
static covey_status watch(covey_weights *endpoint, covey_future *future, covey_then_fn *then)
{
    covey_future *before = endpoint->hub.watch;
    endpoint->hub.watch = future;
    covey_future_cancel(before);
    covey_future_release(before);
    return covey_then(endpoint->ctx, covey_future_retain(future), then, NULL, NULL);
}

/* The endpoint of a continuation's state, or NULL if `future` is not the one that it watches. */
static covey_weights *watcher_of(void *state, const covey_future *future)
{
    covey_weights *endpoint = ((endpoint_actor *)state)->endpoint;
    return endpoint->hub.watch == future && endpoint->lost.status == COVEY_OK ? endpoint : NULL;
}

void endpoint_leave_hub(covey_weights *endpoint)
{
    covey_future_cancel(endpoint->hub.watch);
    covey_future_release(endpoint->hub.watch);
    kept_clear(&endpoint->hub.loss);
}

/* ---- Reporting ---- */

void endpoint_lose(covey_weights *endpoint, covey_status status)
{
    pthread_mutex_lock(&endpoint->lock);
    kept_catch(&endpoint->lost, status);
    endpoint->request = endpoint->open;
    pthread_mutex_unlock(&endpoint->lock);
    if (endpoint->request)
        endpoint->role->abandon(endpoint, status);
}

static covey_status on_room(covey_ctx *ctx, void *state, covey_future *room, void *arg)
{
    (void)ctx, (void)room, (void)arg;
    covey_weights *endpoint = ((endpoint_actor *)state)->endpoint;
    endpoint->hub.report_waits = false;
    endpoint_report(endpoint);
    return COVEY_OK;
}

void endpoint_report(covey_weights *endpoint)
{
    hub_link *hub = &endpoint->hub;
    if (endpoint->role->work)
        endpoint->role->work(endpoint);
    if (endpoint->lost.status != COVEY_OK || hub->state != HUB_ATTACHED || hub->report_waits)
        return;
    Wire__Joining joining = WIRE__JOINING__INIT;
    joining.model = endpoint->model;
    joining.group = endpoint->group;
    joining.rank = endpoint->rank;
    joining.ranks = endpoint->ranks;
    joining.opened = endpoint->opened;
    joining.attachment = hub->attachments;
    covey_status status = endpoint->role->report(endpoint, hub->joined ? NULL : &joining);
    hub->joined |= status == COVEY_OK;
    /* Any other failure means that the hub has gone, which its monitor is about to say. */
    if (status != COVEY_FULL && status != COVEY_NO_MEMORY)
        return;
    status = covey_then(endpoint->ctx, covey_room(endpoint->ctx, hub->ref), on_room, NULL, NULL);
    hub->report_waits = status == COVEY_OK;
    if (status != COVEY_OK && endpoint->request) /* the hub would never hear of the request */
        endpoint->role->abandon(endpoint, status);
}

covey_status endpoint_on_rejoin(covey_ctx *ctx, endpoint_actor *self,
                                const Wire__WeightsRejoin *rejoin)
{
    (void)ctx, (void)rejoin;
    self->endpoint->hub.joined = false;
    endpoint_report(self->endpoint);
    return COVEY_OK;
}

covey_status endpoint_on_eviction(covey_ctx *ctx, endpoint_actor *self,
                                  const Wire__WeightsEviction *eviction)
{
    (void)ctx;
    endpoint_lose(self->endpoint, fail(status_never_ok(eviction->status), "%s", eviction->cause));
    return COVEY_OK;
}

bool endpoint_is_live(covey_weights *endpoint)
{
    pthread_mutex_lock(&endpoint->lock);
    bool live = !endpoint->closing && endpoint->lost.status == COVEY_OK;
    pthread_mutex_unlock(&endpoint->lock);
    return live;
}

covey_status endpoint_on_probe(covey_ctx *ctx, endpoint_actor *self,
                               const Wire__WeightsProbe *probe)
{
    (void)probe;
    return endpoint_is_live(self->endpoint) ? covey_reply(ctx, NULL)
                                            : fail(COVEY_STOPPED, "it is being closed");
}

/* ---- Losing the hub, and finding it ---- */

static covey_then_fn on_hub_gone, on_delay_over;

static covey_status attach(covey_weights *endpoint, covey_ref ref)
{
    hub_link *hub = &endpoint->hub;
    hub->state = HUB_ATTACHED;
    hub->ref = ref;
    hub->attachments++;
    hub->joined = false;
    kept_clear(&hub->loss);
    COVEY_TRY(watch(endpoint, covey_monitor(endpoint->ctx, ref), on_hub_gone));
    endpoint_report(endpoint);
    return COVEY_OK;
}

/* Keeps `status` and covey_error() as the cause, and waits a moment. */
static covey_status retry_later(covey_weights *endpoint, covey_status status)
{
    kept_clear(&endpoint->hub.loss);
    kept_catch(&endpoint->hub.loss, status);
    return watch(endpoint, covey_timer(endpoint->ctx, NULL, RETRY_DELAY, 0), on_delay_over);
}

/* The reference that a covey_connect() or covey_lookup() gave. */
static covey_status found_ref(covey_future *search, covey_ref *ref)
{
    COVEY_TRY(covey_wait_for(search, 0));
    const Covey__Ref *message = COVEY_REPLY(search, 0, Covey__Ref, covey__ref);
    if (!message)
        return COVEY_CORRUPT;
    *ref = covey_ref_from_message(message);
    return COVEY_OK;
}

static covey_status on_looked_up(covey_ctx *ctx, void *state, covey_future *lookup, void *arg)
{
    (void)ctx, (void)arg;
    covey_weights *endpoint = watcher_of(state, lookup);
    covey_ref ref;
    if (!endpoint)
        return COVEY_OK;
    covey_status status = found_ref(lookup, &ref);
    return status == COVEY_OK ? attach(endpoint, ref) : retry_later(endpoint, status);
}

static covey_status on_connected(covey_ctx *ctx, void *state, covey_future *connect, void *arg)
{
    (void)arg;
    covey_weights *endpoint = watcher_of(state, connect);
    covey_ref service;
    if (!endpoint)
        return COVEY_OK;
    covey_status status = found_ref(connect, &service);
    if (status != COVEY_OK)
        return retry_later(endpoint, status);
    return watch(endpoint, covey_lookup(ctx, service, endpoint->hub_name, COVEY_FOREVER),
                 on_looked_up);
}

/* Each try is short, so that the address's name is looked up anew for a hub that has moved. */
static covey_status connect_to_address(covey_weights *endpoint)
{
    return watch(endpoint, covey_connect(endpoint->ctx, endpoint->hub_address, COVEY_SECONDS(5)),
                 on_connected);
}

static covey_status on_delay_over(covey_ctx *ctx, void *state, covey_future *timer, void *arg)
{
    (void)ctx, (void)arg;
    covey_weights *endpoint = watcher_of(state, timer);
    return endpoint ? connect_to_address(endpoint) : COVEY_OK;
}

static covey_status on_probed(covey_ctx *ctx, void *state, covey_future *probe, void *arg)
{
    (void)ctx, (void)arg;
    covey_weights *endpoint = watcher_of(state, probe);
    if (!endpoint)
        return COVEY_OK;
    if (future_status(probe) == COVEY_OK)
        return attach(endpoint, endpoint->hub.ref);
    endpoint->hub.state = HUB_ABSENT;
    if (endpoint->request && endpoint->request->type != REQUEST_VERIFY)
        endpoint->role->abandon(endpoint, kept_raise(&endpoint->hub.loss));
    return COVEY_OK;
}

covey_status endpoint_find_hub(covey_weights *endpoint)
{
    hub_link *hub = &endpoint->hub;
    if (!hub->attachments && (endpoint->first_hub.process || !endpoint->hub_address))
        return attach(endpoint, endpoint->first_hub);
    hub->state = HUB_SOUGHT;
    if (endpoint->hub_address) {
        kept_set(&hub->loss, COVEY_PEER_LOST, "none has answered at %s", endpoint->hub_address);
        return connect_to_address(endpoint);
    }
    Wire__WeightsProbe probe = WIRE__WEIGHTS_PROBE__INIT;
    return watch(
        endpoint,
        covey_call(endpoint->ctx, hub->ref, &probe.base, setting_number(SETTING_WEIGHTS_STALL)),
        on_probed);
}

/* `status` and covey_error() say how. */
static covey_status hub_lost(covey_weights *endpoint, covey_status status)
{
    if (!endpoint->hub_address) {
        kept_catch(&endpoint->hub.loss, status);
        return endpoint_find_hub(endpoint);
    }
    log_write(COVEY_LOG_WARNING, "%s; looking for it at %s", covey_error(), endpoint->hub_address);
    endpoint->hub.state = HUB_SOUGHT;
    COVEY_TRY(retry_later(endpoint, status));
    endpoint_report(endpoint);
    return COVEY_OK;
}

static covey_status on_hub_gone(covey_ctx *ctx, void *state, covey_future *monitor, void *arg)
{
    (void)ctx, (void)arg;
    covey_weights *endpoint = watcher_of(state, monitor);
    if (!endpoint)
        return COVEY_OK;
    covey_status status = covey_wait_for(monitor, 0);
    if (status == COVEY_NO_MEMORY)
        return status;
    return hub_lost(
        endpoint, status == COVEY_OK
                      ? fail(COVEY_STOPPED, "the hub of the weights has stopped")
                      : fail(COVEY_PEER_LOST, "the hub of the weights is lost: %s", covey_error()));
}

covey_status endpoint_on_undelivered(covey_ctx *ctx, endpoint_actor *self,
                                     const Covey__Undelivered *note)
{
    (void)ctx;
    covey_weights *endpoint = self->endpoint;
    if (endpoint->hub.state != HUB_ATTACHED || endpoint->lost.status != COVEY_OK ||
        !covey_ref_equal(covey_ref_from_message(note->to), endpoint->hub.ref))
        return COVEY_OK;
    return hub_lost(endpoint,
                    fail(COVEY_PEER_LOST, "the hub of the weights is lost: %s", note->reason));
}
