/* The report of `covey doctor`, from its probes' answers. The probes are ordinary actors. */
#include "launcher/commands/doctor_report.h"
#include "launcher/commands/doctor_trials.h"
#include "tests/exhaust/scenario.h"

#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>

#define TRIAL_BYTES 65536

static char printed[8192];

/* The document stays in this buffer. */
static covey_status printed_keep(void)
{
    EXPECT(setvbuf(stdout, printed, _IOFBF, sizeof printed) == 0);
    return COVEY_OK;
}

static covey_status matrix_fill(matrix_set *set)
{
    Wire__Probed reply = WIRE__PROBED__INIT;
    pair_round round = {0};
    covey_status status = matrix_add(set, 0, 0);
    while (status == COVEY_OK && (status = matrix_next_round(set, &round)) == COVEY_OK &&
           round.count) {
        for (const pair_place *at = round.items; at < round.items + round.count; at++) {
            reply.loss =
                at->row == at->column ? WIRE__PROBED__LOSS__NONE : WIRE__PROBED__LOSS__EVERYTHING;
            *matrix_at(at->matrix, at->row, at->column) = pair_result_of(&reply, TRIAL_BYTES);
        }
    }
    free(round.items);
    return status;
}

static covey_status doctor(void)
{
    Wire__Findings host = WIRE__FINDINGS__INIT;
    host.host = "node";
    host.ports = (char *[]){"mlx5_0:1", "mlx5_1:1"};
    host.n_ports = 2;
    matrix_set set = {MATRIX_OF_NICS, (const Wire__Findings *[]){&host}, 1, {0}};
    doctor_report report;
    __fpurge(stdout);
    memset(printed, 0, sizeof printed);
    STEP(report_open(&report, true, TRIAL_BYTES));
    report_host(&report, &host);
    covey_status status = matrix_fill(&set);
    report_matrices(&report, &set);
    advise(&set, &(advice_settings){"all", "auto"}, report_conclusion, &report);
    matrix_set_clear(&set);
    STEP(report_close(&report, status == COVEY_OK));
    STEP(status);
    EXPECT(strstr(printed, "COVEY_VERBS_PAIRS=rails") && strstr(printed, "\n}\n"));
    EXPECT(strstr(printed, "trial_bytes") && strstr(printed, "COVEY_ENCRYPTION"));
    return COVEY_OK;
}

const scenario doctor_scenarios[] = {
    {"doctor", {"program"}, .prepare = printed_keep, .attempt = doctor},
    {0},
};
