/* Hosts as people list them: on a command line, in Slurm's ranges, and in MPI's host files. */
#pragma once

#include "base/array.h"
#include <covey/status.h>

typedef struct {
    char name[256]; /* an IPv6 address has no brackets */
    char user[64];  /* may be empty */
    uint16_t port;  /* 0 if none was given */
    bool drained;   /* it has no slots; never so in a list */
} listed_host;

/* In order of first mention, without repeats. All zero is empty. */
typedef struct {
    ARRAY(listed_host) listed;

    /* Set it first: the number after a colon is a port. Otherwise it counts slots, as for MPI. */
    bool colon_is_port;

    struct json_t *seen;
    size_t words, mentions, usable; /* the last counts mentions that have slots */
} host_list;

/* Adds "a,b user@c node[01-04,7] [::1]:2". Meshes give the shape, so slots matter only if there
 * are none: such a host is left out. */
covey_status host_list_add(host_list *list, const char *text);

/* Adds a host file, whose errors name the line. */
covey_status host_list_add_file(host_list *list, const char *path);

/* Whether it has this name, in any case, with no port. */
bool host_list_has(const host_list *list, const char *name);

void host_list_clear(host_list *list);
