/* First, since it has parameters that are named as the globals of owner.h are. */
#include "rdma/link/backends.h"

#include "tests/verbs/owner.h"

#include <sys/prctl.h>
#include <unistd.h>

#define NOBODY 65534

covey_transport *transport;

static covey_status on_another_host(const covey_pair *pair, covey_device local, covey_device remote)
{
    (void)pair, (void)local, (void)remote;
    return covey_fail(COVEY_UNAVAILABLE, "the peer is on another host");
}

static void transport_create(const char *devices, bool chooses)
{
    assert_true(setenv("COVEY_VERBS_DEVICES", devices, 1) == 0);
    assert_ok(covey_transport_create(
        COVEY_OPTIONS(covey_transport_options, .backend = chooses ? NULL : "verbs"), &transport));
    transport->backends->slots[backend_find(transport, "shm")].table.serves = on_another_host;
    transport->backends->slots[backend_find(transport, "cuda")].table.serves = on_another_host;
}

void transport_start(const char *devices)
{
    transport_create(devices, false);
}

covey_buffer *buffer_new(uint64_t bytes)
{
    covey_buffer *buffer;
    assert_ok(covey_buffer_register(transport, pages(bytes), bytes, NULL, &buffer));
    return buffer;
}

void invite(test_child *other)
{
    uint8_t bytes[COVEY_BIND_BYTES] = {0};
    size_t length;
    assert_ok(covey_transport_bind(transport, bytes, &length));
    child_send(other, bytes, sizeof bytes);
    child_send(other, &length, sizeof length);
}

void accept_invitation(test_child *other)
{
    uint8_t bytes[COVEY_BIND_BYTES];
    size_t length;
    child_receive(other, bytes, sizeof bytes);
    child_receive(other, &length, sizeof length);
    assert_ok(covey_finish(covey_transport_connect(transport, bytes, length, 0, NULL)));
}

/* ---- The child ---- */

void become_nobody(rlim_t memlock)
{
    assert_true(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){memlock, memlock}) == 0);
    assert_true(setresuid(NOBODY, NOBODY, NOBODY) == 0);
    assert_true(prctl(PR_SET_DUMPABLE, 1) == 0);
}

static void owner_main(test_child *parent, void *arg)
{
    const host_setup *setup = arg;
    uint8_t *data = pages(32 * MIB);
    covey_buffer *buffer = NULL;
    if (setup->memlock)
        become_nobody(setup->memlock);
    rig.node = setup->node;
    rig.gpu = setup->on_gpu ? data : NULL;
    rig.gpu_bytes = MIB;
    rig.dmabuf = true;
    rig.gpu_needs_flush = setup->gpu_needs_flush;
    rig.connects_held = setup->connects_held;
    transport_create(setup->devices, setup->chooses);
    invite(parent);
    for (order next; child_try_receive(parent, &next, sizeof next);) {
        if (next.kind == RENEW) {
            assert_ok(covey_finish(covey_buffer_drop(buffer, 0)));
            assert_ok(covey_buffer_register(transport, data, next.value, NULL, &buffer));
            child_send(parent, covey_buffer_handle(buffer), sizeof(covey_handle));
            continue;
        }
        if (next.kind == RELEASE)
            rig.connects_held = false;
        if (next.kind == NOTICE)
            assert_ok(covey_finish(covey_wait_for_write(transport, TAG, 1, NULL, 0, 0)));
        uint64_t answer = next.kind == PINNED ? pinned_bytes()
                          : next.kind == GPU_FLUSHES
                              ? rig.gpu_flushes
                              : pattern_holds(data, covey_buffer_view(buffer).bytes, next.value);
        child_send(parent, &answer, sizeof answer);
    }
    covey_transport_destroy(transport);
}

test_child owner;

void hosts_start(host_setup writer, host_setup target)
{
    owner = child_start(owner_main, &target, sizeof target);
    rig.node = writer.node;
    transport_create(writer.devices, writer.chooses);
    accept_invitation(&owner);
}

void owner_start(rlim_t memlock)
{
    hosts_start(
        (host_setup){.devices = "rxe0"},
        (host_setup){.devices = "rxe0,rxe1", .memlock = memlock == RLIM_INFINITY ? 0 : memlock});
}

void owner_finish(void)
{
    covey_transport_destroy(transport);
    child_finish(&owner);
    cr_assert_eq(pinned_bytes(), 0);
}

void owner_tell(order next)
{
    child_send(&owner, &next, sizeof next);
}

uint64_t owner_answer(void)
{
    uint64_t answer;
    child_receive(&owner, &answer, sizeof answer);
    return answer;
}

uint64_t owner_ask(order next)
{
    owner_tell(next);
    return owner_answer();
}

covey_handle owner_renew(uint64_t bytes)
{
    covey_handle handle;
    owner_tell((order){RENEW, bytes});
    child_receive(&owner, &handle, sizeof handle);
    return handle;
}

covey_future *write_pattern(covey_buffer *source, const covey_handle *target, uint64_t seed)
{
    pattern_fill(covey_buffer_data(source), covey_buffer_view(source).bytes, seed);
    return covey_write(covey_buffer_view(source), target, 0, NULL);
}

bool write_and_check(covey_buffer *source, const covey_handle *target)
{
    static uint64_t seed = 100;
    uint64_t before = bytes_to_rxe1();
    assert_ok(covey_finish(write_pattern(source, target, ++seed)));
    cr_assert(owner_ask((order){CHECK, seed}));
    return bytes_to_rxe1() - before > MIB / 4;
}

void drop_roce_matching(const char *filter)
{
    network(test_format("for port in port0 port1; do tc qdisc add dev $port ingress;"
                        "tc filter add dev $port ingress protocol ip u32 match ip protocol 17 0xff "
                        "match ip dport 4791 0xffff %s action drop; done",
                        filter));
}

void drop_roce(void)
{
    drop_roce_matching("");
}

void restore_network(void)
{
    if (getenv("SOFTROCE_GUEST") && getuid() != NOBODY)
        network("ip link set veth1 up; tc qdisc replace dev veth0 root noqueue;"
                "tc qdisc replace dev port1 root noqueue; ip link set port1 mtu 4200;"
                "for port in port0 port1; do tc qdisc delete dev $port ingress || :; done");
}
