/* The file is a bare JSON array, which viewers read even if a killed launcher left it unclosed. */
#include "launcher/inspect/timeline.h"

#include "base/clock.h"
#include "base/limits.h"
#include "base/status.h"
#include "conn/dialer.h"
#include "conn/packet.h"
#include "launcher/support/cli.h"
#include "wire/inspect.pb-c.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

struct timeline {
    const char *path;
    FILE *file;
    event_loop *loop;
    net_listener *listener;
    list_node sources;
    int source_count;
    int64_t began;
    uint64_t events, dropped;
};

/* One process. Its number stands in for its pid, which another host may repeat. */
typedef struct {
    list_node node;
    timeline *owner;
    packet_reader input;
    int number;
    bool named;
} source;

/* Takes the event. One that could not be made counts as dropped. */
static void event_write(timeline *self, json_t *event)
{
    char text[4096];
    size_t length =
        event ? json_dumpb(event, text, sizeof text, JSON_COMPACT | JSON_REAL_PRECISION(15)) : 0;
    json_decref(event);
    if (length && length <= sizeof text)
        fprintf(self->file, "%s\n%.*s", self->events++ ? "," : "", (int)length, text);
    else
        self->dropped++;
}

static double microseconds(covey_duration duration)
{
    return (double)duration / 1000;
}

/* Handlers nest on their threads. Calls and transfers overlap, so they are asynchronous events. */
static void span_write(const source *from, const Wire__TraceBatch__Span *span)
{
    timeline *self = from->owner;
    double began = microseconds((covey_duration)((uint64_t)span->began - self->began));
    if (span->kind == WIRE__TRACE_BATCH__SPAN__KIND__HANDLER) {
        event_write(self,
                    json_pack("{ss ss so si si sf sf}", "ph", "X", "cat", "handler", "name",
                              json_text(span->name), "pid", from->number, "tid", (int)span->thread,
                              "ts", began, "dur", microseconds(span->duration)));
        return;
    }
    bool call = span->kind == WIRE__TRACE_BATCH__SPAN__KIND__CALL;
    json_t *details = json_pack("{ss}", "status", covey_status_name(span->status));
    if (!call)
        json_object_set_new(details, "bytes", json_integer((json_int_t)span->bytes));
    char id[24];
    snprintf(id, sizeof id, "0x%" PRIx64, self->events);
    for (int end = 0; end < 2; end++)
        event_write(self, json_pack("{ss ss so si si sf s{ss} so*}", "ph", end ? "e" : "b", "cat",
                                    call ? "call" : "transfer", "name", json_text(span->name),
                                    "pid", from->number, "tid", (int)span->thread, "ts",
                                    began + (end ? microseconds(span->duration) : 0), "id2",
                                    "local", id, "args", end ? NULL : details));
}

static void on_batch(packet_reader *input, const void *message)
{
    source *from = CONTAINER_OF(input, source, input);
    const Wire__TraceBatch *batch = message;
    if (batch->probe) {
        Wire__TraceClock answer = WIRE__TRACE_CLOCK__INIT;
        answer.now = clock_now();
        (void)packet_send(input->stream, &answer.base, answer.now);
    }
    if (!from->named)
        event_write(from->owner,
                    json_pack("{ss ss si s{so}}", "ph", "M", "name", "process_name", "pid",
                              from->number, "args", "name", json_text(batch->process)));
    from->named = true;
    from->owner->dropped += batch->dropped;
    for (size_t i = 0; i < batch->n_spans; i++)
        span_write(from, batch->spans[i]);
}

static void on_source_ended(packet_reader *input, const char *fault)
{
    (void)fault;
    source *from = CONTAINER_OF(input, source, input);
    list_remove(&from->node);
    free(from);
}

static void on_connected(void *arg, conn_stream *stream, covey_status status)
{
    (void)status;
    timeline *self = arg;
    source *from = malloc(sizeof *from);
    if (!from) {
        conn_stream_close(stream);
        return;
    }
    *from = (source){.owner = self,
                     .number = ++self->source_count,
                     .input = {.type = &wire__trace_batch__descriptor,
                               .take = on_batch,
                               .ended = on_source_ended}};
    if (packet_reader_open(&from->input, self->loop, stream) == COVEY_OK)
        list_append(&self->sources, &from->node);
    else
        free(from);
}

covey_status timeline_create(const char *path, timeline **created)
{
    timeline *self = malloc(sizeof *self);
    if (!self)
        return fail_no_memory();
    *self = (timeline){.path = path, .file = fopen(path, "we"), .began = clock_now()};
    if (!self->file) {
        covey_status status = fail_errno(errno, "cannot write the trace %s", path);
        free(self);
        return status;
    }
    list_init(&self->sources);
    fputc('[', self->file);
    *created = self;
    return COVEY_OK;
}

covey_status timeline_listen(timeline *self, event_loop *loop, const shared_secret *secret,
                             net_address bind, net_address advertise)
{
    int fd;
    bind.port = 0;
    raise_descriptor_limit();
    COVEY_TRY(listen_socket_open(&bind, &fd));
    self->loop = loop;
    connect_options options = {loop, secret, PURPOSE_TRACE, on_connected, .arg = self};
    COVEY_TRY(listener_start(&options, fd, &self->listener));
    char text[ADDRESS_TEXT_BYTES];
    advertise.port = bind.port;
    return setenv("COVEY_TRACE_TO", address_format(&advertise, text), true) == 0 ? COVEY_OK
                                                                                 : fail_no_memory();
}

covey_status timeline_finish(timeline *self)
{
    if (!self)
        return COVEY_OK;
    listener_close(self->listener);
    for (list_node *node; (node = list_shift(&self->sources));) {
        source *from = CONTAINER_OF(node, source, node);
        from->input.ended = NULL;
        packet_reader_drain(&from->input);
        packet_reader_close(&from->input);
        free(from);
    }
    if (self->dropped)
        complain("the trace lacks %" PRIu64 " spans, which came faster than they could be written",
                 self->dropped);
    fputs("\n]\n", self->file);
    bool failed = ferror(self->file);
    failed |= fclose(self->file) != 0;
    struct stat written;
    if (failed && lstat(self->path, &written) == 0 && S_ISREG(written.st_mode))
        (void)unlink(self->path); /* cut short, it is not JSON */
    covey_status status =
        failed ? fail(COVEY_IO, "cannot write all of the trace %s; is the disk full?", self->path)
               : COVEY_OK;
    free(self);
    return status;
}
