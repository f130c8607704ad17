/*
 * Carries wakers and release callbacks to one Python thread. Covey's threads never enter the
 * interpreter, so they never wait for the GIL, and cannot be caught by its exit.
 */
#include <covey/status.h>

#include <semaphore.h>
#include <stdatomic.h>

/* Python owns each one, and keeps it until it has been taken. */
typedef struct python_signal {
    struct python_signal *next;
} python_signal;

/* A covey_waker_fn and a covey_release_fn. */
COVEY_API void covey_python_post(void *arg);

/*
 * The next signal; NULL if there is none and `wait` is false. One thread only, so the top of the
 * stack cannot leave and come back.
 */
COVEY_API python_signal *covey_python_take(bool wait);

static python_signal *_Atomic posted;
static sem_t waiting;

__attribute__((constructor)) static void signals_start(void)
{
    (void)sem_init(&waiting, 0, 0);
}

void covey_python_post(void *arg)
{
    python_signal *fresh = arg;
    fresh->next = atomic_load(&posted);
    while (!atomic_compare_exchange_weak(&posted, &fresh->next, fresh))
        continue;
    (void)sem_post(&waiting);
}

python_signal *covey_python_take(bool wait)
{
    while ((wait ? sem_wait(&waiting) : sem_trywait(&waiting)) != 0)
        if (!wait)
            return NULL;
    python_signal *top = atomic_load(&posted);
    while (!atomic_compare_exchange_weak(&posted, &top, top->next))
        continue;
    return top;
}
