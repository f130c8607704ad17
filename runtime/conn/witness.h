/*
 * A process that a debugger has stopped is silent, but not dead. On its own host anyone can see
 * that in /proc. Other hosts ask its *witness*: a port of its agent, or for a controller of its
 * launcher, that looks in /proc for them.
 */
#pragma once

#include "conn/pending.h"
#include "wire/liveness.pb-c.h"

typedef struct witness_port witness_port;

/* Listens at `address`, which gets the port. Any thread. */
covey_status witness_start(event_loop *loop, const shared_secret *secret, net_address *address,
                           witness_port **started);

/* On the loop, or after it has stopped. Accepts NULL. */
void witness_close(witness_port *self);

Wire__Address witness_address_message(const net_address *address);
net_address witness_address_of(const Wire__Address *message);

/* This process's PID namespace, or 0. */
uint64_t own_pid_namespace(void);

/* As ps shows it: 't' in a debugger, 'T' stopped. 0 unless that process can be seen from here. */
char process_state(uint32_t pid, uint64_t pid_namespace);

/* One question at a time. Zero it and set `vouched`, which runs on the loop after a yes. */
typedef struct witness_inquiry {
    void (*vouched)(struct witness_inquiry *inquiry);
    pending_set set;
    pending_conn *pending;
} witness_inquiry;

/* On the loop, as is the next. Does nothing while an earlier question is open. */
void witness_ask(witness_inquiry *inquiry, event_loop *loop, const shared_secret *secret,
                 const net_address *address, const Wire__Testimony *question,
                 covey_duration patience);
void witness_cancel(witness_inquiry *inquiry);
