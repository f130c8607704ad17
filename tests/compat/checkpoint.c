/* A safetensors file that a release saved, with a 2 x 4 tensor of each dtype. */
#include "tests/compat/stored.h"

#include <covey/tensors.h>
#include <unistd.h>

#define DTYPES (COVEY_F4 + 1)

static const char *const metadata[] = {"key", "value", NULL};

/* Eight elements take as many bytes as one takes bits. */
static uint32_t values_make(covey_dtype dtype, uint8_t values[64])
{
    for (int i = 0; i < 64; i++)
        values[i] = (uint8_t)(dtype == COVEY_BOOL ? i % 2 : dtype * 8 + i);
    return covey_dtype_bits(dtype);
}

static void checkpoint_record(covey_transport *transport, const char *path)
{
    covey_block blocks[DTYPES];
    for (covey_dtype dtype = 0; dtype < DTYPES; dtype++)
        blocks[dtype] = (covey_block){covey_dtype_name(dtype), .layout = {dtype, 2, {2, 4}}};
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(transport, blocks, DTYPES,
                                   COVEY_OPTIONS(covey_tensors_options, .metadata = metadata),
                                   &tensors));
    uint8_t values[64];
    for (covey_dtype dtype = 0; dtype < DTYPES; dtype++)
        assert_ok(covey_tensors_put(tensors, (size_t)dtype, values, values_make(dtype, values)));
    assert_ok(covey_tensors_save(tensors, path));
    assert_ok(covey_finish(covey_tensors_drop(tensors, 0)));
}

Test(checkpoint, loads_with_its_stored_values_and_hash)
{
    const char *path = RECORD "/every-dtype.safetensors";
    covey_transport *transport;
    assert_ok(covey_transport_create(NULL, &transport));
    if (is_recording() && access(path, F_OK) != 0)
        checkpoint_record(transport, path);

    covey_tensors *tensors;
    assert_ok(covey_tensors_load(transport, path, NULL, &tensors));
    cr_assert_eq(covey_tensors_count(tensors), DTYPES);
    for (covey_dtype dtype = 0; dtype < DTYPES; dtype++) {
        size_t index;
        assert_ok(covey_tensors_find(tensors, covey_dtype_name(dtype), &index));
        const covey_layout *layout = &covey_tensors_block(tensors, index)->layout;
        cr_assert(layout->dtype == dtype && layout->dims == 2);
        cr_assert(layout->shape[0] == 2 && layout->shape[1] == 4);
        uint8_t expected[64], values[64];
        uint32_t bytes = values_make(dtype, expected);
        assert_ok(covey_tensors_get(tensors, index, values, bytes));
        cr_assert_arr_eq(values, expected, bytes);
    }
    cr_assert_str_eq(covey_tensors_metadata(tensors)[0], metadata[0]);
    cr_assert_str_eq(covey_tensors_metadata(tensors)[1], metadata[1]);
    uint64_t hash;
    assert_ok(covey_tensors_hash(tensors, &hash));
    assert_stored("checkpoint-hash", &hash, sizeof hash);
    assert_ok(covey_finish(covey_tensors_drop(tensors, 0)));
    covey_transport_destroy(transport);
}
