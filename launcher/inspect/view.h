/* A survey for people, for scripts and for Prometheus. */
#pragma once

#include "launcher/inspect/survey.h"

#include <jansson.h>
#include <stdio.h>

typedef struct {
    FILE *terminal;        /* decides about colour */
    const survey *earlier; /* gives rates; may be NULL */
    bool all;              /* lists idle actors however many there are */
    size_t width;          /* to cut lines at; 0 for no limit */
} tree_options;

#define TREE_HEADER_LINES 2

void tree_print(FILE *out, const survey *taken, const tree_options *options);

/* NULL if memory has run out. */
json_t *survey_json(const survey *taken);

void surveys_print_prometheus(const survey *surveys, size_t count);
