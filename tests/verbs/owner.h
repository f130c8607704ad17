/* This process's transport, and a child that owns the target of its transfers. */
#pragma once

#include "tests/verbs/rig.h"

#include <sys/resource.h>

#define TAG 7

extern covey_transport *transport;
extern test_child owner;

/* A transport that has only `verbs`, on these devices. */
void transport_start(const char *devices);
covey_buffer *buffer_new(uint64_t bytes);

/* The two halves of connecting a parent's transport and its child's. */
void invite(test_child *other);
void accept_invitation(test_child *other);

void become_nobody(rlim_t memlock);

/* What one of the two processes has. */
typedef struct {
    char devices[16];
    int node;       /* of its memory; see rig.h */
    bool chooses;   /* between `verbs` and `tcp`, as if the other were on another host */
    rlim_t memlock; /* 0 for no limit */
    bool on_gpu, gpu_needs_flush;
    bool connects_held; /* until RELEASE */
} host_setup;

void hosts_start(host_setup writer, host_setup target);

/* With rxe0 alone here, one lane stays inside that device and the other crosses the switch. */
void owner_start(rlim_t memlock);
void owner_finish(void);

typedef struct {
    enum {
        RENEW,  /* drops the buffer, registers `value` bytes, and answers with the handle */
        CHECK,  /* that it holds the pattern `value` */
        NOTICE, /* the same, the moment a notification comes */
        PINNED,
        GPU_FLUSHES,
        RELEASE,
    } kind;
    uint64_t value;
} order;

void owner_tell(order next);
uint64_t owner_answer(void);
uint64_t owner_ask(order next);
covey_handle owner_renew(uint64_t bytes);

covey_future *write_pattern(covey_buffer *source, const covey_handle *target, uint64_t seed);

/* Returns whether the write used a lane that crosses the switch. */
bool write_and_check(covey_buffer *source, const covey_handle *target);

/* Has the switch drop RoCE's packets, and no others; or only those that also match `filter`. */
void drop_roce(void);
void drop_roce_matching(const char *filter);
void restore_network(void);
