/*
 * Shapes and slices. Each line changes the mesh of the line before, by its first character:
 *   m SHAPE   / SELECTION   s NAME INTO   f NAME   r OLD NEW   g NAMES
 * make, slice, split, flatten, rename and group; and `w`, in notation.h's form, reads a wire.View.
 */
#include "actors/shape/view.h"
#include "tests/fuzz/notation.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>
#include <string.h>

#define RANKS_SAMPLED 24

static void view_check(const view *shape)
{
    uint32_t size = view_size(shape), found;
    expect(size && size <= MESH_RANKS && view_resolve(shape, size - 1) < MESH_RANKS);
    for (uint32_t rank = 0; rank < size; rank += 1 + size / RANKS_SAMPLED) {
        expect(!rank || view_resolve(shape, rank - 1) < view_resolve(shape, rank));
        expect(view_find(shape, view_resolve(shape, rank), &found) && found == rank);
    }
    arena memory = {0};
    Wire__View *message;
    view copy;
    expect_ok(view_to_wire(shape, &memory, &message));
    expect_ok(view_from_wire(message, MESH_RANKS, &copy));
    expect(view_size(&copy) == size);
    expect(view_resolve(&copy, size / 2) == view_resolve(shape, size / 2));
    arena_clear(&memory);
}

/* A slice has some of its parent's ranks; the other changes keep each rank where it was. */
static void change_check(const view *parent, const view *child, bool sliced)
{
    uint32_t size = view_size(child), found;
    expect(sliced || size == view_size(parent));
    for (uint32_t rank = 0; rank < size; rank += 1 + size / RANKS_SAMPLED)
        expect(view_find(parent, view_resolve(child, rank), &found) && (sliced || found == rank));
}

static covey_status wire_read(const char *line, view *shape)
{
    covey_status status = COVEY_OK;
    for (script step = script_open(line, strlen(line)); script_next(&step);) {
        arena memory = {0};
        const Wire__View *message;
        status =
            decode_message(&wire__view__descriptor, step.bytes, step.length, &memory, &message);
        if (status == COVEY_OK)
            status = view_from_wire(message, MESH_RANKS, shape);
        arena_clear(&memory);
    }
    return status;
}

static covey_status line_apply(char *line, view *shape)
{
    char *rest = line + 1 + strspn(line + 1, " "), *first;
    uint32_t mask;
    switch (*line) {
    case 'w':
        return wire_read(line, shape);
    case 'm':
        return view_make(NULL, rest, shape);
    case 's':
        first = strsep(&rest, " ");
        return view_split(shape, first, rest);
    case 'r':
        first = strsep(&rest, " ");
        return view_rename(shape, first, rest);
    case 'f':
        return view_flatten(shape, rest);
    case 'g':
        return view_mask(shape, rest, &mask);
    default:
        return view_slice(shape, rest);
    }
}

bool fuzz_meshes(const char *input, size_t size)
{
    char *text = strndup(input, size), *rest;
    view shape = {.depth = 1};
    bool sound = true;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        view changed = shape;
        if (!taken(line_apply(line, &changed))) {
            sound = false;
            continue;
        }
        view_check(&changed);
        if (*line != 'w' && *line != 'm')
            change_check(&shape, &changed, !strchr("srfg", *line));
        shape = changed;
    }
    free(text);
    return sound;
}
