/* Drops and grants: what they stop, and that they are final. */
#include "tests/transport/rig.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define SHORT_TIMEOUT COVEY_MILLISECONDS(200)
#define CANARY 9

TestSuite(drop, .init = pair_start, .fini = pair_finish);
TestSuite(grant, .init = pair_start, .fini = pair_finish);

/* Keeps two writes in flight until one fails, and says when it is under way and how it ended. */
static void write_until_refused(side *there, test_child *parent, const void *arg)
{
    const covey_handle *target = arg;
    uint64_t half = target->bytes / 2;
    covey_view source = covey_buffer_view(side_buffer(there, half, 0, 1));
    assert_ok(covey_finish(covey_write(source, target, 0, NULL)));
    covey_future *write = covey_write(source, target, 0, NULL);
    child_meet(parent);
    covey_status status = COVEY_OK;
    for (uint64_t at = half; status == COVEY_OK; at = half - at) {
        covey_future *next = covey_write(source, target, at, NULL);
        status = covey_finish(write);
        write = next;
    }
    (void)covey_finish(write);
    child_send(parent, &status, sizeof status);
}

static void writer_start(const covey_handle *target)
{
    far_run(&far, write_until_refused, target, sizeof *target);
    child_meet(&far.child);
}

static void writer_expect_refused(void)
{
    covey_status status;
    child_receive(&far.child, &status, sizeof status);
    assert_status(status, COVEY_STALE);
}

static void on_release(void *released)
{
    atomic_store((_Atomic bool *)released, true);
}

/* A second registration of a buffer's memory, which therefore outlives the drop. */
static covey_buffer *alias_of(covey_buffer *memory, _Atomic bool *released)
{
    covey_buffer *alias;
    assert_ok(covey_buffer_register(
        here.transport, covey_buffer_data(memory), covey_buffer_handle(memory)->bytes,
        COVEY_OPTIONS(covey_buffer_options, .release = on_release, .release_arg = released),
        &alias));
    return alias;
}

static covey_grant *grant_all(covey_buffer *buffer)
{
    covey_grant *grant;
    covey_span all = {0, covey_buffer_handle(buffer)->bytes};
    assert_ok(covey_grant_create(buffer, far.id, &all, 1, 0, &grant));
    return grant;
}

/* With the writer stopped: either the memory is safe at once, or the error names the writer. */
static void check_final(covey_future *giving_up, covey_buffer *memory, _Atomic bool *released)
{
    uint64_t bytes = covey_buffer_handle(memory)->bytes;
    covey_status status = covey_finish(giving_up);
    if (status == COVEY_OK) {
        cr_assert(rig_can_cut() || rig_is_staged());
        buffer_fill(memory, 0, bytes, CANARY);
    } else {
        assert_fails(status, COVEY_DEADLINE,
                     test_format("%016" PRIx64 " (pid %d", far.id, far.child.pid));
        cr_assert_not(rig_can_cut());
    }
    cr_assert(!released || *released == (status == COVEY_OK));
    process_resume(far.child.pid);
    writer_expect_refused();
    cr_assert(status != COVEY_OK || buffer_holds(memory, 0, bytes, CANARY, 0));
    assert_eventually(!released || *released);
}

Test(drop, is_final_or_names_a_stopped_writer)
{
    _Atomic bool released = false;
    /* Host memory that is registered is out of a GPU's reach. */
    if (strcmp(rig_backend(), "cuda") == 0)
        here.memory = MEMORY_GPU;
    covey_buffer *memory = side_buffer(&here, 4 * MIB, 0, 0), *alias = alias_of(memory, &released);
    writer_start(covey_buffer_handle(alias));
    process_stop(far.child.pid);
    check_final(covey_buffer_drop(alias, SHORT_TIMEOUT), memory, &released);
}

Test(grant, revoke_is_final_or_names_a_stopped_writer)
{
    covey_buffer *memory = side_buffer(&here, 4 * MIB, 0, 0);
    covey_grant *grant = grant_all(memory);
    writer_start(covey_grant_handle(grant));
    process_stop(far.child.pid);
    check_final(covey_grant_revoke(grant, SHORT_TIMEOUT), memory, NULL);
    assert_ok(far_write(&far, covey_buffer_handle(memory), 0, KIB, 3, 0));
}

Test(drop, ends_when_a_stopped_writer_is_killed)
{
    covey_buffer *buffer = side_buffer(&here, MIB, 0, 0);
    writer_start(covey_buffer_handle(buffer));
    process_stop(far.child.pid);
    covey_future *drop = covey_buffer_drop(buffer, COVEY_FOREVER);
    child_kill(&far.child);
    far.child.pid = 0;
    assert_ok(covey_finish(drop));
}

Test(grant, revoke_stops_a_running_writer_every_time)
{
    covey_buffer *memory = side_buffer(&here, 300 * KIB, 0, 0);
    for (int round = 0; round < 10; round++) {
        covey_grant *grant = grant_all(memory);
        writer_start(covey_grant_handle(grant));
        assert_ok(covey_finish(covey_grant_revoke(grant, PATIENCE)));
        buffer_fill(memory, 0, 300 * KIB, CANARY);
        writer_expect_refused();
        cr_assert(buffer_holds(memory, 0, 300 * KIB, CANARY, 0));
    }
}

Test(drop, of_a_source_ends_its_transfers_first)
{
    covey_handle target = far_buffer(&far, MIB, 0, 0);
    covey_buffer *source = side_buffer(&here, MIB, 0, 1);
    process_stop(far.child.pid);
    COVEY_AUTO covey_future *write = covey_write(covey_buffer_view(source), &target, 0, NULL);
    assert_ok(covey_finish(covey_buffer_drop(source, PATIENCE)));
    assert_fails(covey_wait(write), COVEY_STALE, "local buffer");
    process_resume(far.child.pid);
}

Test(grant, covers_only_its_spans_its_access_and_its_peer)
{
    covey_buffer *local = side_buffer(&here, KIB, 0, 1);
    covey_handle whole = far_buffer(&far, KIB, 0, 2);
    covey_peer self = covey_transport_id(here.transport);
    covey_span first = {500, 100}, second = {100, 100};
    covey_handle grant = far_grant(&far, &whole, self, first, second, COVEY_WRITE);
    covey_handle other = far_grant(&far, &whole, self + 1, first, second, 0);
    assert_ok(covey_finish(covey_write(view_of(local, 0, 100), &grant, 100, NULL)));
    assert_ok(covey_finish(covey_write(view_of(local, 0, 1), &grant, 599, NULL)));
    assert_fails(covey_finish(covey_write(view_of(local, 0, 101), &grant, 100, NULL)),
                 COVEY_OUT_OF_BOUNDS, "outside the grant");
    assert_status(covey_finish(covey_write(view_of(local, 0, 2), &grant, 499, NULL)),
                  COVEY_OUT_OF_BOUNDS);
    assert_status(covey_finish(covey_read(view_of(local, 0, 1), &grant, 100, NULL)), COVEY_DENIED);
    assert_fails(covey_finish(covey_write(view_of(local, 0, 1), &other, 500, NULL)), COVEY_DENIED,
                 "another peer");
    assert_ok(far_revoke(&far, &grant));
    assert_fails(covey_finish(covey_write(view_of(local, 0, 1), &grant, 500, NULL)), COVEY_STALE,
                 "revoked");
    cr_assert(far_holds(&far, &whole, 100, 100, 1, 0));
    cr_assert(far_holds(&far, &whole, 200, 399, 2, 200));
    assert_ok(covey_finish(covey_write(view_of(local, 0, KIB), &whole, 0, NULL)));
}

Test(grant, dies_with_its_buffer)
{
    covey_buffer *local = side_buffer(&here, KIB, 0, 1);
    covey_handle whole = far_buffer(&far, KIB, 0, 2);
    covey_handle grant = far_grant(&far, &whole, covey_transport_id(here.transport),
                                   (covey_span){0, 600}, (covey_span){500, 524}, 0);
    assert_ok(covey_finish(covey_write(view_of(local, 0, KIB), &grant, 0, NULL)));
    assert_ok(far_drop(&far, &whole));
    assert_status(covey_finish(covey_write(view_of(local, 0, 1), &grant, 0, NULL)), COVEY_STALE);
    assert_ok(far_revoke(&far, &grant));
}

/* ---- Buffers that only grants reach ---- */

/* Every way to reach a buffer. Gives the status that they all share. */
static covey_status reach_every_way(side *from, const covey_handle *handle)
{
    covey_buffer *local = side_buffer(from, 64 * KIB, 0, 7);
    covey_view all = covey_buffer_view(local), word = view_of(local, 0, 8);
    covey_plan *plan, *paged;
    assert_ok(covey_plan_create(from->transport, COVEY_WRITE,
                                &(covey_range){.local = all, .remote = handle}, 1, &plan));
    assert_ok(covey_plan_create_paged(
        from->transport, COVEY_WRITE,
        &(covey_pages){.local = all, .remote = handle, .page_bytes = KIB}, 1, &paged));
    const uint32_t page = 3;
    covey_status first = covey_finish(covey_write(all, handle, 0, NULL));
    assert_status(covey_finish(covey_write(word, handle, 0, NULL)), first);
    assert_status(covey_finish(covey_plan_run(plan, NULL)), first);
    assert_status(covey_finish(covey_plan_run_pages(paged, &page, &page, 1, NULL)), first);
    assert_status(covey_finish(covey_read(word, handle, 0, NULL)), first);
    assert_status(covey_finish(covey_read(all, handle, 0, NULL)), first);
    covey_status atomic =
        covey_finish(covey_fetch_add(from->transport, handle, 0, first != COVEY_OK, NULL));
    bool unserved = strcmp(rig_backend(), "cuda") == 0 && handle->device == COVEY_HOST;
    cr_assert(atomic == first || atomic == (unserved ? COVEY_UNAVAILABLE : COVEY_NOT_IMPLEMENTED),
              "%s", covey_error());
    cr_assert(buffer_holds(local, 0, 64 * KIB, 7, 0));
    covey_plan_destroy(plan);
    covey_plan_destroy(paged);
    return first;
}

static void reach_and_tell(side *there, test_child *parent, const void *handle)
{
    covey_status status = reach_every_way(there, handle);
    child_send(parent, &status, sizeof status);
}

static covey_status far_reach(const covey_handle *handle)
{
    covey_status status;
    far_run(&far, reach_and_tell, handle, sizeof *handle);
    child_receive(&far.child, &status, sizeof status);
    return status;
}

static covey_buffer *private_buffer(covey_access access)
{
    covey_buffer *model = side_buffer(&here, 64 * KIB, 0, 0), *buffer;
    const covey_buffer_options *options =
        COVEY_OPTIONS(covey_buffer_options, .device = covey_buffer_handle(model)->device,
                      .access = access, .grants_only = true);
    assert_ok(here.memory == MEMORY_CALLER
                  ? covey_buffer_register(here.transport, covey_buffer_data(model), 64 * KIB,
                                          options, &buffer)
                  : covey_buffer_alloc(here.transport, 64 * KIB, options, &buffer));
    buffer_fill(buffer, 0, 64 * KIB, CANARY);
    return buffer;
}

Test(grant, is_the_only_way_into_a_private_buffer_until_that_is_shared)
{
    covey_buffer *buffer = private_buffer(0);
    const covey_handle *own = covey_buffer_handle(buffer);
    assert_status(far_reach(own), COVEY_DENIED);
    /* Within this side both ends are of one kind, and `cuda` needs one on a GPU. */
    bool unserved = strcmp(rig_backend(), "cuda") == 0 && here.memory != MEMORY_GPU;
    covey_status refusal = unserved ? COVEY_UNAVAILABLE : COVEY_DENIED;
    assert_status(reach_every_way(&here, own), refusal);

    covey_grant *grant = grant_all(buffer);
    covey_handle granted = *covey_grant_handle(grant);
    assert_status(reach_every_way(&here, &granted), COVEY_DENIED);
    cr_assert(buffer_holds(buffer, 0, 64 * KIB, CANARY, 0));
    assert_ok(far_reach(&granted));
    cr_assert(buffer_holds(buffer, 0, 64 * KIB, 7, 0));
    buffer_fill(buffer, 0, 64 * KIB, CANARY);
    assert_status(far_reach(own), COVEY_DENIED);

    assert_ok(covey_finish(covey_grant_revoke(grant, PATIENCE)));
    assert_status(far_reach(&granted), COVEY_STALE);
    for (uint64_t last = granted.generation + 2, generation = 0; generation <= last; generation++) {
        granted.generation = generation;
        cr_assert_neq(far_reach(&granted), COVEY_OK);
    }
    cr_assert(buffer_holds(buffer, 0, 64 * KIB, CANARY, 0));

    assert_ok(covey_buffer_share(buffer));
    assert_ok(far_reach(own));
    cr_assert(buffer_holds(buffer, 0, 64 * KIB, 7, 0));
    assert_status(reach_every_way(&here, own), unserved ? COVEY_UNAVAILABLE : COVEY_OK);
}

Test(grant, of_one_private_buffer_opens_no_other)
{
    covey_buffer *granted = private_buffer(0), *other = private_buffer(0);
    covey_handle made_up = *covey_grant_handle(grant_all(granted));
    assert_ok(far_reach(&made_up));
    made_up.id = covey_buffer_handle(other)->id;
    assert_status(far_reach(&made_up), COVEY_STALE);
    cr_assert(buffer_holds(other, 0, 64 * KIB, CANARY, 0));
}

Test(grant, a_made_up_access_writes_no_read_only_private_buffer)
{
    covey_buffer *buffer = private_buffer(COVEY_READ);
    covey_handle own = *covey_buffer_handle(buffer),
                 granted = *covey_grant_handle(grant_all(buffer));
    own.access = granted.access = COVEY_READ | COVEY_WRITE;
    assert_status(far_write(&far, &granted, 0, KIB, 3, 0), COVEY_DENIED);
    assert_status(far_write(&far, &own, 0, KIB, 3, 0), COVEY_DENIED);
    assert_ok(covey_buffer_share(buffer));
    assert_status(far_write(&far, &own, 0, KIB, 3, 0), COVEY_DENIED);
    assert_status(far_write(&far, &own, 0, 8, 3, 0), COVEY_DENIED);
    cr_assert(buffer_holds(buffer, 0, 64 * KIB, CANARY, 0));
}

/* ---- Threads, and what is left behind ---- */

typedef struct {
    covey_buffer *memory, *alias;
    covey_handle target;
    _Atomic bool released;
    int stage;
} relay;

static void *relay_run(void *arg)
{
    relay *state = arg;
    if (state->stage == 0)
        state->memory = side_buffer(&here, MIB, 0, 1);
    else if (state->stage == 1)
        state->alias = alias_of(state->memory, &state->released);
    else if (state->stage == 2)
        assert_ok(
            covey_finish(covey_write(covey_buffer_view(state->alias), &state->target, 0, NULL)));
    else
        assert_ok(
            covey_finish(covey_buffer_drop(state->stage == 3 ? state->alias : state->memory, 0)));
    return NULL;
}

Test(drop, each_step_may_be_on_a_fresh_thread)
{
    relay state = {.target = far_buffer(&far, MIB, 0, 0)};
    for (; state.stage < 5; state.stage++) {
        pthread_t thread;
        cr_assert_eq(pthread_create(&thread, NULL, relay_run, &state), 0);
        pthread_join(thread, NULL);
    }
    cr_assert(state.released);
    cr_assert(far_holds(&far, &state.target, 0, MIB, 1, 0));
}

typedef struct {
    size_t descriptors, mappings, buffers;
    uint64_t pinned_kib;
} holdings;

static holdings holdings_now(covey_transport *transport)
{
    transport_snapshot now;
    assert_ok(transport_snapshot_take(transport, &now));
    const char *pinned = strstr(test_read_file("/proc/self/status", NULL), "VmPin:");
    holdings held = {count_descriptors(), count_mappings("memfd:") + count_mappings("/dev/"),
                     now.buffers, pinned ? strtoull(pinned + strlen("VmPin:"), NULL, 10) : 0};
    transport_snapshot_free(&now);
    return held;
}

static void report_holdings(side *there, test_child *parent, const void *arg)
{
    (void)arg;
    holdings held = holdings_now(there->transport);
    child_send(parent, &held, sizeof held);
}

static bool holdings_are(holdings both[2], bool record)
{
    holdings now[2] = {holdings_now(here.transport)};
    far_run(&far, report_holdings, "", 1);
    child_receive(&far.child, &now[1], sizeof *now);
    if (record)
        memcpy(both, now, sizeof now);
    return memcmp(both, now, sizeof now) == 0;
}

static void round_make(unsigned round)
{
    covey_buffer *local = side_buffer(&here, 5000, 0, 1);
    covey_view all = covey_buffer_view(local);
    covey_handle remote = far_buffer(&far, 5000, 0, 0);
    assert_ok(covey_finish((round % 2 ? covey_read : covey_write)(all, &remote, 0, NULL)));
    assert_status(covey_finish(covey_write(all, &remote, 1, NULL)), COVEY_OUT_OF_BOUNDS);
    covey_future *overtaken = covey_write(all, &remote, 0, NULL);
    if (round % 3 == 0)
        covey_future_cancel(overtaken);
    assert_ok(far_drop(&far, &remote));
    (void)covey_finish(overtaken);
    assert_status(covey_finish(covey_write(all, &remote, 0, NULL)), COVEY_STALE);
    assert_ok(covey_finish(covey_buffer_drop(local, 0)));
}

Test(drop, rounds_of_register_transfer_and_drop_leave_nothing)
{
    const char *asked = getenv("TEST_ROUNDS");
    unsigned long rounds = asked ? strtoul(asked, NULL, 10) : 100;
    holdings before[2];
    /* This opens every lane, and whatever else is made once. */
    covey_handle wide = far_buffer(&far, 4 * MIB, 0, 0);
    assert_ok(covey_finish(
        covey_write(covey_buffer_view(side_buffer(&here, 4 * MIB, 0, 0)), &wide, 0, NULL)));
    for (unsigned round = 0; round < 10; round++)
        round_make(round);
    (void)holdings_are(before, true);
    for (unsigned round = 0; round < rounds; round++)
        round_make(round);
    assert_eventually(holdings_are(before, false));
}
