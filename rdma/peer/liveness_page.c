#include "rdma/peer/liveness_page.h"

#include "base/old_libc.h"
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

/* This replaces the C library's robust list, which is safe as the thread takes no robust mutex. */
static void *holder_run(void *arg)
{
    liveness_holder *holder = arg;
    holder->entry.next = &holder->head.list;
    holder->head = (struct robust_list_head){
        .list.next = &holder->entry,
        .futex_offset = (long)((uintptr_t)&holder->page->word - (uintptr_t)&holder->entry)};
    atomic_store(&holder->page->word, (uint32_t)thread_id());
    (void)syscall(SYS_set_robust_list, &holder->head, sizeof holder->head);
    atomic_store(&holder->phase, PHASE_HELD);
    futex_wake(&holder->phase, 1);
    while (atomic_load(&holder->phase) == PHASE_HELD)
        futex_wait(&holder->phase, PHASE_HELD, COVEY_FOREVER);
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

static void pages_free(liveness_holder *holder)
{
    if (holder->guard)
        munmap(holder->guard, 1);
    liveness_page_unmap(holder->page);
    if (holder->fd >= 0)
        close(holder->fd);
    *holder = (liveness_holder){0};
}

static covey_status pages_make(liveness_holder *holder)
{
    void *page;
    holder->fd = -1;
    COVEY_TRY(shared_make("covey-liveness", sizeof *holder->page, &holder->fd, &page));
    holder->page = page;
    COVEY_TRY(guard_map(&holder->guard));
    holder->page->guard = (uintptr_t)holder->guard;
    return COVEY_OK;
}

covey_status liveness_holder_start(liveness_holder *holder)
{
    if (holder->page)
        return COVEY_OK;
    covey_status status = pages_make(holder);
    if (status == COVEY_OK)
        status = thread_start("covey-liveness", holder_run, holder, &holder->thread);
    if (status != COVEY_OK) {
        pages_free(holder);
        return status;
    }
    while (atomic_load(&holder->phase) == PHASE_STARTING)
        futex_wait(&holder->phase, PHASE_STARTING, COVEY_FOREVER);
    return COVEY_OK;
}

void liveness_holder_stop(liveness_holder *holder)
{
    if (!holder->page)
        return;
    atomic_store(&holder->page->retired, true);
    atomic_store(&holder->phase, PHASE_ENDING);
    futex_wake(&holder->phase, 1);
    pthread_join(holder->thread, NULL);
    pages_free(holder);
}

covey_status liveness_page_map(int fd, const liveness_page **page)
{
    if (fd < 0)
        return fail_errno(EMFILE, "cannot map the peer's shared page");
    void *mapped;
    COVEY_TRY(shared_map(fd, sizeof **page, PROT_READ, &mapped));
    *page = mapped;
    return COVEY_OK;
}

void liveness_page_unmap(const liveness_page *page)
{
    if (page)
        munmap((void *)page, sizeof *page);
}
