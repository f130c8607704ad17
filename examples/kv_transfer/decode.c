/*
 * The decode service: grants pages of its cache for each request, and has prefill write them. It
 * aborts some requests after their first layer, and reuses their pages as soon as the grant is
 * revoked. Every page is checked before its next use, so a late write would be seen.
 *
 *     COVEY_SECRET_FILE=secret kv_decode 127.0.0.1:7700 10000
 */
#include "cache.h"
#include "kv.pb-c.h"

#include <covey/covey.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    IN_FLIGHT = 4,
    ABORT_EVERY = 5
};

typedef enum {
    FREE,
    WRITING,
    REVOKING
} Stage;

typedef struct {
    Stage stage;
    uint64_t id;
    covey_grant *grant;
    uint32_t pages[REQUEST_PAGES];
    size_t page_count;
} Request;

typedef struct {
    const char *address;
    uint64_t wanted, started, served, aborted, lost;
    covey_ref prefill;
    covey_peer peer; /* 0 while there is no prefill service */
    covey_buffer *cache;
    Request requests[IN_FLIGHT];
    uint32_t free_pages[DECODE_PAGES]; /* a ring */
    uint64_t taken, returned;
    uint64_t stamps[DECODE_PAGES]; /* what decode last put in each page */
} Decoder;

static covey_status connect_to_prefill(covey_ctx *ctx, Decoder *self);
static covey_status admit(covey_ctx *ctx, Decoder *self);

/* ---- Pages ---- */

static uint64_t *page_at(const Decoder *self, uint64_t layer, uint32_t page)
{
    return ((Page *)covey_buffer_data(self->cache))[layer * DECODE_PAGES + page];
}

static covey_status check_page(const Decoder *self, uint64_t layer, uint32_t page, uint64_t stamp)
{
    const uint64_t *words = page_at(self, layer, page);
    if (words[0] == stamp && memcmp(words, words + 1, sizeof(Page) - sizeof *words) == 0)
        return COVEY_OK;
    return covey_fail(COVEY_CORRUPT, "page %" PRIu32 " of layer %" PRIu64 " is wrong", page, layer);
}

static covey_status check_untouched(const Decoder *self, uint32_t page)
{
    for (uint64_t layer = 0; layer < LAYERS; layer++)
        COVEY_TRY(check_page(self, layer, page, self->stamps[page]));
    return COVEY_OK;
}

/* ---- Requests ---- */

static covey_status on_revoked(covey_ctx *ctx, void *state, covey_future *revoke, void *arg)
{
    Decoder *self = state;
    Request *request = arg;
    COVEY_TRY(covey_wait(revoke));
    for (size_t i = 0; i < request->page_count; i++) { /* decode's own tokens go there at once */
        uint32_t page = request->pages[i];
        self->stamps[page] = ~request->id;
        for (uint64_t layer = 0; layer < LAYERS; layer++)
            page_fill(page_at(self, layer, page), self->stamps[page]);
        self->free_pages[self->returned++ % DECODE_PAGES] = page;
    }
    request->stage = FREE;
    return admit(ctx, self);
}

static covey_status retire(covey_ctx *ctx, Request *request, uint64_t *count)
{
    covey_grant *grant = request->grant;
    request->grant = NULL;
    request->stage = REVOKING;
    ++*count;
    return covey_then(ctx, covey_grant_revoke(grant, COVEY_FOREVER), on_revoked, request, NULL);
}

static Request *being_written(Decoder *self, uint64_t id)
{
    for (Request *request = self->requests; request < self->requests + IN_FLIGHT; request++)
        if (request->stage == WRITING && request->id == id)
            return request;
    return NULL;
}

static covey_status on_written(covey_ctx *ctx, Decoder *self, const Covey__Written *written)
{
    LayerDone done;
    if (written->payload.len != sizeof done || written->sender != self->peer)
        return COVEY_OK;
    memcpy(&done, written->payload.data, sizeof done);
    Request *request = being_written(self, done.request);
    if (!request || done.layer >= LAYERS)
        return COVEY_OK;
    for (size_t i = 0; i < request->page_count; i++)
        COVEY_TRY(check_page(self, done.layer, request->pages[i],
                             page_stamp(request->id, done.layer, i)));
    if (request->id % ABORT_EVERY == 0)
        return retire(ctx, request, &self->aborted);
    return done.layer == LAYERS - 1 ? retire(ctx, request, &self->served) : COVEY_OK;
}

/* A request that is still wanted fails only if prefill has gone, so the others go with it. */
static covey_status give_up_prefill(covey_ctx *ctx, Decoder *self)
{
    printf("prefill is lost: %s\n", covey_error());
    (void)fflush(stdout);
    self->peer = 0;
    for (Request *request = self->requests; request < self->requests + IN_FLIGHT; request++)
        if (request->stage == WRITING)
            COVEY_TRY(retire(ctx, request, &self->lost));
    return connect_to_prefill(ctx, self);
}

static covey_status on_prefilled(covey_ctx *ctx, void *state, covey_future *call, void *id)
{
    covey_status status = covey_wait(call);
    if (status == COVEY_OK || !being_written(state, (uintptr_t)id))
        return COVEY_OK;
    return status == COVEY_PEER_LOST || status == COVEY_NOT_DELIVERED ? give_up_prefill(ctx, state)
                                                                      : status;
}

static covey_status on_prefill_gone(covey_ctx *ctx, void *state, covey_future *monitor, void *peer)
{
    Decoder *self = state;
    (void)covey_wait(monitor);
    return self->peer == (uintptr_t)peer ? give_up_prefill(ctx, self) : COVEY_OK;
}

static covey_status start_request(covey_ctx *ctx, Decoder *self, Request *request)
{
    *request = (Request){.stage = WRITING, .id = ++self->started};
    if (request->id % 1000 == 0) {
        printf("%" PRIu64 " requests so far\n", request->id);
        (void)fflush(stdout);
    }
    request->page_count = 1 + request->id * 5 % REQUEST_PAGES;
    covey_span spans[LAYERS * REQUEST_PAGES], *span = spans;
    for (size_t i = 0; i < request->page_count; i++) {
        uint32_t page = request->pages[i] = self->free_pages[self->taken++ % DECODE_PAGES];
        COVEY_TRY(check_untouched(self, page));
        for (uint64_t layer = 0; layer < LAYERS; layer++)
            *span++ = (covey_span){(layer * DECODE_PAGES + page) * sizeof(Page), sizeof(Page)};
    }
    COVEY_TRY(covey_grant_create(self->cache, self->peer, spans, (size_t)(span - spans),
                                 COVEY_WRITE, &request->grant));
    Covey__Handle grant;
    Prefill prefill = PREFILL__INIT;
    prefill.request = request->id;
    prefill.pages = request->pages;
    prefill.n_pages = request->page_count;
    covey_handle_to_message(covey_grant_handle(request->grant), prefill.grant = &grant);
    return covey_then(ctx, covey_call(ctx, self->prefill, &prefill.base, COVEY_SECONDS(60)),
                      on_prefilled, (void *)(uintptr_t)request->id, NULL);
}

/* Starts requests while there is room, and ends the service after the last. */
static covey_status admit(covey_ctx *ctx, Decoder *self)
{
    bool idle = true;
    for (Request *request = self->requests; request < self->requests + IN_FLIGHT; request++) {
        if (request->stage == FREE && self->peer && self->started - self->lost < self->wanted)
            COVEY_TRY(start_request(ctx, self, request));
        idle &= request->stage == FREE;
    }
    if (!idle || self->started - self->lost < self->wanted)
        return COVEY_OK;
    for (uint32_t page = 0; page < DECODE_PAGES; page++)
        COVEY_TRY(check_untouched(self, page));
    printf("%" PRIu64 " requests: %" PRIu64 " served, %" PRIu64 " aborted, %" PRIu64
           " tried again; no reused page was overwritten\n",
           self->wanted, self->served, self->aborted, self->lost);
    return covey_exit(ctx, COVEY_OK);
}

/* ---- Finding prefill ---- */

static covey_status on_peer(covey_ctx *ctx, void *state, covey_future *hello, void *arg)
{
    (void)arg;
    Decoder *self = state;
    if (covey_wait(hello) != COVEY_OK)
        return connect_to_prefill(ctx, self);
    self->peer = COVEY_REPLY(hello, 0, Peer, peer)->id;
    COVEY_TRY(covey_then(ctx, covey_monitor(ctx, self->prefill), on_prefill_gone,
                         (void *)(uintptr_t)self->peer, NULL));
    return admit(ctx, self);
}

static covey_status on_found(covey_ctx *ctx, void *state, covey_future *lookup, void *arg)
{
    Decoder *self = state;
    covey_status status = covey_wait(lookup);
    if (status != COVEY_OK)
        return status == COVEY_DEADLINE ? status : connect_to_prefill(ctx, self);
    self->prefill = covey_ref_from_message(COVEY_REPLY(lookup, 0, Covey__Ref, covey__ref));
    Hello hello = HELLO__INIT;
    return covey_then(ctx, covey_call(ctx, self->prefill, &hello.base, COVEY_SECONDS(60)), on_peer,
                      arg, NULL);
}

static covey_status on_connected(covey_ctx *ctx, void *state, covey_future *connect, void *arg)
{
    (void)state;
    COVEY_TRY(covey_wait(connect));
    covey_ref service = covey_ref_from_message(COVEY_REPLY(connect, 0, Covey__Ref, covey__ref));
    return covey_then(ctx, covey_lookup(ctx, service, "prefill", COVEY_SECONDS(60)), on_found, arg,
                      NULL);
}

static covey_status connect_to_prefill(covey_ctx *ctx, Decoder *self)
{
    return covey_then(ctx, covey_connect(ctx, self->address, COVEY_SECONDS(60)), on_connected, NULL,
                      NULL);
}

static covey_status on_start(covey_ctx *ctx, Decoder *self, const Hello *hello)
{
    (void)hello;
    covey_transport *transport;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(
        covey_buffer_alloc(transport, sizeof(Page[LAYERS][DECODE_PAGES]), NULL, &self->cache));
    for (; self->returned < DECODE_PAGES; self->returned++) /* scattered, as in a cache in use */
        self->free_pages[self->returned] = self->returned * 101 % DECODE_PAGES;
    COVEY_TRY(covey_receive_writes(ctx, LAYER_TAG));
    return connect_to_prefill(ctx, self);
}

static void on_end(covey_ctx *ctx, Decoder *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    for (size_t i = 0; i < IN_FLIGHT; i++)
        covey_future_release(covey_grant_revoke(self->requests[i].grant, 0));
    covey_future_release(covey_buffer_drop(self->cache, 0));
}

COVEY_ACTOR(decoder, Decoder, COVEY_INIT(Hello, hello, on_start),
            COVEY_ON(Covey__Written, covey__written, on_written), COVEY_CLEANUP(on_end));

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    char *end = "";
    long long requests = argc == 3 ? strtoll(argv[2], &end, 10) : 10000;
    if (argc < 2 || argc > 3 || argv[1][0] == '-' || *end || requests < 1)
        return covey_fail(COVEY_INVALID,
                          "usage: COVEY_SECRET_FILE=FILE kv_decode HOST:PORT [REQUESTS]");
    Decoder state = {.address = argv[1], .wanted = (uint64_t)requests};
    covey_ref service;
    COVEY_TRY(
        covey_spawn(ctx, &decoder, COVEY_OPTIONS(covey_spawn_options, .state = &state), &service));
    return covey_finish(covey_monitor(ctx, service));
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES());
}
