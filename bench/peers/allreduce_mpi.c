/* Open MPI: the sums of bench/mesh/all_reduce.c. Prints one figure for each repeat. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REPEATS 5

/* Returns the seconds that it took. */
static double sum_repeatedly(float *values, int elements, int times, int ranks)
{
    for (int i = 0; i < elements; i++)
        values[i] = (float)(i % 1000);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    float factor = 1;
    for (int i = 0; i < times; i++) {
        if (i && i % 32 == 0) {
            values[elements - 1] /= factor;
            factor = 1;
        }
        MPI_Allreduce(MPI_IN_PLACE, values, elements, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        factor *= (float)ranks;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    double took = MPI_Wtime() - start;
    for (int i = 0; i < elements; i++) {
        if (values[i] != (float)(i % 1000) * factor)
            MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return took;
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    bool small = strcmp(argv[1], "allreduce_small") == 0;
    int elements = small ? 2 : 16 << 20, times = small ? 200000 : 4;
    float *values = malloc(elements * sizeof *values);
    if (!values)
        abort();
    for (int repeat = 0; repeat <= REPEATS; repeat++) {
        double each = sum_repeatedly(values, elements, times, ranks) / times;
        if (repeat > 0 && rank == 0)
            printf("%f\n", each * (small ? 1e9 : 1e3));
    }
    free(values);
    return MPI_Finalize();
}
