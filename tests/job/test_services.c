/* Jobs that are started apart, and what a job's own port does with strangers. */
#include "conn/address.h"
#include "conn/handshake.h"
#include "tests/job/rig.h"

#include <string.h>
#include <unistd.h>

static void join_with(const char *file)
{
    rig_start();
    assert_ok(
        covey_runtime_join(runtime, COVEY_OPTIONS(covey_join_options, .secret_file = file), NULL));
}

static void service_run(test_child *parent, void *file)
{
    join_with(file);
    uint16_t port;
    covey_ref actor;
    assert_ok(covey_listen(root, "127.0.0.1:0", &port));
    child_send(parent, &port, sizeof port);
    child_meet(parent);
    assert_ok(covey_spawn(root, &probe, NULL, &actor));
    assert_ok(covey_publish(root, "adder", actor));
    child_meet(parent);
    rig_finish();
}

static const char *service_start(test_child *service)
{
    const char *file = test_secret_file("a secret of some length\n");
    *service = child_start(service_run, file, strlen(file) + 1);
    uint16_t port;
    child_receive(service, &port, sizeof port);
    return test_format("127.0.0.1:%u", port);
}

static covey_ref ref_of(covey_future *call)
{
    assert_ok(covey_wait(call));
    covey_ref ref = covey_ref_from_message(COVEY_REPLY(call, 0, Covey__Ref, covey__ref));
    covey_future_release(call);
    return ref;
}

Test(services, meet_by_name_and_ones_death_fails_nobody)
{
    test_child service;
    const char *address = service_start(&service);
    join_with(test_secret_file("\xef\xbb\xbf  a secret of some length\r\n"));
    covey_ref there = ref_of(covey_connect(root, address, PATIENCE));
    assert_fails(covey_finish(covey_lookup(root, there, "other", COVEY_MILLISECONDS(5))),
                 COVEY_DEADLINE, "lookup of other");
    covey_future *lookup = covey_lookup(root, there, "adder", PATIENCE);
    child_meet(&service);
    covey_ref adder = ref_of(lookup);
    covey_future *monitor = covey_monitor(root, there);
    cr_assert_eq(number_of(CALL(adder, NUMBER(1))), 2);
    child_kill(&service);
    assert_fails(covey_finish(monitor), COVEY_PEER_LOST, "lost the process at 127.0.0.1");
    assert_status(covey_finish(CALL(adder, NUMBER(1))), COVEY_NOT_DELIVERED);
    rig_finish();
}

static void mesh_serve(test_child *parent, void *file)
{
    join_with(file);
    Covey__Mesh message;
    assert_ok(covey_mesh_to_message(rig_mesh(NULL, NULL), &message));
    child_send(parent, &message.encoded.len, sizeof message.encoded.len);
    child_send(parent, message.encoded.data, message.encoded.len);
    child_meet(parent);
    rig_finish();
}

Test(services, have_their_meshes_reached_again_after_a_silence)
{
    const char *file = test_secret_file("a secret of some length");
    setenv("COVEY_LEASE", "10m", 1);
    test_child service = child_start(mesh_serve, file, strlen(file) + 1);
    uint8_t bytes[1024];
    Covey__Mesh message = COVEY__MESH__INIT;
    child_receive(&service, &message.encoded.len, sizeof message.encoded.len);
    cr_assert_leq(message.encoded.len, sizeof bytes);
    child_receive(&service, message.encoded.data = bytes, message.encoded.len);
    setenv("COVEY_LEASE", "2s", 1);
    join_with(file);
    covey_mesh *mesh;
    assert_ok(covey_mesh_from_message(root, &message, &mesh));
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    process_stop(service.pid);
    assert_fails(covey_finish(CALL_ALL(mesh, NUMBER(1))), COVEY_PEER_LOST, "its host is lost");
    process_resume(service.pid);
    assert_eventually(covey_finish(CALL_ALL(mesh, NUMBER(1))) == COVEY_OK);
    covey_mesh_release(mesh);
    child_meet(&service);
    child_finish(&service);
    rig_finish();
}

Test(services, learn_no_secret_from_the_bind_bytes_of_a_jobs_transport)
{
    join_with(NULL);
    covey_transport *inside, *outside;
    uint8_t bytes[COVEY_BIND_BYTES];
    size_t length;
    assert_ok(covey_transport_of(root, &inside));
    assert_ok(covey_transport_bind(inside, bytes, &length));
    assert_ok(covey_transport_create(NULL, &outside));
    assert_status(covey_finish(covey_transport_connect(outside, bytes, length, PATIENCE, NULL)),
                  COVEY_DENIED);
    covey_transport_destroy(outside);
    rig_finish();
}

Test(services, refuse_another_secret_and_say_what_is_missing)
{
    test_child service;
    const char *address = service_start(&service);
    join_with(test_secret_file("not the same secret at all"));
    assert_fails(covey_finish(covey_connect(root, address, PATIENCE)), COVEY_DENIED,
                 "different secrets");
    assert_fails(covey_listen(root, "0.0.0.0:0", NULL), COVEY_INVALID, "COVEY_ADDRESS");
    assert_fails(covey_finish(covey_connect(root, "127.0.0.1", PATIENCE)), COVEY_INVALID,
                 "no port");
    rig_finish();
    join_with(NULL);
    assert_fails(covey_listen(root, "127.0.0.1:0", NULL), COVEY_INVALID, "COVEY_SECRET_FILE");
    rig_finish();
    child_kill(&service);
}

static int raw_connect(uint16_t port)
{
    net_address address = address_loopback();
    address.port = port;
    struct sockaddr_storage target;
    socklen_t length = address_to_socket(&address, &target);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(fd >= 0 && connect(fd, (struct sockaddr *)&target, length) == 0);
    return fd;
}

/* Sends the bytes, and counts what comes back before the port hangs up. */
static size_t raw_exchange(uint16_t port, const void *bytes, size_t length, uint8_t *answer)
{
    int fd = raw_connect(port);
    assert_true(send(fd, bytes, length, MSG_NOSIGNAL) == (ssize_t)length);
    size_t total = 0;
    for (ssize_t count; (count = read(fd, answer + total, 256 - total)) > 0;)
        total += (size_t)count;
    close(fd);
    return total;
}

Test(strangers, are_refused_while_the_job_goes_on)
{
    const char *file = test_secret_file("a secret of some length");
    join_with(file);
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    uint16_t port = (uint16_t)covey_self(root).port;
    int silent[1000];
    for (size_t i = 0; i < 1000; i++)
        silent[i] = raw_connect(port);

    shared_secret secret;
    handshake honest;
    assert_ok(secret_load(file, &secret));
    assert_ok(handshake_begin(&honest, &secret, PURPOSE_ACTORS, true));
    int fd = raw_connect(port);
    for (size_t sent = 0; honest.received < sizeof honest.in; sent = honest.ready) {
        cr_assert_eq(write(fd, honest.out + sent, honest.ready - sent),
                     (ssize_t)(honest.ready - sent));
        size_t wanted = honest.received ? HANDSHAKE_PROOF_BYTES : HANDSHAKE_PREAMBLE_BYTES;
        cr_assert_eq(recv(fd, honest.in + honest.received, wanted, MSG_WAITALL), (ssize_t)wanted);
        size_t ready = honest.ready;
        assert_ok(handshake_advance(&honest, wanted));
        if (honest.ready > ready)
            cr_assert_eq(write(fd, honest.out + ready, honest.ready - ready),
                         (ssize_t)(honest.ready - ready));
    }
    close(fd);

    static const uint8_t no_proof[HANDSHAKE_PROOF_BYTES];
    uint8_t answer[256], noise[72];
    cr_assert_eq(raw_exchange(port, honest.out, sizeof honest.out, answer), sizeof honest.in,
                 "a replay");
    cr_assert_arr_eq(answer + HANDSHAKE_PREAMBLE_BYTES, no_proof, sizeof no_proof);
    test_random random = random_start();
    random_fill(&random, noise, sizeof noise);
    cr_assert_leq(raw_exchange(port, noise, sizeof noise, answer), HANDSHAKE_PREAMBLE_BYTES);

    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    assert_ok(covey_finish(CALL_ALL(rig_mesh(NULL, NULL), NUMBER(1))));
    cr_assert_lt(count_descriptors(), 1000 + 512 + 64);
    for (size_t i = 0; i < 1000; i++)
        close(silent[i]);
    rig_finish();
}

static covey_status on_written(covey_ctx *ctx, covey_ref *port, const Covey__Written *written)
{
    return covey_send(ctx, *port, NUMBER(written->payload.data[0]));
}

static covey_status on_tag(covey_ctx *ctx, covey_ref *port, const Number *tag)
{
    (void)port;
    COVEY_TRY(covey_receive_writes(ctx, (uint64_t)tag->value));
    return covey_reply(ctx, NULL);
}

COVEY_ACTOR(receiver, covey_ref, COVEY_ON(Number, number, on_tag),
            COVEY_ON(Covey__Written, covey__written, on_written));

Test(writes, notify_an_actor_without_loss_though_its_mailbox_is_small)
{
    join_with(NULL);
    covey_port *port;
    covey_transport *transport;
    covey_buffer *buffer;
    assert_ok(covey_port_open(root, NULL, &port));
    covey_ref actor, to = covey_port_ref(port);
    assert_ok(covey_spawn(root, &receiver,
                          COVEY_OPTIONS(covey_spawn_options, .state = &to, .mailbox_bytes = 1),
                          &actor));
    assert_ok(covey_finish(CALL(actor, NUMBER(9))));
    assert_ok(covey_transport_of(root, &transport));
    assert_ok(covey_buffer_alloc(transport, 16, NULL, &buffer));
    for (uint8_t i = 0; i < 200; i++) {
        covey_notification note = {.tag = 9, .length = 1, .payload = {i}};
        assert_ok(
            covey_finish(covey_write((covey_view){buffer, 0, 8, 0}, covey_buffer_handle(buffer), 8,
                                     COVEY_OPTIONS(covey_transfer_options, .notify = &note))));
    }
    for (int64_t i = 0; i < 200; i++)
        cr_assert_eq(number_of(covey_port_next(port, PATIENCE)), i);
    assert_ok(covey_finish(covey_buffer_drop(buffer, PATIENCE)));
    covey_port_close(port);
    rig_finish();
}
