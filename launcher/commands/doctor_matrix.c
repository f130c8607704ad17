#include "launcher/commands/doctor_matrix.h"

#include "base/status.h"
#include "rdma/backends/verbs/nic.h"
#include "rdma/gpu/driver.h"

#include <stdio.h>
#include <stdlib.h>

size_t matrix_end_count(const matrix_set *set, size_t host)
{
    return set->kind == MATRIX_OF_NICS ? set->hosts[host]->n_ports : set->hosts[host]->gpus;
}

char *matrix_end_name(const matrix_set *set, size_t host, size_t end, char name[END_NAME_BYTES])
{
    if (set->kind == MATRIX_OF_NICS)
        snprintf(name, END_NAME_BYTES, "%s", set->hosts[host]->ports[end]);
    else
        snprintf(name, END_NAME_BYTES, "GPU %zu", end);
    return name;
}

const char *matrix_target_name(const matrix_set *set, const pair_matrix *matrix)
{
    return matrix->from == matrix->to ? "itself" : set->hosts[matrix->to]->host;
}

covey_status findings_check(const Wire__Findings *host)
{
    if (host->n_ports > NIC_MAX || host->gpus > DRIVER_MAX_DEVICES)
        return fail(COVEY_CORRUPT, "%s reports more than %d ports or %d GPUs", host->host, NIC_MAX,
                    DRIVER_MAX_DEVICES);
    return COVEY_OK;
}

covey_status matrix_add(matrix_set *set, size_t from, size_t to)
{
    pair_matrix matrix = {from, to, matrix_end_count(set, from), matrix_end_count(set, to), NULL};
    if (!matrix.rows || !matrix.columns)
        return COVEY_OK;
    matrix.pairs = calloc(matrix.rows * matrix.columns, sizeof *matrix.pairs);
    if (matrix.pairs && ARRAY_ADD(&set->matrices, matrix) == COVEY_OK)
        return COVEY_OK;
    free(matrix.pairs);
    return fail_no_memory();
}

void matrix_set_clear(matrix_set *set)
{
    for (size_t i = 0; i < set->matrices.count; i++) {
        const pair_matrix *matrix = &set->matrices.items[i];
        for (size_t pair = 0; pair < matrix->rows * matrix->columns; pair++)
            free(matrix->pairs[pair].detail);
        free(matrix->pairs);
    }
    free(set->matrices.items);
    *set = (matrix_set){0};
}

static bool round_uses(const matrix_set *set, const pair_round *round, size_t host, size_t end)
{
    bool whole_host = set->kind == MATRIX_OF_GPUS;
    for (size_t i = 0; i < round->count; i++) {
        const pair_place *taken = &round->items[i];
        if ((taken->matrix->from == host && (whole_host || taken->row == end)) ||
            (taken->matrix->to == host && (whole_host || taken->column == end)))
            return true;
    }
    return false;
}

/* Goes by diagonals, since the pairs of one diagonal share no NIC, and so fill a round. */
covey_status matrix_next_round(const matrix_set *set, pair_round *round)
{
    round->count = 0;
    for (size_t i = 0; i < set->matrices.count; i++) {
        const pair_matrix *matrix = &set->matrices.items[i];
        for (size_t step = 0; step < matrix->rows * matrix->columns; step++) {
            size_t row = step % matrix->rows;
            size_t column = (row + step / matrix->rows) % matrix->columns;
            if (matrix_at(matrix, row, column)->outcome == PAIR_UNTRIED &&
                !round_uses(set, round, matrix->from, row) &&
                !round_uses(set, round, matrix->to, column))
                COVEY_TRY(ARRAY_ADD(round, (pair_place){matrix, row, column}));
        }
    }
    return COVEY_OK;
}
