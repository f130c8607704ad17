#include "tests/weights/ends.h"

static covey_weights *ends[64];
static size_t end_count;

void close_end(covey_weights *end)
{
    for (size_t i = 0; i < end_count; i++)
        ends[i] = ends[i] == end ? NULL : ends[i];
    assert_ok(covey_finish(covey_weights_close(end)));
}

void close_ends(void)
{
    while (end_count)
        assert_ok(covey_finish(covey_weights_close(ends[--end_count])));
}

void ends_stop(void)
{
    close_ends();
    rig_stop();
}

covey_weights *publisher_with(covey_tensors *tensors, covey_publisher_options options)
{
    options.size = sizeof options;
    assert_ok(covey_weights_publisher(rig.ctx, rig.hub, tensors, &options, &ends[end_count]));
    covey_tensors_release(tensors);
    return ends[end_count++];
}

covey_weights *publisher_of(covey_tensors *tensors, size_t rank, size_t ranks)
{
    return publisher_with(tensors, (covey_publisher_options){.rank = rank, .ranks = ranks});
}

covey_tensors *set_from(const covey_block *blocks, size_t count)
{
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(rig.transport, blocks, count, NULL, &tensors));
    return tensors;
}

void sync_all(covey_weights *source, uint64_t version, covey_weights **generators, size_t count)
{
    covey_future *published = covey_weights_publish(source, version, SYNC(.subscribers = count));
    for (size_t i = 0; i < count; i++) {
        assert_ok(
            covey_finish(covey_weights_update(generators[i], version, SYNC(.timeout = PATIENCE))));
        assert_ok(covey_finish(covey_weights_verify(generators[i], NULL)));
    }
    assert_ok(covey_finish(published));
}

covey_weights *subscriber_with(covey_tensors *tensors, covey_subscriber_options options)
{
    options.size = sizeof options;
    assert_ok(covey_weights_subscriber(rig.ctx, rig.hub, tensors, &options, &ends[end_count]));
    covey_tensors_release(tensors);
    covey_tensors_release(options.spare);
    return ends[end_count++];
}

covey_weights *subscriber_of(covey_tensors *tensors, covey_tensors *spare, const char *group,
                             size_t rank, size_t ranks)
{
    return subscriber_with(
        tensors,
        (covey_subscriber_options){.spare = spare, .group = group, .rank = rank, .ranks = ranks});
}

covey_weights *start_relay(bool spare)
{
    return subscriber_with(matrices(ROWS, 1, 0, 1),
                           (covey_subscriber_options){
                               .spare = spare ? matrices(ROWS, 1, 0, 1) : NULL, .backend = "tcp"});
}

trainer start_trainer(size_t rank, size_t ranks)
{
    covey_tensors *rows = matrices(ROWS, 0, rank, ranks);
    return (trainer){rows, publisher_of(rows, rank, ranks)};
}

covey_future *publish(trainer self, uint64_t version, const covey_sync_options *options)
{
    matrices_fill(self.tensors, version);
    return covey_weights_publish(self.weights, version, options);
}

covey_weights *start_generator(bool spare, const char *group, size_t rank, size_t ranks)
{
    return subscriber_of(matrices(ROWS, 1, rank, ranks),
                         spare ? matrices(ROWS, 1, rank, ranks) : NULL, group, rank, ranks);
}

uint64_t served(covey_weights *generator)
{
    uint64_t version;
    const covey_tensors *current = covey_weights_current(generator, &version);
    cr_assert(current ? matrices_hold(current, version) : !version);
    return version;
}

uint64_t update(covey_weights *generator, uint64_t at_least)
{
    assert_ok(covey_finish(covey_weights_update(generator, at_least, SYNC(.timeout = PATIENCE))));
    return served(generator);
}

covey_weights_report last(covey_weights *end)
{
    covey_weights_report report = {.size = sizeof report};
    assert_ok(covey_weights_last(end, &report));
    return report;
}

void finish_all(covey_future **futures, size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_ok(covey_finish(futures[i]));
}
