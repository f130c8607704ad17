/* One runtime for each test, and probes to try things on. */
#pragma once

#include "tests/actor/probe.h"
#include "tests/support/support.h"

extern covey_runtime *runtime;
extern covey_ctx *root;

/* Failures that reach the root are handled, and kept for rig_failure(). */
void rig_start(void);

/* Fails the test if a failure was heard that it did not ask for. */
void rig_finish(void);

/* Waits for the next failure. It lives as long as the test. */
const covey_failure *rig_failure(void);

/* Each suite's own: a probe in this process, or in another. `mailbox_bytes` may be 0. */
covey_ref rig_probe(const covey_actor_type *type, uint64_t mailbox_bytes);

/* Waits for a Number, or for integer `at` of a covey.Values, and releases the future. */
int64_t number_of(covey_future *call);
int64_t value_of(covey_future *call, size_t at);

#define CALL(to, message) covey_call(root, (to), (message), PATIENCE)

/* The same, tried until the receiver has room. */
covey_future *call_when_room(covey_ref to, const ProtobufCMessage *message);

/* A place where probes told to BLOCK wait. */
const char *gate_create(void);
void gate_await(const char *gate, size_t blocked);
void gate_open(const char *gate);

#define BLOCK_AT(gate) ORDER(.verb = VERB__BLOCK, .text = (char *)(gate))
