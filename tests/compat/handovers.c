/* What passes between processes outside a connection. */
#include "actors/job/state.h"
#include "actors/job/ticket.h"
#include "launcher/session.h"
#include "rdma/core/lifeline.h"
#include "tests/compat/stored.h"
#include "wire/channel.pb-c.h"

#include <covey/channel.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <unistd.h>

#define BIND_PORT 6
#define BIND_ID 8

static uint8_t secret[] = "thirty-two bytes of a job secret";

static int sealed_file(stored_bytes bytes)
{
    int fd = memfd_create("stored", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    stored_write(fd, bytes);
    assert_true(fcntl(fd, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) ==
                0);
    return fd;
}

Test(handovers, a_ticket_is_as_stored)
{
    Wire__Ticket made = WIRE__TICKET__INIT;
    made.secret = (ProtobufCBinaryData){COVEY_SECRET_BYTES, secret};
    made.rank = 7;
    int fd;
    assert_ok(ticket_write(&made, &fd));
    assert_true(lseek(fd, 0, SEEK_SET) == 0);
    stored_bytes then = assert_stored_waits("ticket", fd);

    setenv("COVEY_TICKET_FD", test_format("%d", sealed_file(then)), 1);
    arena memory = {0};
    const Wire__Ticket *taken;
    assert_ok(ticket_take(&memory, &taken));
    cr_assert(taken && taken->rank == 7);
    arena_clear(&memory);
}

Test(handovers, an_agents_setup_line_is_as_stored)
{
    Wire__AgentSetup made = WIRE__AGENT_SETUP__INIT, *taken;
    made.secret = (ProtobufCBinaryData){COVEY_SECRET_BYTES, secret};
    made.controller = "~~~???"; /* for the digits in which kinds of base64 differ */
    int ends[2];
    assert_ok(setup_pipe(&made, ends));
    stored_write(ends[1], assert_stored_waits("agent-setup", ends[0]));
    arena memory = {0};
    assert_ok(setup_read(ends[0], COVEY_FOREVER, &memory, &taken));
    cr_assert_str_eq(taken->controller, made.controller);
    arena_clear(&memory);
    const char words[] = ANNOUNCEMENT FAILURE_ANNOUNCEMENT;
    assert_stored("agent-announcements", words, strlen(words));
}

/* Each process works these out for itself, so all must get the same. */
Test(handovers, proc_ids_are_as_stored)
{
    uint64_t ids[] = {proc_id(0x1122334455667788, 0, 0), proc_id(0x1122334455667788, 70000, 9)};
    assert_stored("proc-ids", ids, sizeof ids);
}

Test(handovers, a_lifeline_is_as_stored)
{
    static const lifeline_page ended = {FUTEX_OWNER_DIED, .retired = true, .guard = 0x112233445566};
    const lifeline_page *page;
    assert_ok(lifeline_map(sealed_file(assert_stored("lifeline", &ended, sizeof ended)), &page));
    cr_assert(!lifeline_holds(page) && !lifeline_died(page) && page->guard == ended.guard);
    lifeline_unmap(page);
}

static void assert_listens_locally(covey_peer id)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = (size_t)snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
                                     "covey-%016" PRIx64, id);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(connect(fd, (struct sockaddr *)&address,
                        (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)) == 0);
    close(fd);
}

/* The port and the id differ with each transport, so the record has zeros for them. */
Test(handovers, bind_bytes_are_as_stored)
{
    covey_transport *owner, *peer;
    covey_buffer *buffer;
    assert_ok(
        covey_transport_create(COVEY_OPTIONS(covey_transport_options, .secret = secret), &owner));
    assert_ok(covey_buffer_alloc(owner, 1, NULL, &buffer));
    uint16_t port = (uint16_t)covey_buffer_handle(buffer)->port;
    covey_peer id = covey_transport_id(owner), reached;
    uint8_t bytes[COVEY_BIND_BYTES];
    size_t length;
    assert_ok(covey_transport_bind(owner, bytes, &length));
    cr_assert_arr_eq(bytes + BIND_PORT, &port, sizeof port);
    cr_assert_arr_eq(bytes + BIND_ID, &id, sizeof id);
    memset(bytes + BIND_PORT, 0, sizeof port);
    memset(bytes + BIND_ID, 0, sizeof id);
    stored_bytes then = assert_stored("bind", bytes, length);

    memcpy(then.data + BIND_PORT, &port, sizeof port);
    memcpy(then.data + BIND_ID, &id, sizeof id);
    assert_ok(covey_transport_create(NULL, &peer));
    assert_ok(covey_finish(covey_transport_connect(peer, then.data, then.length, 0, &reached)));
    cr_assert_eq(reached, id);
    assert_listens_locally(id);
    covey_transport_destroy(peer);
    covey_transport_destroy(owner);
}

Test(handovers, a_channel_offers_the_stored_version)
{
    covey_transport *transport;
    covey_channel *channel;
    assert_ok(covey_transport_create(NULL, &transport));
    assert_ok(covey_channel_create(transport, NULL, &channel));
    uint8_t bytes[COVEY_CHANNEL_BIND_BYTES];
    size_t length;
    assert_ok(covey_channel_bind(channel, bytes, &length));
    Wire__ChannelOffer *offer = wire__channel_offer__unpack(NULL, length, bytes);
    assert_true(offer);
    assert_stored("channel-version", &offer->version, sizeof offer->version);
    wire__channel_offer__free_unpacked(offer, NULL);
    assert_ok(covey_finish(covey_channel_close(channel, 0)));
    covey_transport_destroy(transport);
}
