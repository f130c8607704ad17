#include "tests/tensors/model.h"

#include <stdlib.h>
#include <string.h>

#define CANARY 0xc5
#define PART_BLOCKS 256

static size_t width_of(const covey_block *block)
{
    return covey_dtype_bits(block->layout.dtype) / 8;
}

model model_create(test_random *random, bool large)
{
    static const char *const names[MODEL_TENSORS] = {"a", "layers.0.weight", "layers.1.weight",
                                                     "",  "größe/重み",      "z"};
    static const covey_dtype dtypes[] = {COVEY_U8, COVEY_BF16, COVEY_F32, COVEY_I64};
    model whole = {.count = 1 + random_below(random, MODEL_TENSORS)};
    for (size_t i = 0; i < whole.count; i++) {
        covey_block *block = &whole.tensors[i];
        block->name = names[i];
        block->layout.dtype = dtypes[random_below(random, 4)];
        block->layout.dims = (uint32_t)random_below(random, random_below(random, 8) ? 5 : 9);
        for (uint32_t d = 0; d < block->layout.dims; d++)
            block->layout.shape[d] =
                (int64_t)random_below(random, block->layout.dims > 4 ? 3 : 12) +
                (random_below(random, 16) != 0);
        if (large && i == 0)
            block->layout = (covey_layout){
                COVEY_I64, 3, {1, 900 + (int64_t)random_below(random, 200), 701}, {0}};
        memcpy(block->whole, block->layout.shape, sizeof block->whole);
        uint64_t bytes;
        assert_ok(covey_layout_bytes(&block->layout, &bytes));
        assert_true(whole.values[i] = malloc(bytes + 1));
        random_fill(random, whole.values[i], bytes);
    }
    return whole;
}

void model_free(model *whole)
{
    for (size_t i = 0; i < whole->count; i++)
        free(whole->values[i]);
}

typedef struct {
    covey_block blocks[PART_BLOCKS];
    size_t count;
} block_list;

static bool overlap(const covey_block *first, const covey_block *second)
{
    for (uint32_t d = 0; d < first->layout.dims; d++)
        if (first->start[d] >= second->start[d] + second->layout.shape[d] ||
            second->start[d] >= first->start[d] + first->layout.shape[d])
            return false;
    return true;
}

static void give(block_list *list, const covey_block *block)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->blocks[i].name == block->name && overlap(&list->blocks[i], block))
            return;
    assert_true(list->count < PART_BLOCKS);
    list->blocks[list->count++] = *block;
}

/* Cuts the block in two a few times over, and gives each piece to one or two ranks. */
static void deal(test_random *random, covey_block block, int cuts, block_list *lists, size_t ranks)
{
    if (!cuts || !block.layout.dims) {
        for (uint64_t copies = 1 + random_below(random, 2); copies; copies--)
            give(&lists[random_below(random, ranks)], &block);
        return;
    }
    uint64_t d = random_below(random, block.layout.dims);
    covey_block rest = block;
    block.layout.shape[d] = (int64_t)random_below(random, (uint64_t)block.layout.shape[d] + 1);
    rest.start[d] += block.layout.shape[d];
    rest.layout.shape[d] -= block.layout.shape[d];
    deal(random, block, cuts - 1, lists, ranks);
    deal(random, rest, (int)random_below(random, (uint64_t)cuts), lists, ranks);
}

/* Sets the strides, and returns the bytes that the block spans. */
static size_t arrange(test_random *random, covey_block *block)
{
    uint32_t order[COVEY_MAX_DIMS] = {0}, dims = block->layout.dims;
    bool plain = random_below(random, 2) || (dims == 3 && block->whole[1] > 100);
    for (uint32_t d = 0; d < dims; d++) {
        uint64_t other = plain ? d : random_below(random, d + 1);
        order[d] = order[other];
        order[other] = d;
    }
    int64_t stride = plain ? 1 : 1 + (random_below(random, 4) == 0);
    for (uint32_t d = dims; d-- > 0;) {
        block->layout.strides[order[d]] = stride;
        stride *= block->layout.shape[order[d]] + (random_below(random, 3) == 0);
        stride += !stride;
    }
    return (size_t)stride * width_of(block);
}

static model_part make_part(covey_transport *transport, test_random *random, block_list *list)
{
    model_part part = {0};
    size_t offsets[PART_BLOCKS];
    for (size_t i = 0; i < list->count; i++) {
        offsets[i] = part.bytes + random_below(random, 9);
        part.bytes = offsets[i] + arrange(random, &list->blocks[i]);
    }
    assert_true(part.memory = malloc(part.bytes + 1));
    memset(part.memory, CANARY, part.bytes);
    for (size_t i = 0; i < list->count; i++)
        list->blocks[i].data = part.memory + offsets[i];
    assert_ok(covey_tensors_create(transport, list->blocks, list->count, NULL, &part.tensors));
    return part;
}

void model_cut(covey_transport *transport, test_random *random, const model *whole, size_t ranks,
               model_part *parts)
{
    block_list *lists = calloc(ranks + 1, sizeof *lists);
    assert_true(lists);
    for (size_t i = 0; i < whole->count; i++) {
        deal(random, whole->tensors[i], (int)random_below(random, 5), lists, ranks);
        if (random_below(random, 3) == 0) /* a second cut, whose pieces straddle the first's */
            deal(random, whole->tensors[i], 2, lists, ranks);
    }
    for (size_t rank = 0; rank < ranks; rank++)
        parts[rank] = make_part(transport, random, &lists[rank]);
    free(lists);
}

/* Copies the block's elements from the whole tensor, into the same places in `memory`. */
static void slice(const model *whole, const model_part *part, const covey_block *block,
                  unsigned char *memory)
{
    size_t tensor = 0, width = width_of(block);
    while (strcmp(whole->tensors[tensor].name, block->name) != 0)
        tensor++;
    int64_t at[COVEY_MAX_DIMS] = {0};
    for (bool more = block->data; more;) {
        int64_t global = 0, local = 0;
        for (uint32_t d = 0; d < block->layout.dims; d++) {
            global = global * block->whole[d] + block->start[d] + at[d];
            local += at[d] * block->layout.strides[d];
        }
        memcpy(memory + ((unsigned char *)block->data - part->memory) + (size_t)local * width,
               whole->values[tensor] + (size_t)global * width, width);
        more = false;
        for (uint32_t d = block->layout.dims; !more && d-- > 0;)
            if (!(more = ++at[d] < block->layout.shape[d]))
                at[d] = 0;
    }
}

void part_fill(const model *whole, model_part *part)
{
    for (size_t i = 0; i < covey_tensors_count(part->tensors); i++)
        slice(whole, part, covey_tensors_block(part->tensors, i), part->memory);
}

void part_check(const model *whole, const model_part *part)
{
    unsigned char *expected = malloc(part->bytes + 1);
    assert_true(expected);
    memset(expected, CANARY, part->bytes);
    for (size_t i = 0; i < covey_tensors_count(part->tensors); i++)
        slice(whole, part, covey_tensors_block(part->tensors, i), expected);
    assert_true(memcmp(expected, part->memory, part->bytes) == 0);
    free(expected);
}

void part_free(model_part *part)
{
    assert_ok(covey_finish(covey_tensors_drop(part->tensors, 0)));
    free(part->memory);
}
