#include "base/array.h"

#include "base/status.h"

#include <stdlib.h>
#include <string.h>

bool array_grow(void *items, size_t *capacity, size_t item_size)
{
    void *memory;
    memcpy(&memory, items, sizeof memory);
    size_t larger = 2 * *capacity + 1;
    if (!(memory = reallocarray(memory, larger, item_size))) {
        (void)fail_no_memory();
        return false;
    }
    memcpy(items, &memory, sizeof memory);
    *capacity = larger;
    return true;
}
