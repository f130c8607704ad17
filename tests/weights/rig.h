/* A runtime for each test, which separately started children can join as services. */
#pragma once

#include "tests/support/support.h"

#include <covey/covey.h>
#include <covey/weights.h>

#define PATIENCE COVEY_SECONDS(120)
#define SYNC(...) COVEY_OPTIONS(covey_sync_options, __VA_ARGS__)

/* What a child needs to find the test's process. */
typedef struct {
    char secret_file[512], address[32];
} rig_address;

/* Of this process, between rig_start() or rig_join() and rig_stop(). */
extern struct rig {
    covey_runtime *runtime;
    covey_ctx *ctx;
    covey_transport *transport;
    covey_ref hub;
    rig_address address;
} rig;

/* The path of a new secret file. */
const char *make_secret(void);

/* Also starts the hub, and listens. */
void rig_start(void);
void rig_join(const rig_address *address);
void rig_stop(void);

/* Part `rank` of `ranks`, along `dimension`, of a model of two matrices with `rows` of 1 KiB. */
covey_tensors *matrices(int64_t rows, uint32_t dimension, size_t rank, size_t ranks);

/* Every element depends on its place and the version. */
void matrices_fill(covey_tensors *tensors, uint64_t version);
bool matrices_hold(const covey_tensors *tensors, uint64_t version);
