#include "launcher/commands/probe.h"

#include "base/clock.h"
#include "base/decode.h"
#include "base/settings.h"
#include "base/status.h"
#include "conn/address.h"
#include "launcher/support/cli.h"
#include "rdma/backends/verbs/diagnose.h"
#include "rdma/backends/verbs/nic.h"

#include <covey/cuda.h>
#include <covey/transport.pb-c.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define MOST_FINDINGS 128
#define ENOUGH_DESCRIPTORS 4096
#define STEP_TIMEOUT COVEY_SECONDS(30)
#define WHOLE_TIMEOUT COVEY_SECONDS(600)
#define PAIR_TIME COVEY_MILLISECONDS(20)

/* A NIC waits seven times this long before it gives up a peer that it cannot reach. */
#define SHORT_ACK_TIMEOUT "COVEY_VERBS_ACK_TIMEOUT=30ms"

/* ---- Examining a host ---- */

typedef struct {
    Wire__Findings findings;
    Wire__Findings__Finding items[MOST_FINDINGS], *list[MOST_FINDINGS];
    char *ports[NIC_MAX];
    arena memory;
} examination;

static char *text_keep(examination *exam, const char *text)
{
    char *copy = arena_alloc(&exam->memory, strlen(text) + 1);
    return copy ? memcpy(copy, text, strlen(text) + 1) : "(out of memory)";
}

static void note(void *arg, verbs_verdict verdict, const char *subject, const char *text)
{
    examination *exam = arg;
    if (exam->findings.n_findings == MOST_FINDINGS)
        return;
    Wire__Findings__Finding *item = &exam->items[exam->findings.n_findings];
    wire__findings__finding__init(item);
    item->verdict = (int32_t)verdict;
    item->subject = text_keep(exam, subject);
    item->text = text_keep(exam, text);
    exam->list[exam->findings.n_findings++] = item;
}

static void examine_process(examination *exam, covey_ctx *ctx)
{
    char text[256], where[ADDRESS_TEXT_BYTES];
    net_address address = {0};
    memcpy(address.host, covey_self(ctx).host, sizeof address.host);
    *strrchr(address_format(&address, where), ':') = '\0';
    snprintf(text, sizeof text, "version %s, at %s", covey_version(), where);
    note(exam, VERBS_GOOD, "covey", text);

    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_max < ENOUGH_DESCRIPTORS) {
        snprintf(text, sizeof text,
                 "a process may open only %lu, and needs several for each peer; raise the hard "
                 "limit (limits.conf: nofile; systemd: LimitNOFILE)",
                 (unsigned long)files.rlim_max);
        note(exam, VERBS_WARNING, "files", text);
    }
}

/* Having no GPU is no fault, unless the host has the device and CUDA cannot use it. */
static uint32_t examine_gpus(examination *exam)
{
    int32_t count = 0;
    char subject[32], text[512];
    if (covey_cuda_device_count(&count) != COVEY_OK) {
        bool installed = access("/dev/nvidiactl", F_OK) == 0;
        snprintf(text, sizeof text, "none can be used: %s", covey_error());
        note(exam, installed ? VERBS_FAULT : VERBS_WARNING, "GPU", text);
    }
    for (int32_t ordinal = 0; ordinal < count; ordinal++) {
        covey_cuda_device_info info = {.size = sizeof info};
        snprintf(subject, sizeof subject, "GPU %d", ordinal);
        bool known = covey_cuda_device_describe(COVEY_GPU(ordinal), &info) == COVEY_OK;
        char size[FIGURE_BYTES];
        snprintf(text, sizeof text, "%s, %s, at %s", info.name,
                 bytes_text((double)info.bytes, size), info.pci_address);
        note(exam, known ? VERBS_GOOD : VERBS_FAULT, subject, known ? text : covey_error());
    }
    return (uint32_t)count;
}

static void examine_ports(examination *exam)
{
    nic_set nics;
    exam->findings.ports = exam->ports;
    exam->findings.filters_ports = *setting_text(SETTING_VERBS_DEVICES) != '\0';
    if (nic_set_open(&nics, NULL, NULL) != COVEY_OK)
        return;
    for (size_t i = 0; i < nics.count; i++) {
        nic_port port;
        if (nic_query(&nics.nics[i], &port) == COVEY_OK)
            exam->ports[exam->findings.n_ports++] = text_keep(exam, nics.nics[i].name);
    }
    nic_set_close(&nics);
}

typedef struct {
    covey_buffer *target;
} probe_state;

static covey_status on_examine(covey_ctx *ctx, probe_state *self, const Wire__Examine *message)
{
    (void)self, (void)message;
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    examination exam = {.findings = WIRE__FINDINGS__INIT};
    exam.findings.host = host;
    exam.findings.findings = exam.list;
    examine_process(&exam, ctx);
    exam.findings.gpus = examine_gpus(&exam);
    exam.findings.has_rdma = verbs_diagnose(note, &exam);
    if (exam.findings.has_rdma)
        examine_ports(&exam);
    covey_status status = covey_reply(ctx, &exam.findings.base);
    arena_clear(&exam.memory);
    return status;
}

/* ---- Moving bytes ---- */

static covey_status buffer_make(covey_ctx *ctx, covey_device device, uint64_t bytes,
                                covey_buffer **buffer)
{
    covey_transport *transport;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    return covey_buffer_alloc(transport, bytes,
                              COVEY_OPTIONS(covey_buffer_options, .device = device), buffer);
}

static void on_cleanup(covey_ctx *ctx, probe_state *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_buffer_drop(self->target, STEP_TIMEOUT));
    self->target = NULL;
}

/* With no bytes it is only a ping. */
static covey_status on_target(covey_ctx *ctx, probe_state *self, const Wire__Target *wanted)
{
    if (!wanted->bytes)
        return covey_reply(ctx, NULL);
    on_cleanup(ctx, self, COVEY_OK, NULL);
    COVEY_TRY(buffer_make(ctx, wanted->device, wanted->bytes, &self->target));
    Covey__Handle handle = COVEY__HANDLE__INIT;
    covey_handle_to_message(covey_buffer_handle(self->target), &handle);
    return covey_reply(ctx, &handle.base);
}

static covey_status time_calls(covey_ctx *ctx, covey_ref peer, uint32_t repeats)
{
    Wire__Target ping = WIRE__TARGET__INIT;
    COVEY_TRY(covey_finish(covey_call(ctx, peer, &ping.base, STEP_TIMEOUT)));
    int64_t start = clock_now();
    for (uint32_t i = 0; i < repeats; i++)
        COVEY_TRY(covey_finish(covey_call(ctx, peer, &ping.base, STEP_TIMEOUT)));
    Wire__Probed result = WIRE__PROBED__INIT;
    result.time = (clock_now() - start) / repeats;
    return covey_reply(ctx, &result.base);
}

/* Differs from run to run and has no short period, so stale or misplaced bytes do not match. */
static void pattern_fill(uint8_t *bytes, uint64_t count, uint64_t seed)
{
    for (uint64_t i = 0; i < count; i++) {
        seed = seed * 6364136223846793005U + 1;
        bytes[i] = (uint8_t)(seed >> 56);
    }
}

/* The error of a transfer, as a reply if the probe asks for that and the network is the cause. */
static covey_status loss_reply(covey_ctx *ctx, const Wire__Probe *probe, Wire__Probed__Loss loss,
                               covey_status status)
{
    bool lost = status == COVEY_IO || status == COVEY_DEADLINE || status == COVEY_UNAVAILABLE;
    if (!probe->patience || !(lost || loss == WIRE__PROBED__LOSS__WRONG_BYTES))
        return status;
    Wire__Probed result = WIRE__PROBED__INIT;
    result.loss = loss;
    result.cause = (char *)covey_error();
    return covey_reply(ctx, &result.base);
}

static covey_status writes_repeat(const Wire__Probe *probe, covey_view view,
                                  const covey_handle *target, const covey_transfer_options *options,
                                  int64_t *time)
{
    int64_t spent = 0, least = INT64_MAX;
    for (uint32_t i = 0; i < probe->repeats || spent < probe->least_time; i++) {
        int64_t start = clock_now();
        COVEY_TRY(covey_finish(covey_write(view, target, 0, options)));
        int64_t took = clock_now() - start;
        spent += took;
        least = took < least ? took : least;
    }
    *time = probe->least_time ? least : spent / probe->repeats;
    return COVEY_OK;
}

/* `sent` and `seen` are host memory of the buffer's size. */
static covey_status time_writes(covey_ctx *ctx, const Wire__Probe *probe,
                                const covey_handle *target, covey_buffer *local, uint8_t *sent,
                                uint8_t *seen)
{
    covey_transfer_options options = {.size = sizeof options,
                                      .backend = *probe->backend ? probe->backend : NULL,
                                      .timeout = probe->patience};
    covey_view view = covey_buffer_view(local), one_byte = view;
    one_byte.bytes = 1;
    covey_status status =
        probe->patience ? covey_finish(covey_write(one_byte, target, 0, &options)) : COVEY_OK;
    if (status != COVEY_OK)
        return loss_reply(ctx, probe, WIRE__PROBED__LOSS__EVERYTHING, status);

    options.timeout = STEP_TIMEOUT;
    pattern_fill(sent, view.bytes, (uint64_t)clock_now());
    COVEY_TRY(covey_cuda_copy(covey_buffer_data(local), sent, view.bytes));
    COVEY_AUTO covey_future *first = covey_write(view, target, 0, &options);
    status = covey_wait(first);
    Wire__Probed result = WIRE__PROBED__INIT;
    if (status == COVEY_OK)
        status = writes_repeat(probe, view, target, &options, &result.time);
    if (status == COVEY_OK) {
        COVEY_TRY(covey_cuda_fill(covey_buffer_data(local), 0, view.bytes));
        status = covey_finish(covey_read(view, target, 0, &options));
    }
    if (status != COVEY_OK)
        return loss_reply(ctx, probe, WIRE__PROBED__LOSS__LARGE_TRANSFERS, status);

    COVEY_TRY(covey_cuda_copy(seen, covey_buffer_data(local), view.bytes));
    if (memcmp(sent, seen, view.bytes) != 0)
        return loss_reply(
            ctx, probe, WIRE__PROBED__LOSS__WRONG_BYTES,
            fail(COVEY_CORRUPT, "the bytes that came back differ from those written"));
    result.path = (char *)covey_transfer_path(first, 0);
    result.backend = (char *)covey_transfer_backend(first, 0);
    return covey_reply(ctx, &result.base);
}

static covey_status on_probe(covey_ctx *ctx, probe_state *self, const Wire__Probe *probe)
{
    (void)self;
    covey_ref peer = covey_ref_from_message(probe->peer);
    if (!probe->repeats || !probe->target)
        return fail(COVEY_INVALID, "a probe needs a target and a count of repeats");
    if (!probe->target->bytes)
        return time_calls(ctx, peer, probe->repeats);

    COVEY_AUTO covey_future *offer = covey_call(ctx, peer, &probe->target->base, STEP_TIMEOUT);
    COVEY_TRY(covey_wait(offer));
    covey_handle target;
    COVEY_TRY(
        covey_handle_from_message(COVEY_REPLY(offer, 0, Covey__Handle, covey__handle), &target));
    covey_buffer *local;
    COVEY_TRY(buffer_make(ctx, probe->device, probe->target->bytes, &local));
    uint8_t *copies = malloc(2 * probe->target->bytes);
    covey_status status =
        copies ? time_writes(ctx, probe, &target, local, copies, copies + probe->target->bytes)
               : fail_no_memory();
    char cause[ERROR_MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", covey_error());
    free(copies);
    covey_future_release(covey_buffer_drop(local, STEP_TIMEOUT));
    return status == COVEY_OK ? COVEY_OK : fail(status, "%s", cause);
}

COVEY_ACTOR(probe, probe_state, COVEY_ON(Wire__Examine, wire__examine, on_examine),
            COVEY_ON(Wire__Target, wire__target, on_target),
            COVEY_ON(Wire__Probe, wire__probe, on_probe), COVEY_CLEANUP(on_cleanup),
            COVEY_DEDICATED);

int probe_main(int argc, char **argv)
{
    return covey_main(argc, argv, NULL, COVEY_TYPES(&probe));
}

/* ---- For the controller ---- */

static covey_status spawn_on(const covey_mesh *hosts, const char *per_host, const char *const *env,
                             covey_mesh **probes)
{
    /* Only a shell expands "~". The agent that starts the probe is that very program. */
    const char *path = *remote_path() == '~' ? "/proc/self/exe" : remote_path();
    const char *command[] = {path, "internal", "probe", NULL};
    covey_procs *procs;
    if (chdir("/") != 0) /* the hosts need share no directory to be checked */
        return fail_errno(errno, "cannot leave the working directory");
    COVEY_TRY(covey_procs_spawn(hosts, per_host,
                                COVEY_OPTIONS(covey_procs_options, .command = command, .env = env),
                                &procs));
    return covey_mesh_spawn(procs, &probe, NULL, probes);
}

covey_status probes_spawn(covey_ctx *ctx, const char *per_host, covey_mesh **probes)
{
    return spawn_on(covey_hosts(ctx), per_host, NULL, probes);
}

covey_status probes_spawn_at_port(covey_ctx *ctx, size_t host, const char *port,
                                  const char *per_host, covey_mesh **probes)
{
    char selection[48], devices[32 + NIC_NAME_BYTES];
    snprintf(selection, sizeof selection, "hosts=%zu:%zu", host, host + 1);
    snprintf(devices, sizeof devices, "COVEY_VERBS_DEVICES=%s", port);
    const char *chosen = getenv(setting_rows[SETTING_VERBS_ACK_TIMEOUT].variable);
    const char *env[] = {devices, chosen && *chosen ? NULL : SHORT_ACK_TIMEOUT, NULL};
    covey_mesh *one_host;
    COVEY_TRY(covey_mesh_slice(covey_hosts(ctx), selection, &one_host));
    covey_status status = spawn_on(one_host, per_host, env, probes);
    covey_mesh_release(one_host);
    return status;
}

/* Completes `message`, and sends it. */
static covey_future *probe_call(covey_ctx *ctx, probe_end from, probe_end to, uint64_t bytes,
                                Wire__Probe message)
{
    Covey__Ref peer = COVEY__REF__INIT;
    covey_ref_to_message(covey_mesh_ref(to.probes, to.rank), &peer);
    Wire__Target target = WIRE__TARGET__INIT;
    target.device = to.device;
    target.bytes = bytes;
    message.peer = &peer;
    message.target = &target;
    message.device = from.device;
    return covey_mesh_call_one(ctx, from.probes, from.rank, &message.base, WHOLE_TIMEOUT);
}

covey_future *probe_path(covey_ctx *ctx, const covey_mesh *probes, size_t from, size_t to,
                         const probe_plan *plan)
{
    Wire__Probe message = WIRE__PROBE__INIT;
    message.backend = (char *)plan->backend;
    message.repeats = plan->repeats;
    return probe_call(ctx, (probe_end){probes, from, plan->device},
                      (probe_end){probes, to, plan->device}, plan->backend ? plan->bytes : 0,
                      message);
}

covey_future *probe_pair(covey_ctx *ctx, probe_end from, probe_end to, const char *backend,
                         uint64_t bytes, covey_duration patience)
{
    Wire__Probe message = WIRE__PROBE__INIT;
    message.backend = (char *)backend;
    message.repeats = 2;
    message.least_time = PAIR_TIME;
    message.patience = patience;
    return probe_call(ctx, from, to, bytes, message);
}

covey_future *probes_examine(covey_ctx *ctx, const covey_mesh *probes)
{
    Wire__Examine message = WIRE__EXAMINE__INIT;
    return covey_mesh_call(ctx, probes, &message.base, WHOLE_TIMEOUT);
}

covey_future *probes_ping(covey_ctx *ctx, const covey_mesh *probes)
{
    Wire__Target message = WIRE__TARGET__INIT;
    return covey_mesh_call(ctx, probes, &message.base, WHOLE_TIMEOUT);
}
