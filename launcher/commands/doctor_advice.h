/* What the matrices of `covey doctor` mean, and which setting to change. */
#pragma once

#include "launcher/commands/doctor_matrix.h"
#include "rdma/backends/verbs/diagnose.h"

/* The job's values of COVEY_VERBS_PAIRS and COVEY_VERBS_GPU_PATH. */
typedef struct {
    const char *pairs, *gpu_path;
} advice_settings;

typedef struct {
    verbs_verdict verdict;
    const char *subject, *text;
    const char *setting; /* the NAME=VALUE that `text` advises, or NULL */
} conclusion;

/* `drawn` is lent for the call. */
typedef void conclusion_fn(void *arg, const conclusion *drawn);

/* Reads nothing but its arguments. */
void advise(const matrix_set *set, const advice_settings *settings, conclusion_fn *tell, void *arg);
