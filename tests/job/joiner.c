/* joiner [COMMAND [never]]: runs COMMAND, and then says whether it could take its bootstrap. */
#include "actors/shape/bootstrap.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    if (setenv("COVEY_LOG", "error", 1) != 0)
        return 1;
    if (argc > 1 && system(argv[1]) != 0) // NOLINT(cert-env33-c)
        return 1;
    if (argc > 2)
        return 0;
    arena memory = {0};
    const Wire__Bootstrap *bootstrap;
    if (bootstrap_take(&memory, &bootstrap) != COVEY_OK)
        return 1;
    puts(bootstrap ? "joined" : "alone");
    arena_clear(&memory);
    return 0;
}
