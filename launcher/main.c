/* The `covey` command. */
#include "bench/bench.h"

#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "bench") == 0)
        return bench_main(argc - 1, argv + 1);
    fputs("Usage: covey bench [OPTION...] [WORKLOAD...]\n", stderr);
    return 2;
}
