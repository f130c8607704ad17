/* Threads, and the two ways they wait: a futex and a small lock. */
#pragma once

#include <assert.h>
#include <covey/status.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

/*
 * Starts a named thread with every asynchronous signal blocked: signals belong to the program. Its
 * stack has room for 8 MiB, or for `ulimit -s` if that is larger and finite.
 */
covey_status thread_start(const char *name, void *(*run)(void *), void *arg, pthread_t *thread);

/*
 * A program that user code starts inherits the signal mask of the thread that starts it. So a
 * runtime or a transport saves the mask of the thread that creates it, and each of its threads that
 * run user code adopts that mask.
 */
void thread_mask_save(sigset_t *mask);
void thread_mask_adopt(const sigset_t *mask);

/* How many CPUs this process can keep busy: those it may run on, within its cgroup's quota. */
unsigned thread_cpu_count(void);

/* Set on threads that others depend on, where blocking on a future is refused. */
extern _Thread_local bool thread_must_not_block;

/* Sleeps while `*word == expected`, until a wake or the instant `until`. May return early. */
void futex_wait(_Atomic uint32_t *word, uint32_t expected, int64_t until);
void futex_wake(_Atomic uint32_t *word, int count);

/* The same for a word that other processes have mapped, and for one sleeper. */
void futex_wait_shared(_Atomic uint32_t *word, uint32_t expected, int64_t until);
void futex_wake_shared(_Atomic uint32_t *word);

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* A mutex in four bytes, for short sections. All zero is unlocked. */
typedef struct {
    _Atomic uint32_t word; /* 0 free, 1 held, 2 held with sleepers */
} small_lock;

void lock_contend(small_lock *lock);

static inline void lock_take(small_lock *lock)
{
    uint32_t unlocked = 0;
    if (!atomic_compare_exchange_strong_explicit(&lock->word, &unlocked, 1, memory_order_acquire,
                                                 memory_order_relaxed))
        lock_contend(lock);
}

static inline void lock_drop(small_lock *lock)
{
    if (atomic_exchange_explicit(&lock->word, 0, memory_order_release) == 2)
        futex_wake(&lock->word, 1);
}

static inline bool lock_is_held(const small_lock *lock)
{
    return atomic_load_explicit(&lock->word, memory_order_relaxed) != 0;
}

/* Reads glibc's futex word, because pthread_mutex_trylock() would cost an atomic write. */
static inline bool mutex_is_held(const pthread_mutex_t *mutex)
{
    return __atomic_load_n(&mutex->__data.__lock, __ATOMIC_RELAXED) != 0;
}

#define IS_LOCKED(lock)                                                                            \
    _Generic(*(lock), small_lock : lock_is_held, pthread_mutex_t : mutex_is_held)(lock)

/* Checks that some thread holds a small_lock or a pthread_mutex_t: neither tells which, cheaply. */
#define assert_locked(lock) assert(IS_LOCKED(lock))
