/* Meshes on one host. */
#include "tests/job/rig.h"

#include <stdlib.h>
#include <string.h>

Test(mesh, calls_each_rank_and_tells_it_its_place)
{
    rig_start();
    covey_mesh *whole = rig_mesh("dp=2,tp=3", COVEY_OPTIONS(covey_mesh_options, .init = NUMBER(5)));
    covey_mesh *slice = slice_of(whole, "tp=1:");
    size_t size, coordinate;
    cr_assert_str_eq(covey_mesh_dimension(slice, 2, &size), "tp");
    cr_assert(size == 2 && !covey_mesh_dimension(slice, 3, NULL));
    assert_ok(covey_mesh_coordinate(slice, 3, "dp", &coordinate));
    cr_assert_eq(coordinate, 1);
    COVEY_AUTO covey_future *call = CALL_ALL(slice, ORDER(.verb = VERB__WHO, .text = "tp"));
    assert_ok(covey_wait(call));
    cr_assert_eq(covey_future_count(call), 4);
    static const int64_t ranks[] = {1, 2, 4, 5};
    for (size_t i = 0; i < 4; i++) {
        const int64_t *who = COVEY_REPLY(call, i, Covey__Values, covey__values)->integers;
        cr_assert(who[1] == ranks[i] && who[2] == 6 && who[3] == ranks[i] % 3 && who[4] == 5);
        cr_assert_eq(value_of(CALL(covey_mesh_ref(slice, i), ORDER(.verb = VERB__WHO)), 0), who[0]);
        cr_assert_eq(pid_of(whole, (size_t)ranks[i]), who[0]);
    }
    assert_status(covey_finish(CALL_ONE(slice, 4, NUMBER(1))), COVEY_OUT_OF_BOUNDS);
    assert_fails(covey_mesh_send(root, covey_hosts(root), NUMBER(1)), COVEY_INVALID,
                 "a mesh of hosts");
    covey_mesh_release(slice);
    rig_finish();
}

Test(mesh, keeps_each_ranks_result_at_a_deadline_and_streams_them_as_they_come)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=3", NULL);
    const char *gate = gate_create();
    assert_ok(covey_send(root, covey_mesh_ref(mesh, 0), BLOCK_AT(gate)));
    COVEY_AUTO covey_future *call = CALL_ALL(mesh, NUMBER(1));
    size_t seen = 0;
    for (int i = 0; i < 2; i++) {
        covey_future *next = covey_mesh_next(call);
        assert_ok(covey_wait(next));
        seen |= 1U << covey_future_rank(next);
        cr_assert_eq(number_of(next), 2);
    }
    cr_assert_eq(seen, 6);
    assert_status(covey_future_result(call, 0), COVEY_PENDING);
    covey_future *last = covey_mesh_next(call);
    covey_future_cancel(call);
    assert_fails(covey_wait(call), COVEY_CANCELLED, "probe rank 0");
    assert_status(covey_finish(last), COVEY_CANCELLED);
    assert_status(covey_finish(covey_mesh_next(call)), COVEY_STOPPED);
    cr_assert_eq(COVEY_REPLY(call, 2, Number, number)->value, 2);

    COVEY_AUTO covey_future *late = covey_mesh_call(root, mesh, NUMBER(1), COVEY_MILLISECONDS(20));
    assert_fails(covey_wait(late), COVEY_DEADLINE, "no answer to Number");
    assert_status(covey_future_result(late, 0), COVEY_DEADLINE);
    gate_open(gate);
    rig_finish();
}

Test(mesh, streams_a_ranks_own_stop_as_a_failure_and_not_as_the_end)
{
    rig_start();
    COVEY_AUTO covey_future *call = CALL_ALL(
        rig_mesh(NULL, NULL), ORDER(.verb = VERB__FAIL, .value = COVEY_STOPPED, .text = "no more"));
    assert_fails(covey_finish(covey_mesh_next(call)), COVEY_FAILED, "no more");
    assert_status(covey_future_result(call, 0), COVEY_STOPPED);
    assert_status(covey_finish(covey_mesh_next(call)), COVEY_STOPPED);
    rig_finish();
}

Test(mesh, passes_a_cancel_on_to_the_handlers)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", NULL);
    covey_future *call = CALL_ALL(mesh, ORDER(.verb = VERB__KEEP));
    covey_future_cancel(call);
    assert_status(covey_finish(call), COVEY_CANCELLED);
    assert_eventually(number_of(CALL_ONE(mesh, 1, ORDER(.verb = VERB__IS_KEPT_CANCELLED))));
    rig_finish();
}

Test(mesh, chooses_a_rank_that_is_healthy_and_least_busy)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=4", NULL), *first = slice_of(mesh, "gpus=0");
    assert_ok(covey_finish(covey_mesh_stop(first)));
    covey_future *busy = CALL_ONE(mesh, 2, ORDER(.verb = VERB__KEEP));
    assert_eventually(covey_finish(covey_mesh_choose(root, first, NUMBER(1), PATIENCE)) &&
                      strstr(covey_error(), "every rank"));
    size_t seen = 0;
    for (int i = 0; i < 12; i++) {
        covey_future *call = covey_mesh_choose(root, mesh, ORDER(.verb = VERB__WHO), PATIENCE);
        assert_ok(covey_wait(call));
        size_t rank = covey_future_rank(call);
        seen |= 1U << rank;
        cr_assert_eq(value_of(call, 1), (int64_t)rank);
    }
    cr_assert_eq(seen, 10);
    covey_future_release(busy);
    covey_mesh_release(first);
    rig_finish();
}

Test(mesh, feeds_an_accumulating_port)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=4", NULL);
    covey_port *port;
    assert_ok(
        covey_port_open(root, COVEY_OPTIONS(covey_port_options, .accumulate = COVEY_SUM), &port));
    assert_ok(
        covey_mesh_send(root, mesh, ORDER(.verb = VERB__SEND, .to = REF(covey_port_ref(port)))));
    int64_t total;
    while ((total = value_of(covey_port_next(port, PATIENCE), 0)) < 6) {
    }
    cr_assert_eq(total, 6);
    assert_fails(covey_finish(CALL(covey_port_ref(port), NUMBER(1))), COVEY_NOT_DELIVERED,
                 "only covey.Values");
    covey_port_close(port);
    rig_finish();
}

Test(mesh, travels_and_an_actor_owns_the_meshes_that_it_spawns)
{
    rig_start();
    covey_procs *procs = rig_procs("gpus=4");
    covey_mesh *mesh, *theirs;
    Covey__Mesh message;
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    assert_ok(covey_mesh_to_message(mesh, &message));
    cr_assert_eq(value_of(CALL_ONE(mesh, 1, ORDER(.verb = VERB__CALL_MESH, .mesh = &message)), 0),
                 6);

    assert_ok(covey_mesh_to_message(procs, &message));
    COVEY_AUTO covey_future *spawn =
        CALL_ONE(mesh, 2, ORDER(.verb = VERB__SPAWN_MESH, .mesh = &message));
    assert_ok(covey_wait(spawn));
    assert_ok(
        covey_mesh_from_message(root, COVEY_REPLY(spawn, 0, Covey__Mesh, covey__mesh), &theirs));
    assert_ok(covey_finish(CALL_ALL(theirs, NUMBER(1))));
    assert_fails(covey_mesh_respawn(theirs, 0), COVEY_INVALID, "owner");

    COVEY_AUTO covey_future *ends = covey_mesh_monitor(theirs);
    assert_ok(covey_send(root, covey_mesh_ref(theirs, 0),
                         ORDER(.verb = VERB__FAIL, .text = "deep down")));
    const covey_failure *failure = rig_failure();
    cr_assert(failure->mesh == mesh && failure->rank == 2);
    cr_assert_str_eq(failure->cause, "probe rank 0 failed: deep down");
    cr_assert_neq(covey_wait(ends), COVEY_OK);
    assert_status(covey_future_result(ends, 3), COVEY_KILLED);
    covey_mesh_release(theirs);

    message.encoded.len /= 2;
    assert_status(covey_mesh_from_message(root, &message, &theirs), COVEY_CORRUPT);
    rig_finish();
}

Test(mesh, is_full_only_for_slices_that_have_the_slow_rank)
{
    enum {
        MAILBOX = 1 << 20,
        WINDOW = 8 << 20,
        PADDING = 10000
    };
    rig_start();
    covey_mesh *mesh =
        rig_mesh("gpus=2", COVEY_OPTIONS(covey_mesh_options, .mailbox_bytes = MAILBOX));
    covey_mesh *slow = slice_of(mesh, "gpus=0"), *other = slice_of(mesh, "gpus=1");
    const char *gate = gate_create();
    assert_ok(covey_mesh_send(root, slow, BLOCK_AT(gate)));
    static uint8_t padding[PADDING];
    Numbered message = NUMBERED__INIT;
    message.padding = (ProtobufCBinaryData){PADDING, padding};
    for (covey_status status = COVEY_OK; status == COVEY_OK;) {
        message.sequence++;
        cr_assert_leq(message.sequence * PADDING, MAILBOX + WINDOW + 2 * PADDING);
        status = covey_mesh_send(root, slow, &message.base);
        assert_ok(covey_finish(covey_mesh_room(root, other)));
        assert_ok(covey_finish(CALL_ALL(other, NUMBER(1))));
    }
    assert_status(covey_mesh_send(root, mesh, NUMBER(1)), COVEY_FULL);
    covey_future *room = covey_mesh_room(root, mesh);
    assert_status(covey_wait_for(room, COVEY_MILLISECONDS(5)), COVEY_PENDING);
    gate_open(gate);
    assert_ok(covey_finish(room));
    cr_assert_eq(value_of(CALL_ONE(mesh, 0, ORDER(.verb = VERB__TALLY)), 0),
                 (int64_t)message.sequence - 1);
    covey_mesh_release(slow);
    covey_mesh_release(other);
    rig_finish();
}

Test(mesh, sends_when_there_is_room_in_order_with_direct_mail)
{
    enum {
        COUNT = 200
    };
    setenv("COVEY_WINDOW_BYTES", "1MiB", 1);
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", COVEY_OPTIONS(covey_mesh_options, .mailbox_bytes = 4096));
    covey_mesh *all = slice_of(mesh, "");
    const char *gate = gate_create();
    assert_ok(covey_send(root, covey_mesh_ref(mesh, 0), BLOCK_AT(gate)));
    static uint8_t padding[50000];
    Numbered message = NUMBERED__INIT;
    message.padding = (ProtobufCBinaryData){sizeof padding, padding};
    covey_future *sent[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        message.sequence = i + 1;
        sent[i] = i % 4 == 3 ? covey_send_when_room(root, covey_mesh_ref(mesh, 1), &message.base)
                             : covey_mesh_send_when_room(root, all, &message.base);
    }
    covey_mesh_release(all);
    assert_status(covey_wait_for(sent[COUNT - 1], 0), COVEY_PENDING);
    gate_open(gate);
    for (size_t i = 0; i < COUNT; i++)
        assert_ok(covey_finish(sent[i]));
    for (size_t rank = 0; rank < 2; rank++) {
        covey_future *tally =
            call_when_room(covey_mesh_ref(mesh, rank), ORDER(.verb = VERB__TALLY));
        cr_assert_eq(value_of(covey_future_retain(tally), 0), rank ? COUNT : COUNT / 4 * 3);
        cr_assert_eq(value_of(tally, 2 * PROBE_SENDERS), 0);
    }
    assert_fails(covey_finish(covey_mesh_send_when_room(root, covey_hosts(root), NUMBER(1))),
                 COVEY_INVALID, "a mesh of hosts");
    rig_finish();
}

Test(mesh, is_never_full_for_calls_that_are_made_one_at_a_time)
{
    setenv("COVEY_WINDOW_BYTES", "1MiB", 1);
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=2", COVEY_OPTIONS(covey_mesh_options, .mailbox_bytes = 1024));
    static uint8_t data[2 << 20];
    Text text = TEXT__INIT;
    text.data = (ProtobufCBinaryData){sizeof data, data};
    for (int i = 0; i < 20; i++)
        assert_ok(covey_finish(CALL_ALL(mesh, &text.base)));
    rig_finish();
}

Test(mesh, takes_a_timeout_of_zero_for_the_default_and_a_negative_one_for_past)
{
    setenv("COVEY_CALL_TIMEOUT", "30ms", 1);
    rig_start();
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    const char *gate = gate_create();
    assert_ok(covey_mesh_send(root, mesh, BLOCK_AT(gate)));
    covey_future *calls[] = {covey_mesh_call(root, mesh, NUMBER(1), 0),
                             covey_mesh_call_one(root, mesh, 0, NUMBER(1), 0),
                             covey_mesh_choose(root, mesh, NUMBER(1), 0),
                             covey_mesh_reduce(root, mesh, NUMBER(1), COVEY_SUM, 0),
                             covey_lookup(root, covey_self(root), "nobody", 0)};
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        assert_fails(covey_finish(calls[i]), COVEY_DEADLINE, "within 0.03 s");
    assert_status(covey_finish(covey_mesh_call(root, mesh, NUMBER(1), INT64_MIN)), COVEY_DEADLINE);
    gate_open(gate);
    rig_finish();
}

Test(mesh, is_spawned_without_a_handle_and_refuses_other_null_outputs)
{
    rig_start();
    covey_procs *procs = rig_procs("gpus=1");
    assert_ok(covey_mesh_spawn(procs, &probe, COVEY_OPTIONS(covey_mesh_options, .init = NUMBER(-1)),
                               NULL));
    assert_contains(rig_failure()->cause, "born with a negative number");
    assert_fails(covey_mesh_slice(procs, "", NULL), COVEY_INVALID, "is NULL");
    assert_fails(covey_mesh_coordinate(procs, 0, "gpus", NULL), COVEY_INVALID, "is NULL");
    assert_fails(covey_coordinate(root, "gpus", NULL), COVEY_INVALID, "is NULL");
    assert_fails(covey_mesh_to_message(procs, NULL), COVEY_INVALID, "is NULL");
    rig_finish();
}

Test(procs, are_limited_on_each_host)
{
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    covey_procs *procs;
    assert_fails(covey_procs_spawn(covey_hosts(root), "a=17,b=241", PROC_OPTIONS, &procs),
                 COVEY_LIMIT, "4096 procs on each host");
    rig_finish();
}

Test(procs, run_any_command_with_its_rank_and_report_how_it_ended)
{
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    covey_procs *procs;
    const char *script = "echo \"$WORD $WORLD_SIZE\" >&2; exit $((RANK == 2 ? 7 : 0))";
    assert_ok(
        covey_procs_spawn(covey_hosts(root), "n=3",
                          COVEY_OPTIONS(covey_procs_options, .command = ARGS("sh", "-c", script),
                                        .env = ARGS("WORD=a=b")),
                          &procs));
    COVEY_AUTO covey_future *ends = covey_mesh_monitor(procs);
    assert_fails(covey_wait(ends), COVEY_FAILED, "exited with status 7");
    assert_ok(covey_future_result(ends, 1));
    const covey_failure *failure = rig_failure();
    cr_assert(failure->mesh == procs && failure->rank == 2 && failure->exit_code == 7);
    cr_assert_str_eq(failure->stderr_tail, "a=b 3\n");

    assert_ok(covey_procs_spawn(covey_hosts(root), NULL,
                                COVEY_OPTIONS(covey_procs_options, .command = ARGS("sleep", "600")),
                                &procs));
    assert_ok(covey_finish(covey_mesh_stop(procs)));
    rig_finish();
}

Test(procs, that_cannot_start_fail_the_first_call_and_their_owner)
{
    rig_start();
    covey_mesh *mesh;
    covey_procs *procs = rig_procs(NULL);
    assert_ok(covey_mesh_spawn_named(procs, "unlisted", NULL, &mesh));
    assert_fails(covey_finish(CALL_ALL(mesh, NUMBER(1))), COVEY_NOT_DELIVERED,
                 "no actor type \"unlisted\"");
    assert_contains(rig_failure()->cause, "no actor type \"unlisted\"");

    assert_ok(covey_procs_spawn(
        covey_hosts(root), NULL,
        COVEY_OPTIONS(covey_procs_options, .command = ARGS("/no/such/program")), &procs));
    assert_contains(rig_failure()->cause, "cannot run /no/such/program: No such file");
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    assert_fails(covey_finish(CALL_ALL(mesh, NUMBER(1))), COVEY_NOT_DELIVERED, "cannot run");
    assert_contains(rig_failure()->cause, "cannot run");
    rig_finish();
}

Test(mesh, handles_of_the_root_outlive_its_end)
{
    rig_start();
    covey_mesh *mesh = rig_mesh(NULL, NULL);
    covey_procs *procs;
    assert_ok(covey_finish(covey_kill(root, covey_self(root))));
    assert_status(covey_finish(CALL_ALL(mesh, NUMBER(1))), COVEY_NOT_DELIVERED);
    assert_status(covey_procs_spawn(covey_hosts(root), NULL, PROC_OPTIONS, &procs), COVEY_STOPPED);
    rig_finish();
}

Test(mesh, is_split_flattened_and_renamed)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=6", NULL), *split, *flat, *renamed;
    assert_ok(covey_mesh_split(mesh, "gpus", "dp=2,tp=3", &split));
    covey_mesh *uneven = slice_of(split, "tp=0:2");
    assert_ok(covey_mesh_flatten(uneven, "rank", &flat));
    assert_ok(covey_mesh_rename(flat, "rank", "worker", &renamed));
    covey_mesh *middle = slice_of(renamed, "worker=1:3");
    cr_assert_eq(
        value_of(covey_mesh_reduce(root, middle, ORDER(.verb = VERB__RANK), COVEY_SUM, PATIENCE),
                 0),
        1 + 3);
    covey_mesh *handles[] = {split, uneven, flat, renamed, middle};
    for (size_t i = 0; i < 5; i++)
        covey_mesh_release(handles[i]);
    rig_finish();
}
