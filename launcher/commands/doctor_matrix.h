/* What `covey doctor` learns by trying each NIC, or each GPU, of one host with each of another. */
#pragma once

#include "base/array.h"
#include "wire/launch.pb-c.h"

/* Only this many hosts, the first, get a matrix to their next. Each of their ports takes a proc. */
#define MOST_MATRIX_HOSTS 32

typedef enum {
    PAIR_UNTRIED, /* time ran out */
    PAIR_WORKS,
    PAIR_UNREACHABLE,
    PAIR_SMALL_ONLY, /* one byte arrived, and a large transfer did not */
    PAIR_WRONG_BYTES,
    PAIR_ERROR, /* the trial failed for a reason other than the path, such as the memlock limit */
} pair_outcome;

typedef struct {
    pair_outcome outcome;
    double rate; /* bytes a second; this and the next two only if it works */
    char backend[16];
    bool staged;
    char *detail; /* covey_transfer_path(), or the error; may be NULL */
} pair_result;

/* A row for each NIC or GPU of the host `from`, which writes, and a column for each of `to`. */
typedef struct {
    size_t from, to, rows, columns;
    pair_result *pairs;
} pair_matrix;

typedef enum {
    MATRIX_OF_NICS,
    MATRIX_OF_GPUS,
} matrix_kind;

typedef struct {
    matrix_kind kind;
    const Wire__Findings *const *hosts; /* borrowed */
    size_t host_count;
    ARRAY(pair_matrix) matrices;
} matrix_set;

/* Refuses a host's findings if they have more ports or GPUs than a matrix can. */
covey_status findings_check(const Wire__Findings *host);

/* Adds a matrix of untried pairs, unless it would be empty. */
covey_status matrix_add(matrix_set *set, size_t from, size_t to);
void matrix_set_clear(matrix_set *set);

static inline pair_result *matrix_at(const pair_matrix *matrix, size_t row, size_t column)
{
    return &matrix->pairs[row * matrix->columns + column];
}

#define END_NAME_BYTES 72

/* An "end" is a NIC or a GPU. Its name, such as "mlx5_0:1" or "GPU 3", is returned in `name`. */
size_t matrix_end_count(const matrix_set *set, size_t host);
char *matrix_end_name(const matrix_set *set, size_t host, size_t end, char name[END_NAME_BYTES]);

/* The name of the host `to`, or "itself". */
const char *matrix_target_name(const matrix_set *set, const pair_matrix *matrix);

typedef struct {
    const pair_matrix *matrix;
    size_t row, column;
} pair_place;

typedef ARRAY(pair_place) pair_round;

/*
 * Replaces `round` by untried pairs that can run at once without slowing each other; by none if all
 * have been tried. No NIC is in two of them. Nor is a host in two pairs of GPUs, since those may
 * share any of its NICs.
 */
covey_status matrix_next_round(const matrix_set *set, pair_round *round);
