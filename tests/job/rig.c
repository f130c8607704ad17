/* These come first, since their parameters would shadow the rig's `runtime`. */
#include "actors/job/job.h"
#include "base/limits.h"
#include "net/peer.h"
#include "rdma/transfer/snapshot.h"

#include "tests/job/rig.h"

#include <stdlib.h>

#define MOST_HOSTS 64

covey_procs *rig_procs(const char *per_host)
{
    raise_descriptor_limit();
    if (!covey_hosts(root))
        assert_ok(covey_runtime_join(runtime, NULL, NULL));
    covey_procs *procs;
    assert_ok(covey_procs_spawn(covey_hosts(root), per_host, PROC_OPTIONS, &procs));
    return procs;
}

/* -1 until it is up. */
static int link_kind_now(net_peer *other)
{
    lock_take(&other->lock);
    int kind = other->connection.link ? (int)link_kind_of(other->connection.link) : -1;
    lock_drop(&other->lock);
    return kind;
}

link_kind rig_link_kind(covey_runtime *from, covey_ref to)
{
    net_peer *other;
    assert_ok(net_peer_get(from->network, &to, &other));
    int kind = link_kind_now(other);
    net_peer_release(other);
    assert_true(kind >= 0);
    return (link_kind)kind;
}

/* No actor sees these frames, and each is answered. */
static bool link_is_warm(net_peer *other)
{
    static const uint8_t filler[8 << 10];
    frame sync = {.header = {.kind = FRAME_SYNC, .call = UINT64_MAX},
                  .payload = {.data = filler, .length = sizeof filler}};
    int kind = link_kind_now(other);
    if (kind == LINK_UNIX)
        net_peer_send(other, &sync, ORDER_NONE, false);
    return kind == LINK_RING;
}

void rig_link_warm(covey_ref to)
{
    net_peer *other;
    assert_ok(net_peer_get(runtime->network, &to, &other));
    assert_eventually(link_is_warm(other));
    net_peer_release(other);
}

static covey_procs *procs_warm_if_asked(covey_procs *procs)
{
    bool warms = getenv("TEST_RINGS") && covey_mesh_size(covey_hosts(root)) == 1;
    for (size_t rank = 0; warms && rank < covey_mesh_size(procs); rank++)
        rig_link_warm(covey_mesh_ref(procs, rank));
    return procs;
}

covey_mesh *rig_mesh(const char *per_host, const covey_mesh_options *options)
{
    covey_mesh *mesh;
    assert_ok(covey_mesh_spawn(procs_warm_if_asked(rig_procs(per_host)), &probe, options, &mesh));
    return mesh;
}

/* A test's first two probes share a proc, and so a link. */
covey_ref rig_probe(const covey_actor_type *type, uint64_t mailbox_bytes)
{
    static covey_procs *procs;
    covey_mesh *mesh;
    procs = procs ? procs : procs_warm_if_asked(rig_procs(NULL));
    assert_ok(covey_mesh_spawn(
        procs, type, COVEY_OPTIONS(covey_mesh_options, .mailbox_bytes = mailbox_bytes), &mesh));
    return covey_mesh_ref(mesh, 0);
}

static covey_runtime *agent_start(const shared_secret *secret)
{
    covey_runtime *own;
    assert_ok(covey_runtime_create(NULL, &own));
    agent_options options = {
        .secret = *secret, .bind = address_loopback(), .advertise = address_loopback()};
    assert_ok(job_join_as_agent(own, &options));
    return own;
}

static void agent_run(test_child *parent, void *secret)
{
    covey_runtime *own = agent_start(secret);
    covey_ref self = covey_self(covey_runtime_root(own));
    child_send(parent, &self, sizeof self);
    assert_ok(covey_finish(covey_runtime_ended(own)));
    covey_runtime_destroy(own);
}

static void controller_start(shared_secret *secret, const covey_ref *agents, size_t count)
{
    Covey__Ref refs[MOST_HOSTS], *hosts[MOST_HOSTS];
    for (size_t i = 0; i < count; i++)
        hosts[i] = ref_message(agents[i], &refs[i]);
    Wire__Bootstrap bootstrap = WIRE__BOOTSTRAP__INIT;
    bootstrap.secret = (ProtobufCBinaryData){SECRET_BYTES, secret->bytes};
    bootstrap.hosts = hosts;
    bootstrap.n_hosts = count;
    int fd;
    assert_ok(bootstrap_write(&bootstrap, &fd));
    assert_true(setenv("COVEY_TICKET_FD", test_format("%d", fd), 1) == 0);
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
}

static void hosts_start(test_child *agents, size_t count, const char *controller_lease)
{
    shared_secret secret;
    covey_ref roots[MOST_HOSTS];
    assert_true(count <= MOST_HOSTS);
    assert_ok(secret_generate(&secret));
    for (size_t i = 0; i < count; i++)
        agents[i] = child_start(agent_run, &secret, sizeof secret);
    for (size_t i = 0; i < count; i++)
        child_receive(&agents[i], &roots[i], sizeof *roots);
    assert_true(!controller_lease || setenv("COVEY_LEASE", controller_lease, 1) == 0);
    controller_start(&secret, roots, count);
}

void rig_start_hosts(test_child *agents, size_t count)
{
    hosts_start(agents, count, NULL);
}

void rig_start_hosts_with_leases(test_child *agents, size_t count, const char *theirs,
                                 const char *own)
{
    assert_true(setenv("COVEY_LEASE", theirs, 1) == 0);
    hosts_start(agents, count, own);
}

void rig_start_hosts_within(covey_runtime **agents, size_t count)
{
    shared_secret secret;
    covey_ref roots[MOST_HOSTS];
    assert_true(count <= MOST_HOSTS);
    assert_ok(secret_generate(&secret));
    for (size_t i = 0; i < count; i++)
        roots[i] = covey_self(covey_runtime_root(agents[i] = agent_start(&secret)));
    controller_start(&secret, roots, count);
}

covey_mesh *slice_of(const covey_mesh *mesh, const char *selection)
{
    covey_mesh *slice;
    assert_ok(covey_mesh_slice(mesh, selection, &slice));
    return slice;
}

pid_t pid_of(const covey_mesh *mesh, size_t rank)
{
    return (pid_t)value_of(CALL_ONE(mesh, rank, ORDER(.verb = VERB__WHO)), 0);
}

size_t buffer_count(covey_transport *transport)
{
    transport_snapshot now;
    assert_ok(transport_snapshot_take(transport, &now));
    size_t count = now.buffers;
    transport_snapshot_free(&now);
    return count;
}

void agents_finish(test_child *agents, size_t count)
{
    rig_finish();
    for (size_t i = 0; i < count; i++) {
        if (agents[i].pid)
            child_finish(&agents[i]);
    }
}

typedef struct {
    covey_runtime *from;
    covey_ref to;
    net_address address; /* out: where `to` listens */
} link_ends;

static void link_cut_on_loop(void *arg)
{
    link_ends *ends = arg;
    net_peer *other;
    assert_ok(net_peer_get(ends->from->network, &ends->to, &other));
    ends->address = other->connection.address;
    net_peer_lose(other, "the link was cut");
    net_peer_release(other);
}

net_address rig_link_cut(covey_runtime *from, covey_ref to)
{
    link_ends ends = {.from = from, .to = to};
    loop_call(from->loop, link_cut_on_loop, &ends);
    return ends.address;
}
