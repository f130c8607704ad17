#include "rdma/channel/backoff.h"

#include "base/clock.h"

#include <limits.h>

#define SHORTEST_NAP 10000
#define LONGEST_NAP COVEY_MILLISECONDS(1)
#define MOST_SKIPPED_SPINS 64

void doorbell_ring(doorbell *bell)
{
    /*
     * nap() raises `sleepers` and then compares `rings`; this does the reverse, so no wake is lost.
     */
    atomic_fetch_add(&bell->rings, 1);
    if (atomic_load(&bell->sleepers))
        futex_wake(&bell->rings, INT_MAX);
}

static void nap(const backoff *waiting, int64_t now, int64_t until)
{
    covey_duration length = (now - waiting->since) / 8;
    if (length < SHORTEST_NAP)
        length = SHORTEST_NAP;
    if (length > LONGEST_NAP)
        length = LONGEST_NAP;
    atomic_fetch_add(&waiting->bell->sleepers, 1);
    futex_wait(&waiting->bell->rings, waiting->rings, until - now < length ? until : now + length);
    atomic_fetch_sub(&waiting->bell->sleepers, 1);
}

/*
 * A spin that finds nothing has kept a core from the threads that move the bytes. So each such spin
 * doubles the number of waits that skip spinning, up to MOST_SKIPPED_SPINS.
 */
void backoff_pause(backoff *waiting, int64_t until)
{
    int64_t now = clock_now();
    if (!waiting->since) {
        waiting->since = now;
        waiting->spin_until = waiting->skip ? 0 : now + waiting->spin;
        waiting->skip -= waiting->skip > 0;
    } else if (now < waiting->spin_until) {
        cpu_relax();
    } else {
        if (waiting->spin_until) {
            if (waiting->missed < MOST_SKIPPED_SPINS)
                waiting->missed = waiting->missed * 2 + 1;
            waiting->skip = waiting->missed - 1;
            waiting->spin_until = 0;
        }
        nap(waiting, now, until);
    }
    waiting->rings = atomic_load(&waiting->bell->rings);
}

void backoff_reset(backoff *waiting)
{
    if (waiting->since && waiting->spin_until)
        waiting->missed = 0;
    waiting->since = 0;
}
