#include "actors/weights/match.h"

#include "base/log.h"
#include "base/search.h"
#include "base/status.h"
#include "base/text.h"
#include "rdma/tensors/sweep.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* The error is passed on inside others, so it leaves them room. */
#define LIST_BYTES (ERROR_MESSAGE_BYTES - 1024)

/* About so many pairs of names are compared, however many are missing. */
#define COMPARISONS_WANTED 20000

typedef struct {
    const Covey__Block *source; /* the first of that name */
    const Covey__Block *misfit; /* one that does not fit, or NULL */
} found_name;

typedef struct {
    const match_request *request;
    found_name *found; /* by the first position of the name in the local set */

    /* The sources' names that are not local ones, sorted from the front and from the back. */
    ARRAY(const char *) others;
    const char **backwards;
    size_t window;
} matcher;

/* ---- The nearest name ---- */

static int by_front(const void *first, const void *second)
{
    return strcmp(*(const char *const *)first, *(const char *const *)second);
}

static int by_back(const void *first_name, const void *second_name)
{
    const char *first = *(const char *const *)first_name;
    const char *second = *(const char *const *)second_name;
    size_t left = strlen(first), right = strlen(second);
    for (; left && right; left--, right--)
        if (first[left - 1] != second[right - 1])
            return first[left - 1] - second[right - 1];
    return (left > 0) - (right > 0);
}

static covey_status list_others(matcher *self)
{
    const match_request *request = self->request;
    id_map listed = {0};
    covey_status status = COVEY_OK;
    for (size_t source = 0; source < request->source_count; source++) {
        for (size_t i = 0; i < request->sources[source]->n_blocks && status == COVEY_OK; i++) {
            char *name = request->sources[source]->blocks[i]->name;
            if (tensors_position(request->local, name) < request->local->count ||
                map_get(&listed, name_hash(name)))
                continue;
            if ((status = map_put(&listed, name_hash(name), name)) == COVEY_OK)
                status = ARRAY_ADD(&self->others, name);
        }
    }
    map_clear(&listed);
    if (status != COVEY_OK || !self->others.count)
        return status;
    size_t count = self->others.count, size = sizeof *self->backwards;
    if (!(self->backwards = calloc(count, size)))
        return fail_no_memory();
    memcpy(self->backwards, self->others.items, count * size);
    qsort(self->others.items, count, size, by_front);
    qsort(self->backwards, count, size, by_back);
    return COVEY_OK;
}

/* Tries the names around the place where `name` would sort. */
static void nearest_in(const matcher *self, const char **sorted,
                       int (*order)(const void *, const void *), const char *name,
                       const char **nearest, size_t *least)
{
    size_t count = self->others.count;
    size_t low = PARTITION_POINT(i, count, order(&sorted[i], &name) < 0);
    for (size_t i = low - MIN(low, self->window); i < MIN(count, low + self->window); i++) {
        size_t distance = text_distance(name, strnlen(name, NAME_TEXT_BYTES), sorted[i]);
        if (distance < *least) {
            *least = distance;
            *nearest = sorted[i];
        }
    }
}

/* A name that differs by a prefix sorts beside its match from the back, and by a suffix from the
 * front. NULL if the sources have no name to spare. */
static const char *nearest_name(const matcher *self, const char *name)
{
    const char *nearest = NULL;
    size_t least = SIZE_MAX;
    nearest_in(self, self->others.items, by_front, name, &nearest, &least);
    nearest_in(self, self->backwards, by_back, name, &nearest, &least);
    return nearest;
}

/* ---- Mismatches ---- */

/* `first` is the first source block of that name. */
static covey_status check_fit(const covey_block *local, const Covey__Block *message,
                              const Covey__Block *first, const char *where)
{
    covey_block theirs;
    COVEY_TRY(block_from_message(message, &theirs));
    if (first->dtype != message->dtype)
        return fail(COVEY_INVALID, "tensor \"%s\" is both %s and %s %s", NAME_TEXT(local->name),
                    covey_dtype_name(first->dtype), covey_dtype_name(message->dtype), where);
    if (dtypes_convert(theirs.layout.dtype, local->layout.dtype))
        theirs.layout.dtype = local->layout.dtype;
    return block_match(local, &theirs, where);
}

/* Sets covey_error() to what is wrong with the name at `position`. */
static covey_status explain(const matcher *self, size_t position)
{
    const covey_block *local = self->request->local->order[position].block;
    const char *where = self->request->where;
    const found_name *found = &self->found[position];
    if (found->source)
        return check_fit(local, found->misfit, found->source, where);
    const char *nearest = nearest_name(self, local->name);
    if (!nearest)
        return fail(COVEY_NOT_FOUND, "there is no tensor \"%s\" %s", NAME_TEXT(local->name), where);
    return fail(COVEY_NOT_FOUND, "there is no tensor \"%s\" %s (nearest: \"%s\")",
                NAME_TEXT(local->name), where, NAME_TEXT(nearest));
}

typedef ARRAY(size_t) position_list;

/* The names that are wrong, in the order in which the program gave them. */
static covey_status list_wrong(const matcher *self, position_list *wrong, uint64_t *hash)
{
    const covey_tensors *local = self->request->local;
    for (const covey_block *block = local->blocks; block < local->blocks + local->count; block++) {
        size_t position = tensors_position(local, block->name);
        const found_name *found = &self->found[position];
        if (local->order[position].block != block || (found->source && !found->misfit))
            continue;
        *hash = hash_mix(*hash ^ local->order[position].name_hash);
        COVEY_TRY(ARRAY_ADD(wrong, position));
    }
    return COVEY_OK;
}

static covey_status fail_listing(const matcher *self, const position_list *wrong, uint64_t hash)
{
    char list[LIST_BYTES];
    size_t used = 0, listed = 0;
    covey_status first = explain(self, wrong->items[0]);
    if (wrong->count == 1)
        return first;
    for (; listed < wrong->count; listed++) {
        (void)explain(self, wrong->items[listed]);
        if (used + strlen(covey_error()) + sizeof "; " > sizeof list)
            break;
        used += (size_t)sprintf(list + used, "%s%s", listed ? "; " : "", covey_error());
    }
    if (listed == wrong->count)
        return fail(first, "%zu tensors do not match: %s", wrong->count, list);
    for (size_t i = 0; i < wrong->count && hash != *self->request->logged; i++) {
        (void)explain(self, wrong->items[i]);
        log_write(COVEY_LOG_WARNING, "%s", covey_error());
    }
    *self->request->logged = hash;
    return fail(first, "%zu tensors do not match: %.*s; and %zu more, which the log lists",
                wrong->count, (int)used, list, wrong->count - listed);
}

static covey_status fail_mismatch(matcher *self)
{
    position_list wrong = {0};
    uint64_t hash = 1;
    covey_status status = list_wrong(self, &wrong, &hash);
    if (status == COVEY_OK)
        status = list_others(self);
    if (status == COVEY_OK && wrong.count) {
        self->window = MAX(2, COMPARISONS_WANTED / 4 / wrong.count);
        status = fail_listing(self, &wrong, hash);
    }
    free(wrong.items);
    free(self->others.items);
    free(self->backwards);
    return status;
}

/* ---- Matching ---- */

static covey_status match_source(matcher *self, size_t source, tensor_match *match)
{
    const covey_tensors *local = self->request->local;
    const Covey__Tensors *set = self->request->sources[source];
    covey_dtype *taken = calloc(set->n_blocks + 1, sizeof *taken);
    if (!taken)
        return fail_no_memory();
    match->taken[source] = (dtype_list){taken, set->n_blocks};
    for (size_t i = 0; i < set->n_blocks; i++) {
        const Covey__Block *theirs = set->blocks[i];
        size_t position = tensors_position(local, theirs->name);
        taken[i] = NO_DTYPE;
        if (position == local->count)
            continue;
        const covey_block *ours = local->order[position].block;
        found_name *found = &self->found[position];
        found->source = found->source ? found->source : theirs;
        taken[i] = ours->layout.dtype;
        if (check_fit(ours, theirs, found->source, self->request->where) != COVEY_OK)
            found->misfit = theirs;
        else
            match->sources_convert |= wire_dtype(theirs->dtype, taken[i]) != theirs->dtype;
    }
    return COVEY_OK;
}

static covey_status match_all(matcher *self, tensor_match *match)
{
    const covey_tensors *local = self->request->local;
    for (; match->source_count < self->request->source_count; match->source_count++)
        COVEY_TRY(match_source(self, match->source_count, match));
    for (size_t first = 0, end; first < local->count; first = end) {
        const found_name *found = &self->found[first];
        if (!found->source || found->misfit)
            return fail_mismatch(self);
        covey_dtype own = local->order[first].block->layout.dtype;
        covey_dtype wire = wire_dtype(found->source->dtype, own);
        match->widens |= wire != own;
        end = tensors_name_end(local, first);
        for (size_t i = first; i < end; i++)
            match->narrow[i] = wire == own ? NO_DTYPE : wire;
    }
    return COVEY_OK;
}

covey_status match_create(const match_request *request, tensor_match *match)
{
    size_t count = request->local->count + 1;
    matcher self = {.request = request, .found = calloc(count, sizeof *self.found)};
    *match = (tensor_match){.taken = calloc(request->source_count, sizeof *match->taken),
                            .narrow = calloc(count, sizeof *match->narrow)};
    covey_status status =
        self.found && match->taken && match->narrow ? match_all(&self, match) : fail_no_memory();
    free(self.found);
    if (status != COVEY_OK)
        match_clear(match);
    return status;
}

void match_clear(tensor_match *match)
{
    for (size_t i = 0; i < match->source_count; i++)
        free(match->taken[i].items);
    free(match->taken);
    free(match->narrow);
    *match = (tensor_match){0};
}
