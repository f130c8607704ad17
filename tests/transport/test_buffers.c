/* Layouts, handles, views, tensors and pins: what needs no second process. */
#include "tests/transport/rig.h"

#include <dlpack/dlpack.h>
#include <semaphore.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

static void alone_start(void)
{
    here = side_open(false);
}

TestSuite(buffers, .init = alone_start, .fini = pair_finish);

static uint64_t bytes_of(covey_layout layout)
{
    uint64_t bytes;
    assert_ok(covey_layout_bytes(&layout, &bytes));
    return bytes;
}

Test(layout, measures_dense_strided_and_packed_tensors)
{
    cr_assert_eq(bytes_of((covey_layout){.dtype = COVEY_F64}), 8);
    cr_assert_eq(bytes_of((covey_layout){COVEY_BF16, 2, {3, 5}, {0}}), 30);
    cr_assert_eq(bytes_of((covey_layout){COVEY_F32, 2, {3, 5}, {10, 1}}), 100);
    cr_assert_eq(bytes_of((covey_layout){COVEY_F4, 1, {6}, {0}}), 3);
    cr_assert_eq(bytes_of((covey_layout){COVEY_U8, 2, {INT64_MAX, 0}, {0}}), 0);
    uint64_t bytes;
    assert_fails(covey_layout_bytes(&(covey_layout){COVEY_F4, 1, {3}, {0}}, &bytes), COVEY_INVALID,
                 "whole bytes");
    assert_status(covey_layout_bytes(&(covey_layout){COVEY_U8, 2, {INT64_MAX, 4}, {0}}, &bytes),
                  COVEY_LIMIT);
    assert_status(covey_layout_bytes(&(covey_layout){COVEY_U8, 1, {2}, {-1}}, &bytes),
                  COVEY_INVALID);
    assert_status(covey_layout_bytes(&(covey_layout){.dtype = 99}, &bytes), COVEY_INVALID);
    cr_assert_str_eq(covey_dtype_name(COVEY_F8_E4M3), "F8_E4M3");
}

Test(buffers, a_handle_survives_as_bytes_and_damage_is_refused)
{
    covey_layout layout = {COVEY_I16, 2, {3, 4}, {8, 2}};
    covey_buffer *buffer;
    assert_ok(covey_buffer_alloc(
        here.transport, 64,
        COVEY_OPTIONS(covey_buffer_options, .layout = &layout, .access = COVEY_READ), &buffer));
    const covey_handle *handle = covey_buffer_handle(buffer);
    covey_handle copy;
    uint8_t bytes[COVEY_HANDLE_BYTES];
    size_t length;
    assert_ok(covey_handle_to_bytes(handle, bytes, &length));
    assert_ok(covey_handle_from_bytes(bytes, length, &copy));
    cr_assert(copy.owner == handle->owner && copy.id == handle->id && copy.port == handle->port &&
              copy.generation == handle->generation && copy.access == COVEY_READ &&
              copy.bytes == 64);
    cr_assert(memcmp(&copy.layout, &layout, sizeof layout) == 0);
    assert_status(covey_handle_from_bytes(bytes, length - 1, &copy), COVEY_CORRUPT);
    assert_status(covey_handle_from_bytes(bytes, 0, &copy), COVEY_CORRUPT);

    memset(&copy, 0xff, sizeof copy);
    copy.layout.dims = COVEY_MAX_DIMS;
    uint8_t roomy[2 * COVEY_HANDLE_BYTES];
    assert_ok(covey_handle_to_bytes(&copy, roomy, &length));
    cr_assert_leq(length, COVEY_HANDLE_BYTES);
}

Test(buffers, views_are_sliced_within_bounds)
{
    covey_view whole = covey_buffer_view(side_buffer(&here, 100, 0, 0)), part, inner;
    whole.access = COVEY_READ;
    assert_ok(covey_view_slice(whole, 10, 50, &part));
    assert_ok(covey_view_slice(part, 40, 10, &inner));
    cr_assert(inner.offset == 50 && inner.bytes == 10 && inner.access == COVEY_READ);
    assert_status(covey_view_slice(part, 40, 11, &inner), COVEY_OUT_OF_BOUNDS);
    assert_status(covey_view_slice(part, UINT64_MAX, 2, &inner), COVEY_OUT_OF_BOUNDS);
}

Test(buffers, one_beyond_the_file_size_limit_is_refused_without_a_signal)
{
    struct rlimit before;
    covey_buffer *buffer;
    cr_assert_eq(getrlimit(RLIMIT_FSIZE, &before), 0);
    cr_assert_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, before.rlim_max}), 0);
    covey_status status = covey_buffer_alloc(here.transport, MIB + 1, NULL, &buffer);
    cr_assert_eq(setrlimit(RLIMIT_FSIZE, &before), 0);
    assert_fails(status, COVEY_NO_MEMORY, "ulimit -f");
}

Test(buffers, bad_memory_is_refused)
{
    covey_buffer *buffer;
    char *pages = mmap(NULL, 128 * KIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(pages + 64 * KIB, 64 * KIB);
    assert_fails(covey_buffer_register(here.transport, pages, 128 * KIB, NULL, &buffer),
                 COVEY_INVALID, "not all mapped");
    assert_status(covey_buffer_register(here.transport, NULL, 1, NULL, &buffer), COVEY_INVALID);
    assert_status(covey_buffer_alloc(here.transport, (uint64_t)1 << 60, NULL, &buffer),
                  COVEY_NO_MEMORY);
    assert_fails(covey_buffer_alloc(here.transport, 7,
                                    COVEY_OPTIONS(covey_buffer_options,
                                                  .layout = &(covey_layout){.dtype = COVEY_F64}),
                                    &buffer),
                 COVEY_OUT_OF_BOUNDS, "needs 8");
}

static _Atomic int deleted;

static void on_delete(DLManagedTensor *tensor)
{
    (void)tensor;
    deleted++;
}

static DLManagedTensor tensor_of(void *data, DLDataType dtype, int64_t *shape, int64_t *strides)
{
    return (DLManagedTensor){{data, {kDLCPU, 0}, 2, dtype, shape, strides, 0}, NULL, on_delete};
}

Test(buffers, a_tensor_is_registered_once_and_deleted_once)
{
    static float values[6][8];
    DLManagedTensor whole =
        tensor_of(values, (DLDataType){kDLFloat, 32, 1}, (int64_t[]){6, 8}, (int64_t[]){8, 1});
    DLManagedTensor columns =
        tensor_of(values, (DLDataType){kDLFloat, 32, 1}, (int64_t[]){6, 2}, (int64_t[]){8, 1});
    columns.dl_tensor.byte_offset = 12;
    covey_buffer *first, *second;
    assert_ok(covey_tensor_register(here.transport, &whole, NULL, &first));
    assert_fails(covey_tensor_register(here.transport, &whole, NULL, &second), COVEY_INVALID,
                 "already");
    assert_ok(covey_tensor_register(here.transport, &columns, NULL, &second));
    const covey_handle *dense = covey_buffer_handle(first), *strided = covey_buffer_handle(second);
    cr_assert(dense->bytes == sizeof values && dense->layout.dtype == COVEY_F32 &&
              !dense->layout.strides[0]);
    cr_assert(strided->bytes == 42 * sizeof(float) && strided->layout.strides[0] == 8);
    cr_assert_eq(covey_buffer_data(second), &values[0][3]);
    assert_ok(covey_finish(covey_tensor_deregister(here.transport, &whole, 0)));
    cr_assert_eq(deleted, 1);
    assert_status(covey_finish(covey_tensor_deregister(here.transport, &whole, 0)),
                  COVEY_NOT_FOUND);
    assert_ok(covey_finish(
        covey_write(covey_buffer_view(side_buffer(&here, 8, 0, 1)), strided, 0, NULL)));
    cr_assert(buffer_holds(second, 0, 8, 1, 0));
    assert_ok(covey_finish(covey_buffer_drop(second, 0)));
    assert_status(covey_finish(covey_tensor_deregister(here.transport, &columns, 0)),
                  COVEY_NOT_FOUND);
    cr_assert_eq(deleted, 2);
}

Test(buffers, tensors_of_newer_types_are_known_and_strange_ones_refused)
{
    static char bytes[64];
    const struct {
        DLDataType type;
        covey_dtype dtype;
        uint64_t bytes;
    } known[] = {{{6, 8, 1}, COVEY_BOOL, 8},
                 {{10, 8, 1}, COVEY_F8_E4M3, 8},
                 {{kDLBfloat, 16, 1}, COVEY_BF16, 16},
                 {{17, 4, 2}, COVEY_F4, 8}};
    int64_t shape[] = {2, 4};
    covey_buffer *buffer;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        DLManagedTensor tensor = tensor_of(bytes, known[i].type, shape, NULL);
        assert_ok(covey_tensor_register(here.transport, &tensor, NULL, &buffer));
        cr_assert(covey_buffer_handle(buffer)->layout.dtype == known[i].dtype &&
                  covey_buffer_handle(buffer)->bytes == known[i].bytes);
        assert_ok(covey_finish(covey_buffer_drop(buffer, 0)));
    }
    DLManagedTensor strange = tensor_of(bytes, (DLDataType){kDLComplex, 128, 1}, shape, NULL);
    assert_fails(covey_tensor_register(here.transport, &strange, NULL, &buffer), COVEY_INVALID,
                 "no dtype");
    strange = tensor_of(bytes, (DLDataType){kDLInt, 8, 1}, shape, (int64_t[]){0, 0});
    assert_fails(covey_tensor_register(here.transport, &strange, NULL, &buffer), COVEY_INVALID,
                 "contiguous");
    strange.dl_tensor.strides[1] = -1;
    assert_fails(covey_tensor_register(here.transport, &strange, NULL, &buffer), COVEY_INVALID,
                 "negative");
    strange.dl_tensor.device.device_type = kDLROCM;
    assert_status(covey_tensor_register(here.transport, &strange, NULL, &buffer),
                  COVEY_UNAVAILABLE);
    cr_assert_eq(deleted, 4);
}

static void on_invalidate(void *invalidated)
{
    sem_post(invalidated);
}

Test(buffers, a_pin_holds_off_a_drop_until_it_is_let_go)
{
    covey_buffer *local = side_buffer(&here, 8, 0, 0), *owned = side_buffer(&here, KIB, 0, 0);
    sem_t invalidated;
    sem_init(&invalidated, 0, 0);
    remote_pin *pin;
    assert_status(remote_pin_create(local, covey_buffer_handle(owned), COVEY_WRITE,
                                    COVEY_OPTIONS(covey_transfer_options, .backend = "tcp"),
                                    on_invalidate, &invalidated, &pin),
                  COVEY_UNAVAILABLE);
    assert_ok(remote_pin_create(local, covey_buffer_handle(owned), COVEY_WRITE, NULL, on_invalidate,
                                &invalidated, &pin));
    pattern_make(remote_pin_address(pin), KIB, 4, 0);
    cr_assert(buffer_holds(owned, 0, KIB, 4, 0));
    covey_future *drop = covey_buffer_drop(owned, COVEY_FOREVER);
    sem_wait(&invalidated);
    assert_status(covey_wait_for(drop, 0), COVEY_PENDING);
    remote_unpin(pin);
    assert_ok(covey_finish(drop));
}

Test(buffers, a_pin_maps_no_more_than_its_handle_allows)
{
    covey_buffer *local = side_buffer(&here, 8, 0, 0), *owned;
    assert_ok(covey_buffer_alloc(here.transport, KIB,
                                 COVEY_OPTIONS(covey_buffer_options, .grants_only = true), &owned));
    remote_pin *pin;
    assert_fails(
        remote_pin_create(local, covey_buffer_handle(owned), COVEY_WRITE, NULL, NULL, NULL, &pin),
        COVEY_DENIED, "only through grants");
    covey_grant *half, *all;
    covey_peer self = covey_transport_id(here.transport);
    assert_ok(covey_grant_create(owned, self, &(covey_span){0, KIB / 2}, 1, 0, &half));
    assert_ok(covey_grant_create(owned, self, &(covey_span){0, KIB}, 1, 0, &all));
    assert_fails(
        remote_pin_create(local, covey_grant_handle(half), COVEY_WRITE, NULL, NULL, NULL, &pin),
        COVEY_UNAVAILABLE, "part of a buffer");
    covey_handle larger = *covey_grant_handle(all);
    larger.bytes++;
    assert_status(remote_pin_create(local, &larger, COVEY_WRITE, NULL, NULL, NULL, &pin),
                  COVEY_OUT_OF_BOUNDS);
    assert_ok(
        remote_pin_create(local, covey_grant_handle(all), COVEY_WRITE, NULL, NULL, NULL, &pin));
    pattern_make(remote_pin_address(pin), KIB, 4, 0);
    cr_assert(buffer_holds(owned, 0, KIB, 4, 0));
    remote_unpin(pin);
}
