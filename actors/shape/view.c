#include "actors/shape/view.h"

#include "base/status.h"

#include <ctype.h>
#include <string.h>

static uint32_t level_size(const view_level *level)
{
    uint32_t size = 1;
    for (uint32_t i = 0; i < level->dims; i++)
        size *= level->sizes[i];
    return size;
}

uint32_t view_size(const view *shape)
{
    return level_size(view_top(shape));
}

uint32_t view_resolve(const view *shape, uint32_t rank)
{
    for (uint32_t depth = shape->depth; depth-- > 0;) {
        const view_level *level = &shape->levels[depth];
        uint32_t below = level->offset;
        for (uint32_t i = level->dims; i-- > 0; rank /= level->sizes[i])
            below += rank % level->sizes[i] * level->strides[i];
        rank = below;
    }
    return rank;
}

bool view_find(const view *shape, uint32_t target, uint32_t *rank)
{
    for (uint32_t low = 0, high = view_size(shape); low < high;) {
        *rank = low + (high - low) / 2;
        uint32_t found = view_resolve(shape, *rank);
        if (found == target)
            return true;
        if (found < target)
            low = *rank + 1;
        else
            high = *rank;
    }
    return false;
}

uint32_t view_coordinate(const view *shape, uint32_t rank, uint32_t dimension)
{
    const view_level *top = view_top(shape);
    for (uint32_t i = top->dims - 1; i > dimension; i--)
        rank /= top->sizes[i];
    return rank % top->sizes[dimension];
}

static bool dimension_find(const view *shape, const char *name, uint32_t *dimension)
{
    for (*dimension = 0; *dimension < view_top(shape)->dims; ++*dimension) {
        if (strcmp(shape->names[*dimension], name) == 0)
            return true;
    }
    return false;
}

covey_status view_dimension(const view *shape, const char *name, uint32_t *dimension)
{
    if (name && dimension_find(shape, name, dimension))
        return COVEY_OK;
    char known[MESH_DIMENSIONS * (DIMENSION_NAME_BYTES + 2)] = "none";
    char *end = known;
    for (uint32_t i = 0; i < view_top(shape)->dims; i++)
        end = stpcpy(stpcpy(end, i ? ", " : ""), shape->names[i]);
    return fail(COVEY_NOT_FOUND, "the mesh has no dimension \"%.64s\"; it has %s", name ? name : "",
                known);
}

/* ---- Text ---- */

typedef struct {
    const char *whole, *at;
} scanner;

static bool scan_past(scanner *text, char wanted)
{
    text->at += strspn(text->at, " \t\r\n");
    if (*text->at != wanted)
        return false;
    text->at += wanted != '\0';
    return true;
}

static covey_status scan_fault(const scanner *text, const char *expected)
{
    return fail(COVEY_INVALID, "in \"%.200s\": expected %s at column %zu", text->whole, expected,
                (size_t)(text->at - text->whole) + 1);
}

static covey_status scan_name(scanner *text, char name[DIMENSION_NAME_BYTES])
{
    (void)scan_past(text, '\0');
    size_t length =
        strspn(text->at, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
    if (!length || isdigit((unsigned char)*text->at))
        return scan_fault(text, "a dimension's name (such as gpus)");
    if (length >= DIMENSION_NAME_BYTES)
        return fail(COVEY_LIMIT, "in \"%.200s\": a dimension's name may have %d characters at most",
                    text->whole, DIMENSION_NAME_BYTES - 1);
    memcpy(name, text->at, length);
    name[length] = '\0';
    text->at += length;
    return COVEY_OK;
}

/* Leaves `value` alone if there is no number. Large ones stop growing, well past every limit. */
static bool scan_number(scanner *text, uint32_t *value)
{
    (void)scan_past(text, '\0');
    if (!isdigit((unsigned char)*text->at))
        return false;
    for (*value = 0; isdigit((unsigned char)*text->at); text->at++)
        *value = *value > 99999999 ? 999999999 : *value * 10 + (uint32_t)(*text->at - '0');
    return true;
}

static covey_status scan_separator(scanner *text)
{
    return scan_past(text, ',') || scan_past(text, '\0') ? COVEY_OK : scan_fault(text, "a comma");
}

static covey_status name_check(const char *name, char copy[DIMENSION_NAME_BYTES])
{
    scanner text = {name ? name : "", name ? name : ""};
    COVEY_TRY(scan_name(&text, copy));
    return scan_past(&text, '\0') ? COVEY_OK : scan_fault(&text, "only a name");
}

/* ---- Shapes ---- */

static covey_status dimension_add(view *shape, const char *name, uint32_t size, uint32_t stride)
{
    view_level *top = &shape->levels[shape->depth - 1];
    uint32_t other;
    if (dimension_find(shape, name, &other))
        return fail(COVEY_INVALID, "the mesh would have two dimensions named \"%s\"", name);
    if (top->dims == MESH_DIMENSIONS)
        return fail(COVEY_LIMIT, "a mesh may have %d dimensions at most", MESH_DIMENSIONS);
    if (!size)
        return fail(COVEY_INVALID, "the dimension \"%s\" would be empty", name);
    if ((uint64_t)level_size(top) * size > MESH_RANKS)
        return fail(COVEY_LIMIT, "a mesh may have %u ranks at most", MESH_RANKS);
    memcpy(shape->names[top->dims], name, strlen(name) + 1);
    top->sizes[top->dims] = size;
    top->strides[top->dims++] = stride;
    return COVEY_OK;
}

covey_status view_make(const view *outer, const char *shape_text, view *made)
{
    *made = (view){.depth = 1};
    for (uint32_t i = 0; outer && i < view_top(outer)->dims; i++)
        COVEY_TRY(dimension_add(made, outer->names[i], view_top(outer)->sizes[i], 0));
    scanner text = {shape_text ? shape_text : "", shape_text ? shape_text : ""};
    while (!scan_past(&text, '\0')) {
        char name[DIMENSION_NAME_BYTES];
        uint32_t size;
        COVEY_TRY(scan_name(&text, name));
        if (!scan_past(&text, '=') || !scan_number(&text, &size))
            return scan_fault(&text, "=SIZE");
        COVEY_TRY(dimension_add(made, name, size, 0));
        COVEY_TRY(scan_separator(&text));
    }
    view_level *level = made->levels;
    for (uint32_t i = level->dims, stride = 1; i-- > 0; stride *= level->sizes[i])
        level->strides[i] = stride;
    return COVEY_OK;
}

/* Replaces a dimension by those of `with` (NULL: none), whose strides are in its units. */
static covey_status dimension_replace(view *shape, uint32_t dimension, const view *with)
{
    const view before = *shape;
    const view_level *old = view_top(&before);
    shape->levels[shape->depth - 1].dims = 0;
    for (uint32_t i = 0; i < old->dims; i++) {
        if (i != dimension)
            COVEY_TRY(dimension_add(shape, before.names[i], old->sizes[i], old->strides[i]));
        for (uint32_t j = 0; i == dimension && with && j < with->levels->dims; j++)
            COVEY_TRY(dimension_add(shape, with->names[j], with->levels->sizes[j],
                                    with->levels->strides[j] * old->strides[i]));
    }
    return COVEY_OK;
}

static covey_status slice_one(view *shape, scanner *text, uint32_t dimension)
{
    view_level *top = &shape->levels[shape->depth - 1];
    uint32_t size = top->sizes[dimension], start = 0, stop = size, step = 1;
    bool has_start = scan_number(text, &start), range = scan_past(text, ':');
    if (!has_start && !range)
        return scan_fault(text, "INDEX or START:STOP:STEP");
    if (range)
        (void)scan_number(text, &stop);
    if (range && scan_past(text, ':'))
        (void)scan_number(text, &step);
    if (start >= size || stop > size)
        return fail(COVEY_OUT_OF_BOUNDS, "in \"%.200s\": \"%s\" has only %u ranks", text->whole,
                    shape->names[dimension], size);
    if (start >= stop || !step)
        return fail(COVEY_INVALID, "in \"%.200s\": no rank of \"%s\" is selected", text->whole,
                    shape->names[dimension]);
    top->offset += start * top->strides[dimension];
    top->sizes[dimension] = (stop - start - 1) / step + 1;
    top->strides[dimension] *= top->sizes[dimension] > 1 ? step : 1;
    return range ? COVEY_OK : dimension_replace(shape, dimension, NULL);
}

covey_status view_slice(view *shape, const char *selection)
{
    const view before = *shape;
    scanner text = {selection ? selection : "", selection ? selection : ""};
    for (uint32_t seen = 0; !scan_past(&text, '\0');) {
        char name[DIMENSION_NAME_BYTES];
        uint32_t dimension;
        COVEY_TRY(scan_name(&text, name));
        COVEY_TRY(view_dimension(&before, name, &dimension));
        if (seen & 1U << dimension)
            return fail(COVEY_INVALID, "in \"%.200s\": \"%s\" is selected twice", text.whole, name);
        seen |= 1U << dimension;
        if (!scan_past(&text, '='))
            return scan_fault(&text, "=");
        COVEY_TRY(view_dimension(shape, name, &dimension));
        COVEY_TRY(slice_one(shape, &text, dimension));
        COVEY_TRY(scan_separator(&text));
    }
    return COVEY_OK;
}

covey_status view_split(view *shape, const char *name, const char *into)
{
    uint32_t dimension;
    view parts;
    COVEY_TRY(view_dimension(shape, name, &dimension));
    COVEY_TRY(view_make(NULL, into, &parts));
    if (view_size(&parts) != view_top(shape)->sizes[dimension])
        return fail(COVEY_INVALID, "\"%s\" has %u ranks, but \"%.200s\" makes %u", name,
                    view_top(shape)->sizes[dimension], into ? into : "", view_size(&parts));
    return dimension_replace(shape, dimension, &parts);
}

/* Whether the level's ranks are evenly spaced, and by how much. */
static bool level_is_even(const view_level *level, uint32_t *stride)
{
    uint64_t span = 0;
    *stride = 1;
    for (uint32_t i = level->dims; i-- > 0;) {
        if (level->sizes[i] == 1)
            continue;
        if (!span)
            *stride = level->strides[i];
        else if (level->strides[i] != span)
            return false;
        span = (uint64_t)level->strides[i] * level->sizes[i];
    }
    return true;
}

covey_status view_flatten(view *shape, const char *name)
{
    char checked[DIMENSION_NAME_BYTES];
    COVEY_TRY(name_check(name, checked));
    uint32_t size = view_size(shape), stride;
    if (!level_is_even(view_top(shape), &stride)) {
        if (shape->depth == VIEW_LEVELS)
            return fail(COVEY_LIMIT,
                        "unevenly spaced ranks can be flattened %d times in a row at most",
                        VIEW_LEVELS - 1);
        shape->levels[shape->depth++] = (view_level){0};
        stride = 1;
    }
    shape->levels[shape->depth - 1].dims = 0;
    return dimension_add(shape, checked, size, stride);
}

covey_status view_rename(view *shape, const char *old_name, const char *name)
{
    uint32_t dimension;
    COVEY_TRY(view_dimension(shape, old_name, &dimension));
    view renamed = {1, {{0, 1, {view_top(shape)->sizes[dimension]}, {1}}}, {""}};
    COVEY_TRY(name_check(name, renamed.names[0]));
    return dimension_replace(shape, dimension, &renamed);
}

covey_status view_mask(const view *shape, const char *names, uint32_t *mask)
{
    *mask = 0;
    for (scanner text = {names, names}; !scan_past(&text, '\0');) {
        char name[DIMENSION_NAME_BYTES];
        uint32_t dimension;
        COVEY_TRY(scan_name(&text, name));
        COVEY_TRY(view_dimension(shape, name, &dimension));
        COVEY_TRY(scan_separator(&text));
        *mask |= 1U << dimension;
    }
    return COVEY_OK;
}

/* ---- On the wire ---- */

bool view_differ_only_along(const view *shape, uint32_t first, uint32_t second, uint32_t mask)
{
    for (uint32_t i = 0; i < view_top(shape)->dims; i++) {
        if (!(mask & 1U << i) &&
            view_coordinate(shape, first, i) != view_coordinate(shape, second, i))
            return false;
    }
    return true;
}

uint32_t view_size_along(const view *shape, uint32_t mask)
{
    uint32_t size = 1;
    for (uint32_t i = 0; i < view_top(shape)->dims; i++)
        size *= mask & 1U << i ? view_top(shape)->sizes[i] : 1;
    return size;
}

covey_status view_to_wire(const view *shape, arena *memory, Wire__View **message)
{
    struct {
        Wire__View view;
        char *names[MESH_DIMENSIONS];
        Wire__Level levels[VIEW_LEVELS], *pointers[VIEW_LEVELS];
    } *made = arena_alloc(memory, sizeof *made);
    if (!made)
        return fail_no_memory();
    wire__view__init(&made->view);
    made->view.dimensions = made->names;
    made->view.n_dimensions = view_top(shape)->dims;
    made->view.levels = made->pointers;
    made->view.n_levels = shape->depth;
    for (uint32_t i = 0; i < view_top(shape)->dims; i++)
        made->names[i] = (char *)shape->names[i];
    for (uint32_t i = 0; i < shape->depth; i++) {
        Wire__Level *level = made->pointers[i] = &made->levels[i];
        wire__level__init(level);
        level->offset = shape->levels[i].offset;
        level->n_sizes = level->n_strides = shape->levels[i].dims;
        level->sizes = (uint32_t *)shape->levels[i].sizes;
        level->strides = (uint32_t *)shape->levels[i].strides;
    }
    *message = &made->view;
    return COVEY_OK;
}

static bool level_from_wire(const Wire__Level *message, uint32_t bound, view_level *level)
{
    if (message->n_sizes > MESH_DIMENSIONS || message->n_strides != message->n_sizes)
        return false;
    *level = (view_level){.offset = message->offset, .dims = (uint32_t)message->n_sizes};
    uint64_t span = 0;
    for (size_t i = level->dims; i-- > 0;) {
        level->sizes[i] = message->sizes[i];
        level->strides[i] = message->strides[i];
        if (!level->sizes[i] || (level->sizes[i] > 1 && level->strides[i] <= span))
            return false;
        span += (uint64_t)(level->sizes[i] - 1) * level->strides[i];
        if (span >= bound)
            return false;
    }
    return level->offset + span < bound;
}

covey_status view_from_wire(const Wire__View *message, uint32_t bound, view *shape)
{
    bool sound = message && message->n_levels && message->n_levels <= VIEW_LEVELS;
    *shape = (view){.depth = sound ? (uint32_t)message->n_levels : 1};
    for (uint32_t i = 0; sound && i < shape->depth; i++) {
        sound = level_from_wire(message->levels[i], bound, &shape->levels[i]);
        bound = sound ? level_size(&shape->levels[i]) : 0;
    }
    sound = sound && message->n_dimensions == view_top(shape)->dims;
    for (size_t i = 0; sound && i < message->n_dimensions; i++)
        sound = name_check(message->dimensions[i], shape->names[i]) == COVEY_OK;
    return sound ? COVEY_OK : fail(COVEY_CORRUPT, "the mesh's shape is malformed");
}
