/* Large jobs and large messages. */
#include "tests/job/rig.h"

#include <stdlib.h>

Test(scale, a_mesh_of_512_procs_starts_answers_and_stops)
{
    rig_start();
    covey_mesh *mesh = rig_mesh("gpus=512", NULL);
    cr_assert_eq(
        value_of(covey_mesh_reduce(root, mesh, ORDER(.verb = VERB__RANK), COVEY_SUM, 4 * PATIENCE),
                 0),
        511 * 512 / 2);
    pid_t last = pid_of(mesh, 511);
    rig_finish();
    cr_assert_not(process_alive(last));
}

/* In each proc, two more probes hold both workers until the end, under a short lease. */
Test(scale, huge_casts_to_stuck_workers_get_nobody_declared_dead)
{
    enum {
        BYTES = 256 << 20,
        CASTS = 25
    };
    setenv("COVEY_LEASE", "3s", 1);
    setenv("COVEY_WORKERS", "2", 1);
    rig_start();
    covey_procs *procs = rig_procs("gpus=4");
    covey_mesh *stuck, *mesh;
    const char *gate = gate_create();
    for (int i = 0; i < 2; i++) {
        assert_ok(covey_mesh_spawn(procs, &probe, NULL, &stuck));
        assert_ok(covey_mesh_send(root, stuck, BLOCK_AT(gate)));
    }
    gate_await(gate, 8);
    assert_ok(covey_mesh_spawn(procs, &dedicated_probe, NULL, &mesh));
    Numbered message = NUMBERED__INIT;
    message.padding = (ProtobufCBinaryData){BYTES, calloc(1, BYTES)};
    for (message.sequence = 1; message.sequence <= CASTS; message.sequence++) {
        assert_ok(covey_finish(covey_mesh_room(root, mesh)));
        assert_ok(covey_mesh_send(root, mesh, &message.base));
    }
    free(message.padding.data);
    assert_ok(covey_finish(covey_mesh_room(root, mesh)));
    cr_assert_eq(
        value_of(covey_mesh_reduce(root, mesh, ORDER(.verb = VERB__TALLY), COVEY_SUM, PATIENCE), 0),
        4 * CASTS);
    gate_open(gate);
    assert_ok(covey_finish(CALL_ALL(stuck, NUMBER(1))));
    rig_finish();
}
