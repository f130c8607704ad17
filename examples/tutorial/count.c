/* The tutorial's first program: a mesh counts primes, and a reduce adds up the ranks' counts. */
#include "tutorial.pb-c.h"

#include <covey/covey.h>
#include <stdio.h>

typedef struct {
    int64_t primes;
} Counter;

static bool is_prime(size_t n)
{
    for (size_t factor = 2; factor * factor <= n; factor++)
        if (n % factor == 0)
            return false;
    return n >= 2;
}

static covey_status on_count(covey_ctx *ctx, Counter *self, const Count *count)
{
    for (size_t n = covey_rank(ctx); n < count->below; n += covey_rank_count(ctx))
        self->primes += is_prime(n);

    Covey__Values found = COVEY__VALUES__INIT;
    found.n_integers = 1;
    found.integers = &self->primes;
    return covey_reply(ctx, &found.base);
}

COVEY_ACTOR(counter, Counter, COVEY_ON(Count, count, on_count));

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    covey_procs *procs;
    covey_mesh *counters;
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "workers=3", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &counter, NULL, &counters));

    Count count = COUNT__INIT;
    count.below = 100000;
    COVEY_AUTO covey_future *sum =
        covey_mesh_reduce(ctx, counters, &count.base, COVEY_SUM, COVEY_SECONDS(60));
    COVEY_TRY(covey_wait(sum));
    long long primes = COVEY_REPLY(sum, 0, Covey__Values, covey__values)->integers[0];
    printf("%zu ranks found %lld primes\n", covey_mesh_size(counters), primes);
    return COVEY_OK;
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&counter));
}
