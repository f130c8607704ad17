/*
 * `covey doctor`: a job with two probes on each host. The first examines the host and starts every
 * trial. The second is only ever a target, so that no trial waits for another.
 */
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "conn/address.h"
#include "conn/encryption.h"
#include "launcher/commands/probe.h"
#include "launcher/launch/launch.h"
#include "launcher/support/cli.h"
#include "rdma/backends/verbs/diagnose.h"

#include <stdlib.h>
#include <string.h>

#define TRIAL_BYTES (8 << 20)
#define TRIAL_REPEATS 3
#define MOST_PEERS 7

static const char help[] =
    "Usage: covey doctor [OPTION...]\n"
    "\n"
    "Checks each host's NICs, GIDs, locked memory, GPUs and GPUDirect. Then it writes, reads back\n"
    "and compares bytes on every path within a host, and from each host to the next seven. Each\n"
    "fault comes with its remedy. Exits with 1 if there is a fault.\n";

#define FIREWALL                                                                                   \
    "let these hosts reach each other's TCP ports, or choose a network with COVEY_INTERFACE"
#define FABRIC                                                                                     \
    "check the link with ib_write_bw; choose ports with COVEY_VERBS_DEVICES, and a GID with "      \
    "COVEY_VERBS_GID_INDEX"

typedef struct {
    const char *name, *backend;
    bool within, between, needs_rdma, needs_gpu;
    const char *remedy;
} path_kind;

static const path_kind paths[] = {
    {"calls", NULL, true, true, false, false, FIREWALL},
    {"shm", "shm", true, false, false, false,
     "let a host's procs share their PID and network namespaces, and memfd_create"},
    {"cuda", "cuda", true, false, false, true,
     "let procs share the GPU (nvidia-smi -c DEFAULT), and their IPC and PID namespaces"},
    {"tcp", "tcp", true, true, false, false, FIREWALL},
    {"verbs", "verbs", true, true, true, false, FABRIC},
    {"verbs, GPU", "verbs", true, true, true, true,
     "load nvidia-peermem or use a dma-buf driver; COVEY_VERBS_GPU_PATH=staged needs neither"},
};

#define PATH_KINDS (sizeof paths / sizeof *paths)

typedef struct {
    covey_ctx *ctx;
    covey_mesh *probes;
    size_t hosts;
    const Wire__Findings **findings;
    covey_future **trials;
    bool *unreachable; /* from that host, in this round */
} checkup;

/* covey_main() gives its drive no argument of ours. */
static size_t verdict_counts[VERBS_FAULT + 1];

static void finding_print(verbs_verdict verdict, const char *subject, const char *text)
{
    static const char *const words[] = {"ok", "warning", "FAULT"};
    static const colour colours[] = {GREEN, YELLOW, RED};
    char line[ERROR_MESSAGE_BYTES], safe[sizeof line];
    snprintf(line, sizeof line, "%s: %s", subject, text);
    printf("  %s%-7s%s  %s\n", paint(stdout, colours[verdict]), words[verdict],
           paint(stdout, PLAIN), text_printable(line, strlen(line), safe, sizeof safe));
    verdict_counts[verdict]++;
}

static void heading_print(const char *text)
{
    char safe[512];
    printf("%s%s%s\n", paint(stdout, BOLD), text_printable(text, strlen(text), safe, sizeof safe),
           paint(stdout, PLAIN));
}

static void host_print(const Wire__Findings *host)
{
    heading_print(host->host);
    for (size_t i = 0; i < host->n_findings; i++) {
        const Wire__Findings__Finding *finding = host->findings[i];
        bool known = finding->verdict == VERBS_GOOD || finding->verdict == VERBS_WARNING;
        finding_print(known ? (verbs_verdict)finding->verdict : VERBS_FAULT, finding->subject,
                      finding->text);
    }
}

/* For a path that goes through the network stack or a NIC. All hosts have the job's setting. */
static const char *privacy_of(const checkup *state, const path_kind *path, size_t from, size_t to)
{
    if (!path->between || (!path->backend && from == to))
        return "";
    net_address address = {0};
    memcpy(address.host, covey_mesh_ref(state->probes, 2 * to).host, sizeof address.host);
    conn_reach reach = address_is_loopback(&address) ? REACH_LOOPBACK : REACH_NETWORK;
    return !path->needs_rdma && encryption_is_wanted(encryption_setting(), reach)
               ? ", encrypted"
               : ", not encrypted";
}

static bool trial_print(const path_kind *path, const char *from, const char *to,
                        const char *privacy, covey_future *trial)
{
    char subject[600], text[ERROR_MESSAGE_BYTES], figure[FIGURE_BYTES];
    snprintf(subject, sizeof subject, "%s to %s, %s", from, to, path->name);
    covey_wait(trial);
    const Wire__Probed *result = COVEY_REPLY(trial, 0, Wire__Probed, wire__probed);
    if (!result)
        snprintf(text, sizeof text, "%s. Remedy: %s", covey_error(), path->remedy);
    else if (!path->backend)
        snprintf(text, sizeof text, "%s a round trip%s", duration_text(result->time, figure),
                 privacy);
    else
        snprintf(text, sizeof text, "%s/s, %s%s",
                 bytes_text(TRIAL_BYTES / clock_seconds(result->time + 1), figure), result->path,
                 privacy);
    finding_print(result ? VERBS_GOOD : VERBS_FAULT, subject, text);
    return result;
}

static bool verbs_is_barred(void)
{
    return encryption_setting() == ENCRYPTION_REQUIRED;
}

static bool path_applies(const path_kind *path, const Wire__Findings *from,
                         const Wire__Findings *to)
{
    return (from == to ? path->within : path->between) &&
           (!path->needs_rdma || (from->has_rdma && to->has_rdma && !verbs_is_barred())) &&
           (!path->needs_gpu || (from->has_gpu && to->has_gpu));
}

/* Each host tries the host `shift` positions after it, and all do so at once. */
static void round_run(checkup *state, size_t shift)
{
    memset(state->unreachable, 0, state->hosts * sizeof *state->unreachable);
    for (const path_kind *path = paths; path < paths + PATH_KINDS; path++) {
        probe_plan plan = {path->backend, path->needs_gpu ? COVEY_GPU(0) : COVEY_HOST, TRIAL_BYTES,
                           path->backend ? TRIAL_REPEATS : 100};
        for (size_t from = 0; from < state->hosts; from++) {
            size_t to = (from + shift) % state->hosts;
            bool wanted = !state->unreachable[from] &&
                          path_applies(path, state->findings[from], state->findings[to]);
            state->trials[from] =
                wanted ? probe_path(state->ctx, state->probes, 2 * from, 2 * to + 1, &plan) : NULL;
        }
        for (size_t from = 0; from < state->hosts; from++) {
            const char *to =
                shift ? state->findings[(from + shift) % state->hosts]->host : "itself";
            if (state->trials[from] &&
                !trial_print(path, state->findings[from]->host, to,
                             privacy_of(state, path, from, (from + shift) % state->hosts),
                             state->trials[from]))
                state->unreachable[from] = !path->backend;
            covey_future_release(state->trials[from]);
        }
        fflush(stdout);
    }
}

static covey_status checkup_run(checkup *state)
{
    COVEY_TRY(probes_spawn(state->ctx, "probes=2", &state->probes));
    covey_mesh *examiners;
    COVEY_TRY(covey_mesh_slice(state->probes, "probes=0", &examiners));
    COVEY_AUTO covey_future *examined = probes_examine(state->ctx, examiners);
    covey_mesh_release(examiners);
    COVEY_TRY(covey_wait(examined));
    for (size_t host = 0; host < state->hosts; host++) {
        if (!(state->findings[host] = COVEY_REPLY(examined, host, Wire__Findings, wire__findings)))
            return COVEY_CORRUPT;
        host_print(state->findings[host]);
    }
    heading_print("paths");
    if (verbs_is_barred())
        finding_print(VERBS_GOOD, "verbs", "passed over, since COVEY_ENCRYPTION is required");
    for (size_t shift = 0; shift < state->hosts && shift <= MOST_PEERS; shift++)
        round_run(state, shift);
    printf("faults: %zu, warnings: %zu\n", verdict_counts[VERBS_FAULT],
           verdict_counts[VERBS_WARNING]);
    return COVEY_OK;
}

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    checkup state = {.ctx = ctx, .hosts = covey_mesh_size(covey_hosts(ctx))};
    state.findings = calloc(state.hosts, sizeof *state.findings);
    state.trials = calloc(state.hosts, sizeof *state.trials);
    state.unreachable = calloc(state.hosts, sizeof *state.unreachable);
    covey_status status = state.findings && state.trials && state.unreachable ? checkup_run(&state)
                                                                              : fail_no_memory();
    free(state.findings);
    free(state.trials);
    free(state.unreachable);
    return status;
}

int doctor_controller_main(int argc, char **argv)
{
    int result = covey_main(argc, argv, drive, COVEY_TYPES());
    return result == EXIT_SUCCESS && verdict_counts[VERBS_FAULT] ? EXIT_FAILURE : result;
}

int doctor_main(int argc, char **argv)
{
    launch_options options;
    int result = launch_options_parse(&(launch_syntax){.help = help}, argc, argv, &options);
    if (result != KEEP_GOING)
        return result;
    result = optind < argc
                 ? usage_error(argv[0], "unexpected argument '%s'", argv[optind])
                 : launch_self(&options, (const char *[]){"internal", "doctor", NULL}, argv + argc);
    launch_options_clear(&options);
    return result;
}
