/*
 * What the `covey` command hears from a job's hosts, and prints. Steps:
 *   f MESSAGE   one more host's wire.Findings, for `covey doctor`
 *   n, g MESSAGE   the wire.Probed of the next pair of NICs, or of GPUs
 *   o MESSAGE   a wire.AgentNews.Output, which goes by the routes of `covey exec`
 */
#include "base/decode.h"
#include "launcher/commands/doctor_report.h"
#include "launcher/commands/doctor_trials.h"
#include "launcher/commands/exec.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_HOSTS 3
#define MOST_TRIALS 64
#define TRIAL_BYTES (8 << 20)

typedef struct {
    arena memory;
    const Wire__Findings *hosts[MOST_HOSTS];
    const Wire__Probed *trials[2][MOST_TRIALS]; /* by matrix_kind */
    size_t host_count, trial_counts[2];
    output_sink sink;
} subject;

/* ---- What is printed ---- */

static struct {
    int fd, real_stdout;
    FILE *real_stderr;
} capture;

/* Descriptor 2 is left alone, for the sanitizers. */
static void capture_begin(void)
{
    fflush(stdout);
    capture.fd = memfd_create("printed", MFD_CLOEXEC);
    capture.real_stdout = dup(STDOUT_FILENO);
    expect(dup2(capture.fd, STDOUT_FILENO) == STDOUT_FILENO);
    capture.real_stderr = stderr;
    stderr = stdout;
}

static FILE *capture_end(void)
{
    fflush(stdout);
    stderr = capture.real_stderr;
    expect(dup2(capture.real_stdout, STDOUT_FILENO) == STDOUT_FILENO);
    close(capture.real_stdout);
    expect(lseek(capture.fd, 0, SEEK_SET) == 0);
    return fdopen(capture.fd, "r");
}

/* ---- The doctor ---- */

/* The last host gets no matrix of its own, like one whose calls fail. */
static void matrices_fill(const subject *self, matrix_set *set)
{
    size_t next = 0, count = self->trial_counts[set->kind];
    for (size_t from = 0; from < self->host_count && from < MOST_HOSTS - 1; from++)
        expect_ok(matrix_add(set, from, (from + 1) % self->host_count % (MOST_HOSTS - 1)));
    pair_round round = {0};
    while (next < count && matrix_next_round(set, &round) == COVEY_OK && round.count) {
        for (pair_place *at = round.items; at < round.items + round.count && next < count; at++)
            *matrix_at(at->matrix, at->row, at->column) =
                pair_result_of(self->trials[set->kind][next++], TRIAL_BYTES);
    }
    free(round.items);
}

/* Whatever the hosts say, the JSON is whole, and the text cannot steer a terminal. */
static void doctor_print(const subject *self, bool json)
{
    doctor_report report;
    expect_ok(report_open(&report, json, TRIAL_BYTES));
    capture_begin();
    for (size_t i = 0; i < self->host_count; i++)
        report_host(&report, self->hosts[i]);
    for (matrix_kind kind = MATRIX_OF_NICS; kind <= MATRIX_OF_GPUS; kind++) {
        matrix_set set = {.kind = kind, .hosts = self->hosts, .host_count = self->host_count};
        matrices_fill(self, &set);
        report_matrices(&report, &set);
        advise(&set, &(advice_settings){json ? "rails" : "all", "auto"}, report_conclusion,
               &report);
        matrix_set_clear(&set);
    }
    covey_status status = report_close(&report, true);
    FILE *printed = capture_end();
    expect_ok(status);
    json_t *document = json ? json_loadf(printed, JSON_ALLOW_NUL, NULL) : NULL;
    expect(!json || json_array_size(json_object_get(document, "hosts")) == self->host_count);
    json_decref(document);
    for (int each; (each = getc(printed)) != EOF;)
        expect(each >= ' ' || each == '\n' || each == '\t');
    fclose(printed);
}

/* ---- Ranks' output ---- */

static exec_logs logs;

static void route_choose(const output_router *router, int stream, output_route *route)
{
    (void)router;
    logs.router.choose(&logs.router, stream, route);
    route->shown &= stream == STDOUT_FILENO;
    snprintf(route->file, sizeof route->file, "%s", scratch_path("log"));
}

static bool output_take(subject *self, const Wire__AgentNews__Output *output)
{
    static const torchrun_flags flags = {.tee = "0:3", .redirects = "1:2", .shown_ranks = "0,1"};
    static const exec_plan plan = {.per_host = 4, .node = 1};
    exec_logs_init(&logs, &flags, &plan);
    logs.ready = true;
    capture_begin();
    sink_write(&self->sink, output);
    fclose(capture_end());
    return !self->sink.failed;
}

static bool step_run(subject *self, const script *step)
{
    matrix_kind kind = step->command == 'g' ? MATRIX_OF_GPUS : MATRIX_OF_NICS;
    const ProtobufCMessageDescriptor *type = step->command == 'f' ? &wire__findings__descriptor
                                             : step->command == 'o'
                                                 ? &wire__agent_news__output__descriptor
                                                 : &wire__probed__descriptor;
    const void *message;
    if (!taken(decode_message(type, step->bytes, step->length, &self->memory, &message)))
        return false;
    if (step->command == 'o')
        return output_take(self, message);
    if (step->command == 'f' && !taken(findings_check(message)))
        return false;
    if (step->command == 'f' && self->host_count < MOST_HOSTS)
        self->hosts[self->host_count++] = message;
    if (step->command != 'f' && self->trial_counts[kind] < MOST_TRIALS)
        self->trials[kind][self->trial_counts[kind]++] = message;
    return true;
}

bool fuzz_reports(const char *input, size_t size)
{
    static const output_router router = {route_choose};
    subject self = {0};
    expect_ok(sink_open(&self.sink, NULL, &router));
    bool sound = true;
    for (script step = script_open(input, size); script_next(&step);)
        sound &= step_run(&self, &step);
    unlink(scratch_path("log"));
    doctor_print(&self, false);
    doctor_print(&self, true);
    arena_clear(&self.memory);
    return sound;
}
