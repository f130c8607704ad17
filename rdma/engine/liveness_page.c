#include "rdma/engine/liveness_page.h"

#include "base/random.h"
#include "base/status.h"
#include "rdma/engine/shared.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    PHASE_STARTING,
    PHASE_HELD,
    PHASE_ENDING,
};

/* The thread takes no robust mutex of the C library's, so it may replace that list. */
static void *holder_run(void *arg)
{
    lifeline *line = arg;
    line->entry.next = &line->head.list;
    line->head = (struct robust_list_head){
        .list.next = &line->entry,
        .futex_offset = (long)((uintptr_t)&line->page->word - (uintptr_t)&line->entry)};
    atomic_store(&line->page->word, (uint32_t)gettid());
    (void)syscall(SYS_set_robust_list, &line->head, sizeof line->head);
    atomic_store(&line->phase, PHASE_HELD);
    futex_wake(&line->phase, 1);
    while (atomic_load(&line->phase) == PHASE_HELD)
        futex_wait(&line->phase, PHASE_HELD, COVEY_FOREVER);
    return NULL;
}

/* A page at a random address, in a stretch that is usually empty. The kernel may choose another. */
static covey_status guard_map(void **guard)
{
    uint32_t random;
    COVEY_TRY(random_bytes(&random, sizeof random));
    uintptr_t hint = ((uintptr_t)1 << 45) + ((uintptr_t)random << 12);
    void *page = mmap((void *)hint, 1, PROT_READ | PROT_WRITE, /* NOLINT(*-no-int-to-ptr) */
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return fail_errno(errno, "cannot map a page");
    (void)madvise(page, 1, MADV_DONTFORK);
    *guard = page;
    return COVEY_OK;
}

static void pages_free(lifeline *line)
{
    if (line->guard)
        munmap(line->guard, 1);
    lifeline_unmap(line->page);
    if (line->fd >= 0)
        close(line->fd);
    *line = (lifeline){0};
}

static covey_status pages_make(lifeline *line)
{
    void *page;
    line->fd = -1;
    COVEY_TRY(shared_make("covey-lifeline", sizeof *line->page, &line->fd, &page));
    line->page = page;
    COVEY_TRY(guard_map(&line->guard));
    line->page->guard = (uintptr_t)line->guard;
    return COVEY_OK;
}

covey_status lifeline_start(lifeline *line)
{
    if (line->page)
        return COVEY_OK;
    covey_status status = pages_make(line);
    if (status == COVEY_OK)
        status = thread_start("covey-lifeline", holder_run, line, &line->thread);
    if (status != COVEY_OK) {
        pages_free(line);
        return status;
    }
    while (atomic_load(&line->phase) == PHASE_STARTING)
        futex_wait(&line->phase, PHASE_STARTING, COVEY_FOREVER);
    return COVEY_OK;
}

void lifeline_stop(lifeline *line)
{
    if (!line->page)
        return;
    atomic_store(&line->page->retired, true);
    atomic_store(&line->phase, PHASE_ENDING);
    futex_wake(&line->phase, 1);
    pthread_join(line->thread, NULL);
    pages_free(line);
}

covey_status lifeline_map(int fd, const lifeline_page **page)
{
    if (fd < 0)
        return fail_errno(EMFILE, "cannot map the peer's shared page");
    void *mapped;
    COVEY_TRY(shared_map(fd, sizeof **page, PROT_READ, &mapped));
    *page = mapped;
    return COVEY_OK;
}

void lifeline_unmap(const lifeline_page *page)
{
    if (page)
        munmap((void *)page, sizeof *page);
}
