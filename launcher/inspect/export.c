/* Surveys for programs: JSON, and Prometheus's text format. Both are kept compatible. */
#include "base/clock.h"
#include "base/text.h"
#include "launcher/inspect/view.h"
#include "launcher/support/cli.h"

#include <inttypes.h>
#include <string.h>

/* ---- JSON. Jansson passes a NULL on, so that one failure makes the whole NULL. ---- */

/* Text, since many readers keep numbers as doubles. */
static json_t *id_json(uint64_t id)
{
    return id ? json_sprintf("%016" PRIx64, id) : json_null();
}

static json_t *text_or_null(const char *text)
{
    return text && *text ? json_text(text) : json_null();
}

static json_t *peer_json(const survey *taken, uint64_t transport)
{
    const surveyed *peer = map_get(&taken->by_transport, transport);
    return id_json(peer ? peer->root.process : 0);
}

/* Takes `item`. */
static void list_add(json_t **list, json_t *item)
{
    if (json_array_append_new(*list, item) != 0) {
        json_decref(*list);
        *list = NULL;
    }
}

static json_t *actors_json(const Wire__Snapshot *snapshot)
{
    json_t *list = json_array();
    for (size_t i = 0; i < snapshot->n_actors; i++) {
        const Wire__Snapshot__Actor *actor = snapshot->actors[i];
        list_add(&list, json_pack("{so so so ss sI so sf}", "id", id_json(actor->id), "owner",
                                  id_json(actor->owner), "type", json_text(actor->type), "state",
                                  actor_state(snapshot, actor), "mailbox_bytes",
                                  (json_int_t)actor->mailbox_bytes, "handler",
                                  text_or_null(actor->handler), "handler_seconds",
                                  clock_seconds(actor->handler_age)));
    }
    return list;
}

static json_t *calls_json(const Wire__Snapshot *snapshot)
{
    json_t *list = json_array();
    for (size_t i = 0; i < snapshot->n_calls; i++) {
        const Wire__Snapshot__Call *call = snapshot->calls[i];
        list_add(&list,
                 json_pack("{sI sI so so so so sf}", "ranks", (json_int_t)call->ranks,
                           "ranks_awaited", (json_int_t)call->ranks_awaited, "caller",
                           id_json(call->caller), "callee_process", id_json(call->callee_process),
                           "callee", id_json(call->callee), "type", text_or_null(call->type),
                           "seconds", clock_seconds(call->age)));
    }
    return list;
}

static json_t *transfers_json(const survey *taken, const Wire__Snapshot *snapshot)
{
    json_t *list = json_array();
    for (size_t i = 0; i < snapshot->n_transfers; i++) {
        const Wire__Snapshot__Transfer *each = snapshot->transfers[i];
        list_add(&list,
                 json_pack("{so so so so sI sI sf}", "peer", peer_json(taken, each->peer),
                           "operation", json_text(each->operation), "backend",
                           text_or_null(each->backend), "state", json_text(each->state), "bytes",
                           (json_int_t)each->bytes, "bytes_done", (json_int_t)each->bytes_done,
                           "seconds", clock_seconds(each->age)));
    }
    return list;
}

static json_t *links_json(const survey *taken, const Wire__Snapshot *snapshot)
{
    json_t *list = json_array();
    for (size_t i = 0; i < snapshot->n_links; i++) {
        const Wire__Snapshot__Link *link = snapshot->links[i];
        list_add(&list, json_pack("{so so sI sI}", "peer", peer_json(taken, link->peer), "backend",
                                  text_or_null(link->backend), "bytes_written",
                                  (json_int_t)link->bytes_written, "bytes_read",
                                  (json_int_t)link->bytes_read));
    }
    return list;
}

static json_t *snapshot_json(const survey *taken, const Wire__Snapshot *snapshot)
{
    return json_pack("{so sI sf sf sI sI sI so so so so}", "host", json_text(snapshot->host), "pid",
                     (json_int_t)snapshot->pid, "seconds", clock_seconds(snapshot->age),
                     "cpu_seconds", clock_seconds(snapshot->cpu_time), "resident_bytes",
                     (json_int_t)snapshot->resident_bytes, "registered_bytes",
                     (json_int_t)snapshot->buffer_bytes, "actor_count",
                     (json_int_t)snapshot->actor_count, "actors", actors_json(snapshot), "calls",
                     calls_json(snapshot), "transfers", transfers_json(taken, snapshot), "links",
                     links_json(taken, snapshot));
}

static void processes_add(const survey *taken, const surveyed *process, uint64_t parent,
                          json_t **list)
{
    json_t *object =
        json_pack("{so so ss so so}", "id", id_json(process->root.process), "parent",
                  id_json(parent), "role", role_name(process->role), "rank",
                  text_or_null(process->label), "silent", text_or_null(process->silence));
    if (process->snapshot &&
        json_object_update_new(object, snapshot_json(taken, process->snapshot)) != 0) {
        json_decref(object);
        object = NULL;
    }
    if (!process->snapshot && process->listed && process->listed->pid)
        json_object_set_new(object, "pid", json_integer(process->listed->pid));
    list_add(list, object);
    for (const surveyed *below = process->first_below; below; below = below->next_beside)
        processes_add(taken, below, process->root.process, list);
}

json_t *survey_json(const survey *taken)
{
    json_t *processes = json_array();
    processes_add(taken, taken->controller, 0, &processes);
    return json_pack("{si so sI so}", "pid", taken->job.pid, "program",
                     json_text(taken->job.program), "started", (json_int_t)taken->job.started,
                     "processes", processes);
}

/* ---- Prometheus ---- */

typedef struct {
    const char *name, *type, *help;
    size_t offset; /* of a 64-bit field, in the snapshot or in each of its links */
    double scale;
} metric;

#define FIELD(name) offsetof(Wire__Snapshot, name)

static const metric process_metrics[] = {
    {"cpu_seconds_total", "counter", "CPU time used.", FIELD(cpu_time), 1e-9},
    {"resident_bytes", "gauge", "Resident memory.", FIELD(resident_bytes), 1},
    {"actors", "gauge", "Live actors.", FIELD(actor_count), 1},
    {"running_handlers", "gauge", "Handlers that are running.", FIELD(running_count), 1},
    {"oldest_handler_seconds", "gauge", "The age of the oldest running handler.",
     FIELD(oldest_handler_age), 1e-9},
    {"mailbox_bytes", "gauge", "Mail that has not been handled.", FIELD(mailbox_bytes), 1},
    {"open_calls", "gauge", "Calls that await an answer.", FIELD(call_count), 1},
    {"open_transfers", "gauge", "Transfers under way.", FIELD(transfer_count), 1},
    {"registered_bytes", "gauge", "Memory in buffers.", FIELD(buffer_bytes), 1},
};

static const metric link_metrics[] = {
    {"written_bytes_total", "counter", "Bytes written to a peer over the present connection.",
     offsetof(Wire__Snapshot__Link, bytes_written), 1},
    {"read_bytes_total", "counter", "Bytes read from a peer over the present connection.",
     offsetof(Wire__Snapshot__Link, bytes_read), 1},
};

static const metric up_metric = {"up", "gauge", "0 if the process was asked and did not answer.", 0,
                                 1};

static double metric_value(const metric *which, const void *message)
{
    int64_t value;
    memcpy(&value, (const char *)message + which->offset, sizeof value);
    return (double)value * which->scale;
}

static void label_print(const char *name, const char *value)
{
    char safe[1024];
    printf(",%s=\"", name);
    for (const char *at = text_printable(value, strlen(value), safe, sizeof safe); *at; at++) {
        if (strchr("\\\"\n", *at))
            putchar('\\');
        putchar(*at == '\n' ? 'n' : *at);
    }
    putchar('"');
}

/*
 * Prometheus keeps the label "job" for itself. A rank does not tell processes apart, since each
 * process that spawns procs numbers them from 0.
 */
static void sample_print(const metric *which, const survey *taken, const surveyed *process,
                         const Wire__Snapshot__Link *link, double value)
{
    printf("covey_%s{controller=\"%d\"", which->name, taken->job.pid);
    label_print("program", taken->job.program);
    label_print("role", role_name(process->role));
    label_print("rank", process->label);
    printf(",process=\"%016" PRIx64 "\"", process->root.process);
    if (which != &up_metric)
        label_print("host", process->snapshot->host);
    if (link) {
        label_print("backend", link->backend);
        printf(",peer=\"%016" PRIx64 "\"", link->peer);
    }
    printf("} %.16g\n", value);
}

/* One sample for each link: a sum of them would fall when a peer leaves. */
static void links_print(const metric *which, const survey *taken, const surveyed *process)
{
    for (size_t i = 0; i < process->snapshot->n_links; i++) {
        const Wire__Snapshot__Link *link = process->snapshot->links[i];
        sample_print(which, taken, process, link, metric_value(which, link));
    }
}

static void metric_print(const metric *which, bool of_links, const survey *surveys, size_t count)
{
    printf("# HELP covey_%s %s\n# TYPE covey_%s %s\n", which->name, which->help, which->name,
           which->type);
    for (const survey *taken = surveys; taken < surveys + count; taken++) {
        SURVEY_FOR_EACH (process, taken) {
            if (which == &up_metric)
                sample_print(which, taken, process, NULL, !process->silence);
            else if (process->snapshot && of_links)
                links_print(which, taken, process);
            else if (process->snapshot)
                sample_print(which, taken, process, NULL, metric_value(which, process->snapshot));
        }
    }
}

void surveys_print_prometheus(const survey *surveys, size_t count)
{
    metric_print(&up_metric, false, surveys, count);
    for (size_t i = 0; i < sizeof process_metrics / sizeof *process_metrics; i++)
        metric_print(&process_metrics[i], false, surveys, count);
    for (size_t i = 0; i < sizeof link_metrics / sizeof *link_metrics; i++)
        metric_print(&link_metrics[i], true, surveys, count);
}
