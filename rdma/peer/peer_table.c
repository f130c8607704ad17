/* A transport's identity and address, and the start and end of its table of peers. */
#include "base/random.h"
#include "rdma/peer/dial.h"
#include "rdma/peer/peer_record.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

/* 0 without /proc. A shortage must fail instead, or neighbours would take this for another host. */
static covey_status namespace_number(const char *path, unsigned long *number)
{
    struct stat about = {0};
    if (stat(path, &about) != 0 && errno == ENOMEM)
        return fail_no_memory();
    *number = about.st_ino;
    return COVEY_OK;
}

static covey_status machine_describe(char text[MACHINE_TEXT_BYTES])
{
    char boot[40] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file && (errno == ENOMEM || errno == EMFILE || errno == ENFILE))
        return fail_errno(errno, "cannot tell which host this is");
    if (file) {
        boot[fread(boot, 1, 36, file)] = 0;
        (void)fclose(file);
    }
    unsigned long network, pids;
    COVEY_TRY(namespace_number("/proc/self/ns/net", &network));
    COVEY_TRY(namespace_number("/proc/self/ns/pid", &pids));
    (void)snprintf(text, MACHINE_TEXT_BYTES, "%s %lu %lu", boot, network, pids);
    return COVEY_OK;
}

static covey_status identity_make(covey_transport *transport,
                                  const covey_transport_options *options)
{
    COVEY_TRY(random_id(&transport->id));
    COVEY_TRY(liveness_init());
    COVEY_TRY(machine_describe(transport->peers->machine));
    transport->peers->secret_given = options->secret != NULL;
    if (!options->secret)
        return secret_generate(&transport->peers->secret);
    memcpy(transport->peers->secret.bytes, options->secret, COVEY_SECRET_BYTES);
    return COVEY_OK;
}

static covey_status listening_start(covey_transport *transport,
                                    const covey_transport_options *options)
{
    net_address bound = address_loopback();
    if (options->bind && *options->bind)
        COVEY_TRY(address_parse(options->bind, 0, &bound));
    net_address advertised = bound;
    advertised.port = 0;
    if (options->advertise && *options->advertise)
        COVEY_TRY(address_parse(options->advertise, 0, &advertised));
    else if (address_is_any(&bound))
        COVEY_TRY(address_of_this_host(&advertised));
    COVEY_TRY(listeners_start(transport, &bound));
    if (!advertised.port)
        advertised.port = bound.port;
    transport->address = advertised;
    return COVEY_OK;
}

void peers_init(peer_table *peers, const peer_events *events)
{
    *peers = (peer_table){.events = events};
    list_init(&peers->lost_records);
    list_init(&peers->pending.accepted);
}

covey_status peers_start(covey_transport *transport, const covey_transport_options *options)
{
    COVEY_TRY(identity_make(transport, options));
    return listening_start(transport, options);
}

void peers_clear(covey_transport *transport)
{
    liveness_holder_stop(&transport->peers->liveness);
    peer_records_clear(transport);
    map_clear(&transport->peers->by_id);
    map_clear(&transport->peers->by_serial);
    map_clear(&transport->peers->data_sockets);
}
