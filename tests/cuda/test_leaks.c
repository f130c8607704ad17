/* Free GPU memory is counted for the whole GPU, so these run with no other test beside them. */
#include "tests/cuda/owner.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BYTES (64 * KIB)

enum {
    ROUNDS = 10000,
    GROUP = 25,
    KINDS = MEMORY_COVEY_HOST + 1
};

TestSuite(leaks, .init = need_gpu);

typedef struct {
    uint64_t descriptors, mappings, pinned_kib, gpu_free;
} usage;

static uint64_t status_field(const char *name)
{
    char line[256];
    uint64_t value = 0;
    FILE *file = fopen("/proc/self/status", "re");
    assert_true(file);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, name, strlen(name)) == 0)
            value = strtoull(line + strlen(name), NULL, 10);
    fclose(file);
    return value;
}

/* Anonymous mappings are left out: they come and go with malloc. */
static void measure(covey_transport *transport, void *arg)
{
    (void)transport;
    usage *now = arg;
    *now = (usage){count_descriptors(), count_mappings("/"),
                   status_field("VmPin:") + status_field("VmLck:"), 0};
    assert_ok(covey_cuda_device_free_bytes(GPU, &now->gpu_free));
}

static void assert_same(const char *who, usage before, usage after)
{
    cr_expect(memcmp(&before, &after, sizeof before) == 0,
              "%s: descriptors %+" PRId64 ", mappings %+" PRId64 ", pinned KiB %+" PRId64
              ", free GPU bytes %+" PRId64,
              who, (int64_t)(after.descriptors - before.descriptors),
              (int64_t)(after.mappings - before.mappings),
              (int64_t)(after.pinned_kib - before.pinned_kib),
              (int64_t)(after.gpu_free - before.gpu_free));
}

/*
 * One side's buffers for GROUP rounds at once. Most lie in allocations that stay, as a caching
 * allocator's do; the one at `fresh` is allocated for the round.
 */
typedef struct {
    size_t fresh;
    memory_kind kind;
    uint8_t *kept[GROUP];
    test_buffer buffers[GROUP];
    covey_handle handles[GROUP];
} group;

static void group_register(covey_transport *transport, void *arg)
{
    group *all = arg;
    for (size_t i = 0; i < GROUP; i++) {
        if (!all->kept[i])
            all->kept[i] = memory_make(i % 4 ? MEMORY_PLAIN : MEMORY_VMM, GPU, 2 * MIB).data;
        covey_buffer *refused;
        assert_status(covey_buffer_register(transport, all->kept[i], 64 * MIB, NULL, &refused),
                      COVEY_OUT_OF_BOUNDS);
        if (i == all->fresh)
            all->buffers[i] = buffer_make(transport, all->kind, GPU, 0, BYTES);
        else
            all->buffers[i] = (test_buffer){.buffer = buffer_over(transport, all->kept[i], BYTES)};
        all->handles[i] = *covey_buffer_handle(all->buffers[i].buffer);
    }
}

static void group_drop(covey_transport *transport, void *arg)
{
    (void)transport;
    group *all = arg;
    covey_future *drops[GROUP];
    for (size_t i = 0; i < GROUP; i++)
        drops[i] = covey_buffer_drop(all->buffers[i].buffer, PATIENCE);
    for (size_t i = 0; i < GROUP; i++)
        assert_ok(covey_finish(drops[i]));
    if (all->buffers[all->fresh].memory.data)
        memory_free(all->buffers[all->fresh].memory);
}

static void group_transfer(const group *local, const group *remote, uint64_t offset,
                           covey_status expected)
{
    covey_future *transfers[GROUP];
    for (size_t i = 0; i < GROUP; i++)
        transfers[i] = (i % 3 ? covey_write : covey_read)(
            covey_buffer_view(local->buffers[i].buffer), &remote->handles[i], offset, NULL);
    for (size_t i = 0; i < GROUP; i++)
        assert_status(covey_finish(transfers[i]), expected);
}

static void run_rounds(test_owner *owner, group *local, group *remote, size_t rounds)
{
    for (size_t i = 0; i < rounds / GROUP; i++) {
        local->kind = remote->kind = (memory_kind)(i % KINDS);
        group_register(owner->transport, local);
        owner_run(owner, group_register, remote, sizeof *remote);
        group_transfer(local, remote, 0, COVEY_OK);
        group_transfer(local, remote, 1, COVEY_OUT_OF_BOUNDS);
        owner_run(owner, group_drop, remote, sizeof *remote);
        group_transfer(local, remote, 0, COVEY_STALE);
        group_drop(NULL, local);
    }
}

Test(leaks, rounds_of_register_transfer_and_drop_leave_nothing)
{
    test_owner owner = owner_start(NULL);
    group local = {.fresh = 0}, remote = {.fresh = 1};
    usage ours[2], theirs[2];
    for (size_t part = 0; part < 2; part++) {
        run_rounds(&owner, &local, &remote, part ? ROUNDS : 2 * KINDS * GROUP);
        owner_run(&owner, measure, &theirs[part], sizeof(usage));
        measure(NULL, &ours[part]);
    }
    assert_same("the writer", ours[0], ours[1]);
    assert_same("the owner", theirs[0], theirs[1]);
    owner_finish(&owner);
}
