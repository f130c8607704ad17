#include "launcher/commands/doctor_advice.h"

#include "base/status.h"
#include "launcher/support/cli.h"
#include "rdma/backends/verbs/nic.h"

#include <stdarg.h>
#include <string.h>

/* A port is slow if its host's median port is more than this many times as fast. */
#define SLOW_FACTOR 2

#define LIST_BYTES (32 + NIC_MAX * END_NAME_BYTES)
#define SUBJECT_BYTES 600

typedef uint64_t port_mask;
static_assert(NIC_MAX < 64, "a port_mask has a bit for each port");

typedef struct {
    const matrix_set *set;
    const advice_settings *settings;
    conclusion_fn *tell;
    void *arg;
} adviser;

__attribute__((format(printf, 5, 6))) static void conclude(const adviser *self,
                                                           verbs_verdict verdict,
                                                           const char *subject, const char *setting,
                                                           const char *format, ...)
{
    char text[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    self->tell(self->arg, &(conclusion){verdict, subject, text, setting});
}

static const char *kind_name(const adviser *self)
{
    return self->set->kind == MATRIX_OF_NICS ? "NIC pairs" : "GPU pairs";
}

static char *subject_of(const adviser *self, const pair_matrix *matrix, char text[SUBJECT_BYTES])
{
    snprintf(text, SUBJECT_BYTES, "%s to %s, %s", self->set->hosts[matrix->from]->host,
             matrix_target_name(self->set, matrix), kind_name(self));
    return text;
}

/* ---- Pairs that went wrong ---- */

static size_t outcome_count(const pair_matrix *matrix, pair_outcome outcome)
{
    size_t count = 0;
    for (size_t i = 0; i < matrix->rows * matrix->columns; i++)
        count += matrix->pairs[i].outcome == outcome;
    return count;
}

/* Such as "3 of 64, such as GPU 0 to GPU 1 (its detail)". False if no pair is like that. */
static bool pairs_describe(const adviser *self, const pair_matrix *matrix, pair_outcome outcome,
                           bool staged, char text[ERROR_MESSAGE_BYTES])
{
    size_t count = 0, first = 0, all = matrix->rows * matrix->columns;
    for (size_t i = 0; i < all; i++) {
        if (matrix->pairs[i].outcome == outcome && matrix->pairs[i].staged == staged && !count++)
            first = i;
    }
    char from[END_NAME_BYTES], to[END_NAME_BYTES];
    const char *detail = matrix->pairs[first].detail;
    snprintf(text, ERROR_MESSAGE_BYTES, "%zu of %zu, such as %s to %s: %.2000s", count, all,
             matrix_end_name(self->set, matrix->from, first / matrix->columns, from),
             matrix_end_name(self->set, matrix->to, first % matrix->columns, to),
             detail ? detail : "no reason was given");
    return count;
}

static void advise_on_faults(const adviser *self, const pair_matrix *matrix)
{
    char subject[SUBJECT_BYTES], which[ERROR_MESSAGE_BYTES];
    bool gpus = self->set->kind == MATRIX_OF_GPUS;
    subject_of(self, matrix, subject);
    if (pairs_describe(self, matrix, PAIR_WRONG_BYTES, false, which)) {
        const char *setting =
            gpus ? "COVEY_VERBS_GPU_PATH=staged" : "COVEY_VERBS_RELAXED_ORDERING=off";
        conclude(self, VERBS_FAULT, subject, setting,
                 "wrong bytes on %s. Remedy: trust no transfer here; try %s%s, and report it with "
                 "`covey doctor --json`",
                 which, setting, gpus ? ", check the IOMMU and PCI ACS" : "");
    }
    if (pairs_describe(self, matrix, PAIR_SMALL_ONLY, false, which))
        conclude(self, VERBS_FAULT, subject, NULL,
                 "one byte arrives but large transfers fail on %s. Remedy: give every switch port "
                 "on the way at least the interfaces' MTU, or lower theirs; on a congested "
                 "fabric, raise COVEY_VERBS_ACK_TIMEOUT",
                 which);
    if (gpus && pairs_describe(self, matrix, PAIR_UNREACHABLE, false, which))
        conclude(self, VERBS_FAULT, subject, NULL,
                 "nothing arrives on %s. Remedy: name only ports that reach each other in "
                 "COVEY_VERBS_DEVICES",
                 which);
    if (pairs_describe(self, matrix, PAIR_ERROR, false, which))
        conclude(self, VERBS_FAULT, subject, NULL, "the trial failed on %s", which);
}

static void advise_on_gaps(const adviser *self)
{
    size_t untried = 0;
    for (size_t i = 0; i < self->set->matrices.count; i++)
        untried += outcome_count(&self->set->matrices.items[i], PAIR_UNTRIED);
    if (untried)
        conclude(self, VERBS_WARNING, kind_name(self), NULL,
                 "time ran out with %zu untried; name fewer ports in COVEY_VERBS_DEVICES, or fewer "
                 "GPUs in CUDA_VISIBLE_DEVICES",
                 untried);
    if (self->set->host_count > MOST_MATRIX_HOSTS)
        conclude(self, VERBS_GOOD, kind_name(self), NULL,
                 "tried only from the first %d of %zu hosts; name the others in another run",
                 MOST_MATRIX_HOSTS, self->set->host_count);
}

/* ---- Ports ---- */

static bool pair_is_dead(const pair_matrix *matrix, size_t row, size_t column)
{
    return matrix_at(matrix, row, column)->outcome == PAIR_UNREACHABLE;
}

/* Such a matrix says that the hosts share no fabric, and nothing about any one port. */
static bool matrix_is_dead(const pair_matrix *matrix)
{
    return outcome_count(matrix, PAIR_UNREACHABLE) == matrix->rows * matrix->columns;
}

typedef struct {
    port_mask dead;       /* every pair that it is in is unreachable */
    double best[NIC_MAX]; /* its fastest pair's rate, so that one slow peer does not count */
} port_record;

static port_record port_record_of(const matrix_set *set, size_t host)
{
    port_record record = {0};
    port_mask alive = 0;
    for (size_t i = 0; i < set->matrices.count; i++) {
        const pair_matrix *matrix = &set->matrices.items[i];
        if ((matrix->from != host && matrix->to != host) || matrix_is_dead(matrix))
            continue;
        for (size_t at = 0; at < matrix->rows * matrix->columns; at++) {
            const pair_result *pair = &matrix->pairs[at];
            size_t hosts[] = {matrix->from, matrix->to};
            size_t ports[] = {at / matrix->columns, at % matrix->columns};
            for (size_t side = 0; side < 2; side++) {
                if (hosts[side] != host)
                    continue;
                *(pair->outcome == PAIR_UNREACHABLE ? &record.dead : &alive) |= (port_mask)1
                                                                                << ports[side];
                if (pair->rate > record.best[ports[side]])
                    record.best[ports[side]] = pair->rate;
            }
        }
    }
    record.dead &= ~alive;
    return record;
}

static char *port_list(const Wire__Findings *host, const char *prefix, port_mask ports,
                       char text[LIST_BYTES])
{
    size_t start = (size_t)snprintf(text, LIST_BYTES, "%s", prefix), used = start;
    for (size_t port = 0; port < host->n_ports; port++) {
        if (ports >> port & 1)
            used +=
                (size_t)snprintf(text + used, LIST_BYTES - used, "%s%.*s", used > start ? "," : "",
                                 END_NAME_BYTES - 1, host->ports[port]);
    }
    return text;
}

/* In place of a value that the host has, a list after ^ would let in what that value leaves out. */
static char *setting_without(const Wire__Findings *host, port_mask ports, char text[LIST_BYTES])
{
    return host->filters_ports ? port_list(host, "COVEY_VERBS_DEVICES=", ~ports, text)
                               : port_list(host, "COVEY_VERBS_DEVICES=^", ports, text);
}

/* Of the rates that are not 0; the higher one of two in the middle. */
static double median_rate(const double rates[NIC_MAX])
{
    double median = 0;
    for (size_t i = 0; i < NIC_MAX; i++) {
        size_t slower = 0, others = 0;
        for (size_t j = 0; j < NIC_MAX; j++) {
            slower += rates[j] > 0 && rates[j] < rates[i];
            others += rates[j] >= rates[i];
        }
        if (slower <= others && rates[i] > median)
            median = rates[i];
    }
    return median;
}

static void advise_on_ports(const adviser *self, size_t index)
{
    const Wire__Findings *host = self->set->hosts[index];
    port_record record = port_record_of(self->set, index);
    char names[LIST_BYTES], setting[LIST_BYTES], figures[2][FIGURE_BYTES];
    if (record.dead) {
        setting_without(host, record.dead, setting);
        conclude(self, VERBS_WARNING, host->host, setting,
                 "no port that was tried answers %s. Check the cable and the address at both ends, "
                 "or set %s on this host",
                 port_list(host, "", record.dead, names), setting);
    }
    double median = median_rate(record.best), fastest = 0;
    port_mask slow = 0;
    for (size_t port = 0; port < host->n_ports; port++) {
        if (record.best[port] > 0 && record.best[port] * SLOW_FACTOR < median) {
            slow |= (port_mask)1 << port;
            fastest = record.best[port] > fastest ? record.best[port] : fastest;
        }
    }
    if (slow) {
        setting_without(host, record.dead | slow, setting);
        conclude(self, VERBS_WARNING, host->host, setting,
                 "at most %s/s through %s, against %s/s through its median port. Check the link's "
                 "speed and PCIe width at both ends, or set %s on this host",
                 bytes_text(fastest, figures[0]), port_list(host, "", slow, names),
                 bytes_text(median, figures[1]), setting);
    }
}

/* ---- The fabric's shape ---- */

typedef struct {
    size_t working, dead;     /* pairs, apart from those of a dead port */
    size_t others;            /* pairs that are neither */
    bool crosses;             /* a pair works whose ports are not counterparts */
    bool lacks_rail;          /* a port has no counterpart that it reaches */
    const pair_matrix *split; /* the first with a dead pair */
} fabric_shape;

static void shape_add(fabric_shape *shape, const matrix_set *set, const pair_matrix *matrix)
{
    port_mask dead_rows = port_record_of(set, matrix->from).dead;
    port_mask dead_columns = port_record_of(set, matrix->to).dead;
    shape->lacks_rail |= matrix->rows != matrix->columns;
    for (size_t row = 0; row < matrix->rows; row++) {
        for (size_t column = 0; column < matrix->columns; column++) {
            if ((dead_rows >> row & 1) || (dead_columns >> column & 1))
                continue;
            if (pair_is_dead(matrix, row, column)) {
                shape->dead++;
                shape->lacks_rail |= row == column;
                shape->split = shape->split ? shape->split : matrix;
            } else if (matrix_at(matrix, row, column)->outcome == PAIR_WORKS) {
                shape->working++;
                shape->crosses |= row != column;
            } else {
                shape->others++;
            }
        }
    }
}

/* The most ports of the writing host that reach one port of the other. */
static port_mask largest_fabric(const pair_matrix *matrix)
{
    port_mask largest = 0;
    for (size_t column = 0; column < matrix->columns; column++) {
        port_mask rows = 0;
        for (size_t row = 0; row < matrix->rows; row++)
            rows |= (port_mask)!pair_is_dead(matrix, row, column) << row;
        if (__builtin_popcountll(rows) > __builtin_popcountll(largest))
            largest = rows;
    }
    return largest;
}

static void advise_on_shape(const adviser *self, const fabric_shape *shape)
{
    const char *subject = kind_name(self), *pairs = self->settings->pairs;
    bool has_rails = strcmp(pairs, "rails") == 0;
    size_t all = 0;
    for (size_t i = 0; i < self->set->matrices.count; i++)
        all += self->set->matrices.items[i].rows * self->set->matrices.items[i].columns;
    const char *which = shape->working == all ? "all" : "the other";
    if (shape->others || !shape->working)
        return;
    if (!shape->split && shape->crosses && strcmp(pairs, "all") != 0) {
        conclude(self, VERBS_GOOD, subject, "COVEY_VERBS_PAIRS=all",
                 "%s %zu work, so COVEY_VERBS_PAIRS=all lets each GPU use its nearest NIC", which,
                 shape->working);
    } else if (!shape->split) {
        conclude(self, VERBS_GOOD, subject, NULL, "%s %zu work", which, shape->working);
    } else if (!shape->crosses && !shape->lacks_rail) {
        conclude(self, VERBS_GOOD, subject, has_rails ? NULL : "COVEY_VERBS_PAIRS=rails",
                 "each port reaches only its counterpart, as on rails that do not cross. "
                 "COVEY_VERBS_PAIRS=rails%s saves trying the other pairs",
                 has_rails ? ", which is set," : "");
    } else {
        char setting[LIST_BYTES];
        const Wire__Findings *host = self->set->hosts[shape->split->from];
        port_mask largest = largest_fabric(shape->split);
        bool one_stands_out = __builtin_popcountll(largest) > 1;
        port_list(host, "COVEY_VERBS_DEVICES=", largest, setting);
        if (one_stands_out)
            conclude(self, VERBS_GOOD, subject, setting,
                     "%zu of %zu are unreachable, as between separate fabrics. On %s, %s keeps to "
                     "the largest",
                     shape->dead, shape->dead + shape->working, host->host, setting);
        else
            conclude(self, VERBS_GOOD, subject, "COVEY_VERBS_PAIRS=all",
                     "%zu of %zu are unreachable, and ports in the same position are not always "
                     "on the same rail. COVEY_VERBS_PAIRS=all finds the pairs that work",
                     shape->dead, shape->dead + shape->working);
    }
}

static void advise_on_nics(const adviser *self)
{
    char subject[SUBJECT_BYTES], which[ERROR_MESSAGE_BYTES];
    fabric_shape shape = {0};
    for (size_t i = 0; i < self->set->matrices.count; i++) {
        const pair_matrix *matrix = &self->set->matrices.items[i];
        if (!matrix_is_dead(matrix))
            shape_add(&shape, self->set, matrix);
        else if (pairs_describe(self, matrix, PAIR_UNREACHABLE, false, which))
            conclude(self, VERBS_WARNING, subject_of(self, matrix, subject), NULL,
                     "nothing arrives on %s. If the hosts share a fabric, choose a GID that it "
                     "routes with COVEY_VERBS_GID_INDEX; on RoCE, let UDP port 4791 through and "
                     "check the MTU; on InfiniBand, check COVEY_VERBS_PKEY",
                     which);
    }
    for (size_t host = 0; host < self->set->host_count; host++)
        advise_on_ports(self, host);
    advise_on_shape(self, &shape);
}

/* ---- GPUs ---- */

static void advise_on_staging(const adviser *self, const pair_matrix *matrix, const char *which)
{
    const matrix_set *set = self->set;
    const char *setting = NULL, *remedy;
    if (matrix->from == matrix->to)
        remedy = "let procs share the GPUs (nvidia-smi -c DEFAULT) and their IPC and PID "
                 "namespaces, and check peer access with `nvidia-smi topo -p2p r`";
    else if (!set->hosts[matrix->from]->has_rdma || !set->hosts[matrix->to]->has_rdma)
        remedy = "give both hosts an active InfiniBand or RoCE port";
    else if (strcmp(self->settings->gpu_path, "auto") != 0)
        remedy = setting = "COVEY_VERBS_GPU_PATH=auto";
    else
        remedy = "if the NICs reach each other, use NVIDIA's open kernel modules on Linux 5.12 or "
                 "later, or `modprobe nvidia-peermem`";
    char subject[SUBJECT_BYTES];
    conclude(self, VERBS_WARNING, subject_of(self, matrix, subject), setting,
             "bytes go through host memory on %s. Remedy: %s", which, remedy);
}

static void advise_on_gpus(const adviser *self)
{
    char which[ERROR_MESSAGE_BYTES];
    size_t pairs = 0;
    bool all_direct = true;
    for (size_t i = 0; i < self->set->matrices.count; i++) {
        const pair_matrix *matrix = &self->set->matrices.items[i];
        bool staged = pairs_describe(self, matrix, PAIR_WORKS, true, which);
        if (staged)
            advise_on_staging(self, matrix, which);
        pairs += matrix->rows * matrix->columns;
        all_direct &=
            !staged && outcome_count(matrix, PAIR_WORKS) == matrix->rows * matrix->columns;
    }
    if (all_direct)
        conclude(self, VERBS_GOOD, kind_name(self), NULL, "all %zu work, and are direct", pairs);
}

void advise(const matrix_set *set, const advice_settings *settings, conclusion_fn *tell, void *arg)
{
    adviser self = {set, settings, tell, arg};
    if (!set->matrices.count)
        return;
    for (size_t i = 0; i < set->matrices.count; i++)
        advise_on_faults(&self, &set->matrices.items[i]);
    if (set->kind == MATRIX_OF_NICS)
        advise_on_nics(&self);
    else
        advise_on_gpus(&self);
    advise_on_gaps(&self);
}
