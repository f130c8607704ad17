/* A publisher offers its set under an epoch, and tells readers whether that epoch still holds. */
#include "actors/buffer/buffer.h"
#include "actors/weights/block_digests.h"
#include "actors/weights/endpoint.h"
#include "actors/weights/readers.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/thread.h"
#include "rdma/link/backends.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* The latest publish. */
typedef struct {
    uint64_t request, version;
    uint64_t attachment; /* to the hub, in which it began */
    int64_t started;
    bool prepared; /* its sweep has run, or has failed with `error` */
    kept_error error;
    bool read; /* by any subscriber, to the end */
    covey_weights_report sent;
} latest_offer;

/* All but `endpoint`, `node` and `untaken` is the actor's own. */
typedef struct {
    covey_weights endpoint;
    list_node node;        /* in `process`, from its opening until its actor's cleanup */
    ARRAY(size_t) untaken; /* under the endpoint's lock */

    latest_offer offer;
    readers readers;
    bool bound;              /* `readers` has the endpoint's set */
    uint64_t names_hash;     /* of that set, or 0 */
    block_digests published; /* `expected` is from the latest publish, if that was kept */
    uint64_t rollbacks, first_version, highest_read; /* as in PublisherState */
} publisher;

/*
 * The process's publishers. Each joins the hub from a thread of its own, so two that were opened in
 * a row can get there in either order. Only here is it known which of them was the first.
 */
static struct {
    pthread_mutex_t lock;
    list_node publishers;
} process = {PTHREAD_MUTEX_INITIALIZER, {&process.publishers, &process.publishers}};

/* A forked child has none of its parent's publishers. */
static void process_forget(void)
{
    pthread_mutex_init(&process.lock, NULL);
    list_init(&process.publishers);
}

__attribute__((constructor)) static void forks_watch(void)
{
    (void)pthread_atfork(NULL, NULL, process_forget);
}

static publisher *publisher_of(covey_weights *endpoint)
{
    return CONTAINER_OF(endpoint, publisher, endpoint);
}

/* ---- The set ---- */

static covey_status bind_set(publisher *self, const covey_tensors **set)
{
    COVEY_TRY(endpoint_set(&self->endpoint, 0, set));
    if (!self->bound)
        COVEY_TRY(readers_bind(&self->readers, *set));
    self->bound = true;
    return COVEY_OK;
}

static void forget(covey_weights *endpoint, uint32_t copy)
{
    publisher *self = publisher_of(endpoint);
    block_digests_clear(&self->published);
    self->names_hash = 0;
    self->bound = self->bound &&
                  readers_bind(&self->readers, endpoint->replacements[copy]) == COVEY_OK &&
                  endpoint->replacements[copy];
}

/* Equal for ranks whose catalogs would be. */
static uint64_t names_hash(const covey_tensors *set)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < set->count; i = tensors_name_end(set, i)) {
        const covey_block *block = set->order[i].block;
        hash = hash_mix(hash_mix(hash ^ set->order[i].name_hash) ^ (uint64_t)block->layout.dtype);
        for (uint32_t d = 0; d < block->layout.dims; d++)
            hash = hash_mix(hash ^ (uint64_t)block->whole[d]);
    }
    return hash | 1;
}

/* ---- Offers ---- */

static void offer_begin(publisher *self, const sync_request *request)
{
    if (self->offer.read)
        self->highest_read = MAX(self->highest_read, self->offer.version);
    kept_clear(&self->offer.error);
    self->offer = (latest_offer){.request = request->id,
                                 .attachment = self->endpoint.hub.attachments,
                                 .version = request->version,
                                 .started = clock_now(),
                                 .sent.backend = ""};
    if (request->type == REQUEST_ROLL_BACK) {
        self->rollbacks++;
        self->first_version = self->highest_read = 0;
    }
}

static covey_status offer_prepare(publisher *self, bool keep)
{
    const covey_tensors *set;
    COVEY_TRY(bind_set(self, &set));
    COVEY_TRY(readers_sweep(&self->readers, self->offer.version));
    if (!keep)
        return COVEY_OK;
    COVEY_TRY(block_digests_init(&self->published, set));
    COVEY_TRY(block_digests_take(&self->published));
    memcpy(self->published.expected, self->published.actual, set->count * sizeof(uint64_t));
    return COVEY_OK;
}

static covey_status report(covey_weights *endpoint, Wire__Joining *joining)
{
    publisher *self = publisher_of(endpoint);
    Wire__PublisherState state = WIRE__PUBLISHER_STATE__INIT;
    const sync_request *request = endpoint->request;
    pthread_mutex_lock(&endpoint->lock);
    if (request && request->begun && !request->cancelled)
        endpoint->offered = request->id;
    state.epoch = endpoint->offered;
    pthread_mutex_unlock(&endpoint->lock);
    if ((state.open = state.epoch && request)) {
        if (self->offer.request != request->id)
            offer_begin(self, request);
        state.subscribers = request->options.subscribers;
        state.keep = request->options.keep;
        state.rolls_back = request->type == REQUEST_ROLL_BACK;
        state.expired = request->expired;
        state.resumed = self->offer.attachment != endpoint->hub.attachments;
    }
    state.joining = joining;
    state.version = self->offer.version;
    state.generation = endpoint->generation;
    state.rollbacks = self->rollbacks;
    state.first_version = self->first_version ? self->first_version : self->offer.version;
    state.highest_read = self->highest_read;
    state.delta = endpoint->delta;
    if (endpoint->sets[0]) {
        state.layout_hash = endpoint->sets[0]->layout_hash;
        state.names_hash = self->names_hash = self->names_hash ?: names_hash(endpoint->sets[0]);
    }
    covey_status status = covey_send(endpoint->ctx, endpoint->hub.ref, &state.base);
    /* After the send, so that subscribers who need nothing of the sweep read while it runs. */
    if (state.open && !self->offer.prepared) {
        self->offer.prepared = true;
        kept_catch(&self->offer.error, offer_prepare(self, state.keep));
    }
    return status;
}

/* Of a tensor's blocks on all ranks, the one with its first element speaks for it. */
static void warn_of_untaken(const covey_tensors *set, const size_t *indices, size_t count)
{
    static const int64_t zeros[COVEY_MAX_DIMS];
    const covey_block *first = NULL;
    size_t tensors = 0;
    for (size_t i = 0; i < count; i++) {
        const covey_block *block = &set->blocks[indices[i]];
        if (memcmp(block->start, zeros, block->layout.dims * sizeof *zeros) == 0 && !tensors++)
            first = block;
    }
    if (first)
        log_write(COVEY_LOG_WARNING,
                  "no subscriber takes %zu of the published tensors, such as \"%s\"", tensors,
                  NAME_TEXT(first->name));
}

static covey_status note_untaken(publisher *self)
{
    const covey_tensors *set = self->endpoint.sets[0];
    __typeof__(self->untaken) found = {0}, before = self->untaken;
    for (size_t i = 0; i < set->count; i++) {
        if (!readers_took(&self->readers, i) && ARRAY_ADD(&found, i) != COVEY_OK) {
            free(found.items);
            return COVEY_NO_MEMORY;
        }
    }
    if (found.count != before.count)
        warn_of_untaken(set, found.items, found.count);
    pthread_mutex_lock(&self->endpoint.lock);
    self->untaken = found;
    pthread_mutex_unlock(&self->endpoint.lock);
    free(before.items);
    return COVEY_OK;
}

static covey_status on_verdict(covey_ctx *ctx, endpoint_actor *actor,
                               const Wire__WeightsVerdict *verdict)
{
    (void)ctx;
    publisher *self = publisher_of(actor->endpoint);
    if (!verdict_is_current(&self->endpoint, verdict))
        return COVEY_OK;
    covey_status status =
        verdict->status == COVEY_OK ? kept_raise(&self->offer.error) : verdict->status;
    if (status == COVEY_OK && self->offer.read && !verdict->missed)
        status = note_untaken(self);
    if (verdict->status == COVEY_OK && !self->first_version)
        self->first_version = self->offer.version;
    self->offer.sent.holders = verdict->holders;
    self->offer.sent.missed = verdict->missed;
    self->offer.sent.time = clock_now() - self->offer.started;
    pthread_mutex_lock(&self->endpoint.lock);
    self->endpoint.last = self->offer.sent;
    pthread_mutex_unlock(&self->endpoint.lock);
    endpoint_finish(&self->endpoint, status);
    return COVEY_OK;
}

/* ---- Subscribers' questions ---- */

static covey_status on_describe(covey_ctx *ctx, endpoint_actor *actor,
                                const Wire__DescribeCopy *describe)
{
    publisher *self = publisher_of(actor->endpoint);
    const covey_tensors *set;
    covey_tensors *view;
    COVEY_TRY(bind_set(self, &set));
    if (!describe->n_dtypes)
        return reply_description(ctx, set);
    COVEY_TRY(readers_view(&self->readers, describe->dtypes, describe->n_dtypes, &view));
    covey_status status = reply_description(ctx, view);
    covey_tensors_release(view);
    return status;
}

static covey_status on_add_reader(covey_ctx *ctx, endpoint_actor *actor, const Wire__AddReader *add)
{
    publisher *self = publisher_of(actor->endpoint);
    Wire__ReaderAdded added = WIRE__READER_ADDED__INIT;
    if (add->generation != self->endpoint.generation)
        return fail(COVEY_STALE, "publisher %u has been given other memory", self->endpoint.rank);
    COVEY_TRY(bind_set(self, &(const covey_tensors *){NULL}));
    COVEY_TRY(readers_add(&self->readers, add, &added.reader));
    return covey_reply(ctx, &added.base);
}

/* For a reader that was added after the offer's sweep. */
static covey_status catch_up(publisher *self, set_reader *late)
{
    COVEY_TRY(reader_sweep_late(&self->readers, late));
    if (self->endpoint.request)
        return COVEY_OK;
    /* The offer is a kept one, so the values that were just swept may not be the version's. */
    covey_status status = block_digests_take(&self->published);
    const covey_block *changed =
        status == COVEY_OK ? block_digests_difference(&self->published, &(size_t){0}) : NULL;
    if (changed)
        status = fail_changed_since_publish(changed);
    if (status != COVEY_OK)
        late->swept = 0;
    return status;
}

static void note_sent(publisher *self, set_reader *asker, const Wire__AwaitBuckets *await)
{
    const covey_transport *transport = self->endpoint.transport;
    covey_weights_report *sent = &self->offer.sent;
    int backend = backend_find(transport, await->backend);
    sent->delta = await->patched && (sent->delta || !self->offer.read);
    sent->bytes += await->bytes;
    if (backend >= 0 && await->bytes)
        sent->backend = backend_table(transport, backend)->name;
    self->offer.read = true;
    asker->closed = self->readers.offer;
}

static covey_status check_offered(covey_weights *endpoint, uint64_t epoch)
{
    pthread_mutex_lock(&endpoint->lock);
    bool offered = epoch && endpoint->offered == epoch;
    pthread_mutex_unlock(&endpoint->lock);
    return offered ? COVEY_OK
                   : fail(COVEY_STALE, "publisher %u took the version back before it had been read",
                          endpoint->rank);
}

static covey_status on_await(covey_ctx *ctx, endpoint_actor *actor, const Wire__AwaitBuckets *await)
{
    covey_weights *endpoint = actor->endpoint;
    publisher *self = publisher_of(endpoint);
    COVEY_TRY(check_offered(endpoint, await->epoch));
    if (!endpoint->request && !await->checks)
        return fail(COVEY_STALE, "the publish of rank %u ended during the read", endpoint->rank);
    COVEY_TRY(kept_raise(&self->offer.error));
    COVEY_TRY(endpoint_set(endpoint, 0, &(const covey_tensors *){NULL}));
    set_reader *asker;
    COVEY_TRY(readers_find(&self->readers, await->reader, &asker));
    if (asker->swept != self->readers.offer)
        COVEY_TRY(catch_up(self, asker));
    COVEY_TRY(check_offered(endpoint, await->epoch)); /* it may have gone during that sweep */
    Wire__Buckets buckets = WIRE__BUCKETS__INIT;
    patch_message patch;
    buckets.count = ALL_BUCKETS;
    buckets.patch = patch_describe(self->readers.patches, asker->patch, &patch);
    if (await->closing) {
        buckets.digests = asker->digests;
        buckets.n_digests = asker->pieces.count;
        note_sent(self, asker, await);
    }
    return covey_reply(ctx, &buckets.base);
}

/* ---- Life ---- */

static void stop(covey_weights *endpoint)
{
    publisher *self = publisher_of(endpoint);
    (void)readers_bind(&self->readers, NULL);
    block_digests_clear(&self->published);
    kept_clear(&self->offer.error);
    pthread_mutex_lock(&endpoint->lock);
    free(self->untaken.items);
    self->untaken.count = 0;
    pthread_mutex_unlock(&endpoint->lock);
    pthread_mutex_lock(&process.lock);
    list_remove(&self->node);
    pthread_mutex_unlock(&process.lock);
}

COVEY_ACTOR(weights_publisher, endpoint_actor, ENDPOINT_HANDLERS,
            COVEY_ON(Wire__WeightsVerdict, wire__weights_verdict, on_verdict),
            COVEY_ON(Wire__DescribeCopy, wire__describe_copy, on_describe),
            COVEY_ON(Wire__AddReader, wire__add_reader, on_add_reader),
            COVEY_ON(Wire__AwaitBuckets, wire__await_buckets, on_await));

static const endpoint_role publisher_role = {.type = &weights_publisher,
                                             .report = report,
                                             .abandon = endpoint_finish,
                                             .forget = forget,
                                             .stop = stop};

static bool same_place(const covey_weights *first, const covey_weights *second)
{
    return first->first_hub.process && covey_ref_equal(first->first_hub, second->first_hub) &&
           first->rank == second->rank && strcmp(first->model, second->model) == 0;
}

static covey_status publisher_open(covey_ctx *ctx, const covey_weights *start,
                                   const covey_hub_address *reconnect, covey_tensors *tensors,
                                   covey_weights **weights)
{
    assert_locked(&process.lock);
    LIST_FOR_EACH (node, &process.publishers) {
        covey_weights *other = &CONTAINER_OF(node, publisher, node)->endpoint;
        if (same_place(other, start) && endpoint_is_live(other))
            return fail_rank_taken(start->rank);
    }
    publisher *self = calloc(1, sizeof *self);
    if (!self)
        return fail_no_memory();
    self->endpoint = *start;
    list_init(&self->readers.all);
    COVEY_TRY(endpoint_open(ctx, &self->endpoint, reconnect, tensors, NULL, weights));
    list_append(&process.publishers, &self->node);
    return COVEY_OK;
}

covey_status covey_weights_publisher(covey_ctx *ctx, covey_ref hub, covey_tensors *tensors,
                                     const covey_publisher_options *given, covey_weights **weights)
{
    covey_publisher_options options;
    covey_weights start = {.role = &publisher_role, .first_hub = hub};
    COVEY_TRY(options_copy(given, sizeof options, &options));
    COVEY_TRY(check_job_tensors(ctx, tensors));
    COVEY_TRY(endpoint_place(ctx, options.rank, options.ranks, &start));
    COVEY_TRY(name_copy(options.model, "model", start.model));
    start.delta = options.delta;
    if (!weights)
        return fail(COVEY_INVALID, "the place for the publisher is NULL");
    pthread_mutex_lock(&process.lock);
    covey_status status = publisher_open(ctx, &start, options.reconnect, tensors, weights);
    pthread_mutex_unlock(&process.lock);
    return status;
}

static covey_future *submit(covey_weights *endpoint, request_type type, uint64_t version,
                            const covey_sync_options *options)
{
    if (!version)
        return future_ended(fail(COVEY_INVALID, "versions start at 1"));
    return endpoint_submit(endpoint, &publisher_role, type, version, options);
}

covey_future *covey_weights_publish(covey_weights *endpoint, uint64_t version,
                                    const covey_sync_options *options)
{
    return submit(endpoint, REQUEST_PUBLISH, version, options);
}

covey_future *covey_weights_roll_back(covey_weights *endpoint, uint64_t version,
                                      const covey_sync_options *options)
{
    return submit(endpoint, REQUEST_ROLL_BACK, version, options);
}

size_t covey_weights_untaken(covey_weights *endpoint, size_t *indices, size_t capacity)
{
    if (!endpoint || endpoint->role != &publisher_role)
        return 0;
    const publisher *self = publisher_of(endpoint);
    pthread_mutex_lock(&endpoint->lock);
    size_t count = self->untaken.count;
    for (size_t i = 0; indices && i < count && i < capacity; i++)
        indices[i] = self->untaken.items[i];
    pthread_mutex_unlock(&endpoint->lock);
    return count;
}

void covey_weights_withdraw(covey_weights *endpoint)
{
    if (!endpoint || endpoint->role != &publisher_role)
        return;
    pthread_mutex_lock(&endpoint->lock);
    if (endpoint->open)
        endpoint->open->cancelled = true;
    /* If the wake fails, a reader or the next publish tells the hub. */
    if (endpoint->open || endpoint->offered)
        (void)endpoint_wake(endpoint);
    endpoint->offered = 0;
    pthread_mutex_unlock(&endpoint->lock);
}
