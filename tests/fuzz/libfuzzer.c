/* libFuzzer's entry points. It leaves alone the argument --target=NAME, which chooses a target. */
#include "tests/fuzz/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);

static fuzz_target *chosen;

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
#define CHOOSE(name) chosen = strcmp((*argv)[i], "--target=" #name) == 0 ? fuzz_##name : chosen;
    for (int i = 1; i < *argc; i++) {
        FUZZ_TARGETS(CHOOSE)
    }
    static char *directory;
    if (!chosen || !getenv("TMPDIR") || asprintf(&directory, "%s/XXXXXX", getenv("TMPDIR")) < 0 ||
        !mkdtemp(directory)) {
        fputs("this needs a --target=NAME and a TMPDIR: run it with scripts/fuzz\n", stderr);
        exit(EXIT_FAILURE);
    }
    fuzz_prepare(directory);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size)
{
    chosen((const char *)input, size);
    return 0;
}
