#include "launcher/commands/doctor_trials.h"

#include "base/clock.h"
#include "base/status.h"
#include "launcher/commands/probe.h"
#include "rdma/backends/verbs/nic.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* No round starts later than this after the first of its kind. */
#define TIME_LIMIT COVEY_SECONDS(300)

/* For the first byte. A GPU's may have to wait while the transport gives up some of its lanes. */
#define NIC_PATIENCE COVEY_SECONDS(5)
#define GPU_PATIENCE COVEY_SECONDS(30)

typedef struct {
    covey_ctx *ctx;
    matrix_set *set;
    uint64_t bytes;
    const covey_mesh *host_probes;                           /* for GPUs */
    covey_mesh *port_probes[MOST_MATRIX_HOSTS + 1][NIC_MAX]; /* for NICs */
} trial_run;

static covey_future *trial_start(const trial_run *run, pair_place place)
{
    size_t from = place.matrix->from, to = place.matrix->to;
    if (run->set->kind == MATRIX_OF_GPUS)
        return probe_pair(
            run->ctx, (probe_end){run->host_probes, 2 * from, COVEY_GPU((int32_t)place.row)},
            (probe_end){run->host_probes, 2 * to + 1, COVEY_GPU((int32_t)place.column)}, NULL,
            run->bytes, GPU_PATIENCE);
    const covey_mesh *targets = run->port_probes[to][place.column];
    return probe_pair(run->ctx, (probe_end){run->port_probes[from][place.row], 0, COVEY_HOST},
                      (probe_end){targets, covey_mesh_size(targets) - 1, COVEY_HOST}, "verbs",
                      run->bytes, NIC_PATIENCE);
}

static pair_outcome outcome_of(const Wire__Probed *reply)
{
    switch (reply->loss) {
    case WIRE__PROBED__LOSS__NONE:
        return PAIR_WORKS;
    case WIRE__PROBED__LOSS__EVERYTHING:
        return PAIR_UNREACHABLE;
    case WIRE__PROBED__LOSS__LARGE_TRANSFERS:
        return PAIR_SMALL_ONLY;
    default:
        return PAIR_WRONG_BYTES;
    }
}

double probed_rate(const Wire__Probed *reply, uint64_t bytes)
{
    return (double)bytes / clock_seconds(reply->time > 0 ? reply->time : 1);
}

pair_result pair_result_of(const Wire__Probed *reply, uint64_t bytes)
{
    pair_result result = {.outcome = reply ? outcome_of(reply) : PAIR_ERROR};
    if (reply && result.outcome == PAIR_WORKS) {
        result.rate = probed_rate(reply, bytes);
        snprintf(result.backend, sizeof result.backend, "%s", reply->backend);
        result.staged = strncmp(reply->path, "staged", strlen("staged")) == 0;
        result.detail = strdup(reply->path);
    } else {
        result.detail = strdup(reply ? reply->cause : covey_error());
    }
    return result;
}

static covey_status trials_at_once(const trial_run *run, const pair_round *round)
{
    covey_future **trials = calloc(round->count, sizeof *trials);
    if (!trials)
        return fail_no_memory();
    for (size_t i = 0; i < round->count; i++)
        trials[i] = trial_start(run, round->items[i]);
    for (size_t i = 0; i < round->count; i++) {
        pair_place place = round->items[i];
        covey_wait(trials[i]);
        *matrix_at(place.matrix, place.row, place.column) =
            pair_result_of(COVEY_REPLY(trials[i], 0, Wire__Probed, wire__probed), run->bytes);
        covey_future_release(trials[i]);
    }
    free(trials);
    return COVEY_OK;
}

static covey_status rounds_run(const trial_run *run)
{
    pair_round round = {0};
    covey_status status = COVEY_OK;
    for (int64_t end = clock_after(TIME_LIMIT); status == COVEY_OK && clock_now() < end;) {
        if ((status = matrix_next_round(run->set, &round)) != COVEY_OK || !round.count)
            break;
        status = trials_at_once(run, &round);
    }
    free(round.items);
    return status;
}

/* A probe cannot be its own target, so a host that is tried with itself has two at each port. */
static covey_status port_probes_spawn(trial_run *run, size_t host)
{
    const Wire__Findings *found = run->set->hosts[host];
    const char *shape = run->set->host_count == 1 ? "probes=2" : "probes=1";
    for (size_t port = 0; port < found->n_ports; port++) {
        covey_mesh **probes = &run->port_probes[host][port];
        if (!*probes)
            COVEY_TRY(probes_spawn_at_port(run->ctx, host, found->ports[port], shape, probes));
    }
    return COVEY_OK;
}

/* Keeps the start of processes out of the rates. A probe that cannot start fails its trials. */
static void port_probes_await(const trial_run *run)
{
    for (size_t host = 0; host <= MOST_MATRIX_HOSTS; host++) {
        for (size_t port = 0; port < NIC_MAX && run->port_probes[host][port]; port++)
            (void)covey_finish(probes_ping(run->ctx, run->port_probes[host][port]));
    }
}

covey_status nic_trials_run(covey_ctx *ctx, uint64_t bytes, matrix_set *set)
{
    trial_run run = {.ctx = ctx, .set = set, .bytes = bytes};
    for (size_t i = 0; i < set->matrices.count; i++) {
        COVEY_TRY(port_probes_spawn(&run, set->matrices.items[i].from));
        COVEY_TRY(port_probes_spawn(&run, set->matrices.items[i].to));
    }
    port_probes_await(&run);
    return rounds_run(&run);
}

covey_status gpu_trials_run(covey_ctx *ctx, const covey_mesh *probes, uint64_t bytes,
                            matrix_set *set)
{
    return rounds_run(&(trial_run){.ctx = ctx, .set = set, .bytes = bytes, .host_probes = probes});
}
