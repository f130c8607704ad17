/*
 * What a publisher prepares for those who read from it. A *reader* is a list of pieces of the
 * publisher's blocks, each in some dtype; subscribers with the same layout share one. Once for each
 * offer, one sweep over all readers' pieces fills their shadows, takes their digests and makes
 * their patches.
 */
#pragma once

#include "actors/weights/cells.h"
#include "actors/weights/patch_buffer.h"
#include "actors/weights/shadow.h"
#include "base/list.h"

typedef struct {
    uint32_t block;
    uint32_t position; /* of the subscriber's block, in its set's `order` */
    bool tied;         /* the subscriber needs only its digest */
    box area;
} reader_piece;

typedef struct {
    list_node node;
    uint64_t key;
    covey_dtype *dtypes; /* by block */
    ARRAY(reader_piece) pieces;
    uint64_t bytes; /* of a whole read */
    bool wants_patches;
    uint64_t asked;  /* the number of the last offer at which it was added or asked for */
    uint64_t closed; /* and of the last that a subscriber read to the end */

    /* From its last sweep. */
    uint64_t swept, version; /* the offer's number, and its version */
    bool has_base;           /* its shadows hold that version */
    bool records;            /* the cached sweep records its changes */
    uint64_t *digests;       /* by piece */
    patch_span patch;
} set_reader;

/* Zero it, and initialise `all`. */
typedef struct {
    shadows shadows;
    list_node all;
    uint64_t offer, version; /* the number of the present offer, from 1, and its version */
    cell_sweep cells;        /* for all readers; cleared when they change */
    covey_buffer *patches;
} readers;

/* Borrows the set, which may be NULL. Readers stay if it is like the one before. */
covey_status readers_bind(readers *self, const covey_tensors *set);

/* The set as a subscriber reads it: a shadow replaces each block that is `taken` narrower. */
covey_status readers_view(readers *self, const covey_dtype *taken, size_t count,
                          covey_tensors **view);

covey_status readers_add(readers *self, const Wire__AddReader *request, uint64_t *key);

/* Begins the next offer. The set's values must not change meanwhile. */
covey_status readers_sweep(readers *self, uint64_t version);

/* COVEY_NOT_FOUND for a reader that nobody has asked for in a while. */
covey_status readers_find(readers *self, uint64_t key, set_reader **found);

/* Catches up with the present offer, for a reader whose `swept` is not that. It gets no patch. */
covey_status reader_sweep_late(readers *self, set_reader *late);

/* Whether any subscriber that read the present offer has taken the block's name. */
bool readers_took(const readers *self, size_t block);
