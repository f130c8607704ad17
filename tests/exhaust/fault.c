#include "tests/exhaust/fault.h"

#include "base/clofork.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <event2/event.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define DESCRIPTORS 256

run_ledger *ledger;
_Thread_local int party;

static _Atomic long mapped_pages, unjoined_threads;
static _Thread_local unsigned refusals;
static size_t descriptors_before;
static int hoard[DESCRIPTORS];
static size_t hoarded;

void stack_capture(call_stack *stack, int most)
{
    bool exempt = heap_exempt;
    heap_exempt = true;
    stack->depth = backtrace(stack->frames, most);
    heap_exempt = exempt;
}

void finding(const call_stack *where, const char *format, ...)
{
    heap_exempt = true;
    if (!atomic_exchange(&ledger->has_finding, true)) {
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(ledger->finding, sizeof ledger->finding, format, arguments);
        va_end(arguments);
        (void)dprintf(STDERR_FILENO, "finding: %s\n", ledger->finding);
        if (where)
            ledger->found_at = *where;
        else
            stack_capture(&ledger->found_at, MOST_FRAMES);
    }
    _exit(EXIT_FAILURE);
}

bool request_is_refused(shortage kind)
{
    if (!ledger || !ledger->armed || kind != ledger->lacking || party != ledger->victim)
        return false;
    unsigned number = ++ledger->requests;
    if (number == ledger->nth) {
        ledger->reached = true;
        stack_capture(&ledger->refused, MOST_FRAMES);
    }
    bool refused = ledger->lasts ? number >= ledger->nth : number == ledger->nth;
    refusals += refused;
    return refused;
}

/* ---- Mappings and shared memory ---- */

static bool call_is_refused(bool shared)
{
    if (!request_is_refused(SHORT_OF_MEMORY) && !(shared && request_is_refused(SHORT_OF_SHARED)))
        return false;
    errno = ENOMEM;
    return true;
}

static long pages_of(size_t bytes)
{
    return (long)((bytes - 1) / (size_t)getpagesize() + 1);
}

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
    if (call_is_refused(flags & MAP_SHARED))
        return MAP_FAILED;
    long mapped = syscall(SYS_mmap, addr, len, prot, flags, fd, offset);
    if (mapped != -1 && !(flags & MAP_FIXED))
        mapped_pages += pages_of(len);
    return (void *)mapped;
}

int munmap(void *addr, size_t len)
{
    mapped_pages -= pages_of(len);
    return (int)syscall(SYS_munmap, addr, len);
}

int memfd_create(const char *name, unsigned flags)
{
    return call_is_refused(true) ? -1 : (int)syscall(SYS_memfd_create, name, flags);
}

int ftruncate(int fd, off_t length)
{
    return call_is_refused(true) ? -1 : (int)syscall(SYS_ftruncate, fd, length);
}

int fallocate(int fd, int mode, off_t offset, off_t len)
{
    return call_is_refused(true) ? -1 : (int)syscall(SYS_fallocate, fd, mode, offset, len);
}

/* ---- Threads ---- */

typedef struct {
    void *(*run)(void *);
    void *arg;
    int party;
} thread_order;

static void *thread_run(void *arg)
{
    thread_order order = *(thread_order *)arg;
    free(arg);
    party = order.party;
    return order.run(order.arg);
}

int pthread_create(pthread_t *newthread, const pthread_attr_t *attr, void *(*start_routine)(void *),
                   void *arg)
{
    thread_order *order = malloc(sizeof *order);
    if (!order)
        return EAGAIN;
    *order = (thread_order){start_routine, arg, party};
    heap_exempt = true; /* what a cached stack keeps */
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    int error = create(newthread, attr, thread_run, order);
    heap_exempt = false;
    if (error)
        free(order);
    else
        unjoined_threads++;
    return error;
}

int pthread_join(pthread_t th, void **thread_return)
{
    unjoined_threads--;
    return pthread_timedjoin_np(th, thread_return, NULL);
}

/* ---- libevent, which hides a refusal by making a base without a lock ---- */

static struct event_base *_Atomic starved_base;

struct event_base *event_base_new(void)
{
    __typeof__(event_base_new) *make = dlsym(RTLD_NEXT, "event_base_new");
    unsigned before = refusals;
    struct event_base *base = make();
    if (refusals != before)
        starved_base = base;
    return base;
}

int event_base_loop(struct event_base *base, int flags)
{
    static __typeof__(event_base_loop) *_Atomic run;
    if (base == starved_base)
        finding(NULL, "a loop runs on a base that was refused a part");
    if (!run)
        run = dlsym(RTLD_NEXT, "event_base_loop");
    return run(base, flags);
}

/* ---- Real limits ---- */

static void soft_limit_set(int resource, rlim_t most)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0)
        finding(NULL, "getrlimit: %s", strerror(errno));
    limit.rlim_cur = most < limit.rlim_max ? most : limit.rlim_max;
    if (setrlimit(resource, &limit) != 0)
        finding(NULL, "setrlimit: %s", strerror(errno));
}

void limits_impose(void)
{
    if (ledger->lacking == SHORT_OF_FILE_SIZE)
        soft_limit_set(RLIMIT_FSIZE, ((rlim_t)1 << 3 * (ledger->nth - 1)) - 1);
    if (ledger->lacking != SHORT_OF_DESCRIPTORS)
        return;
    /* Covey raises a soft limit, and a hard one cannot be lifted: so use the descriptors up. */
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) != 0)
        finding(NULL, "setrlimit: %s", strerror(errno));
    while ((hoard[hoarded] = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)) >= 0)
        hoarded++;
    for (unsigned left = 1; left < ledger->nth && hoarded; left++)
        close(hoard[--hoarded]);
}

void limits_lift(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    soft_limit_set(RLIMIT_FSIZE, RLIM_INFINITY);
    pthread_mutex_lock(&lock);
    while (hoarded)
        close(hoard[--hoarded]);
    pthread_mutex_unlock(&lock);
}

/* ---- What a process holds ---- */

static size_t descriptor_count(void)
{
    DIR *directory = opendir("/proc/self/fd");
    if (!directory)
        finding(NULL, "/proc/self/fd: %s", strerror(errno));
    size_t count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static void on_crash(int signal)
{
    finding(NULL, "it crashed with SIG%s", sigabbrev_np(signal));
}

void process_watch(void)
{
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGXFSZ};
    const struct sigaction once = {.sa_handler = on_crash, .sa_flags = SA_RESETHAND};
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++)
        (void)sigaction(crashes[i], &once, NULL);
    stack_capture(&(call_stack){0}, MOST_FRAMES);   /* loading the unwinder takes a descriptor */
    close(clofork_dup(STDERR_FILENO, DESCRIPTORS)); /* its table grows, and is never freed */
    descriptors_before = descriptor_count();
    mapped_pages = 0;
    heap_watch();
}

void process_audit(void)
{
    static const call_stack nowhere;
    heap_exempt = true;
    limits_lift();
    if (unjoined_threads)
        finding(&nowhere, "%ld threads were never joined", (long)unjoined_threads);
    if (waitpid(-1, NULL, WNOHANG) != -1)
        finding(&nowhere, "a child process was never reaped");
    libevent_global_shutdown();
    heap_audit();
    if (mapped_pages)
        finding(&nowhere, "%ld pages were never unmapped", (long)mapped_pages);
    if (descriptor_count() > descriptors_before)
        finding(&nowhere, "%zu descriptors were never closed",
                descriptor_count() - descriptors_before);
}
