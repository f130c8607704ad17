/* Hosts as people list them: on a command line, in Slurm's ranges, and in MPI's host files. */
#pragma once

#include "base/array.h"
#include <covey/status.h>

typedef struct {
    char name[256]; /* an IPv6 address has no brackets */
    char user[64];  /* may be empty */
    uint16_t port;  /* 0 if none was given */
} listed_host;

/* In order of first mention, without repeats. All zero is empty. */
typedef struct {
    ARRAY(listed_host) listed;

    /* Set it first: the number after a colon is a port. Otherwise it counts slots, as for MPI. */
    bool colon_is_port;

    struct json_t *seen;
    size_t words, mentions;
} host_list;

/* Adds "a,b user@c node[01-04,7] [::1]:2". Slots are read and ignored: meshes give the shape. */
covey_status host_list_add(host_list *list, const char *text);

/* Adds a host file, whose errors name the line. */
covey_status host_list_add_file(host_list *list, const char *path);

void host_list_clear(host_list *list);
