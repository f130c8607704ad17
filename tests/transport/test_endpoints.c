/* Connecting, the choice of backend, and what the ports do with intruders. */
#include "base/limits.h"
#include "conn/handshake.h"
#include "rdma/engine/backend_support.h"
#include "rdma/peer/peer.h"
#include "tests/transport/rig.h"

#include <covey/backend.h>
#include <errno.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

typedef struct {
    covey_transport *transport;
    covey_buffer *buffer;
    covey_handle handle;
    uint8_t bind[COVEY_BIND_BYTES];
    size_t length;
} endpoint;

static endpoint endpoint_open(const covey_transport_options *options, uint8_t seed)
{
    endpoint made;
    assert_ok(covey_transport_create(options, &made.transport));
    assert_ok(covey_transport_bind(made.transport, made.bind, &made.length));
    made.buffer = side_buffer(&(side){made.transport, MEMORY_CALLER}, KIB, 0, seed);
    made.handle = *covey_buffer_handle(made.buffer);
    return made;
}

static covey_future *connect_to(const endpoint *from, const endpoint *to)
{
    return covey_transport_connect(from->transport, to->bind, to->length, PATIENCE, NULL);
}

static covey_status write_by(const endpoint *from, const endpoint *to, const char *backend)
{
    return covey_finish(covey_write(covey_buffer_view(from->buffer), &to->handle, 0,
                                    COVEY_OPTIONS(covey_transfer_options, .backend = backend)));
}

static void both_destroy(const endpoint *a, const endpoint *b)
{
    covey_transport_destroy(a->transport);
    covey_transport_destroy(b->transport);
}

Test(endpoints, one_connect_serves_both_ways_and_connected_tells_the_truth)
{
    endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
    covey_peer id;
    cr_assert_not(covey_transport_connected(a.transport, b.handle.owner));
    assert_ok(covey_finish(covey_transport_connect(a.transport, b.bind, b.length, 0, &id)));
    cr_assert(id == b.handle.owner && covey_transport_connected(a.transport, id));
    assert_ok(write_by(&b, &a, "tcp"));
    cr_assert(buffer_holds(a.buffer, 0, KIB, 2, 0));
    COVEY_AUTO covey_future *watch = covey_transport_monitor(a.transport, id);
    covey_transport_destroy(b.transport);
    assert_fails(covey_wait(watch), COVEY_PEER_LOST, "destroyed");
    cr_assert_not(covey_transport_connected(a.transport, id));
    assert_fails(write_by(&a, &b, NULL), COVEY_PEER_LOST, "cannot reach");
    covey_transport_destroy(a.transport);
}

static void connection_break(const endpoint *a, const endpoint *b)
{
    COVEY_AUTO covey_future *watch = covey_transport_monitor(b->transport, a->handle.owner);
    transport_lock(a->transport);
    peer_lose(map_get(&a->transport->peers->by_id, b->handle.owner), COVEY_PEER_LOST);
    transport_unlock(a->transport);
    assert_status(covey_wait(watch), COVEY_PEER_LOST);
}

Test(endpoints, a_side_dials_again_if_it_has_the_secret_and_is_told_the_remedy_if_not)
{
    endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
    assert_ok(covey_finish(connect_to(&a, &b)));
    connection_break(&a, &b);
    assert_fails(write_by(&b, &a, NULL), COVEY_DENIED, "covey_transport_connect()");
    assert_ok(write_by(&a, &b, NULL));
    assert_ok(covey_finish(connect_to(&b, &a)));
    connection_break(&a, &b);
    assert_ok(write_by(&b, &a, "tcp"));
    both_destroy(&a, &b);
}

Test(endpoints, a_negative_timeout_has_passed)
{
    endpoint a = endpoint_open(NULL, 1);
    assert_status(covey_finish(covey_write(covey_buffer_view(a.buffer), &a.handle, 0,
                                           COVEY_OPTIONS(covey_transfer_options, .timeout = -1))),
                  COVEY_DEADLINE);
    assert_status(covey_finish(covey_wait_for_write(a.transport, 1, 1, NULL, 0, INT64_MIN)),
                  COVEY_DEADLINE);
    covey_transport_destroy(a.transport);
}

Test(endpoints, that_dial_each_other_at_once_keep_one_connection)
{
    size_t before = 0;
    for (int round = 0; round < 30; round++) {
        endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
        covey_future *one = connect_to(&a, &b), *other = connect_to(&b, &a);
        assert_ok(covey_finish(one));
        assert_ok(covey_finish(other));
        assert_ok(write_by(&a, &b, "tcp"));
        assert_ok(write_by(&b, &a, "shm"));
        both_destroy(&a, &b);
        before = round ? before : count_descriptors();
    }
    assert_eventually(count_descriptors() == before);
}

Test(endpoints, a_handle_whose_address_has_a_new_owner_is_refused)
{
    static const uint8_t secret[COVEY_SECRET_BYTES] = "shared";
    endpoint a = endpoint_open(COVEY_OPTIONS(covey_transport_options, .secret = secret), 1);
    endpoint heir = endpoint_open(COVEY_OPTIONS(covey_transport_options, .secret = secret), 2),
             old = heir;
    old.handle.owner++;
    assert_fails(write_by(&a, &old, NULL), COVEY_PEER_LOST, "stale");
    cr_assert(buffer_holds(heir.buffer, 0, KIB, 2, 0));
    both_destroy(&a, &heir);
}

Test(endpoints, destroying_one_ends_its_futures_and_releases_its_memory)
{
    side local = side_open(false);
    far_end stopped = far_start();
    covey_handle target = far_buffer(&stopped, KIB, 0, 0);
    local.memory = MEMORY_CALLER;
    covey_range range = {.local = covey_buffer_view(side_buffer(&local, KIB, 0, 1)),
                         .remote = &target};
    covey_plan *plan;
    assert_ok(covey_plan_create(local.transport, COVEY_WRITE, &range, 1, &plan));
    process_stop(stopped.child.pid);
    covey_future *run = covey_plan_run(plan, NULL);
    covey_future *wait = covey_wait_for_write(local.transport, 1, 1, NULL, 0, COVEY_FOREVER);
    covey_transport_destroy(local.transport);
    assert_status(covey_finish(run), COVEY_STOPPED);
    assert_status(covey_finish(wait), COVEY_STOPPED);
    assert_status(covey_finish(covey_plan_run(plan, NULL)), COVEY_STOPPED);
    covey_plan_destroy(plan);
    child_kill(&stopped.child);
}

Test(endpoints, a_silent_peer_is_lost_after_the_lease_and_can_come_back)
{
    setenv("COVEY_LEASE", "1s", 1);
    pair_start();
    covey_buffer *buffer = side_buffer(&here, KIB, 0, 0);
    assert_ok(far_write(&far, covey_buffer_handle(buffer), 0, KIB, 1, 0));
    process_stop(far.child.pid);
    COVEY_AUTO covey_future *drop = covey_buffer_drop(buffer, COVEY_FOREVER);
    assert_fails(covey_finish(covey_transport_monitor(here.transport, far.id)), COVEY_PEER_LOST,
                 "COVEY_LEASE");
    assert_status(covey_wait_for(drop, 0), COVEY_PENDING);
    process_resume(far.child.pid);
    assert_ok(covey_wait(drop));
    assert_ok(far_write(&far, covey_buffer_handle(side_buffer(&here, KIB, 0, 0)), 0, KIB, 1, 0));
    pair_finish();
}

Test(endpoints, creating_one_starts_only_its_loop)
{
    covey_transport *first, *second;
    assert_ok(covey_transport_create(NULL, &first));
    size_t threads = count_threads();
    assert_ok(covey_transport_create(NULL, &second));
    cr_assert_eq(count_threads(), threads + 1);
    cr_assert_eq(count_mappings("libcuda"), 0);
    covey_transport_destroy(first);
    covey_transport_destroy(second);
}

Test(endpoints, bad_options_and_bytes_are_named)
{
    covey_transport *transport;
    assert_fails(covey_transport_create(COVEY_OPTIONS(covey_transport_options, .backend = "pigeon"),
                                        &transport),
                 COVEY_NOT_FOUND, "shm, verbs, tcp");
    endpoint a = endpoint_open(NULL, 1);
    assert_fails(covey_finish(covey_transport_connect(a.transport, a.bind, a.length - 1, 0, NULL)),
                 COVEY_INVALID, "covey_transport_bind");
    assert_fails(write_by(&a, &a, "pigeon"), COVEY_NOT_FOUND, "pigeon");
    assert_fails(write_by(&a, &a, "cuda"), COVEY_UNAVAILABLE, "cuda: ");
    covey_transport_destroy(a.transport);
}

/* ---- Falling back ---- */

static void process_vm_refuse(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    cr_assert_eq(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    cr_assert_eq(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}), 0);
}

Test(choice, falls_back_or_names_the_remedy_when_process_vm_writev_is_refused)
{
    setenv("TEST_REMOTE", "caller", 1);
    far = far_start_with("");
    process_vm_refuse();
    here = side_open_with(false, "");
    covey_view source = covey_buffer_view(side_buffer(&here, MIB, 0, 1));
    covey_handle target = far_buffer(&far, MIB, 0, 0);
    COVEY_AUTO covey_future *write = covey_write(source, &target, 0, NULL);
    assert_ok(covey_wait(write));
    cr_assert_str_neq(covey_transfer_backend(write, 0), "shm");
    assert_contains(covey_transfer_path(write, 0), "shm: process_vm_writev is refused");
    cr_assert(far_holds(&far, &target, 0, MIB, 1, 0));
    assert_fails(covey_finish(covey_write(source, &target, 0,
                                          COVEY_OPTIONS(covey_transfer_options, .backend = "shm"))),
                 COVEY_UNAVAILABLE, "covey_buffer_alloc()");
    pair_finish();
}

Test(choice, is_shm_on_one_host_unless_the_peer_requires_another)
{
    here = side_open_with(false, "");
    covey_view source = covey_buffer_view(side_buffer(&here, 8, 0, 1));
    for (int tcp_only = 0; tcp_only < 2; tcp_only++) {
        far_end other = far_start_with(tcp_only ? "tcp" : "");
        covey_handle target = far_buffer(&other, 8, 0, 0);
        for (int again = 0; again < 2; again++) {
            COVEY_AUTO covey_future *write = covey_write(source, &target, 0, NULL);
            assert_ok(covey_wait(write));
            cr_assert_str_eq(covey_transfer_backend(write, 0), tcp_only ? "tcp" : "shm");
        }
        far_finish(&other);
    }
    pair_finish();
}

static void *page_map(int protection)
{
    void *page = mmap(NULL, 4 * KIB, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(page, MAP_FAILED);
    return page;
}

Test(endpoints, export_read_only_memory_for_reading_alone)
{
    endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
    assert_ok(covey_finish(connect_to(&a, &b)));
    covey_buffer *buffer;
    void *page = page_map(PROT_READ);
    assert_fails(covey_buffer_register(b.transport, page, KIB,
                                       COVEY_OPTIONS(covey_buffer_options, .access = COVEY_WRITE),
                                       &buffer),
                 COVEY_INVALID, "read-only");
    assert_ok(covey_buffer_register(b.transport, page, KIB, NULL, &buffer));
    const covey_handle *handle = covey_buffer_handle(buffer);
    assert_status(covey_finish(covey_fetch_add(a.transport, handle, 0, 1, NULL)), COVEY_DENIED);
    assert_ok(covey_finish(covey_read(covey_buffer_view(a.buffer), handle, 0, NULL)));
    cr_assert(buffer_holds(a.buffer, 0, KIB, 0, 0));
    assert_ok(covey_finish(covey_read(covey_buffer_view(b.buffer), &a.handle, 0, NULL)));
    assert_fails(covey_finish(covey_read(view_of(buffer, 0, 8), &a.handle, 0, NULL)), COVEY_DENIED,
                 "read-only");
    both_destroy(&a, &b);
}

/* Root is exempt. Threads that start later inherit this. */
static void privileges_drop(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    cr_assert_eq(syscall(SYS_capget, &header, sets), 0);
    sets[0].effective &= ~(CAP_TO_MASK(CAP_SYS_ADMIN) | CAP_TO_MASK(CAP_SYS_RESOURCE));
    cr_assert_eq(syscall(SYS_capset, &header, sets), 0);
}

Test(endpoints, wait_while_the_user_has_too_many_descriptors_on_their_way)
{
    setenv("COVEY_LEASE", "5s", 1);
    privileges_drop();
    endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
    assert_ok(covey_finish(connect_to(&a, &b)));
    covey_buffer *shared;
    assert_ok(covey_buffer_alloc(b.transport, KIB, NULL, &shared));

    struct rlimit files;
    int ends[2];
    cr_assert(getrlimit(RLIMIT_NOFILE, &files) == 0 &&
              socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    framer crowd = {0};
    conn_stream *sender;
    assert_ok(conn_stream_create(ends[0], &sender));
    Wire__TransportHello filler = WIRE__TRANSPORT_HELLO__INIT;
    for (int i = 0; i <= 100; i++)
        assert_ok(framer_add_message(&crowd, &filler.base, &(int){dup(STDERR_FILENO)}, 1));
    cr_assert_eq(framer_send(&crowd, sender), 0);
    framer_clear(&crowd);
    (void)conn_stream_detach(sender);
    cr_assert_eq(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, files.rlim_max}), 0);

    covey_future *write =
        covey_write(covey_buffer_view(a.buffer), covey_buffer_handle(shared), 0, NULL);
    assert_status(covey_wait_for(write, COVEY_MILLISECONDS(100)), COVEY_PENDING);
    close(ends[1]);
    cr_assert_eq(setrlimit(RLIMIT_NOFILE, &files), 0);
    assert_ok(covey_finish(write));
    cr_assert(buffer_holds(shared, 0, KIB, 1, 0));
    both_destroy(&a, &b);
}

/* ---- The backend table ---- */

static covey_status write_nothing(void *link, void *lane, covey_batch *batch)
{
    (void)link, (void)lane, (void)batch;
    return covey_fail(COVEY_FAILED, "reached write");
}

Test(table, an_older_one_loads_and_what_it_lacks_is_not_implemented)
{
    endpoint a = endpoint_open(NULL, 1);
    covey_backend table = {COVEY_BACKEND_HEAD, .name = "short", .write = write_nothing,
                           .read = write_nothing};
    table.size = offsetof(covey_backend, read);
    assert_ok(covey_backend_add(a.transport, &table));
    const covey_transfer_options *only = COVEY_OPTIONS(covey_transfer_options, .backend = "short");
    assert_fails(write_by(&a, &a, "short"), COVEY_FAILED, "reached write");
    assert_fails(covey_finish(covey_read(covey_buffer_view(a.buffer), &a.handle, 0, only)),
                 COVEY_NOT_IMPLEMENTED, "read is not implemented");
    assert_status(covey_finish(covey_fetch_add(a.transport, &a.handle, 0, 1, only)),
                  COVEY_NOT_IMPLEMENTED);
    assert_fails(covey_backend_add(a.transport, &table), COVEY_INVALID, "already");
    covey_transport_destroy(a.transport);
}

static struct {
    _Atomic int regions, exports, imports;
} refusals;

static covey_status refuse(_Atomic int *left)
{
    return (*left)-- > 0 ? covey_fail(COVEY_NO_MEMORY, "none to spare") : COVEY_OK;
}

static covey_status scarce_region(void *backend, const covey_region *memory, void **region)
{
    (void)backend, (void)memory, (void)region;
    return refuse(&refusals.regions);
}

static covey_status scarce_export(void *link, const covey_region *memory, void *region,
                                  covey_parcel *keys, void **exported)
{
    COVEY_TRY(refuse(&refusals.exports));
    return shm_backend.keys_export(link, memory, region, keys, exported);
}

static covey_status scarce_import(void *link, const covey_handle *handle, const covey_parcel *keys,
                                  void **remote)
{
    COVEY_TRY(refuse(&refusals.imports));
    return shm_backend.keys_import(link, handle, keys, remote);
}

Test(table, a_buffer_that_was_refused_is_tried_again_by_a_later_transfer)
{
    covey_backend table = shm_backend;
    table.name = "scarce";
    table.region_open = scarce_region;
    table.keys_export = scarce_export;
    table.keys_import = scarce_import;
    refusals.regions = 4;
    refusals.exports = refusals.imports = 1;
    endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
    assert_ok(covey_backend_add(a.transport, &table));
    assert_ok(covey_backend_add(b.transport, &table));
    assert_ok(covey_finish(connect_to(&a, &b)));
    assert_fails(write_by(&a, &b, "scarce"), COVEY_NO_MEMORY, "none to spare");
    assert_eventually(write_by(&a, &b, "scarce") == COVEY_OK);
    cr_assert(buffer_holds(b.buffer, 0, KIB, 1, 0));
    assert_ok(covey_finish(covey_buffer_drop(b.buffer, PATIENCE)));
    both_destroy(&a, &b);
}

static covey_status open_nothing(covey_parcel *greeting, void **backend)
{
    (void)greeting, (void)backend;
    return covey_fail(COVEY_UNAVAILABLE, "there is no device");
}

Test(table, one_that_fails_to_open_at_one_end_is_passed_over_in_both_directions)
{
    covey_backend table = shm_backend;
    table.name = "lopsided";
    table.rank = 500;
    endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
    assert_ok(covey_backend_add(b.transport, &table));
    table.open = open_nothing;
    assert_ok(covey_backend_add(a.transport, &table));
    assert_ok(covey_finish(connect_to(&a, &b)));
    assert_ok(write_by(&a, &b, NULL));
    assert_ok(write_by(&b, &a, NULL));
    assert_fails(write_by(&b, &a, "lopsided"), COVEY_UNAVAILABLE,
                 "at the peer: there is no device");
    both_destroy(&a, &b);
}

Test(table, another_major_version_or_a_wrong_file_is_refused)
{
    endpoint a = endpoint_open(NULL, 1);
    covey_backend table = {.size = sizeof table, .major = 7, .minor = 2, .name = "future"};
    assert_fails(
        covey_backend_add(a.transport, &table), COVEY_INCOMPATIBLE,
        test_format("7.2, and this Covey %d.%d", COVEY_BACKEND_MAJOR, COVEY_BACKEND_MINOR));
    assert_fails(covey_backend_load(a.transport, test_format("%s/none.so", test_directory())),
                 COVEY_NOT_FOUND, "none.so");
    assert_fails(covey_backend_load(a.transport, "libm.so.6"), COVEY_INVALID,
                 "covey_backend_entry");
    covey_transport_destroy(a.transport);
}

/* ---- Intruders ---- */

static int port_dial(const endpoint *to, bool local)
{
    struct sockaddr_in port = {
        AF_INET, htons((uint16_t)to->handle.port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "covey-%016llx",
                          (unsigned long long)to->handle.owner);
    int fd = socket(local ? AF_UNIX : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true((local ? connect(fd, (struct sockaddr *)&name,
                                 offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length)
                       : connect(fd, (struct sockaddr *)&port, sizeof port)) == 0);
    return fd;
}

/* Sends the bytes, and returns how many came back before the port hung up. */
static size_t port_answers(int fd, const void *bytes, size_t size)
{
    (void)send(fd, bytes, size, MSG_NOSIGNAL);
    char answer[256];
    size_t total = 0;
    for (ssize_t count; (count = recv(fd, answer, sizeof answer, 0)) > 0;)
        total += (size_t)count;
    close(fd);
    return total;
}

static void check_still_serves(const endpoint *served)
{
    endpoint friend = endpoint_open(NULL, 3);
    assert_ok(covey_finish(connect_to(&friend, served)));
    assert_ok(write_by(&friend, served, "tcp"));
    cr_assert(buffer_holds(served->buffer, 0, KIB, 3, 0));
    both_destroy(&friend, served);
}

Test(intruders, with_a_wrong_secret_are_told_so)
{
    endpoint a = endpoint_open(NULL, 1), b = endpoint_open(NULL, 2);
    assert_fails(write_by(&a, &b, NULL), COVEY_DENIED, "different secrets");
    b.bind[b.length - 1] ^= 1;
    assert_status(covey_finish(connect_to(&a, &b)), COVEY_DENIED);
    b.bind[b.length - 1] ^= 1;
    cr_assert(buffer_holds(b.buffer, 0, KIB, 2, 0));
    covey_transport_destroy(a.transport);
    check_still_serves(&b);
}

Test(intruders, with_random_bytes_are_hung_up_on)
{
    endpoint served = endpoint_open(NULL, 1);
    test_random random = random_start();
    for (int i = 0; i < 100; i++) {
        uint8_t bytes[4096];
        random_fill(&random, bytes, sizeof bytes);
        cr_assert_leq(port_answers(port_dial(&served, i % 2), bytes, sizeof bytes),
                      HANDSHAKE_PREAMBLE_BYTES);
    }
    check_still_serves(&served);
}

static const uint8_t known_secret[COVEY_SECRET_BYTES] = "known";

/* Proves the secret, and leaves in `state` what was sent. */
static int port_enter(const endpoint *to, bool local, handshake *state)
{
    shared_secret secret;
    memcpy(secret.bytes, known_secret, sizeof secret.bytes);
    assert_ok(
        handshake_begin(state, &secret, local ? PURPOSE_TRANSPORT_LOCAL : PURPOSE_TRANSPORT, true));
    int fd = port_dial(to, local);
    for (size_t sent = 0; state->received < sizeof state->in;) {
        sent += (size_t)send(fd, state->out + sent, state->ready - sent, MSG_NOSIGNAL);
        ssize_t count =
            recv(fd, state->in + state->received, sizeof state->in - state->received, 0);
        assert_true(count > 0);
        assert_ok(handshake_advance(state, (size_t)count));
    }
    return fd;
}

Test(intruders, cannot_replay_a_handshake)
{
    endpoint served =
        endpoint_open(COVEY_OPTIONS(covey_transport_options, .secret = known_secret), 1);
    for (int local = 0; local < 2; local++) {
        handshake recorded;
        close(port_enter(&served, local, &recorded));
        cr_assert_leq(port_answers(port_dial(&served, local), recorded.out, sizeof recorded.out),
                      sizeof recorded.in);
    }
    check_still_serves(&served);
}

Test(intruders, and_friends_that_talk_nonsense_do_no_harm)
{
    endpoint served =
        endpoint_open(COVEY_OPTIONS(covey_transport_options, .secret = known_secret), 1);
    test_random random = random_start();
    for (int i = 0; i < 100; i++) {
        /* A hello from peer i + 1, then frames of random bytes that start like messages. */
        uint8_t bytes[22 + 20 * 16] = {18, 0, 0, 0, 0x09, (uint8_t)(i + 1), [13] = 0x11};
        memcpy(bytes + 14, &served.handle.owner, 8);
        for (uint8_t *frame = bytes + 22; frame < bytes + sizeof bytes; frame += 16) {
            memcpy(
                frame,
                (uint8_t[]){12, 0, 0, 0, (uint8_t)((6 + random_below(&random, 10)) << 3 | 2), 10},
                6);
            for (int at = 6; at < 16; at += 2)
                memcpy(frame + at,
                       (uint8_t[]){(uint8_t)((1 + random_below(&random, 3)) << 3),
                                   (uint8_t)random_below(&random, 4)},
                       2);
        }
        handshake state;
        int fd = port_enter(&served, i % 2, &state);
        cr_assert_eq(send(fd, bytes, sizeof bytes, MSG_NOSIGNAL), sizeof bytes);
        shutdown(fd, SHUT_WR);
        cr_assert_gt(port_answers(fd, "", 0), 0);
    }
    cr_assert(buffer_holds(served.buffer, 0, KIB, 1, 0));
    check_still_serves(&served);
}

Test(intruders, and_friends_that_announce_descriptors_must_send_them)
{
    endpoint served =
        endpoint_open(COVEY_OPTIONS(covey_transport_options, .secret = known_secret), 1);
    /* A hello from peer 1, then a ping with one descriptor. */
    uint8_t bytes[] = {18, 0, 0,    0, 0x09, 1, [13] = 0x11, [22] = 6, 0,
                       0,  0, 0x08, 1, 0x82, 2, 1,           0};
    memcpy(bytes + 14, &served.handle.owner, 8);
    COVEY_AUTO covey_future *watch = covey_transport_monitor(served.transport, 1);
    handshake state;
    (void)port_answers(port_enter(&served, false, &state), bytes, sizeof bytes);
    assert_fails(covey_wait(watch), COVEY_PEER_LOST, "did not send");
    check_still_serves(&served);
}

Test(intruders, a_thousand_silent_ones_keep_nobody_out)
{
    enum {
        SILENT = 1000
    };
    raise_descriptor_limit();
    endpoint served = endpoint_open(NULL, 1);
    int silent[SILENT];
    for (int i = 0; i < SILENT; i++)
        silent[i] = port_dial(&served, i % 2);
    check_still_serves(&served);
    for (int i = 0; i < SILENT; i++)
        close(silent[i]);
}
