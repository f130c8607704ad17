/*
 * Threads add spans to one of two buffers, and a thread of the recorder's own sends the other. It
 * has its own connection, so that tracing neither loads nor traces the job's links. Nothing waits
 * for it: what does not fit is counted as dropped.
 */
#include "actors/inspect/recorder.h"

#include "actor/runtime.h"
#include "base/clock.h"
#include "base/future.h"
#include "base/log.h"
#include "base/old_libc.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/dialer.h"
#include "conn/packet.h"
#include "rdma/transfer/snapshot.h"
#include "wire/inspect.pb-c.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define BUFFER_SPANS 65536
#define BATCH_SPANS 256
#define SEND_EVERY COVEY_MILLISECONDS(100)
#define CLOCK_PROBES 8

typedef struct {
    int64_t began, ended;
    uint64_t bytes;
    uint32_t thread;
    covey_status status;
    Wire__TraceBatch__Span__Kind kind;
    char name[92];
} span;

struct recorder {
    tracer hooks;
    char name[RECORDER_NAME_BYTES];
    shared_secret secret;
    net_address launcher;
    covey_duration patience;
    pthread_t thread;
    _Atomic uint32_t nudges; /* a futex */
    _Atomic bool finishing;

    small_lock lock;
    span *filling;
    size_t count;
    uint64_t dropped;

    /* The recorder's thread alone. */
    span *sending;
    conn_stream *stream;
    int64_t clock_offset;
    covey_future *dialed;
};

/* ---- Recording ---- */

static void nudge(recorder *self)
{
    self->nudges++;
    futex_wake(&self->nudges, 1);
}

static void record(recorder *self, span *made, const char *first, const char *between,
                   const char *second)
{
    static _Thread_local uint32_t thread;
    made->thread = thread ? thread : (thread = (uint32_t)thread_id());
    made->ended = clock_now();
    (void)snprintf(made->name, sizeof made->name, "%s%s%s", first, between, second);
    lock_take(&self->lock);
    if (self->count < BUFFER_SPANS)
        self->filling[self->count++] = *made;
    else
        self->dropped++;
    bool filling_up = self->count == BUFFER_SPANS / 4;
    lock_drop(&self->lock);
    if (filling_up)
        nudge(self);
}

static recorder *recorder_of(covey_runtime *runtime)
{
    return CONTAINER_OF(runtime_tracer(runtime), recorder, hooks);
}

static void on_handler(covey_ctx *actor, const char *name, int64_t began)
{
    span made = {.kind = WIRE__TRACE_BATCH__SPAN__KIND__HANDLER, .began = began};
    record(recorder_of(actor->runtime), &made, actor->type->name, ".", name ? name : "");
}

static void on_call(covey_runtime *runtime, const char *type, int64_t began, covey_status status)
{
    span made = {.kind = WIRE__TRACE_BATCH__SPAN__KIND__CALL, .began = began, .status = status};
    record(recorder_of(runtime), &made, "call", " ", type);
}

static void on_transfer(void *arg, const transfer_report *report, covey_status status)
{
    span made = {.kind = WIRE__TRACE_BATCH__SPAN__KIND__TRANSFER,
                 .began = clock_now() - report->age,
                 .bytes = report->bytes,
                 .status = status};
    record(arg, &made, report->operation, report->backend ? " on " : "",
           report->backend ? report->backend : "");
}

void recorder_watch_transport(recorder *self, covey_transport *transport)
{
    if (self)
        transport_observe(transport, on_transfer, self);
}

/* ---- Sending ---- */

static void on_dialed(void *arg, conn_stream *stream, covey_status status)
{
    recorder *self = arg;
    self->stream = stream;
    future_settle(self->dialed, status);
}

static void dial_begin(void *arg)
{
    recorder *self = arg;
    connect_options options = {self->dialed->loop, &self->secret, PURPOSE_TRACE, on_dialed,
                               .arg = self};
    net_dial *dial;
    covey_status status =
        dial_start(&options, dial_target_tcp(&self->launcher), clock_after(self->patience), &dial);
    if (status != COVEY_OK)
        on_dialed(self, NULL, status);
}

/* On a loop of its own: the runtime's may stop before a short-lived process has connected. */
static covey_status launcher_connect(recorder *self)
{
    event_loop *loop;
    COVEY_TRY(loop_create("covey-trace", &loop));
    self->dialed = future_create(loop);
    if (self->dialed)
        loop_call(loop, dial_begin, self);
    covey_status status = self->dialed ? covey_wait(self->dialed) : fail_no_memory();
    loop_stop(loop);
    covey_future_release(self->dialed);
    loop_release(loop);
    return status;
}

/* The answer also says that the launcher has taken everything before it. */
static covey_status launcher_clock(recorder *self, int64_t *now)
{
    Wire__TraceBatch probe = WIRE__TRACE_BATCH__INIT;
    probe.probe = true;
    probe.process = self->name;
    COVEY_TRY(packet_send(self->stream, &probe.base, clock_after(self->patience)));
    arena memory = {0};
    Wire__TraceClock *answer;
    covey_status status = packet_receive(self->stream, &wire__trace_clock__descriptor,
                                         clock_after(self->patience), &memory, &answer);
    if (status == COVEY_OK)
        *now = answer->now;
    arena_clear(&memory);
    return status;
}

/*
 * Takes the offset from the quickest round trip, which has the least error. If the launcher's time
 * falls inside that trip, the two are taken to share a clock.
 */
static covey_status clock_align(recorder *self)
{
    covey_duration best = COVEY_FOREVER;
    for (int i = 0; i < CLOCK_PROBES; i++) {
        int64_t before = clock_now(), theirs;
        COVEY_TRY(launcher_clock(self, &theirs));
        covey_duration trip = clock_now() - before;
        if (trip < best) {
            best = trip;
            bool same_clock = theirs >= before && theirs <= before + trip;
            self->clock_offset = same_clock ? 0 : theirs - (before + trip / 2);
        }
    }
    return COVEY_OK;
}

static covey_status send_batch(recorder *self, span *spans, size_t count, uint64_t dropped)
{
    Wire__TraceBatch__Span items[BATCH_SPANS], *list[BATCH_SPANS];
    for (size_t i = 0; i < count; i++) {
        wire__trace_batch__span__init(list[i] = &items[i]);
        items[i].kind = spans[i].kind;
        items[i].began = spans[i].began + self->clock_offset;
        items[i].duration = spans[i].ended - spans[i].began;
        items[i].name = spans[i].name;
        items[i].thread = spans[i].thread;
        items[i].status = spans[i].status;
        items[i].bytes = spans[i].bytes;
    }
    Wire__TraceBatch batch = WIRE__TRACE_BATCH__INIT;
    batch.spans = list;
    batch.n_spans = count;
    batch.dropped = dropped;
    return packet_send(self->stream, &batch.base, clock_after(self->patience));
}

static covey_status send_recorded(recorder *self)
{
    lock_take(&self->lock);
    span *spans = self->filling;
    size_t count = self->count;
    uint64_t dropped = self->dropped;
    self->filling = self->sending;
    self->count = self->dropped = 0;
    lock_drop(&self->lock);
    self->sending = spans;
    for (size_t sent = 0; sent < count; sent += BATCH_SPANS) {
        size_t left = count - sent;
        COVEY_TRY(send_batch(self, spans + sent, left < BATCH_SPANS ? left : BATCH_SPANS,
                             sent ? 0 : dropped));
    }
    return COVEY_OK;
}

static covey_status send_until_finished(recorder *self)
{
    COVEY_TRY(launcher_connect(self));
    COVEY_TRY(clock_align(self));
    for (;;) {
        uint32_t nudges = self->nudges;
        bool last = self->finishing;
        COVEY_TRY(send_recorded(self));
        if (last)
            return launcher_clock(self, &(int64_t){0});
        futex_wait(&self->nudges, nudges, clock_after(SEND_EVERY));
    }
}

static void *sender_main(void *arg)
{
    recorder *self = arg;
    if (send_until_finished(self) != COVEY_OK)
        log_write(COVEY_LOG_WARNING, "the trace of %s is cut short: %s", self->name, covey_error());
    conn_stream_close(self->stream);
    return NULL;
}

void recorder_free(recorder *self)
{
    if (!self)
        return;
    free(self->filling);
    free(self->sending);
    free(self);
}

covey_status recorder_start(covey_runtime *runtime, const char *name, const shared_secret *secret,
                            recorder **started)
{
    recorder *self = malloc(sizeof *self);
    if (!self)
        return fail_no_memory();
    *self = (recorder){.hooks = {.handler = on_handler, .call = on_call},
                       .secret = *secret,
                       .patience = runtime->lease,
                       .filling = calloc(BUFFER_SPANS, sizeof(span)),
                       .sending = calloc(BUFFER_SPANS, sizeof(span))};
    (void)snprintf(self->name, sizeof self->name, "%s", name);
    covey_status status = self->filling && self->sending
                              ? address_parse(setting_text(SETTING_TRACE_TO), 0, &self->launcher)
                              : fail_no_memory();
    if (status == COVEY_OK)
        status = thread_start("covey-trace", sender_main, self, &self->thread);
    if (status != COVEY_OK) {
        recorder_free(self);
        return status;
    }
    runtime->tracer = &self->hooks;
    *started = self;
    return COVEY_OK;
}

void recorder_finish(recorder *self)
{
    if (!self)
        return;
    self->finishing = true;
    nudge(self);
    pthread_join(self->thread, NULL);
}
