/* Files that releases have saved. They are never made again, and must open whole for good. */
#include "tests/tensors/fixture.h"

#define DTYPES (COVEY_F4 + 1)

TENSOR_SUITE(stored);

/* Saved by 0.1.0: a 2 x 4 tensor of each dtype, which takes as many bytes as the dtype has bits. */
Test(stored, a_file_of_every_dtype_loads_with_its_values_and_hash)
{
    covey_tensors *tensors;
    assert_ok(covey_tensors_load(transport, STORED "/every-dtype.safetensors", NULL, &tensors));
    cr_assert_eq(covey_tensors_count(tensors), DTYPES);
    for (covey_dtype dtype = 0; dtype < DTYPES; dtype++) {
        size_t index;
        assert_ok(covey_tensors_find(tensors, covey_dtype_name(dtype), &index));
        const covey_layout *layout = &covey_tensors_block(tensors, index)->layout;
        cr_assert(layout->dtype == dtype && layout->dims == 2);
        cr_assert(layout->shape[0] == 2 && layout->shape[1] == 4);
        uint8_t values[64];
        assert_ok(covey_tensors_get(tensors, index, values, covey_dtype_bits(dtype)));
        for (uint32_t i = 0; i < covey_dtype_bits(dtype); i++)
            cr_assert_eq(values[i], (uint8_t)(dtype == COVEY_BOOL ? i % 2 : dtype * 8 + i));
    }
    const char *const *metadata = covey_tensors_metadata(tensors);
    cr_assert(!strcmp(metadata[0], "key") && !strcmp(metadata[1], "value") && !metadata[2]);
    cr_assert_eq(hash_of(tensors), 0x2c2342ca5e6cf0e0);
    covey_tensors_release(tensors);
}

/*
 * Saved by 0.2.0, with covey_tensors_save_shard() in `step` and covey_tensors_save() in `plain`.
 * Each of two ranks has all of "norm", and every other column of "w", whose elements count up from
 * 0.
 */
Test(stored, shards_of_version_1_load_as_one_checkpoint)
{
    static const char *const directories[] = {STORED "/shards-1/step", STORED "/shards-1/plain"};
    for (size_t i = 0; i < sizeof directories / sizeof *directories; i++) {
        covey_tensors *tensors;
        assert_ok(covey_tensors_load(transport, directories[i], NULL, &tensors));
        cr_assert_eq(covey_tensors_count(tensors), 2);
        const covey_block *norm = covey_tensors_block(tensors, 0),
                          *w = covey_tensors_block(tensors, 1);
        cr_assert(!strcmp(norm->name, "norm") && *(float *)norm->data == 1.5F);
        cr_assert(!strcmp(w->name, "w") && w->layout.shape[0] == 2 && w->layout.shape[1] == 4);
        cr_assert_arr_eq(w->data, ((int16_t[]){0, 1, 2, 3, 4, 5, 6, 7}), 8 * sizeof(int16_t));
        const char *const *metadata = covey_tensors_metadata(tensors);
        cr_assert(!strcmp(metadata[0], "format") && !metadata[2]);
        covey_tensors_release(tensors);
    }
}
