/* Which addresses two RDMA ports use with each other. Pure functions over GID tables. */
#pragma once

#include <covey/status.h>
#include <ifaddrs.h>
#include <infiniband/verbs.h>

#define GID_LIST_MAX 8
#define GID_TEXT_BYTES 64

/* Best first. Two GIDs work together only if they are of one kind. The numbers are on the wire. */
typedef enum {
    GID_INFINIBAND,
    GID_IPV4,
    GID_IPV6,
    GID_IPV4_LINK_LOCAL,
    GID_IPV6_LINK_LOCAL,
    GID_ROCE_V1,
    GID_UNUSED,
} gid_kind;

typedef struct {
    union ibv_gid gid;
    uint32_t index;
    gid_kind kind;
} gid_address;

/* The addresses that a port offers, best first. */
typedef struct {
    gid_address entries[GID_LIST_MAX];
    size_t count;
} gid_list;

/*
 * A RoCE port's table has the addresses of every network namespace that shares the NIC, and some
 * drivers refuse those of another. Moves the entries that are among `own` to the front, and returns
 * how many they are. If there is none, as in a container without the NIC's interface, it keeps all.
 */
size_t gid_keep_own(struct ibv_gid_entry *table, size_t count, const struct ifaddrs *own);

/*
 * Shortlists a port's table, which may have holes, keeping some of every kind. With `forced` other
 * than -1 the list holds that index alone. It may come out empty.
 */
gid_list gid_shortlist(const struct ibv_gid_entry *table, size_t count, int forced);

typedef struct {
    size_t ours, theirs; /* positions in the two lists */
    bool same_subnet;    /* judged from the addresses alone, as /24 or /64 */
} gid_match;

/* The best pair of one kind, by the longest shared prefix. False if there is none. */
bool gid_choose(const gid_list *ours, const gid_list *theirs, gid_match *match);

/* Whether a pair of this kind gets through a router. */
bool gid_is_routable(gid_kind kind);

/* Such as "192.0.2.1 (RoCE v2)". Returns `text`. */
char *gid_text(const gid_address *address, char text[GID_TEXT_BYTES]);
