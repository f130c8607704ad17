/*
 * Publishers and subscribers in the test's own process, so that each step can be ordered. They take
 * over the references to their sets, and are closed after the test.
 */
#pragma once

#include "tests/weights/rig.h"

#define ROWS 64
#define SOON SYNC(.timeout = COVEY_MILLISECONDS(30))

/* A suite's `fini`, in place of rig_stop(). */
void ends_stop(void);
void close_end(covey_weights *end);
void close_ends(void);

covey_weights *publisher_of(covey_tensors *tensors, size_t rank, size_t ranks);
covey_weights *subscriber_with(covey_tensors *tensors, covey_subscriber_options options);
covey_weights *subscriber_of(covey_tensors *tensors, covey_tensors *spare, const char *group,
                             size_t rank, size_t ranks);

typedef struct {
    covey_tensors *tensors;
    covey_weights *weights;
} trainer;

/* These have matrices(): a trainer its rows, a generator its columns, and a relay all of them. */
trainer start_trainer(size_t rank, size_t ranks);
covey_weights *start_generator(bool spare, const char *group, size_t rank, size_t ranks);
covey_weights *start_relay(bool spare);

/* Fills the matrices with the version first. */
covey_future *publish(trainer self, uint64_t version, const covey_sync_options *options);

/* The version that it serves, which must be whole; 0 for none. */
uint64_t served(covey_weights *generator);
uint64_t update(covey_weights *generator, uint64_t at_least);

covey_weights_report last(covey_weights *end);
void finish_all(covey_future **futures, size_t count);
