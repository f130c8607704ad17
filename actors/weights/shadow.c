#include "actors/weights/shadow.h"

#include "base/status.h"

#include <stdlib.h>
#include <string.h>

/* ---- Binding ---- */

/* Of the block's dtype and box, and not its name or memory. */
static uint64_t box_hash(const covey_block *block)
{
    uint64_t hash = hash_mix((uint64_t)block->layout.dtype + 1);
    for (uint32_t i = 0; i < block->layout.dims; i++) {
        hash = hash_mix(hash ^ (uint64_t)block->whole[i]);
        hash = hash_mix(hash ^ (uint64_t)block->start[i]);
        hash = hash_mix(hash ^ (uint64_t)block->layout.shape[i]);
    }
    return hash;
}

static uint64_t memory_hash(const covey_block *block)
{
    placement place = block_placement(block, 0);
    uint64_t hash = hash_mix(box_hash(block) ^ (uintptr_t)block->data);
    for (uint32_t i = 0; i < block->layout.dims; i++)
        hash = hash_mix(hash ^ (uint64_t)place.strides[i]);
    return hash;
}

static covey_status find_firsts(const covey_tensors *set, uint32_t *firsts, uint64_t *signature)
{
    id_map seen = {0};
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < set->count && status == COVEY_OK; i++) {
        covey_block *block = &set->blocks[i];
        uint64_t key = memory_hash(block);
        const covey_block *first = map_get(&seen, key);
        if (!first)
            status = map_put(&seen, key, block);
        firsts[i] = (uint32_t)((first ? first : block) - set->blocks);
        *signature = hash_mix(hash_mix(*signature ^ name_hash(block->name)) ^ box_hash(block));
        *signature = hash_mix(*signature ^ firsts[i]);
        *signature = hash_mix(*signature ^ (uint64_t)(block->buffer ? block_device(block) : 0));
    }
    map_clear(&seen);
    return status;
}

covey_status shadows_bind(shadows *self, const covey_tensors *set, bool *kept)
{
    uint64_t signature = 1;
    uint32_t *firsts = calloc(set->count + 1, sizeof *firsts);
    covey_status status = firsts ? find_firsts(set, firsts, &signature) : fail_no_memory();
    *kept = status == COVEY_OK && signature == self->signature;
    if (!*kept)
        shadows_clear(self);
    if (status != COVEY_OK) {
        free(firsts);
        return status;
    }
    free(self->firsts);
    self->set = set;
    self->firsts = firsts;
    self->signature = signature;
    return COVEY_OK;
}

/* ---- Banks ---- */

static uint64_t key_of(const shadows *self, size_t block, covey_dtype dtype)
{
    return (uint64_t)self->firsts[block] << 32 | (uint32_t)dtype;
}

const covey_block *shadow_find(const shadows *self, size_t block, covey_dtype dtype)
{
    return map_get(&self->by_key, key_of(self, block, dtype));
}

static void bank_free(shadows *self, shadow_bank *bank)
{
    for (size_t i = 0; i < bank->blocks->count; i++)
        (void)map_remove(&self->by_key, bank->keys[i]);
    self->bytes -= bank->blocks->bytes;
    covey_tensors_release(bank->blocks);
    free(bank->keys);
}

/* The missing shadows of one device. */
typedef struct {
    covey_device device;
    ARRAY(covey_block) blocks;
    ARRAY(uint64_t) keys;
    id_map listed;
    uint64_t bytes;
} bank_draft;

static covey_status draft_fill(const shadows *self, const covey_dtype *dtypes, bank_draft *draft)
{
    for (size_t i = 0; i < self->set->count; i++) {
        const covey_block *block = &self->set->blocks[i];
        uint64_t key = key_of(self, i, dtypes[i]);
        if (dtypes[i] == NO_DTYPE || !block->buffer || map_get(&self->by_key, key) ||
            map_get(&draft->listed, key) ||
            (draft->blocks.count && block_device(block) != draft->device))
            continue;
        covey_block shadow = *block;
        shadow.layout.dtype = dtypes[i];
        shadow.data = shadow.buffer = NULL;
        memset(shadow.layout.strides, 0, sizeof shadow.layout.strides);
        draft->device = block_device(block);
        draft->bytes += block_bytes(&shadow);
        COVEY_TRY(ARRAY_ADD(&draft->blocks, shadow));
        COVEY_TRY(ARRAY_ADD(&draft->keys, key));
        COVEY_TRY(map_put(&draft->listed, key, draft));
    }
    return COVEY_OK;
}

/* Takes the draft's keys if it succeeds. */
static covey_status bank_add(shadows *self, bank_draft *draft)
{
    if (self->bytes + draft->bytes > self->set->bytes)
        return fail(COVEY_LIMIT,
                    "subscribers take the weights in so many dtypes that the converted copies "
                    "would be larger than the publisher's own");
    shadow_bank bank = {.keys = draft->keys.items};
    COVEY_TRY(covey_tensors_create(self->set->transport, draft->blocks.items, draft->blocks.count,
                                   COVEY_OPTIONS(covey_tensors_options, .device = draft->device),
                                   &bank.blocks));
    draft->keys.items = NULL;
    self->bytes += bank.blocks->bytes;
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < bank.blocks->count && status == COVEY_OK; i++)
        status = map_put(&self->by_key, bank.keys[i], &bank.blocks->blocks[i]);
    if (status == COVEY_OK)
        status = ARRAY_ADD(&self->banks, bank);
    if (status != COVEY_OK)
        bank_free(self, &bank);
    return status;
}

covey_status shadows_add(shadows *self, const covey_dtype *dtypes)
{
    for (;;) {
        bank_draft draft = {0};
        covey_status status = draft_fill(self, dtypes, &draft);
        if (status == COVEY_OK && draft.blocks.count)
            status = bank_add(self, &draft);
        free(draft.blocks.items);
        free(draft.keys.items);
        map_clear(&draft.listed);
        if (status != COVEY_OK || !draft.blocks.count)
            return status;
    }
}

void shadows_mark(shadows *self, const covey_dtype *dtypes)
{
    for (size_t i = 0; i < self->set->count; i++) {
        const covey_block *shadow = dtypes[i] == NO_DTYPE ? NULL : shadow_find(self, i, dtypes[i]);
        for (size_t number = 0; shadow && number < self->banks.count; number++) {
            shadow_bank *bank = &self->banks.items[number];
            bank->wanted |= bank->blocks->blocks[0].buffer == shadow->buffer;
        }
    }
}

bool shadows_free_unmarked(shadows *self)
{
    size_t before = self->banks.count;
    self->banks.count = 0;
    for (size_t i = 0; i < before; i++) {
        shadow_bank bank = self->banks.items[i];
        if (bank.wanted)
            self->banks.items[self->banks.count++] = (shadow_bank){bank.blocks, bank.keys, false};
        else
            bank_free(self, &bank);
    }
    return self->banks.count < before;
}

void shadows_clear(shadows *self)
{
    (void)shadows_free_unmarked(self);
    free(self->banks.items);
    free(self->firsts);
    map_clear(&self->by_key);
    *self = (shadows){0};
}

covey_status shadows_view(const shadows *self, const covey_dtype *dtypes, covey_tensors **view)
{
    const covey_tensors *set = self->set;
    covey_block *blocks = calloc(set->count + 1, sizeof *blocks);
    if (!blocks)
        return fail_no_memory();
    for (size_t i = 0; i < set->count; i++) {
        const covey_block *shadow = dtypes[i] == NO_DTYPE ? NULL : shadow_find(self, i, dtypes[i]);
        blocks[i] = shadow ? *shadow : set->blocks[i];
        blocks[i].name = set->blocks[i].name;
        if (dtypes[i] != NO_DTYPE) /* an empty block has no shadow */
            blocks[i].layout.dtype = dtypes[i];
    }
    covey_status status = covey_tensors_create(set->transport, blocks, set->count, NULL, view);
    free(blocks);
    return status;
}
