#include "rdma/tensors/set.h"

#include "base/future.h"
#include "base/search.h"
#include "base/status.h"
#include "rdma/gpu/memory.h"
#include "rdma/memory/buffer.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_ALIGNMENT 256
#define SMALLEST_PAGE 4096

/* Counts the set and its buffers, which outlive it while a peer stalls. */
typedef struct release_count {
    _Atomic size_t holders;
    covey_release_fn *release;
    void *arg;
} release_count;

static void release_one(void *arg)
{
    release_count *count = arg;
    if (atomic_fetch_sub(&count->holders, 1) != 1)
        return;
    if (count->release)
        count->release(count->arg);
    free(count);
}

void *arena_array(arena *memory, size_t count, size_t size)
{
    size_t bytes = (count ? count : 1) * size;
    void *array = arena_alloc(memory, bytes);
    return array ? memset(array, 0, bytes) : NULL;
}

/* ---- Names ---- */

uint64_t name_hash(const char *name)
{
    size_t left = strlen(name);
    uint64_t hash = left + 1, word;
    for (; left >= sizeof word; left -= sizeof word, name += sizeof word) {
        memcpy(&word, name, sizeof word);
        hash = hash_mix(hash ^ word);
    }
    word = 0;
    memcpy(&word, name, left);
    return hash_mix(hash ^ word);
}

static int name_compare(const block_key *key, uint64_t hash, const char *name)
{
    if (key->name_hash != hash)
        return key->name_hash < hash ? -1 : 1;
    return strcmp(key->block->name, name);
}

static int key_compare(const void *first_key, const void *second_key)
{
    const block_key *first = first_key, *second = second_key;
    size_t bytes = first->block->layout.dims * sizeof(int64_t);
    int order = name_compare(first, second->name_hash, second->block->name);
    if (!order)
        order = memcmp(first->block->start, second->block->start, bytes);
    if (!order)
        order = memcmp(first->block->layout.shape, second->block->layout.shape, bytes);
    return order ? order : (first->block > second->block) - (first->block < second->block);
}

size_t tensors_position(const covey_tensors *tensors, const char *name)
{
    uint64_t hash = name_hash(name);
    size_t low = PARTITION_POINT(i, tensors->count, tensors->order[i].name_hash < hash);
    for (; low < tensors->count && tensors->order[low].name_hash == hash; low++)
        if (strcmp(tensors->order[low].block->name, name) == 0)
            return low;
    return tensors->count;
}

size_t tensors_name_end(const covey_tensors *tensors, size_t position)
{
    const block_key *key = &tensors->order[position];
    while (++position < tensors->count &&
           name_compare(&tensors->order[position], key->name_hash, key->block->name) == 0)
        continue;
    return position;
}

static covey_status order_blocks(covey_tensors *tensors)
{
    for (size_t i = 0; i < tensors->count; i++)
        tensors->order[i] = (block_key){name_hash(tensors->blocks[i].name), &tensors->blocks[i]};
    qsort(tensors->order, tensors->count, sizeof *tensors->order, key_compare);
    for (const block_key *key = tensors->order + 1; key < tensors->order + tensors->count; key++)
        if (name_compare(key - 1, key->name_hash, key->block->name) == 0)
            COVEY_TRY(block_match(key[-1].block, key->block, "in another of its blocks"));
    uint64_t layout_hash = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const covey_block *block = tensors->order[i].block;
        layout_hash = hash_mix(hash_mix(layout_hash ^ tensors->order[i].name_hash) ^
                               (uint64_t)block->layout.dtype);
        for (uint32_t d = 0; d < block->layout.dims; d++) {
            layout_hash = hash_mix(layout_hash ^ (uint64_t)block->whole[d]);
            layout_hash = hash_mix(layout_hash ^ (uint64_t)block->start[d]);
            layout_hash = hash_mix(layout_hash ^ (uint64_t)block->layout.shape[d]);
        }
    }
    tensors->layout_hash = layout_hash;
    return COVEY_OK;
}

/* ---- Memory ---- */

/* A block while its memory is being found. */
typedef struct {
    covey_block *block;
    uint64_t extent;
} footprint;

uint64_t block_offset(const covey_block *block)
{
    return (uintptr_t)block->data - (uintptr_t)covey_buffer_data(block->buffer);
}

/* Allocates if `data` is NULL. */
static covey_status add_buffer(covey_tensors *tensors, const covey_tensors_options *options,
                               void *data, uint64_t bytes, covey_buffer **buffer)
{
    const covey_buffer_options *how = COVEY_OPTIONS(
        covey_buffer_options, .device = data ? COVEY_HOST : options->device,
        .access = options->access, .release = release_one, .release_arg = tensors->release);
    COVEY_TRY(data ? covey_buffer_register(tensors->transport, data, bytes, how, buffer)
                   : covey_buffer_alloc(tensors->transport, bytes, how, buffer));
    /* Only the set drops the buffer. A grant of it still ends with the actor that makes it. */
    resource_disown(&(*buffer)->base.owned);
    atomic_fetch_add(&tensors->release->holders, 1);
    tensors->buffers[tensors->buffer_count++] = *buffer;
    return COVEY_OK;
}

static uint64_t padded(uint64_t extent)
{
    return (extent + BLOCK_ALIGNMENT - 1) / BLOCK_ALIGNMENT * BLOCK_ALIGNMENT;
}

static covey_status allocate_blocks(covey_tensors *tensors, const covey_tensors_options *options,
                                    const footprint *prints, size_t count)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(bytes, padded(prints[i].extent), &bytes))
            return fail(COVEY_LIMIT, "the tensors' size overflows 64 bits");
    covey_buffer *buffer;
    COVEY_TRY(add_buffer(tensors, options, NULL, bytes, &buffer));
    char *next = covey_buffer_data(buffer);
    for (size_t i = 0; i < count; next += padded(prints[i++].extent)) {
        prints[i].block->buffer = buffer;
        prints[i].block->data = next;
    }
    return COVEY_OK;
}

/* How far on the next block may start, and still share a registration with one that ends here. */
static covey_status sharing_reach(const footprint *print, uintptr_t *reach)
{
    char *data = print->block->data;
    covey_device device;
    COVEY_TRY(gpu_locate(data, print->extent, &device));
    *reach = (uintptr_t)data + print->extent - 1;
    if (device == COVEY_HOST) { /* the rest of the last page is mapped, and mapped alike */
        *reach |= SMALLEST_PAGE - 1;
        return COVEY_OK;
    }
    gpu_allocation allocation;
    COVEY_TRY(gpu_allocation_of(device, data + print->extent - 1, &allocation));
    *reach = (uintptr_t)allocation.base + allocation.bytes - 1;
    return COVEY_OK;
}

/* Registers the first block, and with it those that follow closely. They are in address order. */
static covey_status register_run(covey_tensors *tensors, const covey_tensors_options *options,
                                 const footprint *prints, size_t count, size_t *taken)
{
    uintptr_t start = (uintptr_t)prints[0].block->data, end = start, reach = start;
    size_t i = 0;
    for (; i < count && (uintptr_t)prints[i].block->data <= reach; i++) {
        if ((uintptr_t)prints[i].block->data + prints[i].extent <= end)
            continue;
        end = (uintptr_t)prints[i].block->data + prints[i].extent;
        COVEY_TRY(sharing_reach(&prints[i], &reach));
    }
    covey_buffer *buffer;
    COVEY_TRY(add_buffer(tensors, options, prints[0].block->data, end - start, &buffer));
    *taken = i;
    while (i--)
        prints[i].block->buffer = buffer;
    return COVEY_OK;
}

static int address_compare(const void *first_print, const void *second_print)
{
    const covey_block *first = ((const footprint *)first_print)->block;
    const covey_block *second = ((const footprint *)second_print)->block;
    if (first->data != second->data)
        return (uintptr_t)first->data < (uintptr_t)second->data ? -1 : 1;
    return (first > second) - (first < second);
}

static covey_status find_memory(covey_tensors *tensors, const covey_tensors_options *options,
                                footprint *prints, size_t count)
{
    qsort(prints, count, sizeof *prints, address_compare);
    size_t done = 0, taken;
    while (done < count && !prints[done].block->data)
        done++;
    if (done)
        COVEY_TRY(allocate_blocks(tensors, options, prints, done));
    for (; done < count; done += taken) {
        covey_status status = register_run(tensors, options, &prints[done], count - done, &taken);
        if (status != COVEY_OK)
            return fail(status, "tensor \"%s\": %s", NAME_TEXT(prints[done].block->name),
                        covey_error());
    }
    return COVEY_OK;
}

/* ---- References ---- */

static void struct_destroy(resource *item)
{
    free(CONTAINER_OF(item, covey_tensors, owned));
}

/* NULL unless it was the last. */
static covey_future *reference_drop(resource *item, covey_duration timeout)
{
    covey_tensors *tensors = CONTAINER_OF(item, covey_tensors, owned);
    if (atomic_fetch_sub(&tensors->references, 1) != 1)
        return NULL;
    size_t count = tensors->buffer_count;
    covey_future **drops = tensors->drops;
    release_one(tensors->release);
    for (size_t i = 0; i < count; i++)
        drops[i] = covey_buffer_drop(tensors->buffers[i], timeout);
    covey_future *all = join_and_release(drops, count);
    arena_clear(&tensors->memory);
    resource_release(item);
    return all;
}

static const resource_kind tensors_kind = {reference_drop, struct_destroy};

/*
 * An actor may own the set's first reference, but a release does not say which one it gives up. It
 * counts as the first if that actor makes it, or if no other is left.
 */
static covey_future *reference_give_up(covey_tensors *tensors, bool by_owner,
                                       covey_duration timeout)
{
    for (size_t retained = tensors->retained; retained && !by_owner;) {
        if (atomic_compare_exchange_weak(&tensors->retained, &retained, retained - 1))
            return reference_drop(&tensors->owned, timeout);
    }
    return resource_drop(&tensors->owned, timeout);
}

covey_tensors *covey_tensors_retain(covey_tensors *tensors)
{
    if (tensors) {
        tensors->references++;
        tensors->retained++;
    }
    return tensors;
}

void tensors_release_retained(covey_tensors *tensors)
{
    if (tensors)
        covey_future_release(reference_give_up(tensors, false, 0));
}

void covey_tensors_release(covey_tensors *tensors)
{
    if (tensors)
        covey_future_release(
            reference_give_up(tensors, resource_owner_is_running(&tensors->owned), 0));
}

covey_future *covey_tensors_drop(covey_tensors *tensors, covey_duration timeout)
{
    if (!tensors)
        return future_ended(COVEY_OK);
    covey_future *drop =
        reference_give_up(tensors, resource_owner_is_running(&tensors->owned), timeout);
    return drop ? drop
                : future_ended(fail(COVEY_INVALID,
                                    "the tensors stay registered, since something else in their "
                                    "process still has a reference to them"));
}

void covey_tensors_disown(covey_tensors *tensors)
{
    if (tensors)
        resource_disown(&tensors->owned);
}

/* ---- Creating ---- */

static covey_status check_in_buffer(const covey_tensors *tensors, const covey_block *block,
                                    uint64_t extent)
{
    const covey_handle *handle = covey_buffer_handle(block->buffer);
    if (handle->owner != covey_transport_id(tensors->transport))
        return fail(COVEY_INVALID, "the buffer of tensor \"%s\" belongs to another transport",
                    NAME_TEXT(block->name));
    if (extent > handle->bytes || block_offset(block) > handle->bytes - extent)
        return fail(COVEY_OUT_OF_BOUNDS, "tensor \"%s\" does not lie inside its buffer",
                    NAME_TEXT(block->name));
    return COVEY_OK;
}

/* Lists in `prints` the blocks that need a buffer. */
static covey_status copy_blocks(covey_tensors *tensors, const covey_block *blocks,
                                footprint *prints, size_t *print_count)
{
    for (size_t i = 0; i < tensors->count; i++) {
        covey_block *block = &tensors->blocks[i];
        uint64_t extent;
        *block = blocks[i];
        COVEY_TRY(block_check(block, &extent));
        if (!(block->name = arena_text(&tensors->memory, block->name)))
            return fail_no_memory();
        tensors->bytes += block_bytes(block);
        if (!extent)
            block->data = block->buffer = NULL;
        else if (block->buffer)
            COVEY_TRY(check_in_buffer(tensors, block, extent));
        else
            prints[(*print_count)++] = (footprint){block, extent};
        tensors->borrows |= block->buffer != NULL;
    }
    return COVEY_OK;
}

static covey_status copy_metadata(covey_tensors *tensors, const char *const *metadata)
{
    size_t count = 0;
    while (metadata && metadata[count])
        count++;
    if (count % 2)
        return fail(COVEY_INVALID, "the metadata key \"%s\" has no value",
                    NAME_TEXT(metadata[count - 1]));
    if (!(tensors->metadata = arena_array(&tensors->memory, count + 1, sizeof(char *))))
        return fail_no_memory();
    for (size_t i = 0; i < count; i++)
        if (!(tensors->metadata[i] = arena_text(&tensors->memory, metadata[i])))
            return fail_no_memory();
    return COVEY_OK;
}

static covey_status build(covey_tensors *tensors, const covey_block *blocks,
                          const covey_tensors_options *options, footprint *prints)
{
    arena *memory = &tensors->memory;
    tensors->blocks = arena_array(memory, tensors->count, sizeof *tensors->blocks);
    tensors->order = arena_array(memory, tensors->count, sizeof *tensors->order);
    tensors->buffers = arena_array(memory, tensors->count, sizeof *tensors->buffers);
    tensors->drops = arena_array(memory, tensors->count, sizeof *tensors->drops);
    if (!tensors->blocks || !tensors->order || !tensors->buffers || !tensors->drops)
        return fail_no_memory();
    size_t print_count = 0;
    COVEY_TRY(copy_metadata(tensors, options->metadata));
    COVEY_TRY(copy_blocks(tensors, blocks, prints, &print_count));
    COVEY_TRY(order_blocks(tensors));
    COVEY_TRY(find_memory(tensors, options, prints, print_count));
    return tensors_describe(tensors);
}

covey_status covey_tensors_create(covey_transport *transport, const covey_block *blocks,
                                  size_t count, const covey_tensors_options *given,
                                  covey_tensors **result)
{
    covey_tensors_options options;
    COVEY_TRY(options_copy(given, sizeof options, &options));
    if (!transport || (count && !blocks) || !result)
        return fail(COVEY_INVALID, "the transport, the blocks or the place for the set is NULL");
    if (count > TENSORS_MOST)
        return fail(COVEY_LIMIT, "a set has at most %zu blocks, not %zu", TENSORS_MOST, count);
    resource_owner *owner;
    COVEY_TRY(owner_for_new(transport, &owner));
    covey_tensors *tensors = malloc(sizeof *tensors);
    release_count *release = malloc(sizeof *release);
    footprint *prints = calloc(count + 1, sizeof *prints);
    if (!tensors || !release || !prints) {
        free(tensors);
        free(release);
        free(prints);
        return fail_no_memory();
    }
    *release = (release_count){.holders = 1};
    *tensors = (covey_tensors){.references = 1,
                               .owned = resource_make(&tensors_kind, transport),
                               .transport = transport,
                               .count = count,
                               .release = release};
    covey_status status = build(tensors, blocks, &options, prints);
    free(prints);
    if (status != COVEY_OK) {
        covey_future_release(reference_drop(&tensors->owned, 0));
        return status;
    }
    resource_own(&tensors->owned, owner);
    release->release = options.release;
    release->arg = options.release_arg;
    *result = tensors;
    return COVEY_OK;
}

/* ---- Asking ---- */

size_t covey_tensors_count(const covey_tensors *tensors)
{
    return tensors->count;
}

uint64_t covey_tensors_bytes(const covey_tensors *tensors)
{
    return tensors->bytes;
}

const covey_block *covey_tensors_block(const covey_tensors *tensors, size_t index)
{
    return index < tensors->count ? &tensors->blocks[index] : NULL;
}

covey_status covey_tensors_find(const covey_tensors *tensors, const char *name, size_t *index)
{
    if (!tensors || !name || !index)
        return fail(COVEY_INVALID, "the set, the name or the place for the index is NULL");
    size_t position = tensors_position(tensors, name);
    if (position == tensors->count)
        return fail(COVEY_NOT_FOUND, "the set has no tensor \"%s\"", NAME_TEXT(name));
    *index = (size_t)(tensors->order[position].block - tensors->blocks);
    return COVEY_OK;
}

const char *const *covey_tensors_metadata(const covey_tensors *tensors)
{
    return tensors->metadata;
}
