#include "tests/weights/rig.h"

#include <stdio.h>
#include <sys/stat.h>

#define COLUMNS 256

struct rig rig;

const char *make_secret(void)
{
    return test_secret_file("what the services of one test share, and nobody else needs");
}

static void start_runtime(void)
{
    bool is_proc;
    assert_ok(covey_runtime_create(NULL, &rig.runtime));
    assert_ok(covey_runtime_join(
        rig.runtime, COVEY_OPTIONS(covey_join_options, .secret_file = rig.address.secret_file),
        &is_proc));
    rig.ctx = covey_runtime_root(rig.runtime);
    assert_ok(covey_transport_of(rig.ctx, &rig.transport));
}

void rig_start(void)
{
    uint16_t port;
    (void)snprintf(rig.address.secret_file, sizeof rig.address.secret_file, "%s", make_secret());
    start_runtime();
    assert_ok(covey_weights_hub_spawn(rig.ctx, &rig.hub));
    assert_ok(covey_publish(rig.ctx, "weights", rig.hub));
    assert_ok(covey_listen(rig.ctx, "127.0.0.1:0", &port));
    (void)snprintf(rig.address.address, sizeof rig.address.address, "127.0.0.1:%u", port);
}

/* Takes the future. */
static covey_ref ref_of(covey_future *future)
{
    assert_ok(covey_wait(future));
    covey_ref ref = covey_ref_from_message(COVEY_REPLY(future, 0, Covey__Ref, covey__ref));
    covey_future_release(future);
    return ref;
}

void rig_join(const rig_address *address)
{
    rig.address = *address;
    start_runtime();
    covey_ref service = ref_of(covey_connect(rig.ctx, address->address, PATIENCE));
    rig.hub = ref_of(covey_lookup(rig.ctx, service, "weights", PATIENCE));
}

void rig_stop(void)
{
    covey_runtime_destroy(rig.runtime);
}

covey_tensors *matrices(int64_t rows, uint32_t dimension, size_t rank, size_t ranks)
{
    covey_block blocks[] = {{.name = "up", .layout = {COVEY_U32, 2, {rows, COLUMNS}}},
                            {.name = "down", .layout = {COVEY_U32, 2, {rows, COLUMNS}}}};
    for (size_t i = 0; i < 2; i++)
        assert_ok(covey_block_shard(&blocks[i], dimension, rank, ranks));
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(rig.transport, blocks, 2, NULL, &tensors));
    return tensors;
}

/* Writes the version, or else compares with it. */
static bool visit(const covey_tensors *tensors, uint64_t version, bool fill)
{
    uint32_t different = 0;
    for (size_t i = 0; i < covey_tensors_count(tensors); i++) {
        const covey_block *block = covey_tensors_block(tensors, i);
        uint32_t *next = block->data, columns = (uint32_t)block->layout.shape[1];
        for (int64_t row = 0; row < block->layout.shape[0]; row++, next += columns) {
            uint32_t first = (uint32_t)((2 * version + i) * 0x9e3779b1) +
                             (uint32_t)((block->start[0] + row) * COLUMNS + block->start[1]);
            for (uint32_t column = 0; column < columns && fill; column++)
                next[column] = first + column;
            for (uint32_t column = 0; column < columns && !fill; column++)
                different |= next[column] ^ (first + column);
        }
    }
    return !different;
}

void matrices_fill(covey_tensors *tensors, uint64_t version)
{
    (void)visit(tensors, version, true);
}

bool matrices_hold(const covey_tensors *tensors, uint64_t version)
{
    return visit(tensors, version, false);
}
