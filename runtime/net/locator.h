/*
 * A proc's references carry its agent's port, so that they exist before the proc does. To reach the
 * proc by TCP, a process first asks the agent for the proc's own port.
 *
 * It has one connection to each agent for this, whatever the number of procs that it wants there.
 * So when N procs all dial each other, an agent's port gets N connections and not N squared.
 */
#pragma once

#include "net/peer.h"
#include "wire/job.pb-c.h"

/* On the loop, as are the rest. Leads to greeting_begin() with the port known, or to the loss. */
void locator_ask(net_peer *proc);

/* The agent's side: answers a hello of the kind LOCATE. */
covey_status locator_answer(network *net, pending_conn *pending, const Wire__Hello *question);

void locators_close(network *net);
