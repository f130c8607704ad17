/*
 * Shows the peers on this host that a transport lives, at the cost of one load.
 *
 * A thread holds a robust futex in a shared page. However the thread ends, the kernel marks the
 * word before the process can be reaped.
 */
#pragma once

#include "base/thread.h"

#include <linux/futex.h>

typedef struct {
    _Atomic uint32_t word;
    _Atomic bool retired; /* set before `word` is marked, if the transport was destroyed */
    uint64_t guard;       /* see pair_guard_address() */
} liveness_page;

typedef struct {
    int fd;
    liveness_page *page; /* NULL until started */
    void *guard;
    pthread_t thread;
    _Atomic uint32_t phase;
    struct robust_list_head head;
    struct robust_list entry;
} liveness_holder;

/* Does nothing if it has started. */
covey_status liveness_holder_start(liveness_holder *holder);
void liveness_holder_stop(liveness_holder *holder);

/* A peer's page, from its descriptor. */
covey_status liveness_page_map(int fd, const liveness_page **page);
void liveness_page_unmap(const liveness_page *page);

static inline bool liveness_page_alive(const liveness_page *page)
{
    return !(atomic_load_explicit(&page->word, memory_order_relaxed) & FUTEX_OWNER_DIED);
}

/* Whether the process ended, or began another program, with its transport still running. */
static inline bool liveness_page_died(const liveness_page *page)
{
    return (atomic_load(&page->word) & FUTEX_OWNER_DIED) && !atomic_load(&page->retired);
}
