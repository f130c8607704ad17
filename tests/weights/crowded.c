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
