#include "tests/tensors/sweep_case.h"

#include "rdma/gpu/cast_element.h"

#include <covey/cuda.h>
#include <stdlib.h>

#define GUARD_BYTES 64

covey_device tested_device;

const covey_dtype castable_dtypes[CASTABLE_COUNT] = {
    COVEY_BF16,    COVEY_F32,     COVEY_F16,         COVEY_F64,        COVEY_F8_E4M3,
    COVEY_F8_E5M2, COVEY_F8_E8M0, COVEY_F8_E4M3FNUZ, COVEY_F8_E5M2FNUZ};

void device_choose(void)
{
    const char *memory = getenv("TEST_MEMORY");
    int32_t count;
    tested_device = memory && strcmp(memory, "gpu") == 0 ? COVEY_GPU(0) : COVEY_HOST;
    if (tested_device != COVEY_HOST && covey_cuda_device_count(&count) != COVEY_OK)
        cr_skip_test("%s", covey_error());
}

held_block held_make(test_random *random, covey_device device, covey_block block, size_t offset)
{
    uint64_t extent;
    block.name = "w";
    assert_ok(block_check(&block, &extent));
    held_block held = {block, device, .bytes = offset + extent + GUARD_BYTES, .offset = offset};
    if (device == COVEY_HOST)
        held.memory = malloc(held.bytes);
    else
        assert_ok(covey_cuda_alloc(device, held.bytes, (void **)&held.memory));
    held.block.data = held.memory + offset;
    held.expected = malloc(held.bytes);
    random_fill(random, held.expected, held.bytes);
    held_store(&held);
    return held;
}

held_block held_flat(test_random *random, covey_device device, covey_dtype dtype, size_t count)
{
    return held_make(random, device, (covey_block){.layout = {dtype, 1, {(int64_t)count}}}, 0);
}

static int64_t pick(test_random *random, int64_t bound)
{
    return (int64_t)random_below(random, (uint64_t)bound);
}

/* Half of the boxes have aligned rows, since those take other paths. */
covey_block tensor_random(test_random *random, box *area)
{
    uint32_t dims = (uint32_t)pick(random, pick(random, 4) ? 4 : COVEY_MAX_DIMS + 1);
    covey_block tensor = {.layout.dims = dims};
    int64_t room = 1 + pick(random, 60000), unit = pick(random, 2) ? 16 : 1;
    *area = (box){0};
    for (uint32_t i = dims; i-- > 0; unit = 1) {
        int64_t most = dims > 4 ? 3 : i && pick(random, 2) ? 40 : room;
        area->shape[i] = unit * (1 + pick(random, 1 + (most < room ? most : room) / unit));
        room /= area->shape[i];
        area->start[i] = pick(random, 2) ? 0 : unit * pick(random, 3);
        tensor.whole[i] = area->start[i] + area->shape[i] + unit * pick(random, 2);
    }
    return tensor;
}

held_block held_around(test_random *random, covey_device device, covey_block tensor,
                       const box *area, bool is_source)
{
    uint32_t dims = tensor.layout.dims, order[COVEY_MAX_DIMS];
    bool plain = pick(random, 3);
    for (uint32_t i = 0; i < dims; i++) {
        bool tight = pick(random, 2);
        tensor.start[i] = tight ? area->start[i] : 0;
        tensor.layout.shape[i] = tight ? area->shape[i] : tensor.whole[i];
        uint32_t other = plain ? i : (uint32_t)pick(random, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    int64_t stride = 1 + !pick(random, 4);
    for (uint32_t i = dims; !plain && i-- > 0;) {
        tensor.layout.strides[order[i]] = is_source && i && !pick(random, 5) ? 0 : stride;
        stride = stride * tensor.layout.shape[order[i]] + !pick(random, 4);
    }
    return held_make(random, device, tensor, pick(random, 4) ? 16 : (size_t)pick(random, 16));
}

uint8_t *held_element(const held_block *held, const box *area, uint64_t index, uint64_t *number)
{
    const covey_block *block = &held->block;
    placement place = block_placement(block, 0);
    uint64_t elements = 0, in_whole = 0, whole_stride = 1;
    for (uint32_t i = block->layout.dims; i-- > 0; index /= (uint64_t)area->shape[i]) {
        int64_t coordinate = area->start[i] + (int64_t)(index % (uint64_t)area->shape[i]);
        elements += (uint64_t)((coordinate - block->start[i]) * place.strides[i]);
        in_whole += (uint64_t)coordinate * whole_stride;
        whole_stride *= (uint64_t)block->whole[i];
    }
    if (number)
        *number = in_whole;
    return held->expected + held->offset + elements * covey_dtype_bits(block->layout.dtype) / 8;
}

void held_store(const held_block *held)
{
    assert_ok(covey_cuda_copy(held->memory, held->expected, held->bytes));
}

void held_check(const held_block *held)
{
    uint8_t *found = malloc(held->bytes);
    assert_ok(covey_cuda_copy(found, held->memory, held->bytes));
    for (size_t i = 0; i < held->bytes; i++)
        if (found[i] != held->expected[i])
            cr_assert_fail("byte %zu of %zu, of %s, is %#x and not %#x", i, held->bytes,
                           covey_dtype_name(held->block.layout.dtype), found[i], held->expected[i]);
    free(found);
}

void held_free(held_block *held)
{
    if (held->device == COVEY_HOST)
        free(held->memory);
    else
        assert_ok(covey_cuda_free(held->memory));
    free(held->expected);
}

sweep_item item_between(const held_block *from, const held_block *to)
{
    return (sweep_item){.from = &from->block,
                        .to = to ? &to->block : NULL,
                        .dtype = (to ? to : from)->block.layout.dtype,
                        .device = from->device,
                        .area = block_box(&from->block)};
}

uint64_t item_imitate(const sweep_item *item, const held_block *from, const held_block *to)
{
    covey_dtype from_dtype = from->block.layout.dtype;
    size_t from_size = covey_dtype_bits(from_dtype) / 8, size = covey_dtype_bits(item->dtype) / 8;
    uint64_t digest = 0, count = box_elements(&item->area, from->block.layout.dims);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t bits = 0, number;
        memcpy(&bits, held_element(from, &item->area, i, &number), from_size);
        if (from_dtype != item->dtype)
            bits = cast_element(from_dtype, item->dtype, bits);
        if (to)
            memcpy(held_element(to, &item->area, i, NULL), &bits, size);
        for (size_t byte = 0; byte < size; byte++)
            digest += digest_term(bits >> 8 * byte & 0xff, number * size + byte);
    }
    return digest;
}

sweep *sweep_of(const sweep_item *items, size_t count)
{
    sweep *pass;
    assert_ok(sweep_create(&pass));
    for (size_t i = 0; i < count; i++)
        assert_ok(sweep_add(pass, &items[i]));
    assert_ok(sweep_run(pass, false));
    return pass;
}
