/* The plans that a subscriber keeps. Running another's would overwrite the copy that it serves. */
#include "actors/weights/fetch.h"
#include "tests/support/support.h"

Test(fetch_plan, serves_only_its_own_copy_and_sources)
{
    fetch_plan plan = {.copy = 0,
                       .sources = &(fetch_source){.actor = {.process = 8, .actor = 5}},
                       .source_count = 1};
    Covey__Ref ref = COVEY__REF__INIT;
    Wire__WeightSource source = WIRE__WEIGHT_SOURCE__INIT, *sources[] = {&source, &source};
    Wire__FetchWeights order = WIRE__FETCH_WEIGHTS__INIT;
    source.actor = &ref;
    order.sources = sources;
    for (uint32_t i = 0; i < 256; i++) {
        order.copy = i & 1;
        order.n_sources = 1 + (i >> 1 & 1);
        source.copy = i >> 2 & 1;
        ref.process = 8 + (i >> 3 & 7);
        ref.actor = 5 + (i >> 6);
        cr_assert_eq(plan_serves(&plan, &order), i == 0, "order %u", i);
    }
}
