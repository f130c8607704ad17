/*
 * The allocator of a run. Every block remembers who asked for it. A freed block is poisoned and
 * never reused, so that a stale pointer crashes and a late write is seen.
 */
#include "tests/exhaust/fault.h"

#include <errno.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define FRESH 0xa5
#define POISON 0xdd
#define MOST_FILLED 8192
#define ASKER_FRAMES 6 /* whole stacks would take a third of the time */

void *__libc_calloc(size_t count, size_t size);
void __libc_free(void *memory);

typedef struct block {
    _Alignas(max_align_t) struct block *next;
    void *start;
    size_t size;
    bool audited;
    _Atomic bool freed;
    call_stack asked;
} block;

_Thread_local bool heap_exempt, heap_spared;
static bool watching;
static block *_Atomic blocks;

static size_t filled(const block *of)
{
    return of->size < MOST_FILLED ? of->size : MOST_FILLED;
}

static void *block_make(size_t size, size_t alignment, int fill)
{
    bool audited = watching && !heap_exempt;
    alignment = alignment > _Alignof(block) ? alignment : _Alignof(block);
    char *start =
        size > PTRDIFF_MAX || (audited && !heap_spared && request_is_refused(SHORT_OF_MEMORY))
            ? NULL
            : __libc_calloc(1, sizeof(block) + alignment + size);
    if (!start) {
        errno = ENOMEM;
        return NULL;
    }
    char *memory = start + sizeof(block);
    memory += -(uintptr_t)memory % alignment;
    block *made = (block *)memory - 1;
    *made = (block){.start = start, .size = size, .audited = audited};
    if (audited) {
        stack_capture(&made->asked, ASKER_FRAMES);
        made->next = atomic_exchange(&blocks, made);
    }
    return memset(memory, fill, filled(made));
}

void *malloc(size_t size)
{
    return block_make(size, 1, FRESH);
}

void *calloc(size_t nmemb, size_t size)
{
    size_t bytes;
    return block_make(__builtin_mul_overflow(nmemb, size, &bytes) ? SIZE_MAX : bytes, 1, 0);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return block_make(size, alignment, FRESH);
}

void *memalign(size_t alignment, size_t size)
{
    return block_make(size, alignment, FRESH);
}

int posix_memalign(void **memptr, size_t alignment, size_t size)
{
    void *made = block_make(size, alignment, FRESH);
    if (made)
        *memptr = made;
    return made ? 0 : ENOMEM;
}

size_t malloc_usable_size(void *ptr)
{
    return ptr ? ((block *)ptr - 1)->size : 0;
}

void free(void *ptr)
{
    if (!ptr)
        return;
    block *made = (block *)ptr - 1;
    if (atomic_exchange(&made->freed, true))
        finding(NULL, "a block is freed twice");
    if (made->audited)
        memset(ptr, POISON, filled(made));
    else
        __libc_free(made->start);
}

void *realloc(void *ptr, size_t size)
{
    void *moved = block_make(size, 1, FRESH);
    if (moved && ptr) {
        size_t before = malloc_usable_size(ptr);
        memcpy(moved, ptr, before < size ? before : size);
        free(ptr);
    }
    return moved;
}

void heap_watch(void)
{
    watching = true;
}

void heap_audit(void)
{
    const block *oldest_kept = NULL;
    for (const block *each = blocks; each; each = each->next) {
        const unsigned char *bytes = (const unsigned char *)(each + 1);
        if (!each->freed)
            oldest_kept = each;
        else if (each->size &&
                 (*bytes != POISON || memcmp(bytes, bytes + 1, filled(each) - 1) != 0))
            finding(&each->asked, "a block was written after it was freed");
    }
    if (oldest_kept)
        finding(&oldest_kept->asked, "a block was never freed");
}
