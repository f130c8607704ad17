#include "actors/weights/endpoint.h"

#include "actors/buffer/buffer.h"
#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"
#include "rdma/gpu/memory.h"
#include "rdma/tensors/set.h"

#include <covey/mesh.h>
#include <stdlib.h>
#include <string.h>

/* How long after its deadline a request waits for the hub to say what held it up. */
#define VERDICT_GRACE COVEY_SECONDS(2)

static void end_release(covey_weights *end)
{
    if (atomic_fetch_sub(&end->references, 1) != 1)
        return;
    covey_future_release(end->closed);
    pthread_mutex_destroy(&end->lock);
    free(end->lost_cause);
    free(end);
}

/* An actor that has yet to start, or is ending, looks at the handle by itself. */
covey_status end_wake(covey_weights *end)
{
    Wire__WeightsWake wake = WIRE__WEIGHTS_WAKE__INIT;
    covey_status status =
        end->ctx ? covey_send(end->ctx, covey_self(end->ctx), &wake.base) : COVEY_OK;
    if (status == COVEY_FULL || status == COVEY_NO_MEMORY) {
        COVEY_AUTO covey_future *timer = covey_timer(end->ctx, &wake.base, 0, 0);
        status = future_status(timer);
    }
    return status == COVEY_NO_MEMORY ? fail_no_memory() : COVEY_OK;
}

/* ---- Requests, on the program's side ---- */

typedef struct {
    gpu_job job;
    covey_future *future;
} stream_gate;

static void on_stream_done(gpu_job *job, covey_status status)
{
    stream_gate *gate = CONTAINER_OF(job, stream_gate, job);
    future_settle(gate->future, status);
    free(gate);
}

static covey_status open_gate(covey_weights *end, sync_request *request)
{
    uint64_t gpus;
    COVEY_TRY(end_check_memory(end, &gpus));
    gpu_order order =
        gpu_order_of(request->options.after_stream, request->options.after_event, gpus);
    if (!gpu_order_waits(&order))
        return COVEY_OK;
    if (!end->gates)
        COVEY_TRY(gpu_queue_create(&end->gates));
    stream_gate *gate = malloc(sizeof *gate);
    if (!gate || !(request->gate = future_create(NULL))) {
        free(gate);
        return fail_no_memory();
    }
    *gate = (stream_gate){{.done = on_stream_done}, request->gate};
    covey_status status = gpu_queue_after(end->gates, &order, &gate->job);
    if (status == COVEY_PENDING)
        return COVEY_OK;
    on_stream_done(&gate->job, status);
    return status;
}

static void request_destroy(covey_future *future)
{
    sync_request *request = (sync_request *)future;
    covey_future_release(request->gate);
    end_release(request->end);
    free(request);
}

static void request_cancel(covey_future *future)
{
    sync_request *request = (sync_request *)future;
    pthread_mutex_lock(&request->end->lock);
    request->cancelled = true;
    (void)end_wake(request->end); /* or the request ends in its own time */
    pthread_mutex_unlock(&request->end->lock);
}

static const future_kind request_kind = {.destroy = request_destroy, .cancel = request_cancel};

static covey_status request_admit(covey_weights *end, sync_request *request)
{
    if (end->lost != COVEY_OK)
        return fail(end->lost, "%s", end->lost_cause ? end->lost_cause : "the end is closed");
    if (end->open)
        return fail(COVEY_INVALID, "this end's last publish or update has not ended yet");
    if (end->replacing)
        return fail(COVEY_INVALID, "this end's covey_weights_replace() has not ended yet");
    if (end->offered)
        return fail(COVEY_INVALID, "the last version is still on offer: call "
                                   "covey_weights_withdraw() before changing the weights");
    COVEY_TRY(open_gate(end, request));
    COVEY_TRY(end_wake(end));
    request->id = ++end->requests;
    end->open = request;
    return COVEY_OK;
}

covey_future *end_submit(covey_weights *end, const end_role *role, uint64_t version,
                         const covey_sync_options *given)
{
    covey_sync_options options;
    covey_status status = options_copy(given, sizeof options, &options);
    if (status != COVEY_OK)
        return future_ended(status);
    if (!end || end->role != role)
        return future_ended(fail(COVEY_INVALID, "publishing takes a publisher, and updating a "
                                                "subscriber"));
    sync_request *request = calloc(1, sizeof *request);
    if (!request)
        return future_ended(fail_no_memory());
    future_init(&request->future, &request_kind, NULL);
    atomic_fetch_add(&end->references, 1);
    request->end = end;
    request->version = version;
    request->options = options;
    request->deadline =
        clock_after(options.timeout ? options.timeout : setting_number(SETTING_WEIGHTS_TIMEOUT));
    pthread_mutex_lock(&end->lock);
    status = request_admit(end, request);
    pthread_mutex_unlock(&end->lock);
    if (status != COVEY_OK)
        future_settle(&request->future, status);
    return &request->future;
}

covey_status covey_weights_update_result(covey_future *update, uint64_t *version)
{
    COVEY_TRY(covey_wait_for(update, 0));
    if (update->kind != &request_kind || !((sync_request *)update)->reached || !version)
        return fail(COVEY_INVALID,
                    "the future is not an update's, or the place for its version is NULL");
    *version = ((sync_request *)update)->reached;
    return COVEY_OK;
}

/* ---- Requests, on the actor's side ---- */

void end_finish(covey_weights *end, covey_status status)
{
    sync_request *request = end->request;
    covey_future *timer = request->timer;
    end->request = NULL;
    pthread_mutex_lock(&end->lock);
    end->open = NULL;
    if (status != COVEY_OK || !request->options.keep)
        end->offered = 0;
    pthread_mutex_unlock(&end->lock);
    future_settle(&request->future, status);
    covey_future_cancel(timer);
    covey_future_release(timer);
    end_report(end);
}

bool end_hears(const covey_weights *end, const Wire__WeightsVerdict *verdict)
{
    if (verdict->status != COVEY_OK)
        (void)covey_fail(verdict->status, "%s", verdict->cause);
    return end->request && end->request->id == verdict->request;
}

/* Continuations name their request by number, since it may have ended meanwhile. */
static sync_request *request_named(const covey_weights *end, void *arg)
{
    return end->request && end->request->id == (uintptr_t)arg ? end->request : NULL;
}

static covey_status on_deadline(covey_ctx *ctx, void *state, covey_future *timer, void *arg);

static covey_status start_timer(covey_weights *end, covey_duration delay)
{
    sync_request *request = end->request;
    covey_future_release(request->timer);
    request->timer = covey_timer(end->ctx, NULL, delay, 0);
    if (future_status(request->timer) == COVEY_NO_MEMORY)
        return fail_no_memory();
    return covey_then(end->ctx, covey_future_retain(request->timer), on_deadline,
                      (void *)(uintptr_t)request->id, NULL);
}

static covey_status on_deadline(covey_ctx *ctx, void *state, covey_future *timer, void *arg)
{
    (void)ctx, (void)timer;
    covey_weights *end = ((end_actor *)state)->end;
    sync_request *request = request_named(end, arg);
    if (!request)
        return COVEY_OK;
    if (request->expired || !request->begun) {
        end->role->abandon(end, fail(COVEY_DEADLINE, "the deadline passed while waiting for %s",
                                     request->begun ? "the hub of the weights" : "the GPU's work"));
        return COVEY_OK;
    }
    request->expired = true;
    end_report(end);
    return end->request ? start_timer(end, VERDICT_GRACE) : COVEY_OK;
}

static covey_status on_gate(covey_ctx *ctx, void *state, covey_future *gate, void *arg)
{
    (void)ctx;
    covey_weights *end = ((end_actor *)state)->end;
    if (!request_named(end, arg))
        return COVEY_OK;
    covey_status status = covey_wait_for(gate, 0);
    end->request->begun = status == COVEY_OK;
    if (status == COVEY_OK)
        end_report(end);
    else
        end->role->abandon(end, status);
    return COVEY_OK;
}

static covey_status request_take(covey_weights *end, sync_request *request)
{
    end->request = request;
    if (request->gate)
        COVEY_TRY(covey_then(end->ctx, covey_future_retain(request->gate), on_gate,
                             (void *)(uintptr_t)request->id, NULL));
    else
        request->begun = true;
    end_report(end);
    if (!end->request || request->deadline == COVEY_FOREVER)
        return COVEY_OK;
    int64_t now = clock_now();
    return start_timer(end, request->deadline > now ? request->deadline - now : 0);
}

covey_status end_on_wake(covey_ctx *ctx, end_actor *self, const Wire__WeightsWake *wake)
{
    (void)wake;
    covey_weights *end = self->end;
    pthread_mutex_lock(&end->lock);
    sync_request *open = end->open;
    bool closing = end->closing;
    pthread_mutex_unlock(&end->lock);
    if (closing)
        return covey_exit(ctx, COVEY_OK);
    end_take_replacements(end);
    if (open && !end->request)
        COVEY_TRY(request_take(end, open));
    else
        end_report(end);
    if (end->request && end->request->cancelled)
        end->role->abandon(end, fail(COVEY_CANCELLED, "the publish or update was cancelled"));
    return COVEY_OK;
}

/* ---- The hub ---- */

/* Fails the open request, and all later ones, with `status` and covey_error(). */
static void end_lose(covey_weights *end, covey_status status)
{
    pthread_mutex_lock(&end->lock);
    if (end->lost == COVEY_OK) {
        end->lost = status;
        end->lost_cause = strdup(covey_error());
    }
    end->request = end->open;
    pthread_mutex_unlock(&end->lock);
    if (end->request)
        end->role->abandon(end, status);
}

static covey_status on_room(covey_ctx *ctx, void *state, covey_future *room, void *arg)
{
    (void)ctx, (void)room, (void)arg;
    covey_weights *end = ((end_actor *)state)->end;
    end->report_waits = false;
    end_report(end);
    return COVEY_OK;
}

void end_report(covey_weights *end)
{
    if (end->lost != COVEY_OK || end->report_waits)
        return;
    covey_status status = end->role->report(end, !end->joined);
    end->joined |= status == COVEY_OK;
    /* Any other failure means that the hub has gone, which its monitor is about to say. */
    if (status != COVEY_FULL && status != COVEY_NO_MEMORY)
        return;
    status = covey_then(end->ctx, covey_room(end->ctx, end->hub), on_room, NULL, NULL);
    end->report_waits = status == COVEY_OK;
    if (status != COVEY_OK && end->request) /* the hub would never hear of it */
        end->role->abandon(end, status);
}

static covey_status on_hub_gone(covey_ctx *ctx, void *state, covey_future *monitor, void *arg)
{
    (void)ctx, (void)arg;
    covey_status status = covey_wait_for(monitor, 0);
    end_lose(((end_actor *)state)->end,
             status == COVEY_OK
                 ? fail(COVEY_STOPPED, "the hub of the weights has stopped")
                 : fail(COVEY_PEER_LOST, "the hub of the weights is lost: %s", covey_error()));
    return COVEY_OK;
}

covey_status end_on_dismissal(covey_ctx *ctx, end_actor *self,
                              const Wire__WeightsDismissal *dismissal)
{
    (void)ctx;
    end_lose(self->end, fail(status_never_ok(dismissal->status), "%s", dismissal->cause));
    return COVEY_OK;
}

covey_status end_on_undelivered(covey_ctx *ctx, end_actor *self, const Covey__Undelivered *note)
{
    (void)ctx;
    if (covey_ref_equal(covey_ref_from_message(note->to), self->end->hub))
        end_lose(self->end,
                 fail(COVEY_PEER_LOST, "the hub of the weights is lost: %s", note->reason));
    return COVEY_OK;
}

/* ---- Life ---- */

covey_status end_on_start(covey_ctx *ctx, end_actor *self, const Wire__WeightsWake *wake)
{
    covey_weights *end = self->end;
    pthread_mutex_lock(&end->lock);
    end->ctx = ctx;
    pthread_mutex_unlock(&end->lock);
    end->hub_monitor = covey_monitor(ctx, end->hub);
    COVEY_TRY(covey_then(ctx, covey_future_retain(end->hub_monitor), on_hub_gone, NULL, NULL));
    end_report(end);
    return end_on_wake(ctx, self, wake);
}

void end_on_cleanup(covey_ctx *ctx, end_actor *self, covey_status status, const char *cause)
{
    (void)ctx;
    covey_weights *end = self->end;
    end->role->stop(end);
    end_lose(end, status == COVEY_NO_MEMORY
                      ? fail(status, "%s", cause)
                      : fail(COVEY_STOPPED,
                             "this end of the weights was closed, or its owner has ended"));
    pthread_mutex_lock(&end->lock);
    end->ctx = NULL;
    end->ended = true;
    end->offered = end->current_version = 0;
    end->current = NULL;
    pthread_mutex_unlock(&end->lock);
    gpu_queue_destroy(end->gates);
    covey_future_cancel(end->hub_monitor);
    covey_future_release(end->hub_monitor);
    end_release_sets(end);
    future_settle(end->closed, COVEY_OK);
    end_release(end);
}

covey_status fail_rank_taken(uint32_t rank)
{
    return fail(COVEY_INVALID,
                "rank %u of this hub has a live publisher already: close that one first, or use "
                "another hub for another model",
                rank);
}

covey_status end_place(covey_ctx *ctx, size_t rank, size_t ranks, covey_weights *end)
{
    if (!ranks && rank)
        return fail(COVEY_INVALID, "the options give a rank, and so need `ranks` too");
    if (!ranks) {
        rank = covey_rank(ctx);
        ranks = covey_rank_count(ctx);
    }
    if (ranks > RANKS_MOST)
        return fail(COVEY_LIMIT, "weight sync takes at most %d ranks, not %zu", RANKS_MOST, ranks);
    if (rank >= ranks)
        return fail(COVEY_OUT_OF_BOUNDS, "there is no rank %zu of %zu", rank, ranks);
    end->rank = (uint32_t)rank;
    end->ranks = (uint32_t)ranks;
    return COVEY_OK;
}

covey_status end_open(covey_ctx *ctx, covey_weights *end, covey_tensors *tensors,
                      covey_tensors *spare, covey_weights **result)
{
    if (!(end->closed = future_create(NULL))) {
        free(end);
        return fail_no_memory();
    }
    end->references = 2;
    end->copies = spare ? 2 : 1;
    end->transport = tensors->transport;
    pthread_mutex_init(&end->lock, NULL);
    end->sets[0] = covey_tensors_retain(tensors);
    end->sets[1] = covey_tensors_retain(spare);
    end->last = (covey_weights_report){.backend = ""};
    covey_status status = covey_spawn(
        ctx, end->role->type, COVEY_OPTIONS(covey_spawn_options, .state = &(end_actor){end}), NULL);
    if (status == COVEY_OK) {
        *result = end;
        return COVEY_OK;
    }
    end_release_sets(end);
    future_settle(end->closed, COVEY_OK);
    end->references = 1;
    end_release(end);
    return status;
}

covey_future *covey_weights_close(covey_weights *end)
{
    if (!end)
        return future_ended(COVEY_OK);
    pthread_mutex_lock(&end->lock);
    end->closing = true;
    covey_status status = end_wake(end);
    pthread_mutex_unlock(&end->lock);
    covey_future *closed =
        status == COVEY_OK ? covey_future_retain(end->closed) : future_ended(status);
    end_release(end);
    return closed;
}

covey_status covey_weights_last(covey_weights *end, covey_weights_report *report)
{
    if (!end || !report || report->size < sizeof report->size)
        return fail(COVEY_INVALID,
                    "the end or the report is NULL, or the report's size is not set");
    pthread_mutex_lock(&end->lock);
    covey_weights_report last = end->last;
    pthread_mutex_unlock(&end->lock);
    last.size = report->size;
    memcpy(report, &last, last.size < sizeof last ? last.size : sizeof last);
    return COVEY_OK;
}
