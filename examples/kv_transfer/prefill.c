/*
 * The prefill service: writes each request's KV pages into the pages that decode has granted.
 *
 *     COVEY_SECRET_FILE=secret kv_prefill 127.0.0.1:7700
 */
#include "cache.h"
#include "kv.pb-c.h"

#include <covey/covey.h>
#include <covey/plan.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    covey_transport *transport;
    covey_buffer *pages; /* one layer of one request */
} Prefiller;

static covey_status on_start(covey_ctx *ctx, Prefiller *self, const Hello *hello)
{
    (void)hello;
    COVEY_TRY(covey_transport_of(ctx, &self->transport));
    return covey_buffer_alloc(self->transport, sizeof(Page[REQUEST_PAGES]), NULL, &self->pages);
}

static covey_status on_hello(covey_ctx *ctx, Prefiller *self, const Hello *hello)
{
    (void)hello;
    Peer peer = PEER__INIT;
    peer.id = covey_transport_id(self->transport);
    return covey_reply(ctx, &peer.base);
}

static covey_status write_layer(Prefiller *self, const Prefill *prefill, const covey_handle *grant,
                                uint64_t layer)
{
    uint32_t local[REQUEST_PAGES];
    Page *pages = covey_buffer_data(self->pages);
    for (uint32_t i = 0; i < prefill->n_pages; i++)
        page_fill(pages[local[i] = i], page_stamp(prefill->request, layer, i));

    covey_pages array = {.local = covey_buffer_view(self->pages),
                         .remote = grant,
                         .offset = layer * sizeof(Page[DECODE_PAGES]),
                         .page_bytes = sizeof(Page)};
    covey_notification done = {.tag = LAYER_TAG, .length = sizeof(LayerDone)};
    memcpy(done.payload, &(LayerDone){prefill->request, layer}, sizeof(LayerDone));
    covey_plan *plan;
    COVEY_TRY(covey_plan_create_paged(self->transport, COVEY_WRITE, &array, 1, &plan));
    covey_future *written =
        covey_plan_run_pages(plan, local, prefill->pages, prefill->n_pages,
                             COVEY_OPTIONS(covey_transfer_options, .notify = &done));
    covey_plan_destroy(plan);
    return covey_finish(written);
}

/* An aborted request ends here with COVEY_STALE, which goes to its caller. */
static covey_status on_prefill(covey_ctx *ctx, Prefiller *self, const Prefill *prefill)
{
    covey_handle grant;
    COVEY_TRY(covey_handle_from_message(prefill->grant, &grant));
    if (prefill->n_pages > REQUEST_PAGES)
        return covey_fail(COVEY_LIMIT, "a request has at most %d pages", REQUEST_PAGES);
    for (uint64_t layer = 0; layer < LAYERS; layer++)
        COVEY_TRY(write_layer(self, prefill, &grant, layer));
    return covey_reply(ctx, NULL);
}

static void on_end(covey_ctx *ctx, Prefiller *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_buffer_drop(self->pages, 0));
}

COVEY_ACTOR(prefiller, Prefiller, COVEY_INIT(Hello, hello, on_start),
            COVEY_ON(Hello, hello, on_hello), COVEY_ON(Prefill, prefill, on_prefill),
            COVEY_CLEANUP(on_end), COVEY_DEDICATED);

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    if (argc != 2 || argv[1][0] == '-')
        return covey_fail(COVEY_INVALID, "usage: COVEY_SECRET_FILE=FILE kv_prefill HOST:PORT");
    covey_ref service;
    uint16_t port;
    COVEY_TRY(covey_spawn(ctx, &prefiller, NULL, &service));
    COVEY_TRY(covey_publish(ctx, "prefill", service));
    COVEY_TRY(covey_listen(ctx, argv[1], &port));
    printf("listening on port %u\n", port);
    (void)fflush(stdout);
    return covey_finish(covey_monitor(ctx, service));
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES());
}
