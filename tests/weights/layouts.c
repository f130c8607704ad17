/* What subscribers can learn of the publishers' tensors, and how they may lay them out. */
#include "tests/weights/ends.h"

#include <string.h>

TestSuite(layouts, .init = rig_start, .fini = ends_stop);

static const covey_layout four = {COVEY_U32, 1, {4}, {0}};

Test(layouts, the_catalog_waits_for_every_rank_and_lists_each_name_once)
{
    covey_layout half = {COVEY_F32, 2, {2, 6}, {0}};
    (void)publisher_of(set_from(BLOCKS({.name = "shared", .layout = half, .whole = {4, 6}},
                                       {.name = "first", .layout = four})),
                       0, 2);
    assert_status(covey_finish(covey_weights_catalog(rig.ctx, rig.hub, NULL, 1000000)),
                  COVEY_DEADLINE);
    COVEY_AUTO covey_future *asked = covey_weights_catalog(rig.ctx, rig.hub, NULL, 0);
    covey_weights *second = publisher_of(
        set_from(BLOCKS({.name = "shared", .layout = half, .whole = {4, 6}, .start = {2}},
                        {.name = "second", .layout = four})),
        1, 2);
    assert_ok(covey_wait(asked));
    const Covey__Tensors *catalog = COVEY_REPLY(asked, 0, Covey__Tensors, covey__tensors);
    cr_assert_eq(catalog->n_blocks, 3);
    const Covey__Block *shared = catalog->blocks[0];
    cr_assert(strcmp(shared->name, "shared") == 0 && shared->dtype == COVEY_F32 &&
              shared->n_shape == 2 && shared->shape[0] == 4 && shared->shape[1] == 6);
    cr_assert_str_eq(catalog->blocks[2]->name, "second");

    close_end(second);
    second = publisher_of(set_from(BLOCKS({.name = "other", .layout = four})), 1, 2);
    assert_status(covey_finish(covey_weights_publish(second, 1, SOON)), COVEY_DEADLINE);
    COVEY_AUTO covey_future *again = covey_weights_catalog(rig.ctx, rig.hub, NULL, 0);
    assert_ok(covey_wait(again));
    cr_assert_str_eq(COVEY_REPLY(again, 0, Covey__Tensors, covey__tensors)->blocks[2]->name,
                     "other");
}

Test(layouts, one_block_goes_to_several_places_and_several_blocks_share_a_name)
{
    const char *const backends[] = {NULL, "tcp"};
    trainer source = start_trainer(0, 1);
    covey_layout band = {COVEY_U32, 2, {24, 256}, {0}};
    covey_weights *generators[2];
    for (size_t i = 0; i < 2; i++)
        generators[i] = subscriber_with(
            set_from(
                BLOCKS({.name = "up", .layout = band, .whole = {ROWS, 256}, .start = {8}},
                       {.name = "up", .layout = band, .whole = {ROWS, 256}, .start = {8}},
                       {.name = "up", .layout = band, .whole = {ROWS, 256}, .start = {20}},
                       {.name = "up", .layout = {COVEY_U32, 2, {0, 256}}, .whole = {ROWS, 256}})),
            (covey_subscriber_options){.backend = backends[i]});
    matrices_fill(source.tensors, 1);
    sync_all(source.weights, 1, generators, 2);
    const uint32_t *up = covey_tensors_block(source.tensors, 0)->data;
    for (size_t i = 0; i < 6; i++) {
        const covey_block *block =
            covey_tensors_block(covey_weights_current(generators[i / 3], NULL), i % 3);
        cr_assert(memcmp(block->data, up + block->start[0] * 256, (size_t)24 * 1024) == 0);
    }
}

Test(layouts, a_mismatch_lists_every_name_with_the_nearest_that_there_is)
{
    covey_weights *source =
        publisher_of(set_from(BLOCKS({.name = "_orig_mod.layers.0.up", .layout = four},
                                     {.name = "_orig_mod.layers.1.up", .layout = four},
                                     {.name = "norm.gamma", .layout = four},
                                     {.name = "bias", .layout = {COVEY_U32, 1, {5}}},
                                     {.name = "fine", .layout = four})),
                     0, 1);
    assert_ok(covey_finish(covey_weights_publish(source, 1, SYNC(.keep = true))));
    covey_weights *generator = subscriber_of(
        set_from(BLOCKS({.name = "layers.0.up", .layout = four},
                        {.name = "layers.1.up", .layout = four}, {.name = "fine", .layout = four},
                        {.name = "norm.weight", .layout = four}, {.name = "bias", .layout = four})),
        NULL, NULL, 0, 0);
    assert_fails(covey_finish(covey_weights_update(generator, 0, NULL)), COVEY_NOT_FOUND,
                 "4 tensors do not match");
    assert_contains(covey_error(),
                    "\"layers.0.up\" at the publishers (nearest: \"_orig_mod.layers.0.up\")");
    assert_contains(covey_error(), "(nearest: \"_orig_mod.layers.1.up\")");
    assert_contains(covey_error(), "(nearest: \"norm.gamma\")");
    assert_contains(covey_error(), "\"bias\" has the whole shape [4] here, but [5]");
}

Test(layouts, a_list_too_long_for_an_error_says_how_many_more_there_are)
{
    static covey_block blocks[2][100];
    for (int i = 0; i < 200; i++)
        blocks[i % 2][i / 2] = (covey_block){
            .name = test_format("%slayers.%d.up", i % 2 ? "" : "model.", i / 2), .layout = four};
    assert_ok(covey_finish(covey_weights_publish(publisher_of(set_from(blocks[0], 100), 0, 1), 1,
                                                 SYNC(.keep = true))));
    covey_weights *generator = subscriber_of(set_from(blocks[1], 100), NULL, NULL, 0, 0);
    assert_fails(covey_finish(covey_weights_update(generator, 0, NULL)), COVEY_NOT_FOUND,
                 "100 tensors do not match");
    assert_contains(covey_error(),
                    "\"layers.17.up\" at the publishers (nearest: \"model.layers.17.up\")");
    assert_contains(covey_error(), " more, which the log lists");
}

Test(layouts, a_publisher_learns_which_tensors_nobody_took_and_what_it_sent)
{
    covey_weights *source = publisher_of(
        set_from(BLOCKS({.name = "a", .layout = four}, {.name = "value_head", .layout = four},
                        {.name = "b", .layout = four})),
        0, 1);
    covey_weights *generators[] = {
        subscriber_of(set_from(BLOCKS({.name = "a", .layout = four})), NULL, NULL, 0, 0),
        subscriber_with(set_from(BLOCKS({.name = "b", .layout = four})),
                        (covey_subscriber_options){.backend = "tcp"})};
    size_t untaken[3];
    cr_assert_eq(covey_weights_untaken(source, untaken, 3), 0);
    sync_all(source, 1, generators, 2);
    cr_assert(covey_weights_untaken(source, untaken, 3) == 1 && untaken[0] == 1);
    cr_assert(last(source).bytes == 32 && last(source).time > 0);
    cr_assert_str_eq(last(source).backend, "tcp");
    close_end(generators[0]);
    sync_all(source, 2, generators + 1, 1);
    cr_assert_eq(covey_weights_untaken(source, NULL, 0), 2);
}

Test(layouts, verify_names_each_tensor_that_differs_and_needs_no_publisher)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generator = start_generator(false, NULL, 0, 1);
    matrices_fill(source.tensors, 1);
    sync_all(source.weights, 1, &generator, 1);
    close_end(source.weights);
    assert_ok(covey_finish(covey_stop(rig.ctx, rig.hub)));
    assert_ok(covey_finish(covey_weights_verify(generator, NULL)));
    matrices_fill(covey_weights_current(generator, NULL), 2);
    assert_fails(covey_finish(covey_weights_verify(generator, NULL)), COVEY_CORRUPT,
                 "2 tensors differ from version 1");
    assert_contains(covey_error(), "\"up\"");
    assert_contains(covey_error(), "\"down\"");
}

Test(layouts, forty_alike_cost_the_publisher_one_copy)
{
    trainer source = start_trainer(0, 1);
    covey_weights *generators[40];
    for (size_t i = 0; i < 40; i++)
        generators[i] = start_relay(i % 2);
    for (uint64_t version = 1; version <= 3; version++) {
        covey_future *updates[40];
        for (size_t i = 0; i < 40; i++)
            updates[i] = covey_weights_update(generators[i], version, NULL);
        assert_ok(covey_finish(publish(source, version, SYNC(.subscribers = 40))));
        finish_all(updates, 40);
        for (size_t i = 0; i < 40; i++)
            cr_assert_eq(served(generators[i]), version);
        cr_assert_eq(last(source.weights).bytes, covey_tensors_bytes(source.tensors));
    }
}
