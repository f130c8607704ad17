#include "tests/weights/rig.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

TestSuite(buffer_actor, .init = rig_start, .fini = rig_stop);

static covey_ref serve(covey_tensors *tensors)
{
    covey_ref actor;
    assert_ok(covey_buffer_actor_spawn(rig.ctx, tensors, &actor));
    return actor;
}

/* `name` may be NULL. */
static covey_future *transfer(covey_ref owner, covey_access direction, covey_ref other, char *name)
{
    Covey__Ref ref;
    Covey__Transfer what = COVEY__TRANSFER__INIT;
    Covey__WriteTo write = COVEY__WRITE_TO__INIT;
    Covey__ReadFrom read = COVEY__READ_FROM__INIT;
    covey_ref_to_message(other, what.actor = &ref);
    what.names = &name;
    what.n_names = name != NULL;
    write.target = read.source = &what;
    return covey_call(rig.ctx, owner, direction == COVEY_WRITE ? &write.base : &read.base,
                      PATIENCE);
}

static uint64_t moved(covey_future *call)
{
    assert_ok(covey_wait(call));
    const Covey__Moved *reply = COVEY_REPLY(call, 0, Covey__Moved, covey__moved);
    cr_assert_str_eq(reply->backend, "shm");
    uint64_t bytes = reply->bytes;
    covey_future_release(call);
    return bytes;
}

typedef struct {
    rig_address address;
    size_t rank, ranks;
} holder_setup;

/* The parent orders our use of the values with the actor's, where a race detector cannot see it. */
static void meet_actor(covey_ref actor)
{
    Covey__Describe describe = COVEY__DESCRIBE__INIT;
    assert_ok(covey_finish(covey_call(rig.ctx, actor, &describe.base, PATIENCE)));
}

/* Serves some rows. For each version that it is sent, says whether it held it, and then does. */
static void hold_rows(test_child *parent, void *arg)
{
    const holder_setup *setup = arg;
    rig_join(&setup->address);
    covey_tensors *rows = matrices(100, 0, setup->rank, setup->ranks);
    covey_ref actor = serve(rows);
    child_send(parent, &actor, sizeof actor);
    for (uint64_t version; child_try_receive(parent, &version, sizeof version);) {
        meet_actor(actor);
        bool held = matrices_hold(rows, version);
        matrices_fill(rows, version);
        meet_actor(actor);
        child_send(parent, &held, sizeof held);
    }
    covey_tensors_release(rows);
    rig_stop();
}

static test_child start_holder(size_t rank, size_t ranks, covey_ref *actor)
{
    holder_setup setup = {rig.address, rank, ranks};
    test_child child = child_start(hold_rows, &setup, sizeof setup);
    child_receive(&child, actor, sizeof *actor);
    return child;
}

static bool held_then_filled(test_child *holder, uint64_t version)
{
    bool held;
    child_send(holder, &version, sizeof version);
    child_receive(holder, &held, sizeof held);
    return held;
}

Test(buffer_actor, moves_what_two_others_share_at_a_third_processs_request)
{
    covey_ref whole, part;
    test_child source = start_holder(0, 1, &whole), target = start_holder(1, 4, &part);
    for (uint64_t version = 1; version <= 4; version++) {
        cr_assert(!held_then_filled(&source, version));
        cr_assert_eq(moved(version % 2 ? transfer(whole, COVEY_WRITE, part, NULL)
                                       : transfer(part, COVEY_READ, whole, NULL)),
                     2 * 25 * 1024);
        cr_assert(held_then_filled(&target, version));
    }
    child_kill(&target);
    cr_assert_neq(covey_finish(transfer(whole, COVEY_WRITE, part, NULL)), COVEY_OK);
    cr_assert(held_then_filled(&source, 4));
    child_finish(&source);
}

Test(buffer_actor, moves_named_tensors_and_takes_a_description_as_the_target)
{
    covey_tensors *from = matrices(8, 0, 0, 1), *to = matrices(8, 1, 1, 2),
                  *other = matrices(9, 0, 0, 1);
    covey_ref source = serve(from), target = serve(to);
    matrices_fill(from, 1);
    cr_assert_eq(moved(transfer(source, COVEY_WRITE, target, "up")), 8 * 512);
    cr_assert(!matrices_hold(to, 1));
    assert_fails(covey_finish(transfer(source, COVEY_WRITE, target, "left")), COVEY_NOT_FOUND,
                 "no tensor \"left\"");
    assert_fails(covey_finish(transfer(source, COVEY_WRITE, serve(other), "up")), COVEY_INVALID,
                 "\"up\" has the whole shape [8, 256] here, but [9, 256] at the target");
    assert_fails(covey_finish(transfer(source, COVEY_WRITE, rig.hub, NULL)), COVEY_NOT_IMPLEMENTED,
                 "did not describe");

    Covey__Describe describe = COVEY__DESCRIBE__INIT;
    Covey__Transfer what = COVEY__TRANSFER__INIT;
    Covey__WriteTo write = COVEY__WRITE_TO__INIT;
    assert_fails(covey_finish(covey_call(rig.ctx, source, &write.base, PATIENCE)), COVEY_INVALID,
                 "either `actor` or `tensors`");
    COVEY_AUTO covey_future *described = covey_call(rig.ctx, target, &describe.base, PATIENCE);
    assert_ok(covey_wait(described));
    what.tensors = (Covey__Tensors *)COVEY_REPLY(described, 0, Covey__Tensors, covey__tensors);
    write.target = &what;
    cr_assert_eq(moved(covey_call(rig.ctx, source, &write.base, PATIENCE)), 2 * 8 * 512);
    cr_assert(matrices_hold(to, 1));
    covey_tensors_release(from);
    covey_tensors_release(to);
    covey_tensors_release(other);
}

Test(buffer_actor, a_drop_is_final_also_for_kept_plans)
{
    covey_tensors *from = matrices(8, 0, 0, 1), *to = matrices(8, 0, 0, 1);
    covey_ref source = serve(from), target = serve(to);
    covey_tensors_release(from);
    (void)moved(transfer(source, COVEY_WRITE, target, NULL));
    Covey__Drop drop = COVEY__DROP__INIT;
    assert_fails(covey_finish(covey_call(rig.ctx, target, &drop.base, PATIENCE)), COVEY_INVALID,
                 "has a reference");
    covey_tensors_release(to);
    assert_ok(covey_finish(covey_call(rig.ctx, target, &drop.base, PATIENCE)));
    for (int attempt = 0; attempt < 2; attempt++)
        assert_status(covey_finish(transfer(source, COVEY_WRITE, target, NULL)), COVEY_STALE);
    assert_status(covey_finish(transfer(target, COVEY_WRITE, source, NULL)), COVEY_STALE);
}

Test(buffer_actor, refuses_a_drop_that_would_leave_the_programs_own_buffer_open)
{
    covey_block block = {.name = "w", .layout = {COVEY_U8, 1, {64}}};
    covey_tensors *tensors;
    assert_ok(covey_buffer_alloc(rig.transport, 64, NULL, &block.buffer));
    block.data = covey_buffer_data(block.buffer);
    assert_ok(covey_tensors_create(rig.transport, &block, 1, NULL, &tensors));
    covey_ref actor = serve(tensors);
    covey_tensors_release(tensors);
    Covey__Drop drop = COVEY__DROP__INIT;
    assert_fails(covey_finish(covey_call(rig.ctx, actor, &drop.base, PATIENCE)), COVEY_INVALID,
                 "drop that buffer");
    assert_ok(covey_finish(covey_stop(rig.ctx, actor)));
    assert_ok(covey_finish(covey_buffer_drop(block.buffer, PATIENCE)));
}

static covey_future *read_by_tcp(covey_ref owner, covey_ref other)
{
    Covey__Ref ref;
    Covey__Transfer what = COVEY__TRANSFER__INIT;
    Covey__ReadFrom read = COVEY__READ_FROM__INIT;
    covey_ref_to_message(other, what.actor = &ref);
    what.backend = "tcp";
    read.source = &what;
    return covey_call(rig.ctx, owner, &read.base, PATIENCE);
}

Test(buffer_actor, no_read_lands_after_it_has_stopped)
{
    covey_ref source;
    test_child holder = start_holder(0, 1, &source);
    covey_tensors *kept = matrices(100, 0, 0, 1), *later = matrices(100, 0, 0, 1);
    covey_ref reader = serve(kept);
    (void)held_then_filled(&holder, 1);
    assert_ok(covey_finish(read_by_tcp(reader, source)));

    assert_true(kill(holder.pid, SIGSTOP) == 0);
    assert_true(waitpid(holder.pid, NULL, WUNTRACED) == holder.pid);
    covey_future *stalled = read_by_tcp(reader, source);
    assert_ok(covey_finish(covey_stop(rig.ctx, reader)));
    cr_assert_neq(covey_finish(stalled), COVEY_OK);
    matrices_fill(kept, 2);
    assert_true(kill(holder.pid, SIGCONT) == 0);
    assert_ok(covey_finish(read_by_tcp(serve(later), source)));
    cr_assert(matrices_hold(later, 1) && matrices_hold(kept, 2));
    covey_tensors_release(kept);
    covey_tensors_release(later);
    child_finish(&holder);
}

static void note_release(void *released)
{
    *(_Atomic bool *)released = true;
}

Test(buffer_actor, lets_its_tensors_go_when_it_stops)
{
    static _Atomic bool released;
    covey_tensors *tensors;
    assert_ok(covey_tensors_create(
        rig.transport, &(covey_block){.name = "w"}, 1,
        COVEY_OPTIONS(covey_tensors_options, .release = note_release, .release_arg = &released),
        &tensors));
    covey_ref actor = serve(tensors);
    covey_tensors_release(tensors);
    cr_assert(!released);
    assert_ok(covey_finish(covey_stop(rig.ctx, actor)));
    assert_eventually(atomic_load(&released));
}
