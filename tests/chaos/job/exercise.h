/* One collective whose every input follows from a key, so that each member can check its result. */
#pragma once

#include <covey/group.h>

typedef enum {
    BARRIER,
    BROADCAST,
    ALL_GATHER,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    ALL_REDUCE,
    EXERCISE_KINDS,
} exercise_kind;

typedef struct {
    uint64_t key;
    exercise_kind kind;
    size_t bytes; /* of a block */
    size_t rank, ranks, root;
    covey_reduction reduction;
    char *memory, *to, *from;
    size_t memory_bytes;
} exercise;

extern const char *const exercise_names[EXERCISE_KINDS];

/* The key chooses all that the members must agree on. It must never have been used before. */
covey_future *exercise_start(exercise *self, covey_group *group, uint64_t key, bool in_place,
                             const covey_collective_options *options);

/* Once its future has ended. Checks the result of one that succeeded. */
void exercise_end(exercise *self, bool succeeded);
