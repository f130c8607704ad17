/* A reduction gives the same bits in whatever order its replies come. */
#include "actors/cast/subtotals.h"

#include "tests/job/rig.h"

#include <stdlib.h>

enum {
    MOST = 70
};

/* The documented order: the left part is the largest power of two that leaves a right one. */
// NOLINTNEXTLINE(misc-no-recursion): as deep as the logarithm of `count`
static double sum_in_pairs(const int64_t *terms, size_t count)
{
    size_t left = 1;
    while (2 * left < count)
        left *= 2;
    return count == 1 ? (double)*terms
                      : sum_in_pairs(terms, left) + sum_in_pairs(terms + left, count - left);
}

static void order_shuffle(test_random *random, size_t *order, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        size_t other = random_below(random, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

/* Through three relays, each of which passes on what it has at random moments. */
static double sum_through_relays(test_random *random, const int64_t *terms, size_t count)
{
    subtotal_set relays[3] = {0}, top = {0};
    size_t order[MOST];
    order_shuffle(random, order, count);
    for (size_t i = 0; i < count; i++) {
        Covey__Values values = COVEY__VALUES__INIT;
        values.reals = &(double){(double)terms[order[i]]};
        values.n_reals = 1;
        Wire__Subtotal leaf = {.first = (uint32_t)order[i], .count = 1, .values = &values};
        assert_ok(subtotals_add(&relays[order[i] * 3 / count], COVEY_SUM, &leaf));
        for (subtotal_set *relay = relays; relay < relays + 3; relay++) {
            if (i + 1 < count && random_below(random, 20))
                continue;
            for (size_t at = 0; at < relay->count; at++)
                assert_ok(subtotals_add(&top, COVEY_SUM, relay->items[at]));
            subtotals_clear(relay);
        }
    }
    cr_assert_eq(top.count, (size_t)__builtin_popcountl(count));
    double sum = subtotals_finish(&top, COVEY_SUM)->reals[0];
    subtotals_clear(&top);
    return sum;
}

Test(reduce, folds_in_pairs_for_any_count_and_order)
{
    test_random random = random_start();
    int64_t terms[MOST];
    for (size_t count = 1; count <= MOST; count++) {
        terms[count - 1] = (int64_t)random_next(&random) >> random_below(&random, 12);
        for (int round = 0; round < 10; round++)
            cr_assert(sum_through_relays(&random, terms, count) == sum_in_pairs(terms, count));
    }
}

Test(reduce, refuses_a_repeat_and_values_of_another_shape)
{
    subtotal_set set = {0};
    Covey__Values empty = COVEY__VALUES__INIT, one = COVEY__VALUES__INIT;
    one.reals = &(double){1};
    one.n_reals = 1;
    assert_ok(
        subtotals_add(&set, COVEY_SUM, &(Wire__Subtotal){.first = 4, .count = 4, .values = &one}));
    assert_fails(
        subtotals_add(&set, COVEY_SUM, &(Wire__Subtotal){.first = 6, .count = 1, .values = &one}),
        COVEY_CORRUPT, "twice");
    assert_fails(subtotals_add(&set, COVEY_SUM, &(Wire__Subtotal){.count = 1, .values = &empty}),
                 COVEY_INVALID, "cannot fold");
    cr_assert(subtotals_finish(&set, COVEY_SUM)->reals[0] == 1);
    subtotals_clear(&set);
}

Test(reduce, gives_the_same_sum_when_ranks_answer_in_any_order)
{
    enum {
        HOSTS = 3,
        RANKS = 9
    };
    const int64_t big = (int64_t)1 << 55, terms[RANKS] = {big, 3, -big, 5, 7, big, 1, -big, 11};
    setenv("COVEY_FAN_OUT", "2", 1);
    test_child agents[HOSTS];
    rig_start_hosts(agents, HOSTS);
    covey_mesh *mesh = rig_mesh("gpus=3", NULL);
    test_random random = random_start();
    bool order_matters = false;
    for (size_t round = 0, order[RANKS]; round < 12 || !order_matters; round++) {
        order_shuffle(&random, order, RANKS);
        COVEY_AUTO covey_future *sum =
            covey_mesh_reduce(root, mesh, ORDER(.verb = VERB__KEEP), COVEY_SUM, PATIENCE);
        double by_arrival = 0;
        for (size_t i = 0; i < RANKS; i++) {
            by_arrival += (double)terms[order[i]];
            assert_ok(covey_finish(
                CALL_ONE(mesh, order[i], ORDER(.verb = VERB__ADD_KEPT, .value = terms[order[i]]))));
            if (round % 2) /* so that this reply has come all the way before the next is made */
                assert_ok(covey_finish(covey_mesh_next(sum)));
        }
        assert_ok(covey_wait(sum));
        double got = COVEY_REPLY(sum, 0, Covey__Values, covey__values)->reals[0];
        cr_assert(got == sum_in_pairs(terms, RANKS), "the sum is %a", got);
        order_matters |= by_arrival != got;
    }
    rig_finish();
    for (size_t i = 0; i < HOSTS; i++)
        child_finish(&agents[i]);
}
