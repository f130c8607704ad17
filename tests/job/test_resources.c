/* What becomes of an actor's buffers, grants and sets when it ends. */
#include "tests/job/rig.h"

#include <covey/tensors.h>
#include <covey/transport.pb-c.h>
#include <covey/weights.h>
#include <stdatomic.h>
#include <string.h>

#define BYTES 4096

/* What the next maker does, and what it made. */
static struct {
    enum {
        LEAVES_ALL,
        DISOWNS,
        DROPS_IN_CLEANUP,
        SERVES_ITS_SET,
        GIVES_ITS_SET_AWAY,
    } habit;
    covey_buffer *buffer, *registered, *roots;
    covey_grant *grant, *grant_of_disowned;
    covey_tensors *tensors;
    covey_handle handles[4];
    atomic_int released;
} made;

static covey_transport *transport;

typedef struct {
    char memory[BYTES];
} Maker;

static void on_release(void *arg)
{
    (void)arg;
    made.released++;
}

static covey_status maker_init(covey_ctx *ctx, Maker *self, const Number *number)
{
    (void)ctx, (void)number;
    const covey_buffer_options *options =
        COVEY_OPTIONS(covey_buffer_options, .release = on_release);
    COVEY_TRY(covey_buffer_alloc(transport, BYTES, options, &made.buffer));
    return covey_buffer_register(transport, self->memory, BYTES, options, &made.registered);
}

static covey_status make_more(covey_ctx *ctx, void *self, covey_future *future, void *token)
{
    (void)self, (void)future;
    covey_block block = {.name = "w", .layout = {COVEY_U8, 1, {BYTES}}};
    COVEY_TRY(covey_tensors_create(transport, &block, 1,
                                   COVEY_OPTIONS(covey_tensors_options, .release = on_release),
                                   &made.tensors));
    made.handles[0] = *covey_buffer_handle(made.buffer);
    made.handles[1] = *covey_buffer_handle(made.registered);
    made.handles[2] = *covey_grant_handle(made.grant);
    made.handles[3] = *covey_buffer_handle(covey_tensors_block(made.tensors, 0)->buffer);
    if (made.habit == DISOWNS) {
        covey_buffer_disown(made.buffer);
        covey_tensors_disown(made.tensors);
        COVEY_TRY(covey_grant_create(made.buffer, covey_transport_id(transport),
                                     &(covey_span){0, BYTES}, 1, 0, &made.grant_of_disowned));
    }
    if (made.habit == SERVES_ITS_SET)
        COVEY_TRY(covey_buffer_actor_spawn(ctx, made.tensors, NULL));
    if (made.habit == GIVES_ITS_SET_AWAY)
        covey_tensors_release(covey_tensors_retain(made.tensors));
    return covey_token_reply(token, NULL);
}

static covey_status on_make(covey_ctx *ctx, Maker *self, const Number *number)
{
    (void)self, (void)number;
    COVEY_TRY(covey_grant_create(made.roots, covey_transport_id(transport), &(covey_span){0, BYTES},
                                 1, 0, &made.grant));
    return covey_then(ctx, covey_timer(ctx, NULL, 0, 0), make_more, covey_keep(ctx), NULL);
}

static covey_status on_bug(covey_ctx *ctx, Maker *self, const Order *order)
{
    (void)ctx, (void)self, (void)order;
    return covey_fail(COVEY_FAILED, "a bug");
}

static covey_future *drop_all(void)
{
    covey_future *drops[] = {
        covey_buffer_drop(made.buffer, 0), covey_buffer_drop(made.registered, 0),
        covey_grant_revoke(made.grant, 0), covey_tensors_drop(made.tensors, 0)};
    covey_future *all = covey_future_join(drops, 4);
    for (size_t i = 0; i < 4; i++)
        covey_future_release(drops[i]);
    return all;
}

static void maker_cleanup(covey_ctx *ctx, Maker *self, covey_status status, const char *cause)
{
    (void)ctx, (void)self, (void)status, (void)cause;
    if (made.habit == DROPS_IN_CLEANUP)
        covey_future_release(drop_all());
}

COVEY_ACTOR(maker, Maker, COVEY_INIT(Number, number, maker_init), COVEY_ON(Number, number, on_make),
            COVEY_ON(Order, order, on_bug), COVEY_CLEANUP(maker_cleanup));

static covey_buffer *source;

static void start(void)
{
    rig_start();
    assert_ok(covey_runtime_join(runtime, NULL, NULL));
    assert_ok(covey_transport_of(root, &transport));
    assert_ok(covey_buffer_alloc(transport, BYTES, NULL, &source));
    assert_ok(covey_buffer_alloc(transport, BYTES, NULL, &made.roots));
    memset(covey_buffer_data(source), 7, BYTES);
}

TestSuite(resources, .init = start, .fini = rig_finish);

static covey_status write_to(const covey_handle *handle)
{
    return covey_finish(covey_write(covey_buffer_view(source), handle, 0, NULL));
}

/* An envelope for each handle: the write landed, or was Stale. */
static const char *writes(void)
{
    static char envelopes[5];
    for (size_t i = 0; i < 4; i++) {
        covey_status status = write_to(&made.handles[i]);
        envelopes[i] = status == COVEY_OK ? 'w' : status == COVEY_STALE ? 'S' : '?';
    }
    return envelopes;
}

static covey_ref maker_start(void)
{
    covey_ref actor;
    assert_ok(covey_spawn(root, &maker, NULL, &actor));
    assert_ok(covey_finish(CALL(actor, NUMBER(0))));
    cr_assert_str_eq(writes(), "wwww");
    return actor;
}

static void maker_fail(covey_ref actor)
{
    covey_future *ended = covey_monitor(root, actor);
    assert_ok(covey_send(root, actor, ORDER(.verb = VERB__FAIL)));
    assert_fails(covey_finish(ended), COVEY_FAILED, "a bug");
    (void)rig_failure();
}

Test(resources, are_gone_when_a_failed_or_killed_actor_has_and_none_leaks)
{
    size_t descriptors = 0;
    for (int round = 0; round < 90; round++) {
        made.habit = (int[]){LEAVES_ALL, DROPS_IN_CLEANUP, SERVES_ITS_SET}[round % 3];
        covey_ref actor = maker_start();
        if (round % 2)
            assert_ok(covey_finish(covey_kill(root, actor)));
        else
            maker_fail(actor);
        cr_assert_eq(made.released, 3 * (round + 1));
        cr_assert_eq(buffer_count(transport), 2);
        cr_assert_str_eq(writes(), "SSSS");
        descriptors = round ? descriptors : count_descriptors();
    }
    assert_eventually(count_descriptors() <= descriptors);
    assert_ok(write_to(covey_buffer_handle(made.roots)));
}

Test(resources, outlive_a_clean_stop)
{
    assert_ok(covey_finish(covey_stop(root, maker_start())));
    assert_ok(covey_finish(covey_buffer_drop(made.registered, 0))); /* its memory was the state */
    made.registered = NULL;
    cr_assert_str_eq(writes(), "wSww");
    cr_assert_eq(((char *)covey_buffer_data(made.buffer))[BYTES - 1], 7);
    assert_ok(covey_finish(drop_all()));
    cr_assert_eq(made.released, 3);
}

Test(resources, outlive_a_failure_once_disowned)
{
    made.habit = DISOWNS;
    maker_fail(maker_start());
    cr_assert_str_eq(writes(), "wSSw");
    memset(covey_buffer_data(made.buffer), 0, BYTES);
    assert_ok(write_to(covey_grant_handle(made.grant_of_disowned)));
    cr_assert_eq(((char *)covey_buffer_data(made.buffer))[BYTES - 1], 7);
    assert_ok(covey_finish(covey_grant_revoke(made.grant_of_disowned, 0)));
    cr_assert_eq(((char *)covey_tensors_block(made.tensors, 0)->data)[BYTES - 1], 7);
    assert_ok(covey_finish(drop_all()));
    cr_assert_eq(made.released, 3);
}

Test(resources, may_be_dropped_by_another_thread_after_the_failure_or_during_it)
{
    maker_fail(maker_start());
    assert_ok(covey_finish(drop_all()));
    cr_assert_eq(made.released, 3);
    for (int round = 2; round < 200; round++) {
        covey_future *killed = covey_kill(root, maker_start());
        assert_ok(covey_finish(drop_all()));
        assert_ok(covey_finish(killed));
        cr_assert_eq(made.released, 3 * round);
    }
    cr_assert_eq(buffer_count(transport), 2);
}

Test(resources, other_references_to_a_set_stay_valid)
{
    for (int round = 1; round <= 2; round++) {
        made.habit = round == 1 ? LEAVES_ALL : GIVES_ITS_SET_AWAY;
        covey_ref actor = maker_start();
        if (made.habit == LEAVES_ALL) {
            covey_tensors_release(covey_tensors_retain(made.tensors));
            (void)covey_tensors_retain(made.tensors);
        }
        maker_fail(actor);
        cr_assert_str_eq(writes(), "SSSw");
        cr_assert_eq(((char *)covey_tensors_block(made.tensors, 0)->data)[0], 7);
        assert_ok(covey_finish(covey_tensors_drop(made.tensors, 0)));
        cr_assert_eq(made.released, 3 * round);
    }
}

/* The handle of the buffer that the mesh's present actor holds. */
static covey_handle handle_of(const covey_mesh *mesh)
{
    covey_handle handle;
    COVEY_AUTO covey_future *call = CALL_ONE(mesh, 0, NUMBER(0));
    assert_ok(covey_wait(call));
    assert_ok(
        covey_handle_from_message(COVEY_REPLY(call, 0, Covey__Handle, covey__handle), &handle));
    return handle;
}

Test(resources, an_old_handle_is_stale_once_the_replacement_answers)
{
    covey_mesh *mesh;
    assert_ok(covey_mesh_spawn_named(rig_procs(NULL), "lender", NULL, &mesh));
    covey_handle old = handle_of(mesh);
    covey_view word = {source, 0, 8, 0};
    for (int round = 0; round < 50; round++) {
        assert_ok(write_to(&old));
        assert_ok(covey_mesh_respawn(mesh, 0));
        covey_handle fresh = handle_of(mesh);
        cr_assert_eq(fresh.owner, old.owner);
        assert_status(covey_finish(covey_write(word, &old, 0, NULL)), COVEY_STALE);
        old = fresh;
    }
}
