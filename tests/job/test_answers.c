/* Replies to a caller that does not read them: they stay bounded, and go when they are unwanted. */
#include "actor/mailbox.h"
#include "actors/cast/relay.h"
#include "base/loop_owner.h"
#include "net/peer.h"
#include "tests/job/rig.h"

#include <stdlib.h>
#include <unistd.h>

#define WINDOW (1 << 20)
#define CALLS 40
#define LARGE(bytes) ORDER(.verb = VERB__FILL, .value = (bytes))

/* The controller calls. Its agent is in this process too, and calls to see how far they have got.
 */
static covey_runtime *agent;
static covey_ctx *bystander;
static covey_future *calls[CALLS];

static _Atomic bool deaf, is_deaf;

static void deafness_run(loop_task *task)
{
    (void)task;
    for (is_deaf = true; deaf; usleep(200))
        (void)loop_tasks_run_once(runtime->loop);
    is_deaf = false;
}

/* The controller goes on sending, and reads nothing. */
static void deafness_set(bool wanted)
{
    static loop_task task = {.run = deafness_run};
    deaf = wanted;
    if (wanted)
        loop_post(runtime->loop, &task);
    assert_eventually(is_deaf == wanted);
}

static void answers_start(void)
{
    setenv("COVEY_WINDOW_BYTES", "1MiB", 1);
    setenv("COVEY_LEASE", "120s", 1);
    rig_start_hosts_within(&agent, 1);
    bystander = covey_runtime_root(agent);
}

static void answers_finish(void)
{
    rig_finish();
    covey_runtime_destroy(agent);
}

TestSuite(answers, .init = answers_start, .fini = answers_finish);

static void large_check(covey_future *call, size_t bytes)
{
    assert_ok(covey_wait(call));
    const Text *text = COVEY_REPLY(call, 0, Text, text);
    cr_assert_eq(text->data.len, bytes);
    for (size_t at = 0; at < bytes; at += 997)
        assert_true(text->data.data[at] == at % 251);
    covey_future_release(call);
}

/* A probe in the agent's process, to which the controller has a link. */
static covey_ref callee_start(void)
{
    covey_ref callee;
    assert_ok(covey_spawn(bystander, &probe, NULL, &callee));
    cr_assert_eq(number_of(CALL(callee, NUMBER(1))), 2);
    return callee;
}

static covey_mesh *mesh_start(covey_procs *procs)
{
    covey_mesh *mesh;
    assert_ok(covey_mesh_spawn(procs, &probe, NULL, &mesh));
    assert_ok(covey_finish(CALL_ALL(mesh, NUMBER(1))));
    return mesh;
}

/* How many Numbered it has handled. The question follows whatever is in its mailbox. */
static int64_t tally_of(covey_ref callee, size_t at)
{
    return value_of(covey_call(bystander, callee, ORDER(.verb = VERB__TALLY), PATIENCE), at);
}

static const ProtobufCMessage *numbered(uint64_t sequence)
{
    static Numbered message = NUMBERED__INIT;
    message.sequence = sequence;
    return &message.base;
}

static size_t mail_bytes(covey_ref callee)
{
    return (slot_of(&agent->slots, callee.actor)->gate & GATE_CHARGE) * CHARGE_UNIT;
}

static void pile_up(covey_ref callee, size_t bytes)
{
    deafness_set(true);
    for (size_t i = 0; i < CALLS; i++)
        calls[i] = CALL(callee, LARGE(bytes));
    assert_eventually(agent->pauses.count);
}

/* Whether the agent's link to `to` has more than `bytes` of answers waiting. */
static bool has_waiting(covey_ref to, size_t bytes)
{
    net_peer *other;
    assert_ok(net_peer_get(agent->network, &to, &other));
    lock_take(&other->lock);
    bool waiting = link_is_congested(other->connection.link, bytes);
    lock_drop(&other->lock);
    net_peer_release(other);
    return waiting;
}

Test(answers, that_pile_up_pause_their_caller_alone_and_keep_its_order)
{
    covey_ref callee = callee_start(), other = callee_start();
    pile_up(callee, WINDOW);
    covey_future *first = CALL(other, numbered(1));
    assert_eventually(mail_bytes(other));
    size_t each = mail_bytes(other);
    for (uint64_t i = 2; i <= 10; i++)
        assert_ok(covey_send(root, other, numbered(i)));
    assert_eventually(mail_bytes(other) == 10 * each);
    cr_assert_eq(tally_of(other, 0), 0);
    cr_assert_eq(tally_of(callee, 0), 0);
    cr_assert_not(has_waiting(covey_self(root), 3 * WINDOW));
    deafness_set(false);
    for (size_t i = 0; i < CALLS; i++)
        large_check(calls[i], WINDOW);
    assert_ok(covey_finish(first));
    assert_ok(covey_finish(CALL(other, numbered(11))));
    cr_assert_eq(tally_of(other, 0), 11);
    cr_assert_eq(tally_of(other, 2 * PROBE_SENDERS), 0, "some were out of order");
}

Test(answers, that_are_small_are_bounded_too)
{
    enum {
        MANY = 3000,
        BYTES = 10000
    };
    covey_ref callee = callee_start();
    static covey_future *many[MANY];
    deafness_set(true);
    for (size_t i = 0; i < MANY; i++)
        many[i] = CALL(callee, LARGE(BYTES));
    assert_eventually(agent->pauses.count);
    cr_assert_eq(tally_of(callee, 0), 0);
    cr_assert_not(has_waiting(covey_self(root), 2 * WINDOW));
    deafness_set(false);
    for (size_t i = 0; i < MANY; i++)
        large_check(many[i], BYTES);
}

Test(answers, one_at_a_time_pause_nobody_however_large)
{
    covey_ref callee = callee_start();
    deafness_set(true);
    covey_future *large = CALL(callee, LARGE(32 * WINDOW)), *small = CALL(callee, numbered(1));
    assert_eventually(tally_of(callee, 0) == 1);
    cr_assert_eq(agent->pauses.count, 0);
    deafness_set(false);
    assert_ok(covey_finish(small));
    large_check(large, 32 * WINDOW);
}

Test(answers, a_paused_caller_s_mail_is_returned_by_a_kill_and_awaited_by_a_stop)
{
    covey_ref callee = callee_start(), stopped = callee_start();
    pile_up(callee, WINDOW);
    covey_future *last = CALL(stopped, NUMBER(1));
    assert_eventually(mail_bytes(stopped));
    covey_future *stop = covey_stop(bystander, stopped);
    assert_ok(covey_finish(covey_kill(bystander, callee)));
    assert_status(covey_wait_for(stop, 0), COVEY_PENDING);
    deafness_set(false);
    large_check(calls[0], WINDOW);
    assert_fails(covey_wait(calls[CALLS - 1]), COVEY_NOT_DELIVERED, "was killed");
    for (size_t i = 1; i < CALLS; i++)
        (void)covey_finish(calls[i]);
    cr_assert_eq(number_of(last), 2);
    assert_ok(covey_finish(stop));
}

static void link_lose(void *arg)
{
    (void)arg;
    covey_ref caller = covey_self(root);
    net_peer *other;
    assert_ok(net_peer_get(agent->network, &caller, &other));
    net_peer_lose(other, "the test has cut it");
    net_peer_release(other);
}

/* The agent then stops, which waits for the mail that was set aside. */
Test(answers, a_pause_ends_with_the_link)
{
    pile_up(callee_start(), WINDOW);
    loop_call(agent->loop, link_lose, NULL);
    assert_ok(covey_finish(covey_runtime_ended(agent)));
    cr_assert_eq(agent->pauses.count, 0);
    deafness_set(false);
    assert_status(covey_wait(calls[CALLS - 1]), COVEY_PEER_LOST);
    for (size_t i = 0; i < CALLS; i++)
        (void)covey_finish(calls[i]);
}

static void all_cancel(void)
{
    cr_assert(has_waiting(covey_self(root), WINDOW));
    for (size_t i = 0; i < CALLS; i++) {
        covey_future_cancel(calls[i]);
        assert_status(covey_finish(calls[i]), COVEY_CANCELLED);
    }
    assert_eventually(!has_waiting(covey_self(root), WINDOW / 8));
    deafness_set(false);
}

/* The first is half sent by then, since no socket holds all of it. */
Test(answers, to_cancelled_calls_are_withdrawn_and_the_next_arrives_whole)
{
    covey_ref callee = callee_start();
    deafness_set(true);
    for (size_t i = 0; i < CALLS; i++)
        calls[i] = CALL(callee, LARGE(i ? WINDOW : 32 * WINDOW));
    assert_eventually(agent->pauses.count);
    all_cancel();
    large_check(CALL(callee, LARGE(3 * WINDOW)), 3 * WINDOW);
}

static bool is_asked_to_pause(covey_ref proc)
{
    net_peer *other;
    assert_ok(net_peer_get(agent->network, &proc, &other));
    lock_take(&other->lock);
    bool asked = other->answers.requested.count;
    lock_drop(&other->lock);
    net_peer_release(other);
    return asked;
}

static void relays_count(void *count)
{
    *(uint64_t *)count = agent->job->relays->last_id;
}

static uint64_t casts_seen(void)
{
    uint64_t count;
    loop_call(agent->loop, relays_count, &count);
    return count;
}

static void mesh_pile_up(const covey_mesh *mesh)
{
    deafness_set(true);
    for (size_t i = 0; i < CALLS; i++)
        calls[i] = CALL_ALL(mesh, LARGE(WINDOW));
    assert_eventually(is_asked_to_pause(covey_mesh_ref(mesh, 0)));
}

Test(answers, that_pile_up_at_an_agent_pause_their_caller_in_its_procs)
{
    covey_procs *procs = rig_procs(NULL);
    covey_mesh *mesh = mesh_start(procs), *other = mesh_start(procs);
    uint64_t before = casts_seen();
    mesh_pile_up(mesh);
    covey_future *late = CALL_ALL(other, numbered(1));
    assert_eventually(casts_seen() == before + CALLS + 1);
    cr_assert_eq(tally_of(covey_mesh_ref(other, 0), 0), 0);
    deafness_set(false);
    for (size_t i = 0; i < CALLS; i++)
        large_check(calls[i], WINDOW);
    assert_ok(covey_finish(late));
    cr_assert_eq(tally_of(covey_mesh_ref(other, 0), 0), 1);
}

Test(answers, to_cancelled_mesh_calls_are_withdrawn)
{
    covey_mesh *mesh = mesh_start(rig_procs(NULL));
    mesh_pile_up(mesh);
    all_cancel();
    large_check(CALL_ALL(mesh, LARGE(3 * WINDOW)), 3 * WINDOW);
}
