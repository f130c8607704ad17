/* Open MPI: one-sided put and flush between two ranks. Prints one figure for each repeat. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    BLOCK_BYTES = 256 << 20,
    REPEATS = 5
};

static char *block_make(int bytes, char fill)
{
    char *block = malloc(bytes);
    if (!block)
        abort();
    return memset(block, fill, bytes);
}

static void put_repeatedly(int bytes, MPI_Win window)
{
    bool small = bytes < BLOCK_BYTES;
    int count = small ? 1000000 : 4;
    char *source = block_make(bytes, 7);
    for (int repeat = 0; repeat <= REPEATS; repeat++) {
        double start = MPI_Wtime();
        for (int i = 0; i < count; i++) {
            MPI_Put(source, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
            MPI_Win_flush(1, window);
        }
        double ns = (MPI_Wtime() - start) * 1e9 / count;
        if (repeat > 0)
            printf("%f\n", small ? ns : bytes / ns);
    }
    free(source);
}

static void write_workload(int rank, const char *workload)
{
    int bytes = strcmp(workload, "write_small") == 0 ? 8 : BLOCK_BYTES;
    char *own = strcmp(workload, "write_caller") == 0 ? block_make(bytes, 1) : NULL, *target = own;
    MPI_Win window;
    if (own)
        MPI_Win_create(own, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    else
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &target, &window);
    memset(target, 1, bytes);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, window);
    if (rank == 0)
        put_repeatedly(bytes, window);
    MPI_Win_unlock_all(window);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1 && target[bytes - 1] != 7)
        MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Win_free(&window);
    free(own);
}

/* With no workload it only starts, hears from every rank and stops. */
int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc > 1)
        write_workload(rank, argv[1]);
    else
        MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
