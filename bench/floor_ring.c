/* The least that a round trip between two processes can cost: a polled ring each way. */
#include "bench/bench.h"

#include "base/status.h"
#include "base/thread.h"

#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    MESSAGE_BYTES = 64,
    SLOTS = 32,
    ROUND_TRIPS = 200000,
    SPINS_PER_YIELD = 4096, /* reached only when the two processes share a CPU */
};

#define LAST UINT64_MAX

typedef struct {
    _Alignas(128) uint8_t message[MESSAGE_BYTES];
    _Atomic uint64_t serial; /* of the message, from 1 */
} ring_slot;

typedef struct {
    ring_slot there[SLOTS], back[SLOTS];
} bare_rings;

static covey_status rings_map(int fd, bare_rings **rings)
{
    void *mapped = mmap(NULL, sizeof **rings, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return fail_errno(errno, "cannot map the rings");
    *rings = mapped;
    return COVEY_OK;
}

static void slot_put(ring_slot *slot, uint64_t serial, const void *message)
{
    memcpy(slot->message, message, MESSAGE_BYTES);
    atomic_store_explicit(&slot->serial, serial, memory_order_release);
}

/* False if the slot has LAST in place of the message. */
static bool slot_take(ring_slot *slot, uint64_t serial, void *message)
{
    uint64_t found;
    for (unsigned spins = 1;
         (found = atomic_load_explicit(&slot->serial, memory_order_acquire)) < serial; spins++) {
        if (spins % SPINS_PER_YIELD == 0)
            sched_yield();
    }
    memcpy(message, slot->message, MESSAGE_BYTES);
    return found == serial;
}

BENCH_PEER(floor_ring_echo)
{
    int fd;
    bare_rings *rings;
    uint8_t message[MESSAGE_BYTES];
    COVEY_TRY(bench_receive(parent, &fd, sizeof fd));
    COVEY_TRY(rings_map(fd, &rings));
    COVEY_TRY(bench_send(parent, &fd, sizeof fd));
    for (uint64_t serial = 1; slot_take(&rings->there[serial % SLOTS], serial, message); serial++)
        slot_put(&rings->back[serial % SLOTS], serial, message);
    return COVEY_OK;
}

BENCH_WORKLOAD(floor_ring, "ns", "64-byte round trip through bare polled rings in shared memory")
{
    int fd = memfd_create("floor-ring", 0); /* the peer inherits it */
    if (fd < 0 || ftruncate(fd, sizeof(bare_rings)) != 0)
        return fail_errno(errno, "cannot make the rings");
    bare_rings *rings;
    bench_peer peer;
    COVEY_TRY(rings_map(fd, &rings));
    COVEY_TRY(bench_peer_start("floor_ring_echo", &peer));
    COVEY_TRY(bench_send(&peer, &fd, sizeof fd));
    COVEY_TRY(bench_receive(&peer, &fd, sizeof fd));
    uint64_t count = bench_scale(run, ROUND_TRIPS), serial = 1;
    uint64_t sent[MESSAGE_BYTES / sizeof(uint64_t)] = {0}, echo[MESSAGE_BYTES / sizeof(uint64_t)];
    while (bench_next(run)) {
        int64_t start = clock_now();
        for (uint64_t i = 0; i < count; i++, serial++) {
            sent[0] = serial;
            slot_put(&rings->there[serial % SLOTS], serial, sent);
            if (!slot_take(&rings->back[serial % SLOTS], serial, echo) || echo[0] != serial)
                return fail(COVEY_CORRUPT, "an echo differs from what was sent");
        }
        bench_record(run, bench_ns_each(count, start));
    }
    slot_put(&rings->there[serial % SLOTS], LAST, sent);
    return bench_peer_finish(&peer);
}
