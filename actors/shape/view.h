/*
 * The shape of a mesh, as a plain value that maps its ranks to those of what it was cut from.
 *
 * A level is an offset, sizes and strides. Flattening ranks that are not evenly spaced needs one
 * more level on top. The mapping always rises with the rank.
 */
#pragma once

#include "base/decode.h"
#include "wire/job.pb-c.h"

#define MESH_DIMENSIONS 8
#define MESH_RANKS ((uint32_t)1 << 20)
#define DIMENSION_NAME_BYTES 32
#define VIEW_LEVELS 4

typedef struct {
    uint32_t offset, dims;
    uint32_t sizes[MESH_DIMENSIONS], strides[MESH_DIMENSIONS];
} view_level;

typedef struct {
    uint32_t depth;
    view_level levels[VIEW_LEVELS];
    char names[MESH_DIMENSIONS][DIMENSION_NAME_BYTES]; /* of the top level */
} view;

static inline const view_level *view_top(const view *shape)
{
    return &shape->levels[shape->depth - 1];
}

uint32_t view_size(const view *shape);
/* The rank in what the view was cut from. */
uint32_t view_resolve(const view *shape, uint32_t rank);

/* The rank that resolves to `target`, if there is one. */
bool view_find(const view *shape, uint32_t target, uint32_t *rank);

covey_status view_dimension(const view *shape, const char *name, uint32_t *dimension);
uint32_t view_coordinate(const view *shape, uint32_t rank, uint32_t dimension);

/* A dense view: the dimensions of `outer` (may be NULL), then those in `text`, as in "a=2,b=4". */
covey_status view_make(const view *outer, const char *text, view *made);

/* These change the view in place, and leave it undefined on failure. */
covey_status view_slice(view *shape, const char *selection);
covey_status view_split(view *shape, const char *name, const char *into);
covey_status view_flatten(view *shape, const char *name);
covey_status view_rename(view *shape, const char *old_name, const char *name);

/* One bit for each dimension in a list such as "hosts,gpus". */
covey_status view_mask(const view *shape, const char *names, uint32_t *mask);

/* Whether two ranks have the same coordinates, but for the dimensions in `mask`. */
bool view_differ_only_along(const view *shape, uint32_t first, uint32_t second, uint32_t mask);

/* How many ranks are alike in that way. */
uint32_t view_size_along(const view *shape, uint32_t mask);

/* A message that points into `shape` and `memory`. */
covey_status view_to_wire(const view *shape, arena *memory, Wire__View **message);

/* Checks that it resolves to ranks below `bound`. */
covey_status view_from_wire(const Wire__View *message, uint32_t bound, view *shape);
