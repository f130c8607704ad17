/* The program's own messages have filled the window to a process that Covey's actors must ask. */
#include "tests/weights/ends.h"

#define VERSION 7

TestSuite(crowded, .init = rig_start, .fini = ends_stop);

/* Has the weights in a buffer actor, and on offer at the hub. */
static void hold_weights(test_child *parent, void *address)
{
    rig_join(address);
    trainer self = start_trainer(0, 1);
    covey_ref actor;
    assert_ok(covey_finish(publish(self, VERSION, SYNC(.keep = true))));
    assert_ok(covey_buffer_actor_spawn(rig.ctx, self.tensors, &actor));
    child_send(parent, &actor, sizeof actor);
    (void)child_try_receive(parent, &(char){0}, 1);
    ends_stop();
}

/* The holder is left stopped. */
static test_child crowd_holder(covey_ref *actor)
{
    test_child holder = child_start(hold_weights, &rig.address, sizeof rig.address);
    child_receive(&holder, actor, sizeof *actor);
    process_stop(holder.pid);
    Covey__Values filler = COVEY__VALUES__INIT;
    filler.reals = (double[1024]){0};
    filler.n_reals = 1024;
    for (covey_status status = COVEY_PENDING; status != COVEY_FULL;) {
        COVEY_AUTO covey_future *call = covey_call(rig.ctx, *actor, &filler.base, PATIENCE);
        status = covey_wait_for(call, 0);
        cr_assert(status == COVEY_PENDING || status == COVEY_FULL);
    }
    return holder;
}

/* Gives the request time to be refused, and takes it. */
static void check_waits_for(test_child *holder, covey_future *request)
{
    assert_status(covey_wait_for(request, COVEY_MILLISECONDS(200)), COVEY_PENDING);
    process_resume(holder->pid);
    assert_ok(covey_finish(request));
}

Test(crowded, a_buffer_actor_still_reads)
{
    covey_ref source, target;
    test_child holder = crowd_holder(&source);
    covey_tensors *copy = matrices(ROWS, 0, 0, 1);
    assert_ok(covey_buffer_actor_spawn(rig.ctx, copy, &target));
    Covey__Ref ref;
    Covey__Transfer transfer = COVEY__TRANSFER__INIT;
    Covey__ReadFrom read = COVEY__READ_FROM__INIT;
    covey_ref_to_message(source, transfer.actor = &ref);
    read.source = &transfer;
    check_waits_for(&holder, covey_call(rig.ctx, target, &read.base, PATIENCE));
    cr_assert(matrices_hold(copy, VERSION));
    covey_tensors_release(copy);
    child_finish(&holder);
}

Test(crowded, a_subscriber_still_updates)
{
    covey_ref actor;
    test_child holder = crowd_holder(&actor);
    covey_weights *generator = start_generator(false, NULL, 0, 1);
    check_waits_for(&holder, covey_weights_update(generator, VERSION, NULL));
    cr_assert_eq(served(generator), VERSION);
    child_finish(&holder);
}

Test(crowded, the_hub_still_lists_the_tensors)
{
    covey_ref actor;
    test_child holder = crowd_holder(&actor);
    check_waits_for(&holder, covey_weights_catalog(rig.ctx, rig.hub, NULL, PATIENCE));
    child_finish(&holder);
}

/* ---- With the reserve full too, so that the hub's own sends are refused ---- */

/* Gives the parent an actor of this process to send to. */
static void offer_actor(test_child *parent)
{
    covey_tensors *tensors = matrices(1, 0, 0, 1);
    covey_ref actor;
    assert_ok(covey_buffer_actor_spawn(rig.ctx, tensors, &actor));
    covey_tensors_release(tensors);
    child_send(parent, &actor, sizeof actor);
}

/* Stops the child first. A Describe may use the reserve, as weight sync does. */
static void fill_reserve(test_child *child, covey_ref actor)
{
    Covey__Describe describe = COVEY__DESCRIBE__INIT;
    process_stop(child->pid);
    covey_status status;
    while ((status = covey_send(rig.ctx, actor, &describe.base)) == COVEY_OK)
        continue;
    assert_status(status, COVEY_FULL);
}

static void publish_as_rank_0(test_child *parent, void *address)
{
    rig_join(address);
    covey_future *published = publish(start_trainer(0, 2), VERSION, SYNC(.timeout = PATIENCE / 4));
    offer_actor(parent);
    assert_ok(covey_finish(published));
    (void)child_try_receive(parent, &(char){0}, 1);
    ends_stop();
}

Test(crowded, a_verdict_waits_for_room)
{
    covey_ref actor;
    test_child child = child_start(publish_as_rank_0, &rig.address, sizeof rig.address);
    child_receive(&child, &actor, sizeof actor);
    trainer second = start_trainer(1, 2);
    /* The hub asks rank 0 for this, and so has heard of its publish by the answer. */
    assert_ok(covey_finish(covey_weights_catalog(rig.ctx, rig.hub, NULL, PATIENCE)));
    fill_reserve(&child, actor);
    assert_ok(covey_finish(publish(second, VERSION, NULL)));
    process_resume(child.pid);
    child_finish(&child);
}

static void subscribe_with_spare(test_child *parent, void *address)
{
    rig_join(address);
    covey_weights *generator = start_generator(true, NULL, 0, 1);
    cr_assert_eq(update(generator, VERSION), VERSION);
    assert_ok(covey_finish(covey_weights_verify(generator, NULL)));
    offer_actor(parent);
    (void)child_try_receive(parent, &(char){0}, 1);
    ends_stop();
}

Test(crowded, an_order_to_fetch_waits_for_room)
{
    covey_ref actor;
    trainer source = start_trainer(0, 1);
    test_child child = child_start(subscribe_with_spare, &rig.address, sizeof rig.address);
    assert_ok(covey_finish(publish(source, VERSION, SYNC(.subscribers = 1))));
    child_receive(&child, &actor, sizeof actor);
    fill_reserve(&child, actor);
    check_waits_for(&child,
                    publish(source, VERSION + 1, SYNC(.subscribers = 1, .timeout = PATIENCE / 4)));
    child_finish(&child);
}
