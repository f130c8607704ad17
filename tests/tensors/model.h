/* Random models, cut up at random, with plain element-by-element loops to fill and check them. */
#pragma once

#include "tests/support/support.h"

#include <covey/tensors.h>

#define MODEL_TENSORS 6
#define MODEL_RANKS 5

typedef struct {
    size_t count;
    covey_block tensors[MODEL_TENSORS]; /* whole */
    unsigned char *values[MODEL_TENSORS];
} model;

/* One rank's blocks. They lie in `memory`, with gaps, and their dimensions in any order. */
typedef struct {
    covey_tensors *tensors;
    unsigned char *memory;
    size_t bytes;
} model_part;

/* With `large`, the first tensor spans several buckets. */
model model_create(test_random *random, bool large);
void model_free(model *whole);

/* Parts that cover the model between them, with overlaps and replicas. Memory starts as a canary.
 */
void model_cut(covey_transport *transport, test_random *random, const model *whole, size_t ranks,
               model_part *parts);

void part_fill(const model *whole, model_part *part);

/* Every element is the model's, and every byte between them is still the canary. */
void part_check(const model *whole, const model_part *part);
void part_free(model_part *part);
