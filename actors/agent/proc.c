/*
 * One proc's life: it is started, watched, stopped and reaped on the loop. Its record stays after
 * its end, to tell how it ended, until the rank is respawned or ENDINGS_KEPT others have ended.
 *
 * When a proc's link closes, its peer is not declared lost until the process has been reaped. Calls
 * to it then fail with the real cause, such as its signal, rather than with "connection closed".
 */
#include "actors/agent/proc.h"

#include "base/clock.h"

#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

/* A process that has closed its link is nearly always exiting, which with a GPU takes a while. */
#define EXIT_GRACE COVEY_SECONDS(10)
#define KILLED_GRACE COVEY_SECONDS(2) /* to read the rest of its stderr */
#define EXIT_POLL COVEY_MILLISECONDS(20)

proc *proc_find(host_agent *agent, uint64_t procs, uint32_t rank)
{
    if (!agent)
        return NULL;
    assert_on_loop(agent->job->loop);
    return bounded_get(&agent->ranks, proc_id(procs, rank, 0));
}

covey_ref proc_root(local_job *job, uint64_t process)
{
    covey_ref root = job->runtime->self;
    root.process = process;
    root.port |= PORT_OF_AGENT;
    return root;
}

void proc_free(void *record)
{
    proc *ended = record;
    if (!ended)
        return;
    net_peer_release(ended->peer);
    arena_clear(&ended->memory);
    free(ended);
}

static void proc_try_start(proc *waiting)
{
    if (waiting->state != PROC_WAITING || waiting->delayed || waiting->predecessor)
        return;
    waiting->state = PROC_STARTING;
    work_post(&waiting->agent->forker, &waiting->order.work, fork_order_run);
}

void proc_answer(const proc *ended, covey_token *call, operation what)
{
    (void)call_end(call, what == OPERATION_KILL ? COVEY_OK : ended->ending.status,
                   ended->ending.cause, NULL);
}

/* The caller has filled in `ending`. May free the proc. */
static void proc_end(proc *ended)
{
    host_agent *agent = ended->agent;
    ended->state = PROC_ENDED;
    ended->order.recipe = NULL;
    arena_clear(&ended->memory);
    loop_timer *timers[] = {&ended->delay, &ended->overdue, &ended->unlinked, &ended->poll};
    for (size_t i = 0; i < sizeof timers / sizeof *timers; i++)
        (void)loop_timer_stop(agent->job->loop, timers[i]);
    ended->peer->connection.owner = NULL;
    net_peer_lose(ended->peer, ended->ending.cause);
    for (list_node *node; (node = list_shift(&ended->waiters));) {
        proc_waiter *waiter = CONTAINER_OF(node, proc_waiter, node);
        proc_answer(ended, waiter->call, waiter->operation);
    }
    if (ended->predecessor)
        ended->predecessor->successor = ended->successor;
    if (ended->successor) {
        ended->successor->predecessor = ended->predecessor;
        proc_try_start(ended->successor);
    }
    ended->predecessor = ended->successor = NULL;
    list_remove(&ended->node);
    bool replaced = proc_find(agent, ended->order.procs, ended->order.rank) != ended;
    proc_free(replaced ? ended : bounded_retire(&agent->ranks, &ended->listed));
    if (atomic_fetch_sub(&agent->alive, 1) == 1)
        futex_wake(&agent->alive, INT32_MAX);
}

/* ---- What ended procs have left running ---- */

static void sweep_run(work_item *work)
{
    host_agent *agent = CONTAINER_OF(work, host_agent, sweep);
    lock_take(&agent->sweep_lock);
    id_map ended = agent->unswept;
    agent->unswept = (id_map){0};
    lock_drop(&agent->sweep_lock);
    descendants_kill(&ended);
    map_clear(&ended);
}

/* On the forker's thread, so it comes before the start of the proc's successor. */
static void sweep_ask(host_agent *agent, uint64_t tag)
{
    lock_take(&agent->sweep_lock);
    bool is_first = !agent->unswept.count;
    bool noted = map_put(&agent->unswept, tag, agent) == COVEY_OK;
    lock_drop(&agent->sweep_lock);
    if (is_first && noted)
        work_post(&agent->forker, &agent->sweep, sweep_run);
}

/* ---- Watching a proc ---- */

/* A proc has one COVEY_STOP_TIMEOUT, from the first time that it is asked to end. */
static void overdue_start(proc *subject)
{
    if (subject->reason != END_UNASKED)
        return;
    output_ease(subject->out);
    output_ease(subject->err);
    loop_timer_start(subject->agent->job->loop, &subject->overdue,
                     clock_after(subject->agent->stop_timeout));
}

static void group_signal(proc *running, int signal)
{
    running->signalled_alone = false;
    process_signal(&running->order.child, signal);
}

static void proc_check(proc *running)
{
    if (running->exited)
        (void)event_del(running->exited);
    bool saving = running->reason < END_OVERDUE && process_has_survivors(&running->order.child);
    /* Our order to end may have been only a message to the proc, which tells its group nothing. */
    if (saving && !running->outlived &&
        (running->reason == END_UNASKED || running->signalled_alone)) {
        group_signal(running, SIGTERM);
        overdue_start(running);
    }
    running->outlived |= saving;
    if (saving || !process_reap(&running->order.child, &running->ending.death.exit_code,
                                &running->ending.death.signal)) {
        loop_timer_start(running->agent->job->loop, &running->poll, clock_after(EXIT_POLL));
        return;
    }
    if (running->exited)
        event_free(running->exited);
    sweep_ask(running->agent, running->order.child.tag);
    output_close(running->out, NULL);
    output_close(running->err, running->tail);
    net_drain(running->agent->job->net, running->peer->root.process);
    ending_describe(&running->ending, running->reason, &running->order);
    if (running->ending.status == COVEY_FAILED || running->ending.status == COVEY_DEADLINE)
        output_tell_failure(&running->agent->output, running->order.label, running->tail);
    proc_end(running);
}

static void on_exit_event(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    proc_check(arg);
}

static void on_poll(loop_timer *timer)
{
    proc_check(CONTAINER_OF(timer, proc, poll));
}

/* A proc that is linked is told by a message, since a Covey program need not catch signals. */
static void terminate_send(proc *running)
{
    if (!running->peer->connection.link) {
        group_signal(running, running->stop_signal);
        return;
    }
    Wire__Signal message = WIRE__SIGNAL__INIT;
    message.number = running->stop_signal;
    frame content = {.header = {.kind = FRAME_REQUEST, .operation = OPERATION_TERMINATE},
                     .payload = message_view_wrap(&message.base)};
    net_peer_send(running->peer, &content, ORDER_NONE, false);
}

static void reason_act(proc *running)
{
    if (running->reason == END_TERMINATE)
        terminate_send(running);
    else if (running->reason > END_TERMINATE)
        group_signal(running, running->reason < END_OVERDUE ? SIGTERM : SIGKILL);
}

void proc_halt(proc *subject, end_reason reason)
{
    if (reason <= subject->reason || subject->state == PROC_ENDED)
        return;
    subject->reason = reason;
    if (subject->state == PROC_RUNNING) {
        reason_act(subject);
    } else if (subject->state == PROC_WAITING && reason != END_STOP) {
        ending_describe(&subject->ending, subject->reason, &subject->order);
        proc_end(subject);
    }
}

static void on_started(loop_task *task)
{
    proc *started = CONTAINER_OF(task, proc, order.done);
    host_agent *agent = started->agent;
    if (started->order.outcome.status != COVEY_OK) {
        ending_describe_no_start(&started->ending, &started->order);
        proc_end(started);
        return;
    }
    started->state = PROC_RUNNING;
    started->out =
        output_open(&agent->output, started->order.child.out, STDOUT_FILENO, started->order.label);
    started->err =
        output_open(&agent->output, started->order.child.err, STDERR_FILENO, started->order.label);
    if (started->order.child.pidfd >= 0)
        started->exited = event_new(loop_base(agent->job->loop), started->order.child.pidfd,
                                    EV_READ, on_exit_event, started);
    reason_act(started);
    if (agent->suspended)
        process_signal(&started->order.child, SIGSTOP);
    if (!started->exited || event_add(started->exited, NULL) != 0)
        proc_check(started);
}

static void on_delay(loop_timer *timer)
{
    proc *waiting = CONTAINER_OF(timer, proc, delay);
    waiting->delayed = false;
    proc_try_start(waiting);
}

void proc_hasten(proc *waiting)
{
    if (loop_timer_stop(waiting->agent->job->loop, &waiting->delay))
        on_delay(&waiting->delay);
}

static void on_overdue(loop_timer *timer)
{
    proc *subject = CONTAINER_OF(timer, proc, overdue);
    covey_duration excused = output_excuse(subject->out, subject->err);
    if (excused)
        loop_timer_start(subject->agent->job->loop, timer, clock_after(excused));
    else
        proc_halt(subject, END_OVERDUE);
}

static void on_unlinked(loop_timer *timer)
{
    proc *subject = CONTAINER_OF(timer, proc, unlinked);
    if (subject->reason >= END_SILENT) /* we killed it, so its exit status would add nothing */
        ending_describe(&subject->ending, subject->reason, &subject->order);
    net_peer_lose(subject->peer,
                  *subject->ending.cause ? subject->ending.cause : "its proc has left the job");
}

void agent_child_unlinked(net_peer *child, bool silent)
{
    assert_on_loop(child->net->loop);
    proc *subject = child->connection.owner;
    if (silent)
        proc_halt(subject, END_SILENT);
    loop_timer_start(child->net->loop, &subject->unlinked,
                     clock_after(subject->reason >= END_SILENT ? KILLED_GRACE : EXIT_GRACE));
}

void proc_terminate(proc *subject, end_reason reason, int signal)
{
    overdue_start(subject);
    if (subject->reason < END_TERMINATE)
        subject->stop_signal = signal;
    proc_halt(subject, reason);
}

void proc_abandon(proc *subject, end_reason reason)
{
    if (subject->agent->preempted)
        proc_terminate(subject, END_TERMINATE, SIGTERM);
    else
        proc_halt(subject, reason);
}

void proc_stop(proc *subject)
{
    if (subject->reason != END_UNASKED)
        return;
    net_peer *child = subject->peer;
    lock_take(&child->lock);
    bool is_covey = child->connection.was_linked || !list_empty(&child->barrier.backlog);
    lock_drop(&child->lock);
    if (!is_covey) {
        proc_terminate(subject, END_TERMINATE, SIGTERM);
        return;
    }
    overdue_start(subject);
    net_peer_send(child, &(frame){.header = {.kind = FRAME_REQUEST, .operation = OPERATION_STOP}},
                  ORDER_ALL, false);
    proc_hasten(subject);
    proc_halt(subject, END_STOP);
}

/* ---- Adding one ---- */

/* Starts the process once its delay is over and `before`, the rank's last proc, has ended. */
static void proc_begin(proc *made, proc *before)
{
    host_agent *agent = made->agent;
    list_append(&agent->procs, &made->node);
    agent->alive++;
    made->peer->connection.owner = made;
    covey_duration delay = made->order.recipe->delay;
    if ((made->delayed = delay > 0))
        loop_timer_start(agent->job->loop, &made->delay, clock_after(delay));
    if (before && before->state == PROC_ENDED) {
        bounded_remove(&agent->ranks, &before->listed);
        proc_free(before);
    } else if (before) { /* it may hold a GPU or a port that the new one needs */
        before->successor = made;
        made->predecessor = before;
        if (made->order.recipe->gentle)
            proc_terminate(before, END_RESTART, SIGTERM);
        else
            proc_halt(before, END_REPLACED);
    }
    proc_try_start(made);
}

covey_status proc_add(host_agent *agent, uint64_t procs, uint32_t rank, const request *req,
                      proc **added)
{
    COVEY_TRY(work_ensure(&agent->forker));
    COVEY_TRY(work_ensure(&agent->output.thread));
    proc *made = malloc(sizeof *made), *before = proc_find(agent, procs, rank);
    if (!made)
        return fail_no_memory();
    local_job *job = agent->job;
    *made = (proc){.agent = agent,
                   .order = {.job = job,
                             .procs = procs,
                             .rank = rank,
                             .spawner = req->from,
                             .witness = agent->witness_address,
                             .tags = &agent->tags,
                             .done.run = on_started},
                   .delay.fire = on_delay,
                   .overdue.fire = on_overdue,
                   .unlinked.fire = on_unlinked,
                   .poll.fire = on_poll,
                   .ending.death = WIRE__DEATH__INIT};
    made->ending.death.stderr_tail = made->tail;
    list_init(&made->waiters);
    covey_status status = decode_message(&wire__start_procs__descriptor, req->content.data,
                                         req->content.length, &made->memory, &made->order.recipe);
    const Wire__StartProcs *recipe = made->order.recipe;
    if (status == COVEY_OK && (!recipe->n_command || !recipe->per_host ||
                               (before && before->incarnation >= recipe->incarnation)))
        status = fail(COVEY_INVALID, "the order to start a proc is incomplete, or a repeat");
    if (status == COVEY_OK) {
        made->incarnation = recipe->incarnation;
        covey_ref root = proc_root(job, proc_id(procs, rank, made->incarnation));
        status = net_peer_get(job->net, &root, &made->peer);
    }
    if (status == COVEY_OK)
        status = bounded_put(&agent->ranks, proc_id(procs, rank, 0), &made->listed);
    if (status != COVEY_OK) {
        proc_free(made);
        return status;
    }
    char *label = made->order.label;
    if (recipe->ordinal)
        (void)snprintf(label, sizeof made->order.label, "%u.%u", recipe->ordinal, rank);
    else
        (void)snprintf(label, sizeof made->order.label, "%u", rank);
    proc_begin(made, before);
    *added = made;
    return COVEY_OK;
}
