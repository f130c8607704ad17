/* The map, the heap and the pool, against plain arrays. */
#include "base/heap.h"
#include "base/map.h"
#include "base/pool.h"
#include "tests/support/support.h"

#include <pthread.h>
#include <string.h>

enum {
    ITEMS = 300,
    STEPS = 50000
};

Test(map, agrees_with_an_array)
{
    test_random random = random_start();
    id_map map = {0};
    void *plain[ITEMS] = {0};
    size_t count = 0;
    for (int step = 0; step < STEPS; step++) {
        uint64_t at = random_below(&random, ITEMS), key = at << (at % 3 * 20);
        assert_true(map_get(&map, key) == plain[at]);
        count -= !!plain[at];
        if (random_below(&random, 2))
            assert_ok(map_put(&map, key, plain[at] = &plain[step % ITEMS]));
        else
            assert_true(map_remove(&map, key) == plain[at] && !(plain[at] = NULL));
        count += !!plain[at];
        assert_true(map.count == count);
    }
    MAP_FOR_EACH (entry, &map)
        count--;
    cr_assert_eq(count, 0);
    map_clear(&map);
}

Test(heap, keeps_the_least_on_top_through_removals)
{
    test_random random = random_start();
    heap_node nodes[ITEMS] = {0}, *top = NULL;
    bool inside[ITEMS] = {0};
    for (int step = 0; step < STEPS; step++) {
        size_t at = step % 5 == 0 && top ? (size_t)(top - nodes) : random_below(&random, ITEMS);
        assert_true(heap_remove(&top, &nodes[at]) == inside[at]);
        nodes[at].key = (int64_t)random_below(&random, 1000);
        if ((inside[at] = random_below(&random, 3)))
            heap_add(&top, &nodes[at]);
        int64_t least = INT64_MAX;
        for (size_t i = 0; i < ITEMS; i++)
            least = inside[i] && nodes[i].key < least ? nodes[i].key : least;
        assert_true(top ? top->key == least : least == INT64_MAX);
    }
}

static void *blocks_free(void *arg)
{
    unsigned char **blocks = arg;
    for (size_t i = 1; i < 1000; i++) {
        assert_true(blocks[i][0] == (unsigned char)i && blocks[i][i - 1] == (unsigned char)i);
        pool_free(blocks[i], i);
    }
    return NULL;
}

Test(pool, gives_separate_blocks_that_other_threads_may_free)
{
    unsigned char *blocks[1000];
    for (int round = 0; round < 10; round++) {
        for (size_t i = 1; i < 1000; i++)
            memset(blocks[i] = pool_alloc(i), (int)i, i);
        pthread_t thread;
        cr_assert_eq(pthread_create(&thread, NULL, blocks_free, blocks), 0);
        pthread_join(thread, NULL);
    }
}
