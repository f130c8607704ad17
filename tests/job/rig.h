/* The actor rig, joined to a job. */
#pragma once

#include "conn/address.h"
#include "net/link.h"
#include "tests/actor/rig.h"

#define PROC_OPTIONS COVEY_OPTIONS(covey_procs_options, .command = ARGS(PROC_PROGRAM))

/* After rig_start(): procs on every host, in a job of this host alone unless one has been joined.
 */
covey_procs *rig_procs(const char *per_host);

/* The same, with a probe on each. */
covey_mesh *rig_mesh(const char *per_host, const covey_mesh_options *options);

/* rig_start(), in a job of `count` agents that are processes of their own on loopback. */
void rig_start_hosts(test_child *agents, size_t count);

/* The same, with one COVEY_LEASE for the agents and their procs, and another for this process. */
void rig_start_hosts_with_leases(test_child *agents, size_t count, const char *theirs,
                                 const char *own);

/* The same with agents in this process, which the caller destroys. */
void rig_start_hosts_within(covey_runtime **agents, size_t count);

/* rig_finish(), and then child_finish() for each agent that has a pid. */
void agents_finish(test_child *agents, size_t count);

/* Has `from` give up its link to that process. Gives the address where that one listens. */
net_address rig_link_cut(covey_runtime *from, covey_ref to);

/* The kind of the link to that process, which must be up. */
link_kind rig_link_kind(covey_runtime *from, covey_ref to);

/*
 * Keeps the link to that process busy until it has moved to shared memory. With TEST_RINGS set,
 * rig_probe() does this, and so does rig_mesh() on one host.
 */
void rig_link_warm(covey_ref to);

/* A slice, which the caller releases. */
covey_mesh *slice_of(const covey_mesh *mesh, const char *selection);

pid_t pid_of(const covey_mesh *mesh, size_t rank);

#define CALL_ALL(mesh, message) covey_mesh_call(root, (mesh), (message), PATIENCE)
#define CALL_ONE(mesh, rank, message) covey_mesh_call_one(root, (mesh), (rank), (message), PATIENCE)

/* How many buffers the transport has registered. */
size_t buffer_count(covey_transport *transport);
