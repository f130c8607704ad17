#include "base/thread.h"

#include "base/clock.h"
#include "base/cpu_quota.h"
#include "base/status.h"

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* What a main thread usually has, and room for thread-local data and for Covey's own frames. */
#define LEAST_STACK_BYTES (((size_t)8 << 20) + ((size_t)256 << 10))

_Thread_local bool thread_must_not_block;

/* A thread causes these itself, and crash reporters and profilers must get them there. */
static void faults_unblock(sigset_t *mask)
{
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGPROF};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(mask, faults[i]);
}

void thread_mask_save(sigset_t *mask)
{
    pthread_sigmask(SIG_SETMASK, NULL, mask);
    faults_unblock(mask);
}

void thread_mask_adopt(const sigset_t *mask)
{
    pthread_sigmask(SIG_SETMASK, mask, NULL);
}

covey_status thread_start(const char *name, void *(*run)(void *), void *arg, pthread_t *thread)
{
    /* The C library's default is `ulimit -s`, but only 2 MiB when that is unlimited. */
    pthread_attr_t attributes;
    size_t stack_bytes = 0;
    pthread_attr_init(&attributes);
    (void)pthread_attr_getstacksize(&attributes, &stack_bytes);
    if (stack_bytes < LEAST_STACK_BYTES)
        (void)pthread_attr_setstacksize(&attributes, LEAST_STACK_BYTES);

    sigset_t blocked, before;
    sigfillset(&blocked);
    faults_unblock(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(thread, &attributes, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (error)
        return fail(COVEY_NO_MEMORY, "cannot start the thread %s (see `ulimit -u`): %s", name,
                    strerror(error));

    char short_name[16];
    (void)snprintf(short_name, sizeof short_name, "%s", name);
    (void)pthread_setname_np(*thread, short_name);
    return COVEY_OK;
}

unsigned thread_cpu_count(void)
{
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    unsigned cpus = count > 0 ? (unsigned)count : 1, quota = cpu_quota("");
    return quota < cpus ? quota : cpus;
}

static void futex_sleep(int how, _Atomic uint32_t *word, uint32_t expected, int64_t until)
{
    int saved_errno = errno;
    struct timespec when = clock_timespec(until);
    (void)syscall(SYS_futex, word, how, expected, until == COVEY_FOREVER ? NULL : &when, NULL,
                  FUTEX_BITSET_MATCH_ANY);
    errno = saved_errno;
}

void futex_wait(_Atomic uint32_t *word, uint32_t expected, int64_t until)
{
    futex_sleep(FUTEX_WAIT_BITSET_PRIVATE, word, expected, until);
}

void futex_wait_shared(_Atomic uint32_t *word, uint32_t expected, int64_t until)
{
    futex_sleep(FUTEX_WAIT_BITSET, word, expected, until);
}

void futex_wake_shared(_Atomic uint32_t *word)
{
    (void)syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void futex_wake(_Atomic uint32_t *word, int count)
{
    (void)syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, count, NULL, NULL, 0);
}

void lock_contend(small_lock *lock)
{
    for (int spins = 0; spins < 64; spins++) {
        uint32_t unlocked = 0;
        if (atomic_load_explicit(&lock->word, memory_order_relaxed) == 0 &&
            atomic_compare_exchange_weak_explicit(&lock->word, &unlocked, 1, memory_order_acquire,
                                                  memory_order_relaxed))
            return;
        cpu_relax();
    }
    while (atomic_exchange_explicit(&lock->word, 2, memory_order_acquire) != 0)
        futex_wait(&lock->word, 2, COVEY_FOREVER);
}
