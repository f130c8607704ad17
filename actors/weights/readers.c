#include "actors/weights/readers.h"

#include "base/status.h"
#include "rdma/tensors/patch.h"

#include <stdlib.h>
#include <string.h>

/* A reader is forgotten after so many offers without a subscriber asking for it. */
#define IDLE_OFFERS_MOST 4

/* So that a publisher with only a few small pieces never costs a subscriber the others' patches. */
#define PATCH_ALWAYS_BYTES 4096

/* The numbers before a piece's box in AddReader. */
#define PIECE_HEAD 3

#define FOR_EACH_READER(each, self)                                                                \
    for (set_reader * (each) = CONTAINER_OF((self)->all.next, set_reader, node);                   \
         &(each)->node != &(self)->all;                                                            \
         (each) = CONTAINER_OF((each)->node.next, set_reader, node))

static void reader_free(set_reader *gone)
{
    list_remove(&gone->node);
    free(gone->dtypes);
    free(gone->pieces.items);
    free(gone->digests);
    free(gone);
}

covey_status readers_bind(readers *self, const covey_tensors *set)
{
    bool kept = false;
    cell_sweep_clear(&self->cells);
    covey_status status = set ? shadows_bind(&self->shadows, set, &kept) : COVEY_OK;
    if (!set)
        shadows_clear(&self->shadows);
    if (kept)
        return COVEY_OK;
    LIST_FOR_EACH (node, &self->all)
        reader_free(CONTAINER_OF(node, set_reader, node));
    patch_buffer_free(&self->patches);
    return status;
}

/* ---- Shadows ---- */

static covey_dtype own_dtype(const readers *self, size_t block)
{
    return self->shadows.set->blocks[block].layout.dtype;
}

/* `taken` if it is narrower than the block's own dtype, and so needs a shadow; else NO_DTYPE. */
static covey_dtype converted_dtype(const readers *self, size_t block, covey_dtype taken)
{
    covey_dtype own = own_dtype(self, block);
    return taken == NO_DTYPE || wire_dtype(own, taken) == own ? NO_DTYPE : taken;
}

/* converted_dtype() for each block. The caller frees the list; NULL if memory has run out. */
static covey_dtype *converted_dtypes(const readers *self, const covey_dtype *taken)
{
    size_t count = self->shadows.set->count;
    covey_dtype *dtypes = calloc(count + 1, sizeof *dtypes);
    for (size_t i = 0; dtypes && i < count; i++)
        dtypes[i] = converted_dtype(self, i, taken[i]);
    return dtypes;
}

/* The same for all the shadows that a reader uses: with `bases`, also those for patches alone. */
static covey_dtype *shadow_dtypes(const readers *self, const set_reader *each, bool bases)
{
    covey_dtype *dtypes = converted_dtypes(self, each->dtypes);
    for (size_t i = 0; dtypes && bases && each->wants_patches && i < each->pieces.count; i++) {
        uint32_t block = each->pieces.items[i].block;
        dtypes[block] = wire_dtype(own_dtype(self, block), each->dtypes[block]);
    }
    return dtypes;
}

static covey_status free_unused_shadows(readers *self, bool keep_bases)
{
    covey_status status = COVEY_OK;
    FOR_EACH_READER (each, self) {
        covey_dtype *dtypes = shadow_dtypes(self, each, keep_bases);
        if (!dtypes) {
            status = fail_no_memory();
            break;
        }
        shadows_mark(&self->shadows, dtypes);
        free(dtypes);
    }
    for (size_t i = 0; status != COVEY_OK && i < self->shadows.banks.count; i++)
        self->shadows.banks.items[i].wanted = true;
    cell_sweep_clear(&self->cells);
    if (shadows_free_unmarked(&self->shadows) && !keep_bases)
        FOR_EACH_READER (each, self)
            each->has_base = false;
    return status;
}

static covey_status check_dtypes(const readers *self, const covey_dtype *dtypes, size_t count)
{
    bool fits = count == self->shadows.set->count;
    for (size_t i = 0; fits && i < count; i++)
        fits = dtypes[i] == NO_DTYPE || dtypes_convert(own_dtype(self, i), dtypes[i]);
    return fits ? COVEY_OK : fail(COVEY_STALE, "the publisher has other tensors now");
}

covey_status readers_view(readers *self, const covey_dtype *taken, size_t count,
                          covey_tensors **view)
{
    COVEY_TRY(check_dtypes(self, taken, count));
    covey_dtype *dtypes = converted_dtypes(self, taken);
    if (!dtypes)
        return fail_no_memory();
    covey_status status = shadows_add(&self->shadows, dtypes);
    /* A subscriber can do without patches, but not without its dtype. */
    if (status == COVEY_LIMIT && (status = free_unused_shadows(self, false)) == COVEY_OK)
        status = shadows_add(&self->shadows, dtypes);
    if (status == COVEY_OK)
        status = shadows_view(&self->shadows, dtypes, view);
    free(dtypes);
    return status;
}

/* ---- Adding ---- */

static uint64_t request_hash(const Wire__AddReader *request)
{
    uint64_t hash = 1 + request->patches;
    for (size_t i = 0; i < request->n_dtypes; i++)
        hash = hash_mix(hash + 1) ^ (uint32_t)request->dtypes[i];
    for (size_t i = 0; i < request->n_pieces; i++)
        hash = hash_mix(hash + 1) ^ (uint64_t)request->pieces[i];
    return hash;
}

/* Reads one piece from the `left` numbers, and says how many it took. */
static covey_status add_piece(const readers *self, set_reader *added, const int64_t *numbers,
                              size_t left, size_t *taken)
{
    const covey_tensors *set = self->shadows.set;
    if ((uint64_t)numbers[0] >= set->count || added->dtypes[numbers[0]] == NO_DTYPE)
        return fail(COVEY_INVALID, "a subscriber's piece is of no block that it takes");
    const covey_block *block = &set->blocks[numbers[0]];
    uint32_t dims = block->layout.dims;
    if ((*taken = PIECE_HEAD + 2 * (size_t)dims) > left)
        return fail(COVEY_INVALID, "a subscriber's list of pieces is cut short");
    reader_piece piece = {(uint32_t)numbers[0], (uint32_t)numbers[1], numbers[2] != 0, {{0}, {0}}};
    for (uint32_t i = 0; i < dims; i++) {
        int64_t start = piece.area.start[i] = numbers[PIECE_HEAD + 2 * i];
        int64_t length = piece.area.shape[i] = numbers[PIECE_HEAD + 2 * i + 1];
        if (start < block->start[i] || length < 1 ||
            length > block->start[i] + block->layout.shape[i] - start)
            return fail(COVEY_OUT_OF_BOUNDS, "a subscriber's piece lies outside tensor \"%s\"",
                        NAME_TEXT(block->name));
    }
    covey_dtype converted = converted_dtype(self, piece.block, added->dtypes[piece.block]);
    if (converted != NO_DTYPE && !shadow_find(&self->shadows, piece.block, converted))
        return fail(COVEY_NOT_FOUND, "the publisher has freed the copy that the plan reads");
    if (!piece.tied)
        added->bytes += box_bytes(&piece.area, dims,
                                  wire_dtype(block->layout.dtype, added->dtypes[piece.block]));
    return ARRAY_ADD(&added->pieces, piece);
}

static covey_status reader_fill(const readers *self, const Wire__AddReader *request,
                                set_reader *added)
{
    if (!(added->dtypes = calloc(request->n_dtypes + 1, sizeof *added->dtypes)))
        return fail_no_memory();
    for (size_t i = 0; i < request->n_dtypes; i++)
        added->dtypes[i] = request->dtypes[i];
    for (size_t at = 0, taken = 0; at < request->n_pieces; at += taken)
        COVEY_TRY(add_piece(self, added, &request->pieces[at], request->n_pieces - at, &taken));
    added->digests = calloc(added->pieces.count + 1, sizeof *added->digests);
    return added->digests ? COVEY_OK : fail_no_memory();
}

covey_status readers_find(readers *self, uint64_t key, set_reader **found)
{
    FOR_EACH_READER (each, self) {
        if (each->key != key)
            continue;
        each->asked = self->offer;
        *found = each;
        return COVEY_OK;
    }
    return fail(COVEY_NOT_FOUND, "the publisher has forgotten the plan");
}

covey_status readers_add(readers *self, const Wire__AddReader *request, uint64_t *key)
{
    set_reader *added;
    COVEY_TRY(check_dtypes(self, request->dtypes, request->n_dtypes));
    if (readers_find(self, *key = request_hash(request), &added) == COVEY_OK)
        return COVEY_OK;
    if (!(added = malloc(sizeof *added)))
        return fail_no_memory();
    *added = (set_reader){.key = *key, .wants_patches = request->patches, .asked = self->offer};
    list_append(&self->all, &added->node);
    covey_status status = reader_fill(self, request, added);
    if (status == COVEY_OK)
        cell_sweep_clear(&self->cells);
    else
        reader_free(added);
    return status;
}

bool readers_took(const readers *self, size_t block)
{
    FOR_EACH_READER (each, self)
        if (each->closed == self->offer && each->dtypes[block] != NO_DTYPE)
            return true;
    return false;
}

/* ---- Sweeping ---- */

/*
 * Each piece makes two requests, which share their cells unless the subscriber widens: one for the
 * digest in the subscriber's dtype, and one for the shadow and the patch in the link's.
 */
enum {
    FOR_DIGEST,
    FOR_PATCH,
    REQUESTS_PER_PIECE
};

typedef ARRAY(cell_request) request_list;

/* False if the reader wants no patches, or there is no room for the shadows that they need. */
static bool add_bases(readers *self, const set_reader *each)
{
    covey_dtype *dtypes = each->wants_patches ? shadow_dtypes(self, each, true) : NULL;
    bool added = dtypes && shadows_add(&self->shadows, dtypes) == COVEY_OK;
    free(dtypes);
    return added;
}

static covey_status add_requests(readers *self, const set_reader *each, bool bases,
                                 request_list *requests)
{
    for (size_t i = 0; i < each->pieces.count; i++) {
        const reader_piece *piece = &each->pieces.items[i];
        uint32_t first = self->shadows.firsts[piece->block];
        const covey_block *block = &self->shadows.set->blocks[first];
        cell_request request = {first,
                                {.from = block,
                                 .dtype = each->dtypes[piece->block],
                                 .device = block_device(block),
                                 .area = piece->area}};
        COVEY_TRY(ARRAY_ADD(requests, request));
        covey_dtype wire = wire_dtype(block->layout.dtype, request.item.dtype);
        if (bases || wire != block->layout.dtype) {
            request.item.dtype = wire;
            request.item.to = shadow_find(&self->shadows, first, wire);
            request.item.records = each->records;
        }
        COVEY_TRY(ARRAY_ADD(requests, request));
    }
    return COVEY_OK;
}

/* For one reader, or for all if `only` is NULL. Leaves `has_base` as it will be after the run. */
static covey_status cells_create(readers *self, set_reader *only, cell_sweep *cells)
{
    request_list requests = {0};
    covey_status status = COVEY_OK;
    FOR_EACH_READER (each, self) {
        if ((only && each != only) || status != COVEY_OK)
            continue;
        each->records = each->has_base && !only;
        each->has_base = add_bases(self, each);
        each->records &= each->has_base;
        status = add_requests(self, each, each->has_base, &requests);
    }
    if (status == COVEY_OK)
        status = cell_sweep_create(requests.items, requests.count, cells);
    free(requests.items);
    return status;
}

static void take_digests(const readers *self, set_reader *each, const cell_sweep *cells,
                         size_t first)
{
    const uint64_t *digests = sweep_digests(cells->pass);
    for (size_t i = 0; i < each->pieces.count; i++) {
        size_t request = first + REQUESTS_PER_PIECE * i + FOR_DIGEST;
        each->digests[i] = 0;
        for (size_t at = cells->starts[request]; at < cells->starts[request + 1]; at++)
            each->digests[i] += digests[cells->items.items[at]];
    }
    each->swept = self->offer;
    each->version = self->version;
}

/* Writes the reader's patch and gives its length; or, if `into` is NULL, a bound on that. */
static uint64_t write_patch(const set_reader *each, const cell_sweep *cells, size_t first,
                            uint8_t *into)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < each->pieces.count; i++) {
        const reader_piece *piece = &each->pieces.items[i];
        size_t request = first + REQUESTS_PER_PIECE * i + FOR_PATCH;
        for (size_t at = cells->starts[request]; at < cells->starts[request + 1]; at++) {
            uint32_t item = cells->items.items[at];
            uint64_t bound = piece->tied ? 0 : patch_section_bound(cells->pass, item);
            bytes += into && bound
                         ? patch_section_write(cells->pass, item, piece->position, into + bytes)
                         : bound;
        }
    }
    return bytes;
}

/* Reserves each reader's span. A patch of more than half a whole read would save too little. */
static covey_status place_patches(readers *self)
{
    uint64_t total = 0;
    size_t first = 0;
    bool any = false;
    FOR_EACH_READER (each, self) {
        if (each->records && patch_recorded(self->cells.pass)) {
            uint64_t bound = write_patch(each, &self->cells, first, NULL);
            if (bound <= each->bytes / 2 || bound <= PATCH_ALWAYS_BYTES) {
                each->patch = (patch_span){each->version, total, bound};
                total += bound;
                any = true;
            }
        }
        first += REQUESTS_PER_PIECE * each->pieces.count;
    }
    return any ? patch_buffer_reserve(self->shadows.set->transport, total, &self->patches)
               : COVEY_OK;
}

static covey_status forget_idle(readers *self)
{
    list_node idle;
    list_init(&idle);
    LIST_FOR_EACH (node, &self->all) {
        if (self->offer - CONTAINER_OF(node, set_reader, node)->asked > IDLE_OFFERS_MOST) {
            list_remove(node);
            list_append(&idle, node);
        }
    }
    covey_status status = list_empty(&idle) ? COVEY_OK : free_unused_shadows(self, true);
    LIST_FOR_EACH (node, &idle)
        reader_free(CONTAINER_OF(node, set_reader, node));
    return status;
}

static covey_status sweep_all(readers *self)
{
    COVEY_TRY(forget_idle(self));
    FOR_EACH_READER (each, self)
        if (each->records != each->has_base)
            cell_sweep_clear(&self->cells);
    if (!self->cells.pass)
        COVEY_TRY(cells_create(self, NULL, &self->cells));
    COVEY_TRY(sweep_run(self->cells.pass, false));
    return place_patches(self);
}

covey_status readers_sweep(readers *self, uint64_t version)
{
    self->offer++;
    self->version = version;
    FOR_EACH_READER (each, self)
        each->patch.base = 0;
    covey_status status = sweep_all(self);
    size_t first = 0;
    FOR_EACH_READER (each, self) {
        if (status != COVEY_OK) {
            each->has_base = false;
            each->patch.base = 0;
            continue;
        }
        if (each->patch.base)
            each->patch.bytes =
                write_patch(each, &self->cells, first,
                            (uint8_t *)covey_buffer_data(self->patches) + each->patch.offset);
        take_digests(self, each, &self->cells, first);
        first += REQUESTS_PER_PIECE * each->pieces.count;
    }
    if (status != COVEY_OK)
        cell_sweep_clear(&self->cells);
    return status;
}

covey_status reader_sweep_late(readers *self, set_reader *late)
{
    cell_sweep cells = {0};
    covey_status status = cells_create(self, late, &cells);
    if (status == COVEY_OK)
        status = sweep_run(cells.pass, false);
    if (status == COVEY_OK)
        take_digests(self, late, &cells, 0);
    else
        late->has_base = false;
    cell_sweep_clear(&cells);
    return status;
}
