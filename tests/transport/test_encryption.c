/* Transports whose control connection goes by TCP, as between hosts, and what lies between them. */
#include "conn/tls.h"
#include "rdma/engine/transport.h"
#include "rdma/peer/peer.h"
#include "tests/transport/proxy.h"
#include "tests/transport/rig.h"

#include <covey/backend.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define BYTES (256 * KIB)

static void unix_socket_close(void *arg)
{
    covey_transport *transport = arg;
    listener_close(transport->peers->local_listener);
    transport->peers->local_listener = NULL;
}

/* Makes it reachable only by TCP, says at which port, and puts the given one in its handles. */
static void far_hide(side *there, test_child *parent, const void *arg)
{
    (void)arg;
    covey_transport *transport = there->transport;
    loop_call(transport->loop, unix_socket_close, transport);
    child_send(parent, &transport->address.port, sizeof(uint16_t));
    child_receive(parent, &transport->address.port, sizeof(uint16_t));
}

/* Starts `far` and `here` with these settings. With `flip`, a proxy stands between them. */
static proxy *distant_pair_start(const char *ours, const char *theirs, const bit_flip *flip)
{
    setenv("TEST_BACKEND", "tcp", true);
    setenv("COVEY_ENCRYPTION", theirs, true);
    far = far_start();
    uint16_t port;
    far_run(&far, far_hide, "", 1);
    child_receive(&far.child, &port, sizeof port);
    proxy *between = flip ? proxy_start(port, *flip, &port) : NULL;
    child_send(&far.child, &port, sizeof port);
    setenv("COVEY_ENCRYPTION", ours, true);
    here = side_open(false);
    return between;
}

static bool control_is_encrypted(void)
{
    transport_lock(here.transport);
    const peer *remote = map_get(&here.transport->peers->by_id, far.id);
    bool encrypted = tls_carries(remote->stream);
    transport_unlock(here.transport);
    return encrypted;
}

Test(encryption, settings_that_differ_give_the_stronger_or_an_error_that_names_both)
{
    const char *const settings[] = {"auto", "off", "required"};
    for (int i = 0; i < 9; i++) {
        const char *ours = settings[i / 3], *theirs = settings[i % 3];
        bool off = i / 3 == 1 || i % 3 == 1, required = i / 3 == 2 || i % 3 == 2;
        (void)distant_pair_start(ours, theirs, NULL);
        covey_handle target = far_buffer(&far, BYTES, 0, 0);
        covey_view source = covey_buffer_view(side_buffer(&here, BYTES, 0, 1));
        covey_status status = covey_finish(covey_write(source, &target, 0, NULL));
        if (off && required) {
            assert_fails(status, COVEY_INCOMPATIBLE,
                         test_format("the other side has COVEY_ENCRYPTION=%s, and this has "
                                     "COVEY_ENCRYPTION=%s",
                                     theirs, ours));
        } else {
            assert_ok(status);
            cr_assert_eq(control_is_encrypted(), required);
            cr_assert_eq(count_mappings("covey-tcp") > 0, required);
        }
        cr_assert(far_holds(&far, &target, 0, BYTES, status == COVEY_OK, 0));
        pair_finish();
    }
}

Test(encryption, another_secret_is_refused_in_words)
{
    (void)distant_pair_start("required", "required", NULL);
    covey_transport_destroy(here.transport);
    assert_ok(covey_transport_create(NULL, &here.transport));
    covey_handle target = far_buffer(&far, BYTES, 0, 0);
    covey_view source = covey_buffer_view(side_buffer(&here, BYTES, 0, 1));
    assert_fails(covey_finish(covey_write(source, &target, 0, NULL)), COVEY_DENIED,
                 "different secrets");
    pair_finish();
}

/* ---- Flipped bits ---- */

/* Memory that began as zeros may hold any part of the pattern, and after a success holds it all. */
static void assert_nothing_wrong(uint8_t *bytes, covey_status status)
{
    static uint8_t right[BYTES];
    pattern_make(right, BYTES, 1, 0);
    for (size_t i = 0; i < BYTES; i++)
        assert_true(bytes[i] == right[i] || (!bytes[i] && status != COVEY_OK));
    free(bytes);
}

/* Each round takes new buffers, whose keys cross the control connection. */
static covey_status round_trip(void)
{
    const covey_transfer_options *options =
        COVEY_OPTIONS(covey_transfer_options, .timeout = COVEY_SECONDS(10));
    covey_handle target = far_buffer(&far, BYTES, 0, 0);
    covey_buffer *source = side_buffer(&here, BYTES, 0, 1), *copy = side_buffer(&here, BYTES, 0, 0);
    covey_status status = covey_finish(covey_write(covey_buffer_view(source), &target, 0, options));
    assert_nothing_wrong(far_load(&far, &target), status);
    COVEY_TRY(status);
    status = covey_finish(covey_read(covey_buffer_view(copy), &target, 0, options));
    assert_nothing_wrong(buffer_load(copy, 0, BYTES), status);
    return status;
}

static void flips_try(unsigned connection, bool from_dialer, const uint64_t *offsets, size_t count)
{
    setenv("COVEY_TCP_STREAMS", "1", true);
    for (size_t i = 0; i < count; i++) {
        bit_flip flip = {connection, from_dialer, offsets[i]};
        proxy *between = distant_pair_start("required", "required", &flip);
        for (int after = 0; round_trip() == COVEY_OK;)
            assert_true(!proxy_has_flipped(between) || ++after < 100);
        assert_eventually(proxy_saw_hang_up(between));
        pair_finish();
        proxy_finish(between);
    }
}

/* In the preamble, its terms and its nonce; in the TLS handshake; and in later messages. */
static const uint64_t early[] = {0, 6, 7, 30, 60, 150, 300, 420, 700};

/* In the first record of a tensor, the tag of that record, later records and a later round. */
static const uint64_t late[] = {1000, 16900, 70001, 200002, BYTES + 5003};

#define COUNT(array) (sizeof(array) / sizeof *(array))

Test(flipped_bit, ends_a_control_connection)
{
    flips_try(0, true, early, COUNT(early));
    flips_try(0, false, early, COUNT(early));
}

Test(flipped_bit, ends_a_lane_and_is_never_written)
{
    flips_try(1, true, late, COUNT(late));
}

Test(flipped_bit, ends_a_lane_and_is_never_read)
{
    flips_try(1, false, late, COUNT(late));
}

/* ---- What `required` allows ---- */

static covey_status write_nothing(void *link, void *lane, covey_batch *batch)
{
    (void)link, (void)lane, (void)batch;
    return COVEY_OK;
}

static void clear_backend_add(side *there, test_child *parent, const void *arg)
{
    (void)parent, (void)arg;
    covey_backend table = {COVEY_BACKEND_HEAD, .name = "clear", .rank = 900,
                           .write = write_nothing};
    assert_ok(covey_backend_add(there->transport, &table));
}

Test(encryption, required_at_either_end_passes_over_a_backend_that_does_not_encrypt)
{
    for (int at_peer = 0; at_peer < 2; at_peer++) {
        setenv("COVEY_ENCRYPTION", at_peer ? "required" : "auto", true);
        far = far_start_with("");
        setenv("COVEY_ENCRYPTION", at_peer ? "auto" : "required", true);
        here = side_open_with(false, "");
        far_run(&far, clear_backend_add, "", 1);
        clear_backend_add(&here, NULL, NULL);
        covey_handle target = far_buffer(&far, BYTES, 0, 0);
        covey_future *write =
            covey_write(covey_buffer_view(side_buffer(&here, BYTES, 0, 1)), &target, 0, NULL);
        assert_ok(covey_wait(write));
        cr_assert_str_eq(covey_transfer_backend(write, 0), "shm");
        assert_contains(
            covey_transfer_path(write, 0),
            test_format("clear: %sit does not encrypt, and COVEY_ENCRYPTION is required",
                        at_peer ? "at the peer: " : ""));
        covey_future_release(write);
        pair_finish();
    }
}

/* OpenSSL must never touch registered memory itself, however well it was checked just before. */
Test(encryption, memory_that_is_protected_during_a_transfer_fails_only_that_transfer)
{
    (void)distant_pair_start("required", "required", NULL);
    covey_handle remote = far_buffer(&far, 8 * MIB, 0, 1);
    covey_buffer *local = side_buffer(&here, 8 * MIB, 0, 1);
    covey_view view = covey_buffer_view(local);
    assert_ok(covey_finish(covey_write(view, &remote, 0, NULL)));
    for (int writes = 0, failed; writes < 2; writes++) {
        do {
            covey_future *move = (writes ? covey_write : covey_read)(view, &remote, 0, NULL);
            (void)covey_wait_for(move, COVEY_MILLISECONDS(1));
            assert_true(mprotect(covey_buffer_data(local), 8 * MIB, PROT_NONE) == 0);
            covey_status status = covey_finish(move);
            assert_true(mprotect(covey_buffer_data(local), 8 * MIB, PROT_READ | PROT_WRITE) == 0);
            if ((failed = status != COVEY_OK))
                assert_fails(status, COVEY_INVALID, "no longer mapped");
        } while (!failed);
    }
    buffer_fill(local, 0, 8 * MIB, 2);
    assert_ok(covey_finish(covey_write(view, &remote, 0, NULL)));
    cr_assert(far_holds(&far, &remote, 0, 8 * MIB, 2, 0));
    pair_finish();
}
