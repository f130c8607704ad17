/*
 * What a Slurm job holds now, from `scontrol --details show job`. Its variables would not do: they
 * do not give each node's GPUs, and still list a node that has failed.
 */
#pragma once

#include "base/array.h"

#include <stdio.h>

#define NOT_HETEROGENEOUS (-1)

typedef struct {
    char name[256];
    int component; /* of a heterogeneous job */
    unsigned long gpus;
    char other_gres[256]; /* as --gres takes them; may be empty */
    bool is_uneven;       /* for the caller to set: its component's nodes hold unequal GRES */
} allocated_node;

/* In Slurm's order. Its owner frees `items`, even after a failure. */
typedef ARRAY(allocated_node) allocation;

/* Reads scontrol's output, in which other jobs of an array may stand beside `job`. */
covey_status allocation_parse(FILE *output, unsigned long job, allocation *nodes);

/* Asks for the job that SLURM_JOB_ID names. */
covey_status allocation_query(allocation *nodes);
