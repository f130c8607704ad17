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

/* The arguments of set_from(). */
#define BLOCKS(...)                                                                                \
    (const covey_block[]){__VA_ARGS__}, sizeof((covey_block[]){__VA_ARGS__}) / sizeof(covey_block)
covey_tensors *set_from(const covey_block *blocks, size_t count);

/* Publishes the values as they are, and has each generator in turn update and verify. */
void sync_all(covey_weights *source, uint64_t version, covey_weights **generators, size_t count);

covey_weights *publisher_with(covey_tensors *tensors, covey_publisher_options options);
covey_weights *publisher_of(covey_tensors *tensors, size_t rank, size_t ranks);
covey_weights *subscriber_with(covey_tensors *tensors, covey_subscriber_options options);
covey_weights *subscriber_of(covey_tensors *tensors, covey_tensors *spare, const char *group,
                             size_t rank, size_t ranks);

typedef struct {
    covey_tensors *tensors;
    covey_weights *weights;
} trainer;

/*
 * These have matrices(): a trainer its rows, a generator its columns, and a relay all of them. A
 * relay is on `tcp`, and so reads from other subscribers as one on another host would.
 */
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
