/* Matching a subscriber's tensors with its sources', by name. */
#pragma once

#include "actors/weights/shadow.h"

typedef struct {
    const covey_tensors *local;
    const Covey__Tensors *const *sources;
    size_t source_count;
    const char *where; /* the sources, in words: "at the publishers" */
    uint64_t *logged;  /* a hash of the last list of mismatches that went to the log */
} match_request;

typedef struct {
    covey_dtype *items;
    size_t count;
} dtype_list;

/* Where a list has no dtype to give, it has NO_DTYPE. */
typedef struct {
    dtype_list *taken;   /* by source, then by its block: the local dtype of that name */
    covey_dtype *narrow; /* by local position: the sources' dtype, if that is narrower */
    size_t source_count;
    bool widens; /* some block has such a dtype */
    bool sources_convert;
} tensor_match;

/*
 * Fails if a local tensor is missing at the sources, has another shape there, or has a dtype that
 * does not convert. The error lists as many as it can hold, and the log gets any longer list.
 */
covey_status match_create(const match_request *request, tensor_match *match);

/* Accepts all zero. */
void match_clear(tensor_match *match);
